"""Exact rewrites. Importing a module registers its rules."""

from . import algebra, broadcasts, contractions, gathers, masks, movement, scales  # noqa: F401
from .tables import SIMPLIFICATIONS as SIMPLIFICATIONS
from .tables import TUNINGS as TUNINGS
