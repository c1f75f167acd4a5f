"""The errors that a user can cause, and the warning about a doubtful request."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from types import FrameType


class Error(Exception):
    """The base class of every error that a wrong request, file or feed can cause."""


class ShapeError(Error, ValueError):
    """Shapes, axes or indices do not fit."""


class UnknownRankError(ShapeError):
    """An operation needs the rank of a Tensor, and the graph does not determine it."""


class DTypeError(Error, TypeError):
    """An argument has the wrong type, or a Tensor has the wrong dtype."""


class ModelError(Error):
    """A model cannot be read or written."""


class UnknownNameError(Error, KeyError):
    """A name is not in the graph."""

    def __str__(self) -> str:
        return str(self.args[0])


class NotDifferentiableError(Error):
    """Operators without a derivative lie between the input and the output."""


class DerivativeWarning(UserWarning):
    """A derivative may not be the one that was meant."""


def users_frame() -> tuple[FrameType | None, int]:
    """The innermost running code that is not ours, and its stack level as seen by the caller."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("onnxgrad."):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn_of_derivative(message: str) -> None:
    """Warn at the user's own line, since Python shows a warning only once for each line."""
    warnings.warn(message, DerivativeWarning, stacklevel=users_frame()[1])


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    more = ", ..." if len(names) > 8 else ""
    return f"The names are: {', '.join(map(repr, names[:8])) or 'none'}{more}."
