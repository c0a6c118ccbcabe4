"""The processes that compute nodes for a run.

A worker stays warm between nodes: it reads a job per line and answers each with its outcome. Under torchrun,
rank 0 runs the study, and the other ranks help with each node that rank 0 announces.
"""

import gc
import json
import os
import queue
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from typing import TextIO

from forklab.errors import NodeError
from forklab.executors.machine import Allocation, release_memory
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Node, Outcome
from forklab.train.ranks import Ranks, join_ranks


class WorkerGroup:
    """The workers that compute one node at a time: one worker for each rank."""

    _module = "forklab.executors.worker"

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
            # With a session for each worker, Ctrl-C reaches only the run, which then stops its workers.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                env=os.environ | self._environment | group | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            self._workers.append(worker)


class WarmWorkers:
    """A run's workers. They last from one round of a study to the next, since each takes seconds to start."""

    def __init__(self) -> None:
        self._allocation: Allocation | None = None
        self._groups: list[WorkerGroup] = []

    def groups(self, allocation: Allocation) -> list[WorkerGroup]:
        if allocation != self._allocation:
            self.close()
            ranks, threads, self._allocation = allocation.ranks, allocation.threads, allocation
            self._groups = [
                WorkerGroup(ranks, threads, allocation.gpus_of(n)) for n in range(allocation.jobs)
            ]
        return self._groups

    def close(self) -> None:
        """Ends the processes. A group starts them again if it gets another node."""
        for group in self._groups:
            group.stop()


def _death(worker: "subprocess.Popen[str]") -> Outcome:
    status = worker.wait()
    cause = (
        "was killed, perhaps for want of memory (lower --jobs, or --workers in `curate apply`)"
        if status == -signal.SIGKILL
        else f"ended with status {status}"
    )
    return Outcome("error", f"A worker process {cause}. Run again to resume.")


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def leading() -> Iterator[None]:
    """Only rank 0 enters the block. Every other process serves it and then exits."""
    ranks = all_ranks()
    if not ranks.is_main:
        while job := ranks.gather(None)[0]:
            execute_together(job)
        sys.exit(0)
    yield
    ranks.gather(None)


def lead(job: Job) -> Outcome:
    if not job.node.spec.uses_ranks():
        return execute(job)
    all_ranks().gather(job)
    return execute_together(job)


def execute_together(job: Job) -> Outcome:
    outcome = execute(job, all_ranks())
    if not outcome.ok:
        # The ranks are out of step now. When one exits, torchrun ends the others.
        raise NodeError(f"{job.node.label}: {outcome.message}")
    return outcome


def connect() -> tuple["queue.SimpleQueue[str]", TextIO]:
    """The jobs as they come, and the file for their answers."""
    # Whatever a library or a user's function prints must not end up among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Such code must not read the jobs either, or close their stream as `exit()` does.
    jobs = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(jobs, lines), daemon=True).start()
    return lines, answers


@cache
def freeze_libraries() -> None:
    """Hides the libraries' objects from the collection after each node, which would take 0.2 s to visit them.

    Call it before the first node, since what is alive now is never collected.
    """
    import forklab.nodes.training  # noqa: F401

    gc.collect()
    gc.freeze()


def serve() -> None:
    lines, answers = connect()
    while True:
        job = Job.from_json(json.loads(lines.get()))
        if job.jobs_per_gpu > 1:
            from forklab.model.device import take_gpu_share

            freeze_libraries()
            take_gpu_share(job.jobs_per_gpu)
        outcome = execute(job, ranks_for(job.node))
        print(json.dumps(asdict(outcome)), file=answers, flush=True)
        release_memory()


def ranks_for(node: Node) -> Ranks:
    return all_ranks() if node.spec.uses_ranks() else Ranks()


def all_ranks() -> Ranks:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Ranks()
    from forklab.model.device import choose_compute

    return join_ranks(choose_compute().device)


def _listen(jobs: Iterable[str], lines: "queue.SimpleQueue[str]") -> None:
    for line in jobs:
        lines.put(line)
    # The run has ended or was killed. End this worker, and any process that a user's function started.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve()
