"""How rows are shared among lanes, blocks and clusters: rules on shape and device."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from pallasnorm._types import Arrays, RowNormOptions, Shapes
from pallasnorm.kernels._axes import cdiv, full_shape
from pallasnorm.kernels._simt import LANES, Grid, Tile
from pallasnorm.kernels._target import Target

MAX_WIDTH = 65536
MAX_WIDTH_WITHOUT_CLUSTERS = 8192
MAX_ROWS = 2**31 - 2**24
_MAX_CLUSTER = 8
_BLOCK_WARPGROUPS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    tile: Tile
    team_warpgroups: int = 1
    cluster: int = 1
    teams: int = 1
    splits: int = 1
    prefetch: int = 0
    mode: str = ""

    @property
    def block_columns(self) -> int:
        return self.tile.columns * self.team_warpgroups

    @property
    def columns(self) -> int:
        return self.block_columns * self.cluster

    @property
    def rows(self) -> int:
        return self.tile.rows * self.teams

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


def _vector(width: int, dtypes: Iterable[np.dtype]) -> int:
    return math.gcd(width, 16 // max(dtype.itemsize for dtype in dtypes))


def _share_row(
    width: int, vector: int, elements: int, max_warpgroups: int, target: Target
) -> Tiling:
    """The smallest team in which a lane holds no more than `elements`."""
    needed = cdiv(width // vector, max(elements // vector, 1))
    lanes = min(1 << (needed - 1).bit_length(), LANES)
    warpgroups, cluster = cdiv(needed, LANES) if target.warpgroups else 1, 1
    while target.hopper and cluster < _MAX_CLUSTER and warpgroups > max_warpgroups * cluster:
        cluster *= 2
    warpgroups = min(cdiv(warpgroups, cluster), _BLOCK_WARPGROUPS)
    tile = Tile(lanes, cdiv(width, lanes * warpgroups * cluster * vector), vector)
    return Tiling(tile=tile, team_warpgroups=warpgroups, cluster=cluster)


def for_forward(options: RowNormOptions, operands: Arrays, target: Target) -> tuple[int, Tiling]:
    *leading, width = full_shape(operands)
    x = operands["x"].dtype
    vector = _vector(width, [x, options.y_dtype, options.h_dtype or x])
    tiling = _share_row(
        width, vector, min(4 * vector if vector > 2 else 16, max(width // 8, 16)), 2, target
    )
    axis = min(
        reversed(range(len(leading))), key=lambda a: cdiv(leading[a], tiling.rows) / leading[a]
    )
    return axis, tiling


def for_backward(operands: Arrays, results: Shapes, sums: int, axis: int, target: Target) -> Tiling:
    shape = full_shape(operands)
    *leading, width = shape
    vector = _vector(
        width,
        [x.dtype for x in (*operands.values(), *results.values()) if x.shape == shape]
        or [np.dtype("f")],
    )
    registers = 2 + sums + len(operands)
    tiling = _share_row(width, vector, 16 if registers <= 7 else 8, _BLOCK_WARPGROUPS, target)
    groups = math.prod(leading) // leading[axis]
    tiles = cdiv(leading[axis], tiling.rows)
    blocks = target.multiprocessors // tiling.cluster
    if tiling.cluster > 2:
        blocks = max(blocks * 10 // 11, 1)
    teams = _BLOCK_WARPGROUPS // tiling.team_warpgroups if target.warpgroups else 1
    if groups > 8 and blocks // groups * groups < 0.9 * blocks:
        blocks, teams = blocks * teams, 1
    splits = min(max(blocks // groups, 1), tiles)
    teams = min(teams, cdiv(tiles, splits))
    splits = min(splits, cdiv(tiles, teams))
    prefetch = int(target.hopper and tiles > splits * teams)
    return dataclasses.replace(tiling, teams=teams, splits=splits, prefetch=prefetch)
