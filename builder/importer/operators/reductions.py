"""Reductions, running sums and softmax. Axes may come at run time.

The primitives take only static axes. For axes that are fed, each axis of size n is reshaped to
`[n, 1]` if it is kept and to `[1, n]` if it is reduced, and the second of each pair is always
reduced. For a running sum, the tensor is reshaped to `[before, axis, after]`.
"""

from collections.abc import Callable, Sequence

from ... import ops
from ... import primitives as P
from ...dtypes import INT64, is_float
from ...ir import sizes
from ...ir.sizes import Dim, product
from ...ir.tensor import Tensor
from ...ir.values import elements, known_ints, shape_of, sizes_tensor
from ..registry import NodeInfo, Unsupported, importer

_Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.sum(x, axes, keepdims=True)


def mean_or_zero(x: Tensor, axes: Sequence[int]) -> Tensor:
    # Over an empty axis ONNX Runtime gives 0.
    count = sizes.maximum(product(x.shape[axis] for axis in axes), 1)
    return P.Div(_sum(x, axes), ops.as_tensor(count, x.dtype))


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": mean_or_zero,
    "ReduceProd": lambda x, axes: ops.prod(x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: ops.max(x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: ops.min(x, axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(ops.abs(x), axes),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL2": lambda x, axes: ops.norm(x, axes, keepdims=True),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(x, axes)),
    "ReduceLogSumExp": lambda x, axes: ops.logsumexp(x, axes, keepdims=True),
}


def _over_dynamic_axes(
    reduction: _Reduction, x: Tensor, axes: Tensor, keepdims: bool, empty_is_all: bool
) -> Tensor:
    """Split each axis as (size, 1) if it is kept and (1, size) if not, and reduce the second."""
    rank = x.ndim
    named = ops.any(ops.reshape(ops.astype(axes, INT64) % rank, [-1, 1]) == ops.iota(rank), 0)
    if empty_is_all:
        named = named | (ops.as_tensor(axes.size) == 0)
    shape = sizes_tensor(x.shape)
    kept, reduced = (
        [sizes.maximum(size, 0) for size in elements(ops.where(mask, shape, 1))]
        for mask in (~named, named)
    )
    split = ops.reshape(x, ops.interleave(kept, reduced))
    result = reduction(split, range(1, 2 * rank, 2))
    if keepdims:
        return ops.reshape(result, kept)
    if not isinstance(axes.size, int):
        raise Unsupported("the number of its axes is dynamic, so its rank is unknown.")
    order = ops.argsort(ops.astype(named, INT64))[: rank - axes.size]
    return ops.reshape(result, [sizes.maximum(size, 0) for size in elements(shape[order])])


def _reduce(
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: NodeInfo,
) -> Tensor | None:
    if node.op_type in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and not is_float(x.dtype):
        # Only the kernel knows where it rounds.
        return None
    reduction = _REDUCTIONS[node.op_type]
    static = () if axes is None or axes.dims == (0,) else known_ints(axes)
    if static == () and not x.has_rank and not noop_with_empty_axes:
        total = _reduce(ops.flatten(x), keepdims=0, node=node)
        if total is None or not keepdims:
            return total
        (ones,) = ops.constant_op("Reshape", total, ops.ones_like(shape_of(x)))
        return P.Reshape(total, shape_of(ones))
    if static is None and axes is not None and x.ndim:
        empty_is_all = not noop_with_empty_axes
        result = _over_dynamic_axes(reduction, ops.widened(x), axes, bool(keepdims), empty_is_all)
        return ops.astype(result, x.dtype)
    chosen = {ops.as_axis(axis, x.ndim) for axis in static or ()}
    chosen = chosen if chosen or noop_with_empty_axes else set(range(x.ndim))
    result = ops.astype(reduction(ops.widened(x), sorted(chosen)), x.dtype)
    return result if keepdims else ops.squeeze(result, sorted(chosen))


_PLAIN = ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin")
importer(*_PLAIN, keep=False)(_reduce)
importer(*(name for name in _REDUCTIONS if name not in _PLAIN))(_reduce)


def along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: Tensor) -> Tensor:
    """Apply a function that keeps the shape along an axis that may come at run time."""
    static = known_ints(axis)
    if static is not None or x.ndim == 1:
        return function(x, ops.as_axis(static[0], x.ndim) if static else 0)
    position = ops.reshape(ops.astype(axis, INT64), []) % x.ndim
    shape, order = sizes_tensor(x.shape), ops.iota(x.ndim)
    masks = order < position, order == position, order > position
    three: list[Dim] = [
        sizes.maximum(product(elements(ops.where(mask, shape, 1))), 0) for mask in masks
    ]
    return ops.reshape(function(ops.reshape(x, three), 1), x.shape)


@importer("CumSum", keep=False)
def _cumsum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    flags = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
    return along_axis(lambda x, axis: P.CumSum(x, axis=axis, **flags), x, axis)


@importer("CumProd")
def _cumprod(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    def products(x: Tensor, axis: int) -> Tensor:
        x = ops.flip(x, axis) if reverse else x
        if exclusive:
            first = ops.ones(P.replace_axes(x.shape, [axis], [1]), x.dtype)
            x = ops.narrow(ops.concatenate([first, x], axis), axis, 0, x.shape[axis])
        return ops.flip(ops.cumprod(x, axis), axis) if reverse else ops.cumprod(x, axis)

    return along_axis(products, x, axis)


@importer("Softmax", "LogSoftmax", keep=False)
def _softmax(x: Tensor, *, axis: int = -1, node: NodeInfo) -> Tensor:
    return (ops.softmax if node.op_type == "Softmax" else ops.log_softmax)(x, axis)


@importer("Softmax-11", "LogSoftmax-11", "Hardmax-11", keep=False)
def _flattened_softmax(x: Tensor, *, axis: int, node: NodeInfo) -> Tensor:
    rows = ops.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])
    if node.op_type == "Hardmax-11":
        return ops.reshape(ops.constant_op("Hardmax", rows)[0], x.shape)
    return ops.reshape(
        (ops.softmax if node.op_type == "Softmax-11" else ops.log_softmax)(rows), x.shape
    )
