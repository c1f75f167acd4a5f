"""Broadcasts whose plain form is slow in the CPU's kernels, or leaves a GPU."""

from collections.abc import Sequence
from typing import Any

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT16, FLOAT32, is_float
from ....builder.ir.sizes import at_least, is_static, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import sizes_tensor
from ..kernel import kernel
from ..rewriter import Rules, current
from ..tables import in_derivative, is_for_cpu, is_small, spread
from .slots import is_wide, with_zero_row

RULES = Rules()
lowering = RULES.register

_MOST_COPIES = 8
_SHORT_ROW = 64


def _is_worthwhile(y: Tensor) -> bool:
    return not is_small(y) and is_for_cpu()


@lowering(P.Add, P.Sub, P.Mul, P.Div, P.Less, P.LessOrEqual, P.Equal, P.Where)
def _scalar_with_column(y: Tensor, *operands: Tensor) -> Tensor | None:
    # Against a last axis of size 1, a scalar of rank 0 is 15 times as slow as one of full rank.
    if not y.has_rank or y.ndim < 2 or y.shape[-1] != 1 or not _is_worthwhile(y):
        return None
    if all(operand.ndim == y.ndim or operand.size != 1 for operand in operands):
        return None
    return y.node.op(*(ops.with_rank(t, y.ndim) if t.size == 1 else t for t in operands))


