"""Where the numbers came from."""

from collections.abc import Iterator
from typing import Any

from forklab.report.blocks import Number, Section, Table, count, section
from forklab.stats.records import Records, StageRun
from forklab.stats.results import Results
from forklab.stats.wording import UNKNOWN, some


def provenance(records: Records, results: Results) -> Section | None:
    design = records.design
    sharers: dict[str, list[StageRun]] = {}
    for run in design.runs:
        if run.training:
            sharers.setdefault(run.key, []).append(run)
    evals: list[list[str | Number]] = [
        [
            *(info.name, info.kind, info.role, info.metric),
            count(
                len(table.items) if (table := results.scores.tables.get((info.name, info.metric))) else None
            ),
            count(len(set(table.clusters))) if table and table.clusters is not None else "",
            "not checked" if info.overlap is None else count(len(info.overlap)),
            "" if info.overlap is None else count(len(info.unchecked)),
            ", ".join(f"{rows:,} ({reason})" for reason, rows in info.dropped.items()),
            ", ".join(info.judges.values()),
        ]
        for info in design.evals
    ]
    eval_columns = [
        "eval",
        "kind",
        "role",
        "metric",
        "items",
        "clusters",
        "in training data",
        "too short to check",
        "dropped",
        "judges",
    ]
    node_columns = ["stage", "arms", "seeds", "key", "seconds", "ran on", "rows digest"]
    failures = [[failure.label, failure.kind, failure.message] for failure in design.failures]
    return section(
        "Provenance",
        Table("failures", "Nodes that did not finish", ["node", "kind", "message"], failures),
        Table(
            "provenance",
            "Command, versions and hardware",
            ["what", "value"],
            list(flatten(design.provenance)),
        ),
        Table("evals", "Evals", eval_columns, evals, folded=True),
        Table(
            "nodes",
            "Trained nodes",
            node_columns,
            [_node_row(runs) for runs in sharers.values()],
            folded=True,
        ),
    )


def flatten(facts: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield [f"{prefix}{key}", ", ".join(map(str, value))]
        else:
            yield [f"{prefix}{key}", UNKNOWN if value is None else str(value)]


def _node_row(runs: list[StageRun]) -> list[str | Number]:
    first, training = runs[0], runs[0].training
    assert training is not None
    return [
        *(first.stage, some(run.arm for run in runs), some((run.seed for run in runs), 10), first.key),
        count(None if training.seconds is None else round(training.seconds)),
        ", ".join(f"{key} {value}" for key, value in training.placement.items()) or UNKNOWN,
        training.rows_digest or UNKNOWN,
    ]
