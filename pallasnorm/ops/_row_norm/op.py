"""Runs a row norm on its reference or on its kernels, which it describes as `Operation`s."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm._operands import DOT, Named, broadcast_shape
from pallasnorm._types import Implementation, Quantized, Stats
from pallasnorm.formulas._derivatives import COTANGENT, gradients, reads, saved_results
from pallasnorm.kernels._common.axes import reshape
from pallasnorm.kernels._row_norm import operands
from pallasnorm.kernels._row_norm.operands import Options
from pallasnorm.kernels._target import Target
from pallasnorm.ops._arithmetic import Average, with_tangents
from pallasnorm.ops._composition import loadable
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
    from pallasnorm.kernels._row_norm import backward, forward

type _Arrays = Named[Any]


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


def _compute(spec: Spec, kernels: Run | None) -> _Arrays:
    options, x = spec.options, spec.inputs.x
    if spec.group_size:
        return _compute(_by_group(spec), kernels).map(lambda array: array.reshape(x.shape))
    first, end = spec.axes[0], spec.axes[-1] + 1
    wanted = options.dtypes.map(Result)
    if spec.return_stats:
        wanted |= Named(**dict.fromkeys(options.norm.statistics, FLOAT32))
    if options.scaling is not None:
        is_exponent = options.scaling.power_of_two
        wanted |= Named(scales=Result(np.dtype(jnp.float8_e8m0fnu)) if is_exponent else FLOAT32)

    if kernels is None:
        average = Average(spec.axes, spec.mask, spec.replicas)
        results = reference.forward(options, spec.inputs, average).only(wanted)
    else:
        width_rank = 2 if options.block else len(spec.axes)
        own = dataclasses.replace(options, width_rank=width_rank, inner_rank=_inner_rank(spec))
        rows = spec.inputs.map(lambda array: _as_rows(loadable(array), spec, own))
        results = kernels(_Forward(own), rows, wanted)

    blocks = math.prod(x.shape[first:end]) // options.block if options.block else 1
    per_row = tuple(1 if axis in spec.axes else size for axis, size in enumerate(x.shape))
    shapes = Named(mean=per_row, rstd=per_row, scales=(*x.shape[:first], blocks, *x.shape[end:]))
    return results.map(
        lambda array, shape: array.reshape(x.shape if shape is None else shape), shapes
    )


def _why_unsupported(spec: Spec, target: Target) -> str | None:
    spec = _by_group(spec) if spec.group_size else spec
    x, first, end = spec.inputs.x, spec.axes[0], spec.axes[-1] + 1
    if spec.mask is not None:
        return "they take no `mask`"
    if spec.replicas is not None:
        return "they take no `axis_name` for a row's statistics"
    if end - first != len(spec.axes):
        return f"they normalise adjacent axes, but `axis` is {spec.axes}"
    if reason := spec.options.why_no_rule():
        return reason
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
class _RowOperation(Operation[_Arrays, _Arrays]):
    options: Options

    def counts(self, inputs: _Arrays) -> dict[str, int]:
        return {"rows": self.elements(inputs) // max(self._width(inputs), 1)}

    def why_unsupported(self, inputs: _Arrays, target: Target) -> str | None:
        return operands.why_unsupported(self.options, self._width(inputs), target)

    def needs_whole(self, label: Label) -> bool:
        return str(label).startswith("width")

    @property
    def _average(self) -> Average:
        end = -self.options.inner_rank
        return Average(tuple(range(end - self.options.width_rank, end)))

    def _width(self, inputs: _Arrays) -> int:
        return math.prod(broadcast_shape(inputs)[axis] for axis in self._average.axes)

    def _labels(self, *, per_row: bool = False) -> Labels:
        width = (None if per_row else f"width_{axis}" for axis in range(self.options.width_rank))
        return *width, *(f"inner_{axis}" for axis in range(self.options.inner_rank))

    def _as_rows(self, names: Iterable[str]) -> Named[Labels]:
        return Named(**dict.fromkeys(names, self._labels()))

    @property
    def _statistics(self) -> list[str]:
        return [name for node in self.options.norms for name in node.param.statistics]


class _Forward(_RowOperation, Differentiable[_Arrays, _Arrays, _Arrays, _Arrays]):
    @property
    def name(self) -> str:
        return f"{self.options.name}_forward"

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        per_row, results = self._labels(per_row=True), self._as_rows(self.options.formula.named())
        scales = (self._labels()[0], None) if self.options.block else per_row
        statistics = Named(scales=scales, **dict.fromkeys(self._statistics, per_row))
        return self._as_rows(self.options.inputs), results | statistics

    def kernel(self) -> Any:
        return forward.forward, forward.configs

    def reference(self, inputs: _Arrays) -> _Arrays:
        return reference.forward(self.options, inputs, self._average)

    @property
    def saves_launches(self) -> bool:
        return self.options.norm.centred or self.options.inner_rank > 0 or self.options.is_quantised

    def backward(self) -> "_Backward":
        return _Backward(self.options)

    def tangent(self) -> "_Tangent":
        return _Tangent(self.options)

    def covers(self, name: str) -> bool:
        return not self.options.is_quantised and name in self.options.sloped_inputs

    def needed_results(self) -> Named[Result]:
        saved = self.options.dtypes.only(saved_results(self.options.formula)).map(Result)
        return saved | Named(**dict.fromkeys(self._statistics, FLOAT32))

    def save(self, inputs: _Arrays, results: _Arrays, wanted: _Arrays) -> _Arrays:
        return (inputs | results).having(
            reads(gradients(self.options.formula).only(wanted).values())
        )

    def backward_inputs(self, saved: _Arrays, cotangents: _Arrays) -> _Arrays:
        given = cotangents.only(self.options.formula).named().items()
        return saved | Named(**{COTANGENT + name: cotangent for name, cotangent in given})


class _Tangent(_Forward):
    @property
    def name(self) -> str:
        return f"{self.options.name}_tangent"

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        (inputs, results), formula = super().axes(), self.options.formula
        input_dots, result_dots = (
            self._as_rows(n + DOT for n in x.named()) for x in (inputs, formula)
        )
        return inputs | input_dots, results | result_dots

    def reference(self, inputs: _Arrays) -> Any:
        return with_tangents(super().reference, inputs, Named, self.axes()[1])


class _Backward(_RowOperation):
    @property
    def name(self) -> str:
        return f"{self.options.name}_backward"

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        names = [*self.options.backward_inputs, *self._statistics]
        return self._as_rows(names), self._as_rows(self.options.inputs)

    def kernel(self) -> Any:
        return backward.backward, backward.configs

    def reference(self, inputs: _Arrays) -> _Arrays:
        return reference.backward(self.options, inputs, self._average)
