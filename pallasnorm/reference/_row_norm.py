"""The row norms in plain `jax.numpy`."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._arguments import row_norm as arguments
from pallasnorm._types import Axes, Quantize
from pallasnorm.reference._row_norm_math import row_norm
from pallasnorm.reference._shared import Average


def _run(call: arguments.RowNormCall) -> Any:
    return call.pack(row_norm(call.options, call.operands, Average(call.axes)))


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    quantize: Quantize | None = None,
    return_stats: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`pallasnorm.rms_norm`, on XLA."""
    call = arguments.norm(
        x,
        weight,
        bias,
        centred=False,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        quantize=quantize,
        return_stats=return_stats,
        out_dtype=out_dtype,
    )
    return _run(call)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    quantize: Quantize | None = None,
    return_stats: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`pallasnorm.layer_norm`, on XLA."""
    call = arguments.norm(
        x,
        weight,
        bias,
        centred=True,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        quantize=quantize,
        return_stats=return_stats,
        out_dtype=out_dtype,
    )
    return _run(call)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    pre_bias: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    epsilon: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    quantize: Quantize | None = None,
    return_stats: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`pallasnorm.add_rms_norm`, on XLA."""
    call = arguments.norm(
        x,
        weight,
        bias,
        centred=False,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        quantize=quantize,
        return_stats=return_stats,
        out_dtype=out_dtype,
        add={"residual": residual, "pre_bias": pre_bias, "gate": gate},
    )
    return _run(call)


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    pre_bias: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    epsilon: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    quantize: Quantize | None = None,
    return_stats: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`pallasnorm.add_layer_norm`, on XLA."""
    call = arguments.norm(
        x,
        weight,
        bias,
        centred=True,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        quantize=quantize,
        return_stats=return_stats,
        out_dtype=out_dtype,
        add={"residual": residual, "pre_bias": pre_bias, "gate": gate},
    )
    return _run(call)


def ada_layer_norm(
    x: ArrayLike,
    scale: ArrayLike,
    shift: ArrayLike,
    *,
    scale_offset: float = 0.0,
    epsilon: float = 1e-6,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`pallasnorm.ada_layer_norm`, on XLA."""
    modulators = {"scale": scale, "shift": shift}
    call = arguments.ada_norm(
        x, modulators, scale_offset=scale_offset, epsilon=epsilon, out_dtype=out_dtype
    )
    return _run(call)


def ada_layer_norm_zero(
    x: ArrayLike,
    scale: ArrayLike,
    shift: ArrayLike,
    gate: ArrayLike,
    *,
    scale_offset: float = 0.0,
    epsilon: float = 1e-6,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`pallasnorm.ada_layer_norm_zero`, on XLA."""
    modulators = {"scale": scale, "shift": shift, "gate": gate}
    call = arguments.ada_norm(
        x, modulators, scale_offset=scale_offset, epsilon=epsilon, out_dtype=out_dtype
    )
    return _run(call)
