"""Flax linen layers on pallasnorm's ops. `pallasnorm.flax_layers.nnx` has the same for NNX."""

from pallasnorm.flax_layers import nnx
from pallasnorm.flax_layers._linen import (
    AdaLayerNorm,
    AdaLayerNormZero,
    BatchNorm,
    LayerNorm,
    RMSNorm,
    RotaryEmbedding,
)

__all__ = [
    "AdaLayerNorm",
    "AdaLayerNormZero",
    "BatchNorm",
    "LayerNorm",
    "RMSNorm",
    "RotaryEmbedding",
    "nnx",
]
