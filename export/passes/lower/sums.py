"""Sums in derivatives, in the forms that are quick and accurate on the CPU."""

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64
from ....builder.ir import sizes
from ....builder.ir.node import scope
from ....builder.ir.sizes import Dim, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import sizes_tensor
from ..kernel import kernel
from ..rewriter import Rules, current
from ..tables import in_derivative, is_for_cpu, is_small
from ..tune.scales import factorings
from .layout import lengthened

RULES = Rules()
lowering = RULES.register

# The runtime adds in sequence, and a float32 sum of a million equal terms is 0.1% to 1% off.
_LONGEST_RUN = 4096
# On shorter rows the kernel is slower than a copy.
_SHORTEST_RUN = 8


def _is_short(terms: Dim) -> bool:
    return sizes.at_least(8 * _LONGEST_RUN, terms)


def may_sum_nothing(y: Tensor, a: Tensor) -> bool:
    """Whether the product y of a and another matrix can have elements, but no terms, on a GPU."""
    terms = a.shape[-1]
    return y.dtype in (FLOAT16, FLOAT32) and terms not in y.shape and not sizes.at_least(terms, 1)


def _sum_rows(x: Tensor) -> Tensor:
    """The sum over axis 0 of a matrix, as a row. MatMul is five to fifteen times as fast here."""
    return P.MatMul(ops.ones([1, x.shape[0]], x.dtype), x)


def sum_axis(x: Tensor, axis: int) -> Tensor:
    """As one kernel, and with the axis kept: CUDA refuses to drop an empty one."""
    shape = P.replace_axes(x.shape, [axis], [1])
    return kernel("ReduceSum", x, sizes_tensor([axis]), shape=shape)


def _may_drift(y: Tensor, terms: Dim) -> bool:
    return y.dtype == FLOAT32 and in_derivative() and is_for_cpu() and not _is_short(terms)


def _counts_truths(x: Tensor) -> bool:
    """Sums of a mask are whole numbers, which do not drift."""
    x = match.source(x, *match.VIEWS)
    return x.node.op is P.Cast and x.node.inputs[0].dtype == BOOL


def _in_runs(x: Tensor) -> tuple[Tensor, Dim, Dim]:
    """[outer, terms, inner] with zeros after its terms, which now are `count` runs of `length`."""
    terms = x.shape[1]
    count = terms // _LONGEST_RUN + 1
    if isinstance(terms, int) or current().target.has_free_sizes:
        length = sizes.ceildiv(terms, count)
    else:
        length = sizes.minimum(terms + 1, _LONGEST_RUN)
    return lengthened(x, 1, count * length), count, length


def _sum_middle(x: Tensor, outer: Dim, terms: Dim, inner: Dim) -> Tensor:
    # With a last axis of size 1 the kernel is twenty times as slow.
    return sum_axis(ops.reshape(x, [outer, terms, inner][: 2 if inner == 1 else 3]), 1)


def _sum_in_two_stages(x: Tensor) -> Tensor:
    outer, _, inner = x.shape
    padded, count, length = _in_runs(x)
    return _sum_middle(_sum_middle(padded, outer * count, length, inner), outer, count, inner)


