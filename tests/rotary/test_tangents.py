"""The tangent kernel against a central difference in float64."""

import functools

import jax
import pytest

import pallasnorm
from tests.support import oracle
from tests.support.checks import BF16, F16, F32, assert_close, normal, run
from tests.support.oracle import f64

STEP = 1e-6


@pytest.mark.parametrize(
    ("shape", "dtype", "pairs"),
    [
        ((2, 9, 4, 64), BF16, {"rotary_dim": 64}),
        ((1, 5, 2, 17), F32, {"rotary_dim": 14}),
        ((3, 33, 1, 40), F16, {"rotary_start": 8, "rotary_dim": 12, "interleaved": True}),
    ],
)
@pytest.mark.parametrize("moving", [("x",), ("weight",), ("x", "weight")])
def test_a_norm_and_a_rotation(shape, dtype, pairs, moving, kernels):
    cos, sin = (normal(name, (shape[1], pairs["rotary_dim"])) for name in ("cos", "sin"))
    arrays = {"x": normal("x", shape, dtype), "weight": normal("weight", shape[-1:], dtype)}
    dots = {name: normal(f"{name} dot", arrays[name].shape, dtype) for name in moving}
    function = functools.partial(
        pallasnorm.rms_norm_rope, cos=cos, sin=sin, implementation=kernels, **pairs
    )

    def both(arrays, dots):
        return jax.jvp(lambda own: function(**arrays | own), [{n: arrays[n] for n in dots}], [dots])

    def exact(step):
        moved = arrays | {n: f64(arrays[n]) + step * f64(dot) for n, dot in dots.items()}
        normed = oracle.row_norm(moved, centred=False)[0]["y"]
        return oracle.rotate(normed, cos[None, :, None], sin[None, :, None], **pairs)[0]

    y, y_dot = run(both, arrays, dots, implementation=kernels)
    assert_close(y, exact(0))
    assert_close(y_dot, (exact(STEP) - exact(-STEP)) / (2 * STEP))
