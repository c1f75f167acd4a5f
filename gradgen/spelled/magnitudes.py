"""Lengths at 0: the root of a sum of squares has a kink there, and a length's square has none.

At x = 0 the chain rule for `sqrt(sum(x * x))` gives `inf * 0`. The replacement gives the gradient
0, which is the subgradient of least norm, and leaves the second derivative NaN. `norm(x) ** 2` and
`abs(x) * abs(x)` are smooth, but step by step they lose their curvature at 0. There they take their
derivatives from the sum of squares itself.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.sizes import at_least, product
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...builder.match import VIEWS, Wanted, is_scalar
from ...builder.ranges import Ranges
from .patterns import Scan, again, number, statement, widened_as

# Each element of the result is a sum, or a choice, of the operands' elements.
_SUMS: tuple[Wanted, ...] = (
    *VIEWS,
    "placement",
    "scatter",
    P.Add,
    P.Concat,
    P.ReduceSum,
    P.CumSum,
    P.Max,
    P.ReduceMax,
)
_MOST_STEPS = 1024
_DEEPEST_PRODUCT = 6
# An exporter may round 1 / p down.
_ALMOST_ONE = 0.9999


class _Squares:
    """Finds whether a tensor is a weighted sum of even powers, so that it is flat where it is 0."""

    def __init__(self, scan: Scan, root: Tensor) -> None:
        self._scan, self._root, self._steps = scan, root, _MOST_STEPS
        # The values of the loops and branches that were looked into, and what each state may hold.
        self._inner: set[Tensor] = set()
        self._states: dict[Tensor, list[Tensor]] = {}

    def conditions(self, x: Tensor, depth: int = _DEEPEST_PRODUCT) -> list[Tensor] | None:
        """What must hold at run time for that, each a bool scalar; None if it is not such a sum."""
        scan, pending, has_square = self._scan, [x], False
        found: list[Tensor] = []
        while pending and self._steps > 0:
            self._steps -= 1
            x = pending.pop()
            if node := scan.node(x, *_SUMS):
                pending += differentiable_inputs(node)
            elif sides := scan.operands(x, P.Where)[1:]:
                if any((number(side) or 0) > 0 for side in sides):
                    return None
                pending += filter(self._is_active, sides)
            elif scan.node(x, P.Loop, P.If) or scan.source(x) in self._states:
                pending += self._entered(scan.source(x))
            elif (own := self._of_term(x, depth)) is not None:
                found, has_square = found + own, True
            elif (self._is_active(x) and not is_scalar(x)) or (number(x) or 0) > 0:
                return None
            else:
                found += self._of_weight(x)
        unknown = [each for each in found if each.value is None]
        # A condition must be computed outside the bodies.
        if self._inner and any(n.outputs[0] in self._inner for n in ancestors(unknown)):
            return None
        return found if has_square and not pending else None

    def _is_active(self, x: Tensor) -> bool:
        return x in self._scan.active or self._scan.source(x, *VIEWS) in self._inner

    def _entered(self, x: Tensor) -> list[Tensor]:
        """What an output of a loop or a branch may hold, or at the first visit a loop's state."""
        if x in self._states:
            found, self._states[x] = self._states[x], []
            return found
        for body in P.bodies_of(x.node):
            made = [*body.params, *(t for node in body.nodes for t in node.outputs)]
            self._inner.update(t for t in made if t.value is None)
        if x.node.op is P.Loop:
            parts = P.LoopParts(x.node)
            for state, final in zip(parts.state, parts.final, strict=True):
                self._states.setdefault(state, P.results_for(final))
        return P.results_for(x)

    def _of_weight(self, k: Tensor) -> list[Tensor]:
        # Where a weight is 0, the root's slope in that weight is infinite.
        is_active, low = self._is_active(k), Ranges(lambda weight: False)(k).low
        if low > 0 or (low == 0 and not is_active):
            return []
        holds = k > 0 if is_active else k >= 0
        return [ops.reshape(holds, []) if is_scalar(k) else ops.all(holds)]

    def _of_term(self, x: Tensor, depth: int) -> list[Tensor] | None:
        node = self._scan.node(x, "product", P.Div, P.Pow) if depth else None
        if node is None:
            return None
        a, b = node.inputs[:2]
        if node.op is P.Pow:
            return self._of_power(a, b) if is_scalar(b) else None
        is_square, others = self._square_in(node)
        if is_square:
            return [self._is_steep(2), *(c for k in others for c in self._of_weight(k))]
        for term, k in ((a, b),) if node.op is P.Div else ((a, b), (b, a)):
            if (found := self.conditions(term, depth - 1)) is not None:
                return found + self._of_weight(k)
        return None

    def _square_in(self, node: Node) -> tuple[bool, list[Tensor]]:
        """Whether a product holds one factor twice, and its other factors."""
        scan, (a, b) = self._scan, node.inputs[:2]
        if node.op is P.MatMul:
            is_dot = a.shape[-2] == 1 == b.shape[-1] and a.shape[:-2] == b.shape[:-2]
            return is_dot and scan.same(scan.unreshaped(a), scan.unreshaped(b)), []
        if node.op is P.Mul:
            for left, right in ((a, b), (b, a)):
                for factor, *others in [(left,), *scan.either_way(left, P.Mul)]:
                    if scan.same(factor, right):
                        return True, others
        return False, []

    def _of_power(self, base: Tensor, exponent: Tensor) -> list[Tensor]:
        exponent = ops.reshape(ops.astype(exponent, self._root.dtype), [])
        is_even = [] if self._scan.node(base, P.Abs) else [_is_even(exponent)]
        return [self._is_steep(exponent), *is_even]

    def _is_steep(self, degree: Tensor | int) -> Tensor:
        """Whether the root of such a power has a finite derivative."""
        return self._root * degree >= _ALMOST_ONE