@lowering(P.ReduceSum)
def _sum(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if x.dtype not in (FLOAT32, FLOAT64) or not in_derivative() or is_small(x) or not is_for_cpu():
        return None
    if _counts_truths(x):
        return None
    # The innermost of the summed axes that lie side by side go first.
    summed = [axis for axis in axes if x.shape[axis] != 1]
    first = stop = summed[-1] + 1
    while first and (first - 1 in summed or x.shape[first - 1] == 1):
        first -= 1
    outer, terms, inner = map(product, (x.shape[:first], x.shape[first:stop], x.shape[stop:]))
    others = [axis for axis in summed if axis < first]
    if outer == 1 != inner:
        partial = _sum_rows(ops.reshape(x, [terms, inner]))
    elif _may_drift(y, terms):
        rows, last = product(x.shape[first : summed[-1]]), x.shape[summed[-1]]
        if rows != 1 and inner == 1 and sizes.bounds(sizes.minimum(rows, last))[1] >= _SHORTEST_RUN:
            # The shorter side of an image is a run that needs no padding, and so no copy.
            terms = sizes.maximum(rows, last)
            runs = _sum_middle(x, outer * terms, sizes.minimum(rows, last), 1)
        else:
            runs = x
        partial = _sum_in_two_stages(ops.reshape(runs, [outer, terms, inner]))
    elif others:
        partial = P.ReduceSum(x, axes=tuple(summed[len(others) :]))
    else:
        return None
    kept = [*x.shape[:first], *y.shape[first:]]
    return ops.sum(ops.reshape(partial, kept), others, keepdims=True)


@lowering(P.MatMul)
def _product_with_fill(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """tract fails where it sees a broadcast along a summed axis of dynamic size, so hide that."""
    if current().target.has_free_sizes or not in_derivative() or not (a.has_rank and b.has_rank):
        return None
    terms = a.shape[-1]
    is_fill = [match.source(x, P.Transpose).node.op is P.Expand for x in (a, b)]
    if isinstance(terms, int) or not any(is_fill):
        return None
    ones = 1 - ops.astype(ops.iota(terms) < 0, y.dtype)
    if is_fill[0]:
        return P.MatMul(kernel("Mul", a, ones, shape=a.shape), b)
    return P.MatMul(a, kernel("Mul", b, ops.expand_dims(ones, 1), shape=b.shape))


@lowering(P.MatMul)
def _long_product_with_vector(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """The kernel for vectors adds in sequence. A factor selects that for matrices, which adds in
    blocks."""
    if not y.has_rank or y.ndim != 2 or 1 not in y.shape or not _may_drift(y, a.shape[1]):
        return None
    if y.shape[0] == 1:
        return kernel("Gemm", -a, b, shape=y.shape, alpha=-1.0)
    if a.node.op is P.Transpose:
        return P.MatMul(b.mT, a.mT).mT
    return kernel("Gemm", a, -b, shape=y.shape, alpha=-1.0)


@lowering(P.CumSum)
def _cumsum(y: Tensor, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor | None:
    """Within each run, and then over the totals of the runs."""
    if not y.has_rank or not _may_drift(y, x.shape[axis]):
        return None

    def running(x: Tensor, exclusive: bool) -> Tensor:
        flags = {"exclusive": int(exclusive), "reverse": int(reverse)}
        return kernel("CumSum", x, ops.constant(1), shape=x.shape, **flags)

    outer, terms, inner = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
    padded, count, length = _in_runs(ops.reshape(x, [outer, terms, inner]))
    runs = ops.reshape(padded, [outer * count, length, inner])
    totals = _sum_middle(runs, *runs.shape)
    before = running(ops.reshape(totals, [outer, count, inner]), True)
    total = running(runs, exclusive) + ops.reshape(before, [outer * count, 1, inner])
    return ops.reshape(ops.narrow(ops.reshape(total, padded.shape), 1, 0, terms), y.shape)


@lowering(P.Mul)
def _scale_within_sum(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Where a sum is a product with a row of ones, that row can take up a constant factor."""
    for total, scaled in ((a, b), (b, a)):
        if total.node.op.elementwise or not in_derivative():
            continue
        row_and_terms = match.operands((match.operands(total, P.Reshape) or [total])[0], P.MatMul)
        if not row_and_terms or match.constant(row_and_terms[0]) != 1 or current().is_shared(total):
            continue
        row, terms = row_and_terms
        for rest, factor in factorings(scaled):
            if (
                factor.dims == ()
                and (number := match.constant(factor)) is not None
                and 1 < abs(number) < 9
            ):
                weighted = P.MatMul(ops.full(row.shape, number, row.dtype), terms)
                return rest * ops.reshape(weighted, total.shape)
    return None


@lowering(P.MatMul)
def _never_empty(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Pads to one term. Two matrices need no such copy: they are written as Gemm."""
    if current().target.has_empty_products or not y.has_rank or y.ndim == 2:
        return None
    if not may_sum_nothing(y, a):
        return None
    return kernel("MatMul", *_with_a_term(a, b), shape=y.shape)


def _with_a_term(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    terms = (0, sizes.maximum(a.shape[-1], 1), 1)
    return ops.embed_axes(a, {a.ndim - 1: terms}), ops.embed_axes(b, {b.ndim - 2: terms})


def growing_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in a loop whose first step has no terms yet, which would end the process on WebGPU."""
    y = P.MatMul(a, b)
    return P.MatMul(*_with_a_term(a, b)) if may_sum_nothing(y, a) else y


def _is_of_sizes(x: Tensor, depth: int = 6) -> bool:
    op = x.node.op
    if op in (P.Sizes, P.Constant):
        return True
    is_plain = depth > 0 and (op.elementwise or op.kind in ("alias", "reshape"))
    return is_plain and all(_is_of_sizes(operand, depth - 1) for operand in x.node.inputs)


@lowering(P.Div)
def _mean_over_dynamic_size(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """MNN takes such a divisor for a constant, in which each dynamic size is 1."""
    if current().target.has_free_sizes or y.dtype not in (FLOAT32, FLOAT64) or b.value is not None:
        return None
    # A model's own Div keeps its rounding.
    is_ours = in_derivative() or (scope.origin is not None and scope.origin.op != "Div")
    if not is_ours or match.constant(a) == 1 or not match.is_scalar(b) or not _is_of_sizes(b):
        return None
    return (
        kernel("Mul", a, kernel("Reciprocal", b, shape=b.shape), shape=y.shape)
        if y.has_rank
        else None
    )
