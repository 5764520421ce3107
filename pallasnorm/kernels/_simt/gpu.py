"""The machine on a GPU: each operation is a few predicated PTX instructions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jax.typing import DTypeLike

from pallasnorm._compat import mosaic_utils
from pallasnorm.kernels._simt import ptx
from pallasnorm.kernels._simt.machine import MAX_ROUNDS, WARPS, Grid, Machine, Ref
from pallasnorm.kernels._simt.tile import LANES, PER_LANE, WARP, Place, Tile, lane_index

_REF = plgpu.RefType()
_PLACE = (_REF, PER_LANE, PER_LANE)
_SCALAR = plgpu.Layout.WG_SPLAT(())
_FIRST_TEAM_BARRIER = 1  # Named barrier 0 is the block's.


def _masks(place: Place, shape: Sequence[int], row: Any, column: Any) -> Iterator[Any]:
    """Whether each of a lane's vectors lies inside `shape`; `None` where it surely does."""
    height, width = shape
    in_rows = [] if place.row_limit <= height else [ptx.below(row, height)]
    for start in range(0, place.tile.columns, place.tile.stride):
        tests = in_rows
        if start + place.column_limit > width:
            tests = [*in_rows, ptx.below(column, width - start)]
        yield functools.reduce(arith.andi, tests) if tests else None


def _vectors(place: Place, ref: Any, rows: Any, columns: Any) -> Iterator[tuple[Any, int, Any]]:
    """For each of a lane's vectors: a pointer, an offset in bytes, and its mask."""
    row, column = ptx.scalar(rows), ptx.scalar(columns)
    pointer = ptx.address(ref, row, column)
    stride = place.tile.stride * mgpu.bytewidth(ref.type.element_type)
    for i, inside in enumerate(_masks(place, ref.type.shape, row, column)):
        yield pointer, i * stride, inside


def _tile_type(tile: Tile, dtype: DTypeLike) -> Any:
    return plgpu.ShapeDtypeStruct(tile.shape, dtype, tile.layout)


def _emit(code: str, **options: Any) -> None:
    plgpu.inline_mgpu()(lambda _: ptx.emit(code, **options))()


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

    def load(self, ref: Ref, place: Place) -> jax.Array:
        tile = place.tile

        @plgpu.inline_mgpu(arg_types=_PLACE, return_type=_tile_type(tile, ref.dtype))
        def load(_: Any, ref: Any, rows: Any, columns: Any) -> Any:
            vector_type = ir.VectorType.get((tile.vector,), ref.type.element_type)
            # No cache hint: `L1::no_allocate` was up to 15% slower, and `.cs` no faster.
            opcode = "ld.shared" if ptx.is_shared(ref) else "ld.global.nc"
            registers = [
                ptx.load(opcode, pointer, offset, vector_type, inside)
                for pointer, offset, inside in _vectors(place, ref, rows, columns)
            ]
            return ptx.from_registers(registers, tile.layout, tile.shape)

        return load(ref, place.rows, place.columns)

    def store(self, ref: Ref, place: Place, value: jax.Array) -> None:
        @plgpu.inline_mgpu(arg_types=(*_PLACE, place.tile.layout))
        def store(_: Any, ref: Any, rows: Any, columns: Any, value: Any) -> None:
            opcode = "st.shared" if ptx.is_shared(ref) else "st.global"
            vectors = _vectors(place, ref, rows, columns)
            for (pointer, offset, inside), data in zip(vectors, value.registers.flat, strict=True):
                ptx.store(opcode, pointer, offset, data, inside)

        store(ref, place.rows, place.columns, value)

    def prefetch(self, ref: Ref, place: Place) -> None:
        @plgpu.inline_mgpu(arg_types=_PLACE)
        def prefetch(_: Any, ref: Any, rows: Any, columns: Any) -> None:
            for pointer, offset, inside in _vectors(place, ref, rows, columns):
                ptx.emit(f"prefetch.global.L2 [$0+{offset}];", pointer, predicate=inside)

        prefetch(ref, place.rows, place.columns)

    def copy_async(self, ref: Ref, place: Place, smem: Ref, smem_place: Place) -> None:
        size = place.tile.vector * ref.dtype.itemsize

        @plgpu.inline_mgpu(arg_types=_PLACE * 2)
        def copy(_: Any, *arguments: Any) -> None:
            sources = _vectors(place, *arguments[:3])
            for source, target in zip(sources, _vectors(smem_place, *arguments[3:]), strict=True):
                ptx.copy_async(*source, *target[:2], size)

        copy(ref, place.rows, place.columns, smem, smem_place.rows, smem_place.columns)

    def commit_copies(self) -> None:
        _emit("cp.async.commit_group;")

    def await_copies(self, *, but_last: int) -> None:
        _emit(f"cp.async.wait_group {but_last};")

    def zero_outside(self, shape: tuple[int, int], place: Place, value: jax.Array) -> jax.Array:
        tile = place.tile

        @plgpu.inline_mgpu(
            arg_types=(PER_LANE, PER_LANE, tile.layout), return_type=_tile_type(tile, value.dtype)
        )
        def zero_outside(_: Any, rows: Any, columns: Any, value: Any) -> Any:
            masks = _masks(place, shape, ptx.scalar(rows), ptx.scalar(columns))
            registers = [
                register
                if inside is None
                else arith.select(inside, register, mgpu.c(0, register.type))
                for inside, register in zip(masks, value.registers.flat, strict=True)
            ]
            return ptx.from_registers(registers, tile.layout, tile.shape)

        return zero_outside(place.rows, place.columns, value)

    def widen(self, tile: Tile, value: jax.Array) -> jax.Array:
        if value.dtype != jnp.bfloat16 or tile.vector == 1:
            return super().widen(tile, value)

        @plgpu.inline_mgpu(arg_types=(tile.layout,), return_type=_tile_type(tile, jnp.float32))
        def widen(_: Any, value: Any) -> Any:
            registers = [ptx.widen_bfloat16(register) for register in value.registers.flat]
            return ptx.from_registers(registers, tile.layout, tile.shape)

        return widen(value)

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
        _emit("bar.sync 0;", convergent=True)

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
