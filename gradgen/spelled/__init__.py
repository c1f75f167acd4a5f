"""Functions that a graph spells out in steps, where the chain rule loses what the whole has.

A step may overflow, cancel or have a kink where the function does not. Each pattern here knows one
such spelling, and gives a statement whose derivatives are the function's. Values are not touched.
"""

from . import angles, likelihoods, logarithms, magnitudes, patches, tails  # noqa: F401
from .patterns import restated

__all__ = ["restated"]
