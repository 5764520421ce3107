"""What a call of a row norm or a channel norm computes."""

import dataclasses
import functools
from typing import Any

import numpy as np

from pallasnorm._operands import Named
from pallasnorm.formulas._derivatives import COTANGENT, crosses_norm, gradients, reads
from pallasnorm.formulas._expressions import ZERO, Expr, Formula, Norm, nodes_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Definition:
    """Its results all have x's shape, and one of them is y.

    Attributes:
      dtypes: What each result is rounded to.
    """

    formula: Formula
    dtypes: Named[np.dtype]

    @functools.cached_property
    def norms(self) -> list[Expr]:
        """Its `normalise` nodes, from the first to the last."""
        return nodes_of(self.formula.values(), "normalise")

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        return frozenset[str]().union(*(result.inputs for result in self.formula.values()))

    @functools.cached_property
    def sloped_inputs(self) -> frozenset[str]:
        """The inputs that have a gradient. For those that a norm reads, it must cross that norm.

        A `stop_gradient` or a step such as `sign` can leave an input with none.
        """
        normalised = {name for norm in self.norms for name in norm.inputs}
        return frozenset(
            name
            for name, gradient in gradients(self.formula).named().items()
            if (crosses_norm(gradient) if name in normalised else gradient != ZERO)
        )

    @property
    def backward_inputs(self) -> list[str]:
        """All that a backward pass could read, beside the statistics."""
        results = self.formula.named()
        return [*self.inputs, *results, *(COTANGENT + name for name in results)]

    @property
    def norm(self) -> Norm:
        last: Norm = self.norms[-1].param
        return last

    @property
    def y_dtype(self) -> np.dtype:
        return self.dtypes["y"]

    def saved_bytes(self, inputs: Named[Any], *, is_frozen: bool = False) -> int:
        """Of the arrays of x's size that the backward pass reads, beside the cotangents.

        With `is_frozen`, no smaller input has a gradient.
        """
        if self.why_no_rule():
            return 0
        size = inputs.x.size
        large = {n: x.dtype for n, x in inputs.named().items() if x.size == size}
        trained = [
            name
            for name, x in inputs.named().items()
            if x.size > 1 and x.dtype.kind not in "biu" and (name in large or not is_frozen)
        ]
        needed, dtypes = _read_for(self.formula, *trained), large | self.dtypes.named()
        return int(size * sum(dtypes[name].itemsize for name in needed & dtypes.keys()))

    def why_no_rule(self) -> str | None:
        for node in nodes_of(self.formula.values(), "function"):
            return f"they have no rule for {node.param[1]}, which `activation` holds"
        return None


@functools.lru_cache(1024)
def _read_for(formula: Formula, *trained: str) -> set[str]:
    return reads(gradients(formula).having(trained).values())
