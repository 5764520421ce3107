"""Pallas GPU kernels for normalisation and rotary embeddings, with fused backward passes."""

from pallasnorm import reference
from pallasnorm._types import DynamicQuantize, Quantize, Quantized, Stats
from pallasnorm._warnings import PallasnormWarning
from pallasnorm.fusion._api import explain, fuse
from pallasnorm.fusion._report import Report, Site
from pallasnorm.ops._channel_norm.api import (
    batch_norm,
    batch_norm_inference,
    group_norm,
    instance_norm,
)
from pallasnorm.ops._implementation import use_implementation
from pallasnorm.ops._rotary.api import (
    qkv_rope,
    rms_norm_rope,
    rope,
    rope_cached,
    rope_freqs,
    rope_thd,
)
from pallasnorm.ops._rotary.frequencies import rope_inv_freq
from pallasnorm.ops._rotary.sections import rope_sections
from pallasnorm.ops._rotary.tables import rope_tables
from pallasnorm.ops._row_norm.api.modulated import (
    ada_layer_norm,
    ada_layer_norm_zero,
    gated_layer_norm,
    gated_rms_norm,
)
from pallasnorm.ops._row_norm.api.plain import l2_normalize, layer_norm, rms_norm
from pallasnorm.ops._row_norm.api.residual import (
    add_layer_norm,
    add_rms_norm,
    layer_norm_add,
    rms_norm_add,
    sandwich_rms_norm,
)

__version__ = "0.3.0"

__all__ = [
    "DynamicQuantize",
    "PallasnormWarning",
    "Quantize",
    "Quantized",
    "Report",
    "Site",
    "Stats",
    "ada_layer_norm",
    "ada_layer_norm_zero",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_inference",
    "explain",
    "fuse",
    "gated_layer_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "layer_norm_add",
    "qkv_rope",
    "reference",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_rope",
    "rope",
    "rope_cached",
    "rope_freqs",
    "rope_inv_freq",
    "rope_sections",
    "rope_tables",
    "rope_thd",
    "sandwich_rms_norm",
    "use_implementation",
]
