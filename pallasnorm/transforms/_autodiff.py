"""The primitive's derivatives: the fused passes for the first, and the reference's for the rest.

In forward mode, one launch gives a call's results and their tangents. JAX also builds reverse mode
from the `jvp` rule, by partial evaluation. So the rule binds a second primitive, which stands for
results and tangents together, and takes the form that each transformation needs:

    lowered                 one launch of the tangent kernel
    partially evaluated     the forward kernel, and a linear map for the fused backward pass
    otherwise transformed   the forward kernel, and a launch for the tangents alone
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallasnorm import _compat
from pallasnorm._operands import DOT
from pallasnorm.transforms._call import Call
from pallasnorm.transforms._primitive import (
    bind,
    by_reference,
    folded,
    result_types,
    with_batch_axis,
)
from pallasnorm.transforms._reverse_mode import covered, linearised
from pallasnorm.transforms._tangents import ByPosition, jvp_by, nonzero, of_some, push


def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    return _differentiated(with_tangents, call, primals, nonzero(tangents))


def _differentiated(
    rule: Callable[..., Any], call: Call, primals: Sequence[jax.Array], moving: ByPosition
) -> tuple[Any, Any]:
    """The results and their tangents: by `rule` for the covered inputs, and XLA's for the rest."""
    fused = {i: moving[i] for i in covered(call) if i in moving}
    if not fused:
        return bind(call, primals), reference_tangents(call, primals, moving)
    results, found = rule(call, primals, fused)
    if rest := {i: tangent for i, tangent in moving.items() if i not in fused}:
        found = jax.tree.map(lax.add, found, _recomputed_tangents(call, primals, rest))
    return results, found


def transpose(cotangents: Sequence[Any], *inputs: Any, call: Call) -> list[Any]:
    """For a call that is linear in some inputs: a rotation in x, or a pass in its cotangents."""
    linear = {i: x.aval for i, x in enumerate(inputs) if ad.is_undefined_primal(x)}
    used = nonzero(cotangents)

    def run(*inputs: jax.Array) -> list[jax.Array]:
        results = by_reference(call, *inputs) if call.is_derived else bind(call, inputs)
        return [results[i] for i in used]

    _, pull = jax.vjp(of_some(run, inputs, linear), *map(ad.zeros_like_aval, linear.values()))
    found = dict(zip(linear, pull(list(used.values())), strict=True))
    return [found.get(i) for i in range(len(inputs))]


