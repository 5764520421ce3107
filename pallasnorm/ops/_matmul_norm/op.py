"""A batch norm of a matrix product, as `Operation`s. Each direction is two passes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pallasnorm._operands import Named, broadcast_shape
from pallasnorm.formulas._derivatives import reads
from pallasnorm.formulas._expressions import Formula, input_named, substitute
from pallasnorm.kernels._channel_norm.gradients import SUMS, Passes, for_a_pass, relu_input
from pallasnorm.kernels._channel_norm.operands import WORD
from pallasnorm.kernels._matmul_norm import limits
from pallasnorm.kernels._target import Target
from pallasnorm.ops._arithmetic import Average, moments
from pallasnorm.ops._channel_norm import channels
from pallasnorm.ops._channel_norm import op as channel_norm
from pallasnorm.ops._channel_norm import reference as norm_reference
from pallasnorm.ops._family import Family
from pallasnorm.ops._implementation import importing_kernels
from pallasnorm.ops._matmul_norm import reference
from pallasnorm.ops._matmul_norm.reference import FACTORS
from pallasnorm.ops._matmul_norm.spec import Spec
from pallasnorm.transforms._operation import FLOAT32, Label, Labels, Result, Run

with importing_kernels():
    from pallasnorm.kernels._matmul_norm import launcher
    from pallasnorm.transforms._call import Call

type _Arrays = Named[Any]

_X = Named(x=FLOAT32)


def _compute(given: Spec, kernels: Run | None) -> _Arrays:
    factors, rank = given.factors(), given.options.rank

    def by_reference(factors: _Arrays, inputs: _Arrays) -> _Arrays:
        own = dataclasses.replace(given, inputs=inputs)
        results: _Arrays = channel_norm.FAMILY.compute(
            own.after(reference.with_product(factors, rank).x), None
        )
        return results

    def on_kernels(spec: Any) -> _Arrays:
        assert kernels is not None
        wanted = spec.options.dtypes.map(Result) | channel_norm.STATISTICS
        inputs, options = spec.inputs.dropping(["x"]) | factors, spec.options
        if relu_input(options) is not None and given.shape[-1] % WORD == 0:
            options = dataclasses.replace(options, words=given.shape[-1] // WORD)
        return kernels(_Forward(options, spec.replicas), inputs, wanted)

    if kernels is None:  # Its backward pass computes the product again, as the kernels' does.
        results: _Arrays = jax.checkpoint(by_reference)(factors, given.inputs)
        return results
    product = jax.ShapeDtypeStruct(given.shape, given.inputs.x.dtype)
    return channels.simplified(on_kernels, given.after(product))


def _why_unsupported(spec: Spec, target: Target) -> str | None:
    *rows, channels = spec.shape
    x, options = spec.inputs.x, spec.options
    elements = spec.inputs.dropping(["x", "matrix"]).where(
        lambda a: not spec.takes_as_small(a.shape)
    )
    if any(a.shape != spec.shape for a in elements.values()):
        return "they take only operands that have y's shape, or one value a channel"
    dtypes = [a.dtype for a in (x, spec.inputs.matrix, *elements.values())]
    return options.why_no_rule() or limits.why_unsupported(
        math.prod(rows), x.shape[-1], channels, [*dtypes, *options.dtypes.values()], target
    )


FAMILY = Family(_compute, _why_unsupported)


class _OfProduct(channel_norm.ChannelOperation):
    """It takes x's factors in the place of x."""

    def counts(self, inputs: _Arrays) -> dict[str, int]:
        return {"rows": math.prod(inputs.input.shape[-self.options.rank : -1])}

    def elements(self, inputs: _Arrays) -> int:
        rows = broadcast_shape(inputs.having(["input"]))[:-1]
        return math.prod(rows) * int(inputs.matrix.shape[-1])

    def why_unsupported(self, inputs: _Arrays, target: Target) -> str | None:
        rows, (depth, channels) = self.counts(inputs)["rows"], inputs.matrix.shape[-2:]
        return limits.why_unsupported(rows, depth, channels, [inputs.input.dtype], target)

    def needs_whole(self, label: Label) -> bool:
        return label in ("channels", "depth", "words")

    def fixed_sizes(self) -> dict[Label, int]:
        return {"words": self.options.words or 1}

    def labelled(self, names: Iterable[str]) -> Named[Labels]:
        *rows, channels = self.x_axes
        factors = Named(input=(*rows, "depth"), matrix=(*rows, "depth", channels))
        found = super().labelled(names).dropping(["x"])
        return found | factors | Named(signs=("words", *rows)).only(found)

    def _total(self, inputs: _Arrays) -> Result:
        """A sum over the rows."""
        return Result(
            FLOAT32.dtype, tuple(inputs.input.ndim + a for a in self.options.reduced_axes)
        )


class _InPasses(_OfProduct):
    """On one device it runs the same passes as across replicas, with no collective between."""

    def launch(
        self, inputs: _Arrays, wanted: _Arrays, target: Target, config: Any = None
    ) -> _Arrays:
        def run(operation: Any, inputs: Any, wanted: Any) -> Any:
            return operation.launch(
                inputs, _shapes(operation, inputs, wanted, target), target, config
            )

        found = self.with_collectives(inputs, wanted.map(_as_result), run)
        # A pass has no batch axis that only the other pass's inputs have.
        return wanted.map(lambda like, result: jnp.broadcast_to(result, like.shape), found)

    def configs(self, inputs: _Arrays, wanted: _Arrays, target: Target) -> Iterator[Any]:
        """Those of each pass, in turns."""
        found = []

        def run(operation: Any, inputs: Any, wanted: Any) -> Any:
            shapes = _shapes(operation, inputs, wanted, target)
            found.append(list(operation.configs(inputs, shapes, target)))
            return shapes.map(jnp.zeros_like)

        results = wanted.map(_as_result)
        jax.eval_shape(lambda inputs: self.with_collectives(inputs, results, run), inputs)
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*found)))

    def _run_pass(
        self, run: Run, step: str, formula: Formula, inputs: _Arrays, wanted: _Arrays
    ) -> _Arrays:
        options = dataclasses.replace(self.options, formula=formula)
        needed = inputs.having({*FACTORS, *reads(formula.values())})
        return run(_Pass(options, step=step), needed, wanted) if wanted.values() else Named()


