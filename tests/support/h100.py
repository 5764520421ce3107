"""Lowering and compiling for H100s that are not there."""

import functools
import re
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies


@functools.cache
def devices():
    """Eight of them. The description beside this file was read off a card."""
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs the CUDA 13 plugin")
    config = Path(__file__).with_name("h100_target.txt").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x8"
    ).devices


def kernel_names(function, *args):
    """The distinct kernels in `function`, lowered for CUDA."""
    text = (
        jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
    )
    return sorted(set(re.findall(r"(\w+_forward|\w+_backward|sum_partial_rows)/", text)))


def compile_for_one(function, *args):
    sharding = jax.sharding.make_single_device_sharding(devices()[0])
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*types).compile()


def with_gradients(function):
    """A forward and a backward pass, neither of which the compiler can drop."""

    def both(*args):
        results, pull = jax.vjp(function, *args)
        return results, pull(results)

    return both
