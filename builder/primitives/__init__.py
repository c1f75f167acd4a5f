"""The primitives and their shape rules. The set is closed under JVP, transpose and batching."""

from ..ir.node import Kind, Primitive
from ..ir.values import RuntimeShape as RuntimeShape
from ..ir.values import Sizes as Sizes
from .accurate import *  # noqa: F403
from .axes import kept_axes as kept_axes
from .contraction import *  # noqa: F403
from .control import *  # noqa: F403
from .custom import *  # noqa: F403
from .decompositions import *  # noqa: F403
from .elementwise import *  # noqa: F403
from .foreign import *  # noqa: F403
from .indexing import *  # noqa: F403
from .layout import *  # noqa: F403
from .leaves import *  # noqa: F403
from .linalg import *  # noqa: F403
from .reductions import *  # noqa: F403
from .roots import *  # noqa: F403
from .special import *  # noqa: F403


def of_kind(*kinds: Kind) -> list[Primitive]:
    """The primitives of these kinds, for a rule that is registered for each."""
    return [op for op in globals().values() if isinstance(op, Primitive) and op.kind in kinds]
