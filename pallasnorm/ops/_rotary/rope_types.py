"""How each rope type stretches the plain frequencies, and what it scales the rotation by.

Known values are computed in NumPy's float64. Only what depends on a traced one goes through JAX.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm.ops import _checks as checks
from pallasnorm.ops._rotary.rope_dict import Scalar, Settings, positive

type _Vector = np.ndarray | jax.Array
type _Stretched = tuple[_Vector, float]

_ORIGINAL = "original_max_position_embeddings"


def _numpy_for(value: _Vector | Scalar) -> Any:
    return jnp if isinstance(value, jax.Array) else np


def _slowed(inv_freq: _Vector, factor: float, share: _Vector) -> _Vector:
    """Divides each frequency by `factor` where `share` is 1, and leaves it where that is 0."""
    share = share.clip(0, 1)
    return inv_freq * (1 - share + share / factor)


def _linear(inv_freq: _Vector, settings: Settings) -> _Stretched:
    return inv_freq / positive(settings.scaling, "factor"), 1.0


def _dynamic(inv_freq: _Vector, settings: Settings) -> _Stretched:
    """Raises the base as the sequence outgrows the context, so the last pair slows by `growth`."""
    growth: Scalar
    if settings.scaling.get("alpha"):  # HunYuan fixes it.
        growth = positive(settings.scaling, "alpha")
    else:
        seq_len, context = settings.seq_len(), settings.max_length()
        excess = _numpy_for(seq_len).maximum(seq_len - context, 0) / context
        growth = 1 + positive(settings.scaling, "factor") * excess
    return inv_freq * growth ** (-np.arange(0, settings.dim, 2) / max(settings.dim - 2, 1)), 1.0


def _llama3(inv_freq: _Vector, settings: Settings) -> _Stretched:
    """Slows the pairs that turn few times within the original context."""
    scaling = settings.scaling
    turns = inv_freq * settings.original_length() / math.tau
    few, many = positive(scaling, "low_freq_factor"), positive(scaling, "high_freq_factor")
    share = (many - turns) / (many - few) if many != few else (turns < few).astype(float)
    return _slowed(inv_freq, positive(scaling, "factor"), share), 1.0


def _yarn(inv_freq: _Vector, settings: Settings) -> _Stretched:
    """The same idea with a ramp over the pairs' indices, and a sharper attention."""
    scaling, base, xp = settings.scaling, settings.base, _numpy_for(settings.base)
    factor, context = settings.factor(), settings.original_length()
    if xp is np and base == 1:
        raise ValueError(
            "`base` (or `scaling['rope_theta']`) must not be 1 under 'yarn', which tells the pairs "
            "apart by their frequencies, but got 1. Pass the model's `rope_theta`."
        )
    log_base = jnp.log(base) if isinstance(base, jax.Array) else math.log(base)

    def pair_with(key: str, default: float) -> Scalar:
        """The pair that makes this many turns within the context. To configs, 0 means unset."""
        unset = checks.number(f"scaling[{key!r}]", scaling.get(key, 0)) == 0
        turns = default if unset else positive(scaling, key)
        return settings.dim / 2 * (math.log(context / (turns * math.tau)) / log_base)

    first, last = pair_with("beta_fast", 32.0), pair_with("beta_slow", 1.0)
    if checks.flag("scaling['truncate']", scaling.get("truncate", True)):
        first, last = xp.floor(first), xp.ceil(last)
    first, last = xp.maximum(first, 0), xp.minimum(last, settings.dim - 1)
    length = xp.where(last == first, 1e-3, last - first)
    share = (np.arange(settings.pairs, dtype=float) - first) / length

    def sharpening(key: str | None = None) -> float:
        strength = 1 if key is None else checks.number(f"scaling[{key!r}]", scaling[key])
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = sharpening()
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        scale = sharpening("mscale") / sharpening("mscale_all_dim")
    return _slowed(inv_freq, factor, share), positive(scaling, "attention_factor", scale)


def _longrope(inv_freq: _Vector, settings: Settings) -> _Stretched:
    """Slows each pair by its own factor, from one list within the original context or another."""
    # Phi-3 keeps this outside the dict, and its `max_position_embeddings` would be wrong here.
    context = positive(settings.scaling, _ORIGINAL)
    short, long = (inv_freq / settings.for_each_pair(f"{k}_factor") for k in ("short", "long"))
    is_long = settings.seq_len() > context
    scale = _longrope_scale(settings, context, is_long)
    if isinstance(is_long, jax.Array):
        return jnp.where(is_long, long, short), scale
    return long if is_long else short, scale


def _longrope_scale(settings: Settings, context: float, is_long: bool | jax.Array) -> float:
    scaling = settings.scaling
    if "short_mscale" in scaling or "long_mscale" in scaling:  # PhiMoE gives one for each list.
        short, long = positive(scaling, "short_mscale"), positive(scaling, "long_mscale")
        if short != long and isinstance(is_long, jax.Array):
            raise TypeError(
                f"`seq_len` must be a Python number where it picks the scale, {short} or {long}, "
                "but got a traced one."
            )
        return long if short != long and is_long else short
    if "attention_factor" in scaling:
        return positive(scaling, "attention_factor")
    if context <= 1:
        raise ValueError(f"`scaling[{_ORIGINAL!r}]` must be more than 1, but got {context:g}.")
    return math.sqrt(1 + math.log(max(settings.factor(), 1), context))


def _proportional(inv_freq: _Vector, settings: Settings) -> _Stretched:
    """Stops the slowest pairs. The others keep the frequencies and the pairing of a whole head."""
    turning = int(settings.scaling.get("partial_rotary_factor", 1) * settings.dim) // 2
    turns = (np.arange(settings.pairs) < turning).astype(float)
    return inv_freq * turns / positive(settings.scaling, "factor", 1.0), 1.0


def _axial(inv_freq: _Vector, settings: Settings) -> _Stretched:
    """The frequencies of half a head, once for a patch's row and once for its column."""
    if settings.dim % 4:
        raise ValueError(
            f"`dim` must be a multiple of 4 under 'axial', which has two coordinates, but got "
            f"{settings.dim} rotated channels."
        )
    return _numpy_for(inv_freq).tile(inv_freq[::2], 2), 1.0


class RopeType(NamedTuple):
    stretch: Callable[[_Vector, Settings], _Stretched]
    keys: str = ""  # Those that it reads, beyond the ones of every type.


ROPE_TYPES = {
    "default": RopeType(lambda inv_freq, settings: (inv_freq, 1.0)),
    "linear": RopeType(_linear, "factor"),
    "dynamic": RopeType(_dynamic, "factor alpha"),
    "llama3": RopeType(_llama3, f"factor low_freq_factor high_freq_factor {_ORIGINAL}"),
    "yarn": RopeType(
        _yarn,
        f"factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate {_ORIGINAL}",
    ),
    "longrope": RopeType(
        _longrope,
        f"factor attention_factor short_factor long_factor short_mscale long_mscale {_ORIGINAL}",
    ),
    "proportional": RopeType(_proportional, "factor"),
    "axial": RopeType(_axial),
}
