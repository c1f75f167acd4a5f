"""When Python's cycle collector runs: in time to free dropped Graphs, and seldom while one grows.

Tensors, their nodes and their Graph refer to each other, so only the cycle collector frees them.
It counts objects, not bytes, and would let dozens of dropped models pile up before it looked.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A collection takes about as long as reading this much, so collecting stays in step with loading.
_MOST_UNSEEN = 2**25
_unseen = 0

_WHILE_BUILDING = 1_000_000
_lock = threading.Lock()
# An entry for each block that is running, with the thresholds that it found.
_found: list[tuple[int, ...]] = []


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A growing graph is no garbage, and searching it as often as usual takes a third of the time.

    The threshold belongs to the process, so the last block to end puts it back.
    """
    with _lock:
        _found.append(gc.get_threshold())
        if 0 < _found[-1][0] < _WHILE_BUILDING:
            gc.set_threshold(_WHILE_BUILDING)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_found.pop())


def count_weights(nbytes: int) -> None:
    global _unseen
    _unseen += nbytes


def reclaim() -> None:
    """Call it before a new model takes memory."""
    global _unseen
    if _unseen > _MOST_UNSEEN and gc.isenabled():
        _unseen = 0
        gc.collect()
