"""Functions that a graph spells out in steps, where the chain rule loses what the whole has.

In `1 / (1 + exp(-x))` at x = -100, the step `exp` overflows and the chain rule gives NaN, though
the sigmoid's derivative is simply 0. Each pattern here recognises one such spelling. It returns a
replacement, called a *statement* in the code, from which only the derivatives are taken. The
model's values are not touched.
"""

from . import angles, likelihoods, logarithms, magnitudes, patches, tails  # noqa: F401
from .patterns import restated

__all__ = ["restated"]
