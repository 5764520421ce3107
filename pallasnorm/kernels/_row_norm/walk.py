"""The loop that both kernels share: a block visits its tiles of rows, and fetches ahead."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jax import lax

from pallasnorm._types import Arrays, Shapes
from pallasnorm.kernels import _axes, _simt
from pallasnorm.kernels._row_norm.cursor import Cursor
from pallasnorm.kernels._row_norm.tiling import Tiling
from pallasnorm.kernels._simt import Index, Machine, Place, Ref, Stream
from pallasnorm.kernels._target import Target


@dataclasses.dataclass(frozen=True)
class Walk:
    """One block's tiles: every `splits`-th one from `first` on."""

    first: Cursor
    operands_gmem: dict[str, Ref]
    buffers_smem: dict[str, Ref]

    def fold[T](self, visit: Callable[[Cursor, Arrays, T], T], state: T) -> T:
        """Calls `visit` with each tile's operands, in float32."""
        first, tiling, machine = self.first, self.first.tiling, self.first.machine
        if not tiling.ahead:
            # All loads start before anything waits, so a block pays the latency of memory once.
            loaded = self._load(self.operands_gmem)
            self._prefetch_for_later_block()
            machine.join_team()
            return visit(first, self._widen(loaded), state)

        streamed = [n for n, ref in self.operands_gmem.items() if ref.shape[tiling.axis] > 1]

        def locate(step: Index) -> dict[str, tuple[Ref, Place]]:
            return {name: first.after(step).locate(self.operands_gmem[name]) for name in streamed}

        tiles = _axes.cdiv(first.shape[tiling.axis], tiling.rows)
        stream = Stream(
            machine=machine,
            locate=locate,
            buffers_smem=self.buffers_smem,
            steps=lax.div(tiles - 1 - first.index[tiling.axis], tiling.splits) + 1,
            ahead=tiling.ahead,
        )
        stream.prime()
        shared = {name: ref for name, ref in self.operands_gmem.items() if name not in streamed}
        held = {} if tiling.reloads else self._load(shared)
        machine.join_team()

        def on_step(step: Index, loaded: Arrays, state: T) -> T:
            loaded |= self._load(shared) if tiling.reloads else held
            return visit(first.after(step), self._widen(loaded), state)

        return stream.fold(on_step, state)

    def _load(self, refs: dict[str, Ref]) -> Arrays:
        first = self.first
        return {
            name: first.machine.load(*first.locate(ref))
            for name, ref in sorted(refs.items(), key=lambda item: -math.prod(item[1].shape))
        }

    def _widen(self, loaded: Arrays) -> Arrays:
        return {n: self.first.widen(self.operands_gmem[n], value) for n, value in loaded.items()}

    def _prefetch_for_later_block(self) -> None:
        first, tiling, machine = self.first, self.first.tiling, self.first.machine
        if not tiling.blocks_ahead:
            return
        block = machine.later_block(tiling.blocks_ahead)
        later = dataclasses.replace(first, index=_axes.unravel(block, tiling.blocks(first.shape)))
        for ref in self.operands_gmem.values():
            if ref.shape == first.shape:
                view, place = later.locate(ref)
                machine.prefetch(view, place.lines(ref.dtype.itemsize))


def launch(
    body: Callable[[Walk, dict[str, Ref], Any], None],
    operands: Arrays,
    outputs: Shapes,
    tiling: Tiling,
    target: Target,
    *,
    name: str,
    scratch: Any = None,
) -> Arrays:
    """Runs `body(walk, output_refs, scratch_refs)` on each block."""
    shape = _axes.full_shape(operands)
    blocks = tiling.blocks(shape)
    grid = tiling.grid(math.prod(blocks))
    buffers = _simt.stream_buffers(tiling.streamed(operands), tiling.stages, grid)

    def kernel(machine: Machine, operands_gmem: Any, outputs_gmem: Any, smem: Any) -> None:
        buffers_smem, scratch_smem = smem
        first = Cursor(machine, tiling, shape, _axes.unravel(machine.block, blocks))
        body(Walk(first, operands_gmem, buffers_smem), outputs_gmem, scratch_smem)

    computed: Arrays = _simt.launch(
        kernel, operands, outputs, grid=grid, target=target, name=name, scratch=(buffers, scratch)
    )
    return computed
