"""Normalize, whose derivative reads the inverse of the standard deviation, and Softmax."""

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32
from ....builder.ir import sizes
from ....builder.ir.node import Tensors, scope
from ....builder.ir.tensor import Tensor
from ..kernel import kernel, kernels
from ..rewriter import Rules, current

RULES = Rules()
lowering = RULES.register


@lowering(P.Normalize)
def _normalize(y: Tensor, x: Tensor, epsilon: float) -> Tensors:
    if x.dtype != FLOAT32:
        # LayerNormalization gives its statistics in float32 only.
        wide = ops.widened(x)
        centred = wide - ops.mean(wide, -1, keepdims=True)
        inverse = ops.rsqrt(ops.mean(centred * centred, -1, keepdims=True) + epsilon)
        return ops.astype(centred * inverse, x.dtype), ops.astype(inverse, x.dtype)
    if not current().target.has_stable_variance:
        x = x - ops.mean(x, -1, keepdims=True)
    rows, width = x, x.shape[-1]
    may_be_empty = not sizes.at_least(width, 1)
    if may_be_empty:
        # The kernel refuses rows without elements, so those become no rows.
        rows = ops.reshape(x, [*x.shape[:-1], sizes.minimum(width, 1), sizes.maximum(width, 1)])
    elif not current().target.may_fuse_adds and x.node.op is not P.Reshape:
        # An axis of size 1 keeps the runtime from fusing an Add before it into the same kernel.
        rows = ops.expand_dims(x, -2)
    # The mean is not needed, but several engines fail on an output that is left out.
    outputs = [(x.dtype, rows.shape), *[(x.dtype, (*rows.shape[:-1], 1))] * 2]
    # Without a bias, the optimizer of ONNX Runtime 1.17 ends the process.
    operands = [rows, ops.ones(rows.shape[-1:], x.dtype), ops.zeros(rows.shape[-1:], x.dtype)]
    standard, _, inverse = kernels("LayerNormalization", operands, outputs, epsilon=epsilon)
    inverse = ops.sum(inverse, -2) if may_be_empty else inverse
    return ops.reshape(standard, x.shape), ops.reshape(inverse, (*x.shape[:-1], 1))


@lowering(P.Softmax)
def _softmax_after_add(y: Tensor, x: Tensor, axis: int) -> Tensor | None:
    """A model's own Add and Softmax stay as they are, since they fail in that model too."""
    if current().target.may_fuse_adds or x.node.op is not P.Add or not x.has_rank:
        return None
    if (
        sizes.is_static(x.shape)
        or axis != x.ndim - 1
        or scope.origin is None
        or scope.origin.op == "Softmax"
    ):
        return None
    rows = ops.expand_dims(x, -2)
    return ops.reshape(kernel("Softmax", rows, shape=rows.shape, axis=-1), y.shape)
