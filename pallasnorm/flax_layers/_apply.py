"""What a layer does once it has its variables: Flax's conventions, turned into calls of the ops.

The linen and the NNX layers have the same fields, so `layer` is either.
"""

import enum
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._arguments import batch_norm as batch_norm_arguments
from pallasnorm._arguments import checks
from pallasnorm._arguments import rotary as rotary_arguments
from pallasnorm._arguments import row_norm as row_norm_arguments
from pallasnorm._warnings import warn_once
from pallasnorm.ops import _batch_norm_dispatch, _row_norm_dispatch
from pallasnorm.ops._rotary import rope
from pallasnorm.ops._row_norm import ada_layer_norm, add_layer_norm
from pallasnorm.reference._frequencies import checked_scaling, rope_inv_freq
from pallasnorm.reference._shared import Average


class Absent(enum.Enum):
    """An argument that was not passed, where passing `None` means something."""

    ABSENT = enum.auto()

    def __repr__(self) -> str:
        return "<absent>"


ABSENT = Absent.ABSENT
type Residual = ArrayLike | Absent | None


class _DefaultScaleInit:
    """Flax's default, `ones`, in a form that can be told from a user's own choice of it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return jax.nn.initializers.ones(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DefaultScaleInit) or other is jax.nn.initializers.ones

    def __hash__(self) -> int:
        return hash(jax.nn.initializers.ones)

    def __repr__(self) -> str:
        return "ones"


DEFAULT_SCALE_INIT = _DefaultScaleInit()


def scale_init(given: Any, scale_offset: float) -> Any:
    """By default the whole factor, `scale_offset + scale`, starts at 1."""
    if isinstance(given, _DefaultScaleInit):
        return jax.nn.initializers.constant(1 - checks.number("scale_offset", scale_offset))
    return given


def axes(name: str, value: Any, x: Any) -> tuple[int, ...]:
    """As in Flax, an axis may be named twice."""
    given = value if isinstance(value, Iterable) else [value]
    return tuple(sorted({axis for one in given for axis in checks.axes(name, one, x.shape)}))


def row_norm(
    layer: Any, x: Any, scale: Any, bias: Any, mask: Any, residual: Residual, *, centred: bool
) -> Any:
    streams = [x] if residual is ABSENT or residual is None else [x, residual]
    dtype = _result_dtype(layer.dtype, *streams, scale, bias)
    x = _floating(x)
    features = axes("feature_axes", layer.feature_axes, x)
    reduced = axes("reduction_axes", layer.reduction_axes, x)
    call = row_norm_arguments.norm(
        x,
        _along("scale", scale, features, x),
        _along("bias", bias, features, x),
        centred=centred,
        epsilon=layer.epsilon,
        axis=checks.axes("reduction_axes", reduced, x.shape),
        weight_offset=layer.scale_offset,
        quantize=None,
        return_stats=False,
        out_dtype=dtype,
        add=None if residual is ABSENT else {"residual": residual},
    )
    group = checks.group(layer.axis_name, layer.axis_index_groups)
    return _row_norm_dispatch.run(call, None, Average(call.axes, _mask(mask, x), group))


def batch_norm(
    layer: Any,
    x: Any,
    variables: dict[str, Any],
    mask: Any,
    residual: ArrayLike | None,
    *,
    axis_name: Any,
    dtype: DTypeLike | None,
) -> Any:
    """With `mean` and `var` among the variables, y. Without them, `(y, mean, var)`."""
    dtype = _result_dtype(dtype, x, residual, variables["scale"], variables["bias"])
    x = _floating(x)
    features = axes("axis", layer.axis, x)
    # The op has one channel axis and at least one other, so the feature axes become one.
    first = min(features, default=x.ndim)
    together = tuple(range(first, first + len(features)))
    before, feature_shape = x.shape[:first], tuple(x.shape[axis] for axis in features)
    after = [n for axis, n in enumerate(x.shape) if axis > first and axis not in features]
    merged = (*(before or (1,)), math.prod(feature_shape), *after)

    def merge(array: Any) -> Any:
        if array is None:
            return None
        return jnp.moveaxis(_gathered(array, features[1:]), features, together).reshape(merged)

    if residual is not None:
        checks.same_shape("residual", checks.float_array("residual", residual), "x", x)
    flat: dict[str, Any] = {
        n: v if v is None else _along(n, v, features, x).ravel() for n, v in variables.items()
    }
    call = batch_norm_arguments.batch_norm(
        merge(x),
        flat.pop("scale"),
        flat.pop("bias"),
        statistics=flat,
        axis=max(len(before), 1),
        epsilon=layer.epsilon,
        residual=merge(residual),
        activation=layer.activation,
        out_dtype=dtype,
    )

    def split(y: jax.Array) -> jax.Array:
        y = jnp.moveaxis(y.reshape(*before, *feature_shape, *after), together, features)
        return jax.reshard(y, jax.typeof(x).sharding) if _is_cut(x, features[1:]) else y

    if not call.options.training:
        return split(_batch_norm_dispatch.run(call, None))
    group = checks.group(axis_name, layer.axis_index_groups)
    y, mean, var = _batch_norm_dispatch.run(call, None, group, merge(_mask(mask, x)))
    return split(y), mean.reshape(feature_shape), var.reshape(feature_shape)


def running_average(old: jax.Array, new: jax.Array, momentum: float, x: Any) -> jax.Array:
    if x.size == 0:
        return old
    dtype = checks.promote(old, new)
    return momentum * old.astype(dtype) + (1 - momentum) * new.astype(dtype)


def ada_layer_norm_layer(
    layer: Any, x: Any, modulation: jax.Array, residual: Residual, gate: Any, *, gated: bool
) -> Any:
    """`modulation` is shift, scale and perhaps the next branch's gate, side by side."""
    batch = modulation.shape[:-1]
    if len(batch) >= x.ndim or any(n not in (1, m) for n, m in zip(batch, x.shape, strict=False)):
        raise ValueError(
            f"`conditioning` must start with the leading axes of x, whose shape is {x.shape}, as "
            f"(batch, features) or (batch, tokens, features), but it starts with {batch}."
        )
    modulation = jnp.expand_dims(modulation, range(len(batch), x.ndim - 1))
    shift, scale, *next_gate = jnp.split(modulation, 3 if gated else 2, axis=-1)
    stream = None if residual is ABSENT else residual
    options = {"epsilon": layer.epsilon, "out_dtype": _result_dtype(layer.dtype, x, stream, scale)}
    if residual is ABSENT and gate is None:
        outputs = (ada_layer_norm(x, scale, shift, scale_offset=1, **options), *next_gate)
    else:
        y, h = add_layer_norm(x, stream, scale, shift, gate=gate, weight_offset=1, **options)
        outputs = (y, h, *next_gate)
    return outputs if len(outputs) > 1 else outputs[0]


