"""Flax NNX layers on pallasnorm's ops. They behave as the linen layers of the same names."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike

from pallasnorm._types import Activation, Implementation
from pallasnorm._warnings import warn_once
from pallasnorm.flax_layers import _apply
from pallasnorm.flax_layers._apply import ABSENT, Residual
from pallasnorm.flax_layers._apply_batch_norm import batch_norm, running_average
from pallasnorm.flax_layers._apply_group_norm import group_axes, group_norm, instance_axes
from pallasnorm.flax_layers._conventions import extends, needs_flax, uses_running_average
from pallasnorm.flax_layers._nnx_rotary import RoPE, RotaryEmbedding
from pallasnorm.ops._checks import array

__all__ = [
    "AdaLayerNorm",
    "AdaLayerNormZero",
    "BatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "RoPE",
    "RotaryEmbedding",
]


def _input(x: Any) -> jax.Array:
    """Unlike linen's, the NNX norms take a list."""
    return jnp.asarray(x) if isinstance(x, list | tuple) else array("x", x)


def _promoted(layer: Any, x: Any, *names: str) -> tuple[Any, dict[str, Any], Any]:
    """x and the variables as Flax's layer would cast them, and the dtype that it would return."""
    variables = [getattr(layer, name, None) for name in names]
    cast, *values = layer.promote_dtype(
        (x, *(None if v is None else v[...] for v in variables)), dtype=layer.dtype
    )
    # Widening changes no value, and would cost a pass over x.
    widened = layer.promote_dtype is promote_dtype and cast.dtype.itemsize > x.dtype.itemsize
    return x if widened else cast, dict(zip(names, values, strict=True)), cast.dtype


