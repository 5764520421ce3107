"""8-bit output with scales that the norm finds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasnorm
from pallasnorm import DynamicQuantize, Quantized
from tests.row_norm.common import expectation, operands
from tests.support.checks import BF16, F16, F32, assert_close, normal, run
from tests.support.oracle import f64

pytestmark = pytest.mark.usefixtures("strict")

E4M3, E5M2, E8M0 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu
LARGEST = {E4M3: 448, E5M2: 57344, jnp.int8: 127}
MXFP8 = DynamicQuantize(block=32, power_of_two=True)
KINDS = [DynamicQuantize(), DynamicQuantize(jnp.int8, block=128), MXFP8]


def check(op, arrays, quantize, implementation, **options):
    """The scales are the formula's, and each value is the nearest that its dtype holds."""

    def function(arrays):
        return getattr(pallasnorm, op)(
            **arrays, quantize=quantize, implementation=implementation, **options
        )

    results = run(function, arrays, implementation=implementation)
    y, h = (results, None) if isinstance(results, Quantized) else results
    assert (y.values.dtype, y.scales.dtype) == (
        quantize.dtype,
        E8M0 if quantize.power_of_two else F32,
    )
    exact = expectation(op, arrays, options, h)[0]["y"]
    assert y.values.shape == exact.shape
    blocks = exact.reshape(*exact.shape[:-1], -1, quantize.block or exact.shape[-1])
    least = np.maximum(np.abs(blocks).max(-1), 1e-4) / LARGEST[quantize.dtype]
    if quantize.power_of_two:
        assert y.scales.shape == least.shape
        assert ((f64(y.scales) > least * (1 - 1e-5)) & (f64(y.scales) < least * (2 + 1e-5))).all()
    else:
        assert_close(y.scales, least)
    wanted = blocks / f64(y.scales)[..., None]
    half_step = 0.5
    if quantize.dtype != jnp.int8:
        limits = jnp.finfo(quantize.dtype)
        binade = 2 ** np.floor(np.log2(np.maximum(np.abs(wanted), float(limits.smallest_normal))))
        half_step = binade * float(limits.eps) / 2
    float32_error = 1e-5 * np.abs(exact).max() / f64(y.scales)[..., None]
    assert (np.abs(f64(y.values).reshape(wanted.shape) - wanted) <= half_step + float32_error).all()


