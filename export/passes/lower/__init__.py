"""Rules that replace each primitive that has no ONNX kernel, in its dtype, by some that have.

Whatever they write must itself differentiate correctly, since an exported file can be loaded again.
"""

from ..memory import unpacking
from ..rewriter import Rules
from . import (
    broadcasting,
    convolution,
    decompositions,
    dtypes,
    fourier,
    functions,
    high_ranks,
    layout,
    linalg,
    normalization,
    ordering,
    pooling,
    scatter,
    special,
    square_weights,
    sums,
)

# The first rule that applies wins.
LOWERINGS = Rules.in_order(
    # The rules below may count on a dtype and a rank that have kernels.
    dtypes.RULES,
    high_ranks.RULES,
    broadcasting.RULES,
    convolution.RULES,
    decompositions.RULES,
    fourier.RULES,
    functions.RULES,
    layout.RULES,
    linalg.RULES,
    normalization.RULES,
    ordering.RULES,
    pooling.RULES,
    scatter.RULES,
    special.RULES,
    sums.RULES,
    unpacking.RULES,
    # A weight that is unpacked late is no constant any more.
    square_weights.RULES,
)
