"""Plain means: per seed, over seeds, per group of items, and how close they are to a limit."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from forklab.stats.contrasts.unpaired import compare
from forklab.stats.records import Cell, Design
from forklab.stats.scores import Scores, ScoreTable, measure
from forklab.stats.terms import cell_weights

SATURATED_WITHIN = 0.02


@dataclass(frozen=True)
class Metric:
    """One seed's mean over items, with related items averaged first."""

    arm: str
    seed: int
    stage: str
    eval: str
    metric: str
    value: float | None
    items: int
    missing: int  # items with no value, which the mean leaves out


@dataclass(frozen=True)
class Saturation:
    """A stage at which a benchmark leaves the compared arms no room to differ."""

    eval: str
    stage: str
    limit: Literal["ceiling", "floor"]
    arms: tuple[str, ...]
    headroom: float  # of the arm that is furthest from the limit


@dataclass(frozen=True)
class GroupResult:
    """An arm's mean on one group of items, and its difference from the control. Not adjusted."""

    eval: str
    metric: str
    stage: str
    group: str
    arm: str
    items: int
    value: float
    against: str | None
    difference: float | None
    low: float | None
    high: float | None


def metrics_of(scores: Scores) -> list[Metric]:
    metrics = []
    for (name, metric), table in scores.tables.items():
        for (arm, stage), matrix in table.cells.items():
            missing = np.isnan(matrix).sum(axis=1).tolist()
            for row, value in enumerate(table.seed_means((arm, stage))):
                if table.recorded[arm, stage][row]:
                    seed, scored = scores.seeds[row], len(table.items) - missing[row]
                    metrics.append(Metric(arm, seed, stage, name, metric, value, scored, missing[row]))
    return metrics


def mean_level(table: ScoreTable, cell: Cell) -> float | None:
    means = [mean for mean in table.seed_means(cell) if mean is not None] if table.has(cell) else []
    return float(np.mean(means)) if means else None


def floor_of(table: ScoreTable) -> float:
    return table.info.baselines.get(table.metric, 0.0)


def saturations(table: ScoreTable, cells: Iterable[Cell]) -> list[Saturation]:
    """The stages at which all of these cells' arms sit at the same limit of a rate."""
    if not table.rate:
        return []
    by_stage: dict[str, dict[str, float]] = {}
    for arm, stage in cells:
        if (mean := mean_level(table, (arm, stage))) is not None:
            by_stage.setdefault(stage, {})[arm] = mean / table.factor
    found = []
    for stage, means in by_stage.items():
        to_ceiling, to_floor = 1 - min(means.values()), max(means.values()) - floor_of(table)
        if min(to_ceiling, to_floor) <= SATURATED_WITHIN + 1e-12:
            limit: Literal["ceiling", "floor"] = "ceiling" if to_ceiling <= to_floor else "floor"
            found.append(Saturation(table.info.name, stage, limit, tuple(means), min(to_ceiling, to_floor)))
    return found


def groups_of(design: Design, scores: Scores) -> list[GroupResult]:
    results: list[GroupResult] = []
    for table in scores.main_tables():
        for group in sorted(dict.fromkeys(table.info.groups.values()), key=_by_number):
            results += _group_results(design, scores, table, group)
    return results


def _by_number(group: str) -> tuple[int, str]:
    """A sort key that keeps names as they came, and puts those that start with a number after, in order."""
    head = group.partition(".")[0]
    return (int(head), group) if head.isdecimal() else (-1, "")


def _group_results(design: Design, scores: Scores, table: ScoreTable, group: str) -> Iterable[GroupResult]:
    members = np.array([table.info.groups.get(item) == group for item in table.items])
    for stage in table.whole_stages():
        for arm in design.arms:
            own = measure(scores, [table], cell_weights(arm.name, None, [stage]), lambda _: members)
            if own.interval is None:
                continue
            weights = cell_weights(arm.name, arm.control, [stage])
            gap = compare(scores, [table], weights, lambda _: members).interval if arm.control else None
            low, high = gap.bounds() if gap else (None, None)
            where = (table.info.name, table.metric, stage, group, arm.name)
            difference = gap.estimate if gap else None
            yield GroupResult(*where, own.items, own.interval.estimate, arm.control, difference, low, high)
