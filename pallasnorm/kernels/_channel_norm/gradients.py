"""Derives the formula of each channel norm pass from the formula of the call.

    forward, second pass:   x̂ = (h - mean) * rstd, and the rest of the formula
    backward, first pass:   the gradients that do not go through the norm;  Σ g and Σ g * x̂
    in between:             over a group, the means of `g * weight` and of `g * weight * x̂`
    backward, second pass:  d_h = (g * weight - mean_g - x̂ * mean_gx) * rstd
                                  + (d_mean + 2 * (h - mean) * d_var) / count

`g * weight` is x̂'s cotangent, where `weight` is the product of all its per-channel factors. So the
two sums are also the gradients of a bias and of a weight.
"""

import dataclasses
import functools
from collections.abc import Collection

from pallasnorm._operands import Named
from pallasnorm.formulas._derivatives import crosses_norm, gradients, reads
from pallasnorm.formulas._expressions import (
    ONE,
    ZERO,
    Expr,
    Formula,
    Norm,
    apply,
    input_named,
    nodes_of,
    rewrite,
    substitute,
)
from pallasnorm.kernels._channel_norm.operands import Options

SUMS = "sum_g", "sum_gx"
_MEAN = input_named("mean")


def by_given_statistics(norm: Norm, h: Expr) -> Expr:
    return (h - _MEAN) * _rstd(norm)


def _rstd(norm: Norm) -> Expr:
    return apply("rsqrt", input_named("var") + norm.epsilon)


@functools.lru_cache(4096)
def factored(options: Options, node: Expr) -> tuple[Expr, Expr]:
    """Splits a product into its per-channel factors and the rest."""
    if node.inputs and all(map(options.is_per_channel, node.inputs)):
        return node, ONE
    if node.op not in ("mul", "neg"):
        return ONE, node
    (a, x), *others = (factored(options, operand) for operand in node.operands)
    if others:
        return a * others[0][0], x * others[0][1]
    return (ONE, node) if a == ONE else (apply("neg", a), x)


def for_a_pass(options: Options, node: Expr) -> Expr:
    """Makes the statistics inputs, and groups per-channel factors so that a loop can hoist them."""

    def change(node: Expr) -> Expr:
        if node.op == "normalise":
            node = by_given_statistics(node.param, *node.operands)
        factor, rest = factored(options, node)
        return factor * rest

    return rewrite(node, change)


@functools.lru_cache(256)
def relu_input(options: Options) -> Expr | None:
    """Returns z if y is `relu(z)` and z's sign saves reading an array, such as a residual."""
    y = options.formula["y"]
    if y.op != "custom" or y.operands[0] != apply("max", z := y.operands[1], 0):
        return None
    found = gradients(options.formula).values()
    spared = reads(found) - reads(substitute(each, {z > 0: _MEAN > 0}) for each in found)
    return None if all(map(options.is_per_channel, spared)) else z


def gradients_of(options: Options, given: Collection[str] | None = None) -> Formula:
    """The gradients, from the `given` cotangents. ReLU's mask may come from y or from `signs`."""
    found = gradients(options.formula, given)
    if (z := relu_input(options)) is None:
        return found
    sign = input_named("signs" if options.has_signs else "y")
    return found.map(lambda gradient: substitute(gradient, {z > 0: sign > 0}))


@dataclasses.dataclass(frozen=True)
class Passes:
    """The formulas of the two backward passes.

    Attributes:
      first: The gradients that do not go through the norm, and the two sums.
      second: The gradients that do, in terms of `mean_g` and `mean_gx`. It may be empty.
      weight: The product of the per-channel factors of x̂'s cotangent.
    """

    first: Formula
    second: Formula
    weight: Expr = ONE

    @classmethod
    def of(
        cls, options: Options, given: Collection[str], wanted: Collection[str], count: int
    ) -> "Passes":
        """`count` is the number of values in a channel."""
        found = gradients_of(options, given).having(wanted)
        late = found.where(crosses_norm)
        prepare = functools.partial(for_a_pass, options)
        if not late.values():
            return cls(found.map(prepare), late)
        [through] = nodes_of(late.values(), "through_norm")
        (cotangent, normalised, _), rstd = through.operands, _rstd(through.param)
        weight, g = factored(options, prepare(cotangent))
        d_mean, d_var = (input_named(n) if n in given else ZERO for n in ("d_mean", "d_var"))
        offset = input_named("mean_g") * rstd - d_mean * (1 / count)
        slope = input_named("mean_gx") * rstd * rstd - d_var * (2 / count)
        d_h = cotangent * rstd - (offset + (normalised.operands[0] - _MEAN) * slope)
        first = found.without(late) | Named(sum_g=g, sum_gx=g * normalised)
        second = late.map(lambda gradient: prepare(substitute(gradient, {through: d_h})))
        return cls(first.map(prepare), second, weight)

    def shares(self, count: int) -> Formula:
        """Each channel's contribution to the means of a group of `count` values, from its sums."""
        scale = self.weight * (1 / count)
        return Named(mean_g=input_named("sum_g") * scale, mean_gx=input_named("sum_gx") * scale)

    def second_from_sums(self, count: int) -> Formula:
        """The second pass in terms of the sums, for groups of one channel."""
        means = {input_named(name): mean for name, mean in self.shares(count).named().items()}
        return self.second.map(lambda gradient: substitute(gradient, means))