def _as_result(shape: Any) -> Result:
    return Result(shape.dtype, tuple(axis for axis, size in enumerate(shape.shape) if size == 1))


def _shapes(operation: Any, inputs: _Arrays, wanted: _Arrays, target: Target) -> Any:
    modes = {"target": target, "or_reference": False, "may_gather": False}
    call = Call(operation=operation, inputs=tuple(inputs.named()), wanted=wanted, **modes)  # type: ignore[arg-type]
    return call.name_results(call.result_shapes(inputs.values()))


class _Forward(_InPasses, channel_norm.Forward):
    @property
    def name(self) -> str:
        return "matmul_norm_forward"

    def reference(self, inputs: _Arrays) -> _Arrays:
        return super().reference(reference.with_product(inputs, self.options.rank))

    def with_collectives(self, inputs: _Arrays, wanted: _Arrays, run: Run) -> _Arrays:
        options, statistics = self.options, channel_norm.STATISTICS
        measured = Named(y=options.norms[0])
        found = self._run_pass(run, "moments", measured, inputs, statistics)
        if self.replicas:
            mean, var = moments(found.mean, Average((), replicas=self.replicas), found.var)
            found = Named(mean=mean, var=var)
        formula = (options.formula | Named(signs=options.formula.y)).only(wanted)
        formula = formula.map(functools.partial(for_a_pass, options))
        return found | self._run_pass(run, "forward", formula, inputs | found, wanted.only(formula))

    def backward(self) -> "_Backward":
        return _Backward(self.options, self.replicas)

    def covers(self, name: str) -> bool:
        return super().covers("x" if name in FACTORS else name)

    def save(self, inputs: _Arrays, results: _Arrays, wanted: _Arrays) -> _Arrays:
        return super().save(inputs, results, _of_formula(wanted)) | inputs.having(FACTORS)

    def zero_cotangent(self, inputs: _Arrays) -> jax.Array:
        product = reference.with_product(inputs.having(FACTORS), self.options.rank).x
        return jnp.zeros_like(product, self.options.y_dtype)


def _of_formula(gradients: _Arrays) -> _Arrays:
    """Those of the factors come from x's."""
    return gradients.dropping(FACTORS) | (_X if gradients.having(FACTORS).values() else Named())


class _Backward(_InPasses, channel_norm.Backward):
    @property
    def name(self) -> str:
        return "matmul_norm_backward"

    def reference(self, inputs: _Arrays) -> _Arrays:
        rank = self.options.rank
        found = super().reference(reference.with_product(inputs, rank))
        return reference.through_product(found, inputs, rank)

    def with_collectives(self, inputs: _Arrays, wanted: _Arrays, run: Run) -> _Arrays:
        options, count = self.options, self.counts(inputs)["rows"]
        average = Average((), replicas=self.replicas)
        plan = Passes.of(
            options,
            inputs.named(),
            _of_formula(wanted).named(),
            count * average.count(inputs.input),
        )
        sums = plan.first.having(SUMS).map(lambda _: self._total(inputs))
        own = self._run_pass(run, "sums", plan.first, inputs, wanted.only(plan.first) | sums)
        if not plan.second.values():
            return own
        small = options.by_shape(inputs)[1] | own.having(SUMS)
        means = average(norm_reference.one_pass(options, plan.shares(count), small))

        # A residual's gradient is the masked cotangent: one array to read, in the place of several.
        batch = own.sum_g.shape[: -options.rank]
        written = options.by_shape(own)[0].where(
            lambda x: x.dtype == inputs.input.dtype and x.shape[: len(batch)] == batch
        )
        known = {plan.first[name]: input_named(f"d_{name}") for name in written.named()}
        second = plan.second.map(lambda gradient: substitute(gradient, known))
        given = inputs | means | Named(**{f"d_{n}": x for n, x in written.named().items()})
        return own | self._run_pass(run, "backward", second, given, wanted.without(own))


@dataclasses.dataclass(frozen=True)
class _Pass(_OfProduct):
    """One launch. Its formula has its results, and an `x` there is the product's gradient."""

    step: str = ""

    @property
    def name(self) -> str:
        return f"matmul_norm_{self.step}"

    def reduces_across(self, label: Label) -> bool:
        return False

    def axes(self) -> tuple[Named[Labels], Named[Labels]]:
        statistics = channel_norm.STATISTICS.map(
            lambda _: (*[None] * (self.options.rank - 1), "channels")
        )
        results = (
            statistics if self.step == "moments" else self.labelled(self.options.formula.named())
        )
        return self.labelled(self.options.inputs), results

    def kernel(self) -> Any:
        return tuple(
            functools.partial(f, step=self.step) for f in (launcher.launch, launcher.configs)
        )

    def reference(self, inputs: _Arrays) -> _Arrays:
        options = self.options
        own = reference.with_product(inputs, options.rank)
        if self.step == "moments":
            return norm_reference.forward(options, own, self.average).having(["mean", "var"])
        found = norm_reference.one_pass(options, options.formula, own)
        return reference.through_product(found, inputs, options.rank)
