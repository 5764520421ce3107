"""Launches each kind of kernel once, as a workload for compute-sanitizer. See CONTRIBUTING.md.

The shapes are small, since the tools are slow, and ragged, so that the last tiles are masked.
"""

import argparse

import jax
import numpy as np

import pallasnorm
from benchmarks import measure
from benchmarks.cases import Case
from tests.fusion.common import standardised
from tests.rotary.forms import SMALL as ROTARY_FORMS
from tests.support.checks import BF16, normal

CASES = """
    rms:1203x4096:bf16 ln:9001x128:f16 ln:2003x1001:bf16 ln:301x8191:bf16 ln:203x32768:bf16
    add_rms:1203x1152:f32 ada:7x301x1152:bf16 ada_token:999x768:bf16 gate_ada:3x401x3072:bf16
    sandwich:1203x640:bf16 gate_rms:601x4096:bf16 rms_silu:9001x96:bf16 l2:9001x72:bf16
    rms_int8:999x1152:bf16 rms_mxfp8:999x1152:bf16 rms_fp8_row:203x16384:bf16
    ln_nchw:5x96x56x56:bf16 ln_nchw:33x384x7x7:bf16 ln_nchw:3x4096x200:bf16
    ln_jvp:1203x3072:bf16 ln_jvp:203x32768:bf16 add_rms_jvp:999x1001:bf16 ada_jvp:7x301x768:f32
    rope:5x2003x8x128:bf16 rope_pairs:3x301x12x80:f16 rope_thd:999x12x64:bf16
    rope_decode:33x1x12x128:bf16 rope_mla:3x301x12x192:bf16 rms_rope:3x301x12x128:bf16
    qkv_rms_rope:3x301x18x128:bf16 rms_rope_jvp:3x301x12x96:bf16
    bn_nchw:33x65x7x7:bf16 bn_nchw:65x5x64x64:f16 bn_nchw:65x2x256x256:f16
    bn_nchw:33x5x149x149:bf16 bn_nchw:7x33x2x2:f16 bn_nhwc:33x7x7x520:bf16
    bn_nhwc:301x56x56x18:bf16
    bn_relu:17x56x56x64:bf16 bn_add_relu:65x28x28x256:bf16 bn_nhwc:9x224x224x3:bf16
    gn_silu:5x16x16x1280:bf16 gn_silu:3x64x64x320:bf16 gn_silu:1x256x256x128:bf16
    gn_silu_nchw:3x320x63x63:bf16 gn_film_silu:5x64x64x128:bf16 instance:3x128x128x128:bf16
    ln_gelu:1203x1001:bf16 add_rms_gate:601x4096:bf16 dropout_add_ln:2003x772:bf16
    bn_then_mish:17x28x28x72:bf16 gn_then_leaky_relu:3x33x33x320:bf16
    conv_bn_add_relu:24x27x27x64:bf16 conv_bn_add_relu:8x21x21x128:f16 conv_bn:40x25x25x36:bf16
""".split()


BLOCK = "a block"


def block_gradients():
    """Kernels that only `fuse` makes: those that read a saved x̂, and several cotangents."""

    def loss(p, x):
        y = (standardised(x.astype(np.float32)) * p["w"] + p["b"]).astype(BF16)
        a, b = (y @ p[name].astype(BF16) + p["c"].astype(BF16) for name in "MN")
        return (x + (a * b) @ p["M"].T.astype(BF16)).astype(np.float32).sum()

    shapes = {"w": 4100, "b": 4100, "c": 24, "M": (4100, 24), "N": (4100, 24)}
    p = {name: 0.01 * normal(name, shape) for name, shape in shapes.items()}
    with pallasnorm.use_implementation("pallas"):
        return jax.jit(jax.grad(pallasnorm.fuse(loss), (0, 1)))(p, normal("x", (301, 4100), BF16))


def launch(text):
    """The results. NumPy makes the inputs, so that only our kernels run."""
    if form := ROTARY_FORMS.get(text):
        return jax.jit(form.step("pallas"))(form.arrays(), form.tables())
    if text == BLOCK:
        return block_gradients()
    case = Case.parse(text)
    constants, random = case.constants(), np.random.default_rng(0)
    results = jax.eval_shape(measure.ours(case, "pallas"), constants, *case.operands)
    arrays = jax.tree.map(
        lambda x: random.standard_normal(x.shape, np.float32).astype(x.dtype),
        (case.operands, results),
    )
    return jax.jit(measure.our_step(case, "pallas"))((constants, *arrays))


def is_finite(results):
    return all(np.isfinite(np.asarray(x, np.float32)).all() for x in jax.tree.leaves(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.sanitize", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=[*CASES, *ROTARY_FORMS, BLOCK],
        help="as for `python -m benchmarks`, or names from tests/rotary/forms.py",
    )
    for text in parser.parse_args().cases:
        assert is_finite(launch(text)), f"{text} gave a value that is not finite"
        print(text, "ran", flush=True)
