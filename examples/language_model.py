"""Trains a small Flax language model twice from one seed: as it is, and under `pallasnorm.fuse`.

The text is Python's own reference manual, byte by byte. The model knows nothing of pallasnorm.
"""

import dataclasses
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import pallasnorm
from examples import command_line


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    tokens: int
    batch: int
    dtype: Any


GPU_SIZE = Size(layers=4, width=512, tokens=256, batch=32, dtype=jnp.bfloat16)
CPU_SIZE = Size(layers=2, width=96, tokens=64, batch=12, dtype=jnp.float32)


class LanguageModel(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        width, dtype = self.size.width, self.size.dtype
        # A product and not a lookup, whose gradient would be a slow scatter onto few rows.
        x = nn.Dense(width, dtype=dtype)(nn.one_hot(text, 256, dtype=dtype))
        x += self.param("positions", nn.initializers.normal(0.05), (1, *x.shape[1:])).astype(dtype)
        for _ in range(self.size.layers):
            y = nn.Dense(3 * width, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x))
            q, k, v = jnp.split(y.reshape(*text.shape, -1, 32), 3, axis=2)
            y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += nn.Dense(width, dtype=dtype)(y.reshape(x.shape))
            y = nn.Dense(4 * width, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x))
            x += nn.Dense(width, dtype=dtype)(nn.gelu(y))
        return nn.Dense(256, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))


@dataclasses.dataclass(frozen=True)
class Run:
    losses: np.ndarray
    step_seconds: float
    on_kernels: bool
    report: pallasnorm.Report


def train(size: Size, steps: int, *, fused: bool) -> Run:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(text) - size.tokens, size=(steps, size.batch, 1))
    batches = text[starts + np.arange(size.tokens + 1)]
    model = LanguageModel(size)
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 10, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, batch[:, :-1]), jnp.float32)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]))

    objective = pallasnorm.fuse(loss_of) if fused else loss_of  # The one line that differs.

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(objective)(params, batch)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
    state = optimiser.init(params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0]).compile()
    losses, seconds = [], []
    for i in (progress := trange(steps, desc="with fuse" if fused else "plain    ")):
        start = time.perf_counter()
        params, state, loss = compiled(params, state, batches[i])
        losses.append(float(loss))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    on_kernels = "mosaic_gpu" in str(compiled.as_text())
    # A batch as small as the CPU's would stay on XLA, so the report takes a GPU's count of tokens.
    samples = GPU_SIZE.batch * GPU_SIZE.tokens // size.tokens
    report = pallasnorm.explain(objective, params, np.zeros((samples, size.tokens + 1), np.int32))
    return Run(np.array(losses), statistics.median(seconds), on_kernels, report)


def main(arguments: list[str] | None = None) -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--steps", type=command_line.at_least(1), default=300, help="of training")
    steps = parser.parse_args(arguments).steps
    size = GPU_SIZE if jax.default_backend() == "gpu" else CPU_SIZE
    runs = {"plain": train(size, steps, fused=False), "fused": train(size, steps, fused=True)}

    print(f"\nWhat `fuse` does with this model on an NVIDIA GPU:\n{runs['fused'].report}")
    print(f"\nOn {jax.devices()[0].device_kind}:")
    for name, run in runs.items():
        losses = f"{run.losses[0]:.4f} -> {run.losses[-10:].mean():.4f}"
        print(f"  {name}  loss {losses}   {1e3 * run.step_seconds:.2f} ms a step")
    if runs["fused"].on_kernels:
        print("pallasnorm ran its Pallas kernels.")
    else:
        print("`fuse` left the model as it is: the kernels need an NVIDIA GPU, Ampere or later.")


if __name__ == "__main__":
    main()
