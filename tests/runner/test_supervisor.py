"""A command, and all that it starts, ends with the process that ran it."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.studies import wait_for

from forklab.nodes import supervisor
from forklab.nodes.supervisor import run_supervised

# It starts a child, and a process in a session of its own whose parent has gone.
TRAINER = f"""
trap '' TERM INT
sleep 600 & echo $! >> pids
{sys.executable} -c "import subprocess
print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)" >> pids
echo $$ >> pids; mv pids started; wait
"""
RUN = (
    "import os, pathlib, runpy, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    "runpy.run_path(sys.argv[1])['run_supervised']"
    "(['sh', 'train.sh'], '.', os.environ, pathlib.Path('log'), lambda: None)"
)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a process that detaches itself is not found")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_run_that_is_stopped(tmp_path, sent):
    (tmp_path / "train.sh").write_text(TRAINER)
    words = [sys.executable, "-c", RUN, supervisor.__file__]
    run = subprocess.Popen(words, cwd=tmp_path, start_new_session=True, stderr=subprocess.DEVNULL)
    wait_for((tmp_path / "started").exists, run)
    started = [psutil.Process(int(pid)) for pid in (tmp_path / "started").read_text().split()]
    os.killpg(run.pid, sent)
    run.wait()
    alive = psutil.wait_procs(started, timeout=60)[1]
    for process in alive:
        process.kill()
    assert len(started) == 3 and alive == []


@pytest.mark.parametrize(
    ("words", "status", "output"),
    [
        (["sh", "-c", "echo a; echo b >&2; exit 3"], 3, "a\nb\n"),
        (["sh", "-c", "kill -9 $$"], 137, ""),
        (["cat"], 0, ""),
        (["./absent"], 127, "Cannot run ./absent: No such file or directory.\n"),
    ],
)
def test_the_status_and_output_come_back(tmp_path, words, status, output):
    assert run_supervised(words, tmp_path, os.environ, tmp_path / "log", lambda: None) == status
    assert (tmp_path / "log").read_text() == output
