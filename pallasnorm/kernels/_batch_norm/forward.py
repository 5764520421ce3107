"""The forward kernel: a pass that measures each channel, a pass that normalises it, or both."""

import jax
import jax.numpy as jnp
from jax import lax

from pallasnorm._types import Arrays, BatchNormOptions, Shapes
from pallasnorm.kernels._batch_norm import tiling as tilings
from pallasnorm.kernels._batch_norm.sweep import Pass, Piece, Sweep, launch
from pallasnorm.kernels._batch_norm.tiling import Geometry, Tiling
from pallasnorm.kernels._simt import Ref
from pallasnorm.kernels._target import Target

type _Moments = tuple[jax.Array, jax.Array, jax.Array]
"""A count, a mean, and the sum of the squared distances from that mean."""


def forward(options: BatchNormOptions, inputs: Arrays, results: Shapes, target: Target) -> Arrays:
    """Computes those of `y`, `mean` and `var` that are in `results`."""
    if any(x.size == 0 for x in inputs.values()):
        return {name: jnp.zeros_like(result) for name, result in results.items()}
    geometry = Geometry.of(options, inputs)
    operands = geometry.flatten(inputs)
    outputs = {name: geometry.output(name, result.dtype) for name, result in results.items()}

    def run(operands: Arrays, outputs: Shapes, tiling: Tiling) -> Arrays:
        def body(sweep: Sweep, outputs_gmem: dict[str, Ref]) -> None:
            _body(options, sweep, outputs_gmem)

        return launch(body, geometry, operands, outputs, tiling, target, "batch_norm_forward")

    fused = options.training and tilings.fused(geometry, operands, outputs, target)
    if fused:
        computed = run(operands, outputs, fused)
    else:
        computed = {}
        if options.training:
            x = {"x": operands["x"]}
            tiling = tilings.split(geometry, x, {}, target)
            partial = geometry.output("mean", jnp.float32, tiling.splits)
            computed = _merge(run(x, dict.fromkeys(("count", "mean", "var"), partial), tiling))
        if "y" in outputs:
            y = {"y": outputs["y"]}
            computed |= run(operands | computed, y, tilings.split(geometry, operands, y, target))
    return {name: computed[name].reshape(result.shape) for name, result in results.items()}


def pre_activation(options: BatchNormOptions, channel: Arrays, values: Arrays) -> jax.Array:
    """`weight * x̂ + bias + residual`, from tiles."""
    factor = lax.rsqrt(channel["var"] + options.epsilon)
    z = (values["x"] - channel["mean"]) * (
        factor * channel["weight"] if "weight" in channel else factor
    )
    if "bias" in channel:
        z += channel["bias"]
    return z + values["residual"] if "residual" in values else z


def _body(options: BatchNormOptions, sweep: Sweep, outputs_gmem: dict[str, Ref]) -> None:
    measures = "mean" not in sweep.operands_gmem
    current = sweep.begin(backwards=not measures)
    channel = sweep.load_per_channel()
    if measures:
        sweep.machine.join_team()
        channel |= _measure(current)
        for name in sorted(outputs_gmem.keys() - {"y"}):
            sweep.store_per_channel(outputs_gmem[name], channel[name])
    if "y" not in outputs_gmem:
        return

    def normalise(piece: Piece) -> None:
        z = pre_activation(options, channel, piece.values)
        if options.activation == "relu":
            z = jnp.maximum(z, 0.0)
        elif options.activation == "silu":
            z /= 1 + jnp.exp(-z)
        sweep.store(outputs_gmem["y"], piece, z)

    (sweep.begin(backwards=True, again=True) if measures else current).each(normalise)


def _measure(current: Pass) -> Arrays:
    """The count, mean and variance of the team's values of each channel."""
    sweep = current.sweep
    zeros = sweep.tile.zeros()

    def add(pieces: list[Piece], moments: _Moments) -> _Moments:
        count = sum((sweep.zero_outside(piece, zeros + 1) for piece in pieces), zeros)
        mean = sum((piece.values["x"] for piece in pieces), zeros) * _reciprocal(count)
        centred = [sweep.zero_outside(piece, piece.values["x"] - mean) for piece in pieces]
        return _combine(moments, (count, mean, sum((x * x for x in centred), zeros)))

    count, mean, squares = current.fold(add, (zeros, zeros, zeros))
    team_count, total = sweep.totals([count, count * mean], round=0)
    team_mean = total / jnp.maximum(team_count, 1.0)
    [squares] = sweep.totals([squares + count * jnp.square(mean - team_mean)], round=1)
    return {"count": team_count, "mean": team_mean, "var": squares * _reciprocal(team_count)}


def _reciprocal(count: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(count, 1.0)


def _combine(left: _Moments, right: _Moments) -> _Moments:
    """The moments of two sets together, by Chan, Golub and LeVeque's update."""
    count, distance = left[0] + right[0], right[1] - left[1]
    shift = distance * (right[0] * _reciprocal(count))
    return count, left[1] + shift, left[2] + right[2] + shift * left[0] * distance


def _merge(partials: Arrays) -> Arrays:
    """The mean and the variance of whole channels, from those of each team's share."""
    count, zero = partials["count"], jnp.float32(0)
    moments = count, partials["mean"], partials["var"] * count
    count, mean, squares = lax.reduce(moments, (zero,) * 3, _combine, (count.ndim - 2,))
    return {"mean": mean[..., None, :], "var": (squares / count)[..., None, :]}
