"""How far a study has come: live for `run`, and from the store and the Slurm queue for `status`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from forklab.executors.bundles import job_name
from forklab.executors.slurm import queued_jobs
from forklab.nodes.node import Node, Outcome
from forklab.planning.plan import Plan
from forklab.store.atomic import read_json
from forklab.store.store import Store

_STATES = ("done", "running", "queued", "failed", "to do")


class Display:
    """Progress on stderr: bars in a terminal, and a line per stage in a log."""

    def __init__(self, console: Console, plan: Plan) -> None:
        self._console, self._plan, self._total = console, plan, len(plan.pending)
        self._left = Counter(_category(node) for node in plan.pending.values())
        self._running: dict[str, tuple[Node, float]] = {}
        self._seconds: dict[str, list[float]] = {}
        self._done = 0

    @contextmanager
    def showing(self) -> Iterator[None]:
        bars = Live(console=self._console, get_renderable=self._table, transient=True, redirect_stdout=False)
        with bars if self._console.is_terminal else nullcontext():
            yield

    def announce(self, how: str) -> None:
        name, nodes = self._plan.study.file.name, len(self._plan.nodes)
        self._console.print(f"{name}: computing {self._total} of {nodes} nodes, {how}")

    def note(self, text: str) -> None:
        self._console.print(Text(text, "yellow"), soft_wrap=True)

    def start(self, node: Node) -> None:
        self._running.setdefault(node.key, (node, time.monotonic()))

    def finish(self, node: Node, outcome: Outcome) -> None:
        now = time.monotonic()
        seconds = now - self._running.pop(node.key, (node, now))[1]
        self._seconds.setdefault(_category(node), []).append(seconds)
        self._left[_category(node)] -= 1
        self._done += 1
        count = f"[{self._done}/{self._total}] {node.label}"
        if outcome.status in ("error", "non_finite"):
            self._console.print(Text(f"{count} failed: {outcome.message}", "red"), soft_wrap=True)
        elif outcome.ok and node.kind == "stage" and not self._console.is_terminal:
            self._console.print(
                Text(f"{count}: {seconds:.0f} s. {_time_left(self._study_left())}"), soft_wrap=True
            )

    def _study_left(self) -> float | None:
        """The seconds that the study still needs. Unknown until one node of each stage has finished."""
        left = dict(+self._left)
        if any(category.startswith("stage") and category not in self._seconds for category in left):
            return None
        work = sum(
            count * sum(self._seconds[s]) / len(self._seconds[s])
            for s, count in left.items()
            if s in self._seconds
        )
        return work / (len(self._running) + (0 if self._console.is_terminal else 1) or 1)

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 1))
        for node, _ in list(self._running.values()):
            table.add_row(
                *_progress_row(node.label, read_json(self._plan.store.work(node.key) / "progress.json") or {})
            )
        whole = {"done": self._done, "total": self._total, "seconds_left": self._study_left()}
        table.add_row(*_progress_row("all nodes", whole))
        return table


def _progress_row(label: str, progress: dict[str, Any]) -> list[Any]:
    done, total = progress.get("done", 0), progress.get("total")
    words = [
        f"{done}/{total}" if total else "",
        progress.get("note", ""),
        _time_left(progress.get("seconds_left")),
    ]
    return [
        Text(label, no_wrap=True),
        ProgressBar(total, done, width=20),
        *(Text(word, no_wrap=True) for word in words),
    ]


def _category(node: Node) -> str:
    """Nodes of one category take about equally long."""
    return f"{node.kind} {node.spec.heading()} {node.inputs.get('items', '')}"


def _time_left(seconds: float | None) -> str:
    return "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"


def describe_status(store: Store, plan: Plan | None) -> Group:
    """The state of the plan's nodes or, with no plan, whatever is running or has failed in the store."""
    started = sorted(path.parent.name for path in store.root.glob("work/*/label.json"))
    states, bars, failures = {}, Table.grid(padding=(0, 1)), []
    for key in (key for key in started if plan is None or key in plan.pending):
        work = store.work(key)
        label, failure = read_json(work / "label.json") or key, read_json(work / "failure.json")
        with store.try_lock(key) as free:
            states[key] = "running" if not free else "failed" if failure else "to do"
        if states[key] == "running":
            bars.add_row(*_progress_row(label, read_json(work / "progress.json") or {}))
        elif failure:
            failures.append(Text(f"{label} failed: {failure['message']}", "red"))
    if plan is None:
        running = list(states.values()).count("running")
        return Group(
            Text(f"{store.root}: {len(store.stored_keys())} nodes done, {running} running"), bars, *failures
        )
    return Group(_counts(plan, states), bars, *failures)


def _counts(plan: Plan, states: dict[str, str]) -> Table:
    queue, rows = queued_jobs() or {}, dict[str, Counter[str]]()
    for key, node in plan.nodes.items():
        if key in plan.lost:
            continue
        state = states.get(key, "to do") if key in plan.pending else "done"
        if state == "to do" and job_name(plan, node) in queue:
            state = "queued"
        rows.setdefault(node.spec.heading(), Counter())[state] += 1
    table = Table(plan.study.file.name, *_STATES, box=None)
    for row, counts in rows.items():
        table.add_row(Text(row), *(str(counts[state]) for state in _STATES))
    return table
