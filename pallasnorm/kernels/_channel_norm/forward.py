"""The forward kernels: one pass computes each channel's moments, and a second normalises it.

    moments:    each thread keeps a running count, mean and sum of squares of h (Welford's update)
                the cluster merges its threads' moments, in two rounds of sums
    merge:      a small launch merges the partial moments of a channel, and of a group's channels
    normalise:  compute the formula from those statistics, and store its results

h is the norm's input. A fused launch runs both passes, and the second reads x from shared memory. A
team does the same, and all-reduces its blocks' moments in between. Inference only normalises.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallasnorm._operands import Named, Operands, Shape, reshape_like
from pallasnorm.formulas._expressions import Expr, Formula
from pallasnorm.kernels._channel_norm import config as rules
from pallasnorm.kernels._channel_norm import passes
from pallasnorm.kernels._channel_norm.config import Config
from pallasnorm.kernels._channel_norm.gradients import for_a_pass, relu_input
from pallasnorm.kernels._channel_norm.iterator import Loaded, Pass, TileIterator
from pallasnorm.kernels._channel_norm.launcher import Launcher
from pallasnorm.kernels._channel_norm.operands import Geometry, Options
from pallasnorm.kernels._channel_norm.passes import Arrays, SlabEvaluator
from pallasnorm.kernels._channel_norm.team import Parts, Team
from pallasnorm.kernels._channel_norm.tiling import Problem, Tiling
from pallasnorm.kernels._common.formulas import launch_distinct
from pallasnorm.kernels._common.tile import thread_index
from pallasnorm.kernels._common.warpgroup import Ref
from pallasnorm.kernels._target import Target


class _Moments[T](Operands[T]):
    count: T
    mean: T
    var: T


type _Running = tuple[jax.Array, jax.Array, jax.Array]
"""The Welford state: a count, a mean, and the sum of squared deviations from that mean."""


def forward(
    options: Options,
    inputs: Arrays,
    wanted: Named[Shape],
    target: Target,
    config: Config | None = None,
) -> Arrays:
    launch = Launcher(Geometry.of(options, inputs), target, f"{options.name}_forward")
    formula = options.formula | Named(signs=relu_input(options) if options.has_signs else None)
    formula = formula.map(functools.partial(for_a_pass, options))

    def run(wanted: Named[Shape]) -> Arrays:
        written, stats = options.by_shape(wanted)
        if not options.training:
            tiling = config.second_pass if config else None
            return passes.launch_pass(
                options, launch, formula, inputs, written, tiling, is_second=True
            )
        problem = _problem(options, launch, inputs, wanted)
        own = config or rules.choose(problem, target, is_forward=True)
        if (tiling := own.fused or own.team) and written.values():
            kernel = functools.partial(
                _fused_kernel if own.fused else _team_kernel, options, formula
            )
            dtypes = options.by_shape(wanted.map(lambda result: result.dtype))
            results = launch(kernel, tiling, *options.by_shape(inputs), *dtypes, are_totals=True)
            return reshape_like(wanted, results[0] | results[1])
        found = _statistics(options, launch, inputs, own.first_pass)
        arrays = formula, inputs | found, written, own.second_pass
        return found.only(stats) | passes.launch_pass(options, launch, *arrays, is_second=True)

    return launch_distinct(formula, inputs, wanted, run)


def configs(
    options: Options, inputs: Arrays, wanted: Named[Shape], target: Target
) -> Iterator[Config]:
    launch = Launcher(Geometry.of(options, inputs), target, "")
    return rules.candidates(_problem(options, launch, inputs, wanted), target)


def _problem(options: Options, launch: Launcher, inputs: Arrays, wanted: Named[Shape]) -> Problem:
    problem = passes.problem_of(options, launch, inputs, wanted)
    held = _h(options).inputs if options.training else problem.reads.named()
    return dataclasses.replace(
        problem, second_pass_only=tuple(problem.reads.dropping(held).named())
    )


def _h(options: Options) -> Expr:
    return for_a_pass(options, *options.norms[0].operands)


def _statistics(
    options: Options, launch: Launcher, inputs: Arrays, tiling: Tiling | None
) -> Arrays:
    """Each cluster computes partial moments, and a small launch merges those of each group."""
    elements, channels = options.by_shape(inputs.having(_h(options).inputs))
    problem = Problem(launch.geometry, elements, [])
    tiling = tiling or rules.choose_pass(problem, launch.target, reduces=True)
    kernel, moments = functools.partial(_moments_kernel, options), _Moments.filled(jnp.float32)
    _, parts = launch(kernel, tiling, elements, channels, Named(), moments)
    geometry = launch.parts(tiling)
    size = geometry.group
    groups = Geometry(
        geometry.batch, geometry.height, geometry.channels // size, geometry.plane * size
    )
    if groups.count == 1:
        return Named(mean=parts.mean, var=parts.var)
    launch = dataclasses.replace(launch, geometry=groups, name="join_moments")
    dtypes = Named(mean=jnp.float32, var=jnp.float32)
    tiling = rules.choose_merge(groups)
    stats: Arrays = launch(_merge_kernel, tiling, parts, None, Named(), dtypes)[1]
    return stats.map(lambda x: jnp.repeat(x, size, axis=-1)) if size > 1 else stats


def _fused_kernel(
    options: Options,
    formula: Formula,
    tiles: TileIterator,
    channels_gmem: Named[Ref],
    written_gmem: Named[Ref],
    stats_gmem: Named[Ref],
) -> None:
    first_pass = tiles.begin()
    channels = channels_gmem.map(tiles.load_per_channel)
    tiles.wg.init_cluster_barriers()
    moments = _welford(options, first_pass, channels)
    second_pass = tiles.begin(backwards=True, again=True)
    channels |= Named(mean=moments.mean, var=moments.var)
    passes.store_totals(tiles, stats_gmem, channels)
    passes.run(options, second_pass, formula, channels, written_gmem)


def _team_kernel(
    options: Options,
    formula: Formula,
    team: Team,
    channels_gmem: Named[Ref],
    written_gmem: Named[Ref],
    stats_gmem: Named[Ref],
) -> None:
    channels = channels_gmem.map(team.tiles.load_per_channel)
    reduce = functools.partial(_moments, options, channels_gmem)
    totals = team.all_reduce(reduce, _merge_parts, _Moments)
    channels |= Named(mean=totals("mean"), var=totals("var"))
    second_pass = team.second_pass()
    passes.store_totals(team.tiles, stats_gmem, channels)
    passes.run(options, second_pass, formula, channels, written_gmem)


def _moments_kernel(
    options: Options, tiles: TileIterator, channels_gmem: Named[Ref], _: Any, gmem: _Moments[Ref]
) -> None:
    for ref, value in gmem.zip(_moments(options, channels_gmem, tiles)):
        tiles.store_per_channel(ref, value)


def _merge_kernel(tiles: TileIterator, _: None, __: Any, stats_gmem: Named[Ref]) -> None:
    for ref, value in stats_gmem.zip(_merge_parts(tiles.begin())):
        tiles.store_per_channel(ref, value)


def _moments(
    options: Options, channels_gmem: Named[Ref], tiles: TileIterator
) -> _Moments[jax.Array]:
    first_pass = tiles.begin()
    return _welford(options, first_pass, passes.load_channels(tiles, channels_gmem, [_h(options)]))


def _welford(options: Options, current: Pass, channels: Arrays) -> _Moments[jax.Array]:
    """Computes the moments of h. Each thread adds a patch at a time, by Welford's update."""
    tiles, broadcast, h = current.tiles, current.tiles.tile.broadcast, _h(options)
    slab = SlabEvaluator(tiles, channels, [h])

    def h_of(tile: Loaded[Arrays]) -> jax.Array:
        value = slab.on(tile).as_tile(h)
        return value if h.op == "input" else tiles.zero_outside(tile.coords, value)

    def add(patch: list[Loaded[Arrays]], running: _Running) -> _Running:
        (count, mean, squares), values = running, list(map(h_of, patch))
        # A thread's mean starts at its first value, so the deviations are small from the start.
        mean = lax.select(broadcast(count) == 0, values[0], mean)
        inside = [tiles.inside(tile.coords) for tile in patch]
        # Out of bounds h is zero, so the deviation is zero there too.
        distances = [x - mean * broadcast(i) for x, i in zip(values, inside, strict=True)]
        count = sum(inside, count)
        total = sum(distances[1:], distances[0])
        shift = total * broadcast(_reciprocal(count))
        return count, mean + shift, squares + sum((x * x for x in distances), -total * shift)

    nothing = tiles.tile.zeros()
    count, mean, squares = current.loop(add, (thread_index() * 0.0, nothing, nothing))
    # For a strip, summing the counts would take a shuffle per column and cost up to 3%.
    known = None if tiles.geometry.planar else nothing + tiles.strip_rows().astype(jnp.float32)
    return _merge_threads(current, (broadcast(count), mean, squares), known)


