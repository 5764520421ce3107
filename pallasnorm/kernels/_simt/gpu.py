"""The machine on a GPU: each operation is a few predicated PTX instructions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith

from pallasnorm._compat import mosaic_utils
from pallasnorm.kernels._simt import ptx
from pallasnorm.kernels._simt.machine import MAX_ROUNDS, WARPS, Grid, Machine, Ref
from pallasnorm.kernels._simt.tile import LANES, PER_LANE, WARP, Tile, lane_index

_REF = plgpu.RefType()
_SCALAR = plgpu.Layout.WG_SPLAT(())
_FIRST_TEAM_BARRIER = 1  # Named barrier 0 is the block's.
KNOBS = dict(load="ld.global.nc.L1::no_allocate", store="st.global", prefetch="bulk")


def _vectors(tile: Tile, ref: Any, rows: Any, columns: Any) -> Iterator[tuple[Any, int, Any]]:
    """For each of this lane's vectors: a pointer, an offset in bytes, and whether it is in `ref`."""
    height, width = ref.type.shape
    row, column = ptx.scalar(rows), ptx.scalar(columns)
    pointer = ptx.address(ref, row, column)
    for start in range(0, tile.columns, tile.stride):
        inside = arith.andi(ptx.below(row, height), ptx.below(column, width - start))
        yield pointer, start * mgpu.bytewidth(ref.type.element_type), inside


