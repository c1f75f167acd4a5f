"""Writing a model to a file."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..builder.errors import ModelError
from ..builder.tensor import Tensor
from .model import to_onnx
from .rewriter import Target


def save(
    outputs: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    inputs: Sequence[Tensor | str] | None = None,
    *,
    target: Target = "portable",
) -> None:
    """Write the model that `to_onnx` gives to `path`. A failure leaves an existing file whole."""
    data = to_onnx(outputs, inputs, target=target).SerializeToString()
    try:
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(data)
            draft.replace(path)
    except OSError as error:
        raise ModelError(f"cannot write {os.fspath(path)!r}: {error.strerror}.") from None
