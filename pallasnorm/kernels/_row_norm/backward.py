"""The backward kernel: every gradient from one read of h and of the cotangents.

A block strides over tiles of rows. It writes the gradients that have a value for each row, and sums
the others in float32 registers into one partial row, which a second, small step adds up. The order
of every sum is fixed, so results repeat bit for bit.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm._types import Arrays, RowNormOptions, Shapes
from pallasnorm.kernels import _axes, _simt
from pallasnorm.kernels._row_norm import tiling as tilings
from pallasnorm.kernels._row_norm.cursor import Cursor
from pallasnorm.kernels._row_norm.tiling import Tiling
from pallasnorm.kernels._simt import LANES, Machine, Ref, Tile
from pallasnorm.kernels._target import Target


def backward(options: RowNormOptions, inputs: Arrays, results: Shapes, target: Target) -> Arrays:
    """Computes the gradients in `results` from `h`, `d_y`, `d_h` and the operands they need."""
    if 0 in _axes.full_shape(inputs):
        return {name: jnp.zeros_like(result) for name, result in results.items()}
    if "gate" not in inputs and "x" in results and results["x"] == results.get("residual"):
        rest = {name: result for name, result in results.items() if name != "residual"}
        gradients = backward(options, inputs, rest, target)
        return {**gradients, "residual": gradients["x"]}

    operands, pending = _axes.merge_leading(inputs, results)
    shape = _axes.full_shape(operands)
    gradients = {}
    # One pass, unless two gradients are sums over different axes, as a per-sample scale's and a
    # per-position shift's are. A second read then costs less than partial sums of x's size.
    while pending:
        axis = max(range(len(shape) - 1), key=lambda a: (len(_served(pending, shape, a)), shape[a]))
        gradients |= _launch(options, operands, _served(pending, shape, axis), axis, target)
        pending = {name: result for name, result in pending.items() if name not in gradients}
    return {name: gradients[name].reshape(result.shape) for name, result in results.items()}


def _served(results: Shapes, shape: tuple[int, ...], axis: int) -> Shapes:
    """The gradients that a walk along `axis` can write for each row, or sum as it goes."""
    return {
        name: result
        for name, result in results.items()
        if result.shape[:-1] == shape[:-1] or result.shape[axis] == 1
    }


def _launch(
    options: RowNormOptions, operands: Arrays, results: Shapes, axis: int, target: Target
) -> Arrays:
    shape = _axes.full_shape(operands)
    summed = [name for name, result in results.items() if result.shape[:-1] != shape[:-1]]
    tiling = tilings.for_backward(operands, results, len(summed), axis, target)
    blocks = _axes.replace(shape[:-1], axis, tiling.splits)
    partial = jax.ShapeDtypeStruct((*blocks, shape[-1]), jnp.float32)
    partials = [name for name in summed if results[name].shape != partial.shape]
    has_shared_sums = bool(summed) and tiling.rows > 1

    def kernel(
        machine: Machine,
        operands_gmem: dict[str, Ref],
        outputs_gmem: dict[str, Ref],
        sums_smem: Ref,
    ) -> None:
        first = Cursor(machine, tiling, shape, axis, _axes.unravel(machine.block, blocks))
        written_gmem = {name: ref for name, ref in outputs_gmem.items() if name not in summed}
        sums = _walk(options, first, operands_gmem, written_gmem, summed)
        for i, name in enumerate(summed):
            if i and has_shared_sums:
                machine.sync_block()  # The last sum's readers are done with the buffer.
            _store_partial(first, outputs_gmem[name], sums[name], sums_smem)

    computed: Arrays = _simt.launch(
        kernel,
        operands,
        results | dict.fromkeys(partials, partial),
        scratch=plgpu.SMEM((tiling.rows, tiling.block_columns), jnp.float32)
        if has_shared_sums
        else None,
        grid=tiling.grid(math.prod(blocks)),
        target=target,
        name="layer_norm_backward" if options.centred else "rms_norm_backward",
    )
    for name in partials:
        axes = tuple(axis for axis, size in enumerate(results[name].shape) if size == 1)
        computed[name] = computed[name].sum(axes, keepdims=True).astype(results[name].dtype)
    return computed


def _walk(
    options: RowNormOptions,
    first: Cursor,
    operands_gmem: dict[str, Ref],
    written_gmem: dict[str, Ref],
    summed: list[str],
) -> Arrays:
    """Visits every `splits`-th tile from `first` on. Returns each lane's share of the sums."""
    tiling, axis = first.tiling, first.axis
    streamed_gmem = {name: ref for name, ref in operands_gmem.items() if first.is_streamed(ref)}

    def cursor(step: jax.Array | int) -> Cursor:
        index = _axes.replace(first.index, axis, first.index[axis] + step * tiling.splits)
        return dataclasses.replace(first, index=index, step=step)

    def prefetch(step: jax.Array | int) -> None:
        for ref in streamed_gmem.values():
            cursor(step).prefetch(ref)

    held = {
        name: first.load(ref) for name, ref in operands_gmem.items() if name not in streamed_gmem
    }
    for step in range(1, tiling.prefetch):
        prefetch(step)
    first.machine.join_team()

    def visit(step: jax.Array, sums: Arrays) -> Arrays:
        at = cursor(step)
        loaded = {name: at.load(ref) for name, ref in streamed_gmem.items()}
        if tiling.prefetch:
            prefetch(step + tiling.prefetch)
        values = {name: value.astype(jnp.float32) for name, value in (held | loaded).items()}
        gradients = _tile_gradients(options, at, values)
        _store_rows(at, written_gmem, gradients)
        return {name: total + gradients[name] for name, total in sums.items()}

    tiles = _axes.cdiv(first.shape[axis], tiling.rows)
    steps = lax.div(tiles - 1 - first.index[axis], tiling.splits) + 1
    sums: Arrays = lax.fori_loop(0, steps, visit, dict.fromkeys(summed, first.tile.zeros()))
    return sums


