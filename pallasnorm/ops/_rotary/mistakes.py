"""Tables that would give a wrong rotation without a word. Most may be meant, and so only warn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm._warnings import warn_once
from pallasnorm.kernels._rotary.operands import Options
from pallasnorm.ops import _checks as checks

_AXIS_NAMES = {"b": "samples", "h": "heads"}


def refuse_complex(name: str, table: Any) -> None:
    """The usual advice, a cast, would keep the cosines and take them for angles."""
    if isinstance(table, jax.Array | np.ndarray) and jnp.iscomplexobj(table):
        pairs = table.shape[-1] if table.ndim else 1
        raise TypeError(
            f"`{name}` must be real, but got {table.dtype}. For a table f of unit complex numbers, "
            "such as Meta's `freqs_cis`, call `rope_cached(x, f.real, f.imag, interleaved=True)` "
            f"with `rotary_dim={2 * pairs}`."
        )


def warn_of_layout(options: Options, shape: tuple[int, ...], name: str, length: int) -> None:
    """For a table whose length is not that of the sequence, and whose rows nothing picks."""
    sizes = dict(zip(options.x_axes, shape, strict=False))
    fitting = [axis for axis in _AXIS_NAMES if sizes.get(axis) == length > 1]
    if fitting:
        warn_once(
            f"`{name}` has {length} rows. That fits the {_AXIS_NAMES[fitting[-1]]} of x, and not "
            f"its {sizes['s']} positions, if x of shape {shape} has the axes {options.x_axes}d. "
            "Check `layout`. If x is as it should be, pass `positions` to say so."
        )


def warn_of_pairing(options: Options, name: str, table: Any) -> None:
    """A table of full width repeats each value, at the other channel of its pair."""
    count = options.rotary_dim // 2
    is_full = isinstance(table, jax.Array | np.ndarray) and table.shape[-1] == options.rotary_dim
    known = checks.known(table) if is_full else None
    if known is None or not known.size:
        return
    last = known[(-1,) * (known.ndim - 1)]  # At position 0 both pairings look alike.
    in_halves = np.array_equal(last[:count], last[count:])
    in_neighbours = np.array_equal(last[::2], last[1::2])
    if in_halves != in_neighbours and in_neighbours != options.interleaved:
        found = "neighbouring channels" if in_neighbours else "its two halves"
        warn_once(
            f"`{name}` repeats its values in {found}, as for `interleaved={in_neighbours}`, but "
            f"the call has `interleaved={options.interleaved}`. The channels of a pair then turn "
            "by different angles. Give `rope_tables` and the op the same `interleaved`."
        )
