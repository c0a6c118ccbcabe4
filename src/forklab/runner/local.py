"""Running a plan's pending nodes on this machine."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from forklab.runner.dispatch import execute
from forklab.runner.display import Display
from forklab.runner.machine import Sharing, release_memory
from forklab.runner.node import Job, Node, Outcome
from forklab.runner.plan import Plan
from forklab.runner.team import Team
from forklab.runner.torchrun import lead, under_torchrun

Finished = Callable[[Node, Outcome], None]


def run_here(
    plan: Plan, take: Callable[[], Node | None], sharing: Sharing, display: Display, finished: Finished
) -> None:
    """`take` gives a node that can start, if there is one, given all that `finished` was told."""

    def start(node: Node) -> Job:
        display.start(node)
        return Job(node, str(plan.store.root), str(plan.study.folder), sharing.threads)

    if under_torchrun() or sharing.jobs == sharing.ranks == 1:
        compute = lead if under_torchrun() else execute
        while node := take():
            finished(node, compute(start(node)))
            release_memory()
        return

    teams = [Team(sharing.ranks, sharing.threads, sharing.gpus_of(number)) for number in range(sharing.jobs)]
    idle, busy = teams[::-1], dict[Future[Outcome], tuple[Node, Team]]()
    with ThreadPoolExecutor(sharing.jobs) as pool:
        try:
            while True:
                while idle and (node := take()):
                    team = idle.pop()
                    busy[pool.submit(team.run, start(node))] = node, team
                if not busy:
                    return
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    node, team = busy.pop(future)
                    idle.append(team)
                    finished(node, future.result())
        finally:
            for team in teams:
                team.stop()
