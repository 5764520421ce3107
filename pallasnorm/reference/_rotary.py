"""The rotary embeddings in plain `jax.numpy`."""

import jax
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._arguments import rotary as arguments
from pallasnorm._types import Layout
from pallasnorm.reference._rotary_math import rotary


def _run(call: arguments.RotaryCall) -> jax.Array:
    return rotary(call.options, call.operands)["y"]


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    inv_freq: ArrayLike,
    *,
    scale: float = 1.0,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
) -> jax.Array:
    """`pallasnorm.rope`, on XLA."""
    call = arguments.heads(x, layout, out_layout, interleaved)
    return _run(arguments.with_frequencies(call, positions, inv_freq, scale))


def rope_cached(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    rotary_dim: int | None = None,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
) -> jax.Array:
    """`pallasnorm.rope_cached`, on XLA."""
    call = arguments.heads(x, layout, out_layout, interleaved)
    call = arguments.with_tables(call, {"cos": cos, "sin": sin}, positions, rotary_dim)
    return _run(call)


def rope_freqs(
    x: ArrayLike,
    freqs: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    rotary_dim: int | None = None,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
) -> jax.Array:
    """`pallasnorm.rope_freqs`, on XLA."""
    call = arguments.heads(x, layout, out_layout, interleaved)
    return _run(arguments.with_tables(call, {"freqs": freqs}, positions, rotary_dim))


def rope_thd(
    x: ArrayLike,
    cu_seqlens: ArrayLike,
    freqs: ArrayLike,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> jax.Array:
    """`pallasnorm.rope_thd`, on XLA."""
    return _run(arguments.packed(x, cu_seqlens, freqs, rotary_dim, interleaved))


def rms_norm_rope(
    x: ArrayLike,
    weight: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    epsilon: float = 1e-6,
    weight_offset: float = 0.0,
    positions: ArrayLike | None = None,
    rotary_dim: int | None = None,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`pallasnorm.rms_norm_rope`, on XLA."""
    call = arguments.heads(x, layout, out_layout, interleaved)
    call = arguments.with_tables(call, {"cos": cos, "sin": sin}, positions, rotary_dim)
    return _run(arguments.with_norm(call, weight, epsilon, weight_offset, out_dtype))
