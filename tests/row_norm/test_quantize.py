import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasnorm
from pallasnorm import Quantize
from tests.row_norm.common import operands
from tests.support import oracle
from tests.support.checks import BF16, F32, run
from tests.support.oracle import f64

pytestmark = pytest.mark.usefixtures("strict")


def quantised(values, implementation, **fields):
    """With a zero weight, y is exactly the bias. The scale is traced."""
    bias = np.array(values, F32)

    def function(scale):
        quantize = Quantize(scale, **fields)
        x = np.ones((2, len(bias)), F32)
        return pallasnorm.rms_norm(
            x, np.zeros_like(bias), bias, quantize=quantize, implementation=implementation
        )

    y = run(function, np.float32(2), implementation=implementation)
    assert y.dtype == fields.get("dtype", jnp.int8)
    return f64(y[1]).tolist()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 2, 2, -2, 0, 127, -127, 127]),
        ({"rounding": "half_away"}, [1, 2, 3, -3, 0, 127, -127, 127]),
        ({"bounds": (-128, 1)}, [0, 1, 1, -2, 0, 1, -128, 1]),
    ],
)
def test_int8_ties_and_bounds(fields, expected, implementation):
    values = [
        0.25,
        0.75,
        1.25,
        -1.25,
        np.nextafter(np.float32(0.25), np.float32(0)),
        1e9,
        -1e9,
        np.inf,
    ]
    assert quantised(values, implementation, **fields) == expected


@pytest.mark.parametrize(("dtype", "top"), [(jnp.float8_e4m3fn, 448), (jnp.float8_e5m2, 57344)])
def test_float8_saturates(dtype, top, implementation):
    assert quantised([1e6, -1e6, 0.75, -1], implementation, dtype=dtype) == [top, -top, 1.5, -2]


@pytest.mark.parametrize("width", [256, 67])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_the_unrounded_y_is_quantised(dtype, width, implementation):
    arrays = operands((9, width), BF16, residual=(9, width), weight=(width,))

    def function(arrays):
        return pallasnorm.add_rms_norm(
            **arrays, quantize=Quantize(30.0, dtype), implementation=implementation
        )

    y, h = run(function, arrays, implementation=implementation)
    scaled = 30 * oracle.row_norm(arrays, centred=False, rounded_h=h)[0]["y"]

    def exact(values):
        return f64(
            np.rint(values).clip(-127, 127)
            if dtype == jnp.int8
            else values.clip(-448, 448).astype(dtype)
        )

    assert ((f64(y) == exact(scaled * (1 + 1e-6))) | (f64(y) == exact(scaled * (1 - 1e-6)))).all()


def test_there_is_no_gradient(implementation):
    def loss(x):
        y = pallasnorm.rms_norm(x, quantize=Quantize(1.0), implementation=implementation)
        return y.astype(F32).sum()

    with pytest.raises(TypeError, match=r"`quantize=` has no gradient.*stop_gradient"):
        jax.grad(loss)(np.ones((2, 8), F32))
