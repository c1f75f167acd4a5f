"""Quantised operators.

Each keeps its own kernel for the value, and takes its derivative from the same computation in
floats, which the code calls its *twin*. The twin of an integer tensor counts in that integer's
steps. Wherever an activation is rounded, the twin passes a Rounding node, which refuses a
derivative unless the straight-through estimator was asked for.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import ml_dtypes
import numpy as np

from .... import ops
from .... import primitives as P
from ....dtypes import FLOAT32, INT32, DType, from_onnx_type, is_float, is_integer
from ....ir.tensor import Tensor
from ...nodes import inner_op
from ...registry import NodeInfo, importer
from ..image.pooling import window_means

MICROSOFT = "com.microsoft"
_UINT8 = np.dtype(np.uint8)


def rounded(x: Tensor, *causes: Tensor) -> Tensor:
    return P.Surrogate(x, P.Rounding(x, *causes, allowed=P.is_straight_through()))


def _twinned(value: Tensor, twin: Tensor) -> Tensor:
    return P.Surrogate(ops.assume_shape(value, twin.dims), twin)


def with_twin(node: NodeInfo, dtype: DType, twin: Tensor) -> Tensor:
    return _twinned(node.as_it_is(dtype)[0], twin)


def with_twins(node: NodeInfo, twins: Sequence[Tensor]) -> list[Tensor | None]:
    """Likewise for several outputs, each of which has the dtype of its twin."""
    wanted = list(compress(twins, node.outputs))
    values = iter(map(_twinned, node.as_it_is(*(twin.dtype for twin in wanted)), wanted))
    return [next(values) if is_present else None for is_present in node.outputs]


def _numbers(q: Tensor) -> Tensor:
    """The stored numbers in float32."""
    if is_integer(q.dtype) or is_float(q.dtype):
        return ops.astype(q, FLOAT32)
    # Only DequantizeLinear is sure to have a kernel that reads 4-bit and 8-bit floats and integers.
    opset = {"int4": 21, "uint4": 21, "float4_e2m1fn": 23, "int2": 25, "uint2": 25}
    form = P.Form("DequantizeLinear", "", opset.get(q.dtype.name, 19), (), (True, True), (True,))
    (value,) = P.Onnx.bind([q, ops.constant(1.0)], {"form": form})
    return P.Surrogate(ops.assume_shape(value, q.dims), P.Cast(q, dtype=FLOAT32))


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point in float32, ready to broadcast to x without changing its shape."""
    parameter = _numbers(parameter)
    if parameter.size == 1:
        return ops.reshape(parameter, [])
    axis = ops.as_axis(axis, x.ndim)
    size = x.shape[axis]
    if block_size:
        return ops.assume_shape(ops.take(parameter, ops.iota(size) // block_size, axis), x.shape)
    if parameter.ndim > 1:
        return parameter
    return ops.reshape(ops.broadcast_to(parameter, [size]), [size, *[1] * (x.ndim - 1 - axis)])


def _centred(q: Tensor, zero: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    return _numbers(q) if zero is None else _numbers(q) - _spread(zero, q, axis, block_size)


def dequantised(
    q: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1, block: int = 0
) -> Tensor:
    return _centred(q, zero, axis, block) * _spread(scale, q, axis, block)


def _quantised(
    node: NodeInfo,
    real: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: DType,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    """The node's result, which is `real` in steps of `scale`. Where it saturates it is constant."""
    dtype = dtype if zero is None else zero.dtype
    steps = ops.astype(real, FLOAT32) / _spread(scale, real, axis, block_size)
    is_whole = "int" in dtype.name
    describe: Any = ml_dtypes.iinfo if is_whole else ml_dtypes.finfo
    limits = describe(dtype)
    level = ops.round(steps) if is_whole else steps
    level = level if zero is None else level + _spread(zero, real, axis, block_size)
    inside = (level >= float(limits.min)) & (level <= float(limits.max))
    return with_twin(node, dtype, rounded(ops.where(inside, steps, 0)))


@importer("DequantizeLinear", keep=False)
@importer("DequantizeLinear", domain=MICROSOFT, keep=False)
def _dequantize(
    q: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    node: NodeInfo,
) -> Tensor:
    dtype = from_onnx_type(output_dtype) if output_dtype else scale.dtype
    if zero is None and q.dtype.name in ("int8", "int16", "uint16") and scale.size == 1:
        # ONNX Runtime quantises again after a Transpose, and without a zero point it takes uint8.
        inputs = [q, scale, ops.constant(np.zeros([1] * scale.ndim, q.dtype))]
        node = node._replace(source=node.source.changed(inputs=inputs))
    return with_twin(node, dtype, dequantised(q, scale, zero, axis, block_size))


@importer("QuantizeLinear", keep=False)
@importer("QuantizeLinear", domain=MICROSOFT, keep=False)
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
    node: NodeInfo,
) -> Tensor:
    dtype = from_onnx_type(output_dtype) if output_dtype else _UINT8
    return _quantised(node, x, scale, zero, dtype, axis, block_size)


def _dynamically_quantised(x: Tensor) -> list[Tensor]:
    """The range covers all of x, and counts as constant under the straight-through estimator."""
    q, scale, zero = ops.constant_op("DynamicQuantizeLinear", x, outputs=3)
    q = P.Surrogate(ops.assume_shape(q, x.dims), rounded(x / scale))
    return [q, rounded(scale, x), rounded(zero, x)]


importer("DynamicQuantizeLinear", keep=False)(_dynamically_quantised)


def _matrix_axis(x: Tensor, axis: int) -> int:
    return axis if x.ndim > 1 else 0


@importer("MatMulInteger", keep=False)
def _matmul_integer(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    *,
    node: NodeInfo,
) -> Tensor:
    twin = _centred(a, a_zero, _matrix_axis(a, -2)) @ _centred(b, b_zero, -1)
    return with_twin(node, INT32, rounded(twin))


@importer("ConvInteger", keep=False)
def _conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    node: NodeInfo,
    **attrs: Any,
) -> Tensor:
    twin = inner_op("Conv", _centred(x, x_zero), _centred(w, w_zero, 0), **attrs)
    return with_twin(node, INT32, rounded(twin))


@importer("QLinearMatMul", keep=False)
def _linear_matmul(*inputs: Any, node: NodeInfo) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    real = dequantised(a, a_scale, a_zero, _matrix_axis(a, -2)) @ dequantised(
        b, b_scale, b_zero, -1
    )
    return _quantised(node, real, scale, zero, a.dtype, -1)


def padded(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return inputs + (None,) * (count - len(inputs))


def _channels_first(x: Tensor, channels_last: int) -> Tensor:
    return ops.moveaxis(x, -1, 1) if channels_last else x


def _channels_back(y: Tensor, channels_last: int) -> Tensor:
    return ops.moveaxis(y, 1, -1) if channels_last else y


@importer("QLinearConv", keep=False)
@importer("QLinearConv", domain=MICROSOFT, keep=False)
def _linear_conv(*inputs: Any, node: NodeInfo, channels_last: int = 0, **attrs: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = padded(inputs, 9)
    if bias is not None:
        bias = _numbers(bias) * _spread(x_scale, bias, 0) * _spread(w_scale, bias, 0)
    image = _channels_first(dequantised(x, x_scale, x_zero), channels_last)
    real = inner_op("Conv", image, dequantised(w, w_scale, w_zero, 0), bias, **attrs)
    return _quantised(node, _channels_back(real, channels_last), scale, zero, x.dtype)


@importer("QLinearAdd", "QLinearMul", domain=MICROSOFT, keep=False)
def _linear_binary(*inputs: Any, node: NodeInfo) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = padded(inputs, 8)
    combine = ops.add if node.op_type == "QLinearAdd" else ops.multiply
    real = combine(dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero))
    return _quantised(node, real, scale, zero, a.dtype)


@importer("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT, keep=False)
@importer("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT, keep=False)
def _linear_unary(*inputs: Any, node: NodeInfo, channels_last: int = 0, **attrs: Any) -> Tensor:
    x, x_scale, x_zero, scale, zero = padded(inputs, 5)
    real = _channels_first(dequantised(x, x_scale, x_zero), channels_last)
    if attrs.get("ceil_mode") and attrs.get("count_include_pad"):
        # Unlike that of AveragePool, this kernel also counts what hangs over the margins.
        real = window_means(real, **attrs)
    else:
        real = inner_op(node.op_type.removeprefix("QLinear"), real, **attrs)
    return _quantised(node, _channels_back(real, channels_last), scale, zero, x.dtype)


@importer("QLinearSoftmax", domain=MICROSOFT, keep=False)
def _linear_softmax(*inputs: Any, opset: int, axis: int = -1, node: NodeInfo) -> Tensor:
    x, x_scale, x_zero, scale, zero = padded(inputs, 5)
    real = inner_op(
        "Softmax" if opset >= 13 else "Softmax-11", dequantised(x, x_scale, x_zero), axis=axis
    )
    # The kernel divides 1 into a whole number of steps.
    real = real * ops.stop_gradient(ops.reshape(scale * ops.floor(1 / scale), []))
    return _quantised(node, real, scale, zero, x.dtype)


@importer("QLinearConcat", domain=MICROSOFT, keep=False)
def _linear_concat(scale: Tensor, zero: Tensor, *inputs: Any, axis: int, node: NodeInfo) -> Tensor:
    parts = [dequantised(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantised(node, ops.concatenate(parts, axis), scale, zero, zero.dtype)


@importer("QLinearWhere", domain=MICROSOFT, keep=False)
def _linear_where(condition: Tensor, *inputs: Any, node: NodeInfo) -> Tensor:
    real = ops.where(condition, dequantised(*inputs[:3]), dequantised(*inputs[3:6]))
    return _quantised(node, real, inputs[6], inputs[7], inputs[0].dtype)


@importer("QGemm", domain=MICROSOFT, keep=False)
def _gemm(
    *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0, node: NodeInfo
) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = padded(inputs, 9)
    total = _centred(a.T if transA else a, a_zero) @ _centred(b.T if transB else b, b_zero)
    total = rounded(total if bias is None else total + _numbers(bias))
    real = total * (alpha * _spread(a_scale, total, 0) * _spread(b_scale, total, 1))
    if scale is None:
        return with_twin(node, FLOAT32, real)
    return _quantised(node, real, scale, zero, a.dtype)


def with_bias(node: NodeInfo, dtype: DType, product: Tensor, bias: Tensor | None) -> Tensor:
    return with_twin(node, dtype, product if bias is None else product + _spread(bias, product, -1))


def _bias_as_added(
    bias: Tensor | None, b: Tensor, b_scale: Tensor, a_scale: Tensor | None = None
) -> Tensor | None:
    """Scales that the kernel's product cannot take are applied last, and so to the bias too."""
    is_taken = b_scale.ndim == b.ndim or (b_scale.ndim, b.ndim) == (1, 2)
    for scale in (a_scale, None if is_taken else b_scale):
        if bias is not None and scale is not None and scale.size != 1:
            bias = bias * ops.where(ops.equal(scale.size, 1), 1, scale)
    return bias


@importer("MatMulIntegerToFloat", domain=MICROSOFT, keep=False)
def _matmul_to_float(*inputs: Any, node: NodeInfo) -> Tensor:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded(inputs, 7)
    left = dequantised(rounded(a), a_scale, a_zero, _matrix_axis(a, -2))
    bias = _bias_as_added(bias, b, b_scale, a_scale)
    return with_bias(node, a_scale.dtype, left @ dequantised(rounded(b), b_scale, b_zero, -1), bias)


@importer("DynamicQuantizeMatMul", domain=MICROSOFT, keep=False)
def _dynamic_matmul(*inputs: Any, node: NodeInfo) -> Tensor:
    a, b, b_scale, b_zero, bias = padded(inputs, 5)
    q, scale, zero = ops.constant_op("DynamicQuantizeLinear", a, outputs=3)
    left = P.Surrogate(ops.assume_shape(dequantised(q, scale, zero), a.dims), rounded(a))
    bias = _bias_as_added(bias, b, b_scale)
    return with_bias(node, a.dtype, left @ dequantised(b, b_scale, b_zero, -1), bias)