def _is_even(exponent: Tensor) -> Tensor:
    return ops.equal(P.Mod(exponent, ops.constant(2, exponent.dtype), fmod=1), 0)


@statement(P.Sqrt, P.Pow)
def _root_of_squares(scan: Scan, y: Tensor, x: Tensor, *exponent: Tensor) -> Tensor | None:
    """At 0 the subgradient of least norm is 0, and the second derivative is NaN.

    Calling that 0 too would drop some terms of a smooth function of the length and keep others.
    """
    if not all(is_scalar(each) and (number(each) or 0.5) % 1 for each in exponent):
        return None
    power = ops.reshape(exponent[0], []) if exponent else ops.constant(0.5, y.dtype)
    power = widened_as(y, power)
    conditions = _Squares(scan, power).conditions(x)
    if conditions is None:
        return None
    holds = functools.reduce(ops.logical_and, conditions, power != ops.round(power))
    if number(holds) == 0:
        return None
    at_zero, x = P.Kink((x == 0) & holds), widened_as(y, x)
    # A power of 0 whose derivatives are 0 as far as the function's are, and at least the first.
    # The next is infinite. It is a power of -x, so that no pattern takes it for a length again.
    flat = (-x) ** (ops.maximum(ops.ceil(power * 2), 2) - 0.5)
    return ops.where(at_zero, flat, x**power if exponent else ops.sqrt(x))


def _legs(scan: Scan, smaller: Tensor, larger: Tensor) -> list[Tensor]:
    """a and b, if these are the smaller and the larger of abs(a) and abs(b)."""
    sizes = scan.operands(smaller, P.Min)
    others = scan.either_way(larger, P.Max) if len(sizes) == 2 else ()
    is_pair = any(all(map(scan.same, sizes, pair)) for pair in others)
    legs = [leg for size in sizes if is_pair for leg in scan.operands(size, P.Abs)]
    return legs if len(legs) == 2 else []


