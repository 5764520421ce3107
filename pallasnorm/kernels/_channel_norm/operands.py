"""What the channel norm kernels compute, and how they view x as matrices.

An input has x's shape, or one value per channel. The statistics are returned as `mean` and `var`,
repeated for each channel of a group. `signs` has one bit per value, set where y is positive. Its
shape is `(words, *positions)`, with the channels first, so that a strip writes whole sectors.

Every array has the same leading batch axes, where size 1 broadcasts, and then x's rank. A group
norm treats the samples as a batch axis, so an instance norm is a batch norm of each sample.
"""

import dataclasses
import math
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from pallasnorm._operands import Named, Operands, Shape, broadcast_shape
from pallasnorm.formulas._definition import Definition

WORD = 32
"""Channels that share an int32 of the signs."""
_STATISTICS = set("d_mean d_var mean mean_g mean_gx sum_g sum_gx var".split())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Definition):
    """The static part of the computation. In inference the statistics are inputs of its formula.

    Attributes:
      rank: The rank of x, without its batch axes.
      axis: The channel axis, counted without the batch axes.
      per_channel: The inputs that have one value per channel.
      inner: Set if the channels span two axes, `axis` and the next. The inner one is either a
        "group", which shares its statistics, or a "word", which shares an int32 of the signs.
      words: How many int32s of signs a row has, where it has signs and its channels span one axis.
    """

    rank: int
    axis: int
    per_channel: tuple[str, ...] = ()
    inner: Literal["group", "word"] | None = None
    words: int = 0

    @property
    def name(self) -> str:
        return "group_norm" if self.inner == "group" else "batch_norm"

    @property
    def training(self) -> bool:
        return bool(self.norms)

    @property
    def has_signs(self) -> bool:
        return self.inner == "word" or self.words > 0

    def is_per_channel(self, name: str) -> bool:
        return name in self.per_channel or name in _STATISTICS

    def by_shape[T](self, record: Named[T]) -> tuple[Named[T], Named[T]]:
        """Splits a record into the arrays of x's shape and the per-channel arrays."""
        channels = record.having(list(filter(self.is_per_channel, record.named())))
        return record.without(channels), channels

    @property
    def channel_axes(self) -> range:
        return range(self.axis, self.axis + (2 if self.inner else 1))

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes that are reduced for each channel, as negative indices."""
        return tuple(a - self.rank for a in range(self.rank) if a not in self.channel_axes)

    @property
    def group_axes(self) -> tuple[int, ...]:
        """The axis of the channels within a group, if there is one, as a negative index."""
        return (self.axis + 1 - self.rank,) if self.inner == "group" else ()


def holds_signs(array: Any) -> bool:
    """Only the packed signs are int32. A boolean mask has a narrower dtype."""
    return bool(array.dtype == np.int32)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """x as `(*batch, height, channels, plane)`, without the last axis if its size is 1.

    NHWC is `(N * H * W, C)`, and NCHW is `(N, C, H * W)`.

    Attributes:
      group: Neighbouring channels that share their statistics.
      columns_per_channel: After `as_columns`, how many `channels` make up one original channel.
    """

    batch: tuple[int, ...]
    height: int
    channels: int
    plane: int
    group: int = 1
    columns_per_channel: int = 1

    @classmethod
    def of(cls, options: Options, inputs: Operands[Any]) -> "Geometry":
        shape = broadcast_shape(inputs.where(lambda x: not holds_signs(x)))
        own, channels = shape[-options.rank :], options.channel_axes
        return cls(
            batch=shape[: -options.rank],
            height=math.prod(own[: channels.start]),
            channels=math.prod(own[axis] for axis in channels),
            plane=math.prod(own[channels.stop :]),
            group=math.prod(own[axis] for axis in options.group_axes),
        )

    @property
    def planar(self) -> bool:
        """Whether a tile's row lies in one plane, and not across several channels."""
        return self.plane > 1

    @property
    def stacked(self) -> bool:
        """Whether each channel has one plane, so that a tile's rows are neighbouring channels."""
        return self.planar and self.height == 1

    @property
    def width(self) -> int:
        """The number of columns in the matrix that is tiled."""
        return self.plane if self.planar else self.channels

    @property
    def count(self) -> int:
        """The number of values in one original channel."""
        return self.height * self.plane * self.columns_per_channel

    def as_columns(self, rows: int) -> "Geometry":
        """Views the same memory with `rows` rows side by side, and each column as a channel."""
        columns = rows * self.plane
        height, channels = self.height // rows, self.channels * columns
        return Geometry(self.batch, height, channels, plane=1, columns_per_channel=columns)

    def elements(self, dtype: DTypeLike) -> Shape:
        """The shape of an array like x, or of the packed signs if `dtype` is int32."""
        shape = (self.height, self.channels, self.plane)[: 3 if self.planar else 2]
        if dtype == np.int32:
            shape = (self.channels // WORD, self.height)
        return jax.ShapeDtypeStruct((*self.batch, *shape), dtype)

    def per_channel(self, dtype: DTypeLike, rows: int = 1) -> Shape:
        """An array with `rows` values for each channel."""
        return jax.ShapeDtypeStruct((*self.batch, rows, self.channels), dtype)
