"""A warpgroup's place in the operands of a row norm, and the row statistics that it computes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallasnorm.kernels._row_norm.tiling import Tiling
from pallasnorm.kernels._simt import Machine, Ref, Tile


@dataclasses.dataclass(frozen=True)
class Cursor:
    """One tile of rows, found in operands that broadcast against `shape`.

    Attributes:
      shape: The leading axes, then the width.
      axis: The leading axis along which a tile's rows run.
      index: The position on each leading axis; on `axis` it counts a block's worth of rows.
      step: How many tiles this warpgroup has had before this one.
    """

    machine: Machine
    tiling: Tiling
    shape: tuple[int, ...]
    axis: int
    index: Sequence[jax.Array]
    step: jax.Array | int = 0

    @property
    def tile(self) -> Tile:
        return self.tiling.tile

    @property
    def rows(self) -> jax.Array:
        team = self.index[self.axis] * self.tiling.teams + self.machine.team
        return self.tile.lane_rows(team * self.tile.rows)

    @property
    def columns(self) -> jax.Array:
        return self.tile.lane_columns(self.machine.member * self.tile.columns)

    def is_streamed(self, ref: Ref) -> bool:
        """Whether each row of the tile has its own values in `ref`."""
        return bool(ref.shape[self.axis] == self.shape[self.axis])

    def is_per_column(self, ref: Ref) -> bool:
        return bool(ref.shape[-1] == self.shape[-1])

    def view(self, ref: Ref) -> Ref:
        """The `(rows, columns)` plane of `ref` in which the tile lies."""
        index = [0 if size == 1 else i for size, i in zip(ref.shape, self.index, strict=False)]
        return ref.at[(*index[: self.axis], slice(None), *index[self.axis + 1 :])]

    def load(self, ref: Ref) -> jax.Array:
        """The tile's values of an operand, in the operand's dtype unless it broadcasts along them."""
        rows = self.rows if self.is_streamed(ref) else self.rows * 0
        if self.is_per_column(ref):
            once = ref.shape == self.shape
            return self.machine.load(self.tile, self.view(ref), rows, self.columns, once=once)
        value = self.machine.load(self._one_column, self.view(ref), rows, self.columns * 0)
        return self.zero_padding(self.tile.spread(value.astype(jnp.float32).sum(axis=1)))

    def prefetch(self, ref: Ref) -> None:
        if self.is_streamed(ref) and self.is_per_column(ref):
            self.machine.prefetch(self.tile, self.view(ref), self.rows, self.columns)

    def store(self, ref: Ref, value: jax.Array) -> None:
        """Rounds a tile to the dtype of `ref` and stores it."""
        value = value.astype(ref.dtype)
        self.machine.store(self.tile, self.view(ref), self.rows, self.columns, value)

    def store_per_row(self, ref: Ref, per_lane: jax.Array) -> None:
        """Stores one number a row, to a ref of width 1. All lanes but a row's first fall outside."""
        tile = self._one_column
        value = tile.spread(per_lane).astype(ref.dtype)
        self.machine.store(tile, self.view(ref), self.rows, self.columns, value)

    def zero_padding(self, value: jax.Array) -> jax.Array:
        """Clears the lanes that lie past the end of the row."""
        if self.tiling.columns == self.shape[-1]:
            return value
        inside = self.tile.columns_below(self.columns, self.shape[-1])
        return lax.select(inside, value, self.tile.zeros())

    def zero_missing_rows(self, per_lane: jax.Array) -> jax.Array:
        """Clears the lanes that lie past the last row."""
        if self.shape[self.axis] % self.tiling.rows == 0:
            return per_lane
        return jnp.where(self.rows < self.shape[self.axis], per_lane, 0.0)

    def row_sums(self, values: Sequence[jax.Array], *, round: int) -> list[jax.Array]:
        return self.machine.row_sums(self.tile, values, step=self.step, round=round)

    def row_means(self, values: Sequence[jax.Array], *, round: int) -> list[jax.Array]:
        return [total * (1 / self.shape[-1]) for total in self.row_sums(values, round=round)]

    def centre(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Subtracts each row's mean, and returns that too. It is round 0 of the row sums."""
        [total] = self.row_sums([value], round=0)
        mean = total / self.shape[-1]  # A true division: a constant row must centre to zero.
        return self.zero_padding(value - self.tile.spread(mean)), mean

    @property
    def _one_column(self) -> Tile:
        return Tile(self.tile.lanes, 1, 1)