@lowering(P.Where)
def _select_rows(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Where takes 50 ns a row and 2 ns an element. Gather copies a row, or a row of zeros."""
    if not y.has_rank or y.ndim < 2 or not in_derivative() or not _is_worthwhile(y):
        return None
    x = a if match.constant(b) == 0 else b
    shape = (1,) * (y.ndim - condition.ndim) + condition.shape
    leading = max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)
    width = product(y.shape[leading:])
    is_by_rows = leading and shape[:leading] == y.shape[:leading] and width != 1
    if not is_by_rows or x.dims != y.dims or 0 not in (match.constant(a), match.constant(b)):
        return None
    if not is_wide(width):
        # Only copies stay: the simplifications would take a plain Expand out again.
        is_few = isinstance(width, int) and width > 1 and width == y.shape[-1]
        if not is_few:
            return None
        copies = ops.concatenate([condition] * int(width), -1)
        return P.Where(P.Kink(copies) if match.is_kink(condition) else copies, a, b)
    count = condition.size
    rows = with_zero_row(ops.reshape(x, [count, width]), 0)
    sides = ops.iota(count), sizes_tensor([count])
    index = ops.where(ops.flatten(condition), *(sides if x is a else sides[::-1]))
    return ops.reshape(ops.take(rows, index, 0), y.shape)


@lowering(P.Mul)
def _outer_product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if y.dtype != FLOAT32 or a.dims == b.dims or not in_derivative() or not _is_worthwhile(y):
        return None
    for column, row in ((a, b), (b, a)):
        if spread(row) == {1} and spread(column) and 1 not in spread(column):
            matrix = ops.reshape(row, [1, row.size])
            return kernel("MatMul", ops.with_rank(column, y.ndim), matrix, shape=y.shape)
        # One matrix for each sample. Mul would start anew for each of its short rows.
        is_stacked = spread(column) == spread(y) - {1} and spread(row) == spread(y) - {2}
        if is_stacked and {1, 2} < spread(y) and y.shape[-1] in range(_SHORT_ROW):
            operands = (ops.with_rank(each, y.ndim) for each in (column, row))
            return kernel("MatMul", *operands, shape=y.shape) if at_least(y.shape[-2], 8) else None
    return None


@lowering(P.Add, P.Sub, P.Mul, P.Div)
def _against_short_rows(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """A broadcast along rows of two to four takes 10 ns a row. Repeating the column is quicker."""
    if not y.has_rank or y.ndim < 2 or y.shape[-1] not in range(2, 5):
        return None
    is_column = [2 in spread(x) and 1 not in spread(x) for x in (a, b)]
    if not any(is_column) or not in_derivative() or not _is_worthwhile(y):
        return None
    pairs = zip((a, b), is_column, strict=True)
    return y.node.op(*(ops.concatenate([x] * int(y.shape[-1]), -1) if f else x for x, f in pairs))


@lowering(P.Add, P.Sub, P.Mul, P.Div)
def _pairs_of_short_rows(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """In `x[:, None] - x`, for points in space, Expand repeats a row five times as fast."""
    if not y.has_rank or y.ndim < 3 or y.shape[-1] not in range(2, 5) or not _is_worthwhile(y):
        return None
    for row, other in ((a, b), (b, a)):
        if {1, 2, 3} & spread(row) == {1, 3} and {1, 2} <= spread(other):
            if at_least(_MOST_COPIES, y.shape[-2]):
                return None
            shape = (*row.shape[:-2], *y.shape[-2:])
            rows = kernel("Expand", row, sizes_tensor([y.shape[-2], 1]), shape=shape)
            return y.node.op(rows, b) if row is a else y.node.op(a, rows)
    return None


def _counts_along(x: Tensor, axis: int, y: Tensor) -> bool:
    """Whether x numbers the places of y along that axis, which counts from the end."""
    is_iota = match.source(x, P.Reshape).node.op is P.Iota
    return is_iota and spread(x) == {axis} and x.size == y.shape[-axis]


@lowering(P.Where)
def _triangle(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Trilu takes a third of the time of Where, and needs no mask."""
    sides = match.operands(condition, P.LessOrEqual)
    if not sides or a.dims != y.dims or match.constant(b) != 0 or not _is_worthwhile(y):
        return None
    if current().target.spans_devices and not at_least(y.size, 1):
        # CUDA's kernel fails on an empty batch.
        return None
    for is_upper, (above, k) in enumerate((sides, sides[::-1])):
        places = match.operands(above, P.Sub)
        if k.dims == () and places and all(map(_counts_along, places, (1, 2), (y, y))):
            return (
                kernel("Trilu", a, k, shape=y.shape, upper=is_upper) if is_float(y.dtype) else None
            )
    return None


@lowering(P.Mul)
def _without_last_one(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """A last axis of size 1 hides short rows from the rule above."""
    if not y.has_rank or y.ndim < 3 or y.shape[-1] != 1 or y.shape[-2] not in range(2, 5):
        return None
    if (2 in spread(a)) == (2 in spread(b)) or not in_derivative() or not _is_worthwhile(y):
        return None
    return ops.expand_dims(P.Mul(*(ops.reshape(x, x.shape[:-1]) for x in (a, b))), -1)


@lowering(P.Transpose)
def _transpose_without_ones(y: Tensor, x: Tensor, perm: tuple[int, ...]) -> Tensor | None:
    """The kernel is twelve times as fast if one axis moves, and counts those of size 1 too."""
    kept = [axis for axis in perm if x.shape[axis] != 1]
    if _moves_one_axis(perm) or not _moves_one_axis(kept) or not _is_worthwhile(y):
        return None
    core = ops.reshape(x, [size for size in x.shape if size != 1])
    return ops.reshape(ops.transpose(core, list(map(sorted(kept).index, kept))), y.shape)


def _moves_one_axis(perm: Sequence[int]) -> bool:
    rests = ([axis for axis in perm if axis != moved] for moved in perm)
    return any(rest == sorted(rest) for rest in rests)


@lowering(P.Expand)
def _repeat_last_axis(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    if not _is_worthwhile(y) or not x.has_rank or x.shape != (*y.shape[:-1], 1):
        return None
    copies: Any = y.shape[-1]
    is_few = isinstance(copies, int) and 1 < copies <= _MOST_COPIES
    # Concat is fourteen times as fast as Expand for runs this short.
    return ops.concatenate([x] * copies, -1) if is_few else None


@lowering(P.Expand)
def _fill_on_device(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    is_fill = x.node.op is P.Constant and y.dtype in (FLOAT16, FLOAT32)
    # The runtime folds a fill of static size when it loads the file.
    if current().target.fills_on_device or not is_fill or not y.has_rank or is_static(y.shape):
        return None
    return kernel("Expand", x, shape, shape=y.shape)
