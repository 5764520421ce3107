"""Three small models, each in three variants: on Flax's layers, on ours, and with no norms.

`without` keeps the adds, gates and ReLUs, so it shows about the most that a kernel can gain.
"""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import pallasnorm
from pallasnorm import flax_layers

type Variant = Literal["xla", "pallasnorm", "without"]

DTYPE = jnp.bfloat16


def _dense(features: int, x: jax.Array) -> jax.Array:
    return nn.Dense(features, use_bias=False, dtype=DTYPE)(x)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool) -> jax.Array:
    fast: Any = "cudnn" if jax.default_backend() == "gpu" and q.shape[1] > 1 else None
    heads = jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=fast)
    return heads.reshape(*q.shape[:2], -1)


class Decoder(nn.Module):
    """Qwen3's block: RMSNorm, QK-norm, RoPE and SwiGLU."""

    variant: Variant
    layers: int = 4
    width: int = 1024

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        angles = np.outer(np.arange(x.shape[1]), 1e4 ** (-np.arange(64) / 64)).astype(np.float32)
        tables = np.cos(angles), np.sin(angles)
        h = None
        for i in range(self.layers):
            y, h = self._norm(f"attention_norm_{i}", x, h)
            q, k, v = (_dense(n * 128, y).reshape(*y.shape[:2], n, 128) for n in (16, 8, 8))
            q, k = self._turn(f"q_norm_{i}", q, *tables), self._turn(f"k_norm_{i}", k, *tables)
            y, h = self._norm(f"mlp_norm_{i}", _dense(self.width, _attend(q, k, v, causal=True)), h)
            x = _dense(self.width, nn.silu(_dense(3 * self.width, y)) * _dense(3 * self.width, y))
        return self._norm("final_norm", x, h)[0]

    def _norm(self, name: str, x: jax.Array, h: jax.Array | None) -> Any:
        if self.variant == "pallasnorm" and h is not None:
            return flax_layers.RMSNorm(dtype=DTYPE, name=name)(x, residual=h)
        h = x if h is None else h + x
        if self.variant == "without":
            return h, h
        return (nn if self.variant == "xla" else flax_layers).RMSNorm(dtype=DTYPE, name=name)(h), h

    def _turn(self, name: str, x: jax.Array, cos: np.ndarray, sin: np.ndarray) -> jax.Array:
        if self.variant == "without":
            return x
        weight = self.param(name, nn.initializers.ones, (128,))
        if self.variant == "pallasnorm":
            return pallasnorm.rms_norm_rope(x, weight, cos, sin, rotary_dim=128)
        norm = nn.RMSNorm(dtype=DTYPE, parent=None)
        a, b = jnp.split(jnp.asarray(norm.apply({"params": {"scale": weight}}, x)), 2, axis=-1)
        cos, sin = cos[None, :, None], sin[None, :, None]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(DTYPE)


class DiT(nn.Module):
    """Blocks of DiT-XL."""

    variant: Variant
    layers: int = 4
    width: int = 1152

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conditioning, h, gate = nn.silu(x[:, :1]), None, None
        for _ in range(self.layers):
            modulators = jnp.split(_dense(6 * self.width, conditioning), 6, axis=-1)
            y, h = self._norm(x, h, gate, *modulators[:2])
            q, k, v = (_dense(self.width, y).reshape(*y.shape[:2], 16, -1) for _ in "qkv")
            x = _dense(self.width, _attend(q, k, v, causal=False))
            y, h = self._norm(x, h, modulators[2], *modulators[3:5])
            x, gate = _dense(self.width, nn.gelu(_dense(4 * self.width, y))), modulators[5]
        shift, scale = jnp.split(_dense(2 * self.width, conditioning), 2, axis=-1)
        return self._norm(x, h, gate, shift, scale)[0]

    def _norm(self, x: jax.Array, h: Any, gate: Any, shift: jax.Array, scale: jax.Array) -> Any:
        if self.variant == "pallasnorm":
            if h is None:
                return pallasnorm.ada_layer_norm(x, scale, shift, scale_offset=1), x
            return pallasnorm.add_layer_norm(x, h, scale, shift, gate=gate, weight_offset=1)
        h = x if h is None else h + gate * x
        if self.variant == "without":
            return h, h
        norm = nn.LayerNorm(use_bias=False, use_scale=False, dtype=DTYPE)
        return (1 + scale) * norm(h) + shift, h


class ResNet(nn.Module):
    """Two bottlenecks from each stage of ResNet-50, from 56 × 56 × 64."""

    variant: Variant

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stage, width in enumerate((64, 128, 256, 512)):
            for block in range(2):
                stride = 2 if stage and not block else 1
                shortcut = x if block else self._layer(x, 4 * width, 1, stride, relu=False)
                y = self._layer(self._layer(x, width, 1, 1), width, 3, stride)
                x = self._layer(y, 4 * width, 1, 1, residual=shortcut)
        return x

    def _layer(
        self,
        x: jax.Array,
        width: int,
        size: int,
        stride: int,
        *,
        relu: bool = True,
        residual: Any = None,
    ) -> Any:
        x = nn.Conv(width, (size, size), stride, use_bias=False, dtype=DTYPE)(x)
        if self.variant == "pallasnorm":
            norm = flax_layers.BatchNorm(False, dtype=DTYPE, activation="relu" if relu else None)
            return norm(x, residual=residual)
        if self.variant == "xla":
            x = nn.BatchNorm(False, dtype=DTYPE)(x)
        x = x if residual is None else x + residual
        return nn.relu(x) if relu else x


class Chain(nn.Module):
    """Norms in a row: what a launch costs. In a model, matrix products would keep them apart."""

    variant: Variant

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(50):
            x = (nn if self.variant == "xla" else flax_layers).RMSNorm(dtype=DTYPE)(x)
            x = jax.lax.optimization_barrier(x)
        return x
