"""Element types for which ONNX Runtime has no kernel: compute in a wider one."""

from typing import Any

import numpy as np

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, DType
from ....builder.ir.node import Primitive, Tensors
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import shape_of
from ..kernel import kernel
from ..rewriter import Rules, current

RULES = Rules()
lowering = RULES.register

_SCATTERS = P.of_kind("scatter")
_REDUCTIONS = [P.ReduceSum, P.ReduceProd, P.ReduceMax, P.ReduceMin, P.CumSum]
_ARITHMETIC = [
    op
    for op in vars(P).values()
    if isinstance(op, Primitive) and op.elementwise and op not in (P.Cast, P.Finite)
]
_SMALL_INTEGERS = [np.dtype(name) for name in ("int8", "uint8", "int16", "uint16")]

# For each primitive, the dtypes that it lacks and what to use instead.
_WIDER: dict[Primitive, dict[DType, DType]] = {}


def _lacks(primitives: list[Primitive], dtypes: list[DType], wider: DType) -> None:
    for op in primitives:
        _WIDER.setdefault(op, {}).update(dict.fromkeys(dtypes, wider))


_lacks([*_ARITHMETIC, *_SCATTERS, *_REDUCTIONS, *P.of_kind("product")], [BFLOAT16], FLOAT32)
_lacks([P.Pad, P.Softmax, P.LogSoftmax, P.Normalize], [BFLOAT16], FLOAT32)
_lacks([*_SCATTERS, P.CumSum, P.ReduceProd], [FLOAT16], FLOAT32)
_lacks([P.Where, P.Max, P.Min, P.Pow, P.MatMul, *_REDUCTIONS], _SMALL_INTEGERS, INT32)
_lacks([P.Where, P.Pow, *_REDUCTIONS], [np.dtype("uint32"), np.dtype("uint64")], INT64)


@lowering(*_WIDER)
def _widen(y: Tensor, *inputs: Tensor, **attrs: Any) -> Tensors | None:
    node = y.node
    dtype = inputs[-1 if node.op is P.Where else 0].dtype
    wider = _WIDER[node.op].get(dtype)
    if wider is None:
        return None
    operands = [ops.astype(each, wider) if each.dtype == dtype else each for each in inputs]
    results = node.op.bind(operands, attrs)
    return tuple(ops.astype(new, old.dtype) for new, old in zip(results, node.outputs, strict=True))


@lowering(P.Expand)
def _expand_bfloat16(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    if y.dtype != BFLOAT16:
        return None
    # As a Kernel, so that the simplifier does not move the cast back before it.
    return ops.astype(kernel("Expand", ops.astype(x, FLOAT32), shape, shape=y.shape), BFLOAT16)


@lowering(P.Where)
def _where_on_bools(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return (condition & a) | (~condition & b) if y.dtype == BOOL else None


@lowering(P.And)
def _and_of_one_shape(y: Tensor, *operands: Tensor) -> Tensor | None:
    if current().target.broadcasts_bools or not y.has_rank:
        return None
    if all(x.dims == y.dims for x in operands):
        return None
    # As a Kernel, so that the simplifier does not move it after the And.
    return P.And(
        *(
            x if x.dims == y.dims else kernel("Expand", x, shape_of(y), shape=y.shape)
            for x in operands
        )
    )


@lowering(P.Relu)
def _relu_on_integers(y: Tensor, x: Tensor) -> Tensor | None:
    return ops.maximum(x, 0) if x.dtype.kind in "iu" else None
