"""Bad input fails at trace time, naming the argument, what came and what is wanted."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasnorm
from pallasnorm import DynamicQuantize, Quantize


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, HEADS, TABLE, PACKED = ones(2, 2, 8), ones(2, 5, 3, 8), ones(5, 8), ones(8, 3, 8)
POSITIONS = np.arange(5)
IN_HALVES, IN_PAIRS = (
    pallasnorm.rope_tables(POSITIONS, np.linspace(1, 2, 4), interleaved=i) for i in (False, True)
)


def in_groups(package, groups):
    return jax.vmap(
        lambda x: package.batch_norm(x, axis_name="i", axis_index_groups=groups), axis_name="i"
    )(X)


def qkv(package, table=TABLE, **options):
    return package.qkv_rope(HEADS, table, table, **{"num_heads": 1, "num_kv_heads": 1} | options)


# The error, the parts of its message, and a call of the package or of its reference.
BAD_CALLS = [
    (ValueError, "`weight`|(8,)|(7,)", lambda p: p.rms_norm(X, ones(7))),
    (TypeError, "`x`|float32|int32", lambda p: p.rms_norm(X.astype(np.int32))),
    (TypeError, "`x`|float32|complex64", lambda p: p.layer_norm(X.astype(np.complex64))),
    (TypeError, "`x`|array|list", lambda p: p.layer_norm([1.0])),
    (ValueError, "`axis`|-3 to 2|got 3", lambda p: p.rms_norm(X, axis=3)),
    (ValueError, "`axis`|each once|(2, -1)", lambda p: p.rms_norm(X, axis=(2, -1))),
    (ValueError, "`epsilon`|at least 0|-1", lambda p: p.rms_norm(X, epsilon=-1)),
    (TypeError, "`epsilon`|traced", lambda p: jax.jit(lambda e: p.rms_norm(X, epsilon=e))(1.0)),
    (TypeError, "`out_dtype`|float32|int8", lambda p: p.rms_norm(X, out_dtype=jnp.int8)),
    (ValueError, "`residual`|(2, 2, 8)|(2, 1, 8)", lambda p: p.add_rms_norm(X, ones(2, 1, 8))),
    (ValueError, "`gate`|broadcast|(3, 1, 8)", lambda p: p.add_rms_norm(X, X, gate=ones(3, 1, 8))),
    (ValueError, "`scale`|(2, 8)|scale[:, None, :]", lambda p: p.ada_layer_norm(X, ones(2, 8), X)),
    (
        TypeError,
        "`quantize.dtype`|int8|int16",
        lambda p: p.rms_norm(X, quantize=Quantize(1, jnp.int16)),
    ),
    (
        ValueError,
        "`quantize.bounds`|low <= high|(5, -5)",
        lambda p: p.rms_norm(X, quantize=Quantize(1, bounds=(5, -5))),
    ),
    (
        ValueError,
        "`quantize.rounding`|half_even|'up'",
        lambda p: p.rms_norm(X, quantize=Quantize(1, rounding="up")),
    ),
    (
        ValueError,
        "`quantize.scale`|scalar|(8,)",
        lambda p: p.rms_norm(X, quantize=Quantize(ones(8))),
    ),
    (
        ValueError,
        "`quantize.scale`|finite|nan",
        lambda p: p.rms_norm(X, quantize=Quantize(np.array(np.nan))),
    ),
    (ValueError, "`gate`|(2, 2, 8)|(2, 1, 8)", lambda p: p.gated_rms_norm(X, ones(2, 1, 8))),
    (TypeError, "`gate`|array|NoneType", lambda p: p.gated_layer_norm(X, None)),
    (
        ValueError,
        "`activation`|'silu'|'swish'",
        lambda p: p.gated_rms_norm(X, X, activation="swish"),
    ),
    (ValueError, "`activation`|'silu'|'tanh'", lambda p: p.layer_norm(X, activation="tanh")),
    (ValueError, "`residual`|(2, 2, 8)|(8,)", lambda p: p.rms_norm_add(X, ones(8))),
    (ValueError, "`branch_weight`|(8,)|(7,)", lambda p: p.sandwich_rms_norm(X, X, ones(7))),
    (
        ValueError,
        "`quantize.block`|divisor of the width, 8|got 3",
        lambda p: p.rms_norm(X, quantize=DynamicQuantize(block=3)),
    ),
    (
        TypeError,
        "`quantize.block`|an int|2.0",
        lambda p: p.rms_norm(X, quantize=DynamicQuantize(block=2.0)),
    ),
    (
        ValueError,
        "adjacent axes|`axis`|(0, 2)",
        lambda p: p.rms_norm(X, axis=(0, 2), quantize=DynamicQuantize()),
    ),
    (TypeError, "`quantize`|DynamicQuantize|'fp8'", lambda p: p.rms_norm(X, quantize="fp8")),
    (
        TypeError,
        "`interleaved`|True or False|[8]",
        lambda p: p.rope_freqs(HEADS, TABLE, interleaved=ones(8)),
    ),
    (ValueError, "`rotary_dim`|even|7", lambda p: p.rope_freqs(HEADS, ones(5, 7), rotary_dim=7)),
    (
        ValueError,
        "`rotary_dim`|head size of 8|10",
        lambda p: p.rope_freqs(HEADS, TABLE, rotary_dim=10),
    ),
    (ValueError, "`freqs`|6 or 3|8", lambda p: p.rope_freqs(HEADS, TABLE, rotary_dim=6)),
    (ValueError, "`rotary_dim=8`|`rotary_dim=4`", lambda p: p.rope_freqs(HEADS, ones(5, 4))),
    (ValueError, "`freqs`|5 positions|has 1", lambda p: p.rope_freqs(HEADS, ones(1, 8))),
    (ValueError, "`freqs`|broadcast|(3, 5, 8)", lambda p: p.rope_freqs(HEADS, ones(3, 5, 8))),
    (ValueError, "`sin`|(5, 8)|(6, 8)", lambda p: p.rope_cached(HEADS, TABLE, ones(6, 8))),
    (
        TypeError,
        "`positions`|integer|float32",
        lambda p: p.rope_freqs(HEADS, TABLE, positions=ones(5)),
    ),
    (ValueError, "`positions`|(2, 5)|(4,)", lambda p: p.rope(HEADS, np.arange(4), ones(4))),
    (
        ValueError,
        "`positions`|0 to 4|1 to 5",
        lambda p: p.rope_freqs(HEADS, TABLE, positions=POSITIONS + 1),
    ),
    (
        ValueError,
        "`positions`|int32|4294967296",
        lambda p: p.rope(HEADS, POSITIONS + 2**32, ones(4)),
    ),
    (
        ValueError,
        "`scaling`|`rope_type`",
        lambda p: p.rope_inv_freq(8, scaling={"rope_type": None, "factor": 4}),
    ),
    (ValueError, "`inv_freq`|half|5", lambda p: p.rope(HEADS, POSITIONS, ones(5))),
    (ValueError, "`layout`|'bshd'|'hd'", lambda p: p.rope_freqs(HEADS, TABLE, layout="hd")),
    (ValueError, "`x`|four axes|(5, 8)", lambda p: p.rope_freqs(TABLE, TABLE)),
    (
        ValueError,
        "`cu_seqlens`|never fall|[0 4 3]",
        lambda p: p.rope_thd(PACKED, np.array([0, 4, 3]), TABLE),
    ),
    (
        ValueError,
        "`cu_seqlens`|8 tokens|[0 4 9]",
        lambda p: p.rope_thd(PACKED, np.array([0, 4, 9]), TABLE),
    ),
    (ValueError, "`freqs`|longest|6|has 5", lambda p: p.rope_thd(PACKED, np.array([0, 6]), TABLE)),
    (
        ValueError,
        "rope_type|'yarn'|'spiral'",
        lambda p: p.rope_inv_freq(8, scaling={"type": "spiral"}),
    ),
    (ValueError, "`qkv`|2 + 2 * 1 = 4|has 3", lambda p: qkv(p, num_heads=2)),
    (ValueError, "`num_kv_heads`|at least 1|0", lambda p: qkv(p, num_heads=3, num_kv_heads=0)),
    (TypeError, "`num_heads`|an int|1.0", lambda p: qkv(p, num_heads=1.0)),
    (ValueError, "`k_weight`|(8,)|(1, 1, 3, 8)", lambda p: qkv(p, k_weight=ones(1, 1, 3, 8))),
    (ValueError, "`cos`|same for all heads|(1, 5, 3, 8)", lambda p: qkv(p, table=HEADS[:1])),
    (ValueError, "`rotary_start`|0 to 6|got 8", lambda p: qkv(p, rotary_start=8)),
    (ValueError, "`rotary_start`|0 to 6|got -4", lambda p: qkv(p, rotary_start=-4)),
    (ValueError, "`cos`|the 4 channels|`rotary_start=4`|got 8", lambda p: qkv(p, rotary_start=4)),
    (
        ValueError,
        "`inv_freq`|the 2 channels|`rotary_start=6`|got 2",
        lambda p: p.rope(HEADS, POSITIONS, ones(2), rotary_start=6),
    ),
    (
        TypeError,
        "`freqs`|complex64|rope_cached(x, f.real, f.imag, interleaved=True)|rotary_dim=8",
        lambda p: p.rope_freqs(HEADS, ones(5, 4, dtype=np.complex64)),
    ),
    (ValueError, "`base`|100|10", lambda p: p.rope_inv_freq(8, 10, {"rope_theta": 100})),
    (
        ValueError,
        "`scaling`|'full', 'sliding'",
        lambda p: p.rope_inv_freq(8, scaling={"full": {}, "sliding": {}}),
    ),
    (ValueError, "`scaling`|'factor'", lambda p: p.rope_inv_freq(8, scaling={"type": "linear"})),
    (ValueError, "`weight`|(8,)|(2,)", lambda p: p.batch_norm(X, ones(2))),
    (ValueError, "`var`|(8,)|(1,)", lambda p: p.batch_norm_inference(X, ones(8), ones(1))),
    (ValueError, "`x`|rank 2|(8,)", lambda p: p.batch_norm(ones(8))),
    (ValueError, "`axis`|-3 to 2|-4", lambda p: p.batch_norm(X, axis=-4)),
    (ValueError, "`residual`|(2, 2, 8)|(8,)", lambda p: p.batch_norm(X, residual=ones(8))),
    (TypeError, "`axis`|an int, but|None", lambda p: p.batch_norm(X, axis=None)),
    (TypeError, "`axis_index_groups`|lists of ints|[0, 1]", lambda p: in_groups(p, [0, 1])),
    (ValueError, "`axis_index_groups`|0 to 1 once|(2,)", lambda p: in_groups(p, [[0], [2]])),
    (ValueError, "`activation`|'relu'|'tanh'", lambda p: p.batch_norm(X, activation="tanh")),
    (ValueError, "`num_groups`|8 channels|got 3|axis=1", lambda p: p.group_norm(X, num_groups=3)),
    (ValueError, "`num_groups`|positive|got 0", lambda p: p.group_norm(X, num_groups=0)),
    (TypeError, "`num_groups`|an int|None", lambda p: p.group_norm(X, num_groups=None)),
    (ValueError, "`weight`|(8,)|(2, 1, 8)|(4,)", lambda p: p.group_norm(X, ones(4), num_groups=4)),
    (ValueError, "`bias`|(2, 1, 8)|(2, 2, 8)", lambda p: p.instance_norm(X, bias=X)),
    (ValueError, "`pre_bias`|pre_bias[:, None, :]", lambda p: p.instance_norm(X, pre_bias=X[:, 0])),
    (ValueError, "`axis`|the batch|x[None]", lambda p: p.instance_norm(X, axis=-3)),
]


@pytest.mark.parametrize("package", [pallasnorm, pallasnorm.reference], ids=["ops", "reference"])
@pytest.mark.parametrize(("error", "parts", "call"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_input(error, parts, call, package):
    with pytest.raises(error, match=".*".join(map(re.escape, parts.split("|")))):
        jax.eval_shape(lambda: call(package))


# Calls that may be meant, and so go through: the parts of the warning, and the call.
DOUBTFUL_CALLS = {
    "`interleaved`|'false'|counts as True": lambda: pallasnorm.rope_freqs(
        HEADS, TABLE, interleaved="false"
    ),
    "`interleaved`|'no'": lambda: pallasnorm.rope_tables(POSITIONS, ones(4), interleaved="no"),
    "`cos` has 5 rows|heads|3 positions|`layout`": lambda: pallasnorm.rope_cached(
        ones(2, 3, 5, 8), TABLE, TABLE
    ),
    "`freqs` has 5 rows|samples|`layout`": lambda: pallasnorm.rope_freqs(
        ones(5, 2, 3, 8), ones(1, 5, 1, 8)
    ),
    "`sin`|two halves|`interleaved=True`": lambda: pallasnorm.rope_cached(
        HEADS, *IN_HALVES, interleaved=True
    ),
    "`freqs`|neighbouring|`interleaved=False`": lambda: pallasnorm.rope_freqs(HEADS, IN_PAIRS[0]),
    "`return_stats`|'false'": lambda: pallasnorm.rms_norm(X, return_stats="false"),
    "`axis_index_groups=[[0]]`|`axis_name`": lambda: pallasnorm.batch_norm(
        X, axis_index_groups=[[0]]
    ),
}


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize("parts", DOUBTFUL_CALLS)
def test_doubtful_input(parts):
    pattern = ".*".join(map(re.escape, parts.split("|")))
    with pytest.warns(pallasnorm.PallasnormWarning, match=pattern) as caught:
        jax.eval_shape(DOUBTFUL_CALLS[parts])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flag", [1, np.True_, np.array(True)])
def test_other_spellings_of_true_are_quiet(flag):
    assert len(jax.eval_shape(lambda: pallasnorm.rms_norm(X, return_stats=flag))) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("fresh_warnings")
def test_tables_that_fit_their_call_are_quiet():
    def calls():
        return [
            pallasnorm.rope_cached(HEADS, *IN_HALVES),
            pallasnorm.rope_cached(HEADS[:, :2], *(t[:4] for t in IN_HALVES)),
            pallasnorm.rope_cached(HEADS, *IN_PAIRS, interleaved=True),
            pallasnorm.rope_cached(ones(2, 3, 5, 8), *IN_HALVES, layout="bhsd"),
            pallasnorm.rope_cached(ones(2, 3, 5, 8), *IN_HALVES, positions=np.arange(3)),
        ]

    assert len(jax.eval_shape(calls)) == 5
