"""Threads of one process that take turns, so that several runs can keep one GPU busy.

Torch and forklab have settings that hold for the whole process, and a CUDA graph must be recorded
undisturbed. So only one such thread runs at a time, and it gives way only where it would wait anyway.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_turn, _next_in_line = threading.Lock(), threading.Lock()
_thread = threading.local()


def in_company() -> bool:
    """Whether this thread shares its process with other runs."""
    return getattr(_thread, "takes_turns", False)


@contextmanager
def taking_turns() -> Iterator[None]:
    _take()
    _thread.takes_turns = True
    try:
        yield
    finally:
        _thread.takes_turns = False
        _turn.release()


@contextmanager
def giving_way() -> Iterator[None]:
    """Other runs go on during the block, which may only wait: for the device, a pipe or a lock."""
    if not in_company():
        yield
        return
    _turn.release()
    try:
        yield
    finally:
        _take()


def _take() -> None:
    # Without the second lock, a thread that gives way could take its turn straight back.
    with _next_in_line:
        _turn.acquire()
