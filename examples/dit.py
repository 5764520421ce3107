"""Trains a small DiT by flow matching on shapes that it draws, and saves a picture of samples."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

from examples import command_line
from pallasnorm.flax_layers import AdaLayerNorm, AdaLayerNormZero

SIDE, PATCH = 16, 4
SHAPES = ("disc", "ring", "bar", "cross")


def draw(key: jax.Array, labels: jax.Array) -> jax.Array:
    """Images in [-1, 1], each with its shape at a random place."""
    centres = jax.random.uniform(key, (2, len(labels), 1, 1), minval=5, maxval=SIDE - 6)
    y, x = jnp.abs(jnp.mgrid[:SIDE, :SIDE][:, None] - centres)
    radius = jnp.hypot(x, y)
    depths = jnp.stack(
        [4 - radius, 1.2 - abs(radius - 4), 1.7 - y, 1.2 - jnp.minimum(x, y)], axis=1
    )
    return jnp.tanh(2 * depths[jnp.arange(len(labels)), labels])


class DiT(nn.Module):
    width: int = 96
    layers: int = 3

    @nn.compact
    def __call__(self, images: jax.Array, times: jax.Array, labels: jax.Array) -> jax.Array:
        side = SIDE // PATCH
        patches = images.reshape(-1, side, PATCH, side, PATCH).swapaxes(2, 3)
        x = nn.Dense(self.width)(patches.reshape(-1, side**2, PATCH**2))
        x += self.param("positions", nn.initializers.normal(0.5), (1, *x.shape[1:]))
        waves = jnp.cos(times[:, None] * jnp.arange(16)[None] * 2)
        c = nn.Dense(self.width)(waves) + nn.Embed(len(SHAPES), self.width)(labels)

        # Each norm adds the gated branch before it to the stream h, and gives the next gate.
        h, gate = None, None
        for _ in range(self.layers):
            y, h, gate = AdaLayerNormZero()(x, c, residual=h, gate=gate)
            x = nn.MultiHeadAttention(num_heads=4)(y)
            y, h, gate = AdaLayerNormZero()(x, c, residual=h, gate=gate)
            x = nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(y)))
        y, _ = AdaLayerNorm()(x, c, residual=h, gate=gate)
        y = nn.Dense(PATCH**2, kernel_init=nn.initializers.zeros)(y)
        return y.reshape(patches.shape).swapaxes(2, 3).reshape(images.shape)


def train(model: DiT, steps: int, batch: int = 64) -> tuple[Any, list[float]]:
    labels = jnp.arange(batch) % len(SHAPES)
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    def loss_of(params: Any, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        images, times = draw(keys[0], labels), jax.random.uniform(keys[1], (batch,))
        noise = jax.random.normal(keys[2], images.shape)
        velocity = model.apply(
            params, noise + times[:, None, None] * (images - noise), times, labels
        )
        return jnp.mean(jnp.square(images - noise - jnp.asarray(velocity)))

    @jax.jit
    def step(params: Any, state: Any, seed: int) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, jax.random.key(seed))
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    params = jax.jit(model.init)(
        jax.random.key(0), jnp.zeros((1, SIDE, SIDE)), jnp.zeros(1), labels[:1]
    )
    state, losses = optimiser.init(params), []
    for i in trange(steps, desc="training"):
        params, state, loss = step(params, state, i)
        losses.append(float(loss))
    return params, losses


def sample(model: DiT, params: Any, each: int = 8, steps: int = 24) -> np.ndarray:
    """A sheet with a row of samples for each shape."""
    labels = jnp.arange(len(SHAPES)).repeat(each)

    def advance(i: jax.Array, images: jax.Array) -> jax.Array:
        velocity = model.apply(params, images, jnp.full(len(labels), i / steps), labels)
        return images + jnp.asarray(velocity) / steps

    noise = jax.random.normal(jax.random.key(1), (len(labels), SIDE, SIDE))
    images = np.pad(jax.lax.fori_loop(0, steps, advance, noise), [(0, 0), (1, 1), (1, 1)])
    return np.vstack([np.hstack(list(row)) for row in np.split(images, len(SHAPES))])


def main(arguments: list[str] | None = None) -> None:
    from matplotlib.image import imsave

    parser = command_line.parser(__doc__)
    parser.add_argument("--steps", type=command_line.at_least(1), default=1500, help="of training")
    parser.add_argument("--out", type=Path, default=Path("dit_samples.png"), help="the picture")
    options = parser.parse_args(arguments)
    if not options.out.parent.is_dir() or options.out.is_dir():
        parser.error(f"--out must be a file in a folder that exists, but got {options.out}")
    model = DiT()
    params, losses = train(model, options.steps)
    imsave(
        options.out, np.kron(sample(model, params), np.ones((4, 4))), cmap="gray", vmin=-1, vmax=1
    )
    print(f"loss {losses[0]:.3f} -> {np.mean(losses[-20:]):.3f}")
    print(f"{options.out} has a row of samples for each of {', '.join(SHAPES)}.")


if __name__ == "__main__":
    main()
