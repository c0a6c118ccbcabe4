"""Running a plan's pending nodes on this machine."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from forklab.executors.display import Display
from forklab.executors.machine import Allocation, release_memory
from forklab.executors.torchrun import lead, under_torchrun
from forklab.executors.worker_group import WorkerGroup
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Node, Outcome
from forklab.planning.plan import Plan

Finished = Callable[[Node, Outcome], None]


def run_here(
    plan: Plan, take: Callable[[], Node | None], allocation: Allocation, display: Display, finished: Finished
) -> None:
    """`take` gives a node that can start, if there is one, given all that `finished` was told."""

    def start(node: Node) -> Job:
        display.start(node)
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
