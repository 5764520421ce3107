"""Tables of cosines and sines, for positions with one coordinate or several."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallasnorm._warnings import warn_once
from pallasnorm.ops import _checks as checks
from pallasnorm.ops._rotary import spec
from pallasnorm.ops._rotary.positions import numbers
from pallasnorm.ops._rotary.reference import join_pairs


def rope_tables(
    positions: ArrayLike,
    inv_freq: ArrayLike,
    *,
    position_axes: Sequence[int] | None = None,
    scale: float = 1.0,
    interleaved: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`scale` times the cosines and the sines of `positions * inv_freq`, for `rope_cached`.

    Args:
      positions: Integers or floats, of any shape. The angles are float32, or float64 if these are.
      inv_freq: `(m,)`, as from `rope_inv_freq`.
      position_axes: One int for each frequency, as from `rope_sections`. `positions` then has a
        leading axis of coordinates, and pair i turns by
        `positions[position_axes[i]] * inv_freq[i]`. That is M-RoPE, and axial RoPE.
      scale: As from `rope_inv_freq`.
      interleaved: Must be the same as the op's. The default tables repeat the angles in two
        halves, so they are wrong for an op with `interleaved=True`.

    Returns:
      Two float32 tables of full width, each of shape `(*positions.shape, 2 * m)`, less the axis of
      coordinates.
    """
    steps = numbers("positions", positions)
    dtype = jnp.float64 if steps.dtype == jnp.float64 else jnp.float32
    steps, rates = steps.astype(dtype), spec.frequencies(inv_freq).astype(dtype)
    if position_axes is None:
        steps = steps[..., None]
    else:
        steps = _for_each_pair(steps, checked_axes(position_axes, len(rates), steps.shape))
    angles = steps * jax.lax.broadcast_to_rank(rates, steps.ndim)
    angles = join_pairs(angles, angles, interleaved=checks.flag("interleaved", interleaved))
    scale = checks.number("scale", scale)
    cos, sin = jnp.cos(angles) * scale, jnp.sin(angles) * scale
    return cos.astype(jnp.float32), sin.astype(jnp.float32)


def rope_sections(sections: Sequence[int], *, interleaved: bool = False) -> tuple[int, ...]:
    """The `position_axes` of `rope_tables`: which coordinate each pair of channels turns by.

    Args:
      sections: How many pairs each coordinate turns, such as a config's `mrope_section`.
      interleaved: A config's `mrope_interleaved`, which is not about how channels are paired. By
        default the coordinates come in runs, as in Qwen2.5-VL. With this they take turns, as in
        Qwen3-VL: of n coordinates, pair i takes `c = i % n` if `i < n * sections[c]`, and else 0.

    Returns:
      `sum(sections)` ints.
    """
    sizes = _static_ints("sections", sections)
    if not any(sizes) or min(sizes) < 0:
        raise ValueError(
            f"`sections` must be counts of pairs, none negative and not all 0, but got {sizes}."
        )
    if not checks.flag("interleaved", interleaved):
        return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))
    n = len(sizes)
    return tuple(i % n if i < n * sizes[i % n] else 0 for i in range(sum(sizes)))


def checked_axes(position_axes: Any, pairs: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """One coordinate for each of `pairs` frequencies, of positions with this `shape`."""
    axes = _static_ints("position_axes", position_axes)
    if len(axes) != pairs:
        got = f"{len(axes)}" if len(axes) > 4 else f"{len(axes)}, {axes}"
        raise ValueError(
            f"`position_axes` must have one int for each of the {pairs} frequencies, but has "
            f"{got}. Pass `rope_sections(sections)`, with sections that add up to {pairs}."
        )
    if min(axes) < 0:
        raise ValueError(f"`position_axes` must not be negative, but got {min(axes)}.")
    used = max(axes) + 1
    if not shape or shape[0] < used:
        raise ValueError(
            f"`position_axes` goes up to {used - 1}, so `positions` must have a leading axis of "
            f"{used} coordinates, but got shape {shape}."
        )
    if shape[0] > used:
        warn_once(
            f"`position_axes` uses {used} coordinates, but `positions` has {shape[0]} on its "
            "leading axis, and the rest are ignored. The coordinates must come first, before the "
            "batch and the sequence."
        )
    return axes


def _for_each_pair(coordinates: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """From `(coordinates, ...)` to `(..., pairs)`."""
    # Unlike a gather, this needs no `out_sharding`, and its gradient is no scatter.
    chosen = np.arange(len(coordinates))[:, None] == np.array(axes)
    chosen = np.expand_dims(chosen, tuple(range(1, coordinates.ndim)))
    return jnp.where(chosen, coordinates[..., None], 0).sum(axis=0)


def _static_ints(name: str, values: Any) -> tuple[int, ...]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        raise TypeError(
            f"`{name}` must be Python ints, but got traced values. Close over it, or pass a tuple "
            "and list it in the `static_argnames` of `jax.jit`."
        )
    listed = values.tolist() if isinstance(values, jax.Array | np.ndarray) else values
    if not isinstance(listed, Sequence) or isinstance(listed, str):
        raise TypeError(f"`{name}` must be a sequence of ints, but got {values!r}.")
    return tuple(checks.integer(f"{name}[{i}]", value) for i, value in enumerate(listed))
