"""How channels are shared among lanes, blocks and clusters: rules on shape and device."""

import dataclasses
import math

import jax
from jax.typing import DTypeLike

from pallasnorm._types import Arrays, BatchNormOptions
from pallasnorm.kernels._axes import cdiv, full_shape
from pallasnorm.kernels._simt import LANES, Tile

MAX_VALUES_PER_CHANNEL = 2**31 - 2**24

STREAMED = ("x", "y", "d_y", "residual")
"""The arrays of x's shape. All others have one value a channel."""


@dataclasses.dataclass(frozen=True)
class Geometry:
    """x as `(*batch, height, channels, plane)`, or as `(*batch, height, channels)` if `plane` is 1."""

    batch: tuple[int, ...]
    height: int
    channels: int
    plane: int

    @classmethod
    def of(cls, options: BatchNormOptions, inputs: Arrays) -> "Geometry":
        shape = full_shape(inputs)
        own, axis = shape[-options.rank :], options.axis
        return cls(
            shape[: -options.rank], math.prod(own[:axis]), own[axis], math.prod(own[axis + 1 :])
        )

    @property
    def planar(self) -> bool:
        """Whether a tile lies in one channel's planes, and not across several channels."""
        return self.plane > 1

    @property
    def width(self) -> int:
        """Columns of the matrix that tiles lie in."""
        return self.plane if self.planar else self.channels

    @property
    def count(self) -> int:
        """Values in a channel."""
        return self.height * self.plane

    def slabs(self, tile: Tile) -> int:
        return self.channels if self.planar else cdiv(self.channels, tile.columns)

    def tiles_across(self, tile: Tile) -> int:
        return cdiv(self.plane, tile.columns)

    def tiles(self, tile: Tile) -> int:
        """Tiles in a slab."""
        return cdiv(self.height, tile.rows) * self.tiles_across(tile)

    def flatten(self, inputs: Arrays) -> Arrays:
        rank = len(self.batch)
        return {
            name: x.reshape(*x.shape[:rank], *self._shape(name, 1)) for name, x in inputs.items()
        }

    def output(self, name: str, dtype: DTypeLike, splits: int = 1) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch, *self._shape(name, splits)), dtype)

    def _shape(self, name: str, splits: int) -> tuple[int, ...]:
        if name not in STREAMED:
            return splits, self.channels
        return (self.height, self.channels, self.plane)[: 3 if self.planar else 2]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """Who holds which values of a slab.

    Attributes:
      tile: What a warpgroup loads at once: one vector in each lane.
      unroll: Tiles in each of its steps.
      warpgroups: Warpgroups in a block.
      cluster: Blocks in a team.
      splits: Teams that share a slab.
      stages: Steps whose tiles a block keeps in shared memory.
      ahead: Steps by which it fetches ahead.
    """

    tile: Tile
    unroll: int
    warpgroups: int
    cluster: int = 1
    splits: int = 1
    steps: int
    stages: int
    ahead: int

    @property
    def members(self) -> int:
        """Warpgroups in a team."""
        return self.warpgroups * self.cluster


def obstacle(options: BatchNormOptions, x: jax.Array) -> str | None:
    """Why the kernels cannot take this call, if they cannot."""
    count = math.prod(x.shape[axis] for axis in options.reduced_axes)
    if count > MAX_VALUES_PER_CHANNEL:
        return f"they take up to {MAX_VALUES_PER_CHANNEL} values a channel, but `x` has {count}"
    return None


def make(
    geometry, operands, outputs, lanes, warpgroups, cluster, splits, smem, flight=32768, per_step=64
):
    arrays = [x for n, x in (*operands.items(), *outputs.items()) if n in STREAMED]
    vector = math.gcd(geometry.width, 16 // max(x.dtype.itemsize for x in arrays))
    tile = Tile(lanes, 1, vector)
    lane_bytes = vector * sum(x.dtype.itemsize for n, x in operands.items() if n in STREAMED)
    per_warpgroup = cdiv(geometry.tiles(tile), warpgroups * cluster * splits)
    unroll = min(max(per_step // lane_bytes, 1), 8, per_warpgroup)
    steps = cdiv(per_warpgroup, unroll)
    unroll = cdiv(per_warpgroup, steps)
    step_bytes = lane_bytes * unroll * LANES * warpgroups
    ahead = min(cdiv(flight, step_bytes), steps, 8)
    stages = min(max(smem // step_bytes, ahead + 1), steps)
    return Tiling(
        tile=tile,
        unroll=unroll,
        warpgroups=warpgroups,
        cluster=cluster,
        splits=splits,
        steps=steps,
        stages=stages,
        ahead=ahead,
    )


def fused(geometry, operands, outputs, target):
    return None


def split(geometry, operands, outputs, target):
    return make(geometry, operands, outputs, 8, 1, 1, 2, 0)
