"""One case in one process: build and check each contender, and later time it."""

import dataclasses
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.contenders import FRAMEWORKS, MODULES, with_pallasnorm

# Of the whole array. Peers round between their steps, and a ReLU that flips changes a gradient.
_TOLERANCE = 0.05

# A compiler cannot be interrupted, so a contender that takes longer than this is only named.
_PATIENCE_SECONDS = 120

# For what is not timed.
_untuned_jit = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


@dataclasses.dataclass(frozen=True)
class Contender:
    """`passes` take what `convert` makes of the constants, the operands and the cotangents."""

    convert: Callable[[Any], Any]
    passes: dict[str, Callable[[Any], Any]]
    to_jax: Callable[[Any], Any] = lambda results: results


def jax_passes(function: Callable[..., Any]) -> dict[str, Callable[[Any], Any]]:
    """Each takes the constants, the operands and the cotangents."""

    def forward(inputs: Any) -> Any:
        return function(inputs[0], *inputs[1])

    def both(inputs: Any) -> Any:
        constants, operands, cotangents = inputs
        results, pull = jax.vjp(functools.partial(function, constants), *operands)
        # In a model the cotangent comes later, so XLA must not fuse the two passes.
        results, cotangents = jax.lax.optimization_barrier((results, cotangents))
        return results, pull(cotangents)

    return {"forward": forward, "both": both}


def build(module: Any, case: Case, *implementation: str) -> Callable[..., Any] | None:
    """A contender's function. In forward mode the second half of its operands are the tangents."""
    if case == case.primal:
        built: Callable[..., Any] | None = module.build(case, *implementation)
        return built
    if module.__name__ not in (MODULES["pallasnorm"], MODULES["xla"]):
        return None
    primal, half = module.build(case.primal, *implementation), len(case.operands) // 2
    return lambda constants, *arrays: jax.jvp(
        functools.partial(primal, constants), arrays[:half], arrays[half:]
    )


def ours(case: Case, implementation: str) -> Callable[..., Any]:
    function = build(with_pallasnorm, case, implementation)
    assert function is not None
    return function


def _passes(case: Case) -> list[str]:
    return ["forward", "both"] if case.has_backward else ["forward"]


def our_step(case: Case, implementation: str) -> Callable[[Any], Any]:
    """The forward pass, and the backward pass if the case has one."""
    return jax_passes(ours(case, implementation))[_passes(case)[-1]]


def _in_jax(function: Callable[..., Any], jit: Any = jax.jit) -> Contender:
    def blocking(jitted: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda inputs: jax.block_until_ready(jitted(inputs))

    return Contender(lambda x: x, {n: blocking(jit(f)) for n, f in jax_passes(function).items()})


def _in_torch(function: Callable[..., Any], adapt: Callable[[list[Any]], list[Any]]) -> Contender:
    import torch

    synchronize = torch.cuda.synchronize if has_gpu() else torch.cpu.synchronize

    def convert(inputs: Any) -> Any:
        constants, operands, cotangents = jax.tree.map(
            torch.from_dlpack, jax.block_until_ready(inputs)
        )
        operands = [x.requires_grad_() for x in adapt(operands)]
        return constants, operands, cotangents is not None and adapt(jax.tree.leaves(cotangents))

    def forward(inputs: Any) -> Any:
        with torch.no_grad():
            results = function(inputs[0], *inputs[1])
        synchronize()
        return results

    def both(inputs: Any) -> Any:
        constants, operands, cotangents = inputs
        results = function(constants, *operands)
        gradients = torch.autograd.grad(results, operands, cotangents)
        synchronize()
        return results, gradients

    def to_jax(results: Any) -> Any:
        arrays = [x.detach().float().contiguous() for x in jax.tree.leaves(results)]
        synchronize()
        return [jax.dlpack.from_dlpack(x) for x in arrays]

    return Contender(convert, {"forward": forward, "both": both}, to_jax)


@functools.partial(_untuned_jit, static_argnums=0)
def _random_arrays(case: Case, seed: int) -> Any:
    keys = iter(jax.random.split(jax.random.key(seed, impl="rbg"), 16))

    def like(x: Any) -> jax.Array:
        return jax.random.normal(next(keys), x.shape, jnp.float32).astype(x.dtype)

    results = jax.eval_shape(ours(case, "xla"), case.constants(), *case.operands)
    return jax.tree.map(like, (case.operands, results if case.has_backward else None))


def input_sets(case: Case, count: int) -> list[Any]:
    constants = jax.device_put(case.constants())
    return [(constants, *_random_arrays(case, seed)) for seed in range(count)]


@_untuned_jit
def relative_error(results: Any, expected: Any) -> jax.Array:
    results, expected = jax.tree.leaves(results), jax.tree.leaves(expected)
    if len(results) == 2 * len(expected):  # A contender that takes the heads in two halves.
        results = [jnp.concatenate(results[i : i + 2], axis=2) for i in range(0, len(results), 2)]
    pairs = [
        (a.astype(jnp.float32), b.astype(jnp.float32))
        for a, b in zip(results, expected, strict=True)
    ]
    return jnp.stack(
        [jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel()) for a, b in pairs]
    ).max()