def taylor(primals: Sequence[jax.Array], series: Sequence[Any], *, call: Call) -> Any:
    return jet.jet(functools.partial(by_reference, call), primals, series, factorial_scaled=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def bind_across_replicas(call: Call, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Several launches with collectives in between, and one fused backward pass for them all."""
    return bind(call, inputs)


@functools.partial(bind_across_replicas.defjvp, symbolic_zeros=True)
def _(call: Call, primals: Any, tangents: Any) -> Any:
    [inputs], [tangents] = primals, tangents
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    results, found = _differentiated(linearised, call, inputs, moving)
    # The cotangents of shared statistics may or may not be summed over the replicas already. That
    # depends on the kind of map, so JAX differentiates those results itself.
    is_own = [any(map(call.operation.reduces_across, axes)) for axes in call.result_axes(inputs)]
    choices = zip(is_own, found, _recomputed_tangents(call, inputs, moving), strict=True)
    return results, [fused if own else recomputed for own, fused, recomputed in choices]


def _recomputed_tangents(call: Call, primals: Sequence[jax.Array], moving: ByPosition) -> Any:
    """The checkpoint keeps the reference's residuals out of a program that runs the kernels."""
    with call.replica_axes():
        return push(jax.checkpoint(functools.partial(by_reference, call)), primals, moving)[1]


@dataclasses.dataclass(frozen=True)
class _Jvp:
    """Its operands are the call's inputs, and then the tangents of those at `moving`.

    Attributes:
      used: For each result of the call, and then for each one's tangent, whether it is given.
    """

    call: Call
    moving: tuple[int, ...]
    used: tuple[bool, ...] = dataclasses.field(repr=False)

    def split[T](self, operands: Sequence[T]) -> tuple[Sequence[T], dict[int, T]]:
        count = len(self.call.inputs)
        return operands[:count], dict(zip(self.moving, operands[count:], strict=True))

    def pick(self, results: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return list(itertools.compress([*results, *tangents], self.used))


def with_tangents(call: Call, primals: Sequence[jax.Array], moving: ByPosition) -> Any:
    count = len(call.wanted.values())
    jvp = _Jvp(call, tuple(moving), (True,) * 2 * count)
    found = jvp_p.bind(*primals, *moving.values(), jvp=jvp)
    return found[:count], found[count:]


def reference_tangents(call: Call, primals: Sequence[jax.Array], moving: ByPosition) -> Any:
    return push(functools.partial(by_reference, call), primals, moving)[1]


def _together(*operands: jax.Array, jvp: _Jvp, shares_launch: bool = True) -> list[jax.Array]:
    call, (primals, moving) = jvp.call, jvp.split(operands)
    operation, results = call.differentiable.tangent(), call.wanted.named()
    if operation is None:
        return jvp.pick(bind(call, primals), reference_tangents(call, primals, moving))

    input_axes, result_axes = operation.axes()
    dots = {call.inputs[i] + DOT: tangent for i, tangent in moving.items()}
    inputs = type(input_axes)(**call.name_inputs(primals).named(), **dots)
    every = results | {name + DOT: result for name, result in results.items()}
    asked = dict(itertools.compress(every.items(), jvp.used))
    found = {}
    if not shares_launch or asked.keys() <= results.keys():
        found = call.name_results(bind(call, primals)).named()
    launched = {n: r for n, r in asked.items() if n not in found and n in result_axes.named()}
    if launched:
        found |= call.run(bind, operation, inputs, type(result_axes)(**launched)).named()
    # The kernel has no tangent for a result that has no gradient, such as a row's statistics.
    types = _result_types(*map(jax.typeof, operands), jvp=jvp)
    return [
        found[name] if name in found else ad.zeros_like_aval(its_type)
        for name, its_type in zip(asked, types, strict=True)
    ]


_apart = functools.partial(_together, shares_launch=False)


def _linearised(*operands: jax.Array, jvp: _Jvp) -> list[jax.Array]:
    return jvp.pick(*linearised(jvp.call, *jvp.split(operands)))


def _result_types(*operands: Any, jvp: _Jvp) -> list[Any]:
    types = result_types(*jvp.split(operands)[0], call=jvp.call)
    return jvp.pick(types, [result.to_tangent_aval() for result in types])


def _drop_unused_results(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(equation.invars), None
    jvp, kept = equation.params["jvp"], iter(used)
    jvp = dataclasses.replace(jvp, used=tuple(was_used and next(kept) for was_used in jvp.used))
    variables = list(itertools.compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(outvars=variables, params={"jvp": jvp})


def _batch(operands: Sequence[jax.Array], axes: Sequence[Any], *, jvp: _Jvp) -> Any:
    (primals, moving), (primal_axes, tangent_axes) = jvp.split(operands), jvp.split(axes)
    if all((primal_axes[i] is None) == (axis is None) for i, axis in tangent_axes.items()):
        call, arrays, position = folded(jvp.call, primals, primal_axes)
        tangents = [with_batch_axis(moving[i], axis, position) for i, axis in tangent_axes.items()]
        found = jvp_p.bind(*arrays, *tangents, jvp=dataclasses.replace(jvp, call=call))
        return found, [position] * len(found)
    # In `jacfwd` only the tangents are mapped, and the results must stay unmapped.
    is_mapped, count = any(axis is not None for axis in primal_axes), len(jvp.used) // 2
    result_axes = jvp.pick([0 if is_mapped else None] * count, [0] * count)
    mapped = jax.vmap(functools.partial(_apart, jvp=jvp), tuple(axes), result_axes)
    return mapped(*operands), result_axes


jvp_p = Primitive("pallasnorm_jvp")
jvp_p.multiple_results = True
jvp_p.def_impl(_together)
jvp_p.def_abstract_eval(_result_types)
mlir.register_lowering(jvp_p, mlir.lower_fun(_together))
ad.primitive_jvps[jvp_p] = jvp_by(_apart)
batching.primitive_batchers[jvp_p] = _batch
_compat.register_dce_rule(jvp_p, _drop_unused_results)
_compat.partially_evaluates_as(jvp_p, _linearised)
