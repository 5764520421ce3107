"""Tiles that a loop will need, fetched some steps before it does."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm.kernels._simt.machine import Grid, Machine, Ref
from pallasnorm.kernels._simt.tile import LANES, Index, Place, Tile


def stream_buffers[K](
    tiles: Mapping[K, tuple[Tile, np.dtype]], stages: int, grid: Grid
) -> dict[K, Ref]:
    """Shared memory for `stages` tiles of each operand whose vectors can be copied there."""
    return {
        name: plgpu.SMEM((stages * grid.warpgroups, LANES * tile.elements), dtype)
        for name, (tile, dtype) in tiles.items()
        if stages and tile.vector * dtype.itemsize in (4, 8, 16)
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream[K]:
    """A loop over `steps` steps, with a ring in shared memory: step `i` has stage `i % stages`.

    A lane reads back only what it copied itself, so the ring needs no barrier. An operand with no
    buffer is fetched as far as L2.

    Attributes:
      locate: Gives each operand's ref and the tile's place in it, for a step.
      buffers_smem: From `stream_buffers`, with more stages than `ahead` or one for each step.
      ahead: By how many steps the fetches run ahead; at least 1.
      backwards: Whether the last step comes first.
      resident: How many of the first steps find their tiles in the ring, from an earlier loop.
    """

    machine: Machine
    locate: Callable[[Index], Mapping[K, tuple[Ref, Place]]]
    buffers_smem: Mapping[K, Ref]
    steps: Index
    ahead: int
    backwards: bool = False
    resident: int = 0

    def prime(self) -> None:
        """Starts the first fetches. Call it once, before `fold`."""
        lax.fori_loop(0, self.ahead, lambda turn, _: self._fetch(turn), None)

    def fold[T](self, visit: Callable[[Index, dict[K, jax.Array], T], T], state: T) -> T:
        """Calls `visit` with each step and its tiles."""

        def advance(turn: jax.Array, state: T) -> T:
            self.machine.await_copies(but_last=self.ahead - 1)
            self._fetch(turn + self.ahead)
            step = self._step(turn)
            tiles = {
                name: self.machine.load(*self._stage(name, place.tile, step))
                if name in self.buffers_smem
                else self.machine.load(ref, place)
                for name, (ref, place) in self.locate(step).items()
            }
            return visit(step, tiles, state)

        result: T = lax.fori_loop(0, self.steps, advance, state)
        return result

    def _step(self, turn: jax.Array) -> jax.Array:
        return self.steps - 1 - turn if self.backwards else turn

    def _fetch(self, turn: jax.Array) -> None:
        step = self._step(turn)

        @pl.when((turn >= self.resident) & (turn < self.steps))
        def _() -> None:
            for name, (ref, place) in self.locate(step).items():
                if name in self.buffers_smem:
                    self.machine.copy_async(ref, place, *self._stage(name, place.tile, step))
                else:
                    self.machine.prefetch(ref, place.lines(ref.dtype.itemsize))

        self.machine.commit_copies()  # One group a turn, even an empty one, keeps the count right.

    def _stage(self, name: K, tile: Tile, step: jax.Array) -> tuple[Ref, Place]:
        buffer, warpgroups = self.buffers_smem[name], self.machine.grid.warpgroups
        stage = lax.rem(step, buffer.shape[0] // warpgroups)
        own = Tile(LANES, tile.vectors, tile.vector)
        rows = own.lane_rows(stage * warpgroups + self.machine.warpgroup)
        return buffer, own.at(rows, row_limit=buffer.shape[0])
