"""Runs a channel norm on its reference or on its kernels, which it describes as `Operation`s."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallasnorm._operands import Named
from pallasnorm._replicas import ReplicaGroup
from pallasnorm._types import Implementation
from pallasnorm.formulas._derivatives import (
    COTANGENT,
    crosses_norm,
    gradients,
    reads,
    saved_results,
)
from pallasnorm.formulas._expressions import Formula
from pallasnorm.kernels._channel_norm.gradients import (
    SUMS,
    Passes,
    for_a_pass,
    gradients_of,
    relu_input,
)
from pallasnorm.kernels._channel_norm.operands import Geometry, Options
from pallasnorm.kernels._target import Target
from pallasnorm.ops._arithmetic import Average, moments
from pallasnorm.ops._channel_norm import channels, reference
from pallasnorm.ops._channel_norm.spec import Spec
from pallasnorm.ops._family import Family
from pallasnorm.ops._implementation import importing_kernels, why_not_float64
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
    from pallasnorm.kernels._channel_norm import backward, forward, passes
    from pallasnorm.kernels._channel_norm.launcher import Launcher

type _Arrays = Named[Any]

STATISTICS = Named(mean=FLOAT32, var=FLOAT32)
_SIGNS = Named(signs=Result(np.dtype(np.int32)))


def run(spec: Spec, implementation: Implementation | None) -> Any:
    """Gives y, and for a batch norm in training `(y, mean, var)`."""
    results = FAMILY.call(spec, implementation)
    if results.mean is None:
        return results.y
    stats = results.mean, results.var
    return results.y, *jax.tree.map(lambda x: x.squeeze(spec.options.reduced_axes), stats)


def _compute(given: Spec, kernels: Run | None) -> _Arrays:
    return channels.simplified(functools.partial(_compute_simplified, kernels), given)


def _compute_simplified(kernels: Run | None, spec: Spec) -> _Arrays:
    wanted = spec.options.dtypes.map(Result)
    if spec.groups is not None:
        split = channels.in_groups(spec)
    else:
        split = channels.in_words(spec) if kernels and channels.keeps_signs(spec) else spec
        wanted |= STATISTICS if spec.options.training else Named()
    options, inputs = split.options, split.inputs
    if kernels is None:
        average = Average(options.reduced_axes + options.group_axes, split.mask, spec.replicas)
        results = reference.forward(options, inputs, average).only(wanted)
    else:
        operation = Forward(options, spec.replicas if inputs.x.size else None)
        results = kernels(operation, inputs, wanted)
    return results if split is spec else results.map(lambda x: channels.merged(x, spec))


def _why_unsupported(spec: Spec, target: Target) -> str | None:
    if spec.mask is not None:
        return "they take no `mask`"
    return spec.options.why_no_rule() or why_not_float64(spec.inputs, spec.options.y_dtype)


FAMILY = Family(_compute, _why_unsupported)


@dataclasses.dataclass(frozen=True)
class ChannelOperation(Operation[_Arrays, _Arrays]):
    options: Options
    replicas: ReplicaGroup | None = None

    def counts(self, inputs: _Arrays) -> dict[str, int]:
        geometry = Geometry.of(self.options, inputs)
        all_channels = math.prod(geometry.batch) * geometry.channels
        return {"values a channel": geometry.count, "channels": all_channels}

    def elements(self, inputs: _Arrays) -> int:
        return math.prod(self.counts(inputs).values())

    def needs_whole(self, label: Label) -> bool:
        return label == "word"

    def reduces_across(self, label: Label) -> bool:
        return self.options.training and label in [self.x_axes[a] for a in self.average.axes]

    def across(self, replicas: ReplicaGroup) -> Self:
        return dataclasses.replace(self, replicas=replicas)

    @property
    def x_axes(self) -> Labels:
        """They serve for an input with one value a channel too, since that broadcasts."""
        named = dict(zip(self.options.channel_axes, ("channels", self.options.inner), strict=False))
        return tuple(named.get(axis, f"reduced{axis}") for axis in range(self.options.rank))

    def labelled(self, names: Iterable[str]) -> Named[Labels]:
        signs = ("channels", *self.x_axes[: self.options.axis])
        return Named(**{name: signs if name == "signs" else self.x_axes for name in names})

    @property
    def average(self) -> Average:
        return Average(self.options.reduced_axes + self.options.group_axes, replicas=self.replicas)


class Forward(ChannelOperation, Differentiable[_Arrays, _Arrays, _Arrays, _Arrays]):
    @property
    def name(self) -> str:
        return f"{self.options.name}_forward"

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        kept, results = self.options.channel_axes, [*self.options.formula.named(), "signs"]
        stats = tuple(label if axis in kept else None for axis, label in enumerate(self.x_axes))
        return self.labelled(self.options.inputs), self.labelled(results) | Named(
            mean=stats, var=stats
        )

    def kernel(self) -> Any:
        return forward.forward, forward.configs

    def reference(self, inputs: _Arrays) -> _Arrays:
        return reference.forward(self.options, inputs, self.average)

    def with_collectives(self, inputs: _Arrays, wanted: _Arrays, run: Run) -> _Arrays:
        """Each replica measures its own values, and normalises them by the moments of all."""
        options = self.options
        measure = dataclasses.replace(options, formula=Named(y=options.norms[0]))
        own = run(Forward(measure), inputs.having(measure.inputs), STATISTICS)
        mean, var = moments(own.mean, Average((), replicas=self.replicas), own.var)
        formula = options.formula.map(lambda result: for_a_pass(options, result))
        normalise, found = (
            Forward(dataclasses.replace(options, formula=formula)),
            Named(mean=mean, var=var),
        )
        return (
            run(normalise, inputs | found, options.dtypes.map(Result) | _SIGNS.only(wanted)) | found
        )

    def backward(self) -> "Backward":
        return Backward(self.options, self.replicas)

    def covers(self, name: str) -> bool:
        return name in self.options.sloped_inputs

    def needed_results(self) -> Named[Result]:
        options = self.options
        saved = options.dtypes.only(saved_results(options.formula)).map(Result)
        saved |= STATISTICS if options.training else Named()
        if options.has_signs:
            return saved | _SIGNS
        # y has the sign of ReLU's input, and the next layer keeps it in memory anyway.
        return saved if relu_input(options) is None else saved | Named(y=Result(options.y_dtype))

    def save(self, inputs: _Arrays, results: _Arrays, wanted: _Arrays) -> _Arrays:
        needed = reads(gradients_of(self.options).only(wanted).values())
        # The statistics' cotangents go to h, and so to whatever that is computed from.
        return (inputs | results).having({*needed, "mean", "var"})

    def backward_inputs(self, saved: _Arrays, cotangents: _Arrays) -> _Arrays:
        given = cotangents.dropping(["signs"]).named().items()
        inputs = saved | Named(**{COTANGENT + name: cotangent for name, cotangent in given})
        needed = {COTANGENT + "y"}
        # The statistics' cotangents join x̂'s, so x̂ must get one, if only a zero.
        found = gradients(self.options.formula, {*needed, *inputs.named()})
        if self.options.training and not any(map(crosses_norm, found.values())):
            needed = {COTANGENT + name for name in self.options.formula.named()}
        missing = sorted(needed.difference(inputs.named()))
        return inputs | Named(**{name: self.zero_cotangent(inputs) for name in missing})

    def zero_cotangent(self, inputs: _Arrays) -> jax.Array:
        """For a result, from the backward pass's other inputs."""
        like = self.options.by_shape(inputs.dropping(["signs"]))[0].values()[:1]
        return jnp.zeros_like(*like or [inputs.mean])


