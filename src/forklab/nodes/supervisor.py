"""Running a command so that neither it nor anything that it starts outlives the process that ran it.

A process that is killed cannot clean up, so a supervisor stands between the two. It ends the command
once its own standard input closes, which happens however its parent ends. It runs as a script, and
imports nothing of forklab's.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PR_SET_CHILD_SUBREAPER = 36
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 5.0

Redact = Callable[[str], str]


class Supervisor(subprocess.Popen[bytes]):
    """`communicate()` ends the command and waits for that. Its output goes through `redact` into `log`."""

    def __init__(
        self, arguments: list[str], folder: Path, environment: Mapping[str, str], log: Path, redact: Redact
    ) -> None:
        reading, writing = os.pipe()
        self._copying = threading.Thread(target=_copy, args=(reading, log.open("wb"), redact), daemon=True)
        self._copying.start()
        try:
            # In a session of its own, so that it survives a signal to the run's whole process group.
            super().__init__(
                [sys.executable, "-P", __file__, *arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=writing,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        finally:
            os.close(writing)

    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        self._copying.join(_LONGEST_WAIT)
        return status


def _copy(pipe: int, log: BinaryIO, redact: Redact) -> None:
    # A line also ends at the carriage return of a progress bar.
    with suppress(OSError), open(pipe, encoding="utf-8", errors="replace", newline="") as lines, log:
        for line in lines:
            with suppress(OSError):  # On a full disk the pipe is still emptied, or the command would block.
                log.write(redact(line).encode())
                log.flush()


def run_supervised(
    arguments: list[str],
    folder: Path,
    environment: Mapping[str, str],
    log: Path,
    watch: Callable[[], None],
    redact: Redact = str,
) -> int:
    """Returns the command's exit status. `watch` is called now and then, and once the command has ended."""
    supervisor, wait = Supervisor(arguments, folder, environment, log, redact), _SHORTEST_WAIT
    try:
        while supervisor.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                supervisor.wait(wait)
            wait = min(1.02 * wait, _LONGEST_WAIT)
            watch()
    finally:
        supervisor.communicate()  # This closes its input, and waits until it has ended the command.
        watch()
    return supervisor.returncode


def _supervise(arguments: list[str]) -> int:
    if sys.platform == "linux":  # A descendant whose parent ends then becomes our child, and can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        command = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"Cannot run {arguments[0]}: {error.strerror}.")
        return 127
    try:
        while command.poll() is None and not select.select([sys.stdin], [], [], _SHORTEST_WAIT)[0]:
            pass
    finally:
        _end_descendants(command)
    # As in a shell, 128 is added to the number of a signal that ended it.
    return command.returncode if command.returncode >= 0 else 128 - command.returncode


def _end_descendants(command: "subprocess.Popen[bytes]") -> None:
    import psutil

    # The process group is not enough, since torchrun gives each of its workers a session of its own.
    descendants = psutil.Process().children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(command.pid, signal.SIGKILL)
    while descendants:
        killed = False
        for process in descendants:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    killed = True
        time.sleep(_SHORTEST_WAIT)
        descendants = psutil.Process().children(recursive=True) if killed else []
    command.wait()
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
