"""The kernels number rows and channels in int32. That limit holds for what one launch gets."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import pallasnorm
from tests.support import h100
from tests.support.checks import BF16, F32, kernel_calls

HALF = 2**30 + 8
TABLE = np.ones((1, 2), F32)


def arrays(*shapes):
    return [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]


def cotangents_alone(x, cotangents):
    return jax.vmap(jax.vjp(pallasnorm.rms_norm, x)[1])(cotangents)


def first_row(x, table):
    return pallasnorm.rope_freqs(x, table, positions=np.zeros(1, np.int32))


# What there are too many of, a function, and the shapes of its arguments.
TOO_MANY = {
    "rows": ("rows", pallasnorm.rms_norm, (2 * HALF, 2)),
    "vmap over x": ("rows", jax.vmap(pallasnorm.rms_norm), (2, HALF, 2)),
    "vmap over a weight": ("rows", jax.vmap(pallasnorm.rms_norm, (None, 0)), (HALF, 2), (2, 2)),
    "vmap over heads": (
        "heads",
        jax.vmap(lambda x: pallasnorm.rope_freqs(x, TABLE)),
        (2, 1, HALF, 2),
    ),
    "a long table": ("table rows", first_row, (1, 2**23, 2), (2**31 - 8, 2)),
    "channels last": ("channels", pallasnorm.batch_norm, (2, 2**31 + 8)),
    "channels first": ("channels", functools.partial(pallasnorm.batch_norm, axis=1), (1, 2**31, 4)),
    "vmap over channels": ("channels", jax.vmap(pallasnorm.batch_norm), (2, 2, HALF)),
    "a large batch": ("values a channel", pallasnorm.batch_norm, (2 * HALF, 2)),
}


@pytest.mark.parametrize("case", TOO_MANY)
def test_pallas_refuses_while_tracing(case):
    what, function, *shapes = TOO_MANY[case]
    refusal = pytest.raises(ValueError, match=f"up to 2130706432 {what}")
    with pallasnorm.use_implementation("pallas"), refusal:
        jax.eval_shape(function, *arrays(*shapes))


@pytest.mark.parametrize("case", TOO_MANY)
def test_the_default_warns_and_uses_the_reference(case, pretend_gpu):
    what, function, *shapes = TOO_MANY[case]
    pretend_gpu()
    with pytest.warns(UserWarning, match=f"up to 2130706432 {what}"):
        assert h100.kernel_names(function, *arrays(*shapes)) == []


def test_a_backward_pass_can_be_too_large_alone():
    with pallasnorm.use_implementation("pallas"), pytest.raises(ValueError, match="rows"):
        jax.eval_shape(cotangents_alone, *arrays((HALF, 2), (2, HALF, 2)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_limit_is_for_each_device(kind):
    sharding = NamedSharding(Mesh(h100.devices(), "rows", axis_types=kind), jax.P("rows"))

    def compiled(rows):
        x = jax.ShapeDtypeStruct((rows, 2), BF16, sharding=sharding)
        return jax.jit(lambda x: pallasnorm.rms_norm(x, implementation="pallas")).lower(x).compile()

    assert kernel_calls(compiled(2**32)) == 1
    # Under Auto axes the error comes through XLA's partitioner.
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=f"`x` has {2**31},"):
        compiled(2**34)


def test_planes_are_not_laid_out_as_more_columns_than_int32_numbers():
    function = functools.partial(pallasnorm.batch_norm, axis=1, implementation="pallas")
    assert "batch_norm_forward" in h100.kernel_names(function, *arrays((32, 2**27 + 1, 3)))
