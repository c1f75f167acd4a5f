"""Sorting and selection. The gradient goes to the elements at the returned indices."""

from .. import primitives as P
from ..dtypes import BFLOAT16, BOOL, FLOAT32, INT32, INT64
from ..errors import ShapeError
from ..ir import sizes
from ..ir.sizes import Dim
from ..ir.tensor import Tensor
from ..ir.values import sizes_tensor
from .creation import zeros
from .operands import Operand, as_axis, as_size, as_tensor, astype
from .raw import constant_op
from .shaping import assume_shape, flatten, reshape, squeeze


def _check_count(k: Dim, length: Dim, least: int, what: str) -> None:
    if sizes.at_least(least - 1, k) or sizes.at_least(k, length + 1):
        raise ShapeError(f"k of {what} must be from {least} to the size {length}, not {k}.")


def _comparable(x: Tensor) -> Tensor:
    """x in a dtype that ONNX Runtime can rank."""
    if x.dtype == BOOL or (x.dtype.kind in "iu" and x.dtype not in (INT32, INT64, "uint64")):
        return astype(x, INT64)
    return astype(x, FLOAT32) if x.dtype == BFLOAT16 else x


def _top_indices(x: Tensor, k: Dim, axis: int, largest: bool) -> Tensor:
    x = _comparable(x)
    if k == 0:
        return zeros(P.replace_axes(x.shape, [axis], [0]), INT64)
    _, index = constant_op("TopK", x, sizes_tensor([k]), outputs=2, axis=axis, largest=largest)
    return assume_shape(index, P.replace_axes(x.shape, [axis], [k]))


def topk(
    x: Operand, k: Dim | Tensor, axis: int | None = -1, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """Find the `k` largest or smallest elements along an axis, like `torch.topk`.

    Args:
        x: The Tensor to search.
        k: How many elements to return. It may be a dynamic size.
        axis: The axis to search along.
        largest: If false, find the smallest elements.

    Returns:
        The pair `(values, indices)`, with the most extreme first. Both have the size `k` along
        `axis`.

    Example:
        >>> values, indices = og.topk([3.0, 9.0, 5.0], 2)
        >>> values.tolist(), indices.tolist()
        ([9.0, 5.0], [1, 2])
    """
    x, k, axis = as_tensor(x), as_size(k), -1 if axis is None else axis
    if x.ndim == 0:
        _check_count(k, 1, 1, "topk")
        as_axis(axis, 1)
        return x, zeros([], INT64)
    axis = as_axis(axis, x.ndim)
    _check_count(k, x.shape[axis], 0, "topk")
    index = _top_indices(x, k, axis, largest)
    return P.TakeAlong(x, index, axis=axis), index


def _sorted(x: Operand, axis: int | None, descending: bool) -> tuple[Tensor, Tensor]:
    x = flatten(x) if axis is None else as_tensor(x)
    axis = -1 if axis is None else axis
    return topk(x, x.shape[as_axis(axis, x.ndim)] if x.ndim else 1, axis, descending)


def sort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Sort `x` along `axis`, like a stable `numpy.sort`. The order rises unless `descending`."""
    return _sorted(x, axis, descending)[0]


def argsort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Find the indices that sort `x` along `axis`, like a stable `numpy.argsort`.

    With `descending`, the index of the largest element comes first.
    """
    return _sorted(x, axis, descending)[1]


def kthvalue(
    x: Operand, k: Dim | Tensor, axis: int | None = -1, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """Find the k-th smallest element along an axis, like `torch.kthvalue`.

    Args:
        x: The Tensor to search.
        k: The rank of the element, where 1 is the smallest.
        axis: The axis to search along.
        keepdims: If true, that axis stays with size 1.

    Returns:
        The pair `(values, indices)`. Among equal elements, the index may be that of any.

    Example:
        >>> value, index = og.kthvalue([3.0, 9.0, 5.0], 2)
        >>> float(value), int(index)
        (5.0, 2)
    """
    x, k, axis = as_tensor(x), as_size(k), -1 if axis is None else axis
    if x.ndim == 0:
        return topk(x, k, axis)
    axis = as_axis(axis, x.ndim)
    _check_count(k, x.shape[axis], 1, "kthvalue")
    # The largest of the k smallest, which need not be sorted for it.
    operands = _comparable(x), sizes_tensor([k])
    smallest, places = constant_op("TopK", *operands, outputs=2, axis=axis, largest=0, sorted=0)
    index = P.TakeAlong(places, _top_indices(smallest, 1, axis, largest=True), axis=axis)
    index = assume_shape(index, P.replace_axes(x.shape, [axis], [1]))
    values = P.TakeAlong(x, index, axis=axis)
    return (values, index) if keepdims else (squeeze(values, axis), squeeze(index, axis))


def _position_of(op_type: str, x: Operand, axis: int | None, keepdims: bool) -> Tensor:
    x = _comparable(as_tensor(x))
    if x.has_rank and (x.size if axis is None else x.shape[as_axis(axis, x.ndim)]) == 0:
        raise ShapeError(
            f"{op_type.lower()} has no elements to choose from in {x!r}. Give that axis at least "
            "one."
        )
    if axis is None:
        (index,) = constant_op(op_type, flatten(x), axis=0, keepdims=0)
        return reshape(index, [1] * x.ndim) if keepdims else index
    return constant_op(op_type, x, axis=as_axis(axis, x.ndim), keepdims=keepdims)[0]


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Find the index of the first largest element along `axis`, like `numpy.argmax`."""
    return _position_of("ArgMax", x, axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Find the index of the first smallest element along `axis`, like `numpy.argmin`."""
    return _position_of("ArgMin", x, axis, keepdims)
