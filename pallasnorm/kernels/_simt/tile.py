"""How the 128 lanes of a warpgroup hold a rectangle of an array."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

WARP = 32
LANES = 128
ACCESS_BYTES = 16
"""The most that a lane moves in one instruction."""
LINE_BYTES = 128
_ANY = 2**31 - 1

type Index = jax.Array | int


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

    Warpgroups that share a row each hold one run of it, in that way.

    Attributes:
      lanes: Lanes that share a row: a power of two up to 128, or those of several warpgroups.
      vectors: Vectors that each lane holds.
      vector: Elements in a vector. It must divide the width of every array that the tile touches.
    """

    lanes: int
    vectors: int
    vector: int

    @classmethod
    def covering(cls, width: int, lanes: int, vector: int) -> "Tile":
        return cls(lanes, -(-width // (lanes * vector)), vector)

    @property
    def rows(self) -> int:
        return max(LANES // self.lanes, 1)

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
        return min(self.lanes, LANES) * self.vector

    @property
    def run(self) -> "Tile":
        """The part that one warpgroup holds."""
        return Tile(min(self.lanes, LANES), self.vectors, self.vector)

    @property
    def shape(self) -> tuple[int, int]:
        return (LANES, self.elements)

    @property
    def layout(self) -> Any:
        return _layout(self.vector)

    @property
    def halved(self) -> "Tile":
        """The tile that holds every other column of this one."""
        return Tile(self.lanes, self.vectors, self.vector // 2)

    def lane_rows(self, first_row: Index = 0) -> jax.Array:
        """Each lane's row, for a tile that starts at `first_row`."""
        shift = min(self.lanes, LANES).bit_length() - 1
        return first_row + lax.shift_right_logical(lane_index(), shift)

    def lane_columns(self, member: Index = 0) -> jax.Array:
        """Each lane's first column, in the `member`-th of the warpgroups that share a row."""
        if self.lanes <= LANES:
            return (lane_index() & (self.lanes - 1)) * self.vector
        return member * self.run.columns + lane_index() * self.vector

    def at(self, rows: jax.Array, member: Index = 0, *, row_limit: int = _ANY) -> "Place":
        """This tile in `rows`, from column 0 on."""
        column_limit = self.columns - self.run.columns + self.stride
        return Place(self, rows, self.lane_columns(member), row_limit, column_limit)

    def spread(self, per_lane: jax.Array) -> jax.Array:
        """Repeats each lane's number over the lane's elements."""
        return plgpu.layout_cast(lax.broadcast_in_dim(per_lane, self.shape, (0,)), self.layout)

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), self.layout)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tile lies in a two-dimensional ref. Whatever falls outside the ref is masked.

    Attributes:
      rows: Each lane's row.
      columns: The column of each lane's first vector. Only a copy may start before column 0.
      row_limit: A promise that `0 <= rows < row_limit`, which spares the masks it makes needless.
      column_limit: The same for `columns`.
      scattered: Whether the rows may be any, and not neighbours. Only loads allow it.
    """

    tile: Tile
    rows: jax.Array
    columns: jax.Array
    row_limit: int = _ANY
    column_limit: int = _ANY
    scattered: bool = False

    def moved(self, columns: jax.Array) -> "Place":
        """That many columns on. The limits stay, so a move forwards must need no mask."""
        return dataclasses.replace(self, columns=self.columns + columns)

    def each_vector(self) -> list["Place"]:
        """The tile cut into tiles of one vector in each lane."""
        single = dataclasses.replace(self.tile, vectors=1)
        return [
            Place(single, self.rows, self.columns + i, self.row_limit, self.column_limit + i)
            for i in range(0, self.tile.run.columns, self.tile.stride)
        ]

    def regrouped(self, tile: Tile) -> "Place":
        """The same corner, for a tile that has the warpgroup's lanes and other vectors."""
        columns = self.columns - self.tile.run.lane_columns() + tile.lane_columns()
        column_limit = self.column_limit - self.tile.stride + tile.stride
        return Place(tile, self.rows, columns, self.row_limit, column_limit)

    def lines(self, itemsize: int) -> "Place":
        """The same rectangle for `Machine.prefetch`: each vector is a cache line."""
        run = self.tile.run
        lines = self.regrouped(Tile.covering(run.columns, run.lanes, LINE_BYTES // itemsize))
        # A lane whose line is another tile's falls outside.
        columns = jnp.where(lines.tile.lane_columns() < run.columns, lines.columns, _ANY)
        return Place(lines.tile, self.rows, columns, self.row_limit)
