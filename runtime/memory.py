"""Giving back the memory that ONNX Runtime needs only once: to load, and for its first run."""

import ctypes
import functools
import platform
from typing import Any

from .providers import import_onnxruntime


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """Loading copies each weight several times, and glibc keeps the pages of the freed copies."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def first_run_options(session: Any) -> Any:
    """Options with which a run frees its buffers, or None if later runs would use those again.

    The first run plans one block for all values, which later runs take beside its own buffers.
    """
    options = session.get_session_options()
    if not (options.enable_mem_pattern and options.enable_cpu_mem_arena):
        return None
    run_options = import_onnxruntime().RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return run_options
