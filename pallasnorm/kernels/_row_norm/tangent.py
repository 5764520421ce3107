"""The tangent kernel: the forward kernel's tile, with its derivative from the same read.

for each tile of the block, as in the forward kernel:
    load the inputs and their tangents;  find and store h and y
    h_dot = residual_dot + gate * branch_dot + gate_dot * branch;  store h_dot
    x̂_dot = rstd * (h_dot - x̂ * row mean(h_dot * x̂) - row mean(h_dot))
    z_dot = weight * x̂_dot + weight_dot * x̂ + bias_dot
    store y_dot, from z_dot through the activation, out_gate and out_residual

A tangent that is absent is zero, and its terms cost no instruction.
"""

import functools
import operator

import jax

from pallasnorm._operands import Shape, broadcast_shape, reshape_like, zeros
from pallasnorm._types import Activation
from pallasnorm.kernels._common.warpgroup import Ref
from pallasnorm.kernels._row_norm import forward
from pallasnorm.kernels._row_norm.config import Config
from pallasnorm.kernels._row_norm.forward import Steps
from pallasnorm.kernels._row_norm.iterator import Block, TileIterator
from pallasnorm.kernels._row_norm.launcher import launch, merged, rules, width_last
from pallasnorm.kernels._row_norm.operands import Options, TangentInputs, TangentResults
from pallasnorm.kernels._target import Target

# The reductions of a step, after the forward kernel's two.
_NORM, _BRANCH = 2, 3

type _Tangent = jax.Array | None
type _Tiles = TangentInputs[jax.Array]


def tangent(
    options: Options,
    inputs: TangentInputs[jax.Array],
    wanted: TangentResults[Shape],
    target: Target,
    config: Config | None = None,
) -> TangentResults[jax.Array]:
    if 0 in broadcast_shape(inputs):
        return zeros(wanted)
    rounded = forward.dtype_of_h(options, inputs)

    def kernel(block: Block[TangentInputs[Ref]], gmem: TangentResults[Ref], _: None) -> None:
        def store(at: TileIterator, ref: Ref, dot: _Tangent) -> None:
            if ref is not None:
                at.store(ref, at.tile.zeros() if dot is None else dot)

        def on_tile(at: TileIterator, tiles: _Tiles, _: None) -> None:
            steps = forward.normalise(options, rounded, at, tiles, gmem)
            forward.store_y(options, at, tiles, steps.z, gmem)
            h_dot = _h_dot(options, at, tiles, steps)
            store(at, gmem.h_dot, h_dot)
            if gmem.y_dot is not None:
                store(at, gmem.y_dot, _y_dot(options, at, tiles, steps, h_dot))

        block.loop(on_tile, None)

    inputs, outputs = merged(options, inputs, wanted)
    config = config or rules(options).choose_tangent(options, width_last(options, inputs), target)
    name, rounds = f"{options.name}_tangent", 1 + (_BRANCH if options.is_sandwich else _NORM)
    computed = launch(kernel, options, inputs, outputs, config, target, name=name, rounds=rounds)
    return reshape_like(wanted, computed)


def _h_dot(options: Options, at: TileIterator, tiles: _Tiles, steps: Steps) -> _Tangent:
    dot = _sum(tiles.x_dot, tiles.pre_bias_dot)
    if dot is not None and steps.unit_branch is not None and steps.branch_rstd is not None:
        unit, rstd = steps.unit_branch, steps.branch_rstd
        dot = at.through_norm(options, at.zero_padding(dot), unit, rstd, round=_BRANCH)
    if tiles.branch_weight is not None:
        weight = options.with_offset(tiles.branch_weight)
        dot = _of_product(steps.unit_branch, dot, weight, tiles.branch_weight_dot)
    if tiles.gate is not None:
        gate_dot = _of_activation(at, options.gate_activation, tiles.gate, tiles.gate_dot)
        dot = _of_product(steps.branch, dot, steps.gate, gate_dot)
    return _sum(dot, tiles.residual_dot)


def _y_dot(
    options: Options, at: TileIterator, tiles: _Tiles, steps: Steps, dot: _Tangent
) -> _Tangent:
    if dot is not None:
        dot = at.zero_padding(dot)
        dot = at.through_norm(options, dot, steps.normalised, steps.rstd, round=_NORM)
    if tiles.weight is not None:
        weight = options.with_offset(tiles.weight)
        dot = _of_product(steps.normalised, dot, weight, tiles.weight_dot)
    dot = _of_activation(at, options.activation, steps.z, _sum(dot, tiles.bias_dot))
    if tiles.out_gate is not None:
        gate = at.activate(options.gate_activation, tiles.out_gate)
        gate_dot = _of_activation(at, options.gate_activation, tiles.out_gate, tiles.out_gate_dot)
        dot = _of_product(at.activate(options.activation, steps.z), dot, gate, gate_dot)
    return _sum(dot, tiles.out_residual_dot)


def _sum(*terms: _Tangent) -> _Tangent:
    given = [term for term in terms if term is not None]
    return functools.reduce(operator.add, given) if given else None


def _of_product(a: _Tangent, a_dot: _Tangent, b: _Tangent, b_dot: _Tangent) -> _Tangent:
    pairs = (a_dot, b), (b_dot, a)
    return _sum(*(dot * other for dot, other in pairs if dot is not None and other is not None))


def _of_activation(
    at: TileIterator, name: Activation | None, z: jax.Array, z_dot: _Tangent
) -> _Tangent:
    """It acts on each element alone, so its tangent is as its cotangent."""
    return None if z_dot is None else at.pull_back(name, z, z_dot)
