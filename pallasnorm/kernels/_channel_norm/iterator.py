"""Finds a cluster's tiles of a slab, and loops over them, with channels first or last.

A kernel's arrays come in two records. The `elements` have x's shape and stream through a pipeline.
The `channels` have one value per channel and stay in registers.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallasnorm._operands import Operands
from pallasnorm.kernels._channel_norm import signs
from pallasnorm.kernels._channel_norm.operands import Geometry, holds_signs
from pallasnorm.kernels._channel_norm.tiling import Tiling, patches, slab_channels
from pallasnorm.kernels._common import axes
from pallasnorm.kernels._common.pipeline import Pipeline
from pallasnorm.kernels._common.tile import SCALAR, WARP, Coords, Index, Tile, thread_index
from pallasnorm.kernels._common.warpgroup import Ref, Warpgroup

type _Key = tuple[str, int]
"""An input's name, and a row of the patch."""


@dataclasses.dataclass(frozen=True)
class Loaded[E]:
    """One tile of a slab: its coordinates, and its values in float32."""

    coords: Coords
    values: E


@dataclasses.dataclass(frozen=True)
class TileIterator:
    """Iterates over one split: a cluster's share of one slab.

    Attributes:
      batch: The position on each batch axis.
      split: The index of this cluster among those that share the slab.
      slab: The index of the slab.
      streaming: As in `Warpgroup.store`.
    """

    wg: Warpgroup
    geometry: Geometry
    tiling: Tiling
    elements_gmem: Operands[Ref]
    buffers_smem: dict[_Key, Ref]
    batch: Sequence[jax.Array]
    split: jax.Array
    slab: jax.Array
    streaming: bool = False

    @property
    def tile(self) -> Tile:
        return self.tiling.tile

    def begin(
        self, *, backwards: bool = False, again: bool = False, nonresident: Collection[str] = ()
    ) -> "Pass":
        """Starts the first copies of a pass.

        With `again`, the stages still hold the last tiles of an earlier pass, except for the
        `nonresident` inputs, which that pass did not read.
        """
        tiling, tiles = self.tiling, self
        if backwards and tiling.steps == 1 and not again:
            # There is no loop to reverse, so reverse the order of the blocks.
            tiles = dataclasses.replace(self, split=tiling.splits - 1 - self.split)

        ring_stages = tiling.stages - tiling.pinned
        pipeline = Pipeline(
            wg=self.wg,
            locate=tiles._locate,
            buffers_smem=self.buffers_smem,
            steps=tiling.steps,
            lookahead=tiling.lookahead,
            backwards=backwards,
            resident=ring_stages if again else 0,
            pinned=tiling.pinned,
            ring_stages=ring_stages,
            nonresident=[(name, row) for name in nonresident for row in range(tiling.patch[0])],
        )
        pipeline.prologue()
        return Pass(tiles, pipeline)

    def prefetch(self, step: Index) -> None:
        """Prefetches a step's tiles into L2."""
        for ref, coords in self._locate(step).values():
            self.wg.prefetch(ref, coords if holds_signs(ref) else coords.lines(ref.dtype.itemsize))

    def _locate(self, step: Index) -> dict[_Key, tuple[Ref, Coords]]:
        return {
            (name, row): (self._matrix(ref), signs.locate(coords) if holds_signs(ref) else coords)
            for row, coords in enumerate(self.patch_rows(step))
            for name, ref in sorted(self.elements_gmem.named().items())
        }

    def patch_rows(self, step: Index) -> list[Coords]:
        """The rows of this warpgroup's patch in a step. Warpgroups take adjacent patches."""
        tile, tiling, geometry = self.tile, self.tiling, self.geometry
        (down, across), counts = tiling.patch, patches(geometry, tile, tiling.patch)
        patch = (step * tiling.splits + self.split) * tiling.cluster_warpgroups + self.wg.rank
        row, column = axes.unravel(patch, counts)
        first_column = (column * across if geometry.planar else self.slab) * tile.columns
        rows = tile.thread_rows(row * down * tile.rows)
        columns = first_column + tile.thread_columns()

        # Bound the coordinates of all warpgroups. If the bound is in range, no mask is needed.
        visited = tiling.steps * tiling.splits * tiling.cluster_warpgroups
        row_limit = axes.cdiv(visited, counts[1]) * down * tile.rows
        tiles_across = counts[1] * across if geometry.planar else tiling.all_slabs(geometry)
        if geometry.stacked:  # A patch past the end of the plane must not read the next slab.
            rows = jnp.where(row == 0, tile.thread_rows(self.slab * tile.rows), geometry.channels)
            row_limit = tiling.all_slabs(geometry) * tile.rows
            row_limit += visited > counts[1]
        limits = row_limit, (tiles_across - across + 1) * tile.columns - tile.vector + 1
        return [
            Coords(tiling.patch_row, rows + i * tile.rows, columns, *limits) for i in range(down)
        ]

    def strip_rows(self) -> jax.Array:
        """With channels last, the number of rows in this split. Steps go to splits round-robin."""
        tiling = self.tiling
        step = tiling.cluster_warpgroups * tiling.patch[0] * self.tile.rows
        rounds, rest = divmod(self.geometry.height, step * tiling.splits)
        return rounds * step + jnp.clip(rest - self.split * step, 0, step)

    def inside(self, coords: Coords) -> jax.Array:
        """For each thread, 1 if its vector lies in the array and 0 if not."""
        ones = SCALAR.zeros() + 1
        return self.zero_outside(dataclasses.replace(coords, tile=SCALAR), ones).sum(1)

    def zero_outside(self, coords: Coords, value: jax.Array) -> jax.Array:
        geometry = self.geometry
        height = geometry.channels if geometry.stacked else geometry.height
        return self.wg.zero_outside((height, geometry.width), coords, value)

    def store(self, ref: Ref, coords: Coords, value: jax.Array) -> None:
        if holds_signs(ref):
            signs.store(self.wg, self._matrix(ref), coords, value)
        else:
            value = value.astype(ref.dtype)
            self.wg.store(self._matrix(ref), coords, value, streaming=self.streaming)

    def load_per_channel(self, ref: Ref) -> jax.Array:
        """A float32 tile in which each element has its channel's value."""
        tile = SCALAR if self.geometry.planar else self.tile
        columns = self._slab_start() + self._own_channel()
        coords = Coords(tile, columns * 0, columns, row_limit=1)
        # Load early. After the reduction, the latency would be a sixth of the time for a small x.
        value = self.wg.load(self._of_batch(ref), coords, early=True)
        return self._as_tile(self.wg.widen(tile, value))

    def store_per_channel(self, ref: Ref, value: jax.Array) -> None:
        """Stores to this split's row of `(splits, channels)`. If there is one row, split 0 does."""
        if ref.shape[-2] < self.tiling.splits:
            pl.when(self.split == 0)(lambda: self._store_row(self._of_batch(ref), value))
        else:
            self._store_row(self._of_batch(ref).at[pl.ds(self.split, 1)], value)

    def _store_row(self, row: Ref, value: jax.Array) -> None:
        if self.geometry.planar:
            channel, value = self.one_channel_per_thread(value)
            coords = Coords.anywhere(jnp.minimum(channel, 0), self._slab_start() + channel)
        else:  # The first row of threads stores. The others are masked.
            rows = self.tile.thread_rows(self.wg.rank * self.tile.rows)
            coords = Coords(self.tile, rows, self._slab_start() + self._own_channel())
        self.wg.store(row, coords, value.astype(row.dtype))

    def one_channel_per_thread(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Assigns each channel of the slab to one thread, and returns the channel and its value.

        The other threads get channel -1.
        """
        tile = self.tile
        if self.geometry.planar:
            channel = tile.thread_rows(self.wg.rank * tile.rows)
            is_first = (tile.thread_columns() == 0) & (channel < slab_channels(self.geometry, tile))
            return jnp.where(is_first, channel, -1), SCALAR.broadcast(value.max(axis=1))
        assert tile.vector <= tile.rows
        element = tile.thread_rows(self.wg.rank * tile.rows)
        number = jnp.where(tile.positions() == tile.broadcast(element), value, 0.0).sum(axis=1)
        channel = jnp.where(element < tile.vector, self._own_channel() + element, -1)
        return channel, SCALAR.broadcast(number)

    def from_channels(self, of_channel: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Builds a tile from `of_channel(c)`, where c is each element's channel within the slab."""
        tile, value = self.tile, self.tile.zeros()
        for i in range(1 if self.geometry.planar else tile.vector):
            own = tile.broadcast(of_channel(self._own_channel() + i).sum(axis=1))
            value = jnp.where(tile.positions() >= i, own, value)
        return value

    def totals(self, values: Sequence[jax.Array], *, round: int) -> list[jax.Array]:
        """Sums each tile over the cluster, by channel. The threads of a channel get its total."""
        if not self.geometry.planar:
            return self.wg.column_sums(self.tile, values, round=round)
        per_thread = [value.sum(axis=1) for value in values]
        lanes = self.tile.threads * pl.next_power_of_2(self.geometry.height)
        if lanes <= WARP and self.tiling.cluster_warpgroups == 1:
            # A channel lies within one warp, so its sum needs no barrier.
            return [self.tile.broadcast(self.wg.butterfly(own, lanes)) for own in per_thread]
        sums = self.wg.column_sums(SCALAR, list(map(SCALAR.broadcast, per_thread)), round=round)
        return list(map(self._as_tile, sums))

    def _slab_start(self) -> jax.Array:
        return self.slab * slab_channels(self.geometry, self.tile)

    def _own_channel(self) -> jax.Array:
        """Each thread's first channel, relative to the start of the slab."""
        if self.geometry.planar:
            return self.tile.thread_rows() if self.geometry.stacked else thread_index() * 0
        return self.tile.thread_columns()

    def _as_tile(self, value: jax.Array) -> jax.Array:
        return self.tile.broadcast(value.sum(axis=1)) if self.geometry.planar else value

    def _of_batch(self, ref: Ref) -> Ref:
        return ref.at[*axes.broadcast_index(ref, self.batch), ...]

    def _matrix(self, ref: Ref) -> Ref:
        ref = self._of_batch(ref)
        if self.geometry.stacked:
            return ref.at[0]
        return ref.at[:, self.slab] if self.geometry.planar else ref


@dataclasses.dataclass(frozen=True)
class Pass:
    """One loop over the cluster's tiles, whose first copies have started."""

    tiles: TileIterator
    pipeline: Pipeline[_Key]

    @property
    def tile(self) -> Tile:
        return self.tiles.tile

    def totals(self, values: Sequence[jax.Array], *, round: int) -> list[jax.Array]:
        return self.tiles.totals(values, round=round)

    def loop[T](self, body: Callable[[list[Loaded[Any]], T], T], carry: T) -> T:
        """Calls `body` with the tiles of each step's patch, and the carry."""
        tiles, tile = self.tiles, self.tiles.tile

        def on_step(step: Index, loaded: dict[_Key, jax.Array], carry: T) -> T:
            def widened(name: str, row: int, i: int, coords: Coords) -> jax.Array:
                if holds_signs(loaded[name, row]):
                    return signs.unpack(coords, loaded[name, row])
                vector = loaded[name, row][:, i * tile.vector : (i + 1) * tile.vector]
                return tiles.wg.widen(tile, vector)

            record, names = type(tiles.elements_gmem), sorted(tiles.elements_gmem.named())
            patch = [
                Loaded(coords, record(**{name: widened(name, row, i, coords) for name in names}))
                for row, patch_row in enumerate(tiles.patch_rows(step))
                for i, coords in enumerate(patch_row.each_vector())
            ]
            return body(patch, carry)

        return self.pipeline.loop(on_step, carry)