class GpuMachine(Machine):
    def __init__(self, grid: Grid, mailbox_smem: Ref, arrivals_smem: Ref) -> None:
        super().__init__(grid)
        self._mailbox_smem = mailbox_smem
        self._arrivals_smem = arrivals_smem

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
        call = grid.kernel(
            kernel, name, out_type=[out_types], scratch_types=[scratch, mailbox, arrivals]
        )
        return call(inputs)[0]

    def load(
        self, tile: Tile, ref: Ref, rows: jax.Array, columns: jax.Array, *, once: bool = False
    ) -> jax.Array:
        @plgpu.inline_mgpu(
            arg_types=(_REF, PER_LANE, PER_LANE),
            return_type=plgpu.ShapeDtypeStruct(tile.shape, ref.dtype, tile.layout),
        )
        def load(_: Any, ref: Any, rows: Any, columns: Any) -> Any:
            vector_type = ir.VectorType.get((tile.vector,), ref.type.element_type)
            # Where one instruction reads only part of each sector, the next finds the rest in L1.
            whole_sectors = mgpu.bitwidth(vector_type) in (64, 128)
            if ptx.is_shared(ref):
                opcode = "ld.shared"
            else:
                opcode = KNOBS["load"] if once and whole_sectors else "ld.global.nc"
            registers = [
                ptx.load(opcode, pointer, offset, vector_type, inside)
                for pointer, offset, inside in _vectors(tile, ref, rows, columns)
            ]
            return ptx.from_registers(registers, tile.layout, tile.shape)

        return load(ref, rows, columns)

    def store(
        self, tile: Tile, ref: Ref, rows: jax.Array, columns: jax.Array, value: jax.Array
    ) -> None:
        @plgpu.inline_mgpu(arg_types=(_REF, PER_LANE, PER_LANE, tile.layout))
        def store(_: Any, ref: Any, rows: Any, columns: Any, value: Any) -> None:
            opcode = "st.shared" if ptx.is_shared(ref) else KNOBS["store"]
            places = _vectors(tile, ref, rows, columns)
            for (pointer, offset, inside), data in zip(places, value.registers.flat, strict=True):
                ptx.store(opcode, pointer, offset, data, inside)

        store(ref, rows, columns, value)

    def prefetch(self, tile: Tile, ref: Ref, rows: jax.Array, columns: jax.Array) -> None:
        size = ref.dtype.itemsize
        if KNOBS["prefetch"] != "bulk":
            step = KNOBS["prefetch"] // size
            lines = Tile(tile.lanes, -(-tile.columns // (tile.lanes * step)), step)
            lane = lane_index() & (tile.lanes - 1)
            columns = columns + lane * (step - tile.vector)

            @plgpu.inline_mgpu(arg_types=(_REF, PER_LANE, PER_LANE, PER_LANE))
            def pf(_, ref, rows, columns, lane):
                for i, (pointer, offset, inside) in enumerate(_vectors(lines, ref, rows, columns)):
                    mine = ptx.below(ptx.scalar(lane), -(-tile.columns // step) - i * tile.lanes)
                    ptx.emit(
                        f"prefetch.global.L2 [$0+{offset}];",
                        pointer,
                        predicate=arith.andi(inside, mine),
                    )

            pf(ref, rows, columns, lane)
            return
        length = jnp.minimum(ref.shape[1] - columns, tile.columns) * size
        length = jnp.where(lane_index() & (tile.lanes - 1) == 0, length, 0)

        @plgpu.inline_mgpu(arg_types=(_REF, PER_LANE, PER_LANE, PER_LANE))
        def prefetch(_: Any, ref: Any, rows: Any, columns: Any, length: Any) -> None:
            pointer, _, inside = next(_vectors(tile, ref, rows, columns))
            ptx.emit(
                """{ .reg .pred go; .reg .b64 start; .reg .b32 size;
                and.b64 start, $0, -16; and.b32 size, $1, -16; setp.gt.and.s32 go, size, 0, $2;
                @go cp.async.bulk.prefetch.L2.global [start], size; }""",
                pointer,
                ptx.scalar(length),
                inside,
            )

        prefetch(ref, rows, columns, length)

    def copy_async(self, tile, ref, rows, columns, smem):
        @plgpu.inline_mgpu(arg_types=(_REF, PER_LANE, PER_LANE, _REF, PER_LANE, PER_LANE))
        def copy(_, ref, rows, columns, smem, r, c):
            size = tile.vector * mgpu.bytewidth(ref.type.element_type)
            for (p, o, inside), (q, o2, _) in zip(
                _vectors(tile, ref, rows, columns), _vectors(tile, smem, r, c)
            ):
                n = arith.select(inside, ptx.constant(size), ptx.constant(0))
                ptx.emit(
                    f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0+{o2}], [$1+{o}], {size}, $2;",
                    q,
                    p,
                    n,
                )

        copy(ref, rows, columns, smem, tile.lane_rows(0), tile.lane_columns(0))

    def raw(self, code):
        plgpu.inline_mgpu()(lambda _: ptx.emit(code))()

    def shuffle(self, per_lane: jax.Array, distance: int) -> jax.Array:
        @plgpu.inline_mgpu(
            arg_types=(PER_LANE,),
            return_type=plgpu.ShapeDtypeStruct((LANES,), jnp.float32, PER_LANE),
        )
        def shuffle(_: Any, value: Any) -> Any:
            register = mosaic_utils.shfl_bfly(value.registers.item(), distance)
            return ptx.from_registers([register], PER_LANE, (LANES,))

        return shuffle(per_lane)

    def sync_block(self) -> None:
        plgpu.inline_mgpu()(lambda _: ptx.emit("bar.sync 0;", convergent=True))()

    def join_team(self) -> None:
        if self.grid.cluster == 1:
            return

        @plgpu.inline_mgpu(arg_types=(_REF,))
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
        @plgpu.inline_mgpu(arg_types=(_REF, _SCALAR, *[PER_LANE] * (2 + len(per_warp))))
        def exchange(_: Any, mailbox: Any, barrier: Any, warp: Any, lane: Any, *sums: Any) -> None:
            is_first = ptx.below(ptx.scalar(lane), 1)
            for i, value in enumerate(sums):
                place = ptx.address(mailbox, ptx.constant(i), ptx.scalar(warp))
                ptx.store("st.shared", place, 0, value.registers.item(), is_first)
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

        @plgpu.inline_mgpu(arg_types=(_REF, _REF, _SCALAR, *[PER_LANE] * (2 + len(per_warp))))
        def exchange(
            _: Any, mailbox: Any, arrivals: Any, phase: Any, warp: Any, lane: Any, *sums: Any
        ) -> None:
            mbarrier, peer = ptx.address(arrivals), ptx.scalar(lane)
            expected_bytes = 4 * len(sums) * self.grid.team_warps
            ptx.emit(
                f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {expected_bytes};",
                mbarrier,
                predicate=ptx.below(mgpu.thread_idx(), 1),
            )
            for i, value in enumerate(sums):
                ptx.emit(
                    """{ .reg .b32 place, counter;
                    @$4 mapa.shared::cluster.u32 place, $0, $2;
                    @$4 mapa.shared::cluster.u32 counter, $1, $2;
                    @$4 st.async.shared::cluster.mbarrier::complete_tx::bytes.f32
                        [place], $3, [counter]; }""",
                    ptx.address(mailbox, ptx.constant(i), ptx.scalar(warp)),
                    mbarrier,
                    peer,
                    ptx.scalar(value),
                    ptx.below(peer, self.grid.cluster),
                )
            ptx.emit(
                """{ .reg .pred done;
                wait: mbarrier.try_wait.parity.shared.b64 done, [$0], $1;
                @!done bra wait; }""",
                mbarrier,
                ptx.scalar(phase),
                convergent=True,
            )

        exchange(mailbox, self._arrivals_smem.at[slot], use & 1, warp, lane, *per_warp)
