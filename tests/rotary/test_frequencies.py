"""The frequencies of each rope type, and rotated values, against the `transformers` library."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasnorm
from pallasnorm.flax_layers import RotaryEmbedding
from tests.support.checks import normal

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 32).tolist(),
    "long_factor": np.linspace(1.5, 40, 32).tolist(),
    "original_max_position_embeddings": 2048,
}
LENGTHS = {"seq_len": 100, "max_position_embeddings": 8192}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 2048,
    },
    "yarn": YARN,
    "yarn as in gpt-oss": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    "yarn as in DeepSeek": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    "yarn with its own scale": YARN | {"attention_factor": 1.5},
    "yarn with None and 0": YARN | {"truncate": None, "beta_fast": 0, "beta_slow": 0},
    "yarn with no factor": YARN | {"factor": None},
    "yarn with no original length": {"rope_type": "yarn", "factor": 4.0},
    "dynamic": DYNAMIC,
    "longrope": LONGROPE,
    "longrope with a factor": LONGROPE | {"factor": 16.0},
    "longrope with its own scale": LONGROPE | {"attention_factor": 1.5},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    "proportional at rest": {"rope_type": "proportional", "partial_rotary_factor": 0.0},
}
TYPES = ["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]

pytestmark = [
    pytest.mark.usefixtures("fresh_warnings"),
    pytest.mark.filterwarnings("error::pallasnorm.PallasnormWarning"),
]


def pattern(parts):
    return ".*".join(map(re.escape, parts.split("|")))


def without(scaling, key):
    return {k: v for k, v in scaling.items() if k != key}


@pytest.mark.pytorch
@pytest.mark.parametrize("name", SCALINGS)
def test_against_transformers(name):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    scaling = SCALINGS[name] | {"rope_theta": 500000.0}
    config = llama.LlamaConfig(
        head_dim=64, max_position_embeddings=8192, rope_parameters=dict(scaling)
    )
    theirs = llama.LlamaRotaryEmbedding(config)
    inv_freq, scale = pallasnorm.rope_inv_freq(64, scaling=scaling, **LENGTHS)
    np.testing.assert_allclose(inv_freq, theirs.inv_freq, rtol=2e-6)
    assert scale == pytest.approx(theirs.attention_scaling)

    q, positions = normal("q", (1, 3, 5, 64)), np.array([[0, 1, 2, 30, 99]])
    tables = theirs(torch.tensor(q), torch.tensor(positions))
    expected, _ = llama.apply_rotary_pos_emb(torch.tensor(q), torch.tensor(q), *tables)
    np.testing.assert_allclose(
        pallasnorm.rope_tables(positions, inv_freq, scale=scale), tables, atol=5e-5
    )
    np.testing.assert_allclose(
        pallasnorm.rope(q, positions, inv_freq, scale=scale, layout="bhsd"), expected, atol=2e-4
    )


def test_base_and_partial_rotation():
    np.testing.assert_allclose(pallasnorm.rope_inv_freq(4)[0], [1, 0.01])
    scaling = {"type": "linear", "factor": 2, "partial_rotary_factor": 0.25}
    np.testing.assert_allclose(pallasnorm.rope_inv_freq(16, 100, scaling)[0], [0.5, 0.05])


@pytest.mark.pytorch
def test_every_type_of_transformers_is_compared():
    pytest.importorskip("torch")
    utils = pytest.importorskip("transformers.modeling_rope_utils")
    assert set(utils.ROPE_INIT_FUNCTIONS) <= {scaling["rope_type"] for scaling in SCALINGS.values()}


@pytest.mark.pytorch
@pytest.mark.parametrize(
    "scaling",
    [
        DYNAMIC,
        LONGROPE,
        *(SCALINGS[k] | {"partial_rotary_factor": 0.3} for k in ("linear", "dynamic", "llama3")),
    ],
    ids=["dynamic", "longrope", "odd linear", "odd dynamic", "odd llama3"],
)
def test_lengths_and_odd_sizes_against_transformers(scaling):
    pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    scaling = scaling | {"rope_theta": 500000.0}
    config = llama.LlamaConfig(
        head_dim=64, max_position_embeddings=8192, rope_parameters=dict(scaling)
    )
    for n in 2048, 2049, 8192, 8193, 100_000:
        expected, _ = llama.ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, seq_len=n)
        inv_freq, _ = pallasnorm.rope_inv_freq(64, None, scaling, **LENGTHS | {"seq_len": n})
        np.testing.assert_allclose(inv_freq, expected, rtol=2e-6)


@pytest.mark.pytorch
def test_hunyuans_alpha_needs_no_length():
    pytest.importorskip("torch")
    model = pytest.importorskip("transformers.models.hunyuan_v1_dense.modeling_hunyuan_v1_dense")
    scaling = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 10000.0}
    config = model.HunYuanDenseV1Config(head_dim=64, rope_parameters=dict(scaling))
    expected = model.HunYuanDenseV1RotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(pallasnorm.rope_inv_freq(64, None, scaling)[0], expected, rtol=2e-6)


@pytest.mark.parametrize(("seq_len", "expected"), [(2048, 1.25), (2049, 1.5)])
def test_a_scale_for_each_list_of_longrope(seq_len, expected):
    scaling = LONGROPE | {"short_mscale": 1.25, "long_mscale": 1.5}
    assert pallasnorm.rope_inv_freq(64, None, scaling, seq_len=seq_len)[1] == expected


@pytest.mark.parametrize(
    ("old", "name"),
    [
        ({"type": "mrope", "mrope_section": [8, 12, 12], "mrope_interleaved": True}, "default"),
        ({"mrope_section": [8, 12, 12], "interleaved": True, "truncate": None}, "default"),
        ({"type": "su"}, "longrope"),
        ({"type": "yarn"}, "longrope"),
        ({"type": "deepseek_yarn"}, "yarn"),
        ({"type": "xdrope", "xdrope_section": [8, 8, 8, 8]}, "dynamic"),
    ],
)
def test_the_names_and_keys_of_real_configs(old, name):
    scaling = without(SCALINGS[name], "rope_type") | old | {"max_position_embeddings": 8192}
    inv_freq, scale = pallasnorm.rope_inv_freq(64, None, scaling, seq_len=9000)
    expected = pallasnorm.rope_inv_freq(64, None, SCALINGS[name], **LENGTHS | {"seq_len": 9000})
    np.testing.assert_array_equal(inv_freq, expected[0])
    assert scale == expected[1]


def test_known_values_are_rounded_once_even_under_jit():
    expected = (1e6 ** (-np.arange(0, 96, 2) / 96)).astype(np.float32)
    base = jnp.asarray(1e6)
    np.testing.assert_array_equal(
        jax.jit(lambda: pallasnorm.rope_inv_freq(96, base)[0])(), expected
    )


def test_yarn_with_an_odd_size():
    # The ramp runs from pair 0 to pair 2, and the exponents are in fifths.
    scaling = YARN | {"partial_rotary_factor": 0.5, "beta_fast": 100}
    expected = 1e4 ** -np.array([0, 0.4, 0.8]) * [1, 0.625, 0.25]
    np.testing.assert_allclose(pallasnorm.rope_inv_freq(10, 1e4, scaling)[0], expected, rtol=1e-7)


def test_a_layer_keeps_a_truncate_of_none():
    x = normal("x", (1, 3, 1, 64))
    none, false, true = (
        RotaryEmbedding(scaling=YARN | {"truncate": value}).apply({}, x)
        for value in (None, False, True)
    )
    np.testing.assert_array_equal(none, false)
    assert np.abs(none - true).max() > 1e-3


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("name", [*TYPES, "yarn as in gpt-oss", "axial"])
def test_a_traced_base_and_length_in_a_scan(name):
    scaling = SCALINGS.get(name, {"rope_type": name})
    bases, lengths = np.array([10_000, 500_000, 1_000_000]), np.array([2048, 2049, 50_000])

    def frequencies(base, seq_len):
        return pallasnorm.rope_inv_freq(64, base, scaling, **LENGTHS | {"seq_len": seq_len})[0]

    expected = list(map(frequencies, bases, lengths))
    traced = jax.lax.map(lambda pair: frequencies(*pair), (bases, lengths))
    assert traced.dtype == np.float32
    np.testing.assert_allclose(traced, expected, rtol=2e-6)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_a_traced_length_within_the_context_changes_no_bit(scaling):
    def frequencies(seq_len):
        return pallasnorm.rope_inv_freq(64, 1e6, scaling, **LENGTHS | {"seq_len": seq_len})[0]

    np.testing.assert_array_equal(jax.jit(frequencies)(2048), frequencies(2048))


def test_the_gradient_of_a_traced_rope_theta():
    gradient = jax.grad(lambda b: pallasnorm.rope_inv_freq(4, None, {"rope_theta": b})[0].sum())
    assert gradient(100.0) == pytest.approx(-0.5 * 100**-1.5)


def call(scaling=None, dim=64, base=None, **options):
    return lambda: pallasnorm.rope_inv_freq(dim, base, scaling, **options)


def traced(name, value, scaling=None):
    return lambda: jax.eval_shape(lambda v: call(scaling, **{name: v})(), value)


DOUBTFUL_CALLS = {
    "'default'|not use: ['theta']|'rope_theta'": call({"theta": 1e6}),
    "'yarn'|not use: ['attn_factor', 'beta']": call(YARN | {"attn_factor": 1.0, "beta": 2}),
    "not use: ['factor']": call({"rope_type": "default", "factor": 2.0}),
    "not use: ['interleaved']": call({"interleaved": True}),
    "'llama3'|'rope_theta'|`base`|10000": call(SCALINGS["llama3"]),
    "`base`|'rope_theta'|traced": traced("base", 10.0, {"rope_theta": 100.0}),
}


@pytest.mark.parametrize("parts", DOUBTFUL_CALLS)
def test_doubtful_input(parts):
    with pytest.warns(pallasnorm.PallasnormWarning, match=pattern(parts)) as caught:
        DOUBTFUL_CALLS[parts]()
    assert [warning.filename for warning in caught] == [__file__]


ORIGINAL = "original_max_position_embeddings"
TWO_SCALES = LONGROPE | {"short_mscale": 1.25, "long_mscale": 1.5}
BAD_CALLS = [
    (ValueError, "rope_type|'longrope'|got 'spiral'", call({"type": "spiral"})),
    (ValueError, "'dynamic'|`seq_len`|None", call(DYNAMIC, max_position_embeddings=8)),
    (ValueError, "'longrope'|`seq_len`|None", call(LONGROPE, max_position_embeddings=8)),
    (ValueError, "'dynamic'|`max_position_embeddings`|None", call(DYNAMIC, seq_len=8)),
    (ValueError, "'longrope'|`max_position_embeddings`|'factor'", call(LONGROPE, seq_len=8)),
    (ValueError, f"'yarn'|`max_position_embeddings`|'{ORIGINAL}'", call(without(YARN, ORIGINAL))),
    (ValueError, f"'{ORIGINAL}'|outside", call(without(LONGROPE, ORIGINAL), **LENGTHS)),
    (ValueError, "'short_factor'|16 pairs|has 32", call(LONGROPE, 32, **LENGTHS)),
    (ValueError, "'long_factor'][0]|positive|0", call(LONGROPE | {"long_factor": [0] * 32})),
    (TypeError, "'long_factor'|list|2.0", call(LONGROPE | {"long_factor": 2.0})),
    (ValueError, "`seq_len`|at least 0|-1", call(DYNAMIC, seq_len=-1)),
    (TypeError, "`seq_len`|1.25 or 1.5|traced", traced("seq_len", 8, TWO_SCALES)),
    (ValueError, "`base`|not be 1|'yarn'", call(YARN, base=1)),
    (ValueError, "'beta_fast'|positive|-1", call(YARN | {"beta_fast": -1})),
    (ValueError, "`base`|one number|(2,)|vmap", traced("base", np.ones(2))),
    (TypeError, "`base`|real|complex64", traced("base", 1j)),
    (ValueError, "partial_rotary_factor|7 channels|got 7", call({"partial_rotary_factor": 1}, 7)),
    (ValueError, "partial_rotary_factor|got 0", call({"partial_rotary_factor": 0})),
    (ValueError, "`dim`|multiple of 4|6", call({"rope_type": "axial"}, 6)),
]


@pytest.mark.parametrize(("error", "parts", "bad"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_input(error, parts, bad):
    with pytest.raises(error, match=pattern(parts)):
        bad()
