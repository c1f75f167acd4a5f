"""ONNX Runtime's operators on weights that are packed in blocks of a few bits.

As with all quantised operators, the kernel gives the value, and the same computation in floats
gives the derivative.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ... import ops
from ... import primitives as P
from ...dtypes import FLOAT32, is_float
from ...ir.sizes import Dim
from ...ir.tensor import Tensor
from ..operators.nn.quantization import MICROSOFT, padded, with_bias, with_twin
from ..registry import NodeInfo, Unsupported, importer

_UINT8 = np.dtype(np.uint8)
# A derivative unpacks a matrix of more weights than this, such as a vocabulary's, in parts.
_MOST_UNPACKED, _MOST_PARTS = 2**22, 16


def _kernel(
    op_type: str, inputs: Sequence[Tensor | None], shape: Sequence[int], **attrs: int
) -> Tensor:
    """One of these operators with a float32 result, and a derivative of zero."""
    attributes = ops.serialized(ops.attribute_protos(attrs))
    slots = tuple(operand is not None for operand in inputs)
    hint = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    form = P.Form(op_type, MICROSOFT, 1, attributes, slots, (True,), hints=(hint,))
    (y,) = P.Onnx.bind([operand for operand in inputs if operand is not None], {"form": form})
    return ops.assume_shape(y, tuple(shape))


def _with_features(a: Tensor, count: int) -> Tensor:
    return ops.assume_shape(ops.widened(a), (*a.shape[:-1], count))


def digits_of(packed: Tensor, rows: Dim, bits: int) -> Tensor:
    """The digits of each row of bytes, the lowest first. The file keeps the bytes."""
    places = [2.0**-shift for shift in range(0, 8, bits)]
    shifted = ops.floor(ops.reshape(ops.astype(packed, FLOAT32), [rows, -1, 1]) * places)
    return ops.reshape(shifted - ops.floor(shifted * 2.0**-bits) * 2**bits, [rows, -1])


@importer("MatMulNBits", domain=MICROSOFT, keep=False)
def _matmul_n_bits(
    *inputs: Any,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    node: NodeInfo,
) -> Tensor:
    a, packed, scales, zeros, groups, bias = padded(inputs, 6)
    shape = (*a.shape[:-1], N)
    if bits not in (2, 4, 8) or weight_prepacked:
        raise Unsupported(
            "its weights are not packed in the plain layout of 2, 4 or 8 bits.", shape
        )
    if groups is not None and (bits != 4 or (zeros is not None and not is_float(zeros.dtype))):
        raise Unsupported(
            "with g_idx, ONNX Runtime's CPU kernel ignores packed zero points and misreads other "
            "widths than 4 bits. Quantise the model without reordering, or with float zero points.",
            shape,
        )
    blocks = ops.iota(K) // block_size if groups is None else ops.narrow(groups, 0, 0, K)

    def by_block(values: Tensor) -> Tensor:
        return ops.take(ops.reshape(ops.astype(values, FLOAT32), [N, -1]), blocks, 1)

    digits = ops.narrow(digits_of(packed, N, bits), 1, 0, K)
    if zeros is None:
        digits = digits - 2 ** (bits - 1)
    else:
        digits = digits - by_block(zeros if is_float(zeros.dtype) else digits_of(zeros, N, bits))
    matrix = digits * by_block(scales)
    width = -(-K // block_size) * block_size
    fills_bytes = width // block_size * bits % 8 == 0
    left = _with_features(a, K)
    has_plain_zeros = zeros is None or (zeros.dtype == _UINT8 and fills_bytes)
    if bits == 2 or groups is not None or not has_plain_zeros or not N * K:
        return with_bias(node, a.dtype, left @ matrix.T, bias)
    # One kernel does all of that in one pass.
    data = ops.reshape(packed, [N, width * bits // 8])
    factors = ops.reshape(ops.astype(scales, FLOAT32), [N, width // block_size])
    points = None if zeros is None else ops.reshape(zeros, [N, width // block_size * bits // 8])
    products = []
    for start in range(0, N, step := max(_MOST_UNPACKED // width, -(-N // _MOST_PARTS))):
        count = min(step, N - start)
        operands = data, ops.iota(count) + start, factors, points
        attrs = {"bits": bits, "block_size": block_size}
        rows = ops.narrow(
            _kernel("GatherBlockQuantized", operands, [count, width], **attrs), 1, 0, K
        )
        products.append(left @ P.Surrogate(rows, ops.narrow(matrix, 0, start, count)).T)
    return with_bias(node, a.dtype, ops.concatenate(products, -1), bias)


@importer("MatMulBnb4", domain=MICROSOFT, keep=False)
def _matmul_bnb4(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
    node: NodeInfo,
) -> Tensor:
    if not transB:
        reason = "with transB=0, ONNX Runtime's CPU kernel returns stray numbers."
        raise Unsupported(reason, (*a.shape[:-1], K))

    def unpacked(factors: Tensor) -> Tensor:
        # The blocks run through the flattened matrix, so it is its own product with [[1]].
        operands = ops.ones([1, 1], FLOAT32), packed, factors
        attrs = {"K": 1, "N": N * K, "block_size": block_size, "quant_type": quant_type}
        return _kernel("MatMulBnb4", operands, [1, N * K], **attrs)

    wide = ops.astype(scales, FLOAT32)
    spread = ops.take(ops.reshape(wide, [-1]), ops.iota(N * K) // block_size, 0)
    flat = P.Surrogate(unpacked(wide), P.Finite(unpacked(ops.ones_like(wide))) * spread)
    return with_twin(node, a.dtype, _with_features(a, K) @ ops.reshape(flat, [N, K]).T)


@importer("GatherBlockQuantized", domain=MICROSOFT, keep=False)
def _gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    node: NodeInfo,
) -> Tensor:
    axis = ops.as_axis(quantize_axis, data.ndim)
    size = data.shape[axis] * (8 // bits if data.dtype == _UINT8 else 1)
    gather_axis = ops.as_axis(gather_axis, data.ndim)
    # A block size of 0 makes the whole axis one block, and a scale may serve a whole other axis.
    blocks = ops.iota(size) // block_size if block_size else ops.zeros([size], "int64")
    spread = ops.broadcast_to(scales, P.replace_axes(data.shape, [axis], [scales.shape[axis]]))
    # An index out of range gives zeros, whatever scale is read for it.
    length = size if gather_axis == axis else data.shape[gather_axis]
    inside = ops.clip(ops.astype(indices, "int64"), -length, length - 1)
    if gather_axis == axis:
        factors = ops.take(spread, ops.take(blocks, inside, 0), axis)
    else:
        after = axis + (indices.ndim - 1) * (axis > gather_axis)
        factors = ops.take(ops.take(spread, inside, gather_axis), blocks, after)
    operands = [data, indices, ops.ones_like(scales), zeros][: len(node.source.inputs)]
    (unscaled,) = node._replace(source=node.source.changed(inputs=operands)).as_it_is(scales.dtype)
    return with_twin(node, scales.dtype, ops.assume_shape(unscaled, factors.dims) * factors)
