"""Runs a row norm on its reference or on its kernels, which it describes as `Operation`s."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm._operands import Operands, Shape, broadcast_shape
from pallasnorm._types import Implementation, Quantized, Stats
from pallasnorm.kernels._common.axes import reshape
from pallasnorm.kernels._row_norm import operands
from pallasnorm.kernels._row_norm.operands import (
    BackwardInputs,
    Gradients,
    Inputs,
    Options,
    Results,
    Saved,
    TangentInputs,
    TangentResults,
)
from pallasnorm.kernels._target import Target
from pallasnorm.ops._arithmetic import Average, with_tangents
from pallasnorm.ops._family import Family
from pallasnorm.ops._implementation import importing_kernels, why_not_float64
from pallasnorm.ops._row_norm import reference
from pallasnorm.ops._row_norm.quantise import refuse_gradient
from pallasnorm.ops._row_norm.spec import Spec
from pallasnorm.transforms._operation import (
    FLOAT32,
    Differentiable,
    Label,
    Labels,
    Operation,
    Result,
    Run,
)

with importing_kernels():
    from pallasnorm.kernels._row_norm import backward, forward, tangent


def run(spec: Spec, implementation: Implementation | None) -> Any:
    """Gives y, then h and the statistics if they are asked for."""
    if spec.options.is_quantised:
        spec = dataclasses.replace(spec, inputs=refuse_gradient(spec.inputs))
    results: Any = FAMILY.call(spec, implementation)
    y = results.y if results.scales is None else Quantized(results.y, results.scales)
    packed: list[Any] = [y] if results.h is None else [y, results.h]
    if spec.return_stats:
        stats = jax.tree.map(lambda x: x.squeeze(spec.axes), [results.mean, results.rstd])
        packed.append(Stats(*jax.lax.stop_gradient(stats)))
    return tuple(packed) if len(packed) > 1 else packed[0]


def _compute(spec: Spec, kernels: Run | None) -> Results[jax.Array]:
    options, x = spec.options, spec.inputs.x
    if spec.group_size:
        return _compute(_by_group(spec), kernels).map(lambda array: array.reshape(x.shape))
    first, end = spec.axes[0], spec.axes[-1] + 1
    wanted = Results(y=Result(options.y_dtype), h=_h_result(options))
    if spec.return_stats:
        wanted |= Results(mean=FLOAT32 if options.centred else None, rstd=FLOAT32)
    if options.scaling is not None:
        is_exponent = options.scaling.power_of_two
        wanted |= Results(scales=Result(np.dtype(jnp.float8_e8m0fnu)) if is_exponent else FLOAT32)

    if kernels is None:
        average = Average(spec.axes, spec.mask, spec.replicas)
        results = reference.forward(options, spec.inputs, average).only(wanted)
    else:
        width_rank = 2 if options.block else len(spec.axes)
        own = dataclasses.replace(options, width_rank=width_rank, inner_rank=_inner_rank(spec))
        rows = spec.inputs.map(lambda array: _as_rows(array, spec, own))
        results = kernels(_Forward(own), rows, wanted)

    def with_axes(*sizes: int) -> tuple[int, ...]:
        return (*x.shape[:first], *sizes, *x.shape[end:])

    width = math.prod(x.shape[first:end])
    per_row = tuple(1 if axis in spec.axes else size for axis, size in enumerate(x.shape))
    scales = with_axes(width // options.block if options.block else 1)
    shapes = Results(y=x.shape, h=x.shape, mean=per_row, rstd=per_row, scales=scales)
    return results.map(jnp.reshape, shapes)


def _why_unsupported(spec: Spec, target: Target) -> str | None:
    spec = _by_group(spec) if spec.group_size else spec
    x, first, end = spec.inputs.x, spec.axes[0], spec.axes[-1] + 1
    if spec.mask is not None:
        return "they take no `mask`"
    if spec.replicas is not None:
        return "they take no `axis_name` for a row's statistics"
    if end - first != len(spec.axes):
        return f"they normalise adjacent axes, but `axis` is {spec.axes}"
    options = dataclasses.replace(spec.options, inner_rank=_inner_rank(spec))
    return why_not_float64(spec.inputs, options.y_dtype) or operands.why_unsupported(
        options, math.prod(x.shape[first:end]), target
    )


FAMILY = Family(_compute, _why_unsupported)


def _by_group(spec: Spec) -> Spec:
    """With an axis for the groups. The inputs may be arrays or only their shapes."""

    def split(array: Any) -> Any:
        *leading, width = array.shape
        size = min(spec.group_size or width, width)
        return reshape(array, (*leading, width // size, size))

    inputs = spec.inputs.map(split)
    return dataclasses.replace(spec, inputs=inputs, axes=(inputs.x.ndim - 1,), group_size=None)


def _h_result(options: Options) -> Result | None:
    return None if options.h_dtype is None else Result(options.h_dtype)


def _inner_rank(spec: Spec) -> int:
    """Axes of size 1 after the normalised ones do not make the rows strided."""
    inner = spec.inputs.x.shape[spec.axes[-1] + 1 :]
    return 0 if math.prod(inner) == 1 else len(inner)


def _as_rows(array: jax.Array, spec: Spec, options: Options) -> jax.Array:
    """With the operation's axes. It gets the whole width or none of it, and so for inner axes."""
    x, first, end = spec.inputs.x, spec.axes[0], spec.axes[-1] + 1
    shape = list(array.shape)
    for axes in (slice(first, end), slice(end, None)):
        if math.prod(shape[axes]) != 1:
            shape[axes] = x.shape[axes]
    if tuple(shape) != array.shape:
        # Widened first, so that its gradient is summed over the new copies in float32.
        array = jnp.broadcast_to(array.astype(jnp.float32), shape)
    width = shape[first:end]
    if options.block:
        size = math.prod(width)
        width = [1, 1] if size == 1 else [size // options.block, options.block]
    return array.reshape(*shape[:first], *width, *shape[end:][: options.inner_rank])


@dataclasses.dataclass(frozen=True)
class _RowOperation[I: Operands[Any], O: Operands[Any]](Operation[I, O]):
    options: Options

    def counts(self, inputs: I) -> dict[str, int]:
        return {"rows": self.elements(inputs) // max(self._width(inputs), 1)}

    def why_unsupported(self, inputs: I, target: Target) -> str | None:
        return operands.why_unsupported(self.options, self._width(inputs), target)

    def needs_whole(self, label: Label) -> bool:
        return str(label).startswith("width")

    @property
    def _average(self) -> Average:
        end = -self.options.inner_rank
        return Average(tuple(range(end - self.options.width_rank, end)))

    def _width(self, inputs: I) -> int:
        return math.prod(broadcast_shape(inputs)[axis] for axis in self._average.axes)

    def _labels(self, *, per_row: bool = False) -> Labels:
        width = (None if per_row else f"width_{axis}" for axis in range(self.options.width_rank))
        return *width, *(f"inner_{axis}" for axis in range(self.options.inner_rank))


class _Forward(
    _RowOperation[Inputs[Any], Results[Any]],
    Differentiable[Inputs[Any], Results[Any], Saved[Any], Gradients[Any]],
):
    @property
    def name(self) -> str:
        return f"{self.options.name}_forward"

    def axes(self) -> tuple[Inputs[Labels], Results[Labels]]:
        row, per_row = self._labels(), self._labels(per_row=True)
        scales = (row[0], None) if self.options.block else per_row
        return Inputs.filled(row), Results.filled(per_row) | Results(y=row, h=row, scales=scales)

    def launch(
        self, inputs: Inputs[jax.Array], wanted: Results[Shape], target: Target, config: Any = None
    ) -> Results[jax.Array]:
        return forward.forward(self.options, inputs, wanted, target, config)

    def configs(self, inputs: Inputs[Any], wanted: Results[Shape], target: Target) -> Iterable[Any]:
        return forward.configs(self.options, inputs, wanted, target)

    def reference(self, inputs: Inputs[jax.Array]) -> Results[jax.Array]:
        return reference.forward(self.options, inputs, self._average)

    @property
    def saves_launches(self) -> bool:
        return self.options.centred or self.options.inner_rank > 0 or self.options.is_quantised

    def backward(self) -> "_Backward":
        return _Backward(self.options)

    def tangent(self) -> "_Tangent":
        return _Tangent(self.options)

    @property
    def has_backward(self) -> bool:
        return not self.options.is_quantised

    def needed_results(self) -> Results[Result]:
        return Results(
            h=_h_result(self.options),
            mean=FLOAT32 if self.options.centred else None,
            rstd=FLOAT32,
            branch_rstd=FLOAT32 if self.options.is_sandwich else None,
        )

    def save(
        self, inputs: Inputs[jax.Array], results: Results[jax.Array], wanted: Gradients[Result]
    ) -> Saved[jax.Array]:
        options = self.options
        h = inputs.x if options.h_dtype is None else results.h
        needs_branch = options.h_dtype is not None and (wanted.gate or options.is_sandwich)
        assert h is not None
        assert results.rstd is not None
        return Saved(
            h=h,
            mean=results.mean,
            rstd=results.rstd,
            weight=inputs.weight,
            gate=inputs.gate,
            out_gate=inputs.out_gate,
            x=inputs.x if needs_branch else None,
            pre_bias=inputs.pre_bias if needs_branch else None,
            bias=inputs.bias if wanted.out_gate or options.activation else None,
            branch_weight=inputs.branch_weight,
            branch_rstd=results.branch_rstd,
        )

    def backward_inputs(
        self, saved: Saved[jax.Array], cotangents: Results[jax.Array]
    ) -> BackwardInputs[jax.Array]:
        d_y = jnp.zeros_like(saved.h) if cotangents.y is None else cotangents.y
        return BackwardInputs(d_y=d_y, d_h=cotangents.h, **saved.named())


class _Tangent(_RowOperation[TangentInputs[Any], TangentResults[Any]]):
    @property
    def name(self) -> str:
        return f"{self.options.name}_tangent"

    def axes(self) -> tuple[TangentInputs[Labels], TangentResults[Labels]]:
        row, results = self._labels(), _Forward(self.options).axes()[1]
        return TangentInputs.filled(row), TangentResults(y_dot=row, h_dot=row, **results.named())

    def launch(self, inputs: Any, wanted: Any, target: Target, config: Any = None) -> Any:
        return tangent.tangent(self.options, inputs, wanted, target, config)

    def configs(self, inputs: Any, wanted: Any, target: Target) -> Iterable[Any]:
        return forward.configs(self.options, inputs, wanted, target)

    def reference(self, inputs: TangentInputs[jax.Array]) -> TangentResults[jax.Array]:
        return with_tangents(_Forward(self.options).reference, inputs, Inputs, TangentResults)


class _Backward(_RowOperation[BackwardInputs[Any], Gradients[Any]]):
    @property
    def name(self) -> str:
        return f"{self.options.name}_backward"

    def axes(self) -> tuple[BackwardInputs[Labels], Gradients[Labels]]:
        return BackwardInputs.filled(self._labels()), Gradients.filled(self._labels())

    def launch(
        self,
        inputs: BackwardInputs[jax.Array],
        wanted: Gradients[Shape],
        target: Target,
        config: Any = None,
    ) -> Gradients[jax.Array]:
        return backward.backward(self.options, inputs, wanted, target, config)

    def configs(
        self, inputs: BackwardInputs[Any], wanted: Gradients[Shape], target: Target
    ) -> Iterable[Any]:
        return backward.configs(self.options, inputs, wanted, target)

    def reference(self, inputs: BackwardInputs[jax.Array]) -> Gradients[jax.Array]:
        inputs = reference.with_fresh_statistics(self.options, inputs, self._average)
        return reference.backward(self.options, inputs, self._average)
