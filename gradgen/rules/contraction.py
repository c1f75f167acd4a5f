"""Rules of matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.node import Node, Tensors
from ...builder.ir.sizes import product
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of
from ..registry import JVP, Tangents, add_tangents, transpose_rule


def _bilinear(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    (a, b, *rest), (da, db) = inputs, tangents[:2]
    left = None if da is None else node.op(da, b, *rest, **node.attrs)
    right = None if db is None else node.op(a, db, *rest, **node.attrs)
    return [add_tangents(left, right)]


JVP.update(dict.fromkeys((op for op in P.of_kind("product") if op.summing), _bilinear))


def _rows(x: Tensor) -> Tensor:
    return ops.reshape(x, [product(x.shape[:-1]), x.shape[-1]])


def _swapped(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


@transpose_rule(P.MatMul)
def _matmul(ct: Tensor, linear: Sequence[bool], a: Tensor, b: Tensor) -> Tangents:
    # Where one matrix serves a whole batch, the batch joins the sum inside a single product.
    if linear[0] and a.ndim == 2 and b.ndim > 2:
        return [P.MatMul(_swapped(_rows(_swapped(ct))), _rows(_swapped(b)))]
    if linear[0]:
        return [ops.sum_batch_to(P.MatMul(ct, _swapped(b)), a)]
    if b.ndim == 2:
        return [None, P.MatMul(_swapped(_rows(a)), _rows(ct))]
    return [None, ops.sum_batch_to(P.MatMul(_swapped(a), ct), b)]


@transpose_rule(P.Conv)
def _conv(ct: Tensor, linear: Sequence[bool], x: Tensor, w: Tensor, **attrs: Any) -> Tangents:
    if linear[0]:
        return [P.ConvInput(ct, w, shape_of(x), **attrs)]
    return [None, P.ConvKernel(x, ct, shape_of(w), **attrs)]


@transpose_rule(P.ConvInput)
def _conv_input(
    ct: Tensor, linear: Sequence[bool], y: Tensor, w: Tensor, shape: Tensor, **attrs: Any
) -> Tangents:
    if linear[0]:
        return [P.Conv(ct, w, **attrs)]
    return [None, P.ConvKernel(ct, y, shape_of(w), **attrs)]


@transpose_rule(P.ConvKernel)
def _conv_kernel(
    ct: Tensor, linear: Sequence[bool], x: Tensor, y: Tensor, shape: Tensor, **attrs: Any
) -> Tangents:
    if linear[0]:
        return [P.ConvInput(y, ct, shape_of(x), **attrs)]
    return [None, P.Conv(x, ct, **attrs)]
