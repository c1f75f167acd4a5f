"""Exact rewrites. Importing a module registers its rules."""

from .simplify import algebra, broadcasts, movement  # noqa: F401
from .tables import SIMPLIFICATIONS as SIMPLIFICATIONS
from .tables import TUNINGS as TUNINGS

# Settings go first, as a mask that multiplies would hide a threshold from them.
from .tune import settings  # noqa: F401

# isort: split
from .tune import contractions, gathers, masks, placements, scales, spectra, winograd  # noqa: F401
