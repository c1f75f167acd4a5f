"""Renaming drafts into place, in an order that leaves a whole model at every instant.

New data gets a name that no model uses, and the rename of the model commits it. If that model's
old data had the wanted name, a second round then brings a copy of the new data back to that name.
A hard link would spare the copy, but `onnx.load` refuses a data file that has two names.
"""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..builder.errors import ModelError
from ..builder.files.references import data_files, data_readers
from .drafts import exclusive, hidden_beside, is_temporary


def neighbours(target: Path, suffix: str = "") -> list[Path]:
    """The other files in the folder of `target`, which is a real path, that end in `suffix`."""
    try:
        names = [name for name in os.listdir(target.parent) if name.endswith(suffix)]
    except PermissionError:
        # A folder may be writable and not readable.
        return []
    paths = (target.with_name(name) for name in names if not is_temporary(name))
    return [p for p in paths if p != target and not (p.is_symlink() and _leads_to(p, target))]


def _leads_to(link: Path, target: Path) -> bool:
    return os.path.realpath(link) == os.fspath(target)


class Commit:
    """Renames that can be undone, made while holding the lock of the file `target`.

    The lock file lists what they may leave behind, so that the next commit can clear that away
    after a kill.
    """

    def __init__(self, target: Path, asked: Path, journal: BinaryIO) -> None:
        self._target, self._journal = target, journal
        # Where `asked` is a link from another folder, runtimes look for the data in that one.
        self._near = Path(os.path.realpath(asked.parent))
        # Each is a path, the backup of what was there, and the file that took its place.
        self._moves: list[tuple[Path, Path | None, Path | None]] = []
        journal.seek(0)
        names = os.fsdecode(journal.read()).split("\0")
        self._noted = [target.parent / os.path.basename(name) for name in names if name]
        self.sweep()
        # The data of the model that is being replaced.
        self.old_data = data_files(target)

    def retire_old_data(self) -> None:
        for path in filter(self._is_named_after_target, self.old_data):
            self._note(path)

    def _is_named_after_target(self, path: Path) -> bool:
        pattern = re.escape(os.fspath(self._target)) + r"(\.\d+)?\.data"
        return bool(re.fullmatch(pattern, os.fspath(path)))

    def _note(self, path: Path) -> Path:
        self._noted.append(path)
        self._journal.write(os.fsencode(path.name) + b"\0")
        return path

    def data_names(self) -> Iterator[Path]:
        """The paths that new data may take: those that are free or serve only the old model."""
        taken = data_readers(neighbours(self._target))
        for number in itertools.count():
            path = Path(f"{self._target}.{number}.data" if number else f"{self._target}.data")
            is_free = path in self.old_data or not os.path.lexists(path)
            near = self._near / path.name
            is_reachable = not os.path.lexists(near) or _leads_to(near, path)
            if is_free and is_reachable and path not in taken:
                yield path

    def put(self, draft: Path, path: Path) -> None:
        backup = None
        if os.path.lexists(path):
            backup = self._note(hidden_beside(path, "undo"))
            try:
                os.link(path, backup)
            except OSError:
                shutil.copy(path, backup)
        self._moves.append((path, backup, draft))
        os.replace(draft, path)

    def remove(self, path: Path) -> None:
        if os.path.lexists(path):
            backup = self._note(hidden_beside(path, "undo"))
            self._moves.append((path, backup, None))
            os.replace(path, backup)

    def put_data(self, draft: Path, path: Path) -> None:
        self.remove(self._note(path))
        self.put(draft, path)
        if not os.path.lexists(near := self._near / path.name):
            near.symlink_to(os.path.relpath(path, self._near))

    def undo(self) -> None:
        """Go back through the same states, so that a kill on the way loses nothing either."""
        for path, backup, draft in reversed(self._moves):
            if draft is not None and draft.exists():
                continue
            if backup is None:
                path.unlink(missing_ok=True)
            elif backup.exists():
                os.replace(backup, path)

    def sweep(self) -> None:
        """Remove the backups, and the data that no model refers to any more."""
        data = set(filter(self._is_named_after_target, self._noted))
        if data and (data := data - data_files(self._target)):
            data -= data_readers(neighbours(self._target)).keys()
        links = [self._near / path.name for path in data if _leads_to(self._near / path.name, path)]
        for path in (*links, *data, *(path for path in self._noted if is_temporary(path.name))):
            with suppress(OSError):
                path.unlink()
        self._noted.clear()
        self._journal.truncate(0)


@contextmanager
def committing(target: Path, asked: Path) -> Iterator[Commit]:
    """Keep the moves of the block if it succeeds, and otherwise undo them."""
    with exclusive(target) as journal:
        commit = Commit(target, asked, journal)
        try:
            commit.retire_old_data()
            yield commit
        except BaseException:
            try:
                commit.undo()
            except OSError as error:
                raise ModelError(
                    f"cannot finish writing {os.fspath(asked)!r}, nor undo it: {error.strerror}. "
                    "The files that are in place are whole, and the old ones that are not lie "
                    "beside them with the suffix .undo. Check the disk, and write again."
                ) from None
            commit.sweep()
            raise
        # The files are in place, and the next commit clears what this one cannot.
        with suppress(OSError):
            commit.sweep()
