"""Every use of a JAX name that is not public, and every difference between JAX versions.

Each name is looked up when this module is imported, so that a JAX that lacks one fails here and not
in the middle of a user's program. `ops/_implementation.py` catches that, and uses the reference.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.core import extend_axis_env_nd
from jax._src.dispatch import apply_primitive, prim_requires_devices_during_lowering
from jax._src.sharding_impls import (
    GSPMDSharding,
    ShardingContext,
    SPMDAxisContext,
    parse_flatten_op_sharding,
)
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.mosaic.gpu.utils import (
    getelementptr,
    inline_ptx,
    is_smem_ref,
    memref_ptr,
    shfl_bfly,
)
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters.partial_eval import (
    custom_partial_eval_rules,
    dce_rules,
    partial_eval_jaxpr_custom_rules,
)

__all__ = [
    "READ_ONLY_REF",
    "compiles_when_eager",
    "extend_axis_env_nd",
    "first_device",
    "fragmented_array",
    "getelementptr",
    "inline_ptx",
    "is_smem_ref",
    "late_callback",
    "lowers_with_devices",
    "memref_ptr",
    "on_mesh",
    "partially_evaluates_as",
    "register_dce_rule",
    "shfl_bfly",
    "spans_devices",
]

# JAX 0.12 assumes that inline code writes to a ref unless told, and refuses that for an input.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_ONLY_REF = plgpu.RefType(**_READ_ONLY)

_devices_of: Any = GSPMDSharding._device_assignment
_tiles_of = GSPMDSharding._to_xla_hlo_sharding
inspect.signature(FragmentedArray).bind(_registers=None, _layout=None, _is_signed=None)


def fragmented_array(registers: np.ndarray, layout: Any, is_signed: bool | None) -> Any:
    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def compiles_when_eager(primitive: Primitive) -> None:
    """Compiles an eager call. A plain `jit` would recurse under `disable_jit` and `debug_nans`."""
    primitive.def_impl(functools.partial(apply_primitive, primitive))


def lowers_with_devices(primitive: Primitive) -> None:
    """Tells the lowering rule of a primitive the devices, which `custom_partitioning` needs."""
    prim_requires_devices_during_lowering.add(primitive)


def register_dce_rule(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. JAX 0.12 passes more in between."""
    rules: Any = dce_rules
    rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def partially_evaluates_as(primitive: Primitive, function: Callable[..., Any]) -> None:
    """Puts `function(*operands, **params)` in its place wherever JAX splits off what is known."""

    def while_tracing(trace: Any, *operands: Any, **params: Any) -> Any:
        with set_current_trace(trace):
            return function(*operands, **params)

    def in_a_checkpoint(policy: Any, unknown: Any, instantiated: Any, equation: Any) -> Any:
        jitted = jax.jit(functools.partial(function, **equation.params))
        with equation.ctx.manager:
            [jit] = jax.make_jaxpr(jitted)(*(x.aval for x in equation.invars)).eqns
        own = equation.replace(primitive=jit.primitive, params=jit.params)
        return partial_eval_jaxpr_custom_rules[jit.primitive](policy, unknown, instantiated, own)

    custom_partial_eval_rules[primitive] = while_tracing
    partial_eval_jaxpr_custom_rules[primitive] = in_a_checkpoint


def spans_devices(lowering_context: Any) -> bool:
    """Whether the partitioner will cut up the operation that is being lowered."""
    context = lowering_context.module_context.axis_context
    if isinstance(context, SPMDAxisContext):
        return any(n > 1 for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return isinstance(context, ShardingContext) and context.num_devices > 1


def first_device(lowering_context: Any) -> Any:
    """A device that the program is being lowered for, or `None` if JAX does not say."""
    context = lowering_context.module_context.axis_context
    if isinstance(context, SPMDAxisContext) and isinstance(context.mesh, jax.sharding.Mesh):
        return context.mesh.devices.flat[0]
    if isinstance(context, ShardingContext) and context.device_assignment:
        return context.device_assignment[0]
    return None


def on_mesh(array: Any, axes: Any) -> jax.ShapeDtypeStruct:
    """An array that the partitioner describes by its devices alone, on a mesh with these axes."""
    devices = np.array(_devices_of.__get__(array.sharding))
    mesh = (
        jax.sharding.Mesh(devices, ("devices",))
        if axes.empty
        else jax.sharding.Mesh(devices.reshape(axes.axis_sizes), axes.axis_names)
    )
    [spec] = parse_flatten_op_sharding(_tiles_of(array.sharding, array.ndim), mesh)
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
