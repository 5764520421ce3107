"""The public rotary embeddings."""

import jax
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._types import Implementation, Layout
from pallasnorm.kernels._rotary.operands import Shared
from pallasnorm.ops._rotary import spec as specs
from pallasnorm.ops._rotary.op import FAMILY, run


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    inv_freq: ArrayLike,
    *,
    scale: float = 1.0,
    rotary_start: int = 0,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Rotates each pair of channels `(a, b)` by `θ = position * inv_freq`, with no table in memory.

        a' = scale * (a * cos θ - b * sin θ)
        b' = scale * (b * cos θ + a * sin θ)

    The angles are float32 whatever x's dtype. A float32 result has their exact sines. For a 16-bit
    one the kernel uses the card's fast sines, within 1e-6 of those at any position.

    Args:
      x: Queries or keys with the axes of `layout`; or with three axes, those without b.
      positions: Integers or floats, `(s,)` or `(b, s)`. For several coordinates, see `rope_tables`.
      inv_freq: `(m,)`, as from `rope_inv_freq`. `2 * m` channels are rotated, and the rest are
        copied.
      scale: Multiplies cos and sin, as YaRN needs.
      rotary_start: The first channel that turns: 128 for the last 64 of MLA's 192.
      layout: `"bshd"`, `"sbhd"` or `"bhsd"`: batch, sequence, heads and channels.
      out_layout: The layout of the result, which the kernel writes directly; x's by default.
      interleaved: Pairs channel `2i` with `2i + 1`, and not channel `i` with `i + m`.
      out_dtype: Of the result; x's by default.
      implementation: `"pallas"`, `"interpret"`, `"xla"`, or `None` to choose. See
        `use_implementation`.
    """
    spec = specs.heads(x, layout, out_layout, interleaved, rotary_start, out_dtype)
    return run(specs.with_frequencies(spec, positions, inv_freq, scale), implementation)


def rope_cached(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Rotates by tables of cosines and sines. With `m = rotary_dim / 2` and `i < m`:

        y[i]     = x[i]     * cos[i]     - x[i + m] * sin[i]
        y[i + m] = x[i + m] * cos[i + m] + x[i]     * sin[i + m]

    Args:
      cos: `(s, w)`, `(b, s, w)`, or of x's rank and broadcast, as apex's `(s, 1, 1, w)`. The width
        `w` is `rotary_dim`, or half of it for one value a pair. A longer table is read from its
        start. Its dtype need not be x's. A table of full width must be made for the same
        `interleaved` as the call's: `rope_tables`' default one is wrong for `interleaved=True`.
      sin: Of the same shape.
      positions: `(s,)` or `(b, s)` rows to pick from `(s, w)` tables, as in decoding. A traced
        position outside the table gives NaN.
      rotary_dim: How many channels are rotated; the rest are copied. By default it is `w`, which
        must then exceed half the channels from `rotary_start` on: a narrower table could be of
        either width.

    The other arguments are those of `rope`.
    """
    spec = specs.heads(x, layout, out_layout, interleaved, rotary_start, out_dtype)
    spec = specs.with_cos_and_sin(spec, cos, sin, positions, rotary_dim)
    return run(spec, implementation)


def rope_freqs(
    x: ArrayLike,
    freqs: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Rotates by a table of angles: `rope_cached(x, cos(freqs), sin(freqs), ...)`, in one pass."""
    spec = specs.heads(x, layout, out_layout, interleaved, rotary_start, out_dtype)
    return run(specs.with_angles(spec, freqs, positions, rotary_dim), implementation)


def rope_thd(
    x: ArrayLike,
    cu_seqlens: ArrayLike,
    freqs: ArrayLike,
    *,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`rope_freqs` on packed sequences: a token's position is its offset in its own sequence.

    Args:
      x: `(tokens, heads, dim)`.
      cu_seqlens: Each sequence's start, then the last one's end. It may be traced, so that a new
        packing does not recompile. Tokens past the end pass through unchanged.
      freqs: Angles, `(max_s, w)` or `(max_s, 1, 1, w)`.

    The other arguments are those of `rope_cached`.
    """
    x = specs.tokens_and_heads(x)
    spec = specs.heads(x, "bshd", None, interleaved, rotary_start, out_dtype)
    return run(specs.in_sequences(spec, cu_seqlens, freqs, rotary_dim), implementation)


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
    rotary_start: int = 0,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """QK-norm and the rotation in one pass, with no rounding in between.

        y = rope_cached(rms_norm(x, weight), cos, sin)

    `weight` is `(dim,)`, or has x's rank and broadcasts, as `(1, 1, heads, dim)`. The other
    arguments are those of `rms_norm` and `rope_cached`.
    """
    spec = specs.heads(x, layout, out_layout, interleaved, rotary_start, out_dtype)
    spec = specs.with_cos_and_sin(spec, cos, sin, positions, rotary_dim)
    return run(specs.with_norm(spec, weight, epsilon, weight_offset), implementation)


def qkv_rope(
    qkv: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    num_heads: int,
    num_kv_heads: int,
    q_weight: ArrayLike | None = None,
    k_weight: ArrayLike | None = None,
    epsilon: float = 1e-6,
    weight_offset: float = 0.0,
    positions: ArrayLike | None = None,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    layout: Layout = "bshd",
    out_layout: Layout | None = None,
    interleaved: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits a packed projection, and normalises and rotates q and k, in one pass each way.

        q, k, v = split(qkv)
        q = rms_norm_rope(q, q_weight, cos, sin);  k = rms_norm_rope(k, k_weight, cos, sin)

    Args:
      qkv: `(b, s, num_heads + 2 * num_kv_heads, dim)`: the heads of q, then of k, then of v.
      q_weight: As the `weight` of `rms_norm_rope`, for q's shape. Without it q is only rotated; for
        a norm with no weight, pass 1.0.
      k_weight: The same for k.

    The other arguments are those of `rms_norm_rope`. `out_layout` and `out_dtype` apply to all
    three results.
    """
    spec = specs.heads(qkv, layout, out_layout, interleaved, rotary_start, out_dtype, name="qkv")
    spec = specs.with_cos_and_sin(spec, cos, sin, positions, rotary_dim)
    weights = Shared(weight=q_weight, k_weight=k_weight)
    spec = specs.with_packing(spec, num_heads, num_kv_heads, weights, epsilon, weight_offset)
    results = FAMILY.call(spec, implementation)
    return results.y, results.k, results.v
