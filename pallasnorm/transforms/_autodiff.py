"""Derivatives: the fused backward pass for the first, and the reference's for higher ones."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallasnorm.transforms._call import Backward, Call, Result
from pallasnorm.transforms._sharding import bind


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    backward: Backward
    gradients: tuple[Result, ...] = dataclasses.field(metadata={"static": True})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_fused_backward(call: Call, *inputs: jax.Array) -> list[jax.Array]:
    return bind(call, inputs)


def _forward(call: Call, *primals: CustomVJPPrimal) -> tuple[list[jax.Array], _Saved]:
    inputs = [primal.value for primal in primals]
    asked = {result.name for result in call.results}
    extra = [Result(n, np.dtype(np.float32)) for n in call.operation.statistics() if n not in asked]
    saving = call.replace(results=(*call.results, *extra), fused_backward=False)
    results = bind(saving, inputs)
    sizes = call.sizes(inputs)
    gradients = []
    for name, primal in call.name_inputs(primals).items():
        if primal.perturbed:
            axes = enumerate(zip(call.labels(name, inputs), primal.value.shape, strict=True))
            broadcast = tuple(axis for axis, (label, size) in axes if size == 1 and label in sizes)
            gradients.append(Result(name, primal.value.dtype, broadcast))
    backward = call.operation.backward(
        call.name_inputs(inputs), saving.name_results(results), [g.name for g in gradients]
    )
    return results[: len(call.results)], _Saved(backward, tuple(gradients))


def _backward(call: Call, saved: _Saved, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    nonzero = {
        f"d_{name}": cotangent
        for name, cotangent in call.name_results(cotangents).items()
        if not isinstance(cotangent, SymbolicZero)
    }
    if not nonzero:
        return (None,) * len(call.inputs)
    inputs = nonzero | saved.backward.saved
    backward = call.replace(
        operation=saved.backward.operation,
        inputs=tuple(inputs),
        results=saved.gradients,
        fused_backward=False,
    )
    gradients = backward.name_results(bind(backward, list(inputs.values())))
    return tuple(gradients.get(name) for name in call.inputs)


_with_fused_backward.defvjp(_forward, _backward, symbolic_zeros=True)


def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    start = {i: primals[i] for i in moving}

    def of_moving(function: Callable[..., list[jax.Array]]) -> Callable[[Any], list[jax.Array]]:
        return lambda moved: function(*(moved.get(i, x) for i, x in enumerate(primals)))

    def reference_tangents(moving: Any) -> Any:
        return jax.jvp(of_moving(call.reference), (start,), (moving,))[1]

    if not call.fused_backward:
        return bind(call, primals), reference_tangents(moving)

    fused = of_moving(functools.partial(_with_fused_backward, call))
    results, linear = jax.linearize(fused, start)

    def kernel_tangents(moving: Any) -> Any:
        return linear(jax.tree.map(_reverse_only_p.bind, moving))

    if not call.or_reference:
        return results, kernel_tangents(moving)
    # The checkpoint keeps the reference's residuals out of a program that runs the kernels.
    return results, jax.lax.platform_dependent(
        moving, cuda=kernel_tangents, default=jax.checkpoint(reference_tangents)
    )


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "Forward-mode differentiation (`jax.jvp`, `jax.jacfwd`) does not run on pallasnorm's "
        'kernels. Pass `implementation="xla"`, or wrap the call in '
        '`with pallasnorm.use_implementation("xla"):`. Reverse mode works on the kernels.'
    )


# An identity on tangents that can be transposed but not run. It fails just before `custom_vjp`
# would, with a message that gives the way out.
_reverse_only_p = Primitive("pallasnorm_reverse_only")
_reverse_only_p.def_abstract_eval(lambda tangent: tangent)
_reverse_only_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_reverse_only_p, _refuse_forward_mode)
batching.defvectorized(_reverse_only_p)
ad.deflinear(_reverse_only_p, lambda cotangent: [cotangent])
