"""Judging one order after another at one set of feeds.

Each order faces three tests. The JVP along a random direction v must match finite differences of
the order below. The gradient from a random cotangent u must satisfy `<u, J v> = <Jᵀ u, v>`. Both
are in float64, and last the model in its own dtypes must agree with float64 as far as rounding
allows. On a kink the derivative is a convention, so a point beside it is judged instead.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...builder.dtypes import FLOAT64, Array
from ...builder.ir.tensor import Tensor
from ..errors import RunError
from . import directions, made_up_feeds, rounding
from .differences import Function, Tally, flat, has_slopes, judge
from .directions import Direction
from .made_up_feeds import Feeds
from .orders import Orders
from .programs import Program
from .report import Row
from .rounding import PHASES, Noise, norm
from .twin import epsilon, float_info

# How far the point beside a kink lies, as a share of the size of x.
_NUDGE = 1e-4
# A function of this many numbers, if it has kinks, has them close together.
_MANY_ELEMENTS = 2**14
# Errors that float64 resolves well, and that seldom carry a value across a kink.
_FAINT_ERROR = 1e-12
# The steps that a while loop may take in float64, each tried in turn.
_PATIENCES = (2**4, 2**7, 2**10, 2**13, 2**16, 2**20)
_WRONG_AT_KINK = "only beside a kink. At the feeds, order"
_OTHER_FEEDS = "Give other feeds, best of real data"


def _undecided(row: Row, problem: str) -> Row:
    return replace(row, problem=problem, undecided=True)


def _refuted(row: Row, tally: Tally, problem: str) -> Row:
    return replace(row, error=tally.error, problem=problem, undecided=False)


def _with_caveat(row: Row, caveat: str) -> Row:
    return replace(row, caveats=(*row.caveats, caveat))


class _Judged(NamedTuple):
    """What finite differences say along one direction."""

    here: Tally
    # The one that counts: `here`, or that of a point beside the feeds.
    tally: Tally
    on_kink: bool


class Point:
    """One set of feeds, with the random directions and cotangents that are used there.

    Args:
        seed: The first point, of seed 0, also moves the parts of x by themselves.
    """

    def __init__(self, orders: Orders, forward: Program, feeds: Feeds, seed: int) -> None:
        self._orders, self._rng = orders, np.random.default_rng(seed)
        self.feeds, self._has_parts = feeds, seed == 0
        self.sizes = made_up_feeds.describe_sizes(orders.inputs, feeds)
        values = forward(feeds)
        # The results of the order that is being checked, in the model's own dtypes.
        self._own: list[Array] | None = values[: len(orders.ys)]
        self._xs = values[len(orders.ys) :][: len(orders.xs)]
        self._feeds: dict[Any, Array] = dict(feeds)
        self._feeds.update(zip(orders.held, values[len(orders.ys) + len(self._xs) :], strict=True))
        scales = list(map(directions.scales, self._xs))
        unit = max(scale.max(initial=0) for scale in scales) or 1.0
        pairs = zip(orders.tangents, scales, strict=True)
        self._whole = Direction(
            [self._feed_random(probe, each / unit) for probe, each in pairs], unit
        )
        # The twin's results at the last order, which the next one differentiates.
        self._below: list[Array] = []
        # The size of y, which sets how much derivatives that cancel to nothing round.
        self._height = 0.0
        self.is_flat = False

    def _feed_random(self, probe: Tensor, scale: Array) -> Array:
        numbers = directions.random_signs(self._rng, scale.shape)
        numbers *= scale
        self._feeds[probe.name] = numbers.astype(probe.dtype, copy=False)
        return self._feeds[probe.name]

    def _shifted(
        self, step: float = 0, is_beside: bool = False, along: Direction | None = None
    ) -> dict[Any, Array]:
        feeds, rng, along = dict(self._feeds), np.random.default_rng(0), along or self._whole
        for shift, vector, whole in zip(
            self._orders.shifts, along.vectors, self._whole.vectors, strict=True
        ):
            moved = np.zeros(vector.shape)
            if step:
                moved = vector.astype(np.float64)
                moved *= step * along.unit
            if is_beside:
                # Upwards, so that zeros stay in the domain of roots and powers.
                reach = np.abs(whole.astype(np.float64)) * (_NUDGE * self._whole.unit)
                moved += reach * rng.uniform(0.3, 1.5, vector.shape)
            feeds[shift.name] = moved
        return feeds

    def _both_modes(
        self, order: int, along: Direction, is_beside: bool = False
    ) -> tuple[list[Array], list[Array]]:
        feeds = self._shifted(is_beside=is_beside)
        for probe, vector in zip(self._orders.wide_tangents, along.vectors, strict=True):
            feeds[probe.name] = np.asarray(vector, np.float64)
        results, split = self._orders.run_twin(order, feeds), self._orders[order].split
        return results[:split], results[split:]

    def _finite_only(self, pushed: Sequence[Array]) -> list[Array]:
        pairs = zip(self._below, pushed, strict=True)
        return [np.where(np.isfinite(below), each, 0) for below, each in pairs]

    def _find_patience(self) -> bool:
        """Give while loops a few times the steps that they need at the feeds, if they ever end."""
        name = self._orders.patience.name
        for steps in _PATIENCES:
            # A loop that runs out of steps gives NaN.
            self._feeds[name] = np.array([steps, np.nan])
            values = flat(self._orders.run_function(0, self._shifted()))
            self._feeds[name] = np.array([4.0 * steps, 1])
            if np.array_equal(values, flat(self._orders.run_function(0, self._shifted())), True):
                return True
        return False

    def check_value(self, with_rounding: bool = True) -> Row:
        row = Row(0, self.sizes)
        self._own = self._own if with_rounding else None
        if self._orders.twin.has_while_loops and not self._find_patience():
            problem = f"in float64, a while loop has not ended after {_PATIENCES[-1]} steps."
            return _undecided(row, f"{problem} Give it max_steps, or a wider tolerance.")
        self._below = self._orders.run_function(0, self._shifted())
        values = flat(self._below)
        if np.isnan(values).any() or (values.size and not np.isfinite(values).any()):
            return _undecided(row, f"y is not finite at these feeds. {_OTHER_FEEDS}.")
        self._height = float(np.median(np.abs(values[np.isfinite(values)]))) if values.size else 0
        if self._orders.twin.may_be_random:
            again = flat(self._orders.run_function(0, self._shifted()))
            if again.shape != values.shape or norm(again - values) > 1e-5 * norm(values):
                problem = "y is random in a way that cannot be held still. Feed the random numbers."
                return _undecided(row, problem)
        return self._with_rounding(row, self._below)

    def begin_order(self, order: int, program: Program | None) -> None:
        """Draw the cotangents of an order above 0, and run `program`, in its own dtypes."""
        for probe, below in zip(self._orders[order].cotangents, self._below, strict=True):
            self._feed_random(probe, np.isfinite(below))
        self._own = program(self._feeds) if program else None

    def check_order(self, order: int) -> Row:
        row = Row(order, self.sizes)
        raw, pulled = self._both_modes(order, self._whole)
        pushed = self._finite_only(raw)
        if not all(np.isfinite(each).all() for each in (*pushed, *pulled)):
            return self._not_finite(row)
        try:
            row = self._along_whole(row, pushed, pulled)
            strength = norm(flat(pushed)) * self._whole.unit
            parts = directions.parts(self._xs, pulled, self._orders.x_names, self._rng)
            while self._has_parts and row.verdict != "wrong" and (part := next(parts, None)):
                row = self._along_part(row, part, pulled, strength)
        except RunError:
            return _undecided(
                row, f"a size changes as soon as x moves from these feeds. {_OTHER_FEEDS}."
            )
        self._below = pulled
        return row if row.problem else self._with_rounding(row, [*raw, *pulled])

    def _not_finite(self, row: Row) -> Row:
        problem = "the derivative is infinite or NaN at these feeds"
        if has_slopes(self._function(row.order, self._whole, is_beside=False)):
            return replace(row, problem=f"{problem}, where finite differences find finite slopes.")
        return _undecided(
            row, f"{problem}, which lie on a singularity such as the root of 0. {_OTHER_FEEDS}."
        )

    def _judged(
        self, order: int, along: Direction, pushed: Sequence[Array], weakness: float = 1
    ) -> _Judged:
        def judged(pushed: Sequence[Array], is_beside: bool) -> Tally:
            shapes = [each.shape for each in self._below]
            if [each.shape for each in pushed] != shapes:
                pushed = [np.zeros(shape) for shape in shapes]
            function = self._function(order, along, is_beside)._replace(weakness=weakness)
            return judge(function, [each * along.unit for each in pushed])

        twin = self._orders.twin
        tally = here = judged(pushed, is_beside=False)
        # On a kink the derivative is a convention, which finite differences cannot confirm.
        on_kink = twin.has_kinks if here.refuted else here.kinked > 0
        if on_kink or (not here.refuted and here.open >= max(here.confirmed, 1)):
            tally = judged(self._both_modes(order, along, is_beside=True)[0], is_beside=True)
        return _Judged(here, tally, on_kink)

    def _with_refutation(self, row: Row, along: Direction, judged: _Judged) -> Row:
        here, tally, _ = judged
        if tally.worst is not None:
            return _refuted(row, tally, self._mismatch(row.order, along, tally))
        if here.worst is None or not here.worst.is_smooth:
            return row
        mismatch = self._mismatch(row.order, along, here)
        if self._orders.twin.has_while_loops:
            advice = (
                "It is right close by, so a while loop may end here before its derivative has "
                "converged. Let the loop take a few more steps."
            )
            return _refuted(row, here, f"{mismatch} {advice}")
        if any(caveat.startswith(_WRONG_AT_KINK) for caveat in row.caveats):
            return row
        return _with_caveat(
            row,
            f"{_WRONG_AT_KINK} {row.order} is wrong: {mismatch} The function looks smooth there, "
            "and is written with operators that have kinks, such as abs and maximum. Write it "
            "without them.",
        )

    def _along_whole(self, row: Row, pushed: Sequence[Array], pulled: Sequence[Array]) -> Row:
        judged = here, tally, on_kink = self._judged(row.order, self._whole, pushed)
        compared = tally.confirmed + tally.refuted
        row = replace(
            row, error=tally.error, compared=compared, skipped=tally.open, on_kink=on_kink
        )
        row = self._with_refutation(row, self._whole, judged)
        if row.problem:
            return row
        if tally.open >= max(tally.confirmed, 1):
            problem = (
                f"finite differences settle too few elements, {compared} of "
                f"{compared + tally.open}. The function is too steep, too flat or too noisy at "
                f"these feeds. {_OTHER_FEEDS}, or take for y an earlier value, such as the logits "
                "before a saturated sigmoid."
            )
            return _undecided(row, problem)
        is_zero = not any(each.any() for each in pushed)
        self.is_flat |= row.order == 1 and (is_zero or tally.faint == tally.confirmed)
        if tally is not here and not row.caveats:
            row = _with_caveat(
                row,
                "only beside the feeds, which lie on a kink: there the derivative is a convention."
                if on_kink
                else "only beside the feeds, at which finite differences settle too little.",
            )
        if tally.open > compared / 10:
            share = tally.open / (compared + tally.open)
            row = _with_caveat(
                row, f"{share:.0%} of the elements of order {row.order} are left open."
            )
        return self._with_reverse(row, self._whole, pushed, pulled, here.resolution)

    def _along_part(self, row: Row, part: Direction, pulled: Sequence[Array], whole: float) -> Row:
        """`whole` is the norm of the derivative along the direction that moves all of x."""
        pushed = self._finite_only(self._both_modes(row.order, part)[0])
        strength = norm(flat(pushed))
        judged = self._judged(row.order, part, pushed, whole / strength if strength else math.inf)
        row = self._with_refutation(row, part, judged)
        if row.problem:
            return row
        row = self._with_reverse(row, part, pushed, pulled, judged.here.resolution)
        # What is 0 but for rounding, as the derivative of a key's bias, differs between the modes.
        is_real = strength > 0 and part.gap(self._cotangents(row.order), pushed, pulled) < 1e-6
        moving = np.count_nonzero(flat(pushed))
        is_unsettled = judged.tally.open + judged.tally.faint >= moving
        if is_real and is_unsettled and part.is_whole and not row.caveats and not self.is_flat:
            caveat = (
                f"finite differences cannot measure order {row.order} with respect to {part.title}."
            )
            row = _with_caveat(row, caveat)
        return row

    def _function(self, order: int, direction: Direction, is_beside: bool) -> Function:
        """The order below, along the direction."""
        shapes = [each.shape for each in self._below]

        def along(step: float) -> Array:
            try:
                feeds = self._shifted(step, is_beside, direction)
                values = self._orders.run_function(order - 1, feeds)
            except RunError:
                values = []
            # A step may change a size that depends on the data.
            fits = [each.shape for each in values] == shapes
            return flat(values) if fits else np.full(sum(a.size for a in self._below), np.nan)

        twin = self._orders.twin
        return Function(
            along,
            along(0) if is_beside or order > 1 else flat(self._below),
            twin.epsilon,
            epsilon(FLOAT64) * self._height / max(self._whole.unit, 1) ** (order - 1),
            functools.partial(self._predicted_noise, order - 1, is_beside),
            twin.has_kinks and sum(each.size for each in self._xs) >= _MANY_ELEMENTS,
        )

    def _predicted_noise(self, order: int, is_beside: bool) -> Array:
        runs = self._moves(order, Noise(uniform=_FAINT_ERROR), PHASES[::2], is_beside)
        moves = [flat(each[self._orders[order].split :]) for each in runs]
        if not moves:
            return np.zeros(sum(each.size for each in self._below))
        # By the median, so that a value that jumps at a kink does not count as noisy.
        moved = np.nan_to_num(np.median(np.abs(moves), axis=0), posinf=0)
        noise: Array = moved * (2 * epsilon(FLOAT64) / _FAINT_ERROR)
        return noise

    def _moves(
        self, order: int, noise: Noise, phases: Sequence[float], is_beside: bool = False
    ) -> Iterator[list[Array]]:
        """How far the results move when every operation errs, for one pattern after another."""
        # Against itself without errors, so that a fault in the model's own rules widens nothing.
        feeds = self._shifted(is_beside=is_beside)
        calm = self._orders.run_rounded(order, feeds, Noise())
        for phase in phases:
            try:
                results = self._orders.run_rounded(order, feeds, noise._replace(phase=phase))
            except RunError:
                continue
            if [each.shape for each in results] == [each.shape for each in calm]:
                yield [a - b for a, b in zip(results, calm, strict=True)]

    def _mismatch(self, order: int, along: Direction, tally: Tally) -> str:
        assert tally.worst is not None
        position, claimed, found, _ = tally.worst
        name = (self._orders.y_names if order == 1 else self._orders.x_names)[position]
        return (
            f"along a random direction{f' that moves only {along.title}' * bool(along.title)}, the "
            f"derivative of {'the gradient with respect to ' * (order > 1)}{name} is "
            f"{claimed / along.unit:.6g} where finite differences give {found / along.unit:.6g}; "
            f"{tally.refuted} of {tally.confirmed + tally.refuted} elements differ."
        )

    def _cotangents(self, order: int) -> list[Array]:
        return [self._feeds[probe.name] for probe in self._orders[order].cotangents]

    def _with_reverse(
        self,
        row: Row,
        along: Direction,
        pushed: Sequence[Array],
        pulled: Sequence[Array],
        resolution: Array,
    ) -> Row:
        cotangents = self._cotangents(row.order)
        hidden = norm(flat(cotangents) * resolution) / along.unit
        allowed = 1e-6 if self._orders.twin.epsilon < 1e-10 else 2e-4
        gap = along.gap(cotangents, pushed, pulled, hidden / allowed)
        if along.title and gap <= allowed:
            return row
        where = f" with respect to {along.title}" * bool(along.title)
        problem = (
            f"reverse mode differs from forward mode by {gap:.1e}{where}: a transpose is wrong."
        )
        return replace(row, reverse_error=gap, problem=problem if gap > allowed else None)

    def _with_rounding(self, row: Row, exact: Sequence[Array]) -> Row:
        own, self._own, order, twin = self._own, None, row.order, self._orders.twin
        if own is None:
            return row
        if [each.shape for each in own] != [each.shape for each in exact]:
            return _undecided(row, f"a size depends on rounding at these feeds. {_OTHER_FEEDS}.")
        for a, b in zip(own, exact, strict=True):
            lost = np.abs(b[np.isfinite(b) & ~np.isfinite(a)])
            if lost.size:
                problem = (
                    "the result is finite in float64, and overflows or is NaN in its own dtype."
                )
                if order and lost.max() < float(float_info(a.dtype).max):
                    return replace(row, problem=problem)
                return _undecided(row, f"{problem} {_OTHER_FEEDS}.")
        coarsest = max(twin.own_epsilon, twin.epsilon, *(epsilon(each.dtype) for each in own))
        # Rounding may move a value across a kink. That is rare in float32, so provoke it.
        noise = Noise(strength=16.0 if twin.has_kinks and coarsest < 1e-6 else 1.0)
        moves = (np.array(list(map(norm, each))) for each in self._moves(order, noise, PHASES))
        found = rounding.compare(own, exact, coarsest, moves)
        row = replace(row, rounding_error=found.overall)
        if found.unexplained is not None:
            problem = (
                "in its own dtypes the exported model differs from float64 by "
                f"{found.unexplained:.1e}, which is more than rounding explains."
            )
            return replace(row, problem=problem)
        return replace(row, worst_rounding=found.worst) if found.is_large else row
