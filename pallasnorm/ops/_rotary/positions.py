"""The positions of tokens. Wrong values are an error where they are known at trace time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm.kernels._rotary.operands import PADDING
from pallasnorm.ops import _checks as checks

_INT32_MAX = 2**31 - 1


def integers(name: str, value: Any, *, table: tuple[str, int] | None = None) -> jax.Array:
    """An int32 array. `table` gives the name and the length of a table that it indexes."""
    value = _from_list(value)
    array = checks.array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must have an integer dtype, but got {value.dtype}.")
    known = checks.known(value)
    if table is not None and known is not None and known.size:
        table_name, length = table
        if not 0 <= known.min() <= known.max() < length:
            raise ValueError(
                f"`{name}` must lie in the {length} rows of `{table_name}`, 0 to {length - 1}, "
                f"but got values from {known.min()} to {known.max()}."
            )
    if known is not None and (known != known.astype(np.int32)).any():
        raise ValueError(
            f"`{name}` must fit in int32, but got values from {known.min()} to {known.max()}."
        )
    if (limits := jnp.iinfo(array.dtype)).max > _INT32_MAX:  # So that a cast cannot wrap.
        array = array.clip(max(limits.min, -_INT32_MAX), _INT32_MAX)
    return array.astype(jnp.int32)


def numbers(name: str, value: Any) -> jax.Array:
    """Positions that multiply a frequency: in int32, or floats in at least float32."""
    value = _from_list(value)
    array = checks.array(name, value)
    if jnp.issubdtype(array.dtype, jnp.integer):
        return integers(name, value)
    if array.dtype not in checks.FLOATS:
        raise TypeError(f"`{name}` must have an integer or a float dtype, but got {array.dtype}.")
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def in_sequences(cu_seqlens: Any, tokens: int, table_length: int) -> jax.Array:
    """Each token's offset in its packed sequence, or `PADDING` if it is in none."""
    cu_seqlens = _from_list(cu_seqlens)
    bounds = integers("cu_seqlens", cu_seqlens)
    if bounds.ndim != 1 or bounds.size == 0:
        raise ValueError(
            "`cu_seqlens` must be a vector of each sequence's start and then the last one's end, "
            f"but got shape {bounds.shape}."
        )
    if (known := checks.known(cu_seqlens)) is not None:
        lengths = np.diff(known.astype(np.int64))
        if known[0] != 0 or (lengths < 0).any() or known[-1] > tokens:
            raise ValueError(
                f"`cu_seqlens` must start at 0, never fall, and end within x's {tokens} tokens, "
                f"but got {np.array2string(known, threshold=16)}."
            )
        if lengths.max(initial=0) > table_length:
            raise ValueError(
                f"`freqs` must have a row for each position of the longest sequence in "
                f"`cu_seqlens`, {lengths.max()}, but has {table_length}."
            )
    token = jnp.arange(tokens, dtype=jnp.int32)
    # XLA fuses this into one small launch, and never holds the (tokens, sequences) comparison.
    start = jnp.where(bounds[None] <= token[:, None], bounds[None], 0).max(axis=1)
    return jnp.where(token < bounds[-1], token - start, PADDING)


def _from_list(values: Any) -> Any:
    if not isinstance(values, list | tuple | range):
        return values
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    array = np.asarray(values)
    return array if array.size else array.astype(np.int32)
