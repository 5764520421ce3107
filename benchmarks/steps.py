"""Times whole steps by wall clock, alternating the variants, with XLA's temporary memory."""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from benchmarks import models
from benchmarks.models import Variant

VARIANTS: tuple[Variant, ...] = ("xla", "pallasnorm", "without")
_ROUNDS, _CALLS = 7, 10


@dataclasses.dataclass(frozen=True)
class Step:
    model: Callable[[Variant], Any]
    shape: tuple[int, ...]
    trains: bool = True


STEPS = {
    "decoder": Step(models.Decoder, (8, 2048, 1024)),
    "dit": Step(models.DiT, (128, 256, 1152)),
    "resnet": Step(models.ResNet, (256, 56, 56, 64)),
    "decoding": Step(
        lambda variant: models.Decoder(variant, layers=16), (8, 1, 1024), trains=False
    ),
    "chain": Step(models.Chain, (8, 4096), trains=False),
}


def lower(step: Step, variant: Variant) -> Any:
    """A function of the variables and x: a step of gradient descent, or a forward pass."""
    model, x = step.model(variant), jax.ShapeDtypeStruct(step.shape, models.DTYPE)

    def train(variables: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            y, state = model.apply({**variables, "params": params}, x, mutable=["batch_stats"])
            return jnp.mean(jnp.square(y.astype(jnp.float32) - 1)), state

        gradients, state = jax.grad(loss, has_aux=True)(variables["params"])
        return jax.tree.map(lambda p, g: p - 1e-3 * g, variables["params"], gradients), state

    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.jit(train if step.trains else model.apply).lower(variables, x)


def _random(type_: Any) -> jax.Array:
    """Vectors near 1, matrices that keep a signal's size, and inputs of unit variance."""
    noise = np.random.default_rng(0).standard_normal(min(type_.size, 1 << 20), np.float32)
    if type_.dtype != models.DTYPE:
        noise = 1 + noise / 10 if type_.ndim == 1 else noise * (type_.shape[-1] / type_.size) ** 0.5
    return jnp.asarray(np.resize(noise.astype(type_.dtype), type_.shape))


def measure(compiled: dict[Variant, Any]) -> dict[Variant, float]:
    """The median milliseconds of a call."""
    arguments = {v: jax.tree.map(_random, step.in_avals[0]) for v, step in compiled.items()}
    times: dict[Variant, list[float]] = {variant: [] for variant in compiled}
    for _ in range(1 + _ROUNDS):
        for variant, step in compiled.items():
            start = time.perf_counter()
            jax.block_until_ready([step(*arguments[variant]) for _ in range(_CALLS)])
            times[variant].append(1e3 * (time.perf_counter() - start) / _CALLS)
    return {variant: statistics.median(found[1:]) for variant, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("steps", nargs="*", choices=list(STEPS), help="all by default")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error("the benchmark needs an NVIDIA GPU, and JAX finds none")

    lines = [
        "# Step times",
        "",
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Written by `python -m benchmarks.steps`.",
        "",
        "| step | XLA, ms | pallasnorm, ms | without the ops, ms | speed-up | temporary MiB: XLA | pallasnorm |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for name in tqdm(options.steps or STEPS):
        compiled = {variant: lower(STEPS[name], variant).compile() for variant in VARIANTS}
        ms = measure(compiled)
        cells = [name, *(f"{t:.3f}" for t in ms.values()), f"{ms['xla'] / ms['pallasnorm']:.3f}"]
        cells += [str(compiled[v].memory_analysis().temp_size_in_bytes >> 20) for v in VARIANTS[:2]]
        lines.append(f"| {' | '.join(cells)} |")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "steps.md").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
