"""Finds a Hugging Face checkpoint, and fills a Flax model's variables from it."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util


class CheckpointError(Exception):
    """Names the cause and the fix."""


def find(name: str, extra_files: Iterable[str] = ()) -> Path:
    """The folder of a model, from a path or a name on the Hugging Face Hub."""
    import huggingface_hub

    files, folder = ["config.json", "model.safetensors", *extra_files], Path(name)
    if not folder.is_dir():
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
        except Exception as error:  # The client raises its own errors, and those of its transport.
            raise CheckpointError(
                f"{name!r} is not a folder, and could not be downloaded ({type(error).__name__}). "
                f"Check the name and the network, or pass a folder that holds {', '.join(files)}."
            ) from error
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise CheckpointError(
            f"{name!r} lacks {', '.join(missing)}. Pass a checkpoint that has {', '.join(files)}."
        )
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_text()))
    except ValueError as error:
        raise CheckpointError(
            f"{folder / 'config.json'} is not JSON ({error}). Download it again."
        ) from error


def to_flax(tensor: np.ndarray, variable: str) -> np.ndarray:
    """PyTorch puts a kernel's outputs and inputs first, and Flax puts them last."""
    if variable == "kernel":
        tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
    return tensor.astype(np.float32)


def fill(types: Any, folder: Path, name_of: Callable[[tuple[str, ...]], str]) -> Any:
    """Variables shaped as `types`. `name_of` gives the checkpoint's name for a variable's path."""
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{folder / 'model.safetensors'} is damaged ({error}). Download it again."
        ) from error
    variables = {}
    for path, wanted in traverse_util.flatten_dict(types).items():
        name = name_of(path)
        value = to_flax(tensors[name], path[-1]) if name in tensors else None
        if value is None or value.shape != wanted.shape:
            raise CheckpointError(
                f"The model needs {name} with shape {wanted.shape} in Flax's order, but the "
                f"checkpoint has {'none' if value is None else value.shape}. Pass a checkpoint of "
                "this architecture, with its own config.json."
            )
        variables[path] = jax.numpy.asarray(value)
    return traverse_util.unflatten_dict(variables)
