"""Tiles that a loop will need, fetched some steps before it does."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm.kernels._simt.machine import Grid, Machine, Ref
from pallasnorm.kernels._simt.ring import RealigningRing, Ring, Stage
from pallasnorm.kernels._simt.tile import Index, Place


def stream_buffers[K](streamed: Mapping[K, Stage], stages: int, grid: Grid) -> dict[K, Ref]:
    """Shared memory for `stages` tiles of each operand that can be copied there."""
    buffers = {}
    for name, stage in streamed.items():
        if stages and (shape := stage.shape):
            buffers[name] = plgpu.SMEM((stages * grid.warpgroups * shape[0], shape[1]), stage.dtype)
    return buffers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream[K]:
    """A loop over `steps` steps that fetches each operand into its ring, or else as far as L2.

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
            step = self._step(turn)
            located = self.locate(step)
            rings = self._rings(located)
            if any(isinstance(ring, RealigningRing) for ring in rings.values()):
                # Every lane's copies have landed, and none still reads the stage to be filled.
                self.machine.sync_warpgroup()
            self._fetch(turn + self.ahead)
            tiles = {
                name: rings[name].read(step, *at) if name in rings else self.machine.load(*at)
                for name, at in located.items()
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
            located = self.locate(step)
            rings = self._rings(located)
            for name, (ref, place) in located.items():
                if name in rings:
                    rings[name].fill(step, ref, place)
                else:
                    self.machine.prefetch(ref, place.lines(ref.dtype.itemsize))

        self.machine.commit_copies()  # One group a turn, even an empty one, keeps the count right.

    def _rings(self, located: Mapping[K, tuple[Ref, Place]]) -> dict[K, Ring]:
        return {
            name: Ring.of(self.machine, smem, located[name][1].tile)
            for name, smem in self.buffers_smem.items()
        }
