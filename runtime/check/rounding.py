"""How much a graph should round, found by giving each of its operations an error.

No fixed tolerance suits both a short sum and a deep network in float16. So where the model differs
much from float64, its float64 copy is run with each rounding operation's result disturbed by about
the precision of its own dtype. How far that moves the outputs, times a margin, is how far the real
model may be off.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array
from ...builder.ir.tensor import Tensor
from .programs import Weights
from .twin import Twin, float_info, working_dtype

_EXACT = frozenset({P.Identity, P.Residual, P.StopGradient, P.Finite, P.Neg, P.Where})
# Twice the spacing of numbers near 1. Wider types get more, for long sums and fast kernels.
_ROUNDING = {BFLOAT16: 1.6e-2, FLOAT16: 2e-3, FLOAT32: 4e-6, FLOAT64: 1e-14}
# A model that stays this close to its twin needs no measuring of how much it should round.
_PLAINLY_ROUNDING = ((1e-10, 1e-9), (1e-6, 5e-4), (2e-3, 4e-3), (1.0, 3e-2))
_MARGIN = 4
# A result is no more than noise where it is this much smaller than its error.
_CANCELLED = 1e-4


class Noise(NamedTuple):
    """The errors of one run."""

    # A multiple of the rounding of each operation's own dtype.
    strength: float = 0
    # A relative error that is the same in every dtype.
    uniform: float = 0
    # Selects the pattern of errors. Its negative gives the opposite ones.
    phase: float = 1


PHASES = (1.0, -1.0, 2.3, -2.3, 3.7, -3.7)


def with_rounding(
    outputs: Sequence[Tensor],
    shifts: Mapping[Tensor, Tensor | None],
    weights: Weights,
    patience: Tensor,
    frozen: Iterable[Tensor],
    noise: Tensor,
) -> list[Tensor]:
    """A float64 copy in which each operation errs by the `Noise` that is fed to `noise`."""
    strength, uniform, phase = noise[0], noise[1], noise[2]
    frequency = phase * (1e7 * math.sqrt(2))
    amplitudes = {dtype: 2 * (strength * each + uniform) for dtype, each in _ROUNDING.items()}
    count = 0

    def disturb(original: Tensor, value: Tensor) -> Tensor:
        nonlocal count
        op, dtype = original.node.op, working_dtype(original)
        is_exact = op.piecewise or op in _EXACT
        rounds = op.summing or (op.elementwise and not is_exact) or original in shifts
        if not rounds and dtype == original.dtype:
            return value
        count += 1
        # A hash of the value, so that what was tied stays tied.
        turns = ops.clip(value, -1e6, 1e6) * frequency + phase * (count * math.pi)
        pattern = turns - ops.floor(turns) - 0.5
        disturbed = value * (1 + pattern * amplitudes[dtype])
        # ONNX Runtime's kernels for these have only an absolute accuracy near 0.
        if op is P.LogSoftmax:
            return disturbed + pattern * amplitudes[dtype]
        if op in (P.Sigmoid, P.Softplus) and dtype != FLOAT64:
            return disturbed + pattern * (strength * (2 * _ROUNDING[dtype]))
        return disturbed

    return Twin(outputs, shifts, weights, patience, frozen, disturb).outputs


def norm(array: Array) -> float:
    """Of the finite elements."""
    whole = float(np.linalg.norm(array.reshape(-1)))
    return whole if math.isfinite(whole) else float(np.linalg.norm(array[np.isfinite(array)]))


class Rounding(NamedTuple):
    """How far results lie from those in float64, as shares of their size."""

    overall: float
    # Of the worst tensor.
    worst: float
    # Whether that is enough to matter to a user.
    is_large: bool
    # Of the worst tensor that rounding does not explain.
    unexplained: float | None


def compare(
    own: Sequence[Array], exact: Sequence[Array], epsilon: float, moves: Iterator[Array]
) -> Rounding:
    """`moves` says how far each tensor moves in one disturbed run after another."""
    floors = [float(float_info(a.dtype).smallest_normal) * math.sqrt(a.size) for a in own]
    gaps = np.array([norm(a.astype(np.float64) - b) for a, b in zip(own, exact, strict=True)])
    norms = np.array(list(map(norm, exact))) + floors
    plain = next(share for limit, share in _PLAINLY_ROUNDING if epsilon <= limit)
    allowed = plain * norms
    while (gaps > allowed).any() and (moved := next(moves, None)) is not None:
        allowed = np.maximum(allowed, plain * norms + _MARGIN * moved)
    total = float(max(np.linalg.norm(norms), np.linalg.norm(gaps)))
    overall = float(np.linalg.norm(gaps)) / total if total else 0.0
    shares = np.nan_to_num(gaps / norms)
    # A derivative that is 0 in exact arithmetic, as that in a key's bias, has no relative error.
    worst = float(shares[norms > _CANCELLED * gaps].max(initial=overall))
    unexplained = float(shares[gaps > allowed].max()) if (gaps > allowed).any() else None
    return Rounding(overall, worst, worst > max(plain, 1e-2), unexplained)
