"""Linear algebra as in `numpy.linalg`: batched, with run-time sizes, and written in plain ONNX."""

from .builder.ops import publish as _publish
from .builder.ops.linalg import *  # noqa: F403

# ruff: noqa: F405
__all__ = ["cholesky", "det", "inv", "slogdet", "solve"]
_publish(globals(), __all__)
