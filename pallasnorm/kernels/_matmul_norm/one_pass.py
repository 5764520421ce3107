"""One pass over a matrix product that is never stored: each tile is computed, then consumed.

    for each tile of rows, in a TMA pipeline:
        for each fragment of its channels:
            x = input @ matrix                  on wgmma, in float32
            store the formula's results of x's shape; accumulate the per-channel results
        pack the signs of y                     where a ReLU's mask is saved
        d_matrix += inputᵀ @ d_x                where the formula has x's cotangent
        d_input = d_x @ matrixᵀ

Registers hold a fragment transposed, with the channels along wgmma's M. A thread then holds two of
every 64 channels, so their parameters and sums take few registers, and d_x can be a wgmma operand
in the layout that it already has.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm._operands import Named
from pallasnorm.formulas._evaluation import functions_in
from pallasnorm.formulas._expressions import Expr, Formula, nodes_of
from pallasnorm.kernels._channel_norm.operands import WORD
from pallasnorm.kernels._common.arithmetic import Arithmetic, GpuArithmetic
from pallasnorm.kernels._common.axes import cdiv
from pallasnorm.kernels._common.formulas import TileEvaluator
from pallasnorm.kernels._common.warpgroup import Ref
from pallasnorm.kernels._matmul_norm import signs
from pallasnorm.kernels._matmul_norm.config import Config, Problem, swizzle_bytes
from pallasnorm.kernels._target import Target

type Arrays = Named[jax.Array]
type _Known = dict[Expr, Any]

_TILE = plgpu.Layout.WGMMA
_CHANNELS = _TILE.reduce(1)
_NARROW = ("input", "d_input")
_OPERANDS = (*_NARROW, "matrix", "d_x")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pass:
    """What a launch computes. Its formulas read the product as `x`.

    Attributes:
      elements: The values of x's shape. `d_x` is the operand of the gradients' matmuls.
      written: The dtype of each of those that is stored, and of `d_input` if that is stored.
      signs_of: The name of the element whose signs are stored, if `written` has `signs`.
      summed: The terms that are summed for the per-channel results.
      moments_of: A value whose `mean` and sum of squared deviations, `squares`, are computed.
      is_backwards: Whether it starts at the last rows, which L2 holds after another pass.
    """

    name: str
    elements: Formula = dataclasses.field(default_factory=Named)
    written: Named[Any] = dataclasses.field(default_factory=Named)
    signs_of: str | None = None
    summed: Formula = dataclasses.field(default_factory=Named)
    moments_of: Expr | None = None
    has_d_matrix: bool = False
    is_backwards: bool = False

    @property
    def expressions(self) -> list[Expr]:
        return [*self.elements.values(), *self.summed.values(), *filter(None, [self.moments_of])]

    def problem(
        self, input: jax.Array, matrix: jax.Array, elements: Arrays, channels: Arrays
    ) -> Problem:
        return Problem(
            name=self.name,
            rows=len(input),
            depth=len(matrix),
            channels=matrix.shape[1],
            reads=len(elements.dropping(["signs"]).values()),
            writes=len(self.elements.values()),
            has_functions=functions_in(self.expressions, channels.named()) > 0,
            reads_signs=elements.signs is not None,
            writes_signs=self.signs_of is not None,
            has_d_matrix=self.has_d_matrix,
            has_d_input=self.written.d_input is not None,
        )


@dataclasses.dataclass(frozen=True)
class _Fragment:
    """The shape of the part of a tile that registers hold at a time."""

    shape: tuple[int, int]
    layout = _TILE
    vector = 2

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), _TILE)

    def broadcast(self, channels: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(channels, self.shape, (0,)), _TILE)


def launch(
    plan: Pass,
    config: Config,
    target: Target,
    input: jax.Array,
    matrix: jax.Array,
    elements: Arrays,
    channels: Arrays,
) -> Arrays:
    """Returns the written results, and each split's partial sums and transposed `d_matrix`.

    `elements` are `(rows, channels)`, and `channels` are vectors.
    """
    problem = plan.problem(input, matrix, elements, channels)
    strips = cdiv(problem.channels, config.channels)
    width, depth = strips * config.channels, problem.padded_depth
    shapes = {"d_input": input.shape, "signs": (problem.channels // WORD, len(input))}
    written = {
        name: jax.ShapeDtypeStruct(shapes.get(name, (len(input), problem.channels)), dtype)
        for name, dtype in plan.written.named().items()
    }
    parts = dict.fromkeys(
        [*plan.summed.named(), *["mean", "squares"] * bool(plan.moments_of)], (width,)
    )
    partial = Named(**parts, d_matrix=(width, depth) if plan.has_d_matrix else None)

    def shared(name: str, shape: tuple[int, int] | None = None) -> Ref:
        dtype, transforms = (
            plan.written.named().get(name, input.dtype),
            _swizzled(problem, config, name),
        )
        return plgpu.SMEM(shape or _tile_shape(problem, config, name), dtype, transforms=transforms)

    block = functools.partial(
        _Block, plan, problem, config, Arithmetic() if target.interpret else GpuArithmetic()
    )
    results, partial = plgpu.kernel(
        lambda *refs: block(*refs).run(),
        out_type=[
            Named(**written),
            partial.map(lambda shape: jax.ShapeDtypeStruct((config.splits, *shape), jnp.float32)),
        ],
        scratch_types=[
            shared("matrix", (depth, config.channels)),
            Named(**{name: shared(name) for name in [*plan.elements.named(), *written]}),
            plgpu.Barrier(),
        ],
        grid=(config.splits * strips,),
        grid_names=("block",),
        kernel_name=plan.name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if target.interpret else None,
    )(
        elements | Named(input=input),
        jnp.pad(matrix, [(0, depth - problem.depth), (0, width - problem.channels)]),
        channels.map(lambda x: jnp.pad(x.astype(jnp.float32), (0, width - problem.channels))),
    )
    inside = slice(None), slice(problem.channels), slice(problem.depth)
    found: Arrays = results | partial.map(lambda part: part[inside[: part.ndim]])
    return found


def rows_of_splits(rows: int, config: Config) -> np.ndarray:
    """The number of rows in each split, for a pass that goes forwards."""
    sizes = np.minimum(rows - np.arange(0, rows, config.rows), config.rows)
    return np.bincount(np.arange(len(sizes)) % config.splits, sizes)


@dataclasses.dataclass
class _Block:
    """The kernel's body, and its refs."""

    plan: Pass
    problem: Problem
    config: Config
    arithmetic: Arithmetic
    read_gmem: Named[Ref]
    matrix_gmem: Ref
    channels_gmem: Named[Ref]
    written_gmem: Named[Ref]
    partial_gmem: Named[Ref]
    matrix_smem: Ref
    results_smem: Named[Ref]
    barrier: Ref

    def __post_init__(self) -> None:
        # Neighbouring blocks have the same rows, so only the first reads the input from DRAM.
        config, block = self.config, lax.axis_index("block")
        strips = cdiv(self.problem.channels, config.channels)
        self.split, self.strip = lax.div(block, strips), lax.rem(block, strips)
        self.tiles = cdiv(self.problem.rows, config.rows)
        self.fragment = _Fragment((config.channels // config.fragments, config.rows))
        self.starts = range(0, config.channels, self.fragment.shape[0])

    def run(self) -> None:
        columns = pl.ds(self.strip * self.config.channels, self.config.channels)
        plgpu.copy_gmem_to_smem(self.matrix_gmem.at[:, columns], self.matrix_smem, self.barrier)
        known = list(map(self._per_channel, self.starts))
        plgpu.barrier_wait(self.barrier)
        if self.plan.has_d_matrix:
            accumulator = plgpu.ACC(self.matrix_smem.shape[::-1], jnp.float32)

            def loop(d_matrix: Ref) -> None:
                self._loop(known, d_matrix)
                self.partial_gmem.d_matrix[self.split, columns] = d_matrix[...]

            pl.run_scoped(loop, accumulator)
        else:
            self._loop(known, None)
        plgpu.wait_smem_to_gmem(0)

    def _columns(self, start: int) -> Any:
        """The matrix's columns in the fragment that has this `start` within the strip."""
        return pl.ds(self.strip * self.config.channels + start, self.fragment.shape[0])

    def _per_channel(self, start: int) -> _Known:
        """Evaluates a fragment's per-channel subexpressions once, before the loop."""

        def load(ref: Ref) -> jax.Array:
            vector = plgpu.load(ref.at[self._columns(start)], layout=_CHANNELS, optimized=False)
            return self.fragment.broadcast(vector)

        channels = self.channels_gmem.map(load).named()
        evaluate = TileEvaluator(self.arithmetic, self.fragment, channels)
        for node in nodes_of(self.plan.expressions):
            if node.inputs.issubset(channels):
                evaluate(node)
        return evaluate.values

    def _loop(self, known: list[_Known], d_matrix: Ref | None) -> None:
        config, names = self.config, list(self.read_gmem.named())

        def tile_at(step: jax.Array) -> jax.Array:
            tile = self.split + step * config.splits
            return self.tiles - 1 - tile if self.plan.is_backwards else tile

        def spec(name: str) -> Any:
            return plgpu.BlockSpec(
                _tile_shape(self.problem, config, name),
                lambda step: self._block_index(name, tile_at(step)),
                transforms=_swizzled(self.problem, config, name),
            )

        def step(indices: tuple[jax.Array], *rest: Any) -> tuple[jax.Array, list[Arrays]]:
            *refs, (count, sums) = rest
            smem, tile = Named(**dict(zip(names, refs, strict=True))), tile_at(*indices)
            rows = jnp.minimum(self.problem.rows - tile * config.rows, config.rows)
            on_fragment = functools.partial(self._on_fragment, smem, rows, count)
            sums = list(map(on_fragment, self.starts, known, sums))
            self._finish_tile(tile, smem.input, d_matrix)
            return count + rows.astype(jnp.float32), sums

        sums_gmem = self.partial_gmem.dropping(["d_matrix"])
        zeros = plgpu.layout_cast(jnp.zeros(self.fragment.shape[0], jnp.float32), _CHANNELS)
        _, sums = plgpu.emit_pipeline(
            step,
            grid=(lax.div(self.tiles - self.split + config.splits - 1, config.splits),),
            in_specs=list(map(spec, names)),
            max_concurrent_steps=config.stages,
            init_carry=(jnp.float32(0), [sums_gmem.map(lambda _: zeros)] * config.fragments),
        )(*self.read_gmem.values())
        for start, totals in zip(self.starts, sums, strict=True):
            for total, ref in totals.zip(sums_gmem):
                ref[self.split, self._columns(start)] = total

    def _on_fragment(
        self,
        smem: Named[Ref],
        rows: jax.Array,
        count: jax.Array,
        start: int,
        known: _Known,
        sums: Arrays,
    ) -> Arrays:
        """Stores its results to shared memory, and adds its `rows` to the `count` in `sums`."""
        plan, width = self.plan, self.fragment.shape[0]

        def transposed(tile: Ref) -> Ref:
            return tile.at[:, pl.ds(start, width)].T

        x = _product(transposed(self.matrix_smem), smem.input.T)
        operands = smem.dropping(["input", "signs"]).map(transposed).map(_load) | Named(x=x)
        operands |= smem.having(["signs"]).map(lambda words: signs.load(words, start, width))
        evaluate = TileEvaluator(self.arithmetic, self.fragment, operands.named())
        evaluate.values |= known
        masked = functools.partial(self._zero_outside, start, rows)

        # Wait until TMA and `wgmma` have read the previous tile's results.
        if self.results_smem.values() and not start:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for name, result in plan.elements.named().items():
            value = masked(evaluate.as_tile(result)) if name == "d_x" else evaluate.to_store(result)
            _store(transposed(self.results_smem[name]), value)
        if plan.moments_of:
            h, total = evaluate.as_tile(plan.moments_of), count + rows.astype(jnp.float32)
            sums |= _welford(sums, count, total, h, self.fragment, masked)
        return sums | plan.summed.map(
            lambda term, a: a + masked(evaluate.as_tile(term)).sum(1), sums
        )

    def _finish_tile(self, tile: jax.Array, input_smem: Ref, d_matrix: Ref | None) -> None:
        """Computes what needs all of a tile's fragments, and starts the results' copies."""
        results = self.results_smem
        plgpu.commit_smem()
        if self.plan.signs_of:
            signs.store(results.signs, results[self.plan.signs_of])
            plgpu.commit_smem()
        if d_matrix is not None:
            plgpu.wgmma(d_matrix, results.d_x.T, input_smem)
        if results.d_input is not None:
            _store(results.d_input.T, _product(self.matrix_smem, results.d_x.T))
            plgpu.commit_smem()
        for name, ref in self.written_gmem.named().items():
            blocks = zip(self._block_index(name, tile), results[name].shape, strict=True)
            plgpu.copy_smem_to_gmem(results[name], ref.at[*(pl.ds(i * n, n) for i, n in blocks)])
        plgpu.wgmma_wait(0)  # The pipeline is about to overwrite this tile's input.

    def _block_index(self, name: str, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Always traced values: Pallas rejects a tile that overruns from a constant start."""
        return (self.strip, tile) if name == "signs" else (tile, self.strip * (name not in _NARROW))

    def _zero_outside(self, start: int, rows: jax.Array, value: jax.Array) -> jax.Array:
        """Masks a value. TMA zero-fills out of bounds, but a formula may map zero to anything."""
        problem, shape = self.problem, self.fragment.shape
        limits = problem.channels - self.strip * self.config.channels - start, rows
        for axis, size in enumerate((problem.channels, problem.rows)):
            if size % (self.config.channels, self.config.rows)[axis]:
                index = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_TILE)
                value = jnp.where(index < limits[axis], value, 0.0)
        return value


def _welford(
    moments: Arrays,
    count: jax.Array,
    new_count: jax.Array,
    x: jax.Array,
    fragment: _Fragment,
    masked: Callable[[jax.Array], jax.Array],
) -> Arrays:
    """Adds a fragment to the moments of `count` rows, by Welford's update."""

    def first_row() -> jax.Array:
        row = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=_TILE)
        return jnp.where(row == 0, x, 0.0).sum(1)

    # The mean starts at one of the values, so the deviations are small and a constant's are zero.
    mean = lax.cond(count == 0, first_row, lambda: moments.mean)
    deviations = masked(x - fragment.broadcast(mean))
    total, squares = deviations.sum(1), lax.square(deviations).sum(1)
    shift = total * (1 / new_count)
    return Named(
        mean=mean + shift, squares=moments.squares + jnp.maximum(squares - total * shift, 0.0)
    )


def _product(left: Ref, right: Ref) -> jax.Array:
    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _load(smem: Ref) -> jax.Array:
    return plgpu.load(smem, layout=_TILE).astype(jnp.float32)


def _store(smem: Ref, value: jax.Array) -> None:
    smem[...] = value.astype(smem.dtype)


def _tile_shape(problem: Problem, config: Config, name: str) -> tuple[int, int]:
    if name == "signs":
        return config.channels // WORD, config.rows
    return config.rows, problem.padded_depth if name in _NARROW else config.channels


def _swizzled(problem: Problem, config: Config, name: str) -> tuple[Any, ...]:
    """All operands of `wgmma` share one swizzle."""
    if name == "signs":
        return ()
    is_operand = name in _OPERANDS
    lengths = [problem.channels, problem.depth] if is_operand else [problem.channels]
    summed = [config.rows] if is_operand and problem.has_d_matrix else []
    swizzle = swizzle_bytes(*lengths, *summed)
    tiling, swizzling = cast(Any, (plgpu.TilingTransform, plgpu.SwizzleTransform))
    return tiling((8, swizzle // 2)), swizzling(swizzle)
