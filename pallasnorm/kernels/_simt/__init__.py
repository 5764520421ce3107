"""The per-lane operations that memory-bound kernels need and Pallas lacks.

Pallas on Mosaic GPU has no masked load, no gather and no reduction across warpgroups. A `Machine`
supplies them. Kernel bodies are written once against it, and run on the GPU or in the interpreter.
"""

import math
from collections.abc import Callable
from typing import Any

import jax

from pallasnorm.kernels._simt.gpu import GpuMachine
from pallasnorm.kernels._simt.interpreter import InterpretedMachine
from pallasnorm.kernels._simt.machine import Grid, Machine, Ref
from pallasnorm.kernels._simt.ring import Stage
from pallasnorm.kernels._simt.stream import Stream, stream_buffers
from pallasnorm.kernels._simt.tile import (
    ACCESS_BYTES,
    LANES,
    LINE_BYTES,
    WARP,
    Index,
    Place,
    Tile,
    lane_index,
)
from pallasnorm.kernels._target import Target

__all__ = [
    "ACCESS_BYTES",
    "LANES",
    "LINE_BYTES",
    "WARP",
    "Grid",
    "Index",
    "Machine",
    "Place",
    "Ref",
    "Stage",
    "Stream",
    "Tile",
    "lane_index",
    "launch",
    "stream_buffers",
]


def launch(
    body: Callable[..., None],
    inputs: Any,
    out_types: Any,
    *,
    grid: Grid,
    target: Target,
    name: str,
    scratch: Any = None,
) -> Any:
    """Runs `body(machine, input_refs, output_refs, scratch_refs)` on each warpgroup of `grid`.

    `inputs`, `out_types` and `scratch` are pytrees, and the body gets refs in the same structures.
    """
    machine = InterpretedMachine if target.interpret else GpuMachine
    arrays = [grid.mailbox_shape, grid.columns_shape]
    shared = sum(4 * math.prod(shape) for shape in arrays)
    shared += sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(scratch))
    # Lowering checks this only against an H100's.
    assert target.interpret or shared <= target.shared_bytes, (name, shared, target)
    return machine.launch(body, inputs, out_types, scratch, grid, name)
