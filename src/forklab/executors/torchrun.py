"""A run that torchrun started on several processes, perhaps on several machines.

Rank 0 runs the study. The others follow: they help with each node that it announces.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from forklab.errors import NodeError
from forklab.executors.worker import all_ranks
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Outcome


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
