"""The machine on a GPU: its launch, and what lanes, warps and blocks exchange."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm._compat import mosaic_utils
from pallasnorm.kernels._simt import ptx
from pallasnorm.kernels._simt.gpu_memory import GpuLanes
from pallasnorm.kernels._simt.machine import MAX_ROUNDS, WARPS, Grid, Ref
from pallasnorm.kernels._simt.tile import LANES, PER_LANE, WARP, Place, Tile, lane_index

_SCALAR = plgpu.Layout.WG_SPLAT(())
_FIRST_TEAM_BARRIER, _FIRST_WARPGROUP_BARRIER = 1, 8  # Named barrier 0 is the block's.


def _shuffle(value: jax.Array, layout: Any, distance: int) -> jax.Array:
    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(value.shape, value.dtype, layout)
    )
    def shuffle(_: Any, array: Any) -> Any:
        registers = [mosaic_utils.shfl_bfly(r, distance) for r in array.registers.flat]
        return ptx.from_registers(registers, layout, value.shape)

    return shuffle(value)


class GpuMachine(GpuLanes):
    def __init__(
        self, grid: Grid, mailbox_smem: Ref, arrivals_smem: Ref, columns_smem: Ref
    ) -> None:
        super().__init__(grid)
        self._mailbox_smem = mailbox_smem
        self._arrivals_smem = arrivals_smem
        self._columns_smem = columns_smem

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
        def kernel(input_refs: Any, output_refs: Any, scratch_refs: Any, *own: Ref) -> None:
            body(cls(grid, *own), input_refs, output_refs, scratch_refs)

        mailbox = plgpu.SMEM(grid.mailbox_shape, jnp.float32)
        # An 8-byte mbarrier for each slot. `plgpu.Barrier` cannot be passed to inline PTX.
        arrivals = plgpu.SMEM((2 * MAX_ROUNDS, 2), jnp.int32) if grid.cluster > 1 else None
        columns = plgpu.SMEM(grid.columns_shape, jnp.float32) if grid.summed_columns else None
        call = grid.kernel(
            kernel, name, out_type=[out_types], scratch_types=[scratch, mailbox, arrivals, columns]
        )
        return call(inputs)[0]

    def shuffle(self, per_lane: jax.Array, distance: int) -> jax.Array:
        return _shuffle(per_lane, PER_LANE, distance)

    def column_sums(
        self, tile: Tile, values: Sequence[jax.Array], *, round: int
    ) -> list[jax.Array]:
        warps, cluster = WARPS * self.grid.warpgroups, self.grid.cluster
        by_warp = self._columns_smem.at[round, :warps]
        by_block = self._columns_smem.at[round, warps:]
        columns = [tile.lane_columns() + i * tile.columns for i in range(len(values))]
        warp = self.warpgroup * WARPS + (lane_index() >> WARP.bit_length() - 1)
        # The first row of each warp stores the warp's sums. The others fall outside.
        row = jnp.where(lane_index() & (WARP - 1) < tile.lanes, warp, warps)
        for value, column in zip(values, columns, strict=True):
            for bit in range(tile.lanes.bit_length() - 1, WARP.bit_length() - 1):
                value += _shuffle(value, tile.layout, 1 << bit)
            self.store(by_warp, Place(tile, row, column, column_limit=1), value)
        self.sync_block()
        if cluster > 1:
            self._push_columns(by_warp, by_block, len(values) * tile.columns, round)
        return [self._add_rows(by_block if cluster > 1 else by_warp, tile, c) for c in columns]

    def _add_rows(self, smem: Ref, tile: Tile, columns: jax.Array) -> jax.Array:
        first, *rest = (
            self.load(smem, Place(tile, columns * 0 + row, columns, row + 1, column_limit=1))
            for row in range(smem.shape[0])
        )
        return sum(rest, first)

    def _push_columns(self, by_warp: Ref, by_block: Ref, count: int, round: int) -> None:
        """Lane `i` adds up column `i` of this block, and pushes it to every block."""
        assert count <= LANES * self.grid.warpgroups
        column = self.warpgroup * LANES + lane_index()
        total = self._add_rows(by_warp, Tile(1, 1, 1), jnp.minimum(column, count - 1)).sum(axis=1)

        @plgpu.inline_mgpu(arg_types=(ptx.REF, ptx.REF, PER_LANE, PER_LANE))
        def push(_: Any, own_row: Any, arrivals: Any, column: Any, total: Any) -> None:
            mbarrier, column = ptx.address(arrivals), ptx.scalar(column)
            ptx.expect_bytes(mbarrier, 4 * count * self.grid.cluster)
            place, is_column = ptx.address(own_row, column), ptx.below(column, count)
            for peer in range(self.grid.cluster):
                ptx.push(ptx.scalar(total), ptx.constant(peer), place, mbarrier, is_column)
            ptx.await_bytes(mbarrier, ptx.constant(0))

        push(by_block.at[self.cluster_rank], self._arrivals_smem.at[round], column, total)

    def sync_warpgroup(self) -> None:
        @plgpu.inline_mgpu(arg_types=(_SCALAR,))
        def sync(_: Any, barrier: Any) -> None:
            ptx.emit(f"bar.sync $0, {LANES};", ptx.scalar(barrier), convergent=True)

        sync(self.warpgroup + _FIRST_WARPGROUP_BARRIER)

    def sync_block(self) -> None:
        ptx.statement("bar.sync 0;", convergent=True)

    def join_team(self) -> None:
        if self.grid.cluster == 1:
            return

        @plgpu.inline_mgpu(arg_types=(ptx.REF,))
        def join(_: Any, arrivals: Any) -> None:
            thread = mgpu.thread_idx()
            ptx.emit(
                "mbarrier.init.shared.b64 [$0], 1;",
                ptx.address(arrivals, thread),
                predicate=ptx.below(thread, 2 * MAX_ROUNDS),
            )
            # Nobody may post to a block before that block's mbarriers exist.
            ptx.emit(
                "fence.mbarrier_init.release.cluster;"
                " barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;",
                convergent=True,
            )

        join(self._arrivals_smem)

    def _exchange(self, per_warp: Sequence[jax.Array], slot: jax.Array, use: jax.Array) -> Ref:
        mailbox = self._mailbox_smem.at[slot, self.team]
        warp = self.member * WARPS + (lane_index() >> WARP.bit_length() - 1)
        lane = lane_index() & (WARP - 1)
        if self.grid.cluster == 1:
            self._exchange_in_block(mailbox, warp, lane, per_warp)
        else:
            self._exchange_in_cluster(mailbox, warp, lane, per_warp, slot, use)
        return mailbox

    def _exchange_in_block(
        self, mailbox: Ref, warp: jax.Array, lane: jax.Array, per_warp: Sequence[jax.Array]
    ) -> None:
        @plgpu.inline_mgpu(arg_types=(ptx.REF, _SCALAR, *[PER_LANE] * (2 + len(per_warp))))
        def exchange(_: Any, mailbox: Any, barrier: Any, warp: Any, lane: Any, *sums: Any) -> None:
            is_first = ptx.below(ptx.scalar(lane), 1)
            for i, value in enumerate(sums):
                place = ptx.address(mailbox, ptx.constant(i), ptx.scalar(warp))
                ptx.store("st.shared", ptx.Access(place, 0, is_first), value.registers.item())
            threads = self.grid.team_warpgroups * LANES
            ptx.emit(f"bar.sync $0, {threads};", ptx.scalar(barrier), convergent=True)

        exchange(mailbox, self.team + _FIRST_TEAM_BARRIER, warp, lane, *per_warp)

    def _exchange_in_cluster(
        self,
        mailbox: Ref,
        warp: jax.Array,
        lane: jax.Array,
        per_warp: Sequence[jax.Array],
        slot: jax.Array,
        use: jax.Array,
    ) -> None:
        """Lane `i` of each warp pushes to block `i`, whose mbarrier counts the bytes that land.

        Unlike a cluster barrier, this does not wait for earlier stores to global memory. And since
        a block awaits all that is sent to it, none can exit while a peer still needs it.
        """

        @plgpu.inline_mgpu(arg_types=(ptx.REF, ptx.REF, _SCALAR, *[PER_LANE] * (2 + len(per_warp))))
        def exchange(
            _: Any, mailbox: Any, arrivals: Any, phase: Any, warp: Any, lane: Any, *sums: Any
        ) -> None:
            mbarrier, peer = ptx.address(arrivals), ptx.scalar(lane)
            ptx.expect_bytes(mbarrier, 4 * len(sums) * self.grid.team_warps)
            is_peer = ptx.below(peer, self.grid.cluster)
            for i, value in enumerate(sums):
                place = ptx.address(mailbox, ptx.constant(i), ptx.scalar(warp))
                ptx.push(ptx.scalar(value), peer, place, mbarrier, is_peer)
            ptx.await_bytes(mbarrier, ptx.scalar(phase))

        exchange(mailbox, self._arrivals_smem.at[slot], use & 1, warp, lane, *per_warp)
