"""Finding ONNX Runtime, and choosing the provider that a model runs on."""

import contextlib
import functools
import importlib.metadata
import io
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO, Any, Literal, TypeAlias

from onnx import parser

from ..builder.errors import Error
from .errors import ProviderError, ProviderWarning, reason

Provider: TypeAlias = Literal["cpu", "cuda"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_CPU_WHEEL, _GPU_WHEEL = "onnxruntime", "onnxruntime-gpu"
_REMOVE_BOTH = f"`pip uninstall -y {_CPU_WHEEL} {_GPU_WHEEL}`"
_PROBE = '<ir_version: 10, opset_import: ["": 18]> probe (float[1] x) => (float[1] y) {y = Neg(x)}'


def import_onnxruntime() -> Any:
    """The module. It is imported late, since differentiating and exporting work without it."""
    try:
        import onnxruntime
    except ImportError as error:
        if not installed_wheels():
            raise ProviderError(
                "running a model needs ONNX Runtime, which is not installed. Run `pip install "
                f"{_CPU_WHEEL}`, or `pip install {_GPU_WHEEL}` for CUDA (the extras cpu and gpu)."
            ) from None
        problem = reason(error)
    else:
        if hasattr(onnxruntime, "InferenceSession"):
            return onnxruntime
        problem = "its files are missing, as happens when one of two wheels is uninstalled."
    raise ProviderError(
        f"ONNX Runtime cannot be imported: {problem} Run {_REMOVE_BOTH}, then install one of them."
    )


@functools.cache
def installed_wheels() -> frozenset[str]:
    wheels = (_CPU_WHEEL, _GPU_WHEEL)
    return frozenset(name for name in wheels if any(importlib.metadata.distributions(name=name)))


@contextlib.contextmanager
def _capturing_stderr(log: IO[bytes]) -> Iterator[None]:
    saved = os.dup(2)
    try:
        os.dup2(log.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _probe_cuda(device_id: int) -> str | None:
    """Why a small model does not load on CUDA. ONNX Runtime only prints that, and uses the CPU."""
    onnxruntime = import_onnxruntime()
    model = parser.parse_model(_PROBE).SerializeToString()
    with tempfile.TemporaryFile() as log:
        with _capturing_stderr(log), contextlib.redirect_stdout(io.StringIO()):
            try:
                # Finds the CUDA and cuDNN libraries of NVIDIA's wheels.
                onnxruntime.preload_dlls()
                providers = [(CUDA, {"device_id": device_id})]
                session = onnxruntime.InferenceSession(model, None, providers, enable_fallback=0)
            except Exception as failure:
                return reason(failure)
        if CUDA in session.get_providers():
            return None
        log.seek(0)
        printed = re.sub(r"\x1b\[[\d;]*m", "", log.read().decode(errors="replace"))
    errors = re.findall(r"\[E:onnxruntime[^\]]*\] (.*)", printed)
    return reason(errors[0]) if errors else "ONNX Runtime did not start it."


@functools.cache
def cuda_problem(device_id: int = 0) -> str | None:
    """Why CUDA cannot be used and what to do about it, or None if it can."""
    is_built_in = CUDA in import_onnxruntime().get_available_providers()
    failure = _probe_cuda(device_id) if is_built_in else None
    if is_built_in and failure is None:
        return None
    problems = []
    if failure is not None:
        problems.append(
            f"the CUDA provider did not load on device {device_id}: {failure} It needs an NVIDIA "
            f"GPU and driver, and the CUDA and cuDNN that `pip install '{_GPU_WHEEL}[cuda,cudnn]'` "
            "brings."
        )
    if len(installed_wheels()) > 1:
        problems.append(
            f"{'Also, both' if problems else 'both'} {_CPU_WHEEL} and {_GPU_WHEEL} are installed, "
            f"and they overwrite each other's files. Run {_REMOVE_BOTH}, then `pip install "
            f"{_GPU_WHEEL}`."
        )
    return " ".join(problems) or (
        f"the installed ONNX Runtime has no CUDA provider. Run {_REMOVE_BOTH}, then `pip install "
        f"{_GPU_WHEEL}` (the extra gpu)."
    )


def choose_provider(requested: str, device_id: int = 0) -> Provider:
    """The provider to run on. Asking for CUDA never gives the CPU."""
    if requested not in ("auto", "cpu", "cuda"):
        raise Error(f"there is no provider {requested!r:.60}. Use 'auto', 'cpu' or 'cuda'.")
    if type(device_id) is not int or device_id < 0:
        raise Error(f"device_id must be an int of 0 or more, not {device_id!r:.60}.")
    import_onnxruntime()
    if requested == "cpu":
        return "cpu"
    problem = cuda_problem(device_id)
    if problem is None:
        return "cuda"
    if requested == "cuda":
        raise ProviderError(f"cannot run on CUDA: {problem} Or choose the provider 'cpu'.")
    if _GPU_WHEEL in installed_wheels():
        warnings.warn(f"provider 'auto' chose the CPU: {problem}", ProviderWarning, stacklevel=3)
    return "cpu"
