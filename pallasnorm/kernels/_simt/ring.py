"""Where the tiles of one operand wait in shared memory: step `i` has stage `i % stages`."""

import dataclasses

import jax
import numpy as np
from jax import lax

from pallasnorm.kernels._simt.machine import Machine, Ref
from pallasnorm.kernels._simt.tile import ACCESS_BYTES, LANES, Place, Tile


def stage_shape(tile: Tile, dtype: np.dtype) -> tuple[int, int] | None:
    """What a warpgroup needs in shared memory for one tile, if that can be copied there."""
    if _is_realigned(tile, dtype):
        vector = ACCESS_BYTES // dtype.itemsize
        return tile.rows, (-(-tile.run.columns // vector) + 1) * vector
    return (1, LANES * tile.elements) if tile.vector * dtype.itemsize in (4, 8, 16) else None


def _is_realigned(tile: Tile, dtype: np.dtype) -> bool:
    """No copy moves 2 bytes, and those of 4 are up to a third slower than whole vectors."""
    return tile.vector * dtype.itemsize <= 4 and tile.vectors >= 4


@dataclasses.dataclass(frozen=True)
class Ring:
    """Each lane reads back what it copied itself, so no barrier is needed."""

    machine: Machine
    smem: Ref

    @staticmethod
    def of(machine: Machine, smem: Ref, tile: Tile) -> "Ring":
        return (RealigningRing if _is_realigned(tile, smem.dtype) else Ring)(machine, smem)

    def fill(self, step: jax.Array, ref: Ref, place: Place) -> None:
        """Starts copying a tile to the stage of `step`."""
        own = dataclasses.replace(place.tile, lanes=LANES)
        self.machine.copy_async(ref, place, self.smem, self._stage(step, own))

    def read(self, step: jax.Array, ref: Ref, place: Place) -> jax.Array:
        """The tile that `fill` was given."""
        own = dataclasses.replace(place.tile, lanes=LANES)
        return self.machine.load(self.smem, self._stage(step, own))

    def _stage(self, step: jax.Array, tile: Tile) -> Place:
        warpgroups, height = self.machine.grid.warpgroups, self.smem.shape[0]
        stage = lax.rem(step, height // (warpgroups * tile.rows))
        rows = tile.lane_rows((stage * warpgroups + self.machine.warpgroup) * tile.rows)
        return tile.at(rows, row_limit=height)


class RealigningRing(Ring):
    """For rows that start anywhere: it copies the aligned vectors around them.

    A lane then reads what its neighbours copied. Which elements it holds, and so the order of any
    sum, is the same wherever its row starts.
    """

    def fill(self, step: jax.Array, ref: Ref, place: Place) -> None:
        vector = ACCESS_BYTES // ref.dtype.itemsize
        aligned = Tile.covering(self.smem.shape[1], place.tile.run.lanes, vector)
        around = place.regrouped(aligned).moved(-self.machine.skew(ref, place.rows))
        self.machine.copy_async(ref, around, self.smem, self._stage(step, aligned))

    def read(self, step: jax.Array, ref: Ref, place: Place) -> jax.Array:
        own = self._stage(step, place.tile.run).moved(self.machine.skew(ref, place.rows))
        value = self.machine.load(self.smem, own)
        # The last vector has brought along the start of the next row.
        return self.machine.zero_outside((place.row_limit, ref.shape[1]), place, value)
