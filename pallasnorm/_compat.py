"""Every use of a JAX name that is not public, and every difference between JAX versions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import dispatch, sharding_impls
from jax._src.core import extend_axis_env_nd
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import partial_eval

__all__ = [
    "READ_ONLY_REF",
    "compiles_when_eager",
    "extend_axis_env_nd",
    "late_callback",
    "lowers_with_devices",
    "mosaic_utils",
    "on_mesh",
    "register_dce_rule",
    "spans_devices",
]

# JAX 0.12 assumes that inline code writes to a ref unless told, and refuses that for an input.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_ONLY_REF = plgpu.RefType(**_READ_ONLY)


def compiles_when_eager(primitive: Primitive) -> None:
    """As JAX's own do. A plain `jit` would call itself under `disable_jit` and `debug_nans`."""
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))


def lowers_with_devices(primitive: Primitive) -> None:
    """Lets the lowering rule of a primitive use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def register_dce_rule(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. JAX 0.12 passes more in between."""
    rules: Any = partial_eval.dce_rules
    rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def spans_devices(lowering_context: Any) -> bool:
    """Whether the partitioner will cut up the operation that is being lowered."""
    context = lowering_context.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(n > 1 for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return bool(getattr(context, "num_devices", 1) > 1)


def on_mesh(array: Any, axes: Any) -> jax.ShapeDtypeStruct:
    """An array that the partitioner describes by its devices alone, on a mesh with these axes."""
    devices = np.array(array.sharding._device_assignment)
    mesh = (
        jax.sharding.Mesh(devices, ("devices",))
        if axes.empty
        else jax.sharding.Mesh(devices.reshape(axes.axis_sizes), axes.axis_names)
    )
    tiles = array.sharding._to_xla_hlo_sharding(array.ndim)
    [spec] = sharding_impls.parse_flatten_op_sharding(tiles, mesh)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec))


def late_callback(lowering_context: Any) -> Callable[..., Any]:
    """A `jax.pure_callback` that works in code that `custom_partitioning` lowers later on.

    JAX drops the callbacks of such code, and the program then crashes. So this registers one with
    the outer program now, which relays to each function by its number.
    """
    module, functions = lowering_context.module_context, list[Callable[..., Any]]()
    module.add_host_callback(lambda number, *args: tuple(functions[int(number)](*args)))
    index = np.uint64(len(module.host_callbacks) - 1)
    target = f"xla_ffi_python_{'cpu' if module.platforms[0] == 'cpu' else 'gpu'}_callback"

    def callback(function: Callable[..., Any], result_shapes: Any, *args: Any) -> Any:
        functions.append(function)
        call = jax.ffi.ffi_call(target, result_shapes)
        return call(np.int32(len(functions) - 1), *args, index=index)

    return callback
