"""Types that every layer of the package shares."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._compat import extend_axis_env_nd

type Implementation = Literal["pallas", "interpret", "xla"]
type Axes = int | tuple[int, ...]
type Layout = Literal["bshd", "sbhd", "bhsd"]
type Activation = Literal["relu", "silu"]
type Rounding = Literal["half_even", "half_away"]

type Arrays = dict[str, jax.Array]
"""The operands or the results of an op, by name. One that is not in use has no entry."""

type Shapes = dict[str, jax.ShapeDtypeStruct]


class Stats(NamedTuple):
    """The statistics of each row, without the normalised axes. No gradient flows through them.

    Attributes:
      mean: The mean, or `None` for RMSNorm.
      rstd: `1 / sqrt(variance + epsilon)`; for RMSNorm the mean square stands for the variance.
    """

    mean: jax.Array | None
    rstd: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantize:
    """Asks a norm for 8-bit output, computed from the unrounded float32 result `y`.

        int8:    clip(round(y * scale), *bounds)
        float8:  clip(y * scale, *bounds), then a cast

    A quantised output has no gradient. This class is a pytree, with `scale` as its leaf.

    Attributes:
      scale: A scalar, which may be traced.
      dtype: `jnp.int8`, `jnp.float8_e4m3fn` or `jnp.float8_e5m2`.
      rounding: Where int8 sends a tie: `"half_even"`, or `"half_away"` from zero. A cast to float8
        always sends it to the even neighbour.
      bounds: `(low, high)`. By default ±127 for int8, and ± the largest finite value for float8.
    """

    scale: ArrayLike
    dtype: DTypeLike = dataclasses.field(default=jnp.int8, metadata={"static": True})
    rounding: Rounding = dataclasses.field(default="half_even", metadata={"static": True})
    bounds: tuple[float, float] | None = dataclasses.field(default=None, metadata={"static": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowNormOptions:
    """The static part of the one computation behind all row norms.

        h = residual + gate * (x + pre_bias)
        y = out_gate * ((weight_offset + weight) * normalise(h) + bias)

    Attributes:
      centred: LayerNorm if true, RMSNorm if false.
      h_dtype: What h is rounded to and returned in, or `None` where h is x and is not returned.
      bounds: Set where y is quantised, with the operand `out_scale` as its factor.
    """

    centred: bool
    epsilon: float
    weight_offset: float
    y_dtype: np.dtype
    h_dtype: np.dtype | None = None
    return_stats: bool = False
    bounds: tuple[float, float] | None = None
    rounding: Rounding = "half_even"


PADDING = -(2**31)
"""The position of a token that belongs to no packed sequence."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryOptions:
    """The static part of the one computation behind all rotary ops.

    The operands are x; `cos` and `sin`, or angles in `freqs`, or `inv_freq`; perhaps `positions`,
    which pick rows of the tables or multiply `inv_freq`; and perhaps the `weight` of a norm.

    Attributes:
      x_axes: A letter for each axis of x but the last, of `b`, `s` and `h`. A weight has the same.
      y_axes: The same for y.
      table_axes: The same for the tables. With `r`, positions pick their rows.
      position_axes: The same for the positions, whose last axis has size 1.
      epsilon: Set where each head is normalised before it is rotated.
      padded: Whether tokens at position `PADDING` pass through.
    """

    x_axes: str
    y_axes: str
    table_axes: str
    position_axes: str = ""
    rotary_dim: int
    interleaved: bool
    y_dtype: np.dtype
    scale: float = 1.0
    epsilon: float | None = None
    weight_offset: float = 0.0
    padded: bool = False

    def axes(self, name: str) -> str:
        if name in ("y", "d_y"):
            return self.y_axes
        if name == "positions":
            return self.position_axes
        return self.x_axes if name in ("x", "weight") else self.table_axes


@dataclasses.dataclass(frozen=True)
class Group:
    """The devices, or the examples of a `vmap`, that share statistics."""

    axis_sizes: tuple[tuple[Hashable, int], ...]
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None

    @classmethod
    def over(cls, names: Iterable[Hashable], groups: Any = None) -> "Group":
        return cls(tuple((name, jax.lax.axis_size(name)) for name in names), groups)

    @property
    def size(self) -> int:
        groups = self.axis_index_groups
        return len(groups[0]) if groups else math.prod(size for _, size in self.axis_sizes)

    def mean[T](self, values: T) -> T:
        names, groups = tuple(name for name, _ in self.axis_sizes), self.axis_index_groups
        # JAX may trace the rules of a `custom_vjp` after the `vmap` that named the axis has ended.
        with extend_axis_env_nd(self.axis_sizes):
            if groups is None:
                totals = jax.lax.psum(values, names)
            else:  # `shard_map` takes groups only in a gather.
                gathered = jax.lax.all_gather(values, names, axis_index_groups=groups)
                totals = jax.tree.map(lambda each: each.sum(axis=0), gathered)
        means: T = jax.tree.map(lambda total: total / self.size, totals)
        return means


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNormOptions:
    """The static part of `y = activation(weight * (x - mean) / sqrt(var + ε) + bias + residual)`.

    Attributes:
      rank: The rank of x, less any axes that `vmap` has put in front.
      axis: The channel axis among those.
      training: Whether mean and var are the batch's own, and not operands.
    """

    rank: int
    axis: int
    training: bool
    epsilon: float
    activation: Activation | None
    y_dtype: np.dtype

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """Counted from the end."""
        return tuple(axis - self.rank for axis in range(self.rank) if axis != self.axis)