class Backward(ChannelOperation):
    @property
    def name(self) -> str:
        return f"{self.options.name}_backward"

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        names = [*self.options.backward_inputs, *"d_mean d_var mean signs var".split()]
        return self.labelled(names), self.labelled(self.options.inputs)

    def kernel(self) -> Any:
        return backward.backward, backward.configs

    def reference(self, inputs: _Arrays) -> _Arrays:
        return reference.backward(self.options, inputs, self.average)

    def with_collectives(self, inputs: _Arrays, wanted: _Arrays, run: Run) -> _Arrays:
        """Each replica runs the first pass, and then the second with the means over all."""
        options, replicas, shape = self.options, self.replicas, inputs.d_y.shape
        assert replicas is not None
        axes = tuple(len(shape) + axis for axis in options.reduced_axes)
        count, total = math.prod(shape[axis] for axis in axes), Result(FLOAT32.dtype, axes)
        plan = Passes.of(options, inputs.named(), wanted.named(), count * replicas.size)

        def run_pass(formula: Formula, inputs: _Arrays, *, is_second: bool) -> _Arrays:
            written, summed = options.by_shape(formula)
            operation = _Pass(dataclasses.replace(options, formula=formula), is_second=is_second)
            inputs = inputs.having({"d_y", *reads(formula.values())})
            return run(operation, inputs, wanted.only(written) | summed.map(lambda _: total))

        own = run_pass(plan.first, inputs, is_second=False)
        if not plan.second.values():
            return own
        # The replicas share their statistics, but each may have a weight of its own.
        channels = options.by_shape(inputs)[1] | own.having(SUMS)
        shares = reference.one_pass(options, plan.shares(count), channels)
        means = Average(options.group_axes, replicas=replicas)(shares)
        means = means.map(lambda mean, share: jnp.broadcast_to(mean, share.shape), shares)
        return own | run_pass(plan.second, inputs | means, is_second=True)


@dataclasses.dataclass(frozen=True)
class _Pass(Backward):
    """One of the backward passes. Its formula has the gradients."""

    is_second: bool = False

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        return self.labelled({"d_y", *self.options.inputs}), self.labelled(
            self.options.formula.named()
        )

    def launch(
        self, inputs: _Arrays, wanted: _Arrays, target: Target, config: Any = None
    ) -> _Arrays:
        options = self.options
        launch = Launcher(Geometry.of(options, inputs), target, self.name)
        return passes.launch_pass(
            options, launch, options.formula, inputs, wanted, None, is_second=self.is_second
        )

    def reference(self, inputs: _Arrays) -> _Arrays:
        return reference.one_pass(self.options, self.options.formula, inputs)
