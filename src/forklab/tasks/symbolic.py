"""Asks math-verify about LaTeX, with a bound on time that holds in any thread or process.

Its own bound is a signal handler, which needs the main thread and cannot interrupt 9^{9^{9^9}}.
So it runs in a process of its own, which starts on first use and which the kernel ends at the limit.
"""

import atexit
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

from forklab.errors import NodeError

# CPU time and not wall time, so that a busy machine gives the same rewards as an idle one.
CPU_SECONDS = 5.0

_lock = threading.Lock()
_server: subprocess.Popen[bytes] | None = None


def equivalent(gold: str, given: str) -> bool | None:
    """Whether the two mean the same. None if the time ran out."""
    return _ask("equivalent", gold, given)


def canonical(latex: str) -> str | None:
    """A text that equal expressions share, as in `3/2` for a rational. None if it cannot be read."""
    return _ask("canonical", latex)


def stop_server() -> None:
    global _server
    if _server is not None:
        server, _server = _server, None
        with server:
            server.kill()


@lru_cache(maxsize=16384)
def _ask(name: str, *latex: str) -> Any:
    with _lock:
        try:
            server = _running_server()
            assert server.stdin and server.stdout
            server.stdin.write(json.dumps([name, *latex]).encode() + b"\n")
            if line := server.stdout.readline():
                return json.loads(line)
            status = server.wait()
        except BaseException:
            stop_server()  # or the next request would get the answer to this one
            raise
    if status != -signal.SIGPROF:
        raise NodeError(f"math-verify ended with status {status} on {latex[-1]!r:.200}. Run again.")
    logging.getLogger(__name__).warning(
        "math-verify gave up on %.200r after %g s of CPU time, so it matches only the same text.",
        " against ".join(reversed(latex)),
        CPU_SECONDS,
    )
    return None


def _running_server() -> subprocess.Popen[bytes]:
    global _server
    if _server is None or _server.poll() is not None:
        stop_server()
        _server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sympy_server.py"), str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            # The order of SymPy's sets, and so the path that it takes, follows the hashes of strings.
            env=os.environ | {"PYTHONHASHSEED": "0"},
        )
        assert _server.stdout
        if not _server.stdout.readline():
            raise NodeError("math-verify did not start. Install it: pip install --upgrade math-verify")
    return _server


def _leave_server_to_parent() -> None:
    """A forked child starts its own, since two processes on one pipe would take each other's answers."""
    global _lock, _server
    if _server is not None:
        assert _server.stdin and _server.stdout
        _server.stdin.close()
        _server.stdout.close()
        _server.poll()  # finds that it is not this process's child, and so will not wait for it
    _lock, _server = threading.Lock(), None


atexit.register(stop_server)
os.register_at_fork(after_in_child=_leave_server_to_parent)