def _row_norm(
    layer: Any, x: Any, mask: Any, residual: Residual, gate: Any, *, centred: bool
) -> Any:
    cast, found, _ = _promoted(layer, x, "scale", "bias")
    x = x if _apply.adds(residual, gate) else cast  # `dtype` applies to y, and not to h.
    return _apply.row_norm(layer, x, found, mask, residual, gate, centred=centred)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with `scale_offset`, `activation`, `residual=` and `gate=`."""

    @extends(nnx.RMSNorm)
    def __init__(
        self,
        num_features: int,
        *,
        scale_offset: float = 0.0,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **fields: Any,
    ) -> None:
        fields.setdefault("scale_init", _apply.neutral_scale_init(scale_offset))
        super().__init__(num_features, **fields)
        self.scale_offset = scale_offset
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self,
        x: Any,
        mask: jax.Array | None = None,
        *,
        residual: Residual = ABSENT,
        gate: ArrayLike | None = None,
    ) -> Any:
        x = _input(x)
        if mask is not None and jnp.issubdtype(jnp.asarray(mask).dtype, jnp.inexact):
            warn_once(
                f"RMSNorm's second argument is a `mask` of bools, but got {jnp.asarray(mask).dtype}"
                ". If this is a residual, pass it as `residual=`."
            )
        if needs_flax(self, x, has_residual=residual is not ABSENT, has_gate=gate is not None):
            return super().__call__(x, mask=mask)
        return _row_norm(self, x, mask, residual, gate, centred=False)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with `scale_offset`, `activation`, `residual=` and `gate=`."""

    @extends(nnx.LayerNorm)
    def __init__(
        self,
        num_features: int,
        *,
        scale_offset: float = 0.0,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **fields: Any,
    ) -> None:
        fields.setdefault("scale_init", _apply.neutral_scale_init(scale_offset))
        super().__init__(num_features, **fields)
        self.scale_offset = scale_offset
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self,
        x: Any,
        *,
        mask: jax.Array | None = None,
        residual: Residual = ABSENT,
        gate: ArrayLike | None = None,
    ) -> Any:
        x = _input(x)
        if needs_flax(self, x, has_residual=residual is not ABSENT, has_gate=gate is not None):
            return super().__call__(x, mask=mask)
        return _row_norm(self, x, mask, residual, gate, centred=True)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with `activation` and `residual=`."""

    @extends(nnx.BatchNorm)
    def __init__(
        self,
        num_features: int,
        *,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **fields: Any,
    ) -> None:
        super().__init__(num_features, **fields)
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: ArrayLike | None = None,
    ) -> Any:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:
            raise ValueError(
                "`use_running_average` must be True or False, but is None in both the call and the "
                "layer. Pass it, or call the model's `train()` or `eval()`."
            )
        x, frozen = _input(x), uses_running_average(frozen)
        if needs_flax(self, x, has_residual=residual is not None):
            return super().__call__(x, frozen, mask=mask)
        x, found, dtype = _promoted(self, x, "scale", "bias", "mean", "var")
        y, stats = batch_norm(self, x, found, mask, residual, frozen=frozen, dtype=dtype)
        for name, new in jax.lax.stop_gradient(stats).items():
            variable = getattr(self, name)
            variable[...] = running_average(variable[...], new, self.momentum, x)
        return y


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with `activation` and `residual=`.

    Where `reduction_axes` keep a spatial axis, Flax's two layers disagree. This one is as linen's.
    """

    @extends(nnx.GroupNorm)
    def __init__(
        self,
        *args: Any,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **fields: Any,
    ) -> None:
        super().__init__(*args, **fields)
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self, x: Any, *, mask: jax.Array | None = None, residual: ArrayLike | None = None
    ) -> Any:
        x = _input(x)
        if needs_flax(self, x, has_residual=residual is not None):
            return super().__call__(x, mask=mask)
        layout, channels = group_axes(self, x), self.num_groups * self.group_size
        if x.shape[-1] != channels:
            raise ValueError(
                f"`x` must have the layer's {channels} features last, but has shape {x.shape}."
            )
        x, found, dtype = _promoted(self, x, "scale", "bias")
        return group_norm(self, x, found, mask, residual, layout, self.num_groups, dtype=dtype)


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with `activation` and `residual=`."""

    @extends(nnx.InstanceNorm)
    def __init__(
        self,
        num_features: int,
        *,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **fields: Any,
    ) -> None:
        super().__init__(num_features, **fields)
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self, x: Any, *, mask: jax.Array | None = None, residual: ArrayLike | None = None
    ) -> Any:
        x = _input(x)
        if needs_flax(self, x, has_residual=residual is not None):
            return super().__call__(x, mask=mask)
        x, found, dtype = _promoted(self, x, "scale", "bias")
        return group_norm(self, x, found, mask, residual, instance_axes(self, x), None, dtype=dtype)


class AdaLayerNorm(nnx.Module):
    """DiT's adaptive LayerNorm. The conditioning has `num_features` features by default."""

    _PARTS = 2  # Of the modulation, for each branch.

    def __init__(
        self,
        num_features: int,
        conditioning_features: int | None = None,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = nnx.initializers.zeros,
        num_branches: int = 1,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.epsilon = epsilon
        self.dtype = dtype
        self.num_branches = num_branches
        self.implementation = implementation
        self.modulation = nnx.Linear(
            conditioning_features or num_features,
            _apply.modulation_parts(self._PARTS, num_branches) * num_features,
            kernel_init=kernel_init,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )

    def __call__(
        self,
        x: Any,
        conditioning: ArrayLike,
        *,
        residual: Residual = ABSENT,
        gate: ArrayLike | None = None,
    ) -> Any:
        x, conditioning = array("x", x), array("conditioning", conditioning)
        modulation = self.modulation(nnx.silu(conditioning))
        parts = self._PARTS * self.num_branches
        return _apply.ada_layer_norm_layer(self, x, modulation, residual, gate, parts=parts)


class AdaLayerNormZero(AdaLayerNorm):
    """`AdaLayerNorm` that also returns the gate of the branch that follows."""

    _PARTS = 3
