"""Loads timm's ResNet-18 onto the fused batch norm, and classifies an image."""

import functools
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from examples import checkpoints, command_line
from pallasnorm.flax_layers import BatchNorm

DEFAULT_MODEL = "timm/resnet18.a1_in1k"

# PyTorch's momentum of 0.1 is the weight of the new value, and Flax's is that of the old one.
# PyTorch also averages the unbiased variance, which is n / (n - 1) times Flax's.
MOMENTUM = 0.9

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def _conv(name: str, width: int, size: int, stride: int, x: jax.Array) -> jax.Array:
    return nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=name)(x)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> Any:
        norm = functools.partial(BatchNorm, not train, momentum=MOMENTUM)
        y = norm(activation="relu", name="bn1")(_conv("conv1", self.width, 3, self.stride, x))
        y = _conv("conv2", self.width, 3, 1, y)
        if x.shape != y.shape:
            x = norm(name="downsample.1")(_conv("downsample.0", self.width, 1, self.stride, x))
        return norm(activation="relu", name="bn2")(y, residual=x)


class ResNet18(nn.Module):
    classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool = False) -> jax.Array:
        norm = BatchNorm(not train, momentum=MOMENTUM, activation="relu", name="bn1")
        x = nn.max_pool(norm(_conv("conv1", 64, 7, 2, images)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, width in enumerate((64, 128, 256, 512), start=1):
            x = Block(width, 1 if stage == 1 else 2, name=f"layer{stage}.0")(x, train=train)
            x = Block(width, 1, name=f"layer{stage}.1")(x, train=train)
        return nn.Dense(self.classes, name="fc")(x.mean(axis=(1, 2)))


def torch_name(path: tuple[str, ...]) -> str:
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    return ".".join([*path[1:-1], names.get(path[-1], path[-1])])


def load(folder: Path) -> tuple[ResNet18, Any]:
    config = checkpoints.read_config(folder)
    if config.get("architecture") != "resnet18":
        raise checkpoints.CheckpointError(
            f"The model must be timm's 'resnet18', but {folder} has "
            f"{config.get('architecture')!r}. Try {DEFAULT_MODEL}."
        )
    model = ResNet18(config.get("num_classes", 1000))
    types = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 64, 64, 3), np.float32))
    return model, checkpoints.fill(types, folder, torch_name)


def read_photo(path: str, folder: Path) -> np.ndarray:
    """The middle of the photo, upright, and scaled as the checkpoint's training data was."""
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (224, 224))) / 255
    scales = _IMAGENET | checkpoints.read_config(folder).get("pretrained_cfg", {})
    return np.asarray((pixels - scales["mean"]) / scales["std"], np.float32)


def main(arguments: list[str] | None = None) -> None:
    from matplotlib import cbook

    sample = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    parser = command_line.parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--image", default=sample, help="a photo")
    options = parser.parse_args(arguments)
    try:
        folder = checkpoints.find(options.model)
        model, variables = load(folder)
        pixels = read_photo(options.image, folder)
    except checkpoints.CheckpointError as error:
        sys.exit(str(error))
    except OSError as error:
        parser.error(f"--image must be a photo, but {options.image} cannot be read: {error}")

    [chances] = jax.nn.softmax(jax.jit(model.apply)(variables, pixels[None]))
    for index in np.argsort(-chances)[:3]:
        print(f"class {index} of {model.classes}: {chances[index]:.1%}")


if __name__ == "__main__":
    main()
