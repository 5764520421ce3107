"""ReLU's mask with one bit per value, as a `(words, rows)` int32 tile in shared memory."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasnorm.kernels._channel_norm.operands import WORD
from pallasnorm.kernels._common.warpgroup import Ref
from pallasnorm.kernels._matmul_norm.config import WGMMA_M

_TILE = plgpu.Layout.WGMMA


def store(signs_smem: Ref, y_smem: Ref) -> None:
    """Sets the bits of the positive values of a `(rows, channels)` tile.

    It reads y back with the rows along M, since a word's channels are then in just four threads.
    """
    y = plgpu.load(y_smem, layout=_TILE).astype(jnp.float32)
    bits = 1 << plgpu.broadcasted_iota(jnp.int32, (len(y), WORD), 1, layout=_TILE)
    for word in range(signs_smem.shape[0]):
        signs_smem[word] = jnp.where(y[:, word * WORD : (word + 1) * WORD] > 0, bits, 0).sum(1)


def load(signs_smem: Ref, start: int, channels: int) -> jax.Array:
    """A `(channels, rows)` fragment from channel `start`: 1 where the bit is set, and else 0."""
    rows = signs_smem.shape[1]
    channel = plgpu.broadcasted_iota(jnp.int32, (WGMMA_M, rows), 0, layout=_TILE)

    def broadcast(word: int) -> jax.Array:
        vector = plgpu.load(signs_smem.at[word], layout=_TILE.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, channel.shape, (1,)), _TILE)

    def unpack(first: int) -> jax.Array:
        word = jnp.where(channel < WORD, broadcast(first), broadcast(first + 1))
        return jnp.where(word & (1 << (channel & WORD - 1)) != 0, 1.0, 0.0)

    return jnp.concatenate([unpack(c // WORD) for c in range(start, start + channels, WGMMA_M)])
