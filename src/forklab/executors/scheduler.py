"""What an executor is asked to do, and which of those nodes can start as others finish or fail."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path

from forklab.executors.worker import WarmWorkers
from forklab.nodes.node import Node, Outcome
from forklab.planning.plan import Plan
from forklab.store.store import Store


class Scheduler:
    def __init__(self, pending: dict[str, Node]) -> None:
        self.nodes, self.outcomes = pending, dict[str, Outcome]()
        self._order = {key: index for index, key in enumerate(pending)}
        self._waits = {key: {need for need in node.needs if need in pending} for key, node in pending.items()}
        self._followers = defaultdict(list)
        for key, needs in self._waits.items():
            for need in needs:
                self._followers[need].append(key)
        self._readers = Counter(key for node in pending.values() for key in set(node.inputs.values()))
        self._unprepared = sum(node.spec.prepares for node in pending.values())
        self._ready = [self._entry(key) for key, needs in self._waits.items() if not needs]
        heapq.heapify(self._ready)

    def take(self, training: bool = True) -> Node | None:
        """A node whose inputs are done. Training and evals wait until all preparation is done."""
        if not self._ready or ((self._unprepared or not training) and self._ready[0][0] > 0):
            return None
        return self.nodes[heapq.heappop(self._ready)[-1]]

    def take_among(self, keys: Container[str]) -> Node | None:
        """A node among `keys` whose inputs are done. All of `keys` must be preparation."""
        if (entry := min((entry for entry in self._ready if entry[-1] in keys), default=None)) is None:
            return None
        self._ready.remove(entry)
        heapq.heapify(self._ready)
        return self.nodes[entry[-1]]

    def finish(self, key: str, outcome: Outcome) -> None:
        """A failure blocks the node's descendants and no other node."""
        ended = [(key, outcome)]
        while ended:
            key, outcome = ended.pop()
            if key in self.outcomes:
                continue
            node, self.outcomes[key] = self.nodes[key], outcome
            self._unprepared -= node.spec.prepares
            if outcome.ok:
                self._readers.subtract(set(node.inputs.values()))
            for follower in self._followers[key]:
                if not outcome.ok and key in self.nodes[follower].inputs.values():
                    ended.append(
                        (follower, Outcome("blocked", f"It needs '{node.label}', which did not finish."))
                    )
                    continue
                self._waits[follower].discard(key)
                if not self._waits[follower]:
                    heapq.heappush(self._ready, self._entry(follower))

    def still_read(self, key: str) -> bool:
        """Whether a node that has not finished, in this run or a later one, reads this one."""
        return self._readers[key] > 0

    def _entry(self, key: str) -> tuple[int, int, str]:
        # Evals go before further training, so that weights can be deleted early and faults show early.
        node = self.nodes[key]
        return 0 if node.spec.prepares else 2 if node.kind == "stage" else 1, self._order[key], key


@dataclass(frozen=True)
class Work:
    """Nodes to compute in a store, and the functions that an executor calls as it goes."""

    store: Store
    folder: Path  # Relative paths in the nodes' settings start here.
    scheduler: Scheduler
    started: Callable[[Node], None]
    finished: Callable[[Node, Outcome], None]  # Called once for each node. It must tell the scheduler.
    note: Callable[[str], None]
    workers: WarmWorkers  # Whoever makes them must close them.


@dataclass(frozen=True)
class StudyWork(Work):
    """The pending nodes of a study, whose plan decides how they share a machine or a cluster."""

    plan: Plan
    announce: Callable[[str], None]
    jobs: int | None
    ranks: int
    jobs_per_gpu: int | None
