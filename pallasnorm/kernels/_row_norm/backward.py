"""The backward kernel: every gradient from one read of h and of the cotangents.

    load the weights, and clear a float32 sum for each parameter's gradient
    for each tile of the block (about one block an SM), through a pipeline:
        x̂ = (h - mean) * rstd;  g = d_y * out_gate * the activation's slope * weight
        d_h = rstd * (g - x̂ * row mean(g * x̂) - row mean(g)) + the cotangent of h
        in a sandwich, the same again, from d_h through the branch's norm
        store the gradients that have a value for each row, and add the others to their sums
    store the block's sums as one partial row each, which a second, small launch adds up

The order of every sum is fixed, so results repeat bit for bit.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallasnorm._operands import Shape, broadcast_shape, reshape_like, zeros
from pallasnorm.kernels._common import axes, partial_sums
from pallasnorm.kernels._common.warpgroup import Ref
from pallasnorm.kernels._row_norm.config import Config
from pallasnorm.kernels._row_norm.iterator import Block, TileIterator
from pallasnorm.kernels._row_norm.launcher import launch, merged, rules, width_last
from pallasnorm.kernels._row_norm.operands import BackwardInputs, Gradients, Options
from pallasnorm.kernels._target import Target

# The reductions of a step.
_NORM, _PER_ROW_OPERANDS, _BRANCH = 0, 1, 2

type _Tiles = Gradients[jax.Array]


def backward(
    options: Options,
    inputs: BackwardInputs[jax.Array],
    wanted: Gradients[Shape],
    target: Target,
    config: Config | None = None,
) -> Gradients[jax.Array]:
    """A launch for each axis of `_plan`. A `config` stands in for the rule on its own axis."""
    if 0 in broadcast_shape(inputs):
        return zeros(wanted)
    rows, launches = _plan(options, inputs, wanted)
    gradients = Gradients[jax.Array]()
    for axis, outputs in launches.items():
        own = config if config and config.axis == axis else None
        own = own or _candidates(options, rows, outputs, axis, target)[0]
        gradients |= _launch(options, rows, outputs, own, target)
    if _residual_equals_x(options, inputs, wanted):
        gradients = dataclasses.replace(gradients, residual=gradients.x)
    if _out_residual_equals_d_y(inputs, wanted):
        gradients = dataclasses.replace(gradients, out_residual=inputs.d_y)
    return reshape_like(wanted, gradients)


def configs(
    options: Options, inputs: BackwardInputs[jax.Array], wanted: Gradients[Shape], target: Target
) -> list[Config]:
    rows, launches = _plan(options, inputs, wanted)
    return [
        config
        for axis, outputs in launches.items()
        for config in _candidates(options, rows, outputs, axis, target)
    ]


def _candidates(
    options: Options,
    inputs: BackwardInputs[jax.Array],
    wanted: Gradients[Shape],
    axis: int,
    target: Target,
) -> list[Config]:
    shapes = width_last(options, inputs), width_last(options, wanted)
    return list(rules(options).backward_candidates(options, *shapes, axis, target))


def _residual_equals_x(
    options: Options, inputs: BackwardInputs[jax.Array], wanted: Gradients[Shape]
) -> bool:
    """Whether one array can serve as both their gradients."""
    is_plain_add = inputs.gate is None and not options.is_sandwich
    return is_plain_add and wanted.x is not None and wanted.x == wanted.residual


def _out_residual_equals_d_y(inputs: BackwardInputs[jax.Array], wanted: Gradients[Shape]) -> bool:
    own, d_y = wanted.out_residual, inputs.d_y
    return own is not None and (own.shape, own.dtype) == (d_y.shape, d_y.dtype)


def _plan(
    options: Options, inputs: BackwardInputs[jax.Array], wanted: Gradients[Shape]
) -> tuple[BackwardInputs[jax.Array], dict[int, Gradients[Shape]]]:
    """The merged inputs, and the gradients of each launch by the axis along which it loops.

    There is one launch, unless two gradients are sums over different axes, as a per-sample scale's
    and a per-position shift's are. A second read then costs less than partial sums of x's size.
    """
    if _residual_equals_x(options, inputs, wanted):
        wanted = dataclasses.replace(wanted, residual=None)
    if _out_residual_equals_d_y(inputs, wanted):
        wanted = dataclasses.replace(wanted, out_residual=None)
    inputs, pending = merged(options, inputs, wanted)
    shape, launches = broadcast_shape(width_last(options, inputs)), {}

    def served(axis: int) -> Gradients[Shape]:
        """Those that a loop along `axis` can write for each row, or sum as it goes."""
        rows = width_last(options, pending)
        return pending.only(rows.where(lambda x: x.shape[:-1] == shape[:-1] or x.shape[axis] == 1))

    while pending.values():
        axis = max(range(len(shape) - 1), key=lambda a: (len(served(a).values()), shape[a]))
        launches[axis] = served(axis)
        pending = pending.without(launches[axis])
    return inputs, launches


def _launch(
    options: Options,
    inputs: BackwardInputs[jax.Array],
    wanted: Gradients[Shape],
    config: Config,
    target: Target,
) -> Gradients[jax.Array]:
    shape = broadcast_shape(width_last(options, inputs))
    summed = width_last(options, wanted).where(lambda result: result.shape[:-1] != shape[:-1])
    spread = Gradients[Shape]()
    partial = jax.ShapeDtypeStruct((*config.blocks(shape), shape[-1]), jnp.float32)
    scratch = None
    if options.inner_rank:
        # A block sums across its strip, so what varies along the inner axis is left to XLA.
        spread = wanted.only(summed.where(lambda result: result.shape[-2] > 1))
        summed = summed.without(spread)
    elif summed.values():
        scratch = partial_sums.buffer(config.tile, config.row_groups)
    # Where one block has all the rows of a sum, it stores the gradient itself.
    unfinished = summed.where(lambda result: result.shape != partial.shape)
    sums = summed | unfinished.map(lambda _: partial)
    whole = jax.ShapeDtypeStruct(broadcast_shape(inputs), jnp.float32)

    def kernel(block: Block[BackwardInputs[Ref]], gmem: Gradients[Ref], sums_smem: Ref) -> None:
        def on_tile(at: TileIterator, tiles: BackwardInputs[jax.Array], sums: _Tiles) -> _Tiles:
            gradients = _gradients(options, at, tiles)
            _store_rows(at, gmem.without(summed), gradients)
            return sums.map(at.add_to_sum, gradients)

        first, sums_gmem = block.first, gmem.only(summed)
        totals = block.loop(on_tile, sums_gmem.map(lambda _: first.empty_sum()))
        first.store_sums(totals, sums_gmem, sums_smem)

    # A strided block's partial row is a matrix of one column.
    column = (1,) if options.inner_rank else ()
    computed: Gradients[jax.Array] = launch(
        kernel,
        options,
        inputs,
        wanted
        | spread.map(lambda _: whole)
        | sums.map(lambda x: axes.reshape(x, x.shape + column)),
        config,
        target,
        name=f"{options.name}_backward",
        rounds=1 + (_BRANCH if options.is_sandwich else _PER_ROW_OPERANDS),
        scratch=scratch,
    )
    computed |= reshape_like(sums, computed)
    return computed | partial_sums.finish(computed, unfinished | spread, target)


def _gradients(options: Options, at: TileIterator, tiles: BackwardInputs[jax.Array]) -> _Tiles:
    """Each element's contribution to each gradient. The compiler drops those that go unused.

    Past the end of a row, and past the last row, `d_y` is zero, so the sums need no mask.
    """
    h, branch = tiles.h, tiles.x
    gate = None if tiles.gate is None else at.activate(options.gate_activation, tiles.gate)
    if gate is not None and options.h_dtype is None:
        h, branch = at.gated(options, h, gate), h
    normalised = (h if tiles.mean is None else h - tiles.mean) * tiles.rstd
    weight = None if tiles.weight is None else options.with_offset(tiles.weight)
    z = normalised if weight is None else normalised * weight
    if tiles.bias is not None:
        z += tiles.bias

    d_z, d_out_gate = tiles.d_y, None
    if tiles.out_gate is not None:
        d_z *= at.activate(options.gate_activation, tiles.out_gate)
        gated = at.activate(options.activation, z)
        d_out_gate = at.pull_back(options.gate_activation, tiles.out_gate, tiles.d_y * gated)
    d_z = at.pull_back(options.activation, z, d_z)
    g = d_z if weight is None else d_z * weight
    d_h = at.through_norm(options, g, normalised, tiles.rstd, round=_NORM)
    if tiles.d_h is not None:
        d_h += tiles.d_h

    d_x, d_gate, d_branch_weight = d_h if gate is None else d_h * gate, None, None
    if tiles.gate is not None and branch is not None:
        branch = branch if tiles.pre_bias is None else branch + tiles.pre_bias
        d_gate = at.pull_back(options.gate_activation, tiles.gate, d_h * branch)
    if tiles.branch_rstd is not None and branch is not None:
        unit = branch * tiles.branch_rstd
        d_branch_weight = d_h * unit
        if tiles.branch_weight is not None:
            d_x *= options.with_offset(tiles.branch_weight)
        d_x = at.through_norm(options, d_x, unit, tiles.branch_rstd, round=_BRANCH)
    return Gradients(
        x=d_x,
        residual=d_h,
        pre_bias=d_x,
        branch_weight=d_branch_weight,
        gate=d_gate,
        weight=d_z * normalised,
        bias=d_z,
        out_gate=d_out_gate,
        out_residual=tiles.d_y,
    )


def _store_rows(at: TileIterator, gmem: Gradients[Ref], gradients: _Tiles) -> None:
    """An operand with one value a row gets the sum of that row's contributions."""
    per_row = gmem.where(lambda ref: at.shape_of(ref)[-1] != at.width)
    for ref, value in gmem.without(per_row).zip(gradients):
        at.store(ref, value)
    if pairs := per_row.zip(gradients):
        values = [at.zero_padding(value) for _, value in pairs]
        totals = at.row_sums(values, round=_PER_ROW_OPERANDS)
        for (ref, _), total in zip(pairs, totals, strict=True):
            at.store_per_row(ref, total)
