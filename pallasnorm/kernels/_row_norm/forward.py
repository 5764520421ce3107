"""The forward kernel: a tile of rows goes from global memory to registers and back, once.

for each tile of the block (most configs give it one):
    load x, the residual and the weights
    h = residual + gate * branch, rounded;  store h   in a sandwich, the branch is normalised too
    mean = row sum(h) / width                         LayerNorm only
    rstd = rsqrt(row sum((h - mean)²) / width + epsilon)
    y = out_gate * activation(weight * (h - mean) * rstd + bias) + out_residual
    quantise y if that is asked for;  store y
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallasnorm._operands import Shape, broadcast_shape, reshape_like, zeros
from pallasnorm.kernels._common.warpgroup import Ref
from pallasnorm.kernels._row_norm import quantise
from pallasnorm.kernels._row_norm.config import Config
from pallasnorm.kernels._row_norm.iterator import Block, TileIterator
from pallasnorm.kernels._row_norm.launcher import launch, merged, rules, width_last
from pallasnorm.kernels._row_norm.operands import Inputs, Options, Results
from pallasnorm.kernels._target import Target

# The reductions of a step. A sandwich has no mean, so its branch's norm takes that round.
_MEAN, _BRANCH, _VARIANCE, _AMAX = 0, 0, 1, 2


def forward(
    options: Options,
    inputs: Inputs[jax.Array],
    wanted: Results[Shape],
    target: Target,
    config: Config | None = None,
) -> Results[jax.Array]:
    if 0 in broadcast_shape(inputs):
        return zeros(wanted)
    # The dtype that holds h's values. Where h is not rounded, only a gate makes it differ from x.
    h_dtype = options.h_dtype or (inputs.x.dtype if inputs.gate is None else np.dtype(np.float32))

    def kernel(block: Block[Inputs[Ref]], results_gmem: Results[Ref], _: None) -> None:
        block.loop(lambda at, tiles, _: _tile(options, h_dtype, at, tiles, results_gmem), None)

    inputs, outputs = merged(options, inputs, wanted)
    config = config or rules(options).choose_forward(options, width_last(options, inputs), target)
    name, rounds = f"{options.name}_forward", 1 + (_AMAX if options.scaling else _VARIANCE)
    computed = launch(kernel, options, inputs, outputs, config, target, name=name, rounds=rounds)
    return reshape_like(wanted, computed)


def configs(
    options: Options, inputs: Inputs[jax.Array], wanted: Results[Shape], target: Target
) -> Iterator[Config]:
    rows = width_last(options, merged(options, inputs, wanted)[0])
    yield from rules(options).forward_candidates(options, rows, target)


def _tile(
    options: Options,
    h_dtype: np.dtype,
    at: TileIterator,
    tiles: Inputs[jax.Array],
    results_gmem: Results[Ref],
) -> None:
    h = tiles.x
    if tiles.pre_bias is not None:
        h = at.zero_padding(h + tiles.pre_bias)
    if options.is_sandwich:
        branch_rstd = lax.rsqrt(_mean_square(options, at, h, _BRANCH) + options.epsilon)
        if results_gmem.branch_rstd is not None:
            at.store_per_row(results_gmem.branch_rstd, branch_rstd)
        h *= at.broadcast(branch_rstd)
    if tiles.branch_weight is not None:
        h *= options.with_offset(tiles.branch_weight)
    if tiles.gate is not None:
        gate = at.activate(options.gate_activation, tiles.gate)
        h = at.gated(options, h, gate) if tiles.residual is None else h * gate
    if tiles.residual is not None:
        h += tiles.residual
    if options.h_dtype is not None:
        h = h.astype(h_dtype)
        if results_gmem.h is not None:
            at.store(results_gmem.h, h)
        h = at.wg.widen(at.tile, h)

    if options.centred:
        h, mean, variance = _centre(at, h, h_dtype)
    else:
        variance = _mean_square(options, at, h, _VARIANCE)
    rstd = lax.rsqrt(variance + options.epsilon)
    if results_gmem.mean is not None:
        at.store_per_row(results_gmem.mean, mean)
    if results_gmem.rstd is not None:
        at.store_per_row(results_gmem.rstd, rstd)
    if results_gmem.y is None and results_gmem.scales is None:
        return

    y = h * at.broadcast(rstd)
    if tiles.weight is not None:
        y *= options.with_offset(tiles.weight)
    if tiles.bias is not None:
        y += tiles.bias
    y = at.activate(options.activation, y)
    if tiles.out_gate is not None:
        y *= at.activate(options.gate_activation, tiles.out_gate)
    if tiles.out_residual is not None:
        y += tiles.out_residual
    if tiles.out_scale is not None:
        y *= tiles.out_scale
    if options.scaling is not None:
        y = quantise.by_own_scales(options, at, y, results_gmem.scales, round=_AMAX)
    if options.is_quantised:
        y = quantise.clipped_and_rounded(options, y)
    if results_gmem.y is not None:
        at.store(results_gmem.y, y)


def _mean_square(options: Options, at: TileIterator, h: jax.Array, round: int) -> jax.Array:
    [squares] = at.row_sums([h * h], round=round)
    return squares * options.share(at.width)


def _centre(
    at: TileIterator, h: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`h - mean`, the mean and the variance, for an h whose values fit `dtype`.

    A constant row must centre to exactly zero, or rstd would blow its rounding error up to about 1.
    """
    [total] = at.row_sums([h], round=_MEAN)
    estimate = at.over_width(total)
    distances = at.zero_padding(h - at.broadcast(estimate))
    if at.width <= 2 ** (jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant):
        # float32 has the bits to add up that many equal values exactly.
        [squares] = at.row_sums([distances * distances], round=_VARIANCE)
        return distances, estimate, squares * (1 / at.width)
    # The corrected two-pass algorithm: the second sum also measures the first one's error.
    sums = at.row_sums([distances, distances * distances], round=_VARIANCE)
    error, mean_square = (total * (1 / at.width) for total in sums)
    mean, variance = estimate + error, jnp.maximum(mean_square - error * error, 0.0)
    return distances - at.broadcast(mean - estimate), mean, variance
