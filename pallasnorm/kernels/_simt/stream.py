"""Tiles that a loop will need, fetched some steps before it does."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm.kernels._simt.machine import Grid, Machine, Ref
from pallasnorm.kernels._simt.tile import LANES, Index, Place, Tile


def stream_buffers(
    tiles: Mapping[str, tuple[Tile, np.dtype]], stages: int, grid: Grid
) -> dict[str, Ref]:
    """Shared memory for `stages` tiles of each operand whose vectors can be copied there."""
    return {
        name: plgpu.SMEM((stages * grid.warpgroups, LANES * tile.elements), dtype)
        for name, (tile, dtype) in tiles.items()
        if stages and tile.vector * dtype.itemsize in (4, 8, 16)
    }


@dataclasses.dataclass(frozen=True)
class Stream:
    """A ring of tiles in shared memory, where step `i` has stage `i % stages`.

    A lane reads back only what it copied itself, so the ring needs no barrier. An operand with no
    buffer is fetched as far as L2.

    Attributes:
      locate: Gives each operand's ref and the tile's place in it, for a step.
      buffers_smem: From `stream_buffers`.
    """

    machine: Machine
    locate: Callable[[Index], Mapping[str, tuple[Ref, Place]]]
    buffers_smem: Mapping[str, Ref]

    def start(self, step: Index) -> None:
        """Starts to fetch the tiles of a step, as one group of copies."""
        for name, (ref, place) in self.locate(step).items():
            if name in self.buffers_smem:
                self.machine.copy_async(ref, place, *self._stage(name, place.tile, step))
            else:
                self.machine.prefetch(ref, place.lines(ref.dtype.itemsize))
        self.machine.commit_copies()

    def take(self, step: Index) -> dict[str, jax.Array]:
        """The tiles of a step. If it was started, await its copies first."""
        return {
            name: self.machine.load(*self._stage(name, place.tile, step))
            if name in self.buffers_smem
            else self.machine.load(ref, place)
            for name, (ref, place) in self.locate(step).items()
        }

    def _stage(self, name: str, tile: Tile, step: Index) -> tuple[Ref, Place]:
        buffer, warpgroups = self.buffers_smem[name], self.machine.grid.warpgroups
        stage = lax.rem(jnp.int32(step), buffer.shape[0] // warpgroups)
        own = Tile(LANES, tile.vectors, tile.vector)
        rows = own.lane_rows(stage * warpgroups + self.machine.warpgroup)
        return buffer, own.at(rows, row_limit=buffer.shape[0])
