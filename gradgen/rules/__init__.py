"""The JVP and transpose rules, by operator family. Importing a module registers its rules."""

from . import (  # noqa: F401
    batching,
    contraction,
    control,
    decompositions,
    elementwise,
    foreign,
    fourier,
    indexing,
    layout,
    linalg,
    reductions,
    special,
)
