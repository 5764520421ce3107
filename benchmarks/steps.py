"""Times whole steps by wall clock, alternating the variants, with XLA's temporary memory."""

import argparse
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import pallasnorm
from benchmarks import models
from benchmarks.models import Variant

# Each column's model, and the implementation that runs our ops in it.
COLUMNS: dict[str, tuple[Variant, Any]] = {
    "Flax": ("flax", None),
    "import": ("import", None),
    "fuse": ("flax", None),
    "by hand": ("by hand", None),
    "kernels": ("import", "pallas"),
    "without": ("without", None),
}
_TRAINING = ("Flax", "import", "fuse", "without")
_SMALL = ("Flax", "import", "fuse", "kernels")
# Many short rounds: a small step is bound by the host, whose speed drifts.
_ROUNDS, _ROUND_SECONDS = 31, 0.03


@dataclasses.dataclass(frozen=True)
class Step:
    model: Callable[[Variant], Any]
    shape: tuple[int, ...]
    columns: tuple[str, ...] = _TRAINING
    trains: bool = True
    donates: bool = False  # Whether a forward pass overwrites x, and so keeps its addresses.


STEPS = {
    "qwen3": Step(models.Qwen3, (8, 2048, 1024), (*_TRAINING, "by hand")),
    "gemma3": Step(models.Gemma3, (16, 2048, 640)),
    "vit": Step(models.ViT, (256, 256, 384)),
    "dit": Step(models.DiT, (128, 256, 1152), (*_TRAINING, "by hand")),
    "resnet50": Step(models.ResNet50, (128, 224, 224, 3), (*_TRAINING, "by hand")),
    "pair_stack": Step(models.PairStack, (512, 512, 128)),
    "vae": Step(models.VAE, (8, 256, 256, 3)),
    "unet": Step(models.UNet, (128, 64, 64, 3)),
    **{f"qwen3_{n}": Step(models.Qwen3, (1, n, 1024), _SMALL) for n in (128, 256, 512)},
    "prefill": Step(models.Qwen3, (1, 512, 1024), _SMALL, False),
    "decoding": Step(functools.partial(models.Qwen3, layers=8), (8, 1, 1024), _SMALL, False),
    **{f"chain_{n}": Step(models.Chain, (n, 4096), _SMALL, False) for n in (8, 128, 512, 2048)},
}
STEPS |= {
    f"{name}_donated": dataclasses.replace(STEPS[name], donates=True)
    for name in ("decoding", "chain_128")
}


def lower_step(step: Step, column: str) -> Any:
    """A function of the variables and x: a step of gradient descent, or a forward pass."""
    variant, implementation = COLUMNS[column]
    model, x = step.model(variant), jax.ShapeDtypeStruct(step.shape, models.DTYPE)
    apply = pallasnorm.fuse(model.apply) if column == "fuse" else model.apply

    def train(variables: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            y, state = apply({**variables, "params": params}, x, mutable=["batch_stats"])
            return jnp.mean(jnp.square(y.astype(jnp.float32) - 1)), state

        gradients, state = jax.grad(loss, has_aux=True)(variables["params"])
        return jax.tree.map(lambda p, g: p - 1e-3 * g, variables["params"], gradients), state

    with pallasnorm.use_implementation(implementation):
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        function, donated = train if step.trains else apply, (1,) if step.donates else ()
        return jax.jit(function, donate_argnums=donated).lower(variables, x)


@functools.cache
def random_like(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Vectors near 1, matrices that keep a signal's size, and inputs of unit variance."""
    size = math.prod(shape)
    noise: Any = np.random.default_rng(0).standard_normal(min(size, 1 << 20), np.float32)
    if dtype != models.DTYPE:
        noise = 1 + noise / 10 if len(shape) == 1 else noise * (shape[-1] / size) ** 0.5
    return jax.device_put(np.resize(noise.astype(dtype), shape))


def prepare(step: Step) -> dict[str, tuple[Any, Any]]:
    """Each column's compiled step and its arguments."""

    def arguments(call: Any) -> Any:
        return list(jax.tree.map(lambda x: random_like(x.shape, x.dtype).copy(), call.in_avals[0]))

    compiled = {column: lower_step(step, column).compile() for column in step.columns}
    return {column: (call, arguments(call)) for column, call in compiled.items()}


def measure(prepared: dict[str, tuple[Any, Any]]) -> dict[str, float]:
    """The median milliseconds of a call. The host runs ahead, as it does in a training loop."""

    def milliseconds(column: str, calls: int) -> float:
        call, arguments = prepared[column]
        donates, start = bool(call.donate_argnums), time.perf_counter()
        for _ in range(calls):
            results = call(*arguments)
            if donates:
                arguments[1] = results
        jax.block_until_ready(results)
        return 1e3 * (time.perf_counter() - start) / calls

    slowest = max(min(milliseconds(column, 1) for _ in range(3)) for column in prepared)
    calls = math.ceil(1e3 * _ROUND_SECONDS / slowest)
    rounds = [{column: milliseconds(column, calls) for column in prepared} for _ in range(_ROUNDS)]
    return {column: statistics.median(found[column] for found in rounds) for column in prepared}


def row(name: str, prepared: dict[str, tuple[Any, Any]]) -> str:
    ms = measure(prepared)
    cells = [name]
    for column in COLUMNS:
        if column not in prepared:
            cells.append("")
            continue
        temporary = prepared[column][0].memory_analysis().temp_size_in_bytes >> 20
        cells.append(f"{ms[column]:.3f} ({temporary})")
    return f"| {' | '.join(cells)} | {ms['Flax'] / ms['fuse']:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("steps", nargs="*", choices=list(STEPS), help="all by default")
    names = parser.parse_args().steps or list(STEPS)
    if jax.default_backend() != "gpu":
        parser.error("the benchmark needs an NVIDIA GPU, and JAX finds none")

    rows = [row(name, prepare(STEPS[name])) for name in tqdm(names)]
    header = ["step", *COLUMNS, "`fuse` over Flax"]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: ms (temporary MiB)\n")
    print(f"| {' | '.join(header)} |", "| --- " * len(header) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
