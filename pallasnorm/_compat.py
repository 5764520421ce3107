"""Every use of a JAX name that is not public, and every difference between JAX versions."""

from typing import Any

from jax._src import dispatch
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.extend.core import Primitive

__all__ = ["lowers_with_devices", "mosaic_utils", "replicated", "spans_devices"]


def lowers_with_devices(primitive: Primitive) -> None:
    """Lets the lowering rule of a primitive use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def spans_devices(lowering_context: Any) -> bool:
    """Whether the partitioner will cut up the operation that is being lowered."""
    context = lowering_context.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(n > 1 for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return bool(getattr(context, "num_devices", 1) > 1)


def replicated(like: Any) -> Any:
    """The sharding that gives all of an array to each device of one that has no mesh."""
    return type(like).get_replicated(like._device_assignment)
