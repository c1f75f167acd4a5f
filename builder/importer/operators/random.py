"""Dropout and the random operators. A draw is a constant: derivatives hold it fixed."""

from ... import ops
from ... import primitives as P
from ...dtypes import BOOL
from ...ir.tensor import Tensor
from ...ir.values import known_ints
from ..registry import NodeInfo, constant_ops, importer

constant_ops("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")


@importer("Dropout", keep=False)
def _dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training is None or known_ints(training) == (0,):
        return x, ops.ones_like(x, BOOL)
    wide = ops.widened(x)
    ratio = ops.constant(0.5) if ratio is None else ops.reshape(ops.widened(ratio), [])
    training = ops.reshape(training, [])
    # One node draws the mask, so that the value and all of its derivatives share it.
    _, mask = ops.constant_op("Dropout", wide, ratio, training, outputs=2, seed=seed)
    mask = ops.assume_shape(mask, x.dims)
    kept_share = 1 - ops.where(training, ops.astype(ratio, wide.dtype), 0)
    return ops.astype(ops.where(P.Kink(mask), wide / kept_share, 0), x.dtype), mask


@importer("Dropout-7", "Dropout-10", keep=False)
def _old_dropout(x: Tensor, *, ratio: float = 0.5, node: NodeInfo) -> tuple[Tensor, Tensor]:
    """It never drops anything, and ONNX Runtime fills its mask with zeros."""
    return x, ops.zeros_like(x, x.dtype if node.op_type == "Dropout-7" else BOOL)
