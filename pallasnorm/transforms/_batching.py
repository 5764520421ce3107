"""`vmap`: the mapped axis becomes one more batch axis of the same launch."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallasnorm.transforms._bind import bind
from pallasnorm.transforms._call import Call
from pallasnorm.transforms._operation import Result


def fold(
    inputs: Sequence[jax.Array], mapped_axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int]]:
    call, arrays, position = folded(call, inputs, mapped_axes)
    return bind(call, arrays), [position] * len(call.wanted.values())


def folded(
    call: Call, inputs: Sequence[jax.Array], mapped_axes: Sequence[int | None]
) -> tuple[Call, list[jax.Array], int]:
    """The call and its inputs with one more batch axis, and where that is."""
    # Leave the axis where the largest input has it, if that is among the batch axes: moving it
    # would copy that input.
    mapped = [(x, axis) for x, axis in zip(inputs, mapped_axes, strict=True) if axis is not None]
    _, position = max(mapped, key=lambda pair: pair[0].size)
    if position > call.batch_rank(inputs) - (mapped_axes[0] is not None):
        position = 0

    arrays = [at(x, axis, position) for x, axis in zip(inputs, mapped_axes, strict=True)]
    wanted = call.wanted.map(
        lambda result: Result(result.dtype, tuple(a + (a >= position) for a in result.summed))
    )
    return call.replace(wanted=wanted), arrays, position


def at(x: jax.Array, mapped_axis: int | None, position: int) -> jax.Array:
    if mapped_axis is None:
        return jnp.expand_dims(x, position)
    return jnp.moveaxis(x, mapped_axis, position)
