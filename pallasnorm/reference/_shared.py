"""Arithmetic that the references of several ops share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm._types import Arrays, Group


@dataclasses.dataclass(frozen=True)
class Average:
    """A mean over some axes; optionally over a mask's elements alone, and across devices."""

    axes: tuple[int, ...]
    mask: jax.Array | None = None
    group: Group | None = None

    def __call__(self, values: jax.Array) -> jax.Array:
        mean = jnp.mean(values, self.axes, keepdims=True, where=self.mask)
        return mean if self.group is None else self.group.mean(mean)


def widen(operands: Arrays, y_dtype: np.dtype) -> Arrays:
    """Floating-point operands in float32, or in float64 if any of them or y is."""
    dtypes = [y_dtype, *(operand.dtype for operand in operands.values())]
    exact = jnp.float64 if np.dtype(jnp.float64) in dtypes else jnp.float32
    return {
        name: x.astype(exact) if jnp.issubdtype(x.dtype, jnp.floating) else x
        for name, x in operands.items()
    }
