"""Results and gradients against float64, on every path that the launcher can take."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasnorm
from pallasnorm.kernels._channel_norm import config, tiling
from pallasnorm.kernels._channel_norm.iterator import TileIterator
from pallasnorm.kernels._common import stages
from pallasnorm.ops._channel_norm import channels
from tests.channel_norm.common import spy_on_launches
from tests.support import oracle
from tests.support.checks import (
    BF16,
    F16,
    F32,
    FLOATS,
    assert_close,
    assert_matches_differences,
    normal,
    run,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("strict")


def operands(shape, dtype=F32, *, axis=-1, residual=None, inference=False, parameters=F32):
    vector = (shape[axis],)
    arrays = {"x": normal("x", shape, dtype, mean=3)}
    if parameters is not None:
        arrays |= {name: normal(name, vector, parameters) for name in ("weight", "bias")}
    if residual is not None:
        arrays["residual"] = normal("residual", shape, residual)
    if inference:
        arrays |= {
            "mean": normal("mean", vector, mean=3),
            "var": normal("var", vector) ** 2 + 1,
        }
    return arrays


def check(arrays, implementation, *, float32_error=2e-5, **options):
    training = "mean" not in arrays
    op = pallasnorm.batch_norm if training else pallasnorm.batch_norm_inference
    function = functools.partial(op, implementation=implementation, **options)
    results, cotangents, gradients = run_with_gradients(
        function, arrays, implementation=implementation
    )
    results, cotangents = (results, cotangents) if training else ([results], [cotangents])
    assert [x.dtype for x in results] == [options.pop("out_dtype", arrays["x"].dtype), F32, F32][
        : len(results)
    ]
    # Where z is within a rounding of 0, either slope is right: take the one that y shows.
    positive = oracle.f64(results[0]) > 0
    expected, pull = oracle.batch_norm(arrays, positive=positive, **options)
    for ours, name in zip(results, expected, strict=False):
        assert_close(ours, expected[name], name, float32_error=float32_error)
    for name, gradient in pull(*cotangents).items():
        assert_close(
            gradients[name], gradient, f"gradient of {name}", float32_error=float32_error, scale=1
        )
    return results, gradients


def check_shape(shape, implementation, dtype=F32, *, axis=-1, activation=None, **others):
    return check(
        operands(shape, dtype, axis=axis, **others),
        implementation,
        axis=axis,
        activation=activation,
    )


CASES = {
    "rank 2": ((33, 16), {"dtype": BF16}),
    "three channels last": ((2, 5, 7, 3), {"activation": "relu"}),
    "odd planes": ((3, 2, 7, 7), {"axis": 1, "dtype": F16, "activation": "silu", "residual": F32}),
    "tiny planes": ((9, 3, 2, 2), {"axis": 1, "parameters": None}),
    "channels within a warp": ((7, 3, 2, 2), {"axis": 1, "dtype": F16, "activation": "silu"}),
    "rank 5": ((2, 2, 3, 4, 4), {"axis": 1, "dtype": BF16, "parameters": BF16}),
    "a middle axis": ((2, 3, 2, 6), {"axis": 2, "activation": "relu", "residual": F32}),
    "channels on axis 0": ((2, 40), {"axis": 0}),
    "inference": ((6, 3, 8), {"inference": True, "activation": "relu", "residual": F32}),
    "inference on planes": (
        (3, 2, 8),
        {"inference": True, "axis": 1, "activation": "silu", "dtype": BF16},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_options(case, implementation):
    shape, options = CASES[case]
    check_shape(shape, implementation, **options)


@hypothesis.given(data=st.data())
def test_mixtures(data, implementation):
    shape = (
        data.draw(st.integers(4, 9)),
        *data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)),
    )
    options = {
        "dtype": st.sampled_from(FLOATS),
        "axis": st.sampled_from([1, -1]),
        "activation": st.sampled_from([None, "relu", "silu"]),
        "residual": st.sampled_from([None, *FLOATS]),
        "inference": st.booleans(),
    }
    check_shape(shape, implementation, **data.draw(st.fixed_dictionaries(options)))


@pytest.mark.sample(1)
@pytest.mark.parametrize(("shape", "axis"), [((40, 3), -1), ((64, 24), -1), ((32, 2, 3), 1)])
def test_short_vectors_and_lines_run_as_columns(shape, axis, monkeypatch):
    seen, begin = set(), TileIterator.begin
    monkeypatch.setattr(
        TileIterator,
        "begin",
        lambda s, **k: seen.add(s.geometry.columns_per_channel) or begin(s, **k),
    )
    monkeypatch.setattr(config, "_LARGE_BYTES", 0)
    check_shape(shape, "interpret", BF16, axis=axis, activation="relu")
    assert max(seen) > 1


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("axis", [1, -1])
def test_a_block_for_each_patch(axis, inference, kernels, monkeypatch):
    """What a pass with no sums does on inputs too large for the oracle."""
    seen, begin = [], TileIterator.begin
    monkeypatch.setattr(
        TileIterator, "begin", lambda s, **k: seen.append(s.tiling) or begin(s, **k)
    )
    monkeypatch.setattr(config, "_HUGE_BYTES", 0)
    monkeypatch.setattr(config, "choose", lambda *_, **__: config.Config())
    shape = (35, 2, 136) if axis == 1 else (1100, 8)
    check_shape(shape, kernels, BF16, axis=axis, activation="relu", inference=inference)
    assert any(used.steps == 1 < used.splits and used.warpgroups == 1 for used in seen)


REALIGNED = {
    "stacked planes": ((19, 2, 7, 7), {"dtype": BF16, "activation": "relu"}),
    "several patches across": ((2, 2, 47, 47), {"dtype": F16, "residual": F32}),
    "vectors of 8 bytes": ((5, 3, 14, 14), {"dtype": BF16, "activation": "silu"}),
    "a block for each patch": ((5, 2, 6, 35), {"inference": True}),
}


@pytest.mark.parametrize("case", REALIGNED)
def test_planes_that_start_anywhere(case, kernels, monkeypatch):
    realigned, fill = [], stages.RealigningBuffer.fill
    monkeypatch.setattr(stages.RealigningBuffer, "fill", lambda *a: realigned.append(fill(*a)))
    monkeypatch.setattr(tiling, "_UNALIGNED_BYTES", 0)
    monkeypatch.setattr(config, "_LARGE_BYTES", 0)
    shape, options = REALIGNED[case]
    check_shape(shape, kernels, axis=1, **options)
    assert realigned


def test_a_nan_stays_out_of_the_planes_that_are_fetched_with_it(kernels, monkeypatch):
    monkeypatch.setattr(tiling, "_UNALIGNED_BYTES", 0)
    x = normal("x", (4, 3, 9, 9), BF16)
    x[:, ::2] = np.nan
    function = functools.partial(pallasnorm.batch_norm, axis=1, implementation=kernels)
    y, *_ = run(function, x, implementation=kernels)
    assert_close(y[:, 1:2], oracle.batch_norm({"x": x[:, 1:2]}, axis=1)[0]["y"])


@pytest.mark.parametrize("name", ["relu", "relu6", "silu", "gelu", "hard_swish", "sigmoid"])
def test_activations_over_their_whole_range(name, implementation):
    ends = [-1e18, -200, -88, 88, 200, 1e18, 0, 1e-30, -3, 3, 6]
    x = np.concatenate([np.linspace(-30, 30, 1013), ends]).astype(F32).reshape(-1, 8)

    def activate(x):
        statistics = np.zeros(8, F32), np.ones(8, F32)
        return pallasnorm.batch_norm_inference(
            x, *statistics, epsilon=0, activation=name, implementation=implementation
        )

    def both(x):
        y, pull = jax.vjp(activate, x)
        return y, *pull(jnp.ones_like(y))

    y, slope = run(both, x, implementation=implementation)
    expected, expected_slope = oracle.activate(name, oracle.f64(x))
    # The definitions of these two take a difference, and so are not relatively exact near zero.
    near_zero = 1e-6 if name in ("gelu", "hard_swish") else 1e-35
    np.testing.assert_allclose(y, expected, rtol=4e-6, atol=near_zero)
    np.testing.assert_allclose(slope, expected_slope, rtol=0, atol=4e-6)


@pytest.mark.parametrize(("dtype", "inference"), [(BF16, False), (F32, True)])
def test_relu_after_a_residual_keeps_one_bit_a_value(dtype, inference, kernels, monkeypatch):
    monkeypatch.setattr(channels, "_SIGNS_FROM_BYTES", 0)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    arrays = operands((3, 7, 64), dtype, residual=dtype, inference=inference)
    check(arrays, kernels, activation="relu")
    op = pallasnorm.batch_norm_inference if inference else pallasnorm.batch_norm
    _, pull = jax.vjp(
        lambda x: op(**arrays | {"x": x}, activation="relu", implementation=kernels), arrays["x"]
    )
    saved = sorted((x.nbytes for x in jax.tree.leaves(pull) if x.ndim > 2), reverse=True)
    # With given statistics, x's own gradient does not depend on x.
    assert saved.count(arrays["x"].nbytes) == (0 if inference else 1)
    assert arrays["x"].size // 8 in saved


def strategy(geometry, used):
    kind = "planes" if geometry.planar else "strips"
    if isinstance(used, tiling.TeamTiling):
        return f"{kind} in a team"
    return f"{kind} in a cluster" if used.cluster > 1 else f"split {kind}" * (used.splits > 1)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("wanted", "shape", "axis", "card"),
    [
        ("split strips", (600, 16), -1, {"multiprocessors": 2}),
        ("split planes", (9, 1, 1000), 1, {"multiprocessors": 2}),
        (
            "planes in a team",
            (9, 1, 1000),
            1,
            {"multiprocessors": 2, "capability": (8, 0), "shared_bytes": 60 << 10},
        ),
        ("planes in a cluster", (5, 1, 1024), 1, {"multiprocessors": 16}),
        ("strips in a cluster", (700, 8), -1, {"multiprocessors": 2}),
    ],
)
def test_strategies_have_no_races(wanted, shape, axis, card, interpret_as, monkeypatch):
    seen = spy_on_launches(monkeypatch)
    if wanted.startswith("split"):
        monkeypatch.setattr(config, "choose", lambda *_, **__: config.Config())
    interpret_as(**card)
    fused = {"activation": "relu", "residual": F32} if wanted == "split strips" else {}
    check_shape(shape, "interpret", axis=axis, **fused)
    assert wanted in [strategy(*launch) for launch in seen]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "fused"), [(F32, {}), (BF16, {"activation": "relu", "residual": BF16})]
)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((16, 2, 256, 256), 1),
        ((32, 2048, 7, 7), 1),
        ((96, 2048, 7, 7), 1),
        ((64, 224, 224, 3), -1),
        ((224, 56, 56, 24), -1),
        ((128, 256, 17, 17), 1),
        ((128, 4096, 5, 5), 1),
        ((24, 40, 149, 149), 1),
        ((32, 3, 299, 299), 1),
        ((512, 128, 2, 2), 1),
        ((100, 16, 64, 64), 1),
        ((32, 200, 28, 28), 1),
        ((50, 8, 160, 160), 1),
        ((100, 500, 14, 14), 1),
        ((37, 31, 13, 14), 1),
        ((16, 112, 112, 3), -1),
        ((16, 56, 56, 64), -1),
        ((64, 28, 28, 512), -1),
        ((300, 48, 48, 64), -1),
        ((64, 7, 7, 512), -1),
        ((31, 15, 15, 1001), -1),
        ((500, 9000), -1),
        ((300, 96), -1),
    ],
)
def test_large(shape, axis, dtype, fused):
    check_shape(shape, "pallas", dtype, axis=axis, **fused)


def test_finite_differences(implementation):
    arrays = operands((7, 3), residual=F32)
    function = functools.partial(
        pallasnorm.batch_norm, activation="silu", implementation=implementation
    )
    _, cotangents, gradients = run_with_gradients(function, arrays, implementation=implementation)

    def loss(arrays):
        results, _ = oracle.batch_norm(arrays, activation="silu")
        return sum((y * d_y).sum() for y, d_y in zip(results.values(), cotangents, strict=True))

    assert_matches_differences(loss, arrays, gradients)


def test_the_variance_does_not_cancel(implementation):
    x = normal("x", (5, 4), mean=2000)
    y, _, _ = run(
        functools.partial(pallasnorm.batch_norm, implementation=implementation),
        x,
        implementation=implementation,
    )
    assert np.abs(y - oracle.batch_norm({"x": x})[0]["y"]).max() < 1e-3


def test_squares_do_not_overflow_float16(implementation):
    x = (60000 * np.tanh(normal("x", (33, 16)))).astype(F16)
    y, _, var = pallasnorm.batch_norm(x, implementation=implementation)
    expected, _ = oracle.batch_norm({"x": x})
    assert_close(y, expected["y"])
    assert_close(var, expected["var"])


def test_one_value_a_channel(implementation):
    arrays = operands((1, 5, 1, 1), axis=1)
    (y, _, _), _ = check(arrays, implementation, axis=1)
    assert y.ravel().tolist() == arrays["bias"].tolist()


def test_zero_weight_and_the_slope_of_relu_at_zero(implementation):
    arrays = operands((2, 5, 7, 3)) | {
        "weight": np.zeros(3, F32),
        "bias": np.array([1, 0, -1], F32),
    }
    _, gradients = check(arrays, implementation, activation="relu")
    assert (gradients["weight"] != 0).tolist() == [True, False, False]


def test_a_nan_stays_in_its_channel(implementation):
    arrays = operands((33, 16), BF16)
    arrays["x"][4, 2] = np.nan
    (y, _, var), _ = check(arrays, implementation)
    assert np.isnan(var).nonzero()[0].tolist() == [2]
    assert np.isnan(oracle.f64(y)).sum() == 33


def test_empty_batch(implementation):
    function = functools.partial(pallasnorm.batch_norm, axis=1, implementation=implementation)
    results, pull = jax.vjp(function, *operands((0, 5, 9), axis=1).values())
    assert results[0].shape == (0, 5, 9)
    assert not any(x.any() for x in (*results, *pull(results)))


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    first, second = (check_shape((64, 28, 28, 64), "pallas", BF16) for _ in "ab")
    assert jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [1, -1])
def test_more_than_two_to_the_31_elements(axis):
    """Copies of one sample have that sample's statistics and its dx."""
    sample = normal("x", (1, 64, 64), BF16)

    @jax.jit
    def last_sample(sample):
        x = jnp.broadcast_to(sample, (2**19 + 1, 64, 64))
        y, pull = jax.vjp(
            lambda x: pallasnorm.batch_norm(
                x, axis=axis, activation="relu", implementation="pallas"
            )[0],
            x,
        )
        return y[-1:], pull(x)[0][-1:]

    y, d_x = last_sample(sample)
    expected, pull = oracle.batch_norm({"x": sample}, axis=axis, activation="relu")
    assert_close(y, expected["y"], float32_error=1e-4)
    assert_close(d_x, pull(sample)["x"], float32_error=1e-3)
