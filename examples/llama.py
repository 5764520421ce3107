"""Loads a Llama-style checkpoint, generates with a KV cache, and takes a few fine-tuning steps."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core import FrozenDict

import pallasnorm
from examples import checkpoints, command_line
from pallasnorm.flax_layers import RMSNorm

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ARCHITECTURE = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a Hugging Face `config.json` that matter here."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    head_dim: int | None = None
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    rope_scaling: Any = None
    max_position_embeddings: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "Config":
        given = {k: v for k, v in checkpoints.read_config(folder).items() if v is not None}
        given.setdefault("model_type", None)  # The others default to what is wanted.
        for name, wanted in _ARCHITECTURE.items():
            if given.get(name, wanted) != wanted:
                raise checkpoints.CheckpointError(
                    f"The model must have {name}={wanted!r}, but {folder} has {given[name]!r}. "
                    f"Try {DEFAULT_MODEL}."
                )
        scaling = dict(given.get("rope_parameters") or given.get("rope_scaling") or {})
        original = "original_max_position_embeddings"
        if "long_factor" in scaling and original in given:  # LongRoPE configs may keep it outside.
            scaling[original] = given[original]
        given["rope_scaling"] = FrozenDict(  # With tuples, so that the model can be hashed.
            {k: tuple(v) if isinstance(v, list) else v for k, v in scaling.items()}
        )
        given.setdefault("num_key_value_heads", given.get("num_attention_heads"))
        return cls(**{f.name: given[f.name] for f in dataclasses.fields(cls) if f.name in given})


def _dense(name: str, features: int, x: jax.Array) -> jax.Array:
    return nn.Dense(features, use_bias=False, name=name)(x)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, cache_length: int | None) -> jax.Array:
        c = self.config
        size = c.head_dim or c.hidden_size // c.num_attention_heads
        counts = {
            "q": c.num_attention_heads,
            "k": c.num_key_value_heads,
            "v": c.num_key_value_heads,
        }
        q, k, v = (
            _dense(f"{name}_proj", n * size, x).reshape(*x.shape[:2], n, size)
            for name, n in counts.items()
        )
        inv_freq, scale = pallasnorm.rope_inv_freq(
            size,
            c.rope_theta,
            c.rope_scaling,
            # Some types change with the length. Cached keys must have the last query's frequencies.
            seq_len=positions[-1] + 1 if cache_length is None else cache_length,
            max_position_embeddings=c.max_position_embeddings,
        )
        q, k = (pallasnorm.rope(heads, positions, inv_freq, scale=scale) for heads in (q, k))
        if cache_length is not None:
            k, v = (self._cached(*pair, positions, cache_length) for pair in [("k", k), ("v", v)])
        visible = jnp.arange(k.shape[1])[None] <= positions[:, None]
        heads = jax.nn.dot_product_attention(q, k, v, mask=visible[None, None])
        return _dense("o_proj", c.hidden_size, heads.reshape(*x.shape[:2], -1))

    def _cached(self, name: str, new: jax.Array, positions: jax.Array, length: int) -> Any:
        cache = self.variable(
            "cache", name, jnp.zeros, (len(new), length, *new.shape[2:]), new.dtype
        )
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, positions[0], axis=1)
        return cache.value


class Mlp(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = (
            _dense(name, self.config.intermediate_size, x) for name in ("gate_proj", "up_proj")
        )
        return _dense("down_proj", self.config.hidden_size, nn.silu(gate) * up)


class Block(nn.Module):
    """Takes and gives a branch's output and the residual stream: the next norm adds them."""

    config: Config

    @nn.compact
    def __call__(
        self, x: jax.Array, h: jax.Array | None, positions: jax.Array, cache_length: int | None
    ) -> Any:
        norm = functools.partial(RMSNorm, self.config.rms_norm_eps)
        y, h = norm(name="input_layernorm")(x, residual=h)
        x = Attention(self.config, name="self_attn")(y, positions, cache_length)
        y, h = norm(name="post_attention_layernorm")(x, residual=h)
        return Mlp(self.config, name="mlp")(y), h


