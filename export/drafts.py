"""Files that live only while a process works on them. A lock tells them from a killed one's."""

import functools
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{12}\.(draft|undo)", re.DOTALL)

if sys.platform == "win32":
    # Windows does not remove an open file, so to have it open is to hold its lock.
    def _lock(file: BinaryIO) -> None:
        pass

    def _remove_unless_locked(draft: Path) -> None:
        draft.unlink()
        shutil.rmtree(_folder_of(draft), ignore_errors=True)

    @contextmanager
    def _holding(path: Path) -> Iterator[BinaryIO]:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_EXCL | os.O_TEMPORARY)

        while True:
            with suppress(FileExistsError):
                file = open(path, "a+b", buffering=0, opener=opener)  # noqa: SIM115
                break
            time.sleep(0.01)
        with file:
            yield file

else:
    import fcntl

    def _lock(file: BinaryIO, operation: int = fcntl.LOCK_EX) -> None:
        # Where the file system has no locks, no draft is ever taken for abandoned either.
        with suppress(OSError):
            fcntl.flock(file, operation)

    def _remove_unless_locked(draft: Path) -> None:
        descriptor = os.open(draft, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shutil.rmtree(_folder_of(draft), ignore_errors=True)
            draft.unlink()
        finally:
            os.close(descriptor)

    @contextmanager
    def _holding(path: Path) -> Iterator[BinaryIO]:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW, 0o666)

        def is_named(file: BinaryIO) -> bool:
            with suppress(FileNotFoundError):
                return os.path.samestat(os.fstat(file.fileno()), path.stat())
            return False

        while True:
            with open(path, "a+b", buffering=0, opener=opener) as file:
                _lock(file)
                try:
                    # The process that we waited for has removed the file that it held.
                    if is_named(file):
                        try:
                            yield file
                        finally:
                            with suppress(OSError):
                                if not path.stat().st_size:
                                    path.unlink()
                        return
                finally:
                    # Closing would not release it while a forked child has the file open.
                    _lock(file, fcntl.LOCK_UN)


def hidden_beside(target: Path, role: str) -> Path:
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.{role}")


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY.fullmatch(name))


def _folder_of(draft: Path) -> Path:
    return draft.with_suffix(".scratch")


def clear_abandoned(folder: Path) -> None:
    """Remove the drafts and the scratch folders that no process is using."""
    # A folder may be writable and not readable.
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".draft") and is_temporary(name):
                with suppress(OSError):
                    _remove_unless_locked(folder / name)


@contextmanager
def drafting(target: Path) -> Iterator[BinaryIO]:
    """A new, locked file beside `target`. It is removed, unless the block has renamed it."""
    while True:
        draft = hidden_beside(target, "draft")
        try:
            with open(draft, "xb") as file:
                _lock(file)
                # Another save may have cleared it away just before it was locked.
                if draft.exists():
                    yield file
                    return
        finally:
            with suppress(OSError):
                draft.unlink()


def exclusive(target: Path) -> AbstractContextManager[BinaryIO]:
    """Wait until no other thread or process holds the lock of `target`, and yield its lock file.

    The file is removed if it is left empty. What is left in it reaches the next holder.
    """
    return _holding(target.with_name(f".{target.name[:40]}.onnxgrad-lock"))


@functools.cache
def clear_scratch_once() -> None:
    """Remove the scratch folders of killed processes, the first time that this process asks."""
    with suppress(OSError):
        clear_abandoned(Path(tempfile.gettempdir()))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. If the process is killed, the next one to need one removes it."""
    root = Path(tempfile.gettempdir())
    clear_abandoned(root)
    with drafting(root / "onnxgrad") as lock:
        folder = _folder_of(Path(lock.name))
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
