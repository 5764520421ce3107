"""The ops in plain `jax.numpy`: what `implementation="xla"` runs, and what the kernels must equal.

Each function has the name and the arguments of its op, less `implementation`.
"""

from pallasnorm.reference._batch_norm import batch_norm, batch_norm_inference
from pallasnorm.reference._frequencies import rope_inv_freq, rope_tables
from pallasnorm.reference._rotary import rms_norm_rope, rope, rope_cached, rope_freqs, rope_thd
from pallasnorm.reference._row_norm import (
    ada_layer_norm,
    ada_layer_norm_zero,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
)

__all__ = [
    "ada_layer_norm",
    "ada_layer_norm_zero",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_inference",
    "layer_norm",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "rope_cached",
    "rope_freqs",
    "rope_inv_freq",
    "rope_tables",
    "rope_thd",
]
