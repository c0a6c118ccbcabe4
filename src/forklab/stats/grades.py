"""Scores grade by grade, over evals that each cover some of the grades."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forklab.stats.interval import Interval
from forklab.stats.records import Design
from forklab.stats.scores import Scores, ScoreTable, Weights, measure
from forklab.tasks.problems import GRADES, grade_of, grade_order


@dataclass(frozen=True)
class ItemGroup:
    """One group of one eval's items, or all its items."""

    table: ScoreTable
    group: str | None = None

    def measure(self, scores: Scores, weights: Weights, metric: str | None = None) -> Interval | None:
        table = scores.tables.get((self.table.info.name, metric)) if metric else self.table
        return measure(scores, [table], weights, self._members).interval if table else None

    def mean(self, scores: Scores, arm: str, stage: str, metric: str | None = None) -> float | None:
        found = self.measure(scores, {(arm, stage): 1.0}, metric)
        return found.estimate if found else None

    @property
    def items(self) -> int:
        return int(self._members(self.table).sum())

    def guessing(self, design: Design, metric: str) -> float | None:
        if self.group is None:
            return self.table.info.baselines.get(metric)
        data = next((detail.data for detail in design.details if detail.eval == self.table.info.name), {})
        return data.get("guessing", {}).get(self.group, {}).get(metric)

    def _members(self, table: ScoreTable) -> np.ndarray:
        return np.array([self.group in (None, table.info.groups.get(item)) for item in table.items])


def task_tables(scores: Scores) -> list[ScoreTable]:
    return [table for table in scores.main_tables() if table.info.kind == "task" and table.whole_stages()]


def item_groups_of(table: ScoreTable) -> list[ItemGroup]:
    groups = dict.fromkeys(table.info.groups.values())
    return [ItemGroup(table, group) for group in sorted(groups, key=grade_order)]


def grade_groups(tables: Sequence[ScoreTable]) -> list[ItemGroup]:
    """The first eval's groups, and those of each later eval at the same stages that has only new ones."""
    grades: list[ItemGroup] = []
    for table in tables:
        repeats = {subset.group for subset in grades} & set(table.info.groups.values())
        if not grades or (not repeats and table.whole_stages() == grades[0].table.whole_stages()):
            grades += item_groups_of(table)
    return sorted(grades, key=lambda subset: grade_order(subset.group or ""))


def asks_about_ceiling(design: Design) -> bool:
    """Whether the study filters a source, or measures by school grade."""
    filtered = any(source.filtered for run in design.runs if run.training for source in run.training.sources)
    graded = (info.groups.values() for info in design.evals if info.kind == "task")
    return filtered or any(group in GRADES or grade_of(group) for groups in graded for group in groups)
