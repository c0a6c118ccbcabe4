"""Where the numbers came from."""

from collections.abc import Iterator
from typing import Any

from forklab.report.blocks import Cells, Section, Table, count, section
from forklab.stats.lineage import distinct_trainings
from forklab.stats.records import Design, Records, StageRun
from forklab.stats.results import Results
from forklab.wording import UNKNOWN, counted, some


def provenance(records: Records, results: Results) -> Section | None:
    design = records.design
    failures = [[failure.label, failure.kind, failure.message] for failure in design.failures]
    facts = list(flatten(design.provenance))
    columns = ["node", "kind", "message"]
    failed = Table("failures", "Nodes that did not finish", columns, failures, folded=False)
    setup = Table("provenance", "Command, versions and hardware", ["what", "value"], facts, folded=False)
    return section("Provenance", failed, setup, _paths(design), _evals(results), _nodes(design))


def _paths(design: Design) -> Table:
    rows: list[Cells] = [
        [path.name, path.reason, counted(len(path.nodes), f"{path.kind} node"), some(path.nodes, 2)]
        for path in design.paths_not_taken
    ]
    columns = ["fast path", "reason", "where", "such as"]
    return Table("fast_paths", "Fast paths not taken", columns, rows, folded=False)


def _evals(results: Results) -> Table:
    rows: list[Cells] = []
    for info in results.design.evals:
        table = results.scores.tables.get((info.name, info.metric))
        row: Cells = [info.name, info.kind, info.role, info.metric]
        row.append(count(len(table.items) if table else None))
        row.append(count(len(set(table.clusters))) if table and table.clusters is not None else "")
        row.append("not checked" if info.overlap is None else count(len(info.overlap)))
        row.append("" if info.overlap is None else count(len(info.unchecked)))
        dropped = ", ".join(f"{lost:,} ({reason})" for reason, lost in info.dropped.items())
        rows.append([*row, dropped, ", ".join(info.judges.values())])
    columns = ["eval", "kind", "role", "metric", "items", "clusters"]
    columns += ["in training data", "too short to check", "dropped", "judges"]
    return Table("evals", "Evals", columns, rows, folded=True)


def flatten(facts: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield [f"{prefix}{key}", ", ".join(map(str, value))]
        else:
            yield [f"{prefix}{key}", UNKNOWN if value is None else str(value)]


def _nodes(design: Design) -> Table:
    by_key: dict[str, list[StageRun]] = {}
    for run in design.runs:
        if run.training:
            by_key.setdefault(run.key, []).append(run)
    rows: list[Cells] = []
    for run, training in distinct_trainings(design):
        sharers = by_key[run.key]
        arms, seeds = some(other.arm for other in sharers), some((other.seed for other in sharers), 10)
        seconds = count(None if training.seconds is None else round(training.seconds))
        ran_on = (
            ", ".join(f"{key} {value}" for key, value in training.placement.items() if value != []) or UNKNOWN
        )
        rows.append([run.stage, arms, seeds, run.key, seconds, ran_on, training.rows_digest or UNKNOWN])
    columns = ["stage", "arms", "seeds", "key", "seconds", "ran on", "rows digest"]
    return Table("nodes", "Trained nodes", columns, rows, folded=True)
