"""How Flax's layers read axes, dtypes, variables, masks and arguments."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallasnorm.ops import _checks as checks
from pallasnorm.ops._implementation import refuse_kernels


def axes(name: str, value: Any, x: Any) -> tuple[int, ...]:
    """As in Flax, an axis may be named twice."""
    given = value if isinstance(value, Iterable) else [value]
    return tuple(sorted({axis for one in given for axis in checks.axes(name, one, x.shape)}))


def floating(x: jax.Array) -> jax.Array:
    """Flax's layers take integers too."""
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return checks.float_array("x", x if is_inexact else x.astype(jnp.float32))


def result_dtype(dtype: DTypeLike | None, *arrays: Any) -> np.dtype:
    if dtype is not None:
        return checks.dtype("dtype", dtype)
    promoted = checks.promote(*arrays)
    return promoted if jnp.issubdtype(promoted, jnp.inexact) else np.dtype(jnp.float32)


def along(name: str, variable: Any, features: tuple[int, ...], x: jax.Array) -> Any:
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


def full_mask(mask: Any, x: jax.Array) -> jax.Array | None:
    if mask is None:
        return None
    mask = jnp.asarray(mask, bool)
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"`mask` must broadcast to x's shape, {x.shape}, but got {mask.shape}.")
    return jnp.broadcast_to(mask, x.shape)


def uses_running_average(given: Any) -> bool:
    """It is a BatchNorm's second positional argument, where a residual may land by mistake."""
    if getattr(given, "size", 1) != 1:
        raise TypeError(
            f"`use_running_average` must be True or False, but got an array of shape "
            f"{given.shape}. Pass a residual as `residual=`."
        )
    return checks.flag("use_running_average", given)


def needs_flax(layer: Any, x: jax.Array, *, has_residual: bool, has_gate: bool = False) -> bool:
    """Whether Flax's own layer must run, as it must for complex numbers. Our ops take none."""
    dtypes = [x.dtype, layer.param_dtype]
    if layer.dtype is not None:
        dtypes.append(checks.dtype("dtype", layer.dtype, checks.FLOATS + checks.COMPLEX))
    if not any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes if dtype is not None):
        return False
    added = {
        "residual": has_residual,
        "gate": has_gate,
        "scale_offset": getattr(layer, "scale_offset", 0),
        "activation": getattr(layer, "activation", None),
    }
    for name in filter(added.get, added):
        raise TypeError(f"`{name}` needs real numbers, but x, `dtype` or a variable is complex.")
    refuse_kernels(x, "they take no complex numbers", layer.implementation)
    return True


def extends(base: Any) -> Any:
    """Shows the arguments of Flax's constructor in the signature of one that passes them on."""

    def decorate(init: Any) -> Any:
        flax = inspect.signature(base.__init__)
        own = inspect.signature(init).parameters.values()
        added = [p for p in own if p.kind is p.KEYWORD_ONLY and p.name not in flax.parameters]
        init.__signature__ = flax.replace(parameters=[*flax.parameters.values(), *added])
        return init

    return decorate
