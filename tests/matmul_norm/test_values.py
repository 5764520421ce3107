"""Against float64, a joined product and batch norm have at most twice the error as written."""

import jax
import numpy as np
import pytest
from flax import linen as nn

import pallasnorm
from tests.matmul_norm.common import Unit, assert_as_exact, compiled, with_gradients
from tests.support.checks import BF16, F16, F32, assert_close, normal
from tests.support.oracle import f64

UNITS = {
    "a bottleneck's last": Unit((4, 8, 8, 64), 256),
    "a deeper one, in strips": Unit((2, 10, 10, 128), 512),
    "a strided shortcut": Unit((2, 7, 11, 64), 128, None, has_residual=False, stride=2),
    "MobileNet's first": Unit((2, 6, 6, 16), 96, nn.relu6, has_residual=False),
    "ragged in all three sizes": Unit((8, 5, 5, 24), 144, nn.relu6, has_residual=False),
    "a mask whose bits end inside a tile": Unit((8, 5, 5, 32), 160),
    "a mask that is no whole words": Unit((8, 3, 3, 16), 48),
    "a Dense layer with a bias": Unit((168, 40), 80, nn.silu, has_bias=True, is_dense=True),
    "float16": Unit((3, 56, 96), 320, nn.gelu, is_dense=True, dtype=F16),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", UNITS)
def test_results_and_gradients(name, implementation):
    assert_as_exact(UNITS[name], UNITS[name].arguments(), implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "size"), [(64, 56), (128, 28)])
def test_many_tiles_for_each_block(depth, size):
    unit = Unit((25, size, size, depth), 4 * depth)
    arguments = unit.arguments()
    assert_as_exact(unit, arguments, "pallas")
    with pallasnorm.use_implementation("pallas"):
        step = compiled(with_gradients(pallasnorm.fuse(unit)), *arguments)
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, step(*arguments), step(*arguments))


def test_y_is_rounded_once(kernels):
    unit = Unit(has_residual=False, activation=None)
    p, x = unit.arguments()
    p["M"] = p["M"].astype(BF16).astype(F32)
    with pallasnorm.use_implementation(kernels):
        y, statistics = jax.jit(pallasnorm.fuse(unit))(p, x)
    z = f64(x) @ f64(p["M"])
    mean, var = z.mean((0, 1, 2)), z.var((0, 1, 2))
    assert_close(y, (z - mean) / np.sqrt(var + 1e-5) * p["w"] + p["b"])
    assert_close(statistics["mean"], mean)
    assert_close(statistics["var"], var)


UNIT = Unit((8, 8, 8, 32), 64)
P, X, RESIDUAL = UNIT.arguments()
P["M"] = P["M"].astype(BF16).astype(F32)  # So that its rounding hides no other error.
# Half of its channels nearly repeat the others, and half the columns take the difference.
ECHO = np.concatenate([10 * X[..., :16]] * 2, -1) + 0.02 * normal("echo", X.shape)
DIFFERENCE = np.concatenate([P["M"][:16], np.where(np.arange(64) < 32, -P["M"][:16], 0)])
HARD = {
    "a large mean": (P, X + 100),
    "a large mean that the matrix cancels": (P | {"M": DIFFERENCE}, X + 100),
    "nearly constant channels": (P | {"M": DIFFERENCE}, ECHO),
    "a constant input": (P, X * 0 + 3),
    "columns of zeros": (P | {"M": P["M"] * (np.arange(64) % 2).astype(F32)}, X),
    "a scale of zero": (P | {"w": 0 * P["w"]}, X),
    "outliers": (P, X * np.where(np.arange(32) < 2, 300, 1)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", HARD)
def test_hard_inputs(case, implementation):
    p, x = HARD[case]
    assert_as_exact(UNIT, (p, x.astype(BF16), RESIDUAL), implementation)


def test_a_constant_has_no_variance(kernels):
    unit = Unit((8, 3, 5, 32), 64, has_residual=False)
    p, x = unit.arguments()
    # With integers the product is exact, in whatever order a row's terms are added.
    p["M"], row = np.round(400 * np.abs(p["M"])), np.round(80 * np.abs(x[0, 0, 0])).astype(BF16)
    with pallasnorm.use_implementation(kernels):
        _, statistics = jax.jit(pallasnorm.fuse(unit))(p, np.broadcast_to(row, x.shape))
    np.testing.assert_array_equal(statistics["var"], 0)


def of_statistics(function):
    def loss(*args):
        _, statistics = function(*args)
        return sum((each * normal(name, each.shape)).sum() for name, each in statistics.items())

    return jax.grad(loss, (0, 1))


def of_argument(index):
    def transform(function):
        return jax.grad(lambda *args: function(*args)[0].astype(float).std(), index)

    return transform


@pytest.mark.parametrize("transform", [of_statistics, *map(of_argument, range(3))])
def test_some_gradients_alone(transform, kernels):
    assert_as_exact(UNIT, (P, X, RESIDUAL), kernels, transform)


@pytest.mark.sample(0)
def test_the_cotangents_of_two_readers(kernels):
    def two_blocks(p, x, residual):
        y, _ = UNIT(p, x, residual)
        return UNIT(p, y @ p["M"].T.astype(y.dtype), y)

    with pallasnorm.use_implementation(kernels):
        first, _ = pallasnorm.explain(pallasnorm.fuse(two_blocks), P, X, RESIDUAL).sites
    assert "the backward kernel does the add of cotangents" in first.products
    assert_as_exact(two_blocks, (P, X, RESIDUAL), kernels)
