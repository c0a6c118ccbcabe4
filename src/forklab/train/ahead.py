"""Preparing a stage's batches in a second process, so that the first only hands them to the device."""

import gc
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from forklab.model.sampling.graph import no_collection
from forklab.model.shortcuts import describe, not_taken
from forklab.turns import giving_way

Prepared = TypeVar("Prepared")
_SECONDS_TO_ANSWER = 30


class Ahead(Generic[Prepared]):
    """Gives `prepare(step)` for the steps in their order. `prepare` must not use torch, or depend on state.

    The helper is a fork, like a worker of torch's DataLoader. If it fails, `take` prepares the steps itself,
    which gives the same batches or raises the same error. The helper ends when its pipe closes.
    """

    def __init__(self, prepare: Callable[[int], Prepared], steps: range) -> None:
        self._prepare, self._helper = prepare, 0
        self._pipe, other_end = Pipe()
        try:
            # The fork must not collect this process's garbage, which may hold CUDA's objects.
            with other_end, no_collection():
                self._helper = os.fork()
                if not self._helper:
                    self._serve(steps, other_end)
        except (OSError, RuntimeError) as error:  # A library's audit hook may refuse a fork.
            not_taken("batches prepared ahead", describe(error))

    def take(self, step: int) -> Prepared:
        if self._helper:
            with suppress(EOFError, OSError), giving_way():
                if self._pipe.poll(_SECONDS_TO_ANSWER):
                    return self._pipe.recv()
            not_taken("batches prepared ahead", f"their process gave none for step {step + 1}")
            self.close()
        return self._prepare(step)

    def close(self) -> None:
        self._pipe.close()
        if helper := self._helper:
            self._helper = 0
            with suppress(ProcessLookupError, ChildProcessError):  # The caller may reap its own children.
                os.kill(helper, signal.SIGKILL)
                os.waitpid(helper, 0)

    def _serve(self, steps: range, pipe: Connection) -> None:
        try:
            # The run's handlers, such as the one that requeues a Slurm job, must not run a second time.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            gc.freeze()
            gc.enable()
            self._pipe.close()
            for step in steps:
                pipe.send(self._prepare(step))
        finally:
            os._exit(0)