def _tile_gradients(options: RowNormOptions, at: Cursor, values: Arrays) -> Arrays:
    """Each element's contribution to each gradient. The compiler drops those that go unused."""
    h, spread = values["h"], at.tile.spread
    d_affine = values["d_y"] * values["out_gate"] if "out_gate" in values else values["d_y"]
    weight = values.get("weight")
    if weight is not None and options.weight_offset:
        weight += options.weight_offset
    g = d_affine if weight is None else d_affine * weight

    if options.centred:
        h, _ = at.centre(h)
        variance, mean_gh, mean_g = at.row_means([h * h, g * h, g], round=1)
        g -= spread(mean_g)
    else:
        variance, mean_gh = at.row_means([h * h, g * h], round=1)
    # A row past the end is all zeros, and with epsilon 0 would put a NaN in the sums.
    rstd = at.zero_missing_rows(lax.rsqrt(variance + options.epsilon))
    normalised = h * spread(rstd)
    d_h = (g - normalised * spread(mean_gh * rstd)) * spread(rstd)
    if "d_h" in values:
        d_h += values["d_h"]
    d_x = d_h * values["gate"] if "gate" in values else d_h

    gradients = {
        "residual": d_h,
        "x": d_x,
        "pre_bias": d_x,
        "weight": d_affine * normalised,
        "bias": d_affine,
    }
    if "x" in values:
        gradients["gate"] = d_h * (
            values["x"] + values["pre_bias"] if "pre_bias" in values else values["x"]
        )
    if weight is not None and "bias" in values:
        gradients["out_gate"] = values["d_y"] * (normalised * weight + values["bias"])
    return gradients


def _store_rows(at: Cursor, written_gmem: dict[str, Ref], gradients: Arrays) -> None:
    per_row = [name for name, ref in written_gmem.items() if not at.is_per_column(ref)]
    for name, ref in written_gmem.items():
        if name not in per_row:
            at.store(ref, gradients[name])
    if per_row:
        totals = at.row_sums([at.zero_padding(gradients[name]) for name in per_row], round=2)
        for name, total in zip(per_row, totals, strict=True):
            at.store_per_row(written_gmem[name], total)


def _store_partial(at: Cursor, partials_gmem: Ref, sums: jax.Array, sums_smem: Ref | None) -> None:
    """Adds up the block's rows of `sums`, and stores them as the block's row of partial sums."""
    machine, tiling, tile = at.machine, at.tiling, at.tile
    columns = at.columns
    if sums_smem is not None:
        # Several rows means one block a row, so the block's columns are the array's.
        machine.store(tile, sums_smem, tile.lane_rows(machine.team * tile.rows), columns, sums)
        machine.sync_block()
        tile = _row_tile(tiling)
        columns = tile.lane_columns(machine.warpgroup * tile.columns)
        sums = lax.fori_loop(
            0,
            tiling.rows,
            lambda row, total: total + machine.load(tile, sums_smem, tile.lane_rows(row), columns),
            tile.zeros(),
            unroll=math.gcd(tiling.rows, 8),
        )
    row = tile.lane_rows(at.index[at.axis])
    machine.store(tile, at.view(partials_gmem), row, columns, sums.astype(partials_gmem.dtype))


def _row_tile(tiling: Tiling) -> Tile:
    """A tile that spreads one row over all the lanes of the block."""
    vector = min(tiling.tile.vector, 4)
    lanes = LANES * tiling.teams * tiling.team_warpgroups
    return Tile(LANES, _axes.cdiv(tiling.block_columns, lanes * vector), vector)
