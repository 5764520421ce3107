"""The tangents and the gradients of a formula, which are formulas too.

Each node's Jacobian is symmetric: it is diagonal, or a norm's. So one rule gives both.
"""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from pallasnorm._operands import DOT, Named
from pallasnorm.formulas._evaluation import PREDICATES, RULES
from pallasnorm.formulas._expressions import (
    ZERO,
    Expr,
    Formula,
    Rule,
    apply,
    input_named,
    nodes_of,
    substitute,
)
from pallasnorm.formulas._reading import read_jvp

COTANGENT = "d_"
"""Starts the name of the input that holds a result's cotangent."""


def tangents(formula: Formula, given: Iterable[str]) -> Formula:
    """The results and their tangents, from the inputs with these names, some of them tangents."""
    dots = {input_named(n.removesuffix(DOT)): input_named(n) for n in given if n.endswith(DOT)}

    def dot_of(node: Expr) -> Expr:
        if node not in dots:
            skipped = [ZERO] * (node.op == "custom")
            dots[node] = _tangent(node, [*skipped, *map(dot_of, node.operands[len(skipped) :])])
        return dots[node]

    return formula | Named(**{name + DOT: dot_of(y) for name, y in formula.named().items()})


def gradients(formula: Formula, given: Iterable[str] | None = None) -> Formula:
    """Each input's, from the cotangents among these names, or from those of all the results.

    A result that is `rounded` is saved, so the gradients read it and do not compute it again. A
    saved x̂ serves its own norm's gradient too, which then needs no h.
    """
    names = {COTANGENT + name for name in formula.named()}
    return _gradients(formula, frozenset(names if given is None else names.intersection(given)))


@functools.lru_cache(1024)
def _gradients(formula: Formula, cotangents: frozenset[str]) -> Formula:
    totals = collections.defaultdict[Expr, Expr](lambda: ZERO)
    for name, result in formula.named().items():
        totals[result] += input_named(COTANGENT + name) if COTANGENT + name in cotangents else ZERO
    for node in reversed(nodes_of(formula.values())):
        for i, operand in enumerate(node.operands):
            dots = [totals[node] if i == j else ZERO for j in range(len(node.operands))]
            totals[operand] += _tangent(node, dots) if operand.inputs else ZERO
    results = sorted(saved_results(formula).named().items(), reverse=True)  # Of equals, the first.
    saved = {y: input_named(name) for name, y in results}
    saved |= {y.operands[0]: x for y, x in saved.items() if y.operands[0].op == "normalise"}
    inputs = nodes_of(formula.values(), "input")
    return Named(**{x.param: substitute(totals[x], saved) for x in inputs})


def crosses_norm(gradient: Expr) -> bool:
    return bool(nodes_of([gradient], "through_norm"))


def saved_results(formula: Formula) -> Formula:
    return formula.where(lambda result: result.op == "rounded")


def reads(expressions: Iterable[Expr]) -> set[str]:
    """The arrays from which a backward pass computes them: their inputs and saved statistics."""
    nodes = nodes_of(expressions)
    statistics = (
        name for node in nodes if node.op == "normalise" for name in node.param.statistics
    )
    return {node.param for node in nodes if node.op == "input"}.union(statistics)


def held_across_sums(gradients: Formula) -> int:
    """How many values are computed for a norm's row sums, and read again after them."""
    if not (sums := nodes_of(gradients.values(), "through_norm")):
        return 0
    late = [each for each in gradients.values() if sums[0] in nodes_of([each])]
    before = set(nodes_of(sums[0].operands))
    read_later = {x for node in set(nodes_of(late)) - before for x in node.operands}
    return sum(bool(x.operands) for x in read_later & before - set(sums[0].operands))


def _tangent(node: Expr, dots: Sequence[Expr]) -> Expr:
    operands = node.operands
    if node.op in PREDICATES or all(each == ZERO for each in dots):
        return ZERO
    match node.op:
        case "rounded":
            return dots[0]
        case "select":
            return apply("select", operands[0], *dots[1:])
        case "normalise":
            rstd = input_named(node.param.statistics[-1])
            return apply("through_norm", *dots, node, rstd, param=node.param)
        case "custom":
            tangent: Expr = node.param.tangent(operands[1:], dots[1:])
            return tangent
        case "erf" | "erfc":  # JAX's own is slow from 0.12 on. A kernel's erfc shares this `exp`.
            bell = apply("exp", apply("neg", apply("square", *operands)))
            return dots[0] * (bell * ((2 if node.op == "erf" else -2) / math.sqrt(math.pi)))
    tangent = _rule_of(node.op, len(operands), node.param).tangent(operands, dots)
    return tangent if tangent.inputs else ZERO


@functools.cache
def _rule_of(op: str, count: int, param: Any) -> Rule:
    """JAX's own, so that the slope at a kink is what it is in the user's code."""
    params = [] if param is None else [param]
    types = [jax.ShapeDtypeStruct((), np.float32)] * count
    return read_jvp(lambda *operands: RULES[op](*operands, *params), types)
