"""Where the tiles of one operand wait in shared memory: step `i` has stage `i % stages`."""

import dataclasses
import math

import jax
import numpy as np
from jax import lax

from pallasnorm.kernels._simt.machine import Machine, Ref
from pallasnorm.kernels._simt.tile import ACCESS_BYTES, LANES, Place, Tile


@dataclasses.dataclass(frozen=True)
class Stage:
    """What a warpgroup needs in shared memory for one tile.

    Attributes:
      realigns: Whether short vectors come in the whole ones around them: see `RealigningRing`.
    """

    tile: Tile
    dtype: np.dtype
    realigns: bool = False

    @property
    def shape(self) -> tuple[int, int] | None:
        """`None` if no copy moves such vectors, and the tile can come only as far as L2."""
        tile, whole = self.tile, ACCESS_BYTES // self.dtype.itemsize
        if self.realigns and tile.vector < whole:
            return tile.rows, (-(-tile.run.columns // whole) + 1) * whole
        is_copied = tile.vector * self.dtype.itemsize in (4, 8, 16)
        return (1, LANES * tile.elements) if is_copied else None

    @property
    def fetched_bytes(self) -> int:
        return math.prod(self.shape or self.tile.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Ring:
    """Each lane reads back what it copied itself, so no barrier is needed."""

    machine: Machine
    smem: Ref

    @staticmethod
    def of(machine: Machine, smem: Ref, tile: Tile) -> "Ring":
        """The kind of ring that `smem` was shaped for."""
        is_plain = smem.shape[1] == LANES * tile.elements
        return (Ring if is_plain else RealigningRing)(machine, smem)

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
    sum, is the same wherever its row starts. The tile starts at a multiple of 16 bytes in its row.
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
