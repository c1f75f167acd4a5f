"""Operators with NumPy's spelling, for users, importers and rules alike.

A function here may return its operand unchanged. `public` is for those that users call.
"""

from . import methods as methods
from .arithmetic import *  # noqa: F403
from .bits import *  # noqa: F403
from .control import *  # noqa: F403
from .creation import *  # noqa: F403
from .decompositions import *  # noqa: F403
from .einsum import *  # noqa: F403
from .error_function import *  # noqa: F403
from .functional import *  # noqa: F403
from .gather import *  # noqa: F403
from .guards import *  # noqa: F403
from .interpolation import *  # noqa: F403
from .linalg import *  # noqa: F403
from .nn import *  # noqa: F403
from .operands import *  # noqa: F403
from .ordering import *  # noqa: F403
from .products import *  # noqa: F403
from .public import *  # noqa: F403
from .raw import *  # noqa: F403
from .reductions import *  # noqa: F403
from .shaping import *  # noqa: F403
from .slicing import *  # noqa: F403
from .subscript import *  # noqa: F403
from .weak import *  # noqa: F403
