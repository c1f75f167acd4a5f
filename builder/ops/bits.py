"""Operations on the bits of integers. On bools they are the logical ones."""

import numpy as np

from .. import primitives as P
from ..dtypes import BOOL, is_integer
from ..errors import DTypeError
from ..ir.node import Primitive
from ..ir.tensor import Tensor
from .arithmetic import clip, floor_divide, where
from .gather import take
from .operands import Operand, common
from .raw import constant_op
from .shaping import assume_shape, broadcast_arrays


def _integers(what: str, *operands: Operand) -> list[Tensor]:
    tensors = common(*operands)
    if tensors[0].dtype != BOOL and not is_integer(tensors[0].dtype):
        raise DTypeError(
            f"{what} needs bool or integer Tensors, not {tensors[0].dtype}. Compare a float first, "
            "as in x != 0."
        )
    return tensors


def _bitwise(on_bools: Primitive, *operands: Operand) -> Tensor:
    tensors = _integers(f"bitwise_{on_bools.name.lower()}", *operands)
    if tensors[0].dtype == BOOL:
        return on_bools(*tensors)
    tensors = broadcast_arrays(*tensors)
    return assume_shape(constant_op(f"Bitwise{on_bools.name}", *tensors)[0], tensors[0].dims)


def bitwise_and(x: Operand, y: Operand) -> Tensor:
    return _bitwise(P.And, x, y)


def bitwise_or(x: Operand, y: Operand) -> Tensor:
    return _bitwise(P.Or, x, y)


def bitwise_xor(x: Operand, y: Operand) -> Tensor:
    return _bitwise(P.Xor, x, y)


def bitwise_invert(x: Operand) -> Tensor:
    return _bitwise(P.Not, x)


# ONNX's BitShift takes no signed integers.
def _two_to_the(exponent: Tensor, most: int) -> Tensor:
    powers = (1 << np.arange(most + 1, dtype=np.uint64)).astype(exponent.dtype)
    return take(powers, clip(exponent, 0, most), 0)


def bitwise_left_shift(x: Operand, y: Operand) -> Tensor:
    x, y = _integers("bitwise_left_shift", x, y)
    bits = 8 * x.dtype.itemsize
    return where(y < bits, x * _two_to_the(y, bits - 1), 0)


def bitwise_right_shift(x: Operand, y: Operand) -> Tensor:
    x, y = _integers("bitwise_right_shift", x, y)
    most = 8 * x.dtype.itemsize - 1 - (x.dtype.kind == "i")
    return where(y <= most, floor_divide(x, _two_to_the(y, most)), 0 - (x < 0).astype(x.dtype))
