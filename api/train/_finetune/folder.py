"""The folder of a run. Its checkpoint is the one record of how far the run has come."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...builder.errors import Error
from ...export.atomic import replacing, writable_path


class RunFolder:
    """Refuses to replace anything but what the run that is resumed has written.

    Args:
        settings: All that has to be the same for a run to go on as an unbroken one would.
    """

    def __init__(
        self, output: str | os.PathLike[str], resume: bool, settings: Mapping[str, str]
    ) -> None:
        self.output = writable_path(output)
        self.path = self.output.with_name(self.output.name + ".run")
        self.step, self.start = self.path / "step.onnx", self.path / "start.onnx"
        self.checkpoint, self._settings = self.path / "checkpoint.safetensors", settings
        shown, own = repr(str(self.path)), self.path / "settings.json"
        if not self.checkpoint.exists():
            self.require_no_output()
        if own.exists() and not resume:
            raise Error(
                f"{shown} holds an earlier run. Add --resume to go on with it, or choose another "
                "name for the output."
            )
        if not own.exists() and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise Error(
                f"cannot keep the run's files in {shown}, which exists and holds something else. "
                "Choose another name for the output."
            )
        earlier = self._read(own) if self.checkpoint.exists() else settings
        for key in (key for key in earlier if earlier[key] != settings.get(key)):
            raise Error(
                f"cannot resume the run in {shown}: its {key} is {earlier[key]}, not "
                f"{settings.get(key)}. Repeat its options, or choose another name for the output."
            )

    def require_no_output(self) -> None:
        if os.path.lexists(self.output):
            raise Error(
                f"{str(self.output)!r} exists, and there is no run to resume that wrote it. Choose "
                "another name for the output, or move that file."
            )

    @staticmethod
    def _read(path: Path) -> Mapping[str, str]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise Error(
                f"cannot resume, since {str(path)!r} is damaged: {error}. Restore that file, or "
                "choose another name for the output to start again."
            ) from None

    def write(self, name: str, content: Any) -> None:
        """Write a text as it is, and anything else as JSON."""
        text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
        with replacing(self.path / name) as (file,):
            file.write(text.encode())

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Make the folder. A new run that fails before its first checkpoint leaves none."""
        is_new = not self.path.exists()
        self.path.mkdir(exist_ok=not is_new)
        try:
            self.write("settings.json", self._settings)
            yield
        except BaseException:
            if is_new and not self.checkpoint.exists():
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        finally:
            shutil.rmtree(self.path / "cache", ignore_errors=True)

    def cache(self) -> Path:
        """A folder for tables as `datasets` keeps them. No copy of the data outlasts the run."""
        return self.path / "cache"
