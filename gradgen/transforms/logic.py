"""Masks as sums of products, so that equal ones are one Tensor however they came about.

Constant factors are combined ahead of time. So the masks of two slices that cover an axis add up
to no mask at all, also where each is multiplied by a mask of rows that only a run can tell.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import Array
from ...builder.ir.node import Primitive, scope
from ...builder.ir.sizes import at_least, broadcast_shapes
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors

Mask: TypeAlias = Tensor | bool
# Each product is a set of (Tensor, whether it must hold).
_Sum: TypeAlias = frozenset[frozenset[tuple[Tensor, bool]]]

_TRUE: _Sum = frozenset({frozenset()})
_FALSE: _Sum = frozenset()
# Past these a mask counts as a Tensor of its own, or the sums could grow exponentially.
_MOST_LITERALS, _DEEPEST = 12, 6
_MOST_FOLDED = 2**16


def _literal(mask: Tensor, holds: bool = True) -> _Sum:
    return frozenset({frozenset({(mask, holds)})})


def _reduced(products: _Sum) -> _Sum:
    for a in products:
        for b in products:
            if a < b:
                return _reduced(products - {b})
            differing = a ^ b
            if len(differing) == 2 and len({id(mask) for mask, _ in differing}) == 1:
                return _reduced(products - {a, b} | {a & b})
    return products


def _product(a: _Sum, b: _Sum) -> _Sum:
    joined = (p | q for p in a for q in b)
    return _reduced(frozenset(p for p in joined if len({id(mask) for mask, _ in p}) == len(p)))


def _rank(literal: tuple[Tensor, bool]) -> tuple[bool, int]:
    return literal[0].value is not None, literal[0].node.serial


def _with_value(mask: Tensor) -> Tensor:
    """Fold a constant mask that is too large for the builder to have done so."""
    if mask.value is not None or mask.is_fed:
        return mask
    values: dict[Tensor, Any] = {}
    for node in ancestors([mask], follow=lambda n: [x for x in n.inputs if x.value is None]):
        y, arrays = node.outputs[0], [values.get(x, x.value) for x in node.inputs]
        is_known = all(array is not None and array.dtype != object for array in arrays)
        if not (is_known and node.op.fold and y.has_rank and at_least(_MOST_FOLDED, y.size)):
            return mask
        with np.errstate(all="ignore"):
            found = node.op.fold(*arrays, **node.attrs)
        values[y] = None if found is None else np.asarray(found, y.dtype)
    mask.value = values[mask]
    return mask


def _is_tight(mask: Mask, products: _Sum) -> bool:
    """Whether it is no larger than its literals, so that it fits wherever they do."""
    literals = [t for product in products for t, _ in product]
    if isinstance(mask, bool) or not all(t.has_rank for t in (mask, *literals)):
        return True
    return mask.shape == broadcast_shapes(*(t.shape for t in literals))


def _is_short(products: _Sum) -> bool:
    return sum(map(len, products)) <= _MOST_LITERALS


class Logic:
    """Builds each mask once. What is built in a body is forgotten with that body."""

    def __init__(self) -> None:
        self._outermost: dict[Any, Any] = {}
        self._depth = len(scope.traces)
        self._sums: dict[Tensor, _Sum] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        tables = [self._outermost, *scope.traces[self._depth :]]
        for table in tables:
            if (self, key) in table:
                return table[self, key]
        built = tables[-1][self, key] = build()
        return built

    def _sum(self, mask: Mask, depth: int = _DEEPEST) -> _Sum:
        if isinstance(mask, bool):
            return _TRUE if mask else _FALSE
        if mask not in self._sums:
            op, inputs, found = mask.node.op, mask.node.inputs, None
            if _with_value(mask).value is not None:
                found = self._folded(_literal(mask))
            elif op is P.Not:
                found = _literal(inputs[0], False)
            elif depth and op in (P.And, P.Or):
                a, b = (self._sum(each, depth - 1) for each in inputs)
                found = _product(a, b) if op is P.And else _reduced(a | b)
            self._sums[mask] = found if found is not None and _is_short(found) else _literal(mask)
        return self._sums[mask]

    def _folded(self, products: _Sum) -> _Sum:
        """With one constant at most for each set of other factors."""
        if all(mask.value is None for product in products for mask, _ in product):
            return products
        truths: dict[frozenset[tuple[Tensor, bool]], Array] = {}
        for product in products:
            known = [mask.value for mask, _ in product if mask.value is not None]
            others = frozenset(literal for literal in product if literal[0].value is None)
            truth = functools.reduce(np.logical_and, known, np.array(True))
            truths[others] = np.asarray(truths.get(others, False) | truth)
        return _reduced(
            frozenset(
                others if truth.all() else others | {(self._constant(truth), True)}
                for others, truth in truths.items()
                if truth.any() or not truth.size
            )
        )

    def _constant(self, truth: Array) -> Tensor:
        for axis in range(truth.ndim):
            first = truth.take([0], axis)
            truth = first if (truth == first).all() else truth
        key = truth.shape, truth.tobytes()
        if key not in self._constants:
            self._constants[key] = _with_value(ops.constant(truth))
        return self._constants[key]

    def parts(self, mask: Mask) -> tuple[Mask, Mask]:
        """The factor of the mask that only a run can tell, and its constant factor."""
        products = self._sum(mask)
        known = [t for product in products for t, _ in product if t.value is not None]
        if len(products) != 1 or not known:
            return mask, True
        return self._joined(
            True, True, frozenset({p - {(known[0], True)} for p in products})
        ), known[0]

    def _each(self, products: Iterable[frozenset[tuple[Tensor, bool]]]) -> list[Mask]:
        ordered = sorted(products, key=lambda product: sorted(map(_rank, product)))
        return [self._joined(True, True, frozenset({product})) for product in ordered]

    def terms(self, mask: Mask) -> list[Mask]:
        """Masks of which this is the union. It is taken apart only if that frees a constant."""
        products = self._sum(mask)
        has_constant = any(t.value is not None for product in products for t, _ in product)
        return self._each(products) if has_constant and len(products) > 1 else [mask]

    def factors(self, mask: Mask, is_wanted: Callable[[Tensor], bool]) -> tuple[list[Mask], Mask]:
        """The wanted factors that all terms of the mask share, and the rest of the mask."""
        products = self._sum(mask)
        shared = frozenset.intersection(*products) if products else frozenset()
        common = frozenset(literal for literal in shared if is_wanted(literal[0]))
        if not common:
            return [], mask
        rest = functools.reduce(self.either, self._each(product - common for product in products))
        return self._each(frozenset({literal}) for literal in common), rest

    def _joined(self, a: Mask, b: Mask, products: _Sum, op: Primitive = P.And) -> Mask:
        products = self._folded(products)
        if products in (_TRUE, _FALSE):
            return products == _TRUE

        def build() -> Mask:
            same = [mask for mask in (a, b) if self._sum(mask) == products]
            if same or len(products) > 1:
                found = same[0] if same else op(ops.as_tensor(a), ops.as_tensor(b))
                if _is_tight(found, products):
                    return found
            if len(products) > 1:
                return functools.reduce(P.Or, map(ops.as_tensor, self._each(products)))
            *first, last = sorted(*products, key=_rank)
            factor = last[0] if last[1] else self.opposite(last[0])
            rest = self._joined(True, True, frozenset({frozenset(first)}))
            return P.And(rest, factor) if isinstance(rest, Tensor) else factor

        mask: Mask = self.once(products, build)
        return mask

    def both(self, a: Mask, b: Mask) -> Mask:
        return self._joined(a, b, _product(self._sum(a), self._sum(b)))

    def either(self, a: Mask, b: Mask) -> Mask:
        return self._joined(a, b, _reduced(self._sum(a) | self._sum(b)), P.Or)

    def opposite(self, mask: Tensor) -> Tensor:
        if mask.node.op is P.Not:
            return mask.node.inputs[0]
        opposite: Tensor = self.once(_literal(mask, False), lambda: P.Not(mask))
        return opposite
