"""What a linen or an NNX `BatchNorm` does once it has its variables."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallasnorm.flax_layers._conventions import along, axes, floating, full_mask, result_dtype
from pallasnorm.ops import _checks as checks
from pallasnorm.ops._channel_norm import op
from pallasnorm.ops._channel_norm import spec as specs
from pallasnorm.ops._implementation import resolve


def batch_norm(
    layer: Any,
    x: Any,
    variables: dict[str, Any],
    mask: Any,
    residual: ArrayLike | None,
    *,
    frozen: bool,
    is_shared: bool = True,
    dtype: DTypeLike | None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """y, and the batch's `mean` and `var`. A `frozen` layer uses those of `variables` instead.

    Without `is_shared`, as while linen initialises it, the layer's `axis_name` is not bound yet.
    """
    residual = checks.residual(residual, x)
    dtype = result_dtype(dtype, x, residual, variables["scale"], variables["bias"])
    x = floating(x)
    features = axes("axis", layer.axis, x)
    # The op has one channel axis and at least one other. The other feature axes go in front, where
    # each index has statistics of its own. Merged with the channels, they could not stay sharded.
    outer = features[:-1]
    front, added = range(len(outer)), range(-(not features) - (len(features) == x.ndim), 0)

    def arranged(array: Any) -> Any:
        return None if array is None else jnp.expand_dims(jnp.moveaxis(array, outer, front), added)

    def per_channel(name: str) -> Any:
        return arranged(along(name, variables[name], features, x))

    options: dict[str, Any] = {
        "axis": max(features, default=x.ndim),
        "epsilon": layer.epsilon,
        "residual": arranged(residual),
        "activation": layer.activation,
        "out_dtype": dtype,
    }
    if frozen:
        options["statistics"] = per_channel("mean"), per_channel("var")
    else:
        options["mask"] = arranged(full_mask(mask, x))
        if is_shared:
            options |= {"axis_name": layer.axis_name, "axis_index_groups": layer.axis_index_groups}
    weight, bias = per_channel("scale"), per_channel("bias")
    spec = specs.batch_norm(arranged(x), weight, bias, sample_rank=len(outer), **options)
    # A kernel would need a copy of x in that order, where XLA needs none.
    results = op.run(spec, resolve(layer.implementation) or ("xla" if outer else None))
    y, *statistics = (results,) if frozen else results
    shape, named = [x.shape[a] for a in features], zip(("mean", "var"), statistics, strict=False)
    return jnp.moveaxis(y.squeeze(added), front, outer), {n: s.reshape(shape) for n, s in named}


def running_average(old: jax.Array, new: jax.Array, momentum: float, x: Any) -> jax.Array:
    if x.size == 0:
        return old
    dtype = checks.promote(old, new)
    return momentum * old.astype(dtype) + (1 - momentum) * new.astype(dtype)
