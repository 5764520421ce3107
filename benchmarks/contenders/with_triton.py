"""The plain Triton norm that a JAX user might write, through `jax-triton`: a row to a program."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl

from benchmarks.cases import EPSILON, Case

# Importing jax-triton blanks this, which breaks Triton for the PyTorch contenders.
if not os.environ.get("TRITON_CACHE_DIR"):
    os.environ.pop("TRITON_CACHE_DIR", None)


@triton.jit
def _normalised(x, inside, width: tl.constexpr, centred: tl.constexpr, epsilon: tl.constexpr):
    if centred:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x) / width + epsilon)
    return x * rstd, rstd


@triton.jit
def _forward(
    x_ptr,
    w_ptr,
    b_ptr,
    y_ptr,
    width: tl.constexpr,
    block: tl.constexpr,
    centred: tl.constexpr,
    epsilon: tl.constexpr,
):
    columns = tl.arange(0, block)
    inside, at = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    unit, _ = _normalised(x, inside, width, centred, epsilon)
    y = unit * tl.load(w_ptr + columns, inside, 0.0).to(tl.float32)
    if centred:
        y += tl.load(b_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(y_ptr + at, y, inside)


@triton.jit
def _backward(
    x_ptr,
    w_ptr,
    dy_ptr,
    dx_ptr,
    dw_ptr,
    db_ptr,
    rows: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    centred: tl.constexpr,
    epsilon: tl.constexpr,
):
    columns = tl.arange(0, block)
    inside = columns < width
    weight = tl.load(w_ptr + columns, inside, 0.0).to(tl.float32)
    dw = tl.zeros((block,), tl.float32)
    db = tl.zeros((block,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * width + columns
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
        unit, rstd = _normalised(x, inside, width, centred, epsilon)
        g = dy * weight
        dx = g - unit * (tl.sum(g * unit) / width)
        if centred:
            dx -= tl.sum(g) / width
            db += dy
        dw += dy * unit
        tl.store(dx_ptr + at, dx * rstd, inside)
    tl.store(dw_ptr + tl.program_id(0) * width + columns, dw, inside)
    if centred:
        tl.store(db_ptr + tl.program_id(0) * width + columns, db, inside)


def build(case: Case) -> Callable[..., Any] | None:
    if case.op not in ("rms", "ln"):
        return None
    rows, width = case.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    call = functools.partial(
        jax_triton.triton_call,
        num_warps=warps,
        width=width,
        block=block,
        centred=case.op == "ln",
        epsilon=EPSILON,
    )

    @jax.custom_vjp
    def norm(x: Any, *affine: Any) -> Any:
        y = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return call(x, affine[0], affine[-1], kernel=_forward, out_shape=y, grid=rows)

    def backward(saved: Any, d_y: Any) -> Any:
        x, *affine = saved
        programs = min(rows, jax.devices()[0].core_count * 16 // warps)
        partial = jax.ShapeDtypeStruct((programs, width), jnp.float32)
        types = jax.ShapeDtypeStruct(x.shape, x.dtype), partial, partial
        d_x, *sums = call(
            x, affine[0], d_y, kernel=_backward, out_shape=types, grid=programs, rows=rows
        )
        return d_x, *(part.sum(0).astype(p.dtype) for part, p in zip(sums, affine, strict=False))

    norm.defvjp(lambda *operands: (norm(*operands), operands), backward)
    return lambda _, *operands: norm(*operands)
