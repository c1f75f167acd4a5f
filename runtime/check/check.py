"""og.check: exported derivatives against finite differences.

Differences in float32 are too noisy to show a small fault, so the check works on a float64 copy of
the graph, which the code calls its *twin*. There, forward mode must match finite differences of the
order below, and reverse mode must be its transpose. Then the model in its own dtypes must match
that copy as well as rounding allows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...builder.errors import Error
from ...builder.ir.tensor import Tensor
from ...builder.limits import MAX_ORDER
from ...gradgen.derivatives import Many, float_tensors, jvp
from ..providers import Provider, choose_provider
from . import made_up_feeds
from .differences import flat
from .made_up_feeds import Feeds
from .orders import Orders
from .point import Point
from .progress import Progress, showing_progress
from .report import CheckError, Report, Row
from .terms import small_terms


def _points(orders: Orders, feeds: Mapping[str, Any] | None) -> list[Point]:
    forward = orders.forward()

    def trial(candidate: Feeds) -> str | None:
        orders.progress.show("trying sizes", is_run=True)
        values = flat(forward(candidate)[: len(orders.ys)])
        # Masks leave -inf on purpose.
        is_usable = np.isfinite(values).any() and (values < np.inf).all()
        return None if is_usable else "y is empty or not finite."

    if feeds is None:
        sets = list(made_up_feeds.made_up(orders.inputs, orders.ys, trial))
    else:
        sets = made_up_feeds.resized(orders.inputs, forward.checked(feeds, orders.declared), trial)
    return [Point(orders, forward, each, seed) for seed, each in enumerate(sets)]


def _rows(orders: Orders, points: Sequence[Point], order: int) -> list[Row]:
    orders.progress.stage = f"order {order}" if order else "the value"
    if not order:
        return [point.check_value() for point in points]
    program = orders.own(order)
    for point in points:
        orders.progress.show("own dtypes", is_run=True)
        point.begin_order(order, program)
    # Its copy of the weights goes before the twin's comes.
    del program
    return [point.check_order(order) for point in points]


def _climb(orders: Orders, points: list[Point], last: int) -> tuple[list[Row], list[str]]:
    """The rows up to the first order that does not pass, and notes on them."""
    rows: list[Row] = []
    notes = []
    if len(points) < 2 and made_up_feeds.has_dynamic_sizes(orders.inputs):
        notes.append("Only one size was checked, as no usable feeds of another could be made.")
    for order in range(last + 1):
        found = _rows(orders, points, order)
        if len(found) > 1 and found[1].undecided:
            points.pop()
            notes.append(f"The second size was given up at order {order}: {found.pop().problem}")
        if order == 1 and not any(row.problem for row in found):
            if not any(row.compared for row in found):
                problem = "y is empty at these feeds, so nothing was compared. Give other feeds."
                found[-1] = replace(found[-1], problem=problem, undecided=True)
            elif all(point.is_flat for point in points):
                caveat = "the derivative is zero at these feeds, or too small to measure."
                found[0] = replace(found[0], caveats=(*found[0].caveats, caveat))
        rows += found
        if any(row.problem for row in found):
            break
    if orders.draws:
        notes.append("Random numbers were drawn once and held fixed.")
    return rows, notes


def _fault_in_terms(
    ys: list[Tensor],
    xs: list[Tensor],
    feeds: Feeds,
    last: int,
    provider: Provider,
    progress: Progress,
) -> list[Row]:
    """The row that refutes the derivative of a small term, if one does."""
    progress.stage = "small terms"
    terms = small_terms(ys, xs, feeds, provider)
    if not terms:
        return []
    orders = Orders(terms, xs, provider, progress)
    orders.y_names = [
        f"a small term of y, {t.name or f'the result of a {t.node.origin.op}'}," for t in terms
    ]
    point = Point(orders, orders.forward(), feeds, 0)
    row = point.check_value(with_rounding=False)
    while not row.problem and row.order < last:
        point.begin_order(row.order + 1, None)
        row = point.check_order(row.order + 1)
    # A term may be singular where y does not use it, so only a measured error counts.
    return [row] if row.verdict == "wrong" and row.error is not None else []


def check(
    y: Many,
    x: Many,
    feeds: Mapping[str, Any] | None = None,
    order: int = 2,
    provider: str = "auto",
) -> Report:
    """Compare the exported derivatives of `y` with respect to `x` with finite differences.

    While stderr is a terminal, a line there shows the progress.

    Args:
        y: A float Tensor, or a list of them.
        x: Any float value of the graph, or a list of them.
        feeds: Arrays by input name. They are made up if there are none. Where sizes are dynamic,
            a second size is checked too.
        order: The highest order to check.
        provider: As for `Session`.

    Returns:
        A report to print. Its first line, and `caveats`, say what a pass does not cover.

    Raises:
        CheckError: If `error.report.verdict` is "wrong" or "cannot tell".

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> og.check(og.tanh(x), x, order=3).verdict
        'right'
    """
    ys, xs = float_tensors(y, "y"), list(dict.fromkeys(float_tensors(x, "x")))
    if not ys or not xs:
        raise Error(
            "check needs at least one Tensor for y and one for x. Pass the result and then its "
            "argument, as in og.check(y, x)."
        )
    if not isinstance(order, int | np.integer) or not 1 <= order <= MAX_ORDER:
        raise Error(f"order must be an int from 1 to the limit of {MAX_ORDER}, not {order!r:.60}.")
    # An operator without a derivative is the first thing to hear of, before any feeds.
    jvp(ys, xs, [1] * len(xs))
    chosen = choose_provider(provider)
    with showing_progress() as progress, np.errstate(all="ignore"):
        orders = Orders(ys, xs, chosen, progress)
        points = _points(orders, feeds)
        rows, notes = _climb(orders, points, order)
        first, overrides = points[0].feeds, orders.twin.overrides_derivatives
        # Their copies of the weights go before those for the terms come.
        del orders, points
        if rows[-1].order and all(row.verdict != "wrong" for row in rows):
            rows += _fault_in_terms(ys, xs, first, rows[-1].order, chosen, progress)
    if overrides and any(row.verdict == "wrong" and row.error is not None for row in rows):
        notes.append(
            "Finite differences see through og.stop_gradient and custom gradients, so one that "
            "changes the derivative on purpose fails a check."
        )
    report = Report(chosen, tuple(rows), tuple(notes))
    if not report.passed:
        raise CheckError(report)
    return report
