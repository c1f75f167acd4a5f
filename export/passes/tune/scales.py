"""Rewrites that multiply small factors together before they meet a large tensor.

A derivative is a long chain of factors applied to one tangent. Where the tangent is batched, or the
factors are broadcast, most of that chain can be multiplied out at the smaller size.
"""

import functools
import itertools
from collections.abc import Iterator

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64
from ....builder.ir.tensor import Tensor
from ....builder.ranges import range_of
from ..rewriter import current
from ..tables import in_derivative, spread, tuning

_DEEPEST_PRODUCT = 4
_MODERATE = 100


def _applies(y: Tensor) -> bool:
    # In 16 bits a product of factors may overflow where the chain does not.
    return y.has_rank and y.dtype in (FLOAT32, FLOAT64) and in_derivative()


def factorings(x: Tensor, even_if_shared: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """Both orders of the factors of a product that is not needed for itself."""
    if x.node.op is P.Mul and (even_if_shared or not current().is_shared(x)):
        a, b = x.node.inputs
        yield a, b
        yield b, a


def _stays_finite(*factors: Tensor) -> bool:
    """Whether factors can be combined without an inf that the tangent would have tamed."""
    return all(range_of(factor).finite for factor in factors)


@tuning(P.Mul, P.Div)
def _merge_factors(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    op = y.node.op
    if not _applies(y):
        return None
    for chain, factor in ((a, b), (b, a)) if op is P.Mul else ((a, b),):
        for large, small in factorings(chain) if chain is not factor else ():
            if spread(small, factor) < spread(chain) and _stays_finite(small, op(small, factor)):
                return large * op(small, factor)
        if op is P.Mul and chain.node.op is P.Div and not current().is_shared(chain):
            large, small = chain.node.inputs
            if spread(small, factor) < spread(chain) and _stays_finite(factor / small):
                return large * (factor / small)
    return None


@tuning(P.Add, P.Sub)
def _common_factor(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if not (a.node.op is P.Mul or b.node.op is P.Mul) or not _applies(y):
        return None
    saves_a_node = not current().is_shared(a) and not current().is_shared(b)
    for common, left in factorings(a, even_if_shared=True):
        for same, right in factorings(b, even_if_shared=True):
            is_gain = saves_a_node or spread(left, right) < spread(y)
            if same is common and is_gain and _stays_finite(left, right):
                return common * y.node.op(left, right)
    for common, product, is_first in ((a, b, True), (b, a, False)):
        for same, factor in factorings(product, even_if_shared=True):
            if same is common and spread(factor) < spread(y) and _stays_finite(factor):
                one = ops.constant(1, y.dtype)
                return common * (y.node.op(one, factor) if is_first else y.node.op(factor, one))
    return None


def _all_factors(x: Tensor, depth: int = _DEEPEST_PRODUCT) -> tuple[float, list[Tensor]]:
    """A number and tensors whose product is x. What is needed for itself stays whole."""
    if x.dims == () and match.constant(x) is not None:
        return float(match.constant(x)), []
    if depth and not current().is_shared(x):
        if x.node.op is P.Mul:
            (p, left), (q, right) = (_all_factors(each, depth - 1) for each in x.node.inputs)
            return p * q, left + right
        if x.node.op is P.Div and x.node.inputs[1].dims == () and match.constant(x.node.inputs[1]):
            number, factors = _all_factors(x.node.inputs[0], depth - 1)
            return number / float(match.constant(x.node.inputs[1])), factors
    return 1, [x]


def _fits(factors: list[Tensor]) -> bool:
    """Whether their product cannot overflow, as x * x would where x * exp(-x) * x does not."""
    unbounded = [r for r in map(range_of, factors) if max(-r.low, r.high) > _MODERATE]
    return _stays_finite(*factors) and len(unbounded) < 2


def _product(number: float, factors: list[Tensor]) -> Tensor:
    smallest, *others = sorted(factors, key=lambda factor: len(spread(factor)))
    return functools.reduce(P.Mul, others, smallest * number)


@tuning(P.Add, P.Sub)
def _deep_common_factor(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """A tangent that has taken two ways, as through x * f(x), meets the sum of their slopes."""
    if a.node.op not in (P.Mul, P.Div) or b.node.op not in (P.Mul, P.Div) or not _applies(y):
        return None
    (p, left), (q, right) = _all_factors(a), _all_factors(b)
    if min(len(left), len(right)) < 2 or not all(
        1 / _MODERATE < abs(n) < _MODERATE for n in (p, q)
    ):
        return None
    for (i, common), (j, same) in itertools.product(enumerate(left), enumerate(right)):
        first, second = left[:i] + left[i + 1 :], right[:j] + right[j + 1 :]
        if same is common and spread(common) == spread(y) and all(map(_fits, (first, second))):
            return common * y.node.op(_product(p, first), _product(q, second))
    return None


@tuning(P.ReduceSum)
def _scale_after_sum(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    summed = {x.ndim - axis for axis in axes}
    for varying, scale in factorings(x) if _applies(y) else ():
        # Over an empty axis the sum is 0, which an infinite scale would spoil.
        if summed.isdisjoint(spread(scale)) and _stays_finite(scale):
            return ops.sum(ops.with_rank(varying, x.ndim), axes, keepdims=True) * scale
    return None


@tuning(P.MatMul)
def _scale_after_product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """(rows * a) @ b is rows * (a @ b), which pays where the rows carry a batch that a lacks."""
    for matrix, rows in factorings(a, even_if_shared=True) if _applies(y) else ():
        is_batched = bool(spread(rows) - spread(matrix)) and 1 not in spread(rows)
        if is_batched and matrix.ndim and matrix.shape[-1] == a.shape[-1] and _stays_finite(matrix):
            return rows * P.MatMul(ops.with_rank(matrix, max(matrix.ndim, 2)), b)
    return None
