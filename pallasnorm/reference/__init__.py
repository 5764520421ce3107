"""The ops in plain `jax.numpy`: what `implementation="xla"` runs, and what the kernels must equal.

Each function has the name and the arguments of its op, less `implementation`.
"""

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
    "layer_norm",
    "rms_norm",
]
