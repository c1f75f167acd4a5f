"""Linear algebra as in NumPy and SciPy: batched, with run-time sizes, and written in plain ONNX."""

from .builder.ops import *  # noqa: F403
from .builder.ops import publish as _publish

# ruff: noqa: F405
# fmt: off
__all__ = [
    "cholesky", "det", "eigh", "eigvalsh", "expm", "inv", "lstsq", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals",
]
# fmt: on
_publish(globals(), __all__)
