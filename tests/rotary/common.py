import functools

import numpy as np

import pallasnorm
from tests.support import oracle
from tests.support.checks import F32, assert_close, normal, run_with_gradients

LAYOUTS = ["bshd", "sbhd", "bhsd"]


def relayout(array, have, want):
    return np.einsum(f"{have}->{want}", array)


def check(
    function, x, cos, sin, implementation, *, weight=None, layout="bshd", out_layout=None, **pairs
):
    """`x`, `cos`, `sin` and `weight` are in bshd. `function` gets x and the weight in `layout`."""
    arrays = {"x": relayout(x, "bshd", layout)}
    normed, pull_norm = x, None
    if weight is not None:
        arrays["weight"] = weight if weight.ndim == 1 else relayout(weight, "bshd", layout)
        results, pull_norm = oracle.row_norm(
            {"x": x, "weight": weight}, centred=False, weight_offset=1
        )
        normed = results["y"]
    function = functools.partial(function, implementation=implementation)
    y, d_y, gradients = run_with_gradients(function, arrays, implementation=implementation)

    expected, pull = oracle.rotate(normed, cos, sin, **pairs)
    assert y.dtype == x.dtype
    assert_close(relayout(y, out_layout or layout, "bshd"), expected, "y")
    d_normed = pull(relayout(d_y, out_layout or layout, "bshd"))
    for name, gradient in (pull_norm(d_normed) if pull_norm else {"x": d_normed}).items():
        ours = gradients[name]
        assert_close(relayout(ours, layout, "bshd") if ours.ndim > 1 else ours, gradient, name)


def check_cached(
    implementation,
    shape,
    dtype=F32,
    *,
    table=F32,
    half=False,
    batched=False,
    weight=None,
    **options,
):
    """Random tables, so that their halves differ."""
    b, s, _, d = shape
    rotary_dim = options.setdefault("rotary_dim", d - options.get("rotary_start", 0))
    size = (b if batched else 1, s, 1, rotary_dim // 2 if half else rotary_dim)
    cos, sin = normal("cos", size, table), normal("sin", size, table)
    tables = (
        {"cos": cos[:, :, 0], "sin": sin[:, :, 0]}
        if batched
        else {"cos": cos[0, :, 0], "sin": sin[0, :, 0]}
    )
    function = functools.partial(pallasnorm.rope_cached, **tables, **options)
    if weight is not None:
        function = functools.partial(pallasnorm.rms_norm_rope, weight_offset=1, **tables, **options)
        weight = normal("weight", weight, dtype)
    check(
        function,
        normal("x", shape, dtype),
        cos,
        sin,
        implementation,
        weight=weight,
        **options | {"rotary_dim": rotary_dim},
    )
