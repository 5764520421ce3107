"""Finds a Hugging Face checkpoint, and fills a Flax model's variables from it."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

# What PyTorch stores beside the variables, and no result depends on.
_BUFFERS = ("num_batches_tracked", "rotary_emb.inv_freq")
_TENSORS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FIX = "Pass a checkpoint of this architecture, with its own config.json."


class CheckpointError(Exception):
    """Names the cause and the fix."""


def find(name: str, extra_files: Iterable[str] = ()) -> Path:
    """The folder of a model, from a path or a name on the Hugging Face Hub."""
    is_local, extra_files = Path(name).is_dir(), list(extra_files)
    folder = Path(name) if is_local else _download(name, ["config.json", _TENSORS, *extra_files])
    if not (is_local or (folder / _TENSORS).is_file()):
        # Only the index tells the shards from other copies of the weights, which may be large.
        folder = _download(name, [_INDEX])
        folder = _download(name, _tensor_files(folder))
    files = ["config.json", *_tensor_files(folder), *extra_files]
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise CheckpointError(
            f"{name!r} lacks {', '.join(missing)}. Pass a checkpoint that has "
            f"{', '.join(['config.json', *extra_files])}, and either {_TENSORS} or {_INDEX} with "
            "all the shards that it names."
        )
    return folder


def _tensor_files(folder: Path) -> list[str]:
    """The one file of tensors, or else the shards that the index names."""
    if (folder / _TENSORS).is_file() or not (folder / _INDEX).is_file():
        return [_TENSORS]
    return read(folder / _INDEX, _shards)


def _shards(index: Path) -> list[str]:
    shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise ValueError(f"its weight_map must name files in its own folder, but has {shards}")
    return shards


def _download(name: str, files: list[str]) -> Path:
    import huggingface_hub

    fix = f"pass a folder that holds {', '.join(files)}."
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise CheckpointError(f"{name!r} is neither a folder nor a name on the Hub: {fix}")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The client raises its own errors, and those of its transport.
        is_offline = huggingface_hub.constants.HF_HUB_OFFLINE
        advice = "Unset HF_HUB_OFFLINE" if is_offline else "Check the name and the network"
        raise CheckpointError(
            f"{name!r} is not a folder, and could not be downloaded ({type(error).__name__}). "
            f"{advice}, or {fix}"
        ) from error


def read[T](path: Path, parse: Callable[[Path], T]) -> T:
    try:
        return parse(path)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise CheckpointError(f"{path} is damaged ({error}). Download it again.") from error


def read_config(folder: Path) -> dict[str, Any]:
    return read(folder / "config.json", lambda path: {**json.loads(path.read_text())})


def to_flax(tensor: np.ndarray, variable: str) -> np.ndarray:
    """PyTorch puts a kernel's outputs and inputs first, and Flax puts them last."""
    if variable == "kernel":
        tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
    return tensor.astype(np.float32)


def fill(types: Any, folder: Path, name_of: Callable[[tuple[str, ...]], str]) -> Any:
    """Variables shaped as `types`. `name_of` gives the checkpoint's name for a variable's path."""
    import safetensors.numpy

    tensors: dict[str, np.ndarray] = {}
    for file in _tensor_files(folder):
        tensors |= read(folder / file, safetensors.numpy.load_file)
    variables = {}
    for path, wanted in traverse_util.flatten_dict(types).items():
        name = name_of(path)
        value = to_flax(tensors.pop(name), path[-1]) if name in tensors else None
        if value is None or value.shape != wanted.shape:
            raise CheckpointError(
                f"The model needs {name} with shape {wanted.shape} in Flax's order, but the "
                f"checkpoint has {'none' if value is None else value.shape}. {_FIX}"
            )
        variables[path] = jax.numpy.asarray(value)
    if unused := sorted(name for name in tensors if not name.endswith(_BUFFERS)):
        raise CheckpointError(
            f"The model has no place for {len(unused)} of the checkpoint's tensors, such as "
            f"{unused[0]}. {_FIX}"
        )
    return traverse_util.unflatten_dict(variables)
