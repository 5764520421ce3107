"""The forward kernel: a tile of rows goes from global memory to registers and back, once."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallasnorm._types import Arrays, RowNormOptions, Shapes
from pallasnorm.kernels import _axes, _simt
from pallasnorm.kernels._row_norm import tiling as tilings
from pallasnorm.kernels._row_norm.cursor import Cursor
from pallasnorm.kernels._simt import Machine, Ref
from pallasnorm.kernels._target import Target

_ADDED = ("x", "pre_bias", "gate", "residual")

# The float32 just below one half. Adding one half itself would round this very number up to 1.
_ALMOST_HALF = 0.5 - 2.0**-25


def forward(options: RowNormOptions, inputs: Arrays, results: Shapes, target: Target) -> Arrays:
    """Computes those of `y`, `h`, `mean` and `rstd` that are in `results`."""
    if 0 in _axes.full_shape(inputs):
        return {name: jnp.zeros_like(result) for name, result in results.items()}

    operands, outputs = _axes.merge_leading(inputs, results)
    shape = _axes.full_shape(operands)
    axis, tiling = tilings.for_forward(options, operands, target)
    blocks = _axes.replace(shape[:-1], axis, _axes.cdiv(shape[axis], tiling.rows))

    def kernel(
        machine: Machine, operands_gmem: dict[str, Ref], outputs_gmem: dict[str, Ref], _: None
    ) -> None:
        at = Cursor(machine, tiling, shape, axis, _axes.unravel(machine.block, blocks))
        _normalise_tile(options, at, operands_gmem, outputs_gmem)

    name = "layer_norm_forward" if options.centred else "rms_norm_forward"
    grid = tiling.grid(math.prod(blocks))
    computed = _simt.launch(kernel, operands, outputs, grid=grid, target=target, name=name)
    return {name: computed[name].reshape(result.shape) for name, result in results.items()}


def _normalise_tile(
    options: RowNormOptions, at: Cursor, operands_gmem: dict[str, Ref], outputs_gmem: dict[str, Ref]
) -> None:
    # All loads start before anything waits, so that a block pays the latency of memory once.
    order = sorted(operands_gmem, key=lambda name: name not in _ADDED)
    loaded = {name: at.load(operands_gmem[name]) for name in order}
    at.machine.join_team()

    def operand(name: str) -> jax.Array:
        return loaded[name].astype(jnp.float32)

    h = operand("x")
    if "pre_bias" in loaded:
        h += operand("pre_bias")
    if "gate" in loaded:
        h *= operand("gate")
    if "residual" in loaded:
        h += operand("residual")
    if options.h_dtype is not None:
        h = h.astype(options.h_dtype)
        if "h" in outputs_gmem:
            at.store(outputs_gmem["h"], h)
        h = h.astype(jnp.float32)

    stats = {}
    if options.centred:
        h, stats["mean"] = at.centre(h)
    [variance] = at.row_means([h * h], round=1)
    stats["rstd"] = lax.rsqrt(variance + options.epsilon)
    for name, value in stats.items():
        if name in outputs_gmem:
            at.store_per_row(outputs_gmem[name], value)
    if "y" not in outputs_gmem:
        return

    y = h * at.tile.spread(stats["rstd"])
    if "weight" in loaded:
        weight = operand("weight")
        y *= weight + options.weight_offset if options.weight_offset else weight
    if "bias" in loaded:
        y += operand("bias")
    if "out_gate" in loaded:
        y *= operand("out_gate")
    if options.bounds is not None:
        y = _quantise(
            options, lax.clamp(options.bounds[0], y * operand("out_scale"), options.bounds[1])
        )
    at.store(outputs_gmem["y"], y)


def _quantise(options: RowNormOptions, clipped: jax.Array) -> jax.Array:
    """A value that the cast to y's dtype leaves right. Whole bounds let the clip come first."""
    if options.y_dtype != jnp.int8:
        return clipped
    if options.rounding == "half_even":
        return lax.round(clipped, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)
    return (clipped + jnp.where(clipped < 0, -_ALMOST_HALF, _ALMOST_HALF)).astype(jnp.int32)
