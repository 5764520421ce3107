"""Where a product joins its batch norm, what that saves, and what `explain` says where not."""

import dataclasses
import re

import jax
import pytest
from flax import linen as nn

import pallasnorm
from tests.fusion.common import remarks, saved_arrays
from tests.matmul_norm.common import JOINS, Unit, passes_in, with_gradients
from tests.support import h100
from tests.support.checks import F32

FIRST = Unit((128, 56, 56, 64), 256)
PAST_A_LIMIT = {
    "2 times as many channels": Unit(channels=48),
    "up to 128 input channels": Unit((8, 8, 8, 256), 1024),
    "one 16-bit dtype": Unit(dtype=F32),
    "rows are no multiple of 8": Unit((3, 5, 5, 32)),
    "of 16 channels": Unit(channels=72),
}


@pytest.mark.parametrize("reason", PAST_A_LIMIT)
def test_past_a_limit_the_norm_runs_alone(reason):
    unit = PAST_A_LIMIT[reason]
    with pallasnorm.use_implementation("pallas"):
        [site] = pallasnorm.explain(pallasnorm.fuse(unit), *unit.types()).sites
        assert not passes_in(with_gradients(pallasnorm.fuse(unit)), *unit.types())
    assert site.on_kernel
    assert reason in site.products[0]


@pytest.mark.parametrize(
    ("card", "batch", "depth", "channels", "words"),
    [
        ("9.0", 128, 64, 256, JOINS),
        ("9.0", 128, 24, 144, JOINS),
        ("9.0", 8, 64, 256, "L2 can hold it"),
        ("9.0", 256, 40, 80, "tile of 64 empty"),
        ("9.0", 128, 72, 144, "tile of 64 empty"),
        ("8.0", 128, 64, 256, "need a Hopper GPU"),
    ],
)
def test_the_default_depends_on_the_shape_and_the_card(
    card, batch, depth, channels, words, pretend_gpu
):
    pretend_gpu(card)
    unit = Unit((batch, 56, 56, depth), channels)
    [site] = pallasnorm.explain(pallasnorm.fuse(unit), *unit.types()).sites
    assert words in site.products[0]


def test_a_product_with_another_reader_stays():
    def function(p, x):
        z = x @ p["M"].astype(x.dtype)
        return nn.BatchNorm(False).init_with_output(jax.random.key(0), z)[0], z

    assert "has another use" in remarks(function, *Unit().types()[:2])


@pytest.mark.parametrize(
    "options", [{"kernel_size": (3, 3)}, {"padding": 1}, {"feature_group_count": 2}], ids=str
)
def test_other_convolutions_stay(options):
    conv = nn.Conv(128, **{"kernel_size": (1, 1), "dtype": "bfloat16"} | options)
    model, x = nn.Sequential([conv, nn.BatchNorm(False)]), Unit().types()[1]
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    assert JOINS not in remarks(lambda *a: model.apply(*a, mutable=True), variables, x)


def test_the_product_is_not_saved():
    unit = Unit(has_residual=False)
    with pallasnorm.use_implementation("pallas"):
        fused = pallasnorm.fuse(lambda *args: unit(*args)[0])
        saved = saved_arrays(fused, *unit.types())
        [site] = pallasnorm.explain(fused, *unit.types()).sites
    y = jax.eval_shape(fused, *unit.types())
    assert y.shape not in dict(saved)
    assert (site.kept_bytes, site.freed_bytes) == (0, 2 * y.size)


def test_the_mask_after_a_residual_is_saved_as_bits():
    unit = Unit()
    with pallasnorm.use_implementation("pallas"):
        saved = dict(saved_arrays(pallasnorm.fuse(lambda *args: unit(*args)[0]), *unit.types()))
    *rows, _ = unit.shape
    assert (unit.channels // 32, *rows) in saved
    assert (*rows, unit.channels) not in saved


COMMON = {
    "the first stage": FIRST,
    "the second stage": Unit((128, 28, 28, 128), 512),
    "a shortcut": dataclasses.replace(FIRST, activation=None, has_residual=False),
    "MobileNet's first": Unit((128, 112, 112, 16), 96, nn.relu6, has_residual=False),
    "MobileNet's widest": Unit((128, 14, 14, 96), 576, nn.relu6, has_residual=False),
    "a GELU": dataclasses.replace(FIRST, activation=nn.gelu, has_bias=True),
}


@pytest.mark.sample(1)
@pytest.mark.oldest_jax
@pytest.mark.parametrize("name", COMMON)
def test_common_shapes_do_not_spill(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    with pallasnorm.use_implementation("pallas"):
        step = h100.with_gradients(pallasnorm.fuse(COMMON[name]))
        h100.compile_for_one(step, *COMMON[name].types())
    reports = "".join(path.read_text() for path in tmp_path.glob("*matmul_norm*.ptxas"))
    assert set(re.findall(r"(\d+) bytes spill stores", reports)) == {"0"}
