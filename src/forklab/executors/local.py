"""Running a plan's pending nodes on this machine."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from forklab.executors.executor import Work
from forklab.executors.machine import Allocation, allocate, release_memory
from forklab.executors.torchrun import lead, under_torchrun
from forklab.executors.worker_group import WorkerGroup
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Node, Outcome


def run_locally(work: Work) -> None:
    allocation = allocate(work.plan, work.jobs, work.ranks)
    work.display.announce(f"{allocation.jobs} at a time")
    run_here(work, work.scheduler.take, allocation)


def run_here(work: Work, take: Callable[[], Node | None], allocation: Allocation) -> None:
    """`take` gives a node that can start, if there is one."""
    plan, finished = work.plan, work.finished

    def start(node: Node) -> Job:
        work.display.start(node)
        return Job(node, str(plan.store.root), str(plan.study.folder), allocation.threads)

    if under_torchrun() or allocation.jobs == allocation.ranks == 1:
        compute = lead if under_torchrun() else execute
        while node := take():
            finished(node, compute(start(node)))
            release_memory()
        return

    groups = [
        WorkerGroup(allocation.ranks, allocation.threads, allocation.gpus_of(number))
        for number in range(allocation.jobs)
    ]
    idle, busy = groups[::-1], dict[Future[Outcome], tuple[Node, WorkerGroup]]()
    with ThreadPoolExecutor(allocation.jobs) as pool:
        try:
            while True:
                while idle and (node := take()):
                    group = idle.pop()
                    busy[pool.submit(group.run, start(node))] = node, group
                if not busy:
                    return
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    node, group = busy.pop(future)
                    idle.append(group)
                    finished(node, future.result())
        finally:
            for group in groups:
                group.stop()
