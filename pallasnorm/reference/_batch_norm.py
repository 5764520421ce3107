"""The batch norms in plain `jax.numpy`."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._arguments import batch_norm as arguments
from pallasnorm._arguments import checks
from pallasnorm._types import Activation, Group
from pallasnorm.reference import _batch_norm_math
from pallasnorm.reference._shared import Average


def _run(call: arguments.BatchNormCall, group: Group | None = None) -> Any:
    average = Average(call.options.reduced_axes, group=group)
    return call.pack(_batch_norm_math.batch_norm(call.options, call.operands, average))


def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: Activation | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`pallasnorm.batch_norm`, on XLA."""
    call = arguments.batch_norm(
        x,
        weight,
        bias,
        statistics={},
        axis=axis,
        epsilon=epsilon,
        residual=residual,
        activation=activation,
        out_dtype=out_dtype,
    )
    return _run(call, checks.group(axis_name, axis_index_groups))


def batch_norm_inference(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: Activation | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`pallasnorm.batch_norm_inference`, on XLA."""
    call = arguments.batch_norm(
        x,
        weight,
        bias,
        statistics={"mean": mean, "var": var},
        axis=axis,
        epsilon=epsilon,
        residual=residual,
        activation=activation,
        out_dtype=out_dtype,
    )
    return _run(call)
