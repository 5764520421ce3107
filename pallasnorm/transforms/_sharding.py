from pallasnorm.transforms._primitive import kernel_p
from pallasnorm.transforms import _device
from jax.interpreters import mlir
import jax


def bind(call, inputs):
    return list(kernel_p.bind(*inputs, call=call))


def result_types(*inputs, call):
    return [jax.core.ShapedArray(s.shape, s.dtype) for s in call.result_shapes(inputs)]


def lower(ctx, *values, call, on_cuda):
    return mlir.lower_fun(lambda *a: _device.run(call, a, on_cuda=on_cuda))(ctx, *values)
