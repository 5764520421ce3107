"""How heads are shared among lanes and blocks: rules on shape and device."""

import dataclasses
import math
from typing import Any, NamedTuple

from pallasnorm._types import Arrays, RotaryOptions, Shapes
from pallasnorm.kernels._axes import cdiv
from pallasnorm.kernels._simt import WARP, Tile
from pallasnorm.kernels._target import Target

MAX_HEAD_SIZE = 1024
MAX_HEADS = 2**31 - 2**24
_HEADS = ("x", "y", "d_y")
# Below this, a prefetch for later blocks costs more than it gains, unless those blocks are few.
_LARGE_BYTES = 96 << 20

type Axis = int | str
"""A batch axis by its number, or one of the op's by its letter."""


class Span(NamedTuple):
    """A run of a head's channels that is moved as one tile."""

    start: int
    stop: int
    tile: Tile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """A block holds a tile of heads along one axis, and reuses their angles for further tiles.

    Attributes:
      sizes: The size of each axis of x but the last, in x's order.
      pairs: Holds the first channel of each pair; its twin holds the second.
      spans: The two halves, or all the interleaved pairs; then any channels that are not rotated.
      row_axis: The axis along which a tile's rows run.
      reuse_axis: An axis along which the angles stay the same, if there is one.
      unroll: Tiles along `reuse_axis` that a block loads at once.
      steps: How many times it does so.
      blocks_ahead: In its last step, it prefetches the first tiles of the block this much later.
    """

    sizes: dict[Axis, int]
    pairs: Tile
    spans: list[Span]
    row_axis: Axis
    reuse_axis: Axis | None = None
    unroll: int = 1
    steps: int = 1
    blocks_ahead: int = 0

    @property
    def blocks(self) -> dict[Axis, int]:
        tiles = self.tiles
        if self.reuse_axis is not None:
            tiles[self.reuse_axis] //= self.unroll * self.steps
        return tiles

    @property
    def tiles(self) -> dict[Axis, int]:
        return {**self.sizes, self.row_axis: cdiv(self.sizes[self.row_axis], self.pairs.rows)}


def obstacle(options: RotaryOptions, operands: Arrays) -> str | None:
    """Why the kernels cannot take this call, if they cannot."""
    *leading, head_size = operands["x"].shape
    if head_size > MAX_HEAD_SIZE:
        return f"they take a head size of up to {MAX_HEAD_SIZE}, but `x` has {head_size}"
    if math.prod(leading) > MAX_HEADS:
        return f"they take up to {MAX_HEADS} heads in all, but `x` has {math.prod(leading)}"
    if options.interleaved and head_size % 2:
        return f"they need an even head size for interleaved pairs, but `x` has {head_size}"
    if "weight" in operands and operands["weight"].shape[options.x_axes.index("s")] > 1:
        return "they take no `weight` that varies along the sequence"
    return None


def axes_of(options: RotaryOptions, name: str, array: Any) -> tuple[Axis, ...]:
    """The axes of an operand or a result, but the last."""
    letters = options.axes(name)
    return (*range(len(array.shape) - 1 - len(letters)), *letters)


