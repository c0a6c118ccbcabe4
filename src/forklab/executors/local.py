"""Running nodes on this machine."""

import math
import uuid
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial

from forklab.executors.company import MOST_RUNS, Company, suits_company
from forklab.executors.machine import Allocation, allocate, allocate_for_data, release_memory
from forklab.executors.scheduler import StudyWork, Work
from forklab.executors.worker import WorkerGroup, lead, under_torchrun
from forklab.nodes.dispatch import Job, execute, smaller_batch
from forklab.nodes.node import Node, Outcome


def run_locally(work: StudyWork) -> None:
    allocation = allocate(work.plan, work.jobs, work.ranks, work.jobs_per_gpu)
    work.announce(allocation.describe())
    if work.jobs is None and (keys := _parts_and_their_needs(work.plan.pending)):
        run_here(work, partial(work.scheduler.take_among, keys), allocate_for_data())
    run_here(work, work.scheduler.take, allocation)


def _parts_and_their_needs(pending: dict[str, Node]) -> set[str]:
    """Parts need little memory and no GPU, so they get all the cores, however few models fit."""
    keys = set[str]()
    for key, node in reversed(pending.items()):
        if node.spec.is_part or key in keys:
            keys.update([key, *node.needs])
    return keys & pending.keys()


def run_here(work: Work, take: Callable[[], Node | None], allocation: Allocation) -> None:
    """`take` gives a node that can start, if there is one.

    A node that does not fit its share of a GPU gets a larger share and keeps its batch size, so that no
    result depends on how many jobs the card has.
    """
    run_id, overflowed = uuid.uuid4().hex, list[Node]()

    def next_job() -> Job | None:
        if not (node := overflowed.pop() if overflowed else take()):
            return None
        work.started(node)
        store, folder = str(work.store.root), str(work.folder)
        return Job(node, store, folder, allocation.threads, allocation.jobs_per_gpu, run_id=run_id)

    if under_torchrun() or allocation.jobs == allocation.ranks == 1:
        work.workers.close()
        compute = lead if under_torchrun() else execute
        while job := next_job():
            work.finished(job.node, compute(job))
            release_memory()
        return

    while nodes := _run_on_workers(work, next_job, allocation):
        overflowed += nodes
        allocation = allocation.with_larger_shares()


def _run_on_workers(work: Work, next_job: Callable[[], Job | None], allocation: Allocation) -> list[Node]:
    """Returns the nodes that overflowed their share of a GPU. After the first overflow, no node starts."""
    groups = work.workers.groups(allocation)
    idle, busy, overflowed = groups[::-1], dict[Future[Outcome], tuple[Job, WorkerGroup]](), list[Node]()
    seating = _Seating(groups, allocation)
    with ThreadPoolExecutor(allocation.jobs) as pool:
        try:
            while True:
                while idle and not overflowed and (job := next_job()):
                    group = idle.pop()
                    busy[pool.submit(seating.worker_for(job.node, group).run, job)] = job, group
                if not busy:
                    return overflowed
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    (job, group), outcome = busy.pop(future), future.result()
                    if seating.must_run_alone(job.node, outcome):
                        work.note(f"{job.node.label} goes on in a process of its own. {outcome.message}")
                        busy[pool.submit(group.run, job)] = job, group
                        continue
                    # A single process retries by itself. Ranks are out of step by now and must restart.
                    together = allocation.ranks > 1 and job.node.spec.uses_ranks()
                    if outcome.out_of_memory and together and (smaller := smaller_batch(job)):
                        busy[pool.submit(group.run, smaller)] = smaller, group
                        continue
                    idle.append(group)
                    if outcome.out_of_memory and job.jobs_per_gpu > 1:
                        overflowed.append(job.node)
                        work.note(
                            f"{job.node.label} does not fit in 1/{job.jobs_per_gpu} of a GPU. When the "
                            f"running nodes end, it starts again with {job.jobs_per_gpu // 2} on each GPU."
                        )
                    else:
                        work.finished(job.node, outcome)
        except BaseException:
            work.workers.close()  # The pool would otherwise wait for their nodes.
            raise
        finally:
            for company in seating.companies:
                company.stop()


class _Seating:
    """Decides which nodes share a process. Each still holds the place of a worker, which stays idle."""

    def __init__(self, groups: list[WorkerGroup], allocation: Allocation) -> None:
        shared = allocation.ranks == 1 and allocation.jobs_per_gpu > 1
        # Job n has card n modulo the number of cards, and a card gets as few processes as hold its jobs.
        count = len(allocation.gpus) * math.ceil(allocation.jobs_per_gpu / MOST_RUNS) if shared else 0
        self.companies = [Company(allocation.threads, allocation.gpus_of(n)) for n in range(count)]
        self._groups, self._seated, self._loners = groups, set[str](), set[str]()

    def worker_for(self, node: Node, own: WorkerGroup) -> WorkerGroup:
        if not (self.companies and suits_company(node)) or node.spec.heading() in self._loners:
            return own
        self._seated.add(node.key)
        return self.companies[self._groups.index(own) % len(self.companies)]

    def must_run_alone(self, node: Node, outcome: Outcome) -> bool:
        """A failure in company may be a neighbour's doing, so the node resumes in a process of its own.

        Later nodes of the same stage start in their own, unless this one only diverged.
        """
        was_seated = node.key in self._seated
        self._seated.discard(node.key)
        if outcome.ok or not was_seated:
            return False
        if outcome.status != "non_finite":
            self._loners.add(node.spec.heading())
        return True
