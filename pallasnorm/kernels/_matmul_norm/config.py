"""The tiling of a pass, and the heuristic that chooses it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallasnorm.kernels._common import shared_memory
from pallasnorm.kernels._common.axes import cdiv
from pallasnorm.kernels._target import Target

WGMMA_M = 64

_SM_REGISTERS = 1 << 16
_MAX_BLOCKS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """One pass over the product of a `(rows, depth)` input and a `(depth, channels)` matrix.

    Attributes:
      reads: How many arrays of the product's shape it reads.
      writes: How many such arrays it writes to shared memory, for TMA or for `wgmma`.
      has_functions: Whether its formula has any, such as `exp`. They need more registers.
      reads_signs: Whether it also reads ReLU's mask as bits, and `writes_signs` likewise.
      has_d_matrix: Whether it computes the matrix's gradient, `inputᵀ @ d_x`.
      has_d_input: Whether it computes the input's gradient, `d_x @ matrixᵀ`.
    """

    name: str
    rows: int
    depth: int
    channels: int
    reads: int = 0
    writes: int = 0
    has_functions: bool = False
    reads_signs: bool = False
    writes_signs: bool = False
    has_d_matrix: bool = False
    has_d_input: bool = False

    @property
    def padded_depth(self) -> int:
        return cdiv(self.depth, WGMMA_M) * WGMMA_M


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A block is one warpgroup. It holds a strip of the matrix, and loops over tiles of rows.

    Attributes:
      name: The name of the pass that this config is for.
      channels: The width of a strip, which is a range of the matrix's columns.
      rows: The height of a tile.
      fragments: Into how many ranges of channels a tile is split, to take fewer registers.
      stages: The depth of the TMA pipeline.
      splits: The blocks that share a strip. They take its tiles round-robin.
    """

    name: str
    channels: int
    rows: int
    fragments: int = 1
    stages: int
    splits: int


def swizzle_bytes(*lengths: int) -> int:
    """The widest swizzle that divides all the 16-bit `lengths`, as TMA and `wgmma` require."""
    return 2 * math.gcd(64, *lengths)


def fits_one_strip(problem: Problem, target: Target) -> bool:
    """Whether a block can hold whole rows, as it must for the input's gradient."""
    whole = dataclasses.replace(problem, has_d_input=True)
    return any(_blocks_per_sm(whole, config, target) > 1 for config in candidates(whole, target))


def choose(problem: Problem, target: Target, given: Config | None = None) -> Config:
    """Chooses a config. A `given` config overrides the heuristic for its own pass."""
    return given if given and given.name == problem.name else next(candidates(problem, target))


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    """The configs, best first. A block stalls on its own `wgmma`s, so an SM needs several."""
    whole = cdiv(problem.channels, WGMMA_M) * WGMMA_M
    widths = [whole] if problem.has_d_input else range(WGMMA_M, min(whole, 256) + 1, WGMMA_M)
    heights = (WGMMA_M, 128) if problem.writes_signs else (16, 32, WGMMA_M, 128)
    ranked = []
    for channels, rows, fragments, stages in itertools.product(widths, heights, (1, 2), (2, 3, 4)):
        config = Config(
            name=problem.name,
            channels=channels,
            rows=rows,
            fragments=fragments,
            stages=stages,
            splits=1,
        )
        blocks = _blocks_per_sm(problem, config, target)
        if not blocks or channels % (fragments * WGMMA_M):
            continue
        strips = cdiv(problem.channels, channels)
        splits = min(max(blocks * target.multiprocessors // strips, 1), cdiv(problem.rows, rows))
        merit = (
            min(blocks, 2),
            -strips * channels,
            min(rows, 64),  # With fewer rows, `wgmma` waits for shared memory.
            -fragments,
            min(channels, 128),
            min(blocks, 3),
            rows * channels,
            channels,
            stages,
        )
        ranked.append((merit, dataclasses.replace(config, splits=splits)))
    return (config for _, config in sorted(ranked, key=lambda pair: pair[0], reverse=True))


def _blocks_per_sm(problem: Problem, config: Config, target: Target) -> int:
    depth, tile = problem.padded_depth, config.channels * config.rows
    narrow = config.rows * depth
    shared = config.stages * (narrow + tile * problem.reads) + config.channels * depth
    shared = 2 * (shared + tile * problem.writes + narrow * problem.has_d_input)
    shared += tile // 8 * (config.stages * problem.reads_signs + problem.writes_signs)
    shared += shared_memory.ALIGNMENT  # The mbarriers.
    # The accumulators, then the other registers, fitted to ptxas's counts.
    fragment = tile // config.fragments
    registers = (fragment + config.channels * depth * problem.has_d_matrix) // 128
    temporaries = max(problem.reads + problem.writes + 2 * problem.has_functions, 1)
    registers += 40 + config.channels // 8 + fragment // 256 * temporaries
    if registers > 264:
        return 0
    by_registers = _SM_REGISTERS // (128 * min(registers, 255))
    return min(shared_memory.resident_blocks(target, shared), by_registers, _MAX_BLOCKS)
