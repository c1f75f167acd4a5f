"""Judging a directional derivative by finite differences, element by element.

An element is confirmed if any step on a ladder agrees with it: rounding spoils the short steps,
curvature and kinks the long ones. It is refuted only if two steps agree with each other and not
with it. What is neither is left open.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...builder.dtypes import Array

# From a signed step along the direction to all values there, in one vector.
Along = Callable[[float], Array]


class _Ladder(NamedTuple):
    # The most promising first, since the climb ends when all elements are confirmed.
    steps: tuple[float, ...]
    # Short enough that second differences show rounding alone.
    noise_step: float
    # Shares of an element's size. Within the first it is confirmed, and past the second it may be
    # refuted. Unless it is, it also counts as confirmed within the third.
    agreement: float
    least_fault: float
    nearness: float


_SHARP = _Ladder((1e-6, 1e-7, 1e-5, 1e-8, 1e-4, 1e-9, 1e-3, 1e-10, 1e-2), 1.3e-12, 1e-6, 3e-6, 1e-5)
# Among millions of Relus, one lies within almost any longer step.
_SHORT_FIRST = _SHARP._replace(steps=(1e-8, 1e-7, 1e-9, 1e-6, 1e-5, 1e-4, 1e-3, 1e-10, 1e-2))
# For a graph in which some operator has to run in float32.
_BLUNT = _Ladder((3e-3, 1e-3, 1e-2, 3e-4, 1e-4, 3e-2, 3e-5), 1.3e-5, 2e-4, 2e-3, 2e-4)
_NOISE_MARGIN = 4
# Measuring the noise costs seven runs, so these many steps are tried without.
_STEPS_BEFORE_NOISE = 2
_MOST_NOISE = 1e10
# A step whose rounding is more than this share of the derivative confirms nothing.
_COARSEST = 1e-3


class Function(NamedTuple):
    """What is known of the function whose derivatives are judged."""

    along: Along
    # Its values at the step 0.
    centre: Array
    # The spacing of the numbers in which it is computed.
    epsilon: float
    # Values that cancel to nothing do not show how much they round. This says it.
    least_noise: float
    # How much each value should round, to judge by the operations that make it. It is slow.
    predicted_noise: Callable[[], Array]
    has_many_kinks: bool
    # How many times less it changes than along a direction that moves all of x.
    weakness: float = 1

    @property
    def ladder(self) -> _Ladder:
        ladder = _BLUNT if self.epsilon > 1e-10 else _SHORT_FIRST if self.has_many_kinks else _SHARP
        if self.weakness <= 10:
            return ladder
        best = min(ladder.steps[0] * self.weakness, max(ladder.steps))
        steps = sorted(ladder.steps, key=lambda step: abs(math.log(step / best)))
        noise_step = ladder.noise_step * min(best / ladder.steps[0], 1e4)
        return ladder._replace(steps=tuple(steps), noise_step=noise_step)


class Mismatch(NamedTuple):
    """The worst element: its tensor, and what the derivative and finite differences give there."""

    position: int
    claimed: float
    found: float
    # Whether the slopes to its two sides are the same.
    is_smooth: bool


class Tally(NamedTuple):
    """How many elements had each outcome."""

    confirmed: int
    refuted: int
    open: int
    # Of the confirmed, those that are only known to be too small to measure.
    faint: int
    # Of the open, those whose slopes to the two sides differ.
    kinked: int
    # The largest error of a refuted element or, without one, of a confirmed one, as a share of the
    # largest element of its tensor.
    error: float
    worst: Mismatch | None
    # For each element, the derivative that rounding would hide.
    resolution: Array


class _Rung(NamedTuple):
    step: float
    ahead: Array
    behind: Array

    @property
    def central(self) -> Array:
        mean: Array = (self.ahead + self.behind) / 2
        return mean

    @property
    def gap(self) -> Array:
        gap: Array = np.abs(self.ahead - self.behind)
        return gap

    def only(self, keep: Array) -> "_Rung":
        return _Rung(self.step, self.ahead[keep], self.behind[keep])


def flat(arrays: Sequence[Array]) -> Array:
    joined: Array = np.concatenate([np.asarray(array, np.float64).reshape(-1) for array in arrays])
    return joined


def _measured_noise(along: Along, step: float, pending: Array, owners: Array) -> Array:
    # All on one side, and by the median, so that neither a kink nor a jump counts as noise.
    values = np.array([along(step * multiple)[pending] for multiple in range(1, 8)])
    noise: Array = np.median(np.nan_to_num(np.abs(np.diff(values, 2, axis=0)), posinf=0), axis=0)
    for owner in np.unique(owners):
        mine = owners == owner
        noise[mine] = np.maximum(noise[mine], noise[mine].mean())
    return noise


def _steady_slopes(
    rungs: list[_Rung], claimed: Array, noise: Array, least: Array, rigour: float
) -> Array:
    """What two steps agree on, where that is clearly not `claimed`; NaN elsewhere."""
    # Values that stand still and then move are rounded more coarsely than their size suggests.
    moves = np.array([np.abs(rung.ahead) * rung.step for rung in rungs])
    grain = np.where(moves > 0, moves, np.inf).min(axis=0)
    noise = np.where((moves[-1] == 0) & np.isfinite(grain), np.maximum(noise, grain), noise)
    slopes = np.full_like(claimed, np.nan)
    for long, short in pairwise(rungs):
        miss = np.abs(short.central - claimed)
        drift, blur = np.abs(long.central - short.central), _NOISE_MARGIN * noise / short.step
        is_settled = drift <= np.abs(short.central) / 5 + blur
        is_smooth = short.gap * rigour <= miss / 2
        steady = is_smooth & is_settled & (drift * rigour + blur <= miss / 5) & (miss > least)
        slopes = np.where(steady & np.isnan(slopes), short.central, slopes)
        # A shorter step that clearly tells another story overrules the longer ones.
        slopes[np.abs(short.central - slopes) > 10 * blur + np.abs(slopes - claimed) / 2] = np.nan
    return slopes


def _kinked(rungs: list[_Rung], noise: Array, least: Array) -> Array:
    """Where the two sides disagree down to the shortest step. Curvature would fade with it."""
    kinked = np.zeros(len(noise), bool)
    lasting = rungs[-1].gap + _NOISE_MARGIN * noise / rungs[-1].step
    for long, short in pairwise(rungs):
        is_clear = short.gap > least + 10 * _NOISE_MARGIN * noise / short.step
        kinked |= is_clear & (short.gap > long.gap / 2) & (lasting > short.gap / 2)
    # Across a jump, the slope grows as the step shrinks.
    before, last = (np.abs(rung.central) for rung in rungs[-2:])
    kinked |= last > 2 * before + least + 10 * _NOISE_MARGIN * noise / rungs[-1].step
    # Beyond a domain's edge, or where a size changes, one side has no value.
    kinked |= np.isnan(rungs[-1].ahead) != np.isnan(rungs[-1].behind)
    return kinked


def _rung(function: Function, step: float, pending: Array | slice) -> _Rung:
    middle = function.centre[pending]
    ahead, behind = function.along(step)[pending] - middle, middle - function.along(-step)[pending]
    return _Rung(step, ahead / step, behind / step)


def has_slopes(function: Function) -> bool:
    """Whether every finite value has one finite derivative, the same to both sides."""
    finite = np.flatnonzero(np.isfinite(function.centre))
    step = 1e-2 if function.epsilon > 1e-10 else 1e-5
    long, short = _rung(function, step, finite), _rung(function, step / 10, finite)
    noise = function.epsilon * np.abs(function.centre[finite]) + function.least_noise
    slack = 10 * function.ladder.nearness * np.abs(short.central) + 100 * noise / short.step
    is_bounded = np.abs(short.central) <= 1.1 * np.abs(long.central) + slack
    return bool((is_bounded & (short.gap <= long.gap / 5 + slack)).all())


class _Climb:
    """The elements that no step has confirmed yet, with all that the steps gave for them."""

    def __init__(self, function: Function, derivatives: Sequence[Array]) -> None:
        self.function, self.ladder = function, function.ladder
        self.claimed = flat(derivatives)
        self._ends = np.cumsum([each.size for each in derivatives])
        # An infinite value, such as a masked score, has no slope.
        self.pending = np.flatnonzero(np.isfinite(function.centre) & np.isfinite(self.claimed))
        magnitudes = [np.abs(each[np.isfinite(each)]) for each in derivatives]
        self._typical = np.array([each.sum() / max(each.size, 1) for each in magnitudes])
        self._largest = np.array([each.max(initial=0) for each in magnitudes])
        self.noise = np.nan_to_num(function.epsilon * np.abs(function.centre), posinf=0)
        # A result that is far smaller than its neighbours, in its value too, has other units.
        heights = np.split(np.nan_to_num(np.abs(function.centre), posinf=0), self._ends[:-1])
        self._standing = flat(
            [np.where(h > 0, np.minimum(100 * h * h.size / (h.sum() or 1), 1), 1) for h in heights]
        )
        # Those that agree as far as their neighbours' size goes. They pass unless refuted.
        self.is_near = np.zeros(len(self.claimed), bool)
        self.rungs: list[_Rung] = []
        self.error = 0.0

    def owners(self) -> Array:
        return np.searchsorted(self._ends, self.pending, side="right")

    def sizes(self, in_own_units: bool = True) -> Array:
        """What the error of each element is measured against."""
        floor = (
            self._typical[self.owners()]
            / 10
            * (self._standing[self.pending] if in_own_units else 1)
        )
        sizes: Array = np.abs(self.claimed[self.pending]) + floor
        return sizes

    def _drop(self, settled: Array) -> None:
        self.pending = self.pending[~settled]
        self.rungs = [rung.only(~settled) for rung in self.rungs]

    def confirm(self, rung: _Rung) -> None:
        miss = np.abs(rung.central - self.claimed[self.pending])
        blur = _NOISE_MARGIN * self.noise[self.pending] / rung.step
        agrees, is_near = (
            miss <= share * size + np.where(blur <= _COARSEST * size, blur, 0)
            for share, size in (
                (self.ladder.agreement, self.sizes()),
                (self.ladder.nearness, self.sizes(in_own_units=False)),
            )
        )
        self.is_near[self.pending[is_near]] = True
        # A step too short to see the error that a longer one found does not outweigh that one.
        for longer in (each for each in self.rungs if each.step > rung.step):
            agrees &= ~(np.abs(longer.central - self.claimed[self.pending]) < 2 * blur)
        shares = np.nan_to_num(miss / self._largest[self.owners()])
        self.error = max(self.error, float(shares[agrees].max(initial=0)))
        self._drop(agrees)

    def measure_noise(self) -> None:
        pending, step = self.pending, self.ladder.noise_step
        measured = _measured_noise(self.function.along, step, pending, self.owners())
        self.noise[pending] = np.maximum(self.noise[pending], measured)
        for i in range(len(self.rungs)):
            self.confirm(self.rungs[i])

    def confirm_faint(self) -> int:
        """Settle the elements where both are zero as far as rounding lets anyone tell."""
        rung, slope = self.rungs[0], self.claimed[self.pending]
        blur = _NOISE_MARGIN * (self.noise[self.pending] + self.function.least_noise) / rung.step
        faint = np.maximum(np.abs(slope), np.abs(rung.central - slope)) <= blur
        self._drop(faint)
        return int(faint.sum())

    def refutations(self, noise: Array) -> Array:
        """For each element, the difference quotient that refutes it, or NaN."""
        claimed, least = self.claimed[self.pending], self.ladder.least_fault * self.sizes()
        found = _steady_slopes(self.rungs, claimed, noise, least, 1)
        if np.isfinite(found).mean() < 0.5:
            # Where kinks lie closer than the steps, differences wander, and some agree by chance.
            found = _steady_slopes(self.rungs, claimed, noise, least, math.sqrt(len(found)))
        # More than this is no rounding, but a function that turns within the shortest step.
        reached = np.concatenate([self.function.centre, self.rungs[-1].ahead * self.rungs[-1].step])
        height = np.abs(reached[np.isfinite(reached)]).max()
        most = _MOST_NOISE * (self.function.epsilon * height + self.function.least_noise)
        return np.where(self.noise[self.pending] > most, np.nan, found)

    def worst(self, found: Array, is_kinked: Array) -> Mismatch:
        slope, owners = self.claimed[self.pending], self.owners()
        shares = np.abs(found - slope) / np.maximum(self._largest[owners], np.abs(found))
        # A share is at most 2, so the smooth elements come first.
        at = np.nanargmax(shares - 2 * is_kinked)
        self.error = float(shares[at])
        return Mismatch(int(owners[at]), float(slope[at]), float(found[at]), not is_kinked[at])


def judge(function: Function, derivatives: Sequence[Array]) -> Tally:
    """Compare `derivatives` with finite differences of `function` at 0."""
    climb, steps = _Climb(function, derivatives), function.ladder.steps
    total = len(climb.pending)
    for count, step in enumerate(steps):
        if count == _STEPS_BEFORE_NOISE and len(climb.pending):
            climb.measure_noise()
        if len(climb.pending):
            climb.rungs.append(_rung(function, step, climb.pending))
            climb.confirm(climb.rungs[-1])
    climb.rungs.sort(key=lambda rung: -rung.step)
    faint = climb.confirm_faint() if len(climb.pending) else 0

    refuted, kinked, worst, left = 0, 0, None, len(climb.pending)
    if left:
        noise = climb.noise[climb.pending]
        found = climb.refutations(noise)
        if np.isfinite(found).any():
            # After a cancellation, as in 1 + tanh(-20), values stand still or move in steps, and
            # two differences can agree on a wrong slope. Such noise cannot be measured.
            found = climb.refutations(np.maximum(noise, function.predicted_noise()[climb.pending]))
        is_kinked = _kinked(climb.rungs, noise, 10 * function.ladder.nearness * climb.sizes(False))
        if refuted := int(np.isfinite(found).sum()):
            worst = climb.worst(found, is_kinked)
        is_near = climb.is_near[climb.pending] & np.isnan(found)
        kinked = int((is_kinked & np.isnan(found) & ~is_near).sum())
        left -= int(is_near.sum())
    resolution = _NOISE_MARGIN * (climb.noise + function.least_noise) / max(steps)
    return Tally(
        total - left, refuted, left - refuted, faint, kinked, climb.error, worst, resolution
    )
