"""Checks pallasnorm on this machine, and prints what a bug report needs."""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import pallasnorm
from pallasnorm.ops._implementation import VARIABLE, has_gpu

# The largest error that passes, as a share of the whole array's norm. bfloat16 rounds by 2e-3.
_TOLERANCE = {"bfloat16": 1e-2, "float32": 1e-4}
_CALLS = 20


@dataclasses.dataclass(frozen=True)
class _Check:
    """One op, as a function of x and of a weight along its last axis.

    Attributes:
      ours: It also takes `implementation=`.
      plain: The same in Flax or `jax.numpy`, which checks the reference where there is no GPU.
      shape: Of x on a GPU: far more than an L2 cache holds. Elsewhere its first axis is 1.
      arrays: How many of x's size the timed passes must read or write.
      forward_mode: Whether those are a `jvp`, and not a forward and a backward pass.
    """

    ours: Callable[..., jax.Array]
    plain: Callable[..., Any]
    shape: tuple[int, ...]
    arrays: int = 5
    forward_mode: bool = False

    def compile(self, function: Callable[..., Any], *arrays: jax.Array) -> Callable[[], Any]:
        def passes(x: jax.Array, weight: jax.Array, direction: jax.Array) -> Any:
            if self.forward_mode:
                return jax.jvp(function, (x, weight), (direction, weight))
            y, pull = jax.vjp(function, x, weight)
            return y, pull(direction)

        return functools.partial(jax.jit(passes).lower(*arrays).compile(), *arrays)


def _flax(layer: nn.Module) -> Callable[..., Any]:
    return lambda x, weight: layer.apply({"params": {"scale": weight}}, x, mutable=True)[0]


def _tables(x: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    pairs = x.shape[-1] // 2
    angles = np.outer(np.arange(x.shape[1]), np.tile(1e4 ** (-np.arange(pairs) / pairs), 2))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _plain_rms_norm_rope(x: jax.Array, weight: jax.Array) -> jax.Array:
    y, (cos, sin) = jnp.asarray(_flax(nn.RMSNorm())(x, weight)), _tables(x)
    first, second = jnp.split(y, 2, axis=-1)
    return y * cos[:, None] + jnp.concatenate([-second, first], axis=-1) * sin[:, None]


_LAYER_NORM = _Check(pallasnorm.layer_norm, _flax(nn.LayerNorm(use_bias=False)), (128, 128, 4096))
_CHECKS = {
    "rms_norm": _Check(pallasnorm.rms_norm, _flax(nn.RMSNorm()), (128, 128, 4096)),
    "layer_norm": _LAYER_NORM,
    "layer_norm, jvp": dataclasses.replace(_LAYER_NORM, arrays=4, forward_mode=True),
    "rms_norm_rope": _Check(
        lambda x, weight, **mode: pallasnorm.rms_norm_rope(x, weight, *_tables(x), **mode),
        _plain_rms_norm_rope,
        (32, 512, 32, 128),
    ),
    "batch_norm": _Check(
        lambda x, weight, **mode: pallasnorm.batch_norm(x, weight, **mode)[0],
        _flax(nn.BatchNorm(use_running_average=False, use_bias=False)),
        (256, 14, 14, 1024),
    ),
    "group_norm": _Check(
        functools.partial(pallasnorm.group_norm, num_groups=32),
        _flax(nn.GroupNorm(use_bias=False)),
        (128, 16, 16, 1280),
    ),
}


def _seconds(call: Callable[[], Any]) -> float:
    """By wall clock, which needs no profiler. The host runs ahead, so it hides the launches."""

    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):
            results = call()
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / _CALLS

    return min(one_round() for _ in range(5))


def _roof() -> float:
    """The bytes that an elementwise pass reads and writes each second."""
    x = jax.random.normal(jax.random.key(0), (1 << 27,), jnp.float32)
    return 2 * x.nbytes / _seconds(functools.partial(jax.jit(jnp.negative), x))


@jax.jit
def _error(results: Any, expected: Any) -> jax.Array:
    def relative(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        ours, theirs = (x.astype(jnp.float32).ravel() for x in (ours, theirs))
        return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, results, expected))).max()


def _run(check: _Check, roof: float | None) -> tuple[bool, str]:
    """With a `roof`, the kernels against the reference. Otherwise the reference against Flax."""
    shape, dtype = (check.shape, "bfloat16") if roof else ((1, *check.shape[1:]), "float32")
    shapes, keys = (shape, shape[-1:], shape), jax.random.split(jax.random.key(0, impl="rbg"), 3)
    arrays = [jax.random.normal(k, s).astype(dtype) for k, s in zip(keys, shapes, strict=True)]
    reference = functools.partial(check.ours, implementation="xla")
    kernels = functools.partial(check.ours, implementation="pallas")
    functions = (kernels, reference) if roof else (reference, check.plain)
    tested, expected = (check.compile(function, *arrays) for function in functions)
    error = float(_error(tested(), expected()))
    line = f"{dtype}{list(shape)}, error {error:.0e}"
    if roof:
        ours, theirs = _seconds(tested), _seconds(expected)
        share = check.arrays * arrays[0].nbytes / ours / roof
        line += (
            f", {1e6 * ours:.0f} us, {share:.0%} of the roof, {theirs / ours:.1f}x the reference"
        )
    return error < _TOLERANCE[dtype], line


def _versions() -> str:
    found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    names = sorted(n for n in found if n in ("flax", "jax", "jaxlib") or n.startswith("jax-cuda"))
    return ", ".join(f"{name} {found[name]}" for name in names)


def main() -> None:
    argparse.ArgumentParser(prog="python -m pallasnorm", description=__doc__).parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # A job may be on the card.
    say = functools.partial(print, flush=True)  # A fault in a kernel may end the process.
    say(f"pallasnorm {pallasnorm.__version__}, {_versions()}")
    say(f"Python {platform.python_version()}, {platform.platform()}")
    for name in filter(os.environ.get, (VARIABLE, "JAX_PLATFORMS", "XLA_FLAGS")):
        say(f"{name}={os.environ[name]}")
    roof = None
    if has_gpu():
        card, *others = jax.local_devices(backend="cuda")
        runtime = card.client.platform_version.replace("\n", ", ")
        say(f"{card.device_kind}, capability {card.compute_capability}, {card.core_count} SMs")
        roof = _roof()
        say(f"GPU 1 of {1 + len(others)}, {runtime}, memory roof {roof / 1e12:.2f} TB/s")
        say("The kernels against the reference, forward + backward:")
    else:
        say(f"No GPU: JAX finds no NVIDIA card, and runs on {jax.default_backend()}.")
        say("The reference against Flax and jax.numpy, forward + backward:")

    failed = 0
    for name, check in _CHECKS.items():
        try:
            passed, line = _run(check, roof)
        except Exception as error:  # An unknown card may fail in any way, and the rest still count.
            passed, line = False, f"{type(error).__name__}: {str(error)[:500]}"
        failed += not passed
        say(f"  {'ok' if passed else 'FAILED':6} {name:16} {line}")
    say(f"{len(_CHECKS) - failed} of {len(_CHECKS)} checks passed.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
