"""How rows are shared among lanes, blocks and clusters: rules on shape and device."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pallasnorm._types import Arrays, RowNormOptions, Shapes
from pallasnorm.kernels._axes import cdiv, full_shape, replace
from pallasnorm.kernels._simt import LANES, WARP, Grid, Tile
from pallasnorm.kernels._target import Target

MAX_WIDTH = 65536
MAX_WIDTH_WITHOUT_CLUSTERS = 8192
MAX_ROWS = 2**31 - 2**24

# What an SM should have on its way from DRAM. 24 KiB starves an H200; 64 KiB costs 5 to 10%.
_BYTES_IN_FLIGHT = 30_000
# How far ahead blocks prefetch: about what the card reads in one round trip to DRAM.
_PREFETCH_BYTES = 3 << 20
_RESERVED_BYTES = 4096  # Shared memory for the row sums.
_BLOCK_WARPGROUPS = 4  # With more, a lane gets under 128 registers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """Who holds which elements.

    Attributes:
      tile: What a team holds at a time. Its lanes are those of the whole team.
      cluster: Blocks that a team spans.
      teams: Teams in a block, each with rows of its own.
      axis: The leading axis along which a tile's rows run.
      splits: Blocks along that axis. Each takes every `splits`-th tile.
      ahead: Steps by which a block fetches ahead; 0 where it has one tile and no loop.
      blocks_ahead: A block with one tile prefetches that of the block this much later.
      reloads: Whether a loop loads the weights at each step, to spare their registers.
      staged: Whether a loop fetches into shared memory, and not only into L2.
    """

    tile: Tile
    cluster: int = 1
    teams: int = 1
    axis: int = 0
    splits: int = 1
    ahead: int = 0
    blocks_ahead: int = 0
    reloads: bool = False
    staged: bool = True

    @property
    def team_warpgroups(self) -> int:
        """Warpgroups that a team has in each block."""
        return cdiv(self.tile.lanes, LANES * self.cluster)

    @property
    def warpgroups(self) -> int:
        return self.teams * self.team_warpgroups

    @property
    def rows(self) -> int:
        """Rows that a block holds at a time."""
        return self.tile.rows * self.teams

    @property
    def stages(self) -> int:
        """Tiles that a block keeps in shared memory."""
        return self.ahead + 1 if self.ahead and self.staged else 0

    def tile_of(self, operand: tuple[int, ...], shape: tuple[int, ...]) -> Tile:
        return self.tile if operand[-1] == shape[-1] else Tile(self.tile.lanes, 1, 1)

    def blocks(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return replace(shape[:-1], self.axis, self.splits)

    def grid(self, blocks: int) -> Grid:
        return Grid(
            blocks=blocks,
            teams=self.teams,
            team_warpgroups=self.team_warpgroups,
            cluster=self.cluster,
        )


def obstacle(options: RowNormOptions, rows: int, width: int, target: Target) -> str | None:
    """Why the kernels cannot take this call, if they cannot."""
    max_width = MAX_WIDTH if target.hopper else MAX_WIDTH_WITHOUT_CLUSTERS
    if width > max_width:
        return f"they take a width of up to {max_width} on this device, but `x` has {width}"
    if rows > MAX_ROWS:
        return f"they take up to {MAX_ROWS} rows, but `x` has {rows}"
    if not target.hopper and options.bounds is not None and options.y_dtype != np.int8:
        return f"they need a Hopper GPU or a later one to write {options.y_dtype}"
    return None


def for_forward(options: RowNormOptions, operands: Arrays, target: Target) -> Tiling:
    """The team depends on width and dtypes alone, so a row's result is the same in any batch."""
    shape = full_shape(operands)
    *leading, width = shape
    x = operands["x"].dtype
    teams = list(_teams(width, [x, options.y_dtype, options.h_dtype or x], target))
    # One wide LayerNorm row fills an SM, which would idle through two exchanges and a launch for
    # each. A loop that fetches ahead gains 15%. Everywhere else, a block a tile is 5% faster.
    loops = options.centred and width > 8192 and x.itemsize == 2 and width % 2 == 0

    # With little arithmetic, more lanes cost a large input nothing and finish a small one sooner.
    most = 16 if width <= 2048 and not options.centred and options.bounds is None else 32

    def cost(team: Tiling) -> tuple[float, ...]:
        tile = team.tile
        instructions = tile.lanes * (60 + 10 * tile.elements + 8 * tile.vectors)
        if loops:
            excess = max(24 + 3 * tile.elements - _register_limit(team), 0)
            return excess, team.cluster, instructions * (1 if team.warpgroups > 2 else 2)
        # An odd width is bound by its loads, and one full block beats a cluster.
        if tile.vector == 1 and team.cluster == 1 and team.warpgroups == _BLOCK_WARPGROUPS:
            return max(tile.elements // 2, 32), instructions
        # Up to 32 elements and two warpgroups, blocks share an SM and hide each other's waits.
        crowding = 1.3 if team.warpgroups > 2 else 1
        return max(tile.elements, most), instructions * crowding * (1.2 if team.cluster > 1 else 1)

    team = min(teams, key=cost)
    axis = min(
        reversed(range(len(leading))), key=lambda a: cdiv(leading[a], team.rows) / leading[a]
    )
    tiles = cdiv(leading[axis], team.rows)
    row_bytes = _streamed_bytes(operands, axis)
    if loops:
        groups = math.prod(leading) // leading[axis]
        splits = min(max(target.clusters(team.cluster) // groups, 1), tiles)
        looping = _looping(dataclasses.replace(team, axis=axis), splits, tiles, row_bytes)
        return _fitted(looping, operands, 0, target)
    is_large = row_bytes * math.prod(leading) > 4 * _PREFETCH_BYTES
    blocks_ahead = cdiv(_PREFETCH_BYTES, row_bytes * team.rows) if is_large else 0
    return dataclasses.replace(team, axis=axis, splits=tiles, blocks_ahead=blocks_ahead)


def for_backward(operands: Arrays, results: Shapes, sums: int, axis: int, target: Target) -> Tiling:
    """The fastest tiling by a rough model, of those whose registers and buffers fit."""
    shape = full_shape(operands)
    *leading, width = shape
    groups = math.prod(leading) // leading[axis]
    row_bytes = _streamed_bytes(operands, axis)
    live = sums + sum(x.shape[-1] == width for x in operands.values())
    held = sum(x.shape[-1] == width and x.shape[axis] == 1 for x in operands.values())
    arrays: list[Any] = [*operands.values(), *results.values()]
    dtypes = [x.dtype for x in arrays if x.shape == shape] or [np.dtype(np.float32)]

    def tilings() -> Iterator[Tiling]:
        for team in _teams(width, dtypes, target):
            alone = team.cluster > 1 or not target.warpgroups
            for teams in range(1, 1 + (1 if alone else _BLOCK_WARPGROUPS // team.warpgroups)):
                block = dataclasses.replace(team, teams=teams, axis=axis)
                tiles = cdiv(leading[axis], block.rows)
                for waves in (1, 2, 4) if groups > 1 else (1,):
                    splits = min(max(waves * target.clusters(team.cluster) // groups, 1), tiles)
                    paired = block.warpgroups == 1 and groups * splits > target.multiprocessors
                    looping = _looping(block, splits, tiles, row_bytes * (2 if paired else 1))
                    looping = _fitted(looping, operands, _sums_bytes(looping), target)
                    yield looping
                    if team.cluster > 1:
                        yield dataclasses.replace(looping, reloads=True)

    def cost(tiling: Tiling) -> tuple[float, ...]:
        tile = tiling.tile
        # From ptxas's counts. A reloaded weight is live only briefly, and odd widths need masks.
        per_element = live + 0.5 - 0.9 * held * tiling.reloads + 0.5 * (tile.vector == 1)
        registers = 36 + tile.elements * per_element
        steps = cdiv(leading[axis], tiling.rows * tiling.splits)
        waves = cdiv(groups * tiling.splits, target.clusters(tiling.cluster))
        return (
            _sums_bytes(tiling) > target.shared_bytes - _RESERVED_BYTES,
            max(registers - _register_limit(tiling), 0),
            _backward_cycles(tiling, live, row_bytes, steps, waves),
        )

    return min(tilings(), key=cost)


def _backward_cycles(tiling: Tiling, live: int, row_bytes: int, steps: int, waves: int) -> float:
    """Fitted to sweeps on an H100 and an H200. `live` counts the tiles that a lane holds."""
    tile = tiling.tile
    exchange = 900 if tiling.cluster > 1 else 500 if tile.lanes > WARP else 350
    issue = 80 + (3 * live - 2) * tile.elements + 3 * live * tile.vectors
    if not tiling.staged:
        exchange += 1000
    if tiling.reloads:
        issue, exchange = issue + 2 * tile.elements, exchange + 200
    # Two blocks of one warpgroup always fit on an SM, and hide each other's waits.
    overlap = 2 if tiling.warpgroups == 1 and waves > 1 else 1
    waiting = exchange / min(overlap * tiling.teams, 2)
    compute = waiting + max(tiling.warpgroups, 1.6 / overlap) * issue  # A lone warp stalls.
    step_bytes = row_bytes * tiling.rows / tiling.cluster
    memory = step_bytes * 1.5 / 16  # An SM's share of DRAM is 16 bytes a cycle.
    if step_bytes > 1.25 * _BYTES_IN_FLIGHT:
        memory *= 1.05
    ends = 3000 / overlap + 10 * tile.elements * tiling.warpgroups
    ends += 500 * (tiling.cluster - 1)
    if tiling.rows == 1 and tile.vector == 8:
        ends += 1000  # The partial row leaves in half sectors.
    return waves * (steps * (max(memory, compute) + 0.2 * compute) + ends)


def _teams(width: int, dtypes: Iterable[np.dtype], target: Target) -> Iterator[Tiling]:
    """Every team that could share a row, with the longest vectors that fit, and with 8 bytes."""
    itemsize = max(dtype.itemsize for dtype in dtypes)
    widest = math.gcd(width, 16 // itemsize)
    sizes = [(1 << bit, 1) for bit in range(LANES.bit_length())]
    if target.warpgroups:
        clusters = (1, 2, 4, 8) if target.hopper else (1,)
        counts = range(1, _BLOCK_WARPGROUPS + 1)
        sizes += [(LANES * n * c, c) for c in clusters for n in counts if n * c > 1]
    for vector in (widest, widest // 2) if widest * itemsize == 16 else (widest,):
        # With fewer lanes, an access would touch many cache lines and use little of each.
        fewest = min(8 if vector * itemsize >= 8 else 16, cdiv(width, vector))
        for lanes, cluster in sizes:
            if lanes >= fewest:
                yield Tiling(tile=Tile.covering(width, lanes, vector), cluster=cluster)


def _looping(block: Tiling, splits: int, tiles: int, row_bytes: int) -> Tiling:
    step_bytes = cdiv(row_bytes * block.rows, block.cluster)
    # A large cluster's exchange outlasts a step's fetch.
    ahead = max(cdiv(_BYTES_IN_FLIGHT, max(step_bytes, 1)), 2 if block.cluster >= 4 else 1)
    ahead = min(ahead, 4, cdiv(tiles, splits) - 1)
    return dataclasses.replace(block, splits=splits, ahead=ahead)


def _fitted(tiling: Tiling, operands: Arrays, other_bytes: int, target: Target) -> Tiling:
    """With as much of its ring as shared memory holds, or with none."""
    room = target.shared_bytes - _RESERVED_BYTES - other_bytes
    rings = (dataclasses.replace(tiling, ahead=ahead) for ahead in range(tiling.ahead, 0, -1))
    fitting = (ring for ring in rings if _ring_bytes(ring, operands) <= room)
    return next(fitting, dataclasses.replace(tiling, staged=not tiling.ahead))


def _sums_bytes(tiling: Tiling) -> int:
    return 4 * tiling.rows * tiling.tile.columns if tiling.rows > 1 else 0


def _register_limit(tiling: Tiling) -> int:
    return min(512 // tiling.warpgroups // 8 * 8, 255)


def _streamed_bytes(operands: Arrays, axis: int) -> int:
    """What each further row along `axis` adds to the bytes read."""
    return sum(x.shape[-1] * x.dtype.itemsize for x in operands.values() if x.shape[axis] > 1)


def _ring_bytes(tiling: Tiling, operands: Arrays) -> int:
    shape = full_shape(operands)
    per_lane = sum(
        tiling.tile_of(x.shape, shape).elements * x.dtype.itemsize
        for x in operands.values()
        if x.shape[tiling.axis] > 1
    )
    return tiling.stages * tiling.warpgroups * LANES * per_lane
