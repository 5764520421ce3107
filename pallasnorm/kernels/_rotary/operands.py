"""What the shapes of a rotary op's arrays say about it."""

from collections.abc import Iterable
from typing import Any

from pallasnorm._types import Arrays, RotaryOptions, Shapes

HEADS = ("x", "y", "d_y")
TABLES = ("cos", "sin", "freqs")
ANGLES = (*TABLES, "inv_freq", "positions")

type Axis = int | str
"""A batch axis by its number, or one of the op's by its letter."""


def axes_of(options: RotaryOptions, name: str, array: Any) -> tuple[Axis, ...]:
    """The axes of an operand or a result, but the last."""
    letters = options.axes(name)
    return (*range(len(array.shape) - 1 - len(letters)), *letters)


def varying(
    options: RotaryOptions, arrays: Arrays | Shapes, names: Iterable[str]
) -> dict[Axis, int]:
    """The axes along which any of the named arrays varies, and the largest size of each."""
    sizes: dict[Axis, int] = {}
    for name in arrays.keys() & names:
        x = arrays[name]
        for axis, size in zip(axes_of(options, name, x), x.shape, strict=False):
            if size > sizes.get(axis, 1):
                sizes[axis] = size
    return sizes


def heads(*collections: Arrays | Shapes) -> list[Any]:
    """The arrays of x's size."""
    return [x for arrays in collections for name, x in arrays.items() if name in HEADS]


def itemsize(*collections: Arrays | Shapes) -> int:
    return max(int(x.dtype.itemsize) for x in heads(*collections))