_prepared: dict[Case, dict[str, Contender]] = {}


def prepare(case: Case, names: list[str]) -> dict[str, str]:
    """Compiles each contender and checks it against the reference. Returns the failures."""
    [inputs] = input_sets(case, 1)
    reference = _in_jax(ours(case, "xla"), _untuned_jit)
    expected = {name: reference.passes[name](inputs) for name in _passes(case)}
    timing.sweep_l2()  # So that it is compiled now, beside the rest.
    _prepared[case], failures = {}, {}
    for name in names:
        message = f"{name} has spent {_PATIENCE_SECONDS} s on {case}; --contenders can leave it out"
        alarm = threading.Timer(_PATIENCE_SECONDS, print, [message], {"file": sys.stderr})
        alarm.start()
        try:
            module = importlib.import_module(MODULES[name])
            if (function := build(module, case)) is None:
                continue
            adapt = functools.partial(getattr(module, "adapt", lambda _, arrays: arrays), case)
            contender = (
                _in_jax(function) if FRAMEWORKS[name] == "jax" else _in_torch(function, adapt)
            )
            for which, wanted in expected.items():
                results = contender.to_jax(contender.passes[which](contender.convert(inputs)))
                if not (error := float(relative_error(results, wanted))) < _TOLERANCE:
                    raise ArithmeticError(f"{which} is off by {error:.2g}")
            _prepared[case][name] = contender
        except Exception as error:  # A peer may fail in any way, and the others still count.
            failures[name] = _failure(error)
        finally:
            alarm.cancel()
    _release_torch_memory()
    return failures


def time(case: Case) -> tuple[dict[str, dict[str, float]], dict[str, str]]:
    """Microseconds for each contender that `prepare` kept, and failures. Needs an idle GPU."""
    size = sum(x.size * x.dtype.itemsize for x in case.operands)
    sets = input_sets(case, timing.copies_to_rotate(size))
    times, failures = {}, {}
    for name, contender in _prepared.pop(case).items():
        try:
            inputs = list(map(contender.convert, sets))
            own = {
                p: timing.median_microseconds(contender.passes[p], inputs) for p in _passes(case)
            }
            times[name] = own | (
                {"backward": own["both"] - own["forward"]} if "both" in own else {}
            )
        except Exception as error:
            failures[name] = _failure(error)
    _release_torch_memory()
    return times, failures


def _failure(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not installed: {error.name}"
    return f"failed: {type(error).__name__}: {error}".splitlines()[0][:200]


def _release_torch_memory() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def describe() -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind, "roof_tb_per_s": timing.roof() / 1e6}


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"