def choose(options: RotaryOptions, operands: Arrays, results: Shapes, target: Target) -> Tiling:
    arrays: list[tuple[str, Any]] = [*operands.items(), *results.items()]
    heads = [(name, x) for name, x in arrays if name in _HEADS]

    def varying(*names: str) -> dict[Axis, int]:
        return {
            axis: size
            for name, x in arrays
            for axis, size in zip(axes_of(options, name, x), x.shape, strict=False)
            if name in names and size > 1
        }

    known = varying(*operands)
    order = axes_of(options, "x", heads[0][1])
    sizes = {axis: known.get(axis, 1) for axis in order}
    itemsize = max(x.dtype.itemsize for _, x in heads)

    # A block has one weight, and one sum of its gradient.
    free = [axis for axis in sizes if axis not in varying("weight")]
    angle_axes = varying("cos", "sin", "freqs", "inv_freq", "positions")

    def along(axis: Axis, vector_bytes: int) -> Tiling:
        pairs, spans = _tiles(options, heads[0][1].shape[-1], max(vector_bytes // itemsize, 2))
        return Tiling(sizes=sizes, pairs=pairs, spans=spans, row_axis=axis)

    def reusable(tiling: Tiling) -> int:
        return max((tiling.tiles[axis] for axis in free if axis not in angle_axes), default=1)

    def cost(tiling: Tiling) -> tuple[float, ...]:
        axis = tiling.row_axis
        padding = tiling.tiles[axis] * tiling.pairs.rows / sizes[axis]
        if "weight" in results:
            return max(padding, 1.15), -min(reusable(tiling) * tiling.pairs.rows, 512)
        return max(padding, 1.15), -min(reusable(tiling), 1 if "cos" in operands else 4)

    # In order of preference: rows that are neighbours in memory gain 3%. A block with one tile
    # gains more from whole vectors.
    reuse = _reuse(options, operands, results)
    choices = [(axis, size) for axis in reversed(free) for size in (16, 8)]
    if reuse == 1:
        choices.sort(key=lambda choice: -choice[1])
    tiling = min((along(*choice) for choice in choices), key=cost)
    if reusable(tiling) > 1:
        axis = max((a for a in reversed(free) if a not in angle_axes), key=tiling.tiles.__getitem__)
        # Reuse only once there are blocks enough for every SM.
        spare = max(math.prod(tiling.tiles.values()) // (4 * target.multiprocessors), 1)
        reuse = min(spare, reuse)
        elements = sum(span.tile.elements for span in tiling.spans) * max(len(heads) - 1, 1)
        at_once = 32 if options.epsilon is not None and "y" in results else 64  # For registers.
        unroll = _divisor(tiling.tiles[axis], min(reuse, max(at_once // elements, 1)))
        steps = _divisor(tiling.tiles[axis] // unroll, max(reuse // unroll, 1))
        tiling = dataclasses.replace(tiling, reuse_axis=axis, unroll=unroll, steps=steps)

    read = [x for name, x in operands.items() if name in _HEADS]
    if read[0].nbytes < _LARGE_BYTES // (4 if "weight" in results else 1):
        return tiling
    step_bytes = (
        sum(x.shape[-1] * x.dtype.itemsize for x in read) * tiling.pairs.rows * tiling.unroll
    )
    return dataclasses.replace(tiling, blocks_ahead=target.blocks_ahead(step_bytes))


def _reuse(options: RotaryOptions, operands: Arrays, results: Shapes) -> int:
    """Tiles for a block. Small blocks are fastest, until what their tiles share costs more."""
    if "weight" in results:
        return 32  # Each block writes a partial row.
    if "cos" not in operands:
        return 2 if options.y_dtype.itemsize == 2 else 8  # Fast or exact sines.
    is_light = operands["cos"].shape[-1] * operands["cos"].dtype.itemsize <= 2 * options.rotary_dim
    return 1 if is_light and options.epsilon is None else 4


def _tiles(options: RotaryOptions, head_size: int, max_vector: int) -> tuple[Tile, list[Span]]:
    count, unrotated = options.rotary_dim // 2, head_size - options.rotary_dim
    rest_vector = math.gcd(options.rotary_dim, head_size, max_vector)
    vector = rest_vector // 2 if options.interleaved else math.gcd(count, rest_vector)
    # A lane holds two vectors of x: one in each half, or two of interleaved pairs.
    needed = max(cdiv(count, vector * (1 + options.interleaved)), cdiv(unrotated, 2 * rest_vector))
    lanes = min(1 << (needed - 1).bit_length(), WARP)
    pairs, end = Tile.covering(count, lanes, vector), options.rotary_dim
    spans = [Span(0, count, pairs), Span(count, end, pairs)]
    if options.interleaved:
        spans = [Span(0, end, Tile.covering(end, lanes, 2 * vector))]
    if unrotated:
        spans.append(Span(end, head_size, Tile.covering(unrotated, lanes, rest_vector)))
    return pairs, spans


def _divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` up to `limit`."""
    return max(d for d in range(1, limit + 1) if number % d == 0)
