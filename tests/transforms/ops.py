"""Every public op as `function(x, w)`: x has a batch, a sequence and a head axis; w is a vector."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallasnorm
from tests.support.checks import normal

B, S, H, D = 2, 4, 2, 8
X, W = normal("x", (B, S, H, D)), normal("w", (D,))
_TABLE = normal("table", (S, D))


@dataclasses.dataclass(frozen=True)
class Op:
    """`fused` says whether w's gradient comes from the backward kernel, and not from XLA."""

    call: Callable
    fused: bool = True

    def __call__(self, implementation):
        def function(x, w):
            with pallasnorm.use_implementation(implementation):
                return self.call(x, w)

        return function


def _table(w):
    return _TABLE * w[None]


def _packed(x, w):
    tokens = len(x) * x.shape[1]
    cu_seqlens = np.array([0, 3, 3, 7])
    return pallasnorm.rope_thd(x.reshape(tokens, *x.shape[2:]), cu_seqlens, _table(w)).reshape(
        x.shape
    )


def _qkv(x, w):
    """q is x, and k and v each have half as many heads."""
    qkv, count = jnp.concatenate([x, x * x], axis=2), x.shape[2]
    heads = {"num_heads": count, "num_kv_heads": count // 2}
    q, k, v = pallasnorm.qkv_rope(qkv, _TABLE, -_TABLE, q_weight=w, k_weight=W, **heads)
    return q * jnp.concatenate([k, v], axis=2)


def _strided_and_gated(x, w):
    """The heads are the inner axis."""
    x = x.swapaxes(2, 3)
    return pallasnorm.gated_layer_norm(x, x * x, w, axis=2).swapaxes(2, 3)


OPS = {
    "rms_norm": Op(pallasnorm.rms_norm),
    "layer_norm": Op(lambda x, w: pallasnorm.layer_norm(x, w, w)),
    "add_rms_norm": Op(lambda x, w: jnp.multiply(*pallasnorm.add_rms_norm(x, x * x, w))),
    "add_layer_norm": Op(lambda x, w: jnp.add(*pallasnorm.add_layer_norm(x, x, gate=w))),
    "ada_layer_norm": Op(
        lambda x, w: pallasnorm.ada_layer_norm(x, x[:, :1] * w[None, None, None], w)
    ),
    "ada_layer_norm_zero": Op(lambda x, w: pallasnorm.ada_layer_norm_zero(x, w, w, x)),
    "sandwich_rms_norm": Op(lambda x, w: jnp.add(*pallasnorm.sandwich_rms_norm(x, x * x, w, w))),
    "gated_layer_norm": Op(_strided_and_gated),
    "rope": Op(lambda x, w: pallasnorm.rope(x, np.arange(S), w[:4]), fused=False),
    "rope_freqs": Op(
        lambda x, w: pallasnorm.rope_freqs(x, _table(w), positions=np.arange(S)[::-1]), fused=False
    ),
    "rope_cached": Op(
        lambda x, w: pallasnorm.rope_cached(x, _table(w), _TABLE, out_layout="bhsd").swapaxes(1, 2),
        fused=False,
    ),
    "rope_thd": Op(_packed, fused=False),
    "rms_norm_rope": Op(lambda x, w: pallasnorm.rms_norm_rope(x, w, _TABLE, -_TABLE)),
    "qkv_rope": Op(_qkv),
    "batch_norm": Op(lambda x, w: pallasnorm.batch_norm(x, w, w, activation="silu")[0]),
    "batch_norm_inference": Op(lambda x, w: pallasnorm.batch_norm_inference(x, W, W * W + 1, w)),
    "group_norm": Op(lambda x, w: pallasnorm.group_norm(x, w, num_groups=2, pre_bias=w)),
}

EVERY_OP = [pytest.param(op, marks=[pytest.mark.oldest_jax] * (op == "rms_norm")) for op in OPS]


def loss_of(function):
    return lambda x, w: jnp.sin(function(x, w)).sum()


def grad_of(function):
    return jax.value_and_grad(loss_of(function), argnums=(0, 1))
