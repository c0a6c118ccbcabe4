"""Scores grade by grade, over evals that each cover some of the grades."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forklab.stats.interval import Interval
from forklab.stats.records import Design
from forklab.stats.scores import Scores, Sheet, Weights, measure
from forklab.study.tasks import grade_order


@dataclass(frozen=True)
class Rung:
    """One group of one eval's items, or all its items."""

    sheet: Sheet
    group: str | None = None

    def measure(self, scores: Scores, weights: Weights, metric: str | None = None) -> Interval | None:
        sheet = scores.sheets.get((self.sheet.info.name, metric)) if metric else self.sheet
        return measure(scores, [sheet], weights, self._members).interval if sheet else None

    def mean(self, scores: Scores, arm: str, stage: str, metric: str | None = None) -> float | None:
        found = self.measure(scores, {(arm, stage): 1.0}, metric)
        return found.estimate if found else None

    @property
    def items(self) -> int:
        return int(self._members(self.sheet).sum())

    def guessing(self, design: Design, metric: str) -> float | None:
        if self.group is None:
            return self.sheet.info.baselines.get(metric)
        data = next((detail.data for detail in design.details if detail.eval == self.sheet.info.name), {})
        return data.get("guessing", {}).get(self.group, {}).get(metric)

    def _members(self, sheet: Sheet) -> np.ndarray:
        return np.array([self.group in (None, sheet.info.groups.get(item)) for item in sheet.items])


def task_sheets(scores: Scores) -> list[Sheet]:
    return [sheet for sheet in scores.main_sheets() if sheet.info.kind == "task" and sheet.whole_stages()]


def rungs_of(sheet: Sheet) -> list[Rung]:
    groups = dict.fromkeys(sheet.info.groups.values())
    return [Rung(sheet, group) for group in sorted(groups, key=grade_order)]


def ladder_of(sheets: Sequence[Sheet]) -> list[Rung]:
    """The first eval's groups, and those of each later eval at the same stages that has only new ones."""
    ladder: list[Rung] = []
    for sheet in sheets:
        repeats = {rung.group for rung in ladder} & set(sheet.info.groups.values())
        if not ladder or (not repeats and sheet.whole_stages() == ladder[0].sheet.whole_stages()):
            ladder += rungs_of(sheet)
    return sorted(ladder, key=lambda rung: grade_order(rung.group or ""))
