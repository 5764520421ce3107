"""Finds a block's tiles of heads and their angles, and loops over them, for every kernel."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallasnorm.kernels._common import axes
from pallasnorm.kernels._common.tile import Coords, Index, Tile
from pallasnorm.kernels._common.warpgroup import Ref, Warpgroup
from pallasnorm.kernels._rotary.config import Config
from pallasnorm.kernels._rotary.operands import PADDING, Axis, Options, Shared, axes_of

type Parts = Sequence[jax.Array]
"""A tile of heads in float32: each pair's first channel, its second, and any unrotated channels."""


def times(left: Parts, right: Parts) -> Parts:
    return [a * b for a, b in zip(left, right, strict=True)]


def plus(left: Parts, right: Parts) -> Parts:
    return [a + b for a, b in zip(left, right, strict=True)]


@dataclasses.dataclass(frozen=True)
class TileIterator:
    """Points at one tile of heads. Each method that takes a ref takes the letters of its axes too.

    Attributes:
      block: The index of the running block among those of its section.
      index: The position on each axis; on the row axis it counts tiles.
    """

    wg: Warpgroup
    options: Options
    config: Config
    block: jax.Array
    index: Mapping[Axis, Index] = dataclasses.field(default_factory=dict)

    def of_block(self, block: jax.Array) -> "TileIterator":
        """Where a block of the section starts."""
        blocks, order = self.config.blocks, self.config.order
        coordinates = axes.unravel(block, [blocks[axis] for axis in order])
        return dataclasses.replace(self, index=dict(zip(order, coordinates, strict=True)))

    def of_later_block(self, distance: int) -> "TileIterator":
        """Where the block that much later starts, or the section's last one."""
        last = math.prod(self.config.blocks.values()) - 1
        return self.of_block(lax.min(self.block + distance, last))

    def nth(self, n: Index) -> "TileIterator":
        """The block's `n`-th tile."""
        axis, count = self.config.reuse_axis, self.config.unroll * self.config.steps
        if axis is None:
            return self
        return dataclasses.replace(self, index={**self.index, axis: self.index[axis] * count + n})

    @property
    def tiles(self) -> list[Tile]:
        """The tile of each part."""
        rest = [span.tile for span in self.config.spans[self._turning_spans :]]
        return [self.config.pairs, self.config.pairs, *rest]

    def load_heads(self, ref: Ref, letters: str) -> Parts:
        return self.unzip([self._load(*span) for span in self.spans(self.view(ref, letters))])

    def prefetch(self, ref: Ref, letters: str) -> None:
        view = self.view(ref, letters)
        head = Tile.covering(view.shape[1], self.config.pairs.threads, 1)
        self.wg.prefetch(view, self._coords(view, head).lines(view.dtype.itemsize))

    def store_heads(self, ref: Ref, letters: str, parts: Parts) -> None:
        spans = self.spans(self.view(ref, letters))
        for (view, tile), value in zip(spans, self.zip(parts), strict=True):
            self.wg.store(view, self._coords(view, tile), value.astype(ref.dtype))

    def load_table(self, ref: Ref, positions: jax.Array | None) -> Parts:
        """A table's values for the first and the second channel of each pair."""
        view = self.view(ref, self.options.table_axes)
        picked = positions if "r" in self.options.table_axes else None
        if view.shape[1] != self.options.rotary_dim:
            return [self._load(view, self.config.pairs, picked)] * 2
        spans, start = self.config.spans[: self._turning_spans], self.options.rotary_start
        views = [(view.at[:, span.start - start : span.stop - start], span.tile) for span in spans]
        return self.unzip([self._load(*span, picked) for span in views])

    def load_positions(self, ref: Ref) -> jax.Array:
        """Each thread's position."""
        view = self.view(ref, self.options.position_axes)
        coords = self._coords(view, Tile(self.config.pairs.threads, 1, 1))
        coords = dataclasses.replace(coords, columns=coords.columns * 0, column_limit=1)
        return self.wg.load(view, coords).sum(axis=1)

    def head_means(self, *values: Parts) -> list[jax.Array]:
        """Gives each thread the mean over its head, for each of `values`."""
        per_thread = [sum(part.sum(axis=1) for part in parts) for parts in values]
        totals = self.wg.row_sums(self.config.pairs, [jnp.asarray(x) for x in per_thread])
        return [total * (1 / max(span.stop for span in self.config.spans)) for total in totals]

    def scale(self, parts: Parts, per_thread: jax.Array) -> Parts:
        return times(parts, [tile.broadcast(per_thread) for tile in self.tiles])

    def zero_missing_rows(self, per_thread: jax.Array) -> jax.Array:
        height = self.config.sizes[self.config.row_axis]
        return jnp.where(self._rows < height, per_thread, 0.0)

    def view(self, ref: Ref, letters: str) -> Ref:
        """The `(rows, channels)` matrix of `ref` in which the tile lies."""
        its_axes = axes_of(ref, letters)
        row_axis = "r" if "r" in its_axes else self.config.row_axis
        index = list(axes.broadcast_index(ref, map(self.index.get, its_axes)))
        if row_axis in its_axes:
            index[its_axes.index(row_axis)] = slice(None)
        else:
            index[-1] = pl.ds(index[-1], 1)
        return ref.at[tuple(index)]

    def spans(self, view: Ref) -> list[tuple[Ref, Tile]]:
        """A view of whole heads, cut into the spans."""
        return [(view.at[:, span.start : span.stop], span.tile) for span in self.config.spans]

    def unzip(self, spans: Sequence[jax.Array]) -> Parts:
        if not self.options.interleaved:
            return spans
        return [*self.wg.unzip(self.config.spans[0].tile, spans[0]), *spans[1:]]

    def zip(self, parts: Parts) -> Sequence[jax.Array]:
        if not self.options.interleaved:
            return parts
        return [self.wg.zip(self.config.spans[0].tile, parts[0], parts[1]), *parts[2:]]

    @property
    def _turning_spans(self) -> int:
        return 1 if self.options.interleaved else 2

    @property
    def _rows(self) -> jax.Array:
        tile = self.config.pairs
        return tile.thread_rows(self.index[self.config.row_axis] * tile.rows)

    def _coords(self, view: Ref, tile: Tile) -> Coords:
        height = self.config.sizes[self.config.row_axis]
        if view.shape[0] == 1 < height:
            return tile.at(self._rows * 0, row_limit=1)
        # Where heads are merged into the rows, several rows share a row of angles.
        shared, limit = height // view.shape[0], axes.cdiv(height, tile.rows) * tile.rows
        rows = self._rows if shared == 1 else lax.div(self._rows, shared)
        return tile.at(rows, row_limit=axes.cdiv(limit, shared))

    def _load(self, view: Ref, tile: Tile, picked: jax.Array | None = None) -> jax.Array:
        if picked is None:
            coords = self._coords(view, tile)
        else:
            coords = dataclasses.replace(tile.at(picked), scattered=True)
        return self.wg.widen(tile, self.wg.load(view, coords))


