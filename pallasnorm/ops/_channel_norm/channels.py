"""Puts the channels on two axes: groups and their channels, or words of signs and their bits."""

import dataclasses
import math
from typing import Any

import jax

from pallasnorm._cuts import MeshAxes, cuts, devices_along
from pallasnorm._warnings import warn_once
from pallasnorm.kernels._channel_norm.operands import WORD
from pallasnorm.ops._channel_norm.spec import Spec

# Below this x stays in L2 or on the chip, and reading y again costs next to nothing.
_SIGNS_FROM_BYTES = 8 << 20


def in_groups(spec: Spec) -> Spec:
    inputs = spec.inputs
    if spec.group_size == 1 and spec.replicas is None:
        # The mean cancels it, unless replicas share a mean and each has a pre_bias of its own.
        inputs = dataclasses.replace(inputs, pre_bias=None)
    return _split(dataclasses.replace(spec, inputs=inputs), "group", spec.group_size)


def in_words(spec: Spec) -> Spec:
    return _split(spec, "word", WORD)


def keeps_signs(spec: Spec) -> bool:
    """Whether the backward pass is to read one bit a value, where it would otherwise read y."""
    x, axis = spec.inputs.x, spec.channel_axis
    if spec.options.activation != "relu" or spec.inputs.residual is None or axis < x.ndim - 1:
        return False
    # Auto mesh axes may yet cut the channels, and each device should then get whole words.
    multiple = WORD * math.gcd(jax.device_count(), 8)
    is_cut = any(devices_along(array, axis) > 1 for array in spec.inputs.values())
    return x.nbytes >= _SIGNS_FROM_BYTES and x.shape[axis] % multiple == 0 and not is_cut


def merged(array: jax.Array, spec: Spec) -> jax.Array:
    """A result of a split call, with its channels on one axis and sharded as x's are."""
    axis, shape = spec.channel_axis, array.shape
    own = cuts(array)
    own[axis : axis + 2] = [cuts(spec.inputs.x)[axis]]
    return _reshaped(array, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]), own)


def _split(spec: Spec, inner: Any, size: int) -> Spec:
    axis = spec.channel_axis
    count = spec.inputs.x.shape[axis] // size

    def split(array: jax.Array) -> jax.Array:
        own = cuts(array)
        own[axis : axis + 1] = _split_cut(array, axis, count)
        return _reshaped(array, (*array.shape[:axis], count, size, *array.shape[axis + 1 :]), own)

    options = dataclasses.replace(spec.options, rank=spec.options.rank + 1, inner=inner)
    mask = None if spec.mask is None else split(spec.mask)
    return dataclasses.replace(spec, options=options, inputs=spec.inputs.map(split), mask=mask)


def _split_cut(array: jax.Array, axis: int, groups: int) -> list[MeshAxes]:
    """The Explicit mesh axes on the groups, and those on a group's channels."""
    names, devices = cuts(array)[axis], devices_along(array, axis)
    if groups % devices == 0:
        return [names, ()]
    if groups == 1:
        return [(), names]
    warn_once(
        f"pallasnorm gathers a group norm's channels over the mesh axes {names}: their {devices} "
        f"devices cannot each take a whole number of the {groups} groups."
    )
    return [(), ()]


def _reshaped(array: jax.Array, shape: tuple[int, ...], spec: list[MeshAxes]) -> jax.Array:
    if not any([*spec, *cuts(array)]):
        return array.reshape(shape)
    sharding = jax.typeof(array).sharding.update(spec=jax.P(*spec))
    reshaped: jax.Array = jax.lax.reshape(array, shape, out_sharding=sharding)
    return reshaped
