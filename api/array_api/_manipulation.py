"""The standard's functions that rearrange arrays or multiply them."""

from collections.abc import Sequence
from typing import Any

from ..builder import ops
from ..builder.errors import ShapeError
from ..builder.ir import sizes
from ..builder.ir.tensor import Tensor
from ..builder.ops import Operand, ShapeLike

# fmt: off
__all__ = [
    "broadcast_arrays", "concat", "expand_dims", "matrix_transpose", "repeat", "reshape", "stack",
    "take_along_axis", "unstack", "vecdot", "where",
]
# fmt: on


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    return ops.broadcast_arrays(*map(ops.as_tensor, arrays)) if arrays else []


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    parts = ops.common(*arrays) if len(arrays) else []
    return ops.concatenate(list(map(ops.flatten, parts)) if axis is None else parts, axis or 0)


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    return ops.stack(list(arrays), axis)


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(ops.unstack(x, axis))


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    return ops.expand_dims(x, axis)


def matrix_transpose(x: Operand, /) -> Tensor:
    return ops.swapaxes(x, -1, -2)


def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Tensor:
    return ops.repeat_interleave(x, repeats, axis)


def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    return ops.reshape(x, shape)


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int | None = -1) -> Tensor:
    return ops.take_along_axis(x, indices, axis)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    return ops.where(ops.astype(condition, bool), x1, x2)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    x, y = (ops.moveaxis(each, axis, -1) for each in ops.common(x1, x2))
    if sizes.differ(x.shape[-1], y.shape[-1]):
        raise ShapeError(
            f"vecdot needs one size along axis {axis}, but is given {x1!r} and {x2!r}."
        )
    return ops.sum(x * y, -1)
