"""Primitives that give a derivative more accurate values than the model itself computes.

ONNX Runtime's `sigmoid(-19)` is 0. The model's result must stay as it is, but a derivative that
multiplies by it should get 5.6e-9.
"""

from ..dtypes import DType
from ..ir.node import Primitive, Signature
from ..ir.tensor import Tensor


def _like_first(x: Tensor, *others: Tensor) -> Signature:
    return x.dtype, x.dims


def _scalar(*skipped: Tensor, dtype: DType) -> Signature:
    return dtype, ()


# Sigmoid with a small relative error. ONNX Runtime's is 17% off at -15, and 0 from -18 on.
Logistic = Primitive("Logistic", _like_first, elementwise=True)
# Refined(y, better, *pairs) stands for y, and has the value `better`, which is computed from
# earlier values. Each pair is a value that it goes around, and that value's Residual. Once a
# substitution has parted the two, it is y again.
Refined = Primitive("Refined", _like_first, kind="alias", differentiable=slice(1), elementwise=True)
# Bypass(*skipped, dtype) is 1, and a factor of a derivative that goes around the `skipped` values.
# It would not follow a change in them, so they can no longer be replaced or be an `x`.
Bypass = Primitive("Bypass", _scalar, differentiable=slice(0))
