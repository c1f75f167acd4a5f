"""Operators that accept only one rank, after which the rank of a value is known again."""

from collections.abc import Sequence

from .. import ops
from ..ir import sizes
from ..ir.sizes import Dim
from ..ir.tensor import Tensor
from ..ir.values import elements, shape_of
from .upgrade import Call

# X, W, R, B, sequence_lens, initial_h, initial_c, P
_RECURRENT = (3, 3, 3, 2, 1, 3, 3, 2)
_RANKS = {"RNN": _RECURRENT, "GRU": _RECURRENT, "LSTM": _RECURRENT}


def two_sizes(shape: Tensor) -> list[Dim]:
    return [sizes.maximum(size, 0) for size in elements(ops.reshape(shape, [2]))]


def as_matrix(x: Tensor) -> Tensor:
    """x with all axes but the last as one."""
    (flat,) = ops.constant_op("Flatten", x, axis=-1)
    return ops.reshape(x, flat.shape if x.has_rank else two_sizes(shape_of(flat)))


def _required_ranks(call: Call) -> Sequence[int]:
    """Those of the first inputs."""
    if (kernel_shape := call.get("kernel_shape")) is not None:
        return [len(kernel_shape) + 2]
    if call.op_type in ("Conv", "ConvTranspose"):
        return [each.ndim for each in call.present_inputs[1:2] if each.has_rank]
    if call.op_type == "Transpose" and (perm := call.get("perm")) is not None:
        return [len(perm)]
    return _RANKS.get(call.op_type, ())


def _with_matrices(gemm: Call, opset: int) -> Call:
    """From opset 29 its A has any rank. Before, ONNX Runtime takes a vector as a row."""
    a, b, *others = gemm.inputs
    if a is None or b is None:
        return gemm
    if opset < 29 and (not a.has_rank or a.ndim == 1):
        a = as_matrix(a)
    return gemm.changed(inputs=[a, ops.given_rank(b, 2), *others])


def with_required_ranks(call: Call, opset: int) -> Call:
    if (call.domain, call.op_type) == ("", "Gemm") and len(call.inputs) > 1:
        return _with_matrices(call, opset)
    if call.domain or all(each.has_rank for each in call.present_inputs):
        return call
    pairs = zip(call.inputs, _required_ranks(call), strict=False)
    ranked = [x if x is None else ops.given_rank(x, rank) for x, rank in pairs]
    return call.changed(inputs=[*ranked, *call.inputs[len(ranked) :]])
