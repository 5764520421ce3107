"""How channels are shared among lanes, blocks and clusters: rules on shape and device."""

import dataclasses
import math
from typing import Any

import jax
from jax.typing import DTypeLike

from pallasnorm._types import Arrays, BatchNormOptions, Shapes
from pallasnorm.kernels._axes import cdiv, full_shape
from pallasnorm.kernels._simt import LANES, WARP, Tile
from pallasnorm.kernels._target import Target

MAX_VALUES_PER_CHANNEL = 2**31 - 2**24

# What an SM should have on its way from DRAM, as for the row norms.
_BYTES_IN_FLIGHT = 32 * 1024
# A block gets this much in one round trip, so a cluster would only add its own latency.
_SMALL_BYTES = 16 * 1024
# Shared memory for the sums, and for what the driver keeps.
_RESERVED_BYTES = 28 * 1024

STREAMED = ("x", "y", "d_y", "residual", "part_count", "part_mean", "part_var")
"""The arrays of x's shape, and the moments of parts of x. All others have one value a channel."""


@dataclasses.dataclass(frozen=True)
class Geometry:
    """x as `(*batch, height, channels, plane)`, without the last axis if its size is 1."""

    batch: tuple[int, ...]
    height: int
    channels: int
    plane: int

    @classmethod
    def of(cls, options: BatchNormOptions, inputs: Arrays) -> "Geometry":
        shape = full_shape(inputs)
        own, axis = shape[-options.rank :], options.axis
        return cls(
            shape[: -options.rank], math.prod(own[:axis]), own[axis], math.prod(own[axis + 1 :])
        )

    @property
    def planar(self) -> bool:
        """Whether a tile lies in one channel's planes, and not across several channels."""
        return self.plane > 1

    @property
    def width(self) -> int:
        """Columns of the matrix that tiles lie in."""
        return self.plane if self.planar else self.channels

    @property
    def count(self) -> int:
        """Values in a channel."""
        return self.height * self.plane

    def slabs(self, tile: Tile) -> int:
        return self.channels if self.planar else cdiv(self.channels, tile.columns)

    def patches(self, tile: Tile, patch: tuple[int, int] = (1, 1)) -> tuple[int, int]:
        """How many patches of tiles cover a slab, down and across."""
        return cdiv(self.height, tile.rows * patch[0]), cdiv(self.plane, tile.columns * patch[1])

    def flatten(self, inputs: Arrays) -> Arrays:
        rank = len(self.batch)
        return {
            name: x.reshape(*x.shape[:rank], *self._shape(name, 1)) for name, x in inputs.items()
        }

    def output(self, name: str, dtype: DTypeLike, splits: int = 1) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch, *self._shape(name, splits)), dtype)

    def _shape(self, name: str, splits: int) -> tuple[int, ...]:
        if name not in STREAMED:
            return splits, self.channels
        return (self.height, self.channels, self.plane)[: 3 if self.planar else 2]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """Who holds which values of a slab.

    Attributes:
      tile: What a warpgroup loads at once: one vector in each lane.
      patch: The tiles that it takes in each step, down and across.
      warpgroups: Warpgroups in a block.
      cluster: Blocks in a team.
      splits: Teams that share a slab.
      steps: Steps in a pass.
      stages: Steps whose tiles a block keeps in shared memory.
      ahead: Steps by which it fetches ahead.
    """

    tile: Tile
    patch: tuple[int, int]
    warpgroups: int
    cluster: int = 1
    splits: int = 1
    steps: int
    stages: int
    ahead: int

    @property
    def members(self) -> int:
        """Warpgroups in a team."""
        return self.warpgroups * self.cluster


def obstacle(options: BatchNormOptions, x: jax.Array) -> str | None:
    """Why the kernels cannot take this call, if they cannot."""
    count = math.prod(x.shape[axis] for axis in options.reduced_axes)
    if count > MAX_VALUES_PER_CHANNEL:
        return f"they take up to {MAX_VALUES_PER_CHANNEL} values a channel, but `x` has {count}"
    return None


def fused(geometry: Geometry, operands: Arrays, outputs: Shapes, target: Target) -> Tiling | None:
    """A tiling in which one team has all of a slab, if that beats a launch for each pass."""
    rule = _fused_planes if geometry.planar else _fused_strips
    sizes = (1, 2, 3, 4, 8) if target.hopper and target.warpgroups else (1,)
    return rule(
        geometry, _vector(geometry, operands, outputs), _value_bytes(operands), sizes, target
    )


def _fused_planes(
    geometry: Geometry, vector: int, value_bytes: int, sizes: tuple[int, ...], target: Target
) -> Tiling | None:
    tile, teams = _planar_tile(geometry, vector), math.prod(geometry.batch) * geometry.channels
    slab_bytes = math.prod(geometry.patches(tile)) * LANES * vector * value_bytes
    # At least two blocks an SM: while one waits for its team's sums, another moves data.
    capacity = (target.shared_bytes - _RESERVED_BYTES) // 2

    def is_enough(size: int) -> bool:
        if 2 * teams * size <= target.multiprocessors:
            return slab_bytes <= size * _SMALL_BYTES
        return slab_bytes <= size * capacity * 2 // 3 or vector == 1

    cluster = min(filter(is_enough, {*sizes} - {3}), default=sizes[-1])
    # What the ring cannot hold is read again, from L2 as far as the slabs in flight fit there.
    fills_card = 4 * teams * cluster > 3 * target.multiprocessors
    if slab_bytes > cluster * capacity * (5 if fills_card else 1):
        return None
    if teams * cluster > 4 * target.multiprocessors and slab_bytes <= cluster * capacity * 2 // 3:
        target = dataclasses.replace(target, warpgroups=False)  # Three small blocks an SM.
    return _tiling(geometry, tile, value_bytes, target, cluster=cluster, capacity=capacity)


