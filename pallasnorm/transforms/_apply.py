"""The way in to this package: `apply` calls an operation, with every rule in place."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax.interpreters import ad, batching, mlir

from pallasnorm._types import Arrays
from pallasnorm.kernels._target import Target
from pallasnorm.transforms import _autodiff, _batching, _bind, _partition
from pallasnorm.transforms._call import Call, Operation, Result
from pallasnorm.transforms._primitive import kernel_p

kernel_p.def_abstract_eval(_bind.result_types)
ad.primitive_jvps[kernel_p] = _autodiff.jvp
batching.primitive_batchers[kernel_p] = _batching.fold
mlir.register_lowering(kernel_p, functools.partial(_partition.lower, on_cuda=True), platform="cuda")
mlir.register_lowering(kernel_p, functools.partial(_partition.lower, on_cuda=False))


# Under `jit` the rules are traced once for each shape, in eager code too.
@functools.partial(jax.jit, static_argnums=0)
def pallasnorm_op(call: Call, *inputs: jax.Array) -> list[jax.Array]:
    if call.operation.is_pooled():
        return _autodiff.bind_pooled(call, _bind.align(call, inputs))
    return _bind.bind(call, inputs)


def apply(
    operation: Operation,
    inputs: Arrays,
    result_dtypes: Mapping[str, np.dtype],
    *,
    target: Target,
    or_reference: bool,
) -> Arrays:
    call = Call(
        operation=operation,
        inputs=tuple(inputs),
        results=tuple(Result(name, dtype) for name, dtype in result_dtypes.items()),
        target=target,
        or_reference=or_reference,
    )
    return call.name_results(pallasnorm_op(call, *inputs.values()))