@dataclasses.dataclass(frozen=True)
class Rotation:
    """The cosines, sines and norm weight that all of a block's tiles share, in registers.

    With no angles, as for v, it turns nothing.
    """

    cos: Parts
    sin: Parts
    weight: Parts | None
    positions: jax.Array | None

    @classmethod
    def load(cls, at: TileIterator, gmem: Shared[Ref]) -> "Rotation":
        options, broadcast = at.options, at.config.pairs.broadcast
        positions = None if gmem.positions is None else at.load_positions(gmem.positions)
        if gmem.cos is not None:
            cos, sin = at.load_table(gmem.cos, positions), at.load_table(gmem.sin, positions)
        elif gmem.freqs is not None:
            cos, sin = _cos_and_sin(at, at.load_table(gmem.freqs, positions))
        elif gmem.inv_freq is None:
            cos = sin = []
        else:
            assert positions is not None
            inv_freq, _ = at.load_table(gmem.inv_freq, None)
            cos, sin = _cos_and_sin(at, [inv_freq * broadcast(positions.astype(jnp.float32))] * 2)
        if "r" in options.table_axes and positions is not None:
            # A position outside the table has loaded zeros, and must give NaN. The padding rows of
            # a tile have position 0, so no NaN of theirs reaches the weight's gradient.
            inside = (positions >= 0) & (positions < gmem.tables()[0].shape[-2])
            nan_outside = broadcast(jnp.where(inside, 0.0, jnp.nan).astype(jnp.float32))
            cos = [part + nan_outside for part in cos]

        weight = None if gmem.weight is None else at.load_heads(gmem.weight, options.x_axes)
        if weight is not None and options.weight_offset:
            weight = [part + options.weight_offset for part in weight]
        return cls(cos, sin, weight, positions)

    def weigh(self, parts: Parts) -> Parts:
        return parts if self.weight is None else times(parts, self.weight)

    def rotate(self, at: TileIterator, parts: Parts, *, transposed: bool = False) -> Parts:
        if not self.cos:
            return parts
        # The halves of a table may differ, so the transpose swaps the sines as well as their sign.
        (a, b, *rest), (cos_a, cos_b), (sin_a, sin_b) = parts, self.cos, self.sin
        if transposed:
            turned = [a * cos_a + b * sin_b, b * cos_b - a * sin_a]
        else:
            turned = [a * cos_a - b * sin_a, b * cos_b + a * sin_b]
        if at.options.padded and self.positions is not None:
            is_padding = at.config.pairs.broadcast(self.positions) == PADDING
            turned = [lax.select(is_padding, a, turned[0]), lax.select(is_padding, b, turned[1])]
        return [*turned, *rest]


