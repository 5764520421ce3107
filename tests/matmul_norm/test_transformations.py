"""A joined product and batch norm under JAX's transformations, and on a mesh."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallasnorm
from tests.fusion.test_products_on_a_mesh import bytes_across
from tests.matmul_norm.common import JOINS, Unit, assert_as_exact, passes_in, with_gradients
from tests.support import h100
from tests.support.checks import BF16, kernel_calls, normal
from tests.transforms.test_sharding import KINDS

UNIT = Unit((4, 4, 4, 32), 64)
ARGUMENTS = UNIT.arguments()
SHARED = dataclasses.replace(UNIT, axis_name="batch")


def mapped(in_axes, function, **options):
    def both(*args):
        pairs = (
            arg if axis is None else jax.tree.map(lambda x: jnp.stack([x, -2 * x[::-1]]), arg)
            for arg, axis in zip(args, in_axes, strict=True)
        )
        return jax.vmap(function, in_axes, **options)(*pairs)

    return both


def tangent(function):
    def push(*args):
        directions = jax.tree.map(lambda x: normal("dot", x.shape, BF16).astype(x.dtype), args)
        return jax.jvp(function, args, directions)

    return push


def loss_of(function):
    return lambda *args: function(*args)[0].astype(float).std()


TRANSFORMATIONS = {
    "vmap of x": lambda f: with_gradients(mapped((None, 0, 0), f)),
    "an ensemble": lambda f: with_gradients(mapped((0, None, None), f)),
    "vmap of the residual": lambda f: with_gradients(mapped((None, None, 0), f)),
    "per example": lambda f: mapped((None, 0, 0), with_gradients(f)),
    "jvp": tangent,
    "hessian": lambda f: tangent(jax.grad(loss_of(f), (0, 1))),
    "remat": lambda f: with_gradients(jax.checkpoint(f)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, kernels):
    assert_as_exact(UNIT, ARGUMENTS, kernels, TRANSFORMATIONS[name])


@pytest.mark.sample(0)
def test_statistics_over_a_named_axis(kernels):
    def transform(f):
        return with_gradients(mapped((None, 0, 0), f, axis_name="batch"))

    assert_as_exact(SHARED, ARGUMENTS, kernels, transform)


def on_a_mesh(kind, devices, unit):
    """The mesh, the function that runs on it, and the shardings of its arguments."""
    mesh = Mesh(devices, ("batch",), axis_types=(KINDS.get(kind, KINDS["auto"]),))
    specs, function = (P(), P("batch"), P("batch")), unit
    if kind == "manual":
        shared = dataclasses.replace(unit, axis_name="batch")
        function = jax.shard_map(shared, mesh=mesh, in_specs=specs, out_specs=(P("batch"), P()))
    return mesh, function, [NamedSharding(mesh, spec) for spec in specs]


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [*KINDS, "manual"])
def test_a_sharded_batch(kind):
    mesh, function, shardings = on_a_mesh(kind, jax.devices("cpu")[:2], UNIT)
    with jax.set_mesh(mesh):
        assert_as_exact(function, jax.device_put(list(ARGUMENTS), shardings), "interpret")


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [*KINDS, "manual"])
def test_only_moments_and_gradients_cross_devices(kind, pretend_gpu):
    pretend_gpu()
    unit = Unit((512, 56, 56, 64), 256)
    _, function, shardings = on_a_mesh(kind, h100.devices(), unit)
    types = [
        jax.tree.map(lambda x, own=own: x.update(sharding=own), each)
        for each, own in zip(unit.types(), shardings, strict=True)
    ]
    step = h100.with_gradients(pallasnorm.fuse(function))
    assert passes_in(step, *types)
    compiled = jax.jit(step).lower(*types).compile()
    assert kernel_calls(compiled) == 4
    # The matrix's gradient, and seven vectors, for the statistics and the other gradients.
    assert bytes_across(compiled) <= (64 + 7) * 256 * 4


@pytest.mark.parametrize("is_constrained", [False, True])
def test_a_second_auto_axis_may_shard_the_channels(is_constrained):
    unit = Unit((512, 56, 56, 64), 256)
    mesh = jax.sharding.AbstractMesh((2, 2), ("batch", "model"), (KINDS["auto"],) * 2)
    by_batch = NamedSharding(mesh, P("batch"))

    def function(p, x, residual):
        y, _ = unit(p, x, residual)
        return jax.lax.with_sharding_constraint(y, by_batch) if is_constrained else y

    p, *arrays = unit.types()
    arrays = [x.update(sharding=by_batch) for x in arrays]
    [site] = pallasnorm.explain(pallasnorm.fuse(function), p, *arrays).sites
    assert site.on_kernel
    assert (JOINS if is_constrained else "may shard its channels") in site.products[0]
