"""Pallas GPU kernels for normalisation in JAX, with fused backward passes."""

from pallasnorm import reference
from pallasnorm._types import Quantize, Stats
from pallasnorm.ops._implementation import use_implementation
from pallasnorm.ops._row_norm import (
    ada_layer_norm,
    ada_layer_norm_zero,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
)

__version__ = "0.1.0"

__all__ = [
    "Quantize",
    "Stats",
    "ada_layer_norm",
    "ada_layer_norm_zero",
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "reference",
    "rms_norm",
    "use_implementation",
]