def _fused_strips(
    geometry: Geometry, vector: int, value_bytes: int, sizes: tuple[int, ...], target: Target
) -> Tiling | None:
    """Narrow strips of every row waste DRAM bandwidth. They pay if x fits the chip in one wave."""
    narrowest = min(16 if vector > 4 else 8, geometry.channels)
    tiles = [Tile(1 << bit, 1, vector) for bit in range(6) if narrowest <= vector << bit <= 64]
    block_bytes = {
        (tile, size): max(geometry.height * tile.columns * value_bytes / size, _SMALL_BYTES)
        for size in sizes
        for tile in tiles
        if math.prod(geometry.batch) * geometry.slabs(tile) <= target.clusters(size)
    }
    capacity = target.shared_bytes - _RESERVED_BYTES
    if min(block_bytes.values(), default=math.inf) > capacity:
        return None
    tile, cluster = min(block_bytes, key=lambda option: block_bytes[option])
    return _tiling(geometry, tile, value_bytes, target, cluster=cluster, capacity=capacity)


def split(geometry: Geometry, operands: Arrays, outputs: Shapes, target: Target) -> Tiling:
    """A tiling for one pass, with each slab shared among enough blocks to fill the card."""
    vector = _vector(geometry, operands, outputs)
    tile = _planar_tile(geometry, vector) if geometry.planar else _strip_tile(geometry, vector)
    slabs = math.prod(geometry.batch) * geometry.slabs(tile)
    most = cdiv(math.prod(geometry.patches(tile)), 4)
    blocks = target.multiprocessors * (1 if vector > 2 else 2)

    def idle_share(splits: int) -> float:
        return max(cdiv(slabs * splits, blocks) * blocks / (slabs * splits), 1.05)

    counts = [min(max(waves * blocks // slabs, 1), most) for waves in (1, 2, 4, 8)]
    splits = min(counts, key=idle_share)
    return _tiling(geometry, tile, _value_bytes(operands), target, splits=splits)


def joining(geometry: Geometry) -> Tiling:
    """For the small launch that joins the moments of parts: many blocks, and few steps."""
    tile = Tile(min(_power_of_two(geometry.channels), 4), 1, 1)
    down = min(geometry.patches(tile)[0], 8)
    steps = geometry.patches(tile, (down, 1))[0]
    return Tiling(tile=tile, patch=(down, 1), warpgroups=1, steps=steps, stages=2, ahead=1)


def _tiling(
    geometry: Geometry,
    tile: Tile,
    value_bytes: int,
    target: Target,
    *,
    cluster: int = 1,
    splits: int = 1,
    capacity: int = 0,
) -> Tiling:
    tiles = cdiv(math.prod(geometry.patches(tile)), cluster * splits)
    warpgroups = 2 if target.warpgroups and tiles > 4 else 1
    lane_bytes = tile.vector * value_bytes
    members = warpgroups * cluster * splits

    def steps(patch: tuple[int, int]) -> int:
        return cdiv(math.prod(geometry.patches(tile, patch)), members)

    # A step costs about as much as one more tile.
    counts = range(1, min(max(96 // lane_bytes, 1), 8) + 1)
    patches = [(n, 1) for n in counts] + [(1, n) for n in counts if geometry.planar]
    patch = min(patches, key=lambda patch: steps(patch) * (math.prod(patch) + 1))
    step_bytes = lane_bytes * math.prod(patch) * LANES * warpgroups
    ahead = min(cdiv(_BYTES_IN_FLIGHT, step_bytes), steps(patch), 4)
    return Tiling(
        tile=tile,
        patch=patch,
        warpgroups=warpgroups,
        cluster=cluster,
        splits=splits,
        steps=steps(patch),
        stages=min(max(capacity // step_bytes, ahead + 1), steps(patch)),
        ahead=ahead,
    )


def _planar_tile(geometry: Geometry, vector: int) -> Tile:
    """A tile that pads a channel little, and whose rows are long runs of memory."""

    def cost(tile: Tile) -> float:
        return math.prod(geometry.patches(tile)) * (1 + 32 / min(tile.columns, geometry.plane))

    return min((Tile(1 << bit, 1, vector) for bit in range(LANES.bit_length())), key=cost)


def _strip_tile(geometry: Geometry, vector: int) -> Tile:
    """The tile that pads the channels least, of those that read whole cache lines."""
    fewest = min(8 if vector > 2 else WARP, _power_of_two(geometry.channels // vector))
    tiles = [Tile(lanes, 1, vector) for lanes in (32, 16, 8, 4, 2, 1) if lanes >= fewest]
    return min(tiles, key=lambda tile: geometry.slabs(tile) * tile.columns)


def _vector(geometry: Geometry, operands: Arrays, outputs: Shapes) -> int:
    arrays: list[tuple[str, Any]] = [*operands.items(), *outputs.items()]
    itemsize = max(x.dtype.itemsize for name, x in arrays if name in STREAMED)
    return math.gcd(geometry.width, 16 // itemsize)


def _value_bytes(operands: Arrays) -> int:
    """What a pass reads for each value of x."""
    return sum(x.dtype.itemsize for name, x in operands.items() if name in STREAMED)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