def rotary(layer: Any, x: ArrayLike, positions: ArrayLike | None) -> jax.Array:
    call = rotary_arguments.heads(x, layer.layout, None, layer.interleaved)
    head_size, scaling = call.operands["x"].shape[-1], checked_scaling(layer.scaling)
    dim, share = head_size, scaling.get("partial_rotary_factor")
    if layer.rotary_dim is None and share is None and head_size % 2:
        raise ValueError(
            f"`x` must have an even head size unless `rotary_dim` is set, but got {head_size}."
        )
    if layer.rotary_dim is not None:
        dim = rotary_arguments.even_size("rotary_dim", layer.rotary_dim, head_size)
        if share is not None:
            if int(head_size * share) != dim:
                raise ValueError(
                    f"`rotary_dim` must be {int(head_size * share)} or None, as the "
                    f"`partial_rotary_factor` of `scaling` is {share}, but got {dim}."
                )
            dim = head_size
    inv_freq, scale = rope_inv_freq(dim, layer.base, scaling)
    if positions is None:
        positions = np.arange(call.size("s"), dtype=np.int32)
    return rope(
        x, positions, inv_freq, scale=scale, layout=layer.layout, interleaved=layer.interleaved
    )


def _is_cut(array: Any, axes: tuple[int, ...]) -> bool:
    """Whether an Explicit mesh axis cuts any of them."""
    return any(jax.typeof(array).sharding.spec[axis] for axis in axes)


def _gathered(array: Any, inner_features: tuple[int, ...]) -> Any:
    """Of axes that become one, only the first can stay cut."""
    if not _is_cut(array, inner_features):
        return array
    warn_once(
        f"pallasnorm's BatchNorm gathers x along the axes {inner_features}: of several feature "
        "axes, it can keep only the first one sharded."
    )
    sharding = jax.typeof(array).sharding
    cuts = (None if axis in inner_features else cut for axis, cut in enumerate(sharding.spec))
    return jax.reshard(array, sharding.update(spec=jax.P(*cuts)))


def _floating(x: Any) -> jax.Array:
    """Flax's layers take integers too."""
    array = checks.array("x", x)
    is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    return checks.float_array("x", array if is_inexact else array.astype(jnp.float32))


def _result_dtype(dtype: DTypeLike | None, *arrays: Any) -> np.dtype:
    if dtype is not None:
        return checks.dtype("dtype", dtype)
    promoted = checks.promote(*(array for array in arrays if array is not None))
    return promoted if jnp.issubdtype(promoted, jnp.inexact) else np.dtype(jnp.float32)


def _along(name: str, variable: Any, features: tuple[int, ...], x: jax.Array) -> Any:
    """A variable, with x's rank."""
    if variable is None:
        return None
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    if variable.size != math.prod(shape):
        raise ValueError(
            f"`{name}` must have a value for each of the {math.prod(shape)} features of x, whose "
            f"shape is {x.shape}, but has shape {variable.shape}."
        )
    return variable.reshape(shape)


def _mask(mask: Any, x: jax.Array) -> jax.Array | None:
    return None if mask is None else jnp.broadcast_to(jnp.asarray(mask, bool), x.shape)
