"""Special functions as in `scipy.special`, with derivatives of every order, in plain ONNX."""

from .builder.ops import publish as _publish
from .builder.ops import special as _special
from .builder.ops.special import *  # noqa: F403

_publish(globals(), _special.__all__)
globals()["__all__"] = _special.__all__
