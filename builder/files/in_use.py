"""The files that a command has read, which none of its outputs may replace.

Every reader calls `note_read`, and every writer `refuse_replacing`, so a command needs no check of
its own. Outside `protecting_reads`, as in a Python program, both do nothing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ..errors import ModelError

# What each file is to the command, such as "the model".
_roles: ContextVar[dict[Path, str]] = ContextVar("roles")


@contextmanager
def protecting_reads() -> Iterator[None]:
    token = _roles.set({})
    try:
        yield
    finally:
        _roles.reset(token)


def note_read(path: str | os.PathLike[str], role: str) -> None:
    _roles.get({}).setdefault(Path(path).absolute(), role)


def _names_for(target: Path) -> list[Path]:
    """The files read that are `target`, under any spelling or link."""
    if not os.path.exists(target):
        return []
    return [path for path in _roles.get({}) if os.path.exists(path) and path.samefile(target)]


def refuse_replacing(target: Path) -> None:
    for path in _names_for(target):
        raise ModelError(
            f"cannot write {str(target)!r}: it holds {_roles.get()[path]}, which this command "
            "reads. Choose another name for the output."
        )


def allow_extending(model: Path, output: Path) -> None:
    """Let `output`, which will hold all of `model`, take the place of that model."""
    if os.path.exists(output) and output.samefile(model):
        for path in _names_for(output):
            del _roles.get()[path]
