"""Reverse mode: the forward kernel saves what the backward kernel needs, in a `jax.custom_vjp`.

The linear part of a `custom_vjp` can only be transposed. So it is wrapped in a linear map that can
also be run, as `jax.linearize` needs. That transposes the backward pass, which XLA then computes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from pallasnorm._operands import Operands
from pallasnorm.transforms._call import Call
from pallasnorm.transforms._operation import Result
from pallasnorm.transforms._primitive import bind
from pallasnorm.transforms._tangents import ByPosition, jvp_by, of_some


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    arrays: Operands[jax.Array]
    gradients: Operands[Result] = dataclasses.field(metadata={"static": True})


def covered(call: Call) -> list[int]:
    """The positions of the inputs that the fused passes have derivatives for."""
    if call.is_derived:
        return []
    return [i for i, name in enumerate(call.inputs) if call.differentiable.covers(name)]


def linearised(
    call: Call, primals: Sequence[jax.Array], moving: ByPosition
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results, and tangents whose transpose is the fused backward pass."""
    run = of_some(functools.partial(_with_fused_backward, call), primals, moving)
    return linearise(run, [primals[i] for i in moving], list(moving.values()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_fused_backward(call: Call, *inputs: jax.Array) -> list[jax.Array]:
    return bind(call, inputs)


def _forward(call: Call, *primals: CustomVJPPrimal) -> tuple[list[jax.Array], _Saved]:
    operation, inputs = call.differentiable, [primal.value for primal in primals]
    needed = operation.needed_results()
    wanted = call.wanted if needed is None else needed | call.wanted
    results = call.run(bind, operation, call.name_inputs(inputs), wanted)

    # The gradient of an input that broadcasts is a sum over those axes.
    sizes, gradients = call.sizes(inputs), {}
    for name, primal, labels in zip(call.inputs, primals, call.input_axes(inputs), strict=True):
        if primal.perturbed:
            axes = enumerate(zip(labels, primal.value.shape, strict=True))
            broadcast = tuple(axis for axis, (label, size) in axes if size == 1 and label in sizes)
            gradients[name] = Result(primal.value.dtype, broadcast)
    wanted = type(operation.backward().axes()[1])(**gradients)
    saved = operation.save(call.name_inputs(inputs), results, wanted)
    return call.pick_results(results), _Saved(saved, wanted)


def _backward(call: Call, saved: _Saved, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    nonzero = call.name_results([None if isinstance(x, SymbolicZero) else x for x in cotangents])
    if not nonzero.values():
        return (None,) * len(call.inputs)
    operation = call.differentiable
    inputs = operation.backward_inputs(saved.arrays, nonzero)
    gradients = call.run(bind, operation.backward(), inputs, saved.gradients)
    return tuple(gradients.named().get(name) for name in call.inputs)


_with_fused_backward.defvjp(_forward, _backward, symbolic_zeros=True)


type Pull = Callable[[Sequence[jax.Array], Sequence[jax.Array | None]], Sequence[jax.Array]]
"""From the saved arrays and the results' cotangents, `None` where zero, to the inputs' ones."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Map:
    """Its operands are `saved` arrays, and then those in which it is linear."""

    pull: Pull = dataclasses.field(repr=False)
    saved: int
    result_types: Sequence[Any] = dataclasses.field(repr=False)


def linearise(
    function: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """`jax.jvp` for a `jax.custom_vjp`. Transposing the tangents runs its backward pass."""
    results, linear = jax.linearize(function, *primals)
    saved, structure = jax.tree.flatten(linear)
    input_types = list(map(jax.typeof, tangents))

    def pull(saved: Sequence[jax.Array], cotangents: Sequence[jax.Array | None]) -> Any:
        def used(*tangents: jax.Array) -> list[jax.Array | None]:
            found = jax.tree.unflatten(structure, saved)(*tangents)
            return [None if c is None else y for y, c in zip(found, cotangents, strict=True)]

        return jax.linear_transpose(used, *input_types)(list(cotangents))

    types = [jax.typeof(y).to_tangent_aval() for y in results]
    return results, _linear_map_p.bind(*saved, *tangents, map=_Map(pull, len(saved), types))


def _run(*operands: jax.Array, map: _Map) -> list[jax.Array]:
    saved, tangents = operands[: map.saved], operands[map.saved :]
    types = [y.to_ct_aval() for y in map.result_types]
    [results] = jax.linear_transpose(lambda ys: tuple(map.pull(saved, ys)), types)(tangents)
    return list(results)


def _transpose(cotangents: Sequence[Any], *operands: Any, map: _Map) -> list[Any]:
    nonzero = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    return [*[None] * map.saved, *map.pull(operands[: map.saved], nonzero)]


def _batch(axis: Any, operands: Sequence[jax.Array], at: Sequence[Any], *, map: _Map) -> Any:
    """The backward pass may have collectives over the mapped axis, so it gets that axis's name."""
    saved, mesh_axis = map.saved, axis.explicit_mesh_axis
    if all(position is None for position in at):
        return _linear_map_p.bind(*operands, map=map), [None] * len(map.result_types)
    pairs = zip(operands[saved:], at[saved:], strict=True)
    tangents = [batching.bdim_at_front(x, position, axis.size, mesh_axis) for x, position in pairs]
    mapped = jax.vmap(map.pull, (list(at[:saved]), 0), axis_name=axis.name, axis_size=axis.size)
    types = [unmapped_aval(axis.size, 0, y, mesh_axis) for y in map.result_types]
    own = _Map(lambda saved, cotangents: mapped(list(saved), cotangents), saved, types)
    return _linear_map_p.bind(*operands[:saved], *tangents, map=own), [0] * len(types)


_linear_map_p = Primitive("pallasnorm_linear_map")
_linear_map_p.multiple_results = True
_linear_map_p.def_impl(_run)
_linear_map_p.def_abstract_eval(lambda *operands, map: map.result_types)
mlir.register_lowering(_linear_map_p, mlir.lower_fun(_run))
ad.primitive_jvps[_linear_map_p] = jvp_by(_run)
ad.primitive_transposes[_linear_map_p] = _transpose
batching.fancy_primitive_batchers[_linear_map_p] = _batch
