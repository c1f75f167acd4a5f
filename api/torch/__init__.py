"""ONNX files as PyTorch modules, and PyTorch modules as ONNX files that differentiate alike."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "onnxgrad.torch needs PyTorch, which is not installed. Run `pip install torch onnxscript` "
        "(the extra torch).",
        name=error.name,
    ) from error

from ._export import export
from ._module import Module

__all__ = ["Module", "export"]