SHAPE = 2, 9, 384
CASES = {
    "a row": ("rms_norm", operands(SHAPE, BF16, weight=(384,)), DynamicQuantize(), {}),
    "128 values": ("rms_norm", operands(SHAPE, weight=(384,)), DynamicQuantize(block=128), {}),
    "MXFP8": ("add_rms_norm", operands(SHAPE, BF16, residual=SHAPE, weight=(2, 1, 384)), MXFP8, {}),
    "int8 on an odd row": (
        "layer_norm",
        operands((5, 67), F16, bias=(67,)),
        DynamicQuantize(jnp.int8),
        {},
    ),
    # The activation of the padding, a half, is more than any of the row's values.
    "padding": (
        "layer_norm",
        operands((3, 20)) | {"bias": np.full(20, -5, F32)},
        DynamicQuantize(E5M2, power_of_two=True),
        {"activation": "sigmoid"},
    ),
    "blocks within a vector": (
        "gated_rms_norm",
        operands((3, 24), BF16, gate=(3, 24)),
        DynamicQuantize(block=2),
        {},
    ),
    "one block": (
        "sandwich_rms_norm",
        operands((3, 96), residual=(3, 96)),
        DynamicQuantize(block=96),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_scales(case, implementation):
    op, arrays, quantize, options = CASES[case]
    check(op, arrays, quantize, implementation, **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize("quantize", KINDS[:2])
def test_rows_across_a_cluster_have_no_races(quantize, interpret_as):
    interpret_as(multiprocessors=2)
    check("layer_norm", operands((3, 16640), weight=(16640,)), quantize, "interpret")


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [*KINDS, DynamicQuantize(block=16)])
@pytest.mark.parametrize(("op", "dtype"), [("rms_norm", BF16), ("layer_norm", F32)])
@pytest.mark.parametrize("width", [128, 1152, 7168, 32768])
def test_widths(width, op, dtype, quantize):
    check(op, operands((1_000_000 // width + 3, width), dtype, weight=(width,)), quantize, "pallas")


def of_bias(bias, quantize, implementation):
    """With a zero weight, y is exactly the bias."""

    def function(bias):
        x = jnp.ones_like(bias)
        return pallasnorm.rms_norm(x, 0, bias, quantize=quantize, implementation=implementation)

    return jax.tree.map(f64, run(function, bias, implementation=implementation))


@pytest.mark.parametrize("quantize", KINDS)
def test_zeros_a_nan_and_an_infinity(quantize, implementation):
    bias = normal("bias", (4 if implementation == "interpret" else 4096, 256))
    bias[0], bias[1, 255], bias[2, 0] = 0, np.nan, -np.inf
    values, scales = of_bias(bias, quantize, implementation)
    assert not values[0].any()
    assert (scales[0] > 0).all()
    assert np.isnan(scales[1, -1])
    assert np.argwhere(~np.isfinite(scales)).tolist() == [[1, scales.shape[1] - 1], [2, 0]]
    assert quantize.power_of_two or scales[2, 0] == np.inf
    assert np.isfinite(values[3]).all()


def test_a_power_of_two_is_rounded_up_exactly(implementation):
    amax = np.array([448, np.nextafter(F32.type(448), F32.type(999)), 447.9, 512, 7, 3e38], F32)
    quantize = DynamicQuantize(power_of_two=True)
    values, scales = of_bias(np.outer(amax, [1, 0]).astype(F32), quantize, implementation)
    assert scales[:, 0].tolist() == [1, 2, 1, 2, 2**-6, 2.0**120]
    assert values[:, 0].tolist() == [448, 224, 448, 256, 448, 224]


def test_the_values_or_the_scales_alone(kernels):
    x = normal("x", (3, 64))
    function = functools.partial(pallasnorm.rms_norm, quantize=MXFP8, implementation=kernels)
    for i, expected in enumerate(run(function, x, implementation=kernels)):
        alone = run(lambda x, i=i: function(x)[i], x, implementation=kernels)
        np.testing.assert_array_equal(f64(alone), f64(expected))


def test_vmap_and_several_axes(implementation):
    x = normal("x", (3, 2, 4, 16))
    norm = functools.partial(pallasnorm.rms_norm, quantize=MXFP8, implementation=implementation)
    mapped = run(jax.vmap(functools.partial(norm, axis=(1, 2))), x, implementation=implementation)
    flat = pallasnorm.reference.rms_norm(x.reshape(3, 2, 64), quantize=MXFP8)
    np.testing.assert_array_equal(f64(mapped.scales), f64(flat.scales))
    np.testing.assert_array_equal(f64(mapped.values), f64(flat.values).reshape(x.shape))


def test_the_reference_takes_any_block_and_axis():
    x, quantize = normal("x", (2, 12, 5)), DynamicQuantize(block=3)
    values, scales = pallasnorm.reference.rms_norm(x, axis=1, quantize=quantize)
    assert scales.shape == (2, 4, 5)
    y = pallasnorm.reference.rms_norm(x, axis=1)
    np.testing.assert_allclose(f64(values) * np.repeat(scales, 3, 1), y, rtol=2**-4, atol=1e-4)


def test_mxfp8_feeds_scaled_matmul(implementation):
    x, matrix = normal("x", (1, 128, 128), BF16), normal("matrix", (1, 128, 128), BF16)
    norm = functools.partial(pallasnorm.rms_norm, quantize=MXFP8, implementation=implementation)
    left, right = run(lambda x, m: (norm(x), norm(m)), x, matrix, implementation=implementation)
    product = jax.nn.scaled_matmul(left.values, right.values, left.scales, right.scales)
    a, b = (f64(pallasnorm.reference.rms_norm(each))[0] for each in (x, matrix))
    assert np.linalg.norm(f64(product[0]) - a @ b.T) < 0.05 * np.linalg.norm(a @ b.T)


@pytest.mark.parametrize("wrt", range(3))
def test_it_has_no_gradient(wrt, implementation):
    def loss(*arrays):
        y = pallasnorm.gated_rms_norm(
            *arrays, quantize=DynamicQuantize(), implementation=implementation
        )
        return y.scales.sum()

    with pytest.raises(TypeError, match="`quantize=` has no gradient"):
        jax.grad(loss, wrt)(*[jnp.ones((2, 8))] * 3)
