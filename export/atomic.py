"""Replacing files so that no failure, full disk or kill leaves a mixture of old and new."""

import filecmp
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from ..builder.errors import ModelError
from ..builder.files.in_use import refuse_replacing
from ..builder.files.references import data_files, data_readers, searchable_model
from .commit import Commit, committing, neighbours
from .drafts import clear_abandoned, drafting

# Writes a model to a file, given the name under which it is to find its external data.
ModelWriter: TypeAlias = Callable[[BinaryIO, str], None]
_CHUNK = 2**23


def writable_path(path: str | os.PathLike[str]) -> Path:
    """`path`, if it can name a file to be written. Call it before long work, to fail early."""
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"cannot write to {path!r:.60}: expected the path of a file to write.")
    target, shown = Path(path), os.fspath(path)
    if "\0" in shown or not target.name or shown.endswith(("/", os.sep)):
        raise ModelError(f"cannot write {shown!r}: it is not the name of a file. Give one.")
    if os.path.exists(target) and not os.path.isfile(target):
        kind = "a folder" if os.path.isdir(target) else "a device or a pipe"
        raise ModelError(f"cannot write {shown!r}: it is {kind}. Give the name of a file.")
    folder = _real(target).parent if os.path.islink(target) else target.parent
    if not os.path.isdir(folder):
        raise ModelError(
            f"cannot write {shown!r}: there is no folder {str(folder)!r}. Create it first."
        )
    refuse_replacing(target)
    return target


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _refuse_data_file(path: Path, target: Path) -> None:
    if os.path.exists(target) and not searchable_model(target):
        reader = data_readers(neighbours(target, ".onnx")).get(target)
        if reader is not None:
            raise ModelError(
                f"cannot write {str(path)!r}: it holds the weights of the model {reader.name!r}. "
                "Choose another path."
            )


def _inherit_permissions(draft: Path, target: Path, holds_weights: bool) -> None:
    """Let nobody read the draft who could not read the file, or the weights, that it replaces."""
    # There may be no old file, and some file systems have no permissions.
    with suppress(OSError):
        old = target.stat()
        mode = stat.S_IMODE(old.st_mode)
        for data in filter(os.path.isfile, data_files(target) if holds_weights else ()):
            mode &= data.stat().st_mode | stat.S_IRWXU
        draft.chmod(mode)
        if sys.platform != "win32":
            os.chown(draft, -1, old.st_gid)


class _Output(NamedTuple):
    # The path that was asked for, and the file that it leads to through any links.
    path: Path
    target: Path
    draft: BinaryIO


class Transaction:
    """Files that take their places together. The first is the main one, and is never absent.

    The others leave before it changes and return afterwards, so that even a killed process leaves
    no old file beside a new one.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._outputs: list[_Output] = []
        self._write_model: ModelWriter | None = None
        # After the commit, the paths of all files.
        self.written: list[Path] = []

    def file(self, path: str | os.PathLike[str]) -> BinaryIO:
        """Add a file, and return its draft."""
        asked = writable_path(path)
        self.written.append(asked)
        target = _real(asked)
        _refuse_data_file(asked, target)
        if any(output.target == target for output in self._outputs):
            raise ModelError(f"two outputs lead to the file {str(target)!r}. Remove the link.")
        clear_abandoned(target.parent)
        self._outputs.append(_Output(asked, target, self._draft(target, holds_weights=True)))
        return self._outputs[-1].draft

    def model_data(self, path: str | os.PathLike[str], write_model: ModelWriter) -> BinaryIO:
        """Add a model as the main file, and return the draft of its external data."""
        assert not self._outputs
        self._write_model = write_model
        return self.file(path)

    def _draft(self, target: Path, holds_weights: bool) -> BinaryIO:
        draft = self._stack.enter_context(drafting(target))
        _inherit_permissions(Path(draft.name), target, holds_weights)
        return draft

    def _model_draft(self, target: Path, data: Path) -> Path:
        assert self._write_model is not None
        if data.name != data.name.encode(errors="replace").decode():
            raise ModelError(
                f"cannot write {target.name!r}, since a model can name its data only in UTF-8. "
                "Choose another name."
            )
        draft = self._draft(target, holds_weights=False)
        self._write_model(draft, data.name)
        return _finished(draft, target)

    def _rounds(self, commit: Commit, data: Path) -> list[tuple[Path, Path, Path]]:
        """For each round of renames: the draft of the data, its path, and that of the model."""
        path, target, _ = self._outputs[0]
        names = commit.data_names()
        final = next(names)
        rounds = [(data, final, self._model_draft(target, final))]
        if final in commit.old_data:
            interim = next(name for name in names if name not in commit.old_data)
            copy = self._draft(target, holds_weights=True)
            with data.open("rb") as original:
                shutil.copyfileobj(original, copy, _CHUNK)
            rounds.insert(0, (_finished(copy, target), interim, self._model_draft(target, interim)))
        self.written.insert(1, path.with_name(final.name))
        return rounds

    def commit(self) -> None:
        (path, target, _), drafts = self._outputs[0], self._outputs
        main, *rest = (_finished(each.draft, each.target) for each in drafts)
        if not (rest or self._write_model or searchable_model(target)):
            os.replace(main, target)
            return
        with committing(target, path) as commit:
            others = {
                each.target: draft
                for each, draft in zip(drafts[1:], rest, strict=True)
                if not (each.target.exists() and filecmp.cmp(draft, each.target, shallow=False))
            }
            rounds = self._rounds(commit, main) if self._write_model else []
            for other in others:
                commit.remove(other)
            for data, name, model in rounds:
                commit.put_data(data, name)
                commit.put(model, target)
            if rest and not rounds:
                commit.put(main, target)
            elif not rounds:
                os.replace(main, target)
            for other, draft in others.items():
                commit.put(draft, other)


def _finished(draft: BinaryIO, target: Path) -> Path:
    draft.flush()
    # Only a file that replaces another can lose anything in a power cut.
    if target.exists():
        os.fsync(draft.fileno())
    # Elsewhere it stays open, and so locked, until it has its final name.
    if sys.platform == "win32":
        draft.close()
    return Path(draft.name)


@contextmanager
def writing() -> Iterator[Transaction]:
    """If the block succeeds, all the files that it has added take their places, and else none."""
    stack = ExitStack()
    transaction = Transaction(stack)
    try:
        with stack:
            yield transaction
            transaction.commit()
    except OSError as error:
        paths = " and ".join(repr(os.fspath(path)) for path in transaction.written)
        raise ModelError(
            f"cannot write {paths}: {error.strerror or error}. Nothing was changed. Check the "
            "folder's free space and permissions, or choose another path."
        ) from None


@contextmanager
def replacing(*paths: str | os.PathLike[str]) -> Iterator[list[BinaryIO]]:
    """Yield an open draft for each path, in one transaction."""
    with writing() as transaction:
        yield [transaction.file(path) for path in paths]
