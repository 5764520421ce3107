"""A `stop_gradient` or a step beside a norm, as where a head trains on a frozen backbone."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallasnorm
from tests.fusion.common import BIAS, D, R, W, X, assert_same, standardised
from tests.matmul_norm.common import assert_as_exact
from tests.support import h100
from tests.support.checks import BF16, assert_trees_close, normal, run


def layer_norm(x):
    return standardised(x), ()


def batch_norm(x, mean=lambda x: x.mean((0, 1))):
    centre = mean(x)
    variance = mean(jnp.square(x - centre))
    return (x - centre) * lax.rsqrt(variance + 1e-5), (centre, variance)


def around(norm, before=lambda x, r: x, after=lambda y, x, w: y * w):
    def function(x, r, w):
        y, statistics = norm(before(x, r))
        return after(y, x, w), statistics

    return function


# In all of them r has no gradient. In those after the first, x has none through the norm.
STOPS = {
    "residual": {"before": lambda x, r: x + lax.stop_gradient(r)},
    "input": {"before": lambda x, r: lax.stop_gradient(x + r)},
    "result": {"after": lambda y, x, w: lax.stop_gradient(y) * w},
    "sign": {"after": lambda y, x, w: jnp.sign(y * w + BIAS)},
    "gate": {"after": lambda y, x, w: (lax.stop_gradient(y) * w) * x},
}


@pytest.mark.parametrize("norm", [layer_norm, batch_norm])
@pytest.mark.parametrize("stop", STOPS)
def test_gradients_with_those_of_the_statistics(stop, norm, kernels):
    assert_same(around(norm, **STOPS[stop]), X, R, W, implementation=kernels)


# The result that is computed last becomes the formula's y, which always gets a cotangent.
@pytest.mark.parametrize("is_last", [True, False])
def test_statistics_beside_a_result_that_has_no_cotangent(is_last, kernels):
    def function(x):
        y, (mean, variance) = batch_norm(x)
        early = None if is_last else jnp.tanh(y)
        loss = (jnp.sign(y) * R).sum() + (mean * W + variance * BIAS).sum()
        return loss, jnp.tanh(y) if is_last else early

    with pallasnorm.use_implementation(kernels):
        ours = run(jax.grad(pallasnorm.fuse(function), has_aux=True), X, implementation=kernels)
    assert_trees_close(ours, jax.jit(jax.grad(function, has_aux=True))(X), error=5e-5)


@pytest.mark.parametrize("stop", ["residual", "input", "sign"])
def test_across_replicas(stop, kernels):
    def shared(x):
        return batch_norm(x, lambda x: lax.pmean(x.mean((0, 1)), "replica"))

    def mapped(function):
        return jax.vmap(function, (0, 0, None), axis_name="replica")

    def gradients(function, implementation):
        def loss(*args):
            y, (mean, variance) = mapped(function)(*args)
            return (y * R).sum() + (mean * W + variance * BIAS).sum(), y

        args = jnp.stack([X, R]), jnp.stack([R, -X]), W
        return run(jax.grad(loss, (0, 1, 2), has_aux=True), *args, implementation=implementation)

    function = around(shared, **STOPS[stop])
    with pallasnorm.use_implementation(kernels):
        assert pallasnorm.explain(mapped(pallasnorm.fuse(function)), X[None], R[None], W).sites
        ours = gradients(pallasnorm.fuse(function), kernels)
    assert_trees_close(ours, gradients(function, "xla"), error=5e-5)


@pytest.mark.parametrize("stop", ["input", "result", "gate"])
def test_a_batch_norm_with_its_product(stop, kernels):
    def function(x, matrix, w):
        h = (x @ matrix.astype(x.dtype)).astype(w.dtype)
        y, statistics = around(batch_norm, **STOPS[stop])(h, 0, w)
        return y.astype(x.dtype), statistics

    args = normal("x", (4, 8, 16), BF16), normal("M", (16, 64)), normal("w", (64,))
    assert_as_exact(function, args, kernels)


@pytest.mark.parametrize("norm", [layer_norm, batch_norm])
@pytest.mark.parametrize("stop", ["residual", "input", "result", "sign"])
def test_the_backward_pass_of_what_is_frozen_does_not_run(stop, norm):
    def loss(matrices, w, x):
        y, statistics = around(norm, **STOPS[stop])(x @ matrices[0], x @ matrices[1], w)
        return jnp.sin(y @ matrices[2]).sum(), statistics

    def program(function):
        step = jax.grad(function, (0, 1), has_aux=True)
        return h100.lower_for_one(step, [normal("M", (D, D))] * 3, W, X).as_text()

    with pallasnorm.use_implementation("pallas"):
        fused = program(pallasnorm.fuse(loss))
    assert "mosaic_gpu" in fused
    assert fused.count("dot_general") == program(loss).count("dot_general")
