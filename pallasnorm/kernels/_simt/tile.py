"""How the 128 lanes of a warpgroup hold a rectangle of an array."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

WARP = 32
LANES = 128


def _layout(vector: int) -> Any:
    """The layout of a `(128, n)` array in which lane `i` holds row `i`."""
    tiling = plgpu.Tiling(((LANES, vector), (WARP, vector)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)


PER_LANE = _layout(1).reduce(1)
"""The layout of a `(128,)` array: one number in each lane."""


def lane_index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=PER_LANE)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A `rows` x `columns` rectangle, held as a `(128, vectors * vector)` array, a row to a lane.

    Neighbouring lanes hold neighbouring vectors, so that their accesses coalesce. With `lanes=4`
    and `vectors=2`, the vectors of the rectangle belong to these lanes:

        0 1 2 3 0 1 2 3
        4 5 6 7 4 5 6 7
        ...

    Attributes:
      lanes: Lanes that share a row: a power of two, up to 128.
      vectors: Vectors that each lane holds.
      vector: Elements in a vector. It must divide the width of every array that the tile touches.
    """

    lanes: int
    vectors: int
    vector: int

    @property
    def rows(self) -> int:
        return LANES // self.lanes

    @property
    def columns(self) -> int:
        return self.lanes * self.elements

    @property
    def elements(self) -> int:
        """Elements that each lane holds."""
        return self.vectors * self.vector

    @property
    def stride(self) -> int:
        """Columns from one of a lane's vectors to its next."""
        return self.lanes * self.vector

    @property
    def shape(self) -> tuple[int, int]:
        return (LANES, self.elements)

    @property
    def layout(self) -> Any:
        return _layout(self.vector)

    def lane_rows(self, first_row: jax.Array | int) -> jax.Array:
        """Each lane's row, for a tile that starts at `first_row`."""
        return first_row + lax.shift_right_logical(lane_index(), self.lanes.bit_length() - 1)

    def lane_columns(self, first_column: jax.Array | int) -> jax.Array:
        """Each lane's first column, for a tile that starts at `first_column`."""
        return first_column + (lane_index() & (self.lanes - 1)) * self.vector

    def columns_below(self, lane_columns: jax.Array, width: int) -> jax.Array:
        """Which elements lie in vectors that start before column `width`."""
        element = plgpu.broadcasted_iota(jnp.int32, self.shape, 1, layout=self.layout)
        vector_index = lax.shift_right_logical(element, self.vector.bit_length() - 1)
        return self.spread(lane_columns) < width - vector_index * self.stride

    def spread(self, per_lane: jax.Array) -> jax.Array:
        """Repeats each lane's number over the lane's elements."""
        return plgpu.layout_cast(lax.broadcast_in_dim(per_lane, self.shape, (0,)), self.layout)

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), self.layout)