def _cos_and_sin(at: TileIterator, angles: Parts) -> tuple[Parts, Parts]:
    def of(part: jax.Array) -> list[jax.Array]:
        # The exact functions would cost a 16-bit op a quarter of its speed, and change no digit.
        if at.options.y_dtype.itemsize == 2:
            values = at.wg.cos_and_sin(at.config.pairs, part)
        else:
            values = jnp.cos(part), jnp.sin(part)
        return [value * at.options.scale for value in values]

    first = of(angles[0])
    cos, sin = zip(first, first if angles[1] is angles[0] else of(angles[1]), strict=True)
    return cos, sin


def loop[T](
    first: TileIterator,
    gmem: Shared[Ref],
    streamed: Sequence[tuple[Ref, str]],
    body: Callable[[TileIterator, Rotation, list[Parts], T], T],
    carry: T,
) -> T:
    """Calls `body` with each of the block's tiles, loaded from each of the refs in `streamed`."""
    config = first.config

    def prefetch(start: TileIterator, step: Index) -> None:
        for i, (ref, letters) in itertools.product(range(config.unroll), streamed):
            start.nth(step * config.unroll + i).prefetch(ref, letters)

    def prefetch_for_later_block() -> None:
        prefetch(first.of_later_block(config.blocks_ahead), 0)

    def advance(step: Index, rotation: Rotation | None, carry: T) -> T:
        tiles = [first.nth(step * config.unroll + i) for i in range(config.unroll)]
        loaded = [[at.load_heads(*source) for source in streamed] for at in tiles]
        if config.steps > 1:
            prefetch(first, lax.min(step + 1, config.steps - 1))
        if config.blocks_ahead:
            pl.when(step == config.steps - 1)(prefetch_for_later_block)
        # With one step, the angles are found while the loads above are in flight.
        rotation = rotation or Rotation.load(first, gmem)
        for at, heads in zip(tiles, loaded, strict=True):
            carry = body(at, rotation, heads, carry)
        return carry

    if config.steps == 1:
        return advance(0, None, carry)
    rotation = Rotation.load(first, gmem)
    result: T = lax.fori_loop(0, config.steps, lambda i, carry: advance(i, rotation, carry), carry)
    return result