def _merge_parts(current: Pass | Parts[_Moments[Ref]]) -> _Moments[jax.Array]:
    """Merges partial moments. Each element is the count, mean and variance of one part."""

    def add(patch: list[Loaded[_Moments[Ref]]], running: _Running) -> _Running:
        count, mean, squares = running
        for tile in patch:  # A thread's mean starts at that of any non-empty part.
            mean = lax.select((count == 0) & (tile.values.count > 0), tile.values.mean, mean)
        total = current.tile.zeros()
        for part in (tile.values for tile in patch):
            distance = part.mean - mean
            # Multiply by the count first, so that an empty part adds 0 and not 0 × inf.
            weighted = part.count * distance
            count, total = count + part.count, total + weighted
            squares += part.count * part.var + weighted * distance
        shift = total * _reciprocal(count)
        return count, mean + shift, squares - total * shift

    nothing = current.tile.zeros()
    return _merge_threads(current, current.loop(add, (nothing, nothing, nothing)))


def _merge_threads(
    current: Pass | Parts[Any], running: _Running, total_count: jax.Array | None = None
) -> _Moments[jax.Array]:
    """Merges the moments of all the loop's threads, by the corrected two-pass algorithm.

    The second round corrects the first one's rounding error, so a constant's mean is exact.
    """
    count, mean, squares = running
    if total_count is None:
        total_count, total = current.totals([count, count * mean], round=0)
    else:
        [total] = current.totals([count * mean], round=0)
    estimate = total * _reciprocal(total_count)
    distance = mean - estimate
    # Multiply by the count first, so that a thread with no values adds 0 and not 0 × inf.
    weighted = count * distance
    sums = current.totals([weighted, squares + weighted * distance], round=1)
    error, mean_square = (total * _reciprocal(total_count) for total in sums)
    variance = jnp.maximum(mean_square - error * error, 0.0)
    return _Moments(count=total_count, mean=estimate + error, var=variance)


def _reciprocal(count: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(count, 1.0)
