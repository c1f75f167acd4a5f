"""Matrix functions, from factors that all functions of one matrix share.

Each result is marked, so that a file which is loaded again is differentiated by the identities.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64, INT64
from ....builder.ir import sizes
from ....builder.ir.node import Primitive, Signature, Tensors
from ....builder.ir.tensor import Tensor
from ..marks import is_result_of, marked
from ..rewriter import Rules
from . import elimination, small_systems
from .elimination import LDU, LU, parity
from .rotations import is_small
from .triangular import rows_at, solve_triangular

RULES = Rules()
lowering = RULES.register

_Statement = Callable[..., Tensor]

# Det multiplies its pivots in float32, and gives 0 for an orthogonal matrix of 430 rows.
_LARGEST_FOR_DET = 64
# It also takes 100 ns or more for each matrix of a batch, however small.
_QUICKER_THAN_DET = range(1, 5)


def _factoring(function: Callable[[Tensor], LU | LDU], permutations: int) -> Primitive:
    """As a primitive, since equal nodes are merged and equal loops are not."""

    def signature(a: Tensor) -> list[Signature]:
        vectors = [(dtype, a.shape[:-1]) for dtype in (a.dtype, *[INT64] * permutations)]
        return [(a.dtype, a.shape), (a.dtype, a.shape), *vectors]

    op = Primitive(function.__name__, signature, multiple_results=True)
    lowering(op)(lambda y, a: function(a))
    return op


_LU, _LDU = _factoring(elimination.lu, 1), _factoring(elimination.ldu, 2)


def _computes(op: Primitive) -> Callable[[_Statement], _Statement]:
    def register(statement: _Statement) -> _Statement:
        @lowering(op)
        def rule(y: Tensor, a: Tensor, *others: Tensor) -> Tensors | None:
            has_kernel = op is P.Det and y.dtype == FLOAT32
            has_kernel = has_kernel and sizes.at_least(_LARGEST_FOR_DET, a.shape[-1])
            if has_kernel and (y.size == 1 or a.shape[-1] not in _QUICKER_THAN_DET):
                return None
            # A matrix and its transpose share their factors, so the file may hold only the one.
            source, is_transposed = _untransposed(a)
            if not is_transposed:
                return marked(y.node, statement, a, *others)
            return marked(
                y.node, lambda t, *b: statement(t.mT, *b), source, *others, transposed=True
            )

        return statement

    return register


def _untransposed(a: Tensor) -> tuple[Tensor, bool]:
    swap = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    is_transposed = a.node.op is P.Transpose and a.node.attrs["perm"] == swap
    return a.node.inputs[0] if is_transposed else a, is_transposed


def _lu(a: Tensor) -> LU:
    """The factors of a, or of the matrix that it is the transpose of."""
    return LU(*_LU.bind([_untransposed(a)[0]], {}))


def _product(numbers: Tensor) -> Tensor:
    """Along the last axis, with the exponents apart so that no partial product overflows."""
    wide = ops.astype(numbers, FLOAT64)
    size = ops.log(ops.where(wide == 0, 1, ops.abs(wide))) / math.log(2)
    exponents = ops.clip(ops.round(size), -1000, 1000)
    fraction = ops.prod(wide / 2**exponents, -1)
    scaled = ops.where(fraction == 0, 0, fraction * 2 ** ops.sum(exponents, -1))
    return ops.astype(scaled, numbers.dtype)


@_computes(P.Det)
def _det(a: Tensor) -> Tensor:
    if is_small(a.shape[-1]):
        return small_systems.det(a)
    return parity(_lu(a).order, a.dtype) * _product(_lu(a).pivots)


@_computes(P.DetSign)
def _det_sign(a: Tensor) -> Tensor:
    if is_small(a.shape[-1]):
        return small_systems.det_sign(a)
    return parity(_lu(a).order, a.dtype) * ops.prod(ops.sign(_lu(a).pivots), -1)


@_computes(P.LogAbsDet)
def _log_abs_det(a: Tensor) -> Tensor:
    if is_small(a.shape[-1]):
        return functools.reduce(P.Add, map(ops.log, small_systems.magnitudes(a)))
    return ops.sum(ops.log(ops.abs(_lu(a).pivots)), -1)


@_computes(P.Cholesky)
def _cholesky(a: Tensor) -> Tensor:
    return small_systems.cholesky(a) if is_small(a.shape[-1]) else elimination.cholesky(a)


def _solved(a: Tensor, b: Tensor) -> Tensor:
    if is_small(a.shape[-1]):
        return small_systems.solve(a, b)
    source, is_transposed = _untransposed(a)
    if is_result_of(P.Cholesky, source):
        return solve_triangular(a, b, is_lower=not is_transposed)
    lower, upper, _, order = _lu(a)
    if is_transposed:
        x = solve_triangular(lower.mT, solve_triangular(upper.mT, b, True), False)
        return rows_at(x, ops.argsort(order))
    return solve_triangular(upper, solve_triangular(lower, rows_at(b, order), True), False)


@_computes(P.Solve)
def _solve(a: Tensor, b: Tensor) -> Tensor:
    batch = sizes.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = ops.broadcast_to(b, batch + b.shape[-2:])
    # Where one matrix serves a whole batch, the batch becomes more columns.
    own = ((1,) * b.ndim + a.shape)[-b.ndim : -2]
    shared = [axis for axis, size in enumerate(own) if size == 1 != batch[axis]]
    last = range(b.ndim - len(shared), b.ndim)
    moved = ops.moveaxis(b, shared, last)
    columns = sizes.product(moved.shape[-1 - len(shared) :])
    kept = P.replace_axes(batch, shared, [1] * len(shared))[b.ndim - a.ndim :]
    x = _solved(a, ops.reshape(moved, [*kept, a.shape[-1], columns]))
    return ops.moveaxis(ops.reshape(x, moved.shape), last, shared)


def _adjugate_at_diagonal(inverses: Tensor, directions: list[Tensor]) -> Tensor:
    """The derivative of adj(D) along each direction, over det(D), for D = diag(1 / inverses)."""
    identity = ops.eye(inverses.shape[-1], dtype=inverses.dtype)

    # Differentiating D @ adj(D) = det(D) * I gives each derivative from those of one order less.
    @functools.cache
    def along(chosen: frozenset[int]) -> Tensor:
        terms = [directions[i] @ along(chosen - {i}) for i in sorted(chosen)]
        if not terms:
            return identity * ops.expand_dims(inverses, -1)
        of_det = ops.expand_dims(ops.trace(terms[0], -2, -1), (-2, -1))
        return (of_det * identity - functools.reduce(P.Add, terms)) * ops.expand_dims(inverses, -1)

    return along(frozenset(range(len(directions))))


def _adjugate_at_any_diagonal(pivots: Tensor, directions: list[Tensor]) -> Tensor:
    """The same derivative itself, for pivots that fall in size and may be 0.

    One of order k in the determinant is 0 unless all but the last k pivots are regular. It is
    affine in each of those k, so it is a weighted mean of its values where they are +size or -size.
    """
    n, order = pivots.shape[-1], len(directions) + 1
    from_end = n - 1 - ops.iota(n)
    is_last, magnitudes = from_end < order, ops.abs(pivots)
    counts = (from_end >= order - 1) & (magnitudes > 0)
    size = ops.min(ops.where(counts, magnitudes, math.inf), -1, keepdims=True)
    size = ops.where(ops.isinf(size), 1, size)
    corners = np.array(list(itertools.product([1, -1], repeat=order)), pivots.dtype)
    signs = ops.take(corners, ops.minimum(from_end, order - 1), 1)
    pivots, size = ops.expand_dims(pivots, -2), ops.expand_dims(size, -2)
    weights = ops.prod(ops.where(is_last, (signs + pivots / size) / 2, 1), -1)
    # `size` has cancelled: the formula is of degree k in the inverses.
    inverses = ops.where(is_last, signs, size / ops.where(pivots == 0, size, pivots))
    values = _adjugate_at_diagonal(inverses, [ops.expand_dims(each, -3) for each in directions])
    mean = ops.sum(values * ops.expand_dims(weights, (-2, -1)), -3)
    regular = _product(ops.where(is_last, 1, pivots)) * (ops.as_tensor(n) >= order)
    return mean * ops.expand_dims(regular, -1)


@_computes(P.Cofactors)
def _cofactors(a: Tensor, *directions: Tensor) -> Tensor:
    lower, upper, pivots, rows, columns = _LDU.bind([a], {})
    by_rows, by_columns = (ops.one_hot(each, a.shape[-1], a.dtype) for each in (rows, columns))
    # left @ a @ right is diag(pivots).
    left = solve_triangular(lower, by_rows, is_lower=True)
    right = solve_triangular(upper.mT, by_columns, is_lower=True).mT
    adjugate = _adjugate_at_any_diagonal(pivots, [left @ each @ right for each in directions])
    sign = ops.expand_dims(parity(rows, a.dtype) * parity(columns, a.dtype), (-2, -1))
    return (right @ adjugate @ (left * sign)).mT
