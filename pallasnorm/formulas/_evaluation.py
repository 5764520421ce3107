"""The primitives that a formula may hold, and how one is computed."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallasnorm.formulas._expressions import Expr, input_named, nodes_of

PREDICATES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": jnp.logical_not,
    "is_finite": lambda x: abs(x) < jnp.inf,
}
# JAX gives each one's slope. A kernel runs it as it is, unless `TileEvaluator` has its own.
RULES: dict[str, Callable[..., Any]] = {
    **PREDICATES,
    **{name: getattr(operator, name) for name in ("add", "mul", "neg", "sub")},
    **{
        name: getattr(lax, name)
        for name in (
            "abs ceil cos erf erfc exp exp2 expm1 floor integer_pow log log1p logistic round rsqrt "
            "sign sin sqrt square stop_gradient tanh"
        ).split()
    },
    "clamp": lambda low, x, high: lax.clamp(*jnp.broadcast_arrays(low, x, high)),
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "normal_tail": lambda x: lax.erfc(x * 0.5**0.5) / 2,  # For an x from 0 to 12.
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pow": jnp.power,
    "rounded_product": operator.mul,
    "select": jnp.where,
}
_LARGE = 1e100
_FUNCTIONS = set(
    "cos div erf erfc exp exp2 expm1 log log1p logistic normal_tail pow rsqrt sin sqrt tanh".split()
)


def functions_in(expressions: Iterable[Expr], hoisted: Collection[str] = ()) -> int:
    """How many of their nodes take more than an instruction or two.

    A node that reads only `hoisted` inputs is computed before the loop, and is not counted.
    """
    nodes = nodes_of(expressions)
    return sum(node.op in _FUNCTIONS and not node.inputs.issubset(hoisted) for node in nodes)


def may_be_nan(expressions: Iterable[Expr], varying: Iterable[str]) -> bool:
    """Whether they might not be finite where the inputs of these names are padding."""
    names = set(varying)
    return any(_may_blow_up(x) for x in nodes_of(expressions) if not names.isdisjoint(x.inputs))


def _may_blow_up(node: Expr) -> bool:
    if node.op in ("exp", "exp2", "expm1"):
        return _bounds(*node.operands)[1] > 30
    if node.op in ("div", "log", "rsqrt", "sqrt") or (node.op == "integer_pow" and node.param < 0):
        return _bounds(node.operands[-1])[0] < 1e-10
    return node.op in ("log1p", "pow")


@functools.lru_cache(1024)
def _bounds(node: Expr) -> tuple[float, float]:
    """Of its value, loosely, where the inputs are finite."""
    if node.op == "constant":
        return node.param, node.param
    if node.op in ("add", "max", "min", "mul", "neg"):
        function = {"max": max, "min": min}.get(node.op) or RULES[node.op]
        corners = [function(*x) for x in itertools.product(*map(_bounds, node.operands))]
        return max(min(corners), -_LARGE), min(max(corners), _LARGE)
    return 0 if node.op in ("abs", "exp", "exp2", "logistic", "square") else -_LARGE, _LARGE


class Evaluator:
    """Computes each node once. A subclass adds the nodes that are not elementwise."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.values = {input_named(name): value for name, value in inputs.items()}

    def __call__(self, node: Expr) -> Any:
        if node not in self.values:
            self.values[node] = self.compute(node) if node.op not in _NUMBERS else node.param
        return self.values[node]

    def compute(self, node: Expr) -> Any:
        return self.apply(node.op, [*map(self, node.operands), *parameters_of(node)])

    def apply(self, op: str, arguments: list[Any]) -> Any:
        return RULES[op](*arguments)


_NUMBERS = ("constant", "zero")


def parameters_of(node: Expr) -> list[Any]:
    return [] if node.param is None else [node.param]
