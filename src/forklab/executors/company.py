"""Several training runs in one process, each on its own CUDA stream.

A GPU serves one process at a time, but it runs the streams of one process at once. Long stages whose steps
are graphs need little of the host, so those of a card share a process. All other nodes keep their own.
"""

import json
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict
from typing import Any

from forklab.executors.machine import release_memory
from forklab.executors.worker import WorkerGroup, connect, freeze_libraries
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Node, Outcome
from forklab.nodes.stage import StageSpec
from forklab.train.stage import TrainedStage
from forklab.turns import taking_turns

# torch has 32 streams to hand out, and each run needs one to itself.
MOST_RUNS = 16
# A shorter stage spends most of its time on loading and saving, which processes do side by side.
_FEWEST_STEPS = 1000


def suits_company(node: Node) -> bool:
    """A guess. A run that turns out to need the host ends at once, and starts again on its own."""
    spec = node.spec
    # The user's code is imported for the whole process, and may change anything in it.
    if not (isinstance(spec, StageSpec) and isinstance(spec.stage, TrainedStage)) or node.files:
        return False
    steps = spec.stop_at or spec.stage.num_steps() or 0
    return spec.stage.suits_graphs(spec.world) and steps >= _FEWEST_STEPS and not spec.trust_remote_code


class Company(WorkerGroup):
    """One worker that computes several nodes at once. Any number of threads may call `run`."""

    _module = "forklab.executors.company"

    def __init__(self, threads: int, gpus: list[str]) -> None:
        super().__init__(1, threads, gpus)
        self._waiting: dict[str, Future[Outcome]] = {}
        self._lock, self._writing = threading.Lock(), threading.Lock()

    def run(self, job: Job) -> Outcome:
        outcome = Future[Outcome]()
        with self._lock:
            if not (workers := self._workers):
                self._start()
                workers = self._workers
                threading.Thread(target=self._hand_out, args=(workers[0].stdout,), daemon=True).start()
            self._waiting[job.node.key] = outcome
        with suppress(BrokenPipeError), self._writing:  # A dead worker shows as the end of its output.
            print(json.dumps(job.to_json()), file=workers[0].stdin, flush=True)
        return outcome.result()

    def _hand_out(self, answers: Any) -> None:
        with suppress(ValueError):  # A worker that dies may leave half a line.
            for line in answers:
                key, outcome = json.loads(line)
                self._waiting.pop(key).set_result(Outcome(**outcome))
        with self._lock:
            self.stop()
            while self._waiting:
                self._waiting.popitem()[1].set_result(Outcome("error", "The process that it shared ended."))


def serve() -> None:
    lines, answers = connect()
    from forklab.model.device import take_gpu_share

    freeze_libraries()
    running = set[str]()

    def compute_jobs(own_stream: AbstractContextManager[object]) -> None:
        while True:
            job = Job.from_json(json.loads(lines.get()))
            with taking_turns():
                running.add(job.node.key)
                take_gpu_share(job.jobs_per_gpu, len(running))
                with own_stream:
                    outcome = execute(job)
                running.remove(job.node.key)
                print(json.dumps([job.node.key, asdict(outcome)]), file=answers, flush=True)
                release_memory()

    streams = [_new_stream() for _ in range(MOST_RUNS)]
    threads = [threading.Thread(target=_or_exit, args=(compute_jobs, stream)) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _new_stream() -> AbstractContextManager[object]:
    import torch

    from forklab.model.device import choose_compute, configure_process

    configure_process(torch.get_num_threads())  # cuBLAS reads its settings when CUDA starts.
    return torch.cuda.stream(torch.cuda.Stream()) if choose_compute().device == "cuda" else nullcontext()


def _or_exit(function: Callable[..., None], *arguments: Any) -> None:
    """A thread that ended alone would leave its job unanswered for ever."""
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    serve()
