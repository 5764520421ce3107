"""Binds the primitive, with the types that `shard_map` and Explicit mesh axes give to arrays."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from pallasnorm.transforms import _limits
from pallasnorm.transforms._call import Call
from pallasnorm.transforms._placement import Placement
from pallasnorm.transforms._primitive import kernel_p


def bind(call: Call, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    if call.operation.replicas:
        return call.with_collectives(inputs, bind)
    return _placed(call, inputs, kernel_p.bind(*align(call, inputs), call=call))


def by_reference(call: Call, *inputs: jax.Array) -> list[jax.Array]:
    return _placed(call, inputs, call.reference(*inputs))


def _placed(
    call: Call, inputs: Sequence[jax.Array], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """The results, cut along Explicit mesh axes as the inputs came."""
    types = [jax.typeof(x) for x in inputs]
    specs = map(Placement.of(call, types).given_spec, call.result_labels(inputs))
    return [_reshard(x, mesh_of(types), spec) for x, spec in zip(results, specs, strict=True)]


def align(call: Call, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes the inputs vary over the same mesh axes, and be cut alike.

    This is outside the `custom_vjp`, so JAX transposes it: into the sum of a weight's gradient
    over the devices, and into its return to the weight's own sharding.
    """
    types = [jax.typeof(x) for x in inputs]
    varying = frozenset().union(*(x.manual_axis_type.varying for x in types))
    specs = map(Placement.of(call, types).spec, call.input_labels(inputs))
    aligned = []
    for x, spec in zip(inputs, specs, strict=True):
        if missing := varying - jax.typeof(x).manual_axis_type.varying:
            x = lax.pcast(x, tuple(sorted(missing, key=str)), to="varying")
        aligned.append(_reshard(x, mesh_of(types), spec))
    return aligned


def result_types(*inputs: Any, call: Call) -> list[Any]:
    if not call.or_reference and mesh_of(inputs).empty:
        _limits.admit(call, inputs)  # No mesh will cut these shapes, so refuse them while tracing.
    specs = map(Placement.of(call, inputs).spec, call.result_labels(inputs))
    return [
        inputs[0].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh_of(inputs), spec),
        )
        for result, spec in zip(call.result_shapes(inputs), specs, strict=True)
    ]


def mesh_of(types: Sequence[Any]) -> Any:
    """The mesh of any array that has one, or an empty mesh."""
    return max((x.sharding.mesh for x in types), key=lambda mesh: not mesh.empty)


def _reshard(x: jax.Array, mesh: Any, spec: PartitionSpec) -> jax.Array:
    sharding = jax.typeof(x).sharding
    # An array on no mesh is whole on every device, and `vmap` cannot transpose a move from there.
    is_whole = sharding.mesh.empty and not any(spec)
    if not mesh.explicit_axes or is_whole or sharding == NamedSharding(mesh, spec):
        return x
    resharded: jax.Array = jax.reshard(x, NamedSharding(mesh, spec))
    return resharded
