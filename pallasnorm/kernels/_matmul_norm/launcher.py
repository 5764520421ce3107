"""Launches a pass on a call's arrays, and finishes its sums."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallasnorm._operands import Named, Shape
from pallasnorm.formulas._derivatives import reads
from pallasnorm.kernels._channel_norm.operands import Options, holds_signs
from pallasnorm.kernels._common.formulas import launch_distinct
from pallasnorm.kernels._matmul_norm import config as rules
from pallasnorm.kernels._matmul_norm import one_pass
from pallasnorm.kernels._matmul_norm.limits import CHANNEL_MULTIPLE
from pallasnorm.kernels._matmul_norm.one_pass import Arrays, Pass
from pallasnorm.kernels._target import Target


def launch(
    options: Options,
    inputs: Arrays,
    wanted: Named[Shape],
    target: Target,
    config: rules.Config | None = None,
    *,
    step: str,
) -> Arrays:
    def launch_for(wanted: Named[Shape]) -> Arrays:
        run: Any = functools.partial(_launch, options, step, wanted, target, config)
        arrays, batch = _as_matrices(options, inputs), inputs.input.ndim - options.rank
        for _ in range(batch):
            run = functools.partial(_over_first_axis, run)
        return wanted.map(functools.partial(_as_wanted, batch), run(arrays))

    return launch_distinct(options.formula, inputs, wanted, launch_for)


def configs(
    options: Options, inputs: Arrays, wanted: Named[Shape], target: Target, *, step: str
) -> Iterator[rules.Config]:
    plan, arrays = _plan(options, step, wanted, target, _as_matrices(options, inputs))
    return rules.candidates(plan.problem(*arrays), target)


def _launch(
    options: Options,
    step: str,
    wanted: Named[Shape],
    target: Target,
    given: rules.Config | None,
    inputs: Arrays,
) -> Arrays:
    """Launches the pass on matrices that have no batch axes."""
    plan, arrays = _plan(options, step, wanted, target, inputs)
    config = rules.choose(plan.problem(*arrays), target, given)
    found = one_pass.launch(plan, config, target, *arrays)
    if plan.moments_of:
        return _merge_splits(found, one_pass.rows_of_splits(len(inputs.input), config))

    sums = {term: found[name].sum(0) for name, term in plan.summed.named().items()}
    results, depth = found.only(wanted), len(inputs.matrix)
    results |= options.by_shape(options.formula.only(wanted))[1].map(sums.get)
    if wanted.matrix is not None:
        results |= Named(matrix=found.d_matrix.sum(0).T[:depth])
    if wanted.input is not None:
        is_done = found.d_input is not None
        results |= Named(input=found.d_input[:, :depth] if is_done else found.d_x @ inputs.matrix.T)
    return results


def _plan(
    options: Options, step: str, wanted: Named[Shape], target: Target, inputs: Arrays
) -> tuple[Pass, tuple[jax.Array, jax.Array, Arrays, Arrays]]:
    """The pass, and the arrays that it reads."""
    name, dtype = f"matmul_norm_{step}", inputs.input.dtype
    written, summed = options.by_shape(options.formula.only(wanted))
    terms = {term: name for name, term in summed.named().items()}
    is_multiplied = wanted.input is not None or wanted.matrix is not None
    values = written.dropping(["signs"]) | Named(d_x=options.formula.x if is_multiplied else None)
    if written.signs is not None and written.signs not in values.values():
        values |= Named(y=written.signs)
    plan = Pass(
        name=name,
        elements=values,
        written=wanted.only(written).map(lambda x: x.dtype if holds_signs(x) else dtype),
        signs_of=next((n for n, value in values.named().items() if value == written.signs), None),
        summed=Named(**{name: term for term, name in terms.items()}),
        moments_of=options.norms[0].operands[0] if step == "moments" else None,
        has_d_matrix=wanted.matrix is not None,
        is_backwards=step in ("forward", "backward"),
    )
    elements, channels = options.by_shape(inputs.having(reads(plan.expressions)))
    padding = 0, -len(inputs.matrix) % CHANNEL_MULTIPLE
    input, matrix = (
        jnp.pad(inputs.input, [(0, 0), padding]),
        jnp.pad(inputs.matrix, [padding, (0, 0)]),
    )
    if wanted.input is not None:
        # If a block cannot hold whole rows, XLA computes the input's gradient from d_x.
        fits = rules.fits_one_strip(plan.problem(input, matrix, elements, channels), target)
        result = Named(d_input=dtype) if fits else Named(d_x=dtype)
        plan = dataclasses.replace(plan, written=plan.written | result)
    return plan, (input, matrix, elements, channels.map(jnp.ravel))


def _merge_splits(parts: Arrays, counts: Any) -> Arrays:
    """Merges the splits' moments, relative to the first mean so that a constant's is exact."""
    shares = (counts / counts.sum()).astype(jnp.float32)[:, None]
    distances = parts.mean - parts.mean[0]
    offset = (shares * distances).sum(0)
    squares = parts.squares * float(1 / counts.sum()) + shares * jnp.square(distances - offset)
    return Named(mean=parts.mean[0] + offset, var=squares.sum(0))


def _as_matrices(options: Options, inputs: Arrays) -> Arrays:
    batch = inputs.input.ndim - options.rank
    return inputs.map(
        lambda x: (
            lax.collapse(x, batch + 1) if holds_signs(x) else lax.collapse(x, batch, x.ndim - 1)
        )
    )


def _over_first_axis(function: Any, arrays: Arrays) -> Any:
    """`vmap` over the first axis, on which arrays of size 1 broadcast."""
    mapped = arrays.where(lambda x: len(x) > 1)
    shared = arrays.without(mapped).map(lambda x: x[0])
    if not mapped.values():
        return function(shared).map(lambda x: x[None])
    return jax.vmap(lambda own: function(own | shared))(mapped)


def _as_wanted(batch: int, result: Shape, array: jax.Array) -> jax.Array:
    summed = tuple(axis for axis in range(batch) if result.shape[axis] != array.shape[axis])
    array = array.sum(summed, jnp.float32) if summed else array
    return array.astype(result.dtype).reshape(result.shape)
