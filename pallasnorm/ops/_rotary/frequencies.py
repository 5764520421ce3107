"""The frequencies of rotary embeddings. They are small, and need no kernel."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm.ops import _checks as checks
from pallasnorm.ops._rotary import spec
from pallasnorm.ops._rotary.tables import rope_tables as rope_tables

type _Scaling = Mapping[str, Any]


def rope_inv_freq(
    dim: int, base: float | None = None, scaling: Mapping[str, Any] | None = None
) -> tuple[jax.Array, float]:
    """The inverse frequencies `base ** (-2 * i / dim)`, stretched as a model's config says.

    Args:
      dim: The head size.
      base: By default the `rope_theta` of `scaling`, or else 10000.
      scaling: A Hugging Face rope dict, whose `rope_type` (or `type`) is `"default"`, `"linear"`,
        `"llama3"` or `"yarn"`. Its `partial_rotary_factor` shortens `dim`.

    Returns:
      `(inv_freq, scale)` for `rope` and `rope_tables`: a float32 vector with one value for each
      pair of rotated channels, and a number, which is 1 except under YaRN.
    """
    scaling = checked_scaling(scaling)
    if "partial_rotary_factor" in scaling:
        share = _positive(scaling, "partial_rotary_factor")
        if share > 1:
            raise ValueError(
                f"`scaling['partial_rotary_factor']` must be at most 1, but got {share}."
            )
        dim = spec.even_size("dim * partial_rotary_factor", int(checks.number("dim", dim) * share))
    dim = spec.even_size("dim", dim)
    theta = _positive(scaling, "rope_theta", 10000.0)
    if base is not None:
        if "rope_theta" in scaling and checks.number("base", base) != theta:
            raise ValueError(
                f"`base` must be None or `scaling['rope_theta']`, {theta:g}, but got {base}."
            )
        theta = checks.number("base", base, minimum=np.finfo(float).tiny)

    kind = scaling.get("rope_type", scaling.get("type", "default"))
    stretch = _STRETCHES[checks.choice("scaling['rope_type']", kind, tuple(_STRETCHES))]
    inv_freq, scale = stretch(theta ** (-np.arange(0, dim, 2) / dim), theta, scaling)
    return jnp.asarray(inv_freq.astype(np.float32)), scale


def checked_scaling(scaling: Any) -> _Scaling:
    """Without the keys that a config sets to `None`."""
    if scaling is None:
        return {}
    if not isinstance(scaling, Mapping):
        raise TypeError(f"`scaling` must be a Hugging Face rope dict or None, but got {scaling!r}.")
    if nested := [key for key, value in scaling.items() if isinstance(value, Mapping)]:
        raise ValueError(
            f"`scaling` must be one rope dict, but got one for each of the layer types {nested}. "
            f"Pick one, as in `scaling[{nested[0]!r}]`."
        )
    given = {key: value for key, value in scaling.items() if value is not None}
    if "factor" in given and not {"rope_type", "type"} & given.keys():
        raise ValueError(
            f"`scaling` has a `factor`, so it needs a `rope_type`, but got {dict(scaling)}."
        )
    return given


def _positive(scaling: _Scaling, key: str, default: float | None = None) -> float:
    if key not in scaling and default is None:
        raise ValueError(f"`scaling` must have the key {key!r}, but got only {list(scaling)}.")
    value = checks.number(f"scaling[{key!r}]", scaling.get(key, default))
    if value <= 0:
        raise ValueError(f"`scaling[{key!r}]` must be positive, but got {value}.")
    return value


def _slowed(inv_freq: np.ndarray, factor: float, share: np.ndarray | float) -> np.ndarray:
    """Divides each frequency by `factor` where `share` is 1, and leaves it where that is 0."""
    share = np.clip(share, 0, 1)
    return np.asarray(inv_freq * (1 - share + share / factor))


def _linear(inv_freq: np.ndarray, base: float, scaling: _Scaling) -> tuple[np.ndarray, float]:
    return inv_freq / _positive(scaling, "factor"), 1.0


def _llama3(inv_freq: np.ndarray, base: float, scaling: _Scaling) -> tuple[np.ndarray, float]:
    """Slows the pairs that turn few times within the original context."""
    turns = inv_freq * _positive(scaling, "original_max_position_embeddings") / math.tau
    few, many = _positive(scaling, "low_freq_factor"), _positive(scaling, "high_freq_factor")
    share = (many - turns) / (many - few) if many != few else 1.0 * (turns < few)
    return _slowed(inv_freq, _positive(scaling, "factor"), share), 1.0


def _yarn(inv_freq: np.ndarray, base: float, scaling: _Scaling) -> tuple[np.ndarray, float]:
    """The same idea with a ramp over the pairs' indices, and a sharper attention."""
    factor, pairs = _positive(scaling, "factor"), len(inv_freq)
    context = _positive(scaling, "original_max_position_embeddings")

    def pair_with(turns: float) -> float:
        return pairs * math.log(context / (turns * math.tau), base)

    first = pair_with(_positive(scaling, "beta_fast", 32.0))
    last = pair_with(_positive(scaling, "beta_slow", 1.0))
    if checks.flag("scaling['truncate']", scaling.get("truncate", True)):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs) - first) / (last - first or 1e-3)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = sharpening(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        scale = sharpening(scaling["mscale"]) / sharpening(scaling["mscale_all_dim"])
    return _slowed(inv_freq, factor, share), _positive(scaling, "attention_factor", scale)


_STRETCHES: dict[str, Callable[[np.ndarray, float, _Scaling], tuple[np.ndarray, float]]] = {
    "default": lambda inv_freq, base, scaling: (inv_freq, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
