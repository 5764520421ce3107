"""The machine in Pallas's GPU interpreter, which cannot run inline PTX.

Each operation becomes plain accesses to refs and barriers, over the same memory as on the GPU, so
the interpreter still sees races, stray accesses and unwritten outputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm.kernels._simt.machine import WARPS, Grid, Machine, Ref
from pallasnorm.kernels._simt.tile import LANES, WARP, Tile


def _extents(size: int, step: int) -> list[int]:
    """The sizes of the pieces, when `size` is cut every `step`."""
    return [extent for extent in (step, size % step) if 0 < extent <= size]


class InterpretedMachine(Machine):
    def __init__(self, grid: Grid, mailbox: Ref, team_barriers: Ref, block_barrier: Ref) -> None:
        super().__init__(grid)
        self._mailbox = mailbox
        self._team_barriers = team_barriers
        self._block_barrier = block_barrier

    @classmethod
    def launch(
        cls,
        body: Callable[..., None],
        inputs: Any,
        out_types: Any,
        scratch: Any,
        grid: Grid,
        name: str,
    ) -> Any:
        def kernel(
            input_refs: Any, output_refs: Any, mailboxes: Ref, scratch_refs: Any, *barriers: Ref
        ) -> None:
            machine = cls(grid, mailboxes.at[lax.axis_index("block")], *barriers)
            body(machine, input_refs, output_refs, scratch_refs)

        # The interpreter has no distributed shared memory, so mailboxes live in global memory.
        mailboxes = jax.ShapeDtypeStruct((grid.blocks, *grid.mailbox_shape), jnp.float32)
        barrier: Any = plgpu.Barrier
        if grid.cluster > 1:
            barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
        slots, teams, *_ = grid.mailbox_shape
        outputs, _ = grid.kernel(
            kernel,
            name,
            out_type=[out_types, mailboxes],
            scratch_types=[
                scratch,
                barrier(num_arrivals=grid.team_warpgroups, num_barriers=slots * teams),
                plgpu.Barrier(num_arrivals=grid.warpgroups, num_barriers=2),
            ],
            interpret=plgpu.InterpretGPUParams(detect_races=True),
        )(inputs)
        return outputs

    def load(
        self, tile: Tile, ref: Ref, rows: jax.Array, columns: jax.Array, *, once: bool = False
    ) -> jax.Array:
        height, width = ref.shape
        element = lax.broadcasted_iota(jnp.int32, tile.shape, 1)
        starts = columns[:, None] + element // tile.vector * tile.stride
        inside = ((rows >= 0) & (rows < height))[:, None] & (starts >= 0) & (starts < width)
        count = min(tile.rows, height)
        first = jnp.clip(rows[0], 0, height - count)
        # Only whole vectors are masked, as on the GPU: one that overruns its row reads NaN.
        place = rows[:, None] - first, starts + element % tile.vector
        values = ref[pl.ds(first, count), :].at[place].get(mode="fill")
        return jnp.where(inside, values, jnp.zeros((), ref.dtype))

    def store(
        self, tile: Tile, ref: Ref, rows: jax.Array, columns: jax.Array, value: jax.Array
    ) -> None:
        height, width = ref.shape
        value = value.reshape(tile.rows, tile.lanes, tile.vectors, tile.vector)
        rectangle = value.transpose(0, 2, 1, 3).reshape(tile.rows, tile.columns)
        row, column = rows[0], columns[0]
        rows_inside = jnp.clip(height - row, 0, tile.rows)
        columns_inside = jnp.clip(width - column, 0, tile.columns)

        def write(row_count: int, column_count: int) -> None:
            place = pl.ds(row, row_count), pl.ds(column, column_count)
            ref[place] = rectangle[:row_count, :column_count]

        for row_count in _extents(height, tile.rows):
            for column_count in _extents(width, tile.columns):
                fits = (rows_inside == row_count) & (columns_inside == column_count)
                pl.when(fits)(functools.partial(write, row_count, column_count))

    def prefetch(self, tile: Tile, ref: Ref, rows: jax.Array, columns: jax.Array) -> None:
        """A hint, with nothing to interpret."""

    def shuffle(self, per_lane: jax.Array, distance: int) -> jax.Array:
        return per_lane.reshape(-1, 2, distance)[:, ::-1].reshape(LANES)

    def sync_block(self) -> None:
        # Two barriers in turn: the interpreter forbids arriving at one while a peer still waits.
        for barrier in (self._block_barrier.at[0], self._block_barrier.at[1]):
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)

    def join_team(self) -> None:
        """Pallas has set up the barriers."""

    def _exchange(self, per_warp: Sequence[jax.Array], slot: jax.Array, use: jax.Array) -> Ref:
        mailbox = self._mailbox.at[slot, self.team, : len(per_warp)]
        mailbox[:, pl.ds(self.member * WARPS, WARPS)] = jnp.stack(per_warp)[:, ::WARP]
        barrier = self._team_barriers.at[slot * self.grid.teams + self.team]
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        return mailbox
