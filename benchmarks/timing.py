"""One clock for every contender: the summed CUPTI durations of the kernels that a call launches."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

CALLS = 15
L2_BYTES = 50 << 20


def median_microseconds(call: Callable[[Any], Any], inputs: Sequence[Any]) -> float:
    """`call` returns once the GPU is done. It gets each of `inputs` in turn."""
    # The public wrapper would put `call` under `jax.jit`. The tracer itself sees PyTorch too.
    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext
    for arguments in inputs:  # This warms up, and leaves in L2 only those that come last.
        call(arguments)
    cupti._cupti_init()
    try:
        for i in range(CALLS):
            call(inputs[i % len(inputs)])
    finally:
        durations = [milliseconds for _, milliseconds in cupti._cupti_get_timings(False)]
    kernels, extra = divmod(len(durations), CALLS)
    if extra or not kernels:
        raise RuntimeError(f"{CALLS} calls launched {len(durations)} kernels.")
    starts = range(0, len(durations), kernels)
    return 1e3 * statistics.median(sum(durations[i : i + kernels]) for i in starts)


def roof() -> float:
    """Bytes read and written each microsecond by an elementwise pass over 1 GiB."""
    x = jax.random.normal(jax.random.key(0), (1 << 28,), jnp.float32)
    negate = jax.jit(jnp.negative)
    return 2 * x.nbytes / median_microseconds(lambda x: negate(x).block_until_ready(), [x])