@statement(P.Mul, holding=[P.Min])
def _hypotenuse(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """larger * sqrt(1 + (smaller / larger)**2), whose curvature is lost at equal legs."""
    for larger, root in ((a, b), (b, a)):
        under = scan.operands(root, P.Sqrt)
        for one, square in scan.either_way(under[0], P.Add) if under else ():
            ratio = scan.operands(square, P.Mul)
            sides = (
                scan.operands(ratio[0], P.Div) if ratio and scan.same(ratio[0], ratio[1]) else ()
            )
            legs = _legs(scan, sides[0], larger) if sides and is_scalar(one) else []
            if legs and _is_guarded(scan, sides[1], larger):
                length = ops.hypot(*(widened_as(y, leg) for leg in legs))
                rest = (widened_as(y, one) - 1) * ops.square(widened_as(y, larger) / length)
                is_tie = (sides[0] == larger) & (sides[1] == larger) & (larger > 0)
                return ops.where(is_tie, length * ops.sqrt(rest + 1), again(y))
    return None


def _is_guarded(scan: Scan, divisor: Tensor, x: Tensor) -> bool:
    """Whether `divisor` is a choice between x and a number, by Where or by multiplying."""
    terms = scan.operands(divisor, P.Add)
    masked = [pair for term in terms for pair in scan.either_way(term, P.Mul)]
    is_masked = any(scan.same(each, x) and mask not in scan.active for each, mask in masked)
    return is_masked or any(scan.same(side, x) for side in scan.operands(divisor, P.Where))


def _square_of_length(scan: Scan, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """If x is a length: where it is too near 0 for the chain rule, and its square there."""
    source, viewed = scan.behind_views(x)
    for capped in [source, *scan.operands(source, P.Min)]:
        if found := scan.operands(capped, P.Abs):
            d = widened_as(y, found[0])
            is_zero = (d == 0) & (source == 0)
            return viewed(is_zero), viewed(ops.where(is_zero, d * d, 0))
    squares = _under_root(scan, source)
    if squares is None:
        return None
    squares = widened_as(y, squares)
    # Below this, the curvature of the root overflows.
    least = float(np.finfo(squares.dtype).max) ** -0.625
    return viewed(squares < least), viewed(squares)


def _under_root(scan: Scan, x: Tensor) -> Tensor | None:
    if found := scan.operands(x, P.Sqrt, P.Pow):
        squares, *exponent = found
        is_root = all(is_scalar(each) and number(each) in (0.5, None) for each in exponent)
        conditions = (
            _Squares(scan, ops.constant(0.5, x.dtype)).conditions(squares) if is_root else None
        )
        if conditions is None:
            return None
        conditions += (ops.reshape(each == 0.5, []) for each in exponent)
        return ops.where(functools.reduce(ops.logical_and, conditions), squares, 1)
    # A root that its author has guarded at 0.
    outer = scan.operands(x, P.Where)
    root = scan.operands(outer[2], P.Sqrt) if outer and number(outer[1]) == 0 else ()
    inner = scan.operands(root[0], P.Where) if root else ()
    compared = scan.operands(outer[0], P.Equal) if inner and inner[0] is outer[0] else ()
    return inner[2] if compared and compared[0] is inner[2] and number(compared[1]) == 0 else None


def _scalings(scan: Scan, y: Tensor, x: Tensor) -> Iterator[tuple[Tensor, Callable[[], Tensor]]]:
    """The ways to see x as a tensor times a factor."""
    yield x, lambda: ops.constant(1, widened_as(y, x).dtype)
    for inner, k in scan.either_way(x, P.Mul):
        yield inner, functools.partial(widened_as, y, k)
    if found := scan.operands(x, P.Div):
        yield found[0], lambda: 1 / widened_as(y, found[1])


@statement(P.Mul, holding=[P.Abs, P.Sqrt, P.Pow])
def _length_times_itself(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """As in the Huber loss or a Gaussian kernel. The chain rule misses the curvature at 0."""
    for left, p in _scalings(scan, y, a):
        for right, q in _scalings(scan, y, b):
            if scan.same(left, right) and (found := _square_of_length(scan, y, left)):
                is_tiny, square = found
                return ops.where(is_tiny, square * (p() * q()), again(y))
    return None


@statement(P.Pow, holding=[P.Abs, P.Sqrt, P.Pow])
def _even_power_of_length(scan: Scan, y: Tensor, x: Tensor, exponent: Tensor) -> Tensor | None:
    if not is_scalar(exponent):
        return None
    degree = ops.stop_gradient(widened_as(y, exponent))
    is_smooth = _is_even(degree) & (degree > 0)
    for length, factor in _scalings(scan, y, x) if number(is_smooth) != 0 else ():
        if found := _square_of_length(scan, y, length):
            is_tiny, square = found
            scaled = square * ops.square(factor())
            whole = ops.where(degree == 2, scaled, scaled ** (degree / 2))
            return ops.where(is_tiny & is_smooth, whole, again(y))
    return None


@statement(P.Log, P.Sqrt, holding=[P.ReduceSum])
def _of_an_empty_sum(scan: Scan, y: Tensor, x: Tensor) -> Tensor | None:
    """A sum of no terms depends on nothing, however steep the function after it is at 0."""
    total = scan.node(scan.unreshaped(x), P.ReduceSum)
    count = product(total.inputs[0].shape[axis] for axis in total.attrs["axes"]) if total else 1
    scan.forget()
    return None if at_least(count, 1) else ops.where(P.Kink(ops.equal(count, 0)), 0, again(y))
