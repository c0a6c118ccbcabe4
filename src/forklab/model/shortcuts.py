"""A record of the fast paths that a node could have taken and did not, each with its reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Each thread has its own, since several nodes may share a process.
_collectors: ContextVar[tuple[dict[str, str], ...]] = ContextVar("collectors", default=())


def not_taken(name: str, reason: str) -> None:
    """Call this each time a path is passed over: a cached check would tell only the first node."""
    for reasons in _collectors.get():
        reasons.setdefault(name, reason)


@contextmanager
def collect() -> Iterator[dict[str, str]]:
    """Gathers the first reason given for each name while the block runs. Blocks may be nested."""
    reasons: dict[str, str] = {}
    token = _collectors.set((*_collectors.get(), reasons))
    try:
        yield reasons
    finally:
        _collectors.reset(token)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For a trial whose paths are not those of the node's own work."""
    token = _collectors.set(())
    try:
        yield
    finally:
        _collectors.reset(token)


def describe(error: BaseException) -> str:
    """An exception as a reason of one short line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
