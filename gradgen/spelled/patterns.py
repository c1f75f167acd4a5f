"""The table of patterns, and the pass that puts their replacements into a list of nodes.

The pass runs before linearization, and changes only the list of nodes that is differentiated. A
`@statement` pattern returns a replacement whose tangent the matched result takes over. An
`@accurate_value` pattern returns the same value with less rounding error, for the derivatives that
use it. A replacement may skip intermediate values. A Bypass node records those, so that a later
derivative with respect to one of them is refused.
"""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import HALVES, is_float, tangent_dtype
from ...builder.ir.node import (
    Node,
    Primitive,
    differentiable_inputs,
    next_serial,
    originating,
    reapply,
    scope,
)
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of
from ...builder.ir.walk import ancestors
from ...builder.match import (
    VIEWS,
    Matcher,
    Wanted,
    constant,
    converts_floats,
    is_scalar,
    keeps_order,
)

# Their derivatives are made of their operands' values.
_READERS = frozenset({P.Mul, P.Div, P.Pow, P.Log, P.Sqrt, P.MatMul, P.Conv})
_DEEPEST_COMPARISON, _MOST_VIEWS = 3, 8


class Scan(Matcher):
    """The matcher that patterns use. It records what they skip, and sees through views.

    For an elementwise f, `view(f(a, b))` is `f(view(a), view(b))`. So where a pattern asks for f
    and finds a view of its result, it gets f of the viewed operands. It cannot look behind a value
    that the derivative is taken with respect to, since all uses of that must count.
    """

    def __init__(self, seeds: Container[Tensor], stop: Container[Tensor], active: set[Tensor]):
        super().__init__(_Either(seeds, stop), converts_floats)
        self.active = active
        # What the running pattern has looked behind, and the views that were built for it.
        self.opened: dict[Tensor, None] = {}
        self._views: dict[tuple[Node, Tensor], Tensor] = {}

    def node(self, x: Tensor, *wanted: Wanted, views: int = _MOST_VIEWS) -> Node | None:
        found, passed = super().node(x, *wanted), dict[Tensor, None]()
        for each in self.trail(x):
            passed[each] = None
            if each.node is found:
                break
        view = each.node
        if found is None and views and view.op.kind in VIEWS and each not in self._barrier:
            elementwise = (op for op in wanted if isinstance(op, Primitive) and op.elementwise)
            if inner := self.node(view.inputs[0], *elementwise, views=views - 1):
                found = Node(
                    inner.op, tuple(self._viewed(view, t) for t in inner.inputs), inner.attrs
                )
                found.outputs = view.outputs
        if found is not None:
            self.opened.update(passed)
        return found

    def _viewed(self, view: Node, x: Tensor) -> Tensor:
        if (view, x) not in self._views:
            whole, *others = view.inputs
            if x.dims == whole.dims:
                (viewed,) = reapply(view, [x, *others])
            elif is_scalar(x):
                viewed = ops.reshape(x, [])
            else:
                (viewed,) = reapply(view, [P.Expand(x, shape_of(whole)), *others])
            self._views[view, x] = viewed
            self.active.update([viewed] if x in self.active else ())
        return self._views[view, x]

    def unreshaped(self, x: Tensor) -> Tensor:
        """x before the steps that keep its elements in their order."""
        while (node := self.node(x, "reshape", P.Transpose)) and keeps_order(node):
            x = node.inputs[0]
        return x

    def behind_views(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """What x is a view of, and the function that takes the same view of another tensor."""
        views = []
        while view := self.node(x, *VIEWS):
            views.append(view)
            x = view.inputs[0]
        return x, lambda t: functools.reduce(lambda t, v: self._viewed(v, t), views[::-1], t)

    def same(self, a: Tensor, b: Tensor, depth: int = _DEEPEST_COMPARISON) -> bool:
        """Whether two tensors are one, or were computed twice in the same way."""
        if a is b or (a.dims == b.dims and number(a) is not None and number(a) == number(b)):
            return True
        trails = list(self.trail(a)), list(self.trail(b))
        if trails[0][-1] is trails[1][-1] and a.dtype == b.dtype:
            shared = set(trails[0]) & set(trails[1])
            self.opened.update((t, None) for trail in trails for t in trail if t not in shared)
            return True
        for op in dict.fromkeys(trail[-1].node.op for trail in trails) if depth else ():
            if op.elementwise or op.kind in VIEWS or op is P.Sizes:
                left, right = self.node(a, op), self.node(b, op)
                if (
                    left
                    and right
                    and (left.attrs, len(left.inputs)) == (right.attrs, len(right.inputs))
                ):
                    return all(
                        self.same(*pair, depth - 1)
                        for pair in zip(left.inputs, right.inputs, strict=True)
                    )
        return False

    def forget(self) -> None:
        """For a replacement that holds whatever takes the place of what was looked behind."""
        self.opened, self._views = {}, {}

    def skipped(self, stated: Tensor, older: Container[Tensor]) -> list[Tensor]:
        """What the running pattern has looked behind, and its replacement does not use."""
        stop = _Unopened(older, self.opened)
        read = {x for node in ancestors([stated], stop) for x in node.outputs}
        return [x for x in self.opened if x in self.active and x not in read]


@dataclass
class _Either:
    first: Container[Tensor]
    second: Container[Tensor]

    def __contains__(self, tensor: Any) -> bool:
        return tensor in self.first or tensor in self.second


@dataclass
class _Unopened:
    older: Container[Tensor]
    opened: Container[Tensor]

    def __contains__(self, tensor: Any) -> bool:
        return tensor in self.older and tensor not in self.opened


def widened_as(like: Tensor, x: Tensor) -> Tensor:
    return ops.astype(x, tangent_dtype(like.dtype))


def number(x: Tensor) -> float | None:
    """The value of a constant with one element. A weight has none: it may be anything."""
    value = constant(x) if is_scalar(x) else None
    return None if value is None else float(value)


def again(y: Tensor) -> Tensor:
    """y with the derivative of its own node, to which a replacement can add what that misses."""
    return widened_as(y, reapply(y.node, y.node.inputs)[0])


# pattern(scan, y, *inputs of y's node) gives a Tensor, or None where it does not match. It must
# hold for any value of a weight, since exporters store their constants as weights.
Pattern: TypeAlias = Callable[..., Tensor | None]
_Pattern = TypeVar("_Pattern", bound=Pattern)


class _Table(dict[Primitive, list[tuple[Pattern, Sequence[Primitive]]]]):
    def register(
        self, *ends: Primitive, holding: Sequence[Primitive] = ()
    ) -> Callable[[_Pattern], _Pattern]:
        """For a pattern that ends in one of `ends`, and has one of `holding` inside it."""

        def add(pattern: _Pattern) -> _Pattern:
            for op in ends:
                self.setdefault(op, []).append((pattern, holding or ends))
            return pattern

        return add

    def among(self, present: set[Primitive]) -> dict[Primitive, list[Pattern]]:
        """The patterns that can match in a graph of these primitives."""
        return {
            op: possible
            for op in present.intersection(self)
            if (possible := [p for p, holding in self[op] if not present.isdisjoint(holding)])
        }


_STATEMENTS, _VALUES = _Table(), _Table()
# Gives a Tensor with the derivatives that y should have. Its value is of no account.
statement = _STATEMENTS.register
# Gives the value of y with a small relative error, for the slopes that read it.
accurate_value = _VALUES.register


def _first_match(patterns: Iterable[Pattern], scan: Scan, node: Node) -> Tensor | None:
    for pattern in patterns:
        scan.forget()
        found = pattern(scan, node.outputs[0], *node.inputs)
        if found is not None:
            return found
    return None


class _Older:
    def __init__(self) -> None:
        self._start = next_serial()

    def __contains__(self, tensor: Any) -> bool:
        return bool(tensor.node.serial < self._start)


# For each value that can be had more accurately, that value and what it goes around.
_Known: TypeAlias = dict[Tensor, tuple[Tensor, list[Tensor]]]


def _refined(y: Tensor, value: Tensor, skipped: Iterable[Tensor]) -> Tensor:
    return P.Refined(y, value, *(each for x in (y, *skipped) for each in (x, P.residual(x))))


def _pass_on(node: Node, known: _Known) -> None:
    is_fused = node.op is P.Fused
    sources = P.fused_parts(node)[1] if is_fused else node.inputs[:1]
    for x, y in zip(sources, node.outputs, strict=True):
        if x in known:
            value = _refined(x, *known[x])
            known[y] = (value if is_fused else reapply(node, [value, *node.inputs[1:]])[0]), []


def restated(
    nodes: list[Node],
    active: set[Tensor],
    seeds: Container[Tensor],
    stop: Container[Tensor],
    order: int,
) -> list[Node]:
    """The active nodes, with a replacement for the last node of each spelled-out function."""
    present = {node.op for node in nodes}
    statements, values = _STATEMENTS.among(present), _VALUES.among(present)
    if not statements and not values:
        return nodes
    scan, result = Scan(seeds, stop, active), []
    known: _Known = {}
    with originating(scope.origin):
        for node in nodes:
            op, y = node.op, node.outputs[0]
            reads_known = not known.keys().isdisjoint(node.inputs)
            if reads_known and (op.kind in VIEWS or op in (P.Identity, P.Fused)):
                scope.origin = node.origin.derivative(order)
                _pass_on(node, known)
            reads_known = reads_known and op in _READERS
            if not (reads_known or op in statements or op in values) or not is_float(y.dtype):
                result.append(node)
                continue
            scope.origin, older = node.origin.derivative(order), _Older()
            value = None if y.dtype in HALVES else _first_match(values.get(op, ()), scan, node)
            if value is not None:
                known[y] = value, scan.skipped(value, older)
            stated = _first_match(statements.get(op, ()), scan, node)
            if stated is not None:
                stated, skipped = widened_as(y, stated), scan.skipped(stated, older)
                stated = stated * P.Bypass(*skipped, dtype=stated.dtype) if skipped else stated
            elif reads_known:
                operands = [_refined(x, *known[x]) if x in known else x for x in node.inputs]
                (stated,) = reapply(node, operands)
                if op in (P.Mul, P.Div) and any(map(is_scalar, node.inputs)):
                    known[y] = stated, []
            if stated is None:
                result.append(node)
            else:
                result += [
                    *ancestors([stated], older, differentiable_inputs),
                    _passing(stated, node),
                ]
    return result


def _passing(stated: Tensor, node: Node) -> Node:
    """A node for the list only, which hands the tangent of `stated` to the output of `node`."""
    passing = Node(P.Identity, (stated,), {})
    passing.origin, passing.outputs = node.origin, node.outputs
    return passing
