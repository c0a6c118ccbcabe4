"""The worker processes that compute one node at a time: one, or one for each rank."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from forklab.nodes.dispatch import Job
from forklab.nodes.node import Outcome


class WorkerGroup:
    def __init__(self, ranks: int, threads: int, gpus: list[str]) -> None:
        self._ranks, self._workers = ranks, list[subprocess.Popen[str]]()
        self._environment = {"OMP_NUM_THREADS": str(threads), "RAYON_NUM_THREADS": str(threads)}
        if gpus:
            self._environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)

    def run(self, job: Job) -> Outcome:
        if not self._workers:
            self._start()
        workers = self._workers if job.node.spec.uses_ranks() else self._workers[:1]
        outcomes: list[Outcome] = []
        with selectors.DefaultSelector() as selector:
            for worker in workers:
                assert worker.stdin and worker.stdout
                with suppress(BrokenPipeError):  # a dead worker shows as the end of its output
                    print(json.dumps(job.to_json()), file=worker.stdin, flush=True)
                selector.register(worker.stdout, selectors.EVENT_READ, worker)
            while len(outcomes) < len(workers):
                ready = selector.select()[0][0]
                selector.unregister(ready.fileobj)
                line = ready.data.stdout.readline()
                outcomes.append(Outcome(**json.loads(line)) if line else _death(ready.data))
                if not outcomes[-1].ok:
                    # The other ranks would wait for this one for ever.
                    if len(workers) > 1 or not line:
                        self.stop()
                    break
        return outcomes[-1]

    def stop(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()

    def _start(self) -> None:
        group = {"WORLD_SIZE": "1"}
        if self._ranks > 1:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            group = {
                "WORLD_SIZE": str(self._ranks),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": _free_port(),
                "GLOO_SOCKET_IFNAME": loopback,
            }
        for rank in range(self._ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if self._ranks > 1 else {}
            # In a session of its own, so that Ctrl-C reaches the run alone, which then stops its workers.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "forklab.executors.worker"],
                env=os.environ | self._environment | group | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            self._workers.append(worker)


def _death(worker: "subprocess.Popen[str]") -> Outcome:
    status = worker.wait()
    cause = (
        "was killed, perhaps for want of memory (lower --jobs)"
        if status == -signal.SIGKILL
        else f"ended with status {status}"
    )
    return Outcome("error", f"A worker process {cause}. Run again to resume.")


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
