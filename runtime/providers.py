"""Finding ONNX Runtime, and choosing the provider that a model runs on.

A provider that ONNX Runtime lists may still fail to start, and the runtime may then only print a
message and use the CPU. So a GPU provider is first tried on a model of one node. If that fails,
asking for it by name is an error with the reason, and only "auto" goes on with the CPU.
"""

import contextlib
import functools
import importlib.metadata
import io
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from onnx import parser

from ..builder.errors import Error
from .errors import ProviderError, ProviderWarning, reason

Provider: TypeAlias = Literal["cpu", "cuda", "webgpu"]

CPU, CUDA, WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
NAMES: dict[Provider, str] = {"cpu": CPU, "cuda": CUDA, "webgpu": WEBGPU}
_CPU_WHEEL, _GPU_WHEEL = "onnxruntime", "onnxruntime-gpu"
_REMOVE_BOTH = f"`pip uninstall -y {_CPU_WHEEL} {_GPU_WHEEL}`"
# The CUDA provider loads without cuDNN, and misses it only when such a node runs.
_PROBE = '<ir_version: 8, opset_import: ["": 18]> p (float[n] x) => (float[1] y) {y = ReduceMax(x)}'
# Warnings that no session option silences: given a device_id, that the built-in CUDA is no plugin;
# and from WebGPU, one for each node on sizes that stays on the CPU. Colour codes surround each.
_NOISE = re.compile(
    rb"(\x1b\[[\d;]*m)?\d.*(No registered plugin EP|Force fallback to CPU).*\n(\x1b\[m\n)?"
)
# With these no work is ever pending. They hold for a whole process, so every session has them.
_IN_ORDER = {"maxNumPendingDispatches": 1, "storageBufferCacheMode": "disabled"}
_STDERR_LOCK = threading.RLock()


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
def _capturing_stderr() -> Iterator[list[bytes]]:
    """The lines that native code prints in the block, which are there once it has ended."""
    lines: list[bytes] = []
    with _STDERR_LOCK, tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        try:
            os.dup2(log.fileno(), 2)
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            lines += log


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    lines: list[bytes] = []
    try:
        with _capturing_stderr() as lines:
            yield
    finally:
        os.write(2, _NOISE.sub(b"", b"".join(lines)))


@functools.cache
def _webgpu_copies_early() -> bool:
    """From 0.5 on, a copy into or out of a branch overtakes pending work, which gives zeros."""
    plugins = importlib.metadata.distributions(name="onnxruntime-ep-webgpu")
    return any(not plugin.version.startswith("0.4.") for plugin in plugins)


def open_session(
    model: bytes | Path, options: Any, provider: Provider, device_id: int = 0, tf32: bool = False
) -> Any:
    """An InferenceSession that does not run a model again on the CPU when the provider fails."""
    settings: dict[str, Any] = {"use_tf32": int(tf32)} if provider == "cuda" else {}
    settings |= _IN_ORDER if provider == "webgpu" and _webgpu_copies_early() else {}
    settings |= {"device_id": device_id} if device_id else {}
    providers = [CPU] if provider == "cpu" else [(NAMES[provider], settings), CPU]
    with _without_noise() if device_id or provider == "webgpu" else contextlib.nullcontext():
        return import_onnxruntime().InferenceSession(model, options, providers, enable_fallback=0)


def _probe(provider: Provider, device_id: int) -> str | None:
    """Why a small model does not run there. ONNX Runtime may only print that, and use the CPU."""
    model = parser.parse_model(_PROBE).SerializeToString()
    with _capturing_stderr() as lines, contextlib.redirect_stdout(io.StringIO()):
        try:
            if provider == "cuda":
                # Finds the CUDA and cuDNN libraries of NVIDIA's wheels.
                import_onnxruntime().preload_dlls()
            session = open_session(model, None, provider, device_id)
            session.run(None, {"x": np.ones(4, np.float32)})
        except Exception as failure:
            return reason(failure)
    if NAMES[provider] in session.get_providers():
        return None
    printed = re.sub(r"\x1b\[[\d;]*m", "", b"".join(lines).decode(errors="replace"))
    errors = re.findall(r"\[E:onnxruntime[^\]]*\] (.*)", printed)
    return reason(errors[0]) if errors else "ONNX Runtime did not start it."


@functools.cache
def cuda_problem(device_id: int = 0) -> str | None:
    """Why CUDA cannot be used and what to do about it, or None if it can."""
    is_built_in = CUDA in import_onnxruntime().get_available_providers()
    failure = _probe("cuda", device_id) if is_built_in else None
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


@functools.cache
def webgpu_problem(device_id: int = 0) -> str | None:
    """Why WebGPU cannot be used and what to do about it, or None if it can."""
    onnxruntime = import_onnxruntime()
    if WEBGPU not in onnxruntime.get_available_providers():
        try:
            import onnxruntime_ep_webgpu as plugin
        except ImportError:
            return (
                "its provider is not installed. Run `pip install onnxruntime-ep-webgpu` (the extra "
                "webgpu)."
            )
        try:
            with _capturing_stderr():
                onnxruntime.register_execution_provider_library(WEBGPU, plugin.get_library_path())
        except Exception as failure:
            if "already registered" not in str(failure):
                return f"its provider did not load: {reason(failure)} Install it again."
    needs = "It needs a GPU and its driver, and on Linux the Vulkan loader, libvulkan.so.1."
    if WEBGPU not in onnxruntime.get_available_providers():
        return (
            f"there is no adapter, since ONNX Runtime found no GPU. {needs} To use a software "
            "driver, set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
        )
    if device_id:
        return "it chooses its own adapter, so device_id must be 0."
    problem = _probe("webgpu", device_id)
    return problem and f"no adapter works: {problem} {needs}"


def choose_provider(requested: str, device_id: int = 0) -> Provider:
    """The provider to run on. Asking for a GPU never gives the CPU."""
    if requested not in ("auto", *NAMES):
        raise Error(
            f"there is no provider {requested!r:.60}. Use 'auto', 'cpu', 'cuda' or 'webgpu'."
        )
    if type(device_id) is not int or device_id < 0:
        raise Error(f"device_id must be an int of 0 or more, not {device_id!r:.60}.")
    import_onnxruntime()
    if requested == "cpu":
        return "cpu"
    if requested == "webgpu":
        if problem := webgpu_problem(device_id):
            raise ProviderError(
                f"cannot run on WebGPU: {problem} To run without it, choose the provider 'cpu'."
            )
        return "webgpu"
    problem = cuda_problem(device_id)
    if problem is None:
        return "cuda"
    if requested == "cuda":
        raise ProviderError(
            f"cannot run on CUDA: {problem} To run without it, choose the provider 'cpu'."
        )
    if _GPU_WHEEL in installed_wheels():
        warnings.warn(f"provider 'auto' chose the CPU: {problem}", ProviderWarning, stacklevel=3)
    return "cpu"
