"""The channel norms in `jax.numpy`."""

import math

import jax
import jax.numpy as jnp

from pallasnorm._operands import Named
from pallasnorm.formulas._expressions import Formula
from pallasnorm.kernels._channel_norm.gradients import SUMS, Passes, gradients_of, relu_input
from pallasnorm.kernels._channel_norm.operands import WORD, Options
from pallasnorm.ops._arithmetic import Average
from pallasnorm.ops._reference import ArrayEvaluator


def forward(options: Options, inputs: Named[jax.Array], average: Average) -> Named[jax.Array]:
    """Gives the results, and the mean and the variance, which keep the reduced axes."""
    evaluate = ArrayEvaluator(inputs, options.y_dtype, average)
    results = options.formula.map(evaluate.to_store).map(jnp.astype, options.dtypes)
    statistics = Named(**evaluate.statistics).having(["mean", "var"])
    if options.has_signs and (z := relu_input(options)) is not None:
        results |= Named(signs=_pack(options, evaluate(z)))
    return results | (statistics if inputs.x.size else statistics.map(jnp.zeros_like))


def backward(options: Options, inputs: Named[jax.Array], average: Average) -> Named[jax.Array]:
    """What the backward kernels compute, before any sum over a channel."""
    count = math.prod(inputs.d_y.shape[axis] for axis in options.reduced_axes)
    found = gradients_of(options, inputs.named())
    known = found.where(lambda x: x.inputs - {"rstd"} <= inputs.named().keys())
    plan = Passes.of(options, inputs.named(), known.named(), max(count, 1))
    first = one_pass(options, plan.first, inputs)
    if not plan.second.values():
        return first
    shares = one_pass(options, plan.shares(1), inputs | first.having(SUMS))
    return first | one_pass(options, plan.second, inputs | average(shares))


def one_pass(options: Options, formula: Formula, inputs: Named[jax.Array]) -> Named[jax.Array]:
    if inputs.signs is not None:
        inputs |= Named(signs=_unpack(options, inputs.signs))
    found = ArrayEvaluator(inputs, options.y_dtype, Average(())).terms(formula)
    return found if found.signs is None else found | Named(signs=_pack(options, found.signs))


def _pack(options: Options, values: jax.Array) -> jax.Array:
    """A bit for each positive value. After any batch axes, the result is `(words, *positions)`."""
    if options.words:
        values = values.reshape(*values.shape[:-1], options.words, WORD)
    places = jax.lax.broadcasted_iota(
        jnp.int32, (1,) * (values.ndim - 1) + (WORD,), values.ndim - 1
    )
    words = ((values > 0).astype(jnp.int32) << places).sum(-1, jnp.int32)
    return jnp.moveaxis(words, -1, -1 - options.axis)


def _unpack(options: Options, signs: jax.Array) -> jax.Array:
    places = jax.lax.broadcasted_iota(jnp.int32, (1,) * signs.ndim + (WORD,), signs.ndim)
    bits = (jnp.moveaxis(signs, -1 - options.axis, -1)[..., None] >> places) & 1 == 1
    return jax.lax.collapse(bits, bits.ndim - 2) if options.words else bits