class Llama(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, start: Any = 0, cache_length: int | None = None
    ) -> jax.Array:
        c, positions = self.config, start + jnp.arange(tokens.shape[1])
        embed = nn.Embed(c.vocab_size, c.hidden_size, name="embed_tokens")
        x, h = embed(tokens), None
        for i in range(c.num_hidden_layers):
            x, h = Block(c, name=f"layers.{i}")(x, h, positions, cache_length)
        y, _ = RMSNorm(c.rms_norm_eps, name="norm")(x, residual=h)
        return embed.attend(y) if c.tie_word_embeddings else _dense("lm_head", c.vocab_size, y)


def load(folder: Path) -> tuple[Llama, Any]:
    def name_of(path: tuple[str, ...]) -> str:
        return ("" if path[1] == "lm_head" else "model.") + ".".join(path[1:-1]) + ".weight"

    try:
        model = Llama(Config.read(folder))
        types = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    except (TypeError, ValueError) as error:
        raise checkpoints.CheckpointError(
            f"{folder / 'config.json'} does not fit this example ({error}). Try {DEFAULT_MODEL}."
        ) from error
    return model, checkpoints.fill(types, folder, name_of)


def load_tokenizer(folder: Path, config: Config) -> Any:
    from tokenizers import Tokenizer

    tokenizer = checkpoints.read(folder / "tokenizer.json", lambda p: Tokenizer.from_file(str(p)))
    if hasattr(tokenizer, "compile"):  # Since tokenizers 1.0.
        tokenizer = tokenizer.compile()
    if tokenizer.get_vocab_size() > config.vocab_size:
        raise checkpoints.CheckpointError(
            f"The model has {config.vocab_size} tokens, but {folder / 'tokenizer.json'} has "
            f"{tokenizer.get_vocab_size()}. Pass a checkpoint with its own tokenizer."
        )
    return tokenizer


def generate(model: Llama, variables: Any, prompt: list[int], count: int) -> Iterator[int]:
    """Greedy tokens. After the prompt, each step sees one new token and the cache."""

    @jax.jit
    def step(variables: Any, cache: Any, tokens: jax.Array, start: int) -> Any:
        logits, cache = model.apply(
            variables | cache, tokens, start, len(prompt) + count, mutable=["cache"]
        )
        return logits[:, -1:].argmax(axis=-1), cache

    cache: Any
    tokens, start, cache = jnp.array([prompt]), 0, {}
    for _ in range(count):
        (tokens, cache), start = step(variables, cache, tokens, start), start + tokens.shape[1]
        yield tokens.item()


def fine_tune(model: Llama, variables: Any, tokens: list[int], steps: int) -> Iterator[float]:
    """The loss before each step of gradient descent on one text."""
    batch = jnp.array([tokens])

    def loss_of(variables: Any) -> jax.Array:
        logits = model.apply(variables, batch[:, :-1])
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]))

    @jax.jit
    def step(variables: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(variables)
        return jax.tree.map(lambda v, g: v - 1e-3 * g, variables, gradients), loss

    for _ in range(steps):
        variables, loss = step(variables)
        yield float(loss)


def main(arguments: list[str] | None = None) -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--prompt", default="The capital of France is", help="the text to continue")
    parser.add_argument("--tokens", type=command_line.at_least(0), default=24, help="to add")
    parser.add_argument("--steps", type=command_line.at_least(0), default=3, help="of tuning")
    options = parser.parse_args(arguments)
    try:
        folder = checkpoints.find(options.model, ["tokenizer.json"])
        model, variables = load(folder)
        tokenizer = load_tokenizer(folder, model.config)
    except checkpoints.CheckpointError as error:
        sys.exit(str(error))

    if not (prompt := tokenizer.encode(options.prompt).ids):
        parser.error("--prompt must have at least one token")
    print(tokenizer.decode([*prompt, *generate(model, variables, prompt, options.tokens)]))
    lesson = tokenizer.encode("pallasnorm fuses each residual add into the norm after it.").ids
    for i, loss in enumerate(fine_tune(model, variables, lesson, options.steps)):
        print(f"fine-tuning step {i}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
