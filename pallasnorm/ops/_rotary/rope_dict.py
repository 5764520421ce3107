"""Reads and checks a Hugging Face rope dict, and the arguments that complete it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm.ops import _checks as checks

type Scaling = Mapping[str, Any]
type Scalar = float | jax.Array  # An array only where it is traced.

# What older configs call the types: those of Qwen2-VL, Phi-3, Sarvam and HunYuan-VL.
_OLD_NAMES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn", "xdrope": "dynamic"}


def checked_scaling(scaling: Any) -> Scaling:
    """Without the keys that a config sets to `None`, but for `truncate`, where that means False."""
    if scaling is None:
        return {}
    if not isinstance(scaling, Mapping):
        raise TypeError(f"`scaling` must be a Hugging Face rope dict or None, but got {scaling!r}.")
    if nested := [key for key, value in scaling.items() if isinstance(value, Mapping)]:
        raise ValueError(
            f"`scaling` must be one rope dict, but got one for each of the layer types {nested}. "
            f"Pick one, as in `scaling[{nested[0]!r}]`."
        )
    given = {key: value for key, value in scaling.items() if value is not None or key == "truncate"}
    if "factor" in given and not {"rope_type", "type"} & given.keys():
        raise ValueError(
            f"`scaling` has a `factor`, so it needs a `rope_type`, but got {dict(scaling)}."
        )
    return given


def rope_type(scaling: Scaling) -> Any:
    """The type of a checked dict, by its present name."""
    name = scaling.get("rope_type", scaling.get("type", "default"))
    if not isinstance(name, str):
        return name
    if name == "yarn" and "long_factor" in scaling and "factor" not in scaling:
        return "longrope"  # Some Phi-3 configs call it so.
    return _OLD_NAMES.get(name, name)


def positive(scaling: Scaling, key: str, default: float | None = None) -> float:
    value = scaling.get(key, default)
    if value is None:
        raise _missing(scaling, key)
    return _positive(f"scaling[{key!r}]", value)


def scalar(name: str, value: Any, *, minimum: float) -> Scalar:
    """A number that may be traced. It is then the widest float, and its value goes unchecked."""
    if not isinstance(value, jax.core.Tracer):
        return checks.number(name, value, minimum=minimum)
    array = checks.array(name, value)
    if not jnp.isdtype(array.dtype, ("integral", "real floating")):
        raise TypeError(f"`{name}` must be a real number, but got a traced {jax.typeof(array)}.")
    if array.ndim:
        raise ValueError(
            f"`{name}` must be one number, but got shape {array.shape}. Use `jax.vmap` for several."
        )
    return array.astype(float)


def _positive(name: str, value: Any) -> float:
    number = checks.number(name, value)
    if number <= 0:
        raise ValueError(f"`{name}` must be positive, but got {number}.")
    return number


def _missing(scaling: Scaling, key: str) -> ValueError:
    message = f"`scaling` must have the key {key!r}, but got only {list(scaling)}."
    if key == "original_max_position_embeddings":
        message += " Some configs keep it outside the rope dict: copy it in."
    return ValueError(message)


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that the frequencies depend on. A length is checked only by a type that reads it."""

    scaling: Scaling
    dim: int  # The channels that the exponents are spread over. It may be odd.
    base: Scalar
    given_seq_len: Any
    given_max_length: Any

    @property
    def pairs(self) -> int:
        return (self.dim + 1) // 2

    def seq_len(self) -> Scalar:
        if self.given_seq_len is None:
            raise ValueError(
                f"The rope type {rope_type(self.scaling)!r} needs `seq_len`, but got None. Pass "
                "the length of the whole sequence, which is the largest position plus 1."
            )
        return scalar("seq_len", self.given_seq_len, minimum=0)

    def max_length(self, instead_of: str | None = None) -> float:
        """The config's `max_position_embeddings`. A type may need it `instead_of` a missing key."""
        name = "max_position_embeddings"
        if self.given_max_length is not None:
            return _positive(name, self.given_max_length)
        if name in self.scaling:
            return positive(self.scaling, name)
        other = f", or the key {instead_of!r} in `scaling`" if instead_of else ""
        raise ValueError(
            f"The rope type {rope_type(self.scaling)!r} needs the config's `{name}`{other}, but "
            f"got None, and a `scaling` with only {list(self.scaling)}."
        )

    def original_length(self) -> float:
        """The context that the model was first trained on."""
        key = "original_max_position_embeddings"
        return positive(self.scaling, key) if key in self.scaling else self.max_length(key)

    def factor(self) -> float:
        """How many times longer the context has been made."""
        if "factor" in self.scaling:
            return positive(self.scaling, "factor")
        return self.max_length("factor") / self.original_length()

    def for_each_pair(self, key: str) -> np.ndarray:
        """A list of positive numbers."""
        if key not in self.scaling:
            raise _missing(self.scaling, key)
        name, values = f"scaling[{key!r}]", self.scaling[key]
        if not isinstance(values, list | tuple) and getattr(values, "ndim", 0) != 1:
            raise TypeError(f"`{name}` must be a list of numbers, but got {values!r}.")
        if len(values) != self.pairs:
            raise ValueError(
                f"`{name}` must have one number for each of the {self.pairs} pairs of rotated "
                f"channels, but has {len(values)}."
            )
        if isinstance(values, jax.Array) and (known := checks.known(values)) is not None:
            values = known  # Under `jit`, the elements of a JAX array would be traced.
        return np.array([_positive(f"{name}[{i}]", value) for i, value in enumerate(values)])
