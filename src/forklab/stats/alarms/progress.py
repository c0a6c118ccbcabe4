"""The alarm for arms that an update moved by different amounts."""

from collections.abc import Iterator

import numpy as np

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.interval import crossed_interval
from forklab.stats.lineage import arm_named, stage_class
from forklab.stats.progress import logged_curve
from forklab.stats.records import StageRun
from forklab.stats.scores import measure
from forklab.stats.terms import cell_weights
from forklab.stats.verdicts import ALPHA, ContrastResult
from forklab.study.contrasts import LOGGED, parse_point
from forklab.wording import number, some

FAR_APART = 0.25  # As a share of the larger of two arms' progress.
LAST_SHARE = 0.2  # Of a training log, whose mean says where a run ended.

# What a contrast calls the measure, the arm's and the other's progress, and the p value of their gap.
_Gap = tuple[str, float, float, float | None]


def unequal_progress(evidence: Evidence) -> Iterator[Alarm]:
    rows = [row for row in evidence.contrasts if len(row.stages) == 2 and row.against and not row.per]
    rows = [row for row in rows if row.interval]
    ends = {(row.arm, row.against, row.stages[1]): (row, parse_point(row.stages[1])) for row in rows}
    answered = {(row.arm, row.against, end.stage) for row, end in ends.values() if end.progress}
    runs = {(run.arm, run.seed, run.stage): run for run in evidence.design.runs}
    found, points = [], []
    for row, end in ends.values():
        if (row.arm, row.against, end.stage) in answered:
            continue
        for name, own, other, p in [*_logged_gap(evidence, runs, row), *_distance_gaps(evidence, row)]:
            if p is not None and p < ALPHA and abs(own - other) > FAR_APART * max(abs(own), abs(other)):
                moved = f"{number(own)} in {row.arm} but by {number(other)} in {row.against}"
                found.append(f"in {end.stage}, {name} moved by {moved}")
                points.append(f"{end.stage}@{name}={'LEVEL' if evidence.design.looks else 'auto'}")
    if found:
        yield Alarm(
            "unequal_progress",
            f"An update took the arms unequally far: {some(found, 3, '; ')}.",
            "An arm may keep more only because it moved less. Run the evals during the stage with `every`, "
            f"and add the same contrast with `to: {points[0]}`.",
        )


def _logged_gap(
    evidence: Evidence, runs: dict[tuple[str, int, str], StageRun], row: ContrastResult
) -> Iterator[_Gap]:
    end, arms = parse_point(row.stages[1]), (row.arm, str(row.against))
    name = stage_class(arm_named(evidence.design, row.arm), end.stage).progress_log
    gains = [
        [_gain(runs.get((arm, seed, end.stage)), name, end.step) for arm in arms] for seed in row.per_seed
    ]
    if name and (paired := [pair for pair in gains if np.isfinite(pair).all()]):
        own, other = np.array(paired).T
        yield LOGGED + name, own.mean(), other.mean(), crossed_interval([(own - other)[:, None]]).p


def _gain(run: StageRun | None, name: str, stop: int | None) -> float:
    if not (curve := run and logged_curve(run, name)):
        return np.nan
    values = curve.values if stop is None else curve.values[curve.steps <= stop]
    return values[-max(1, round(LAST_SHARE * len(values))) :].mean() - values[0] if len(values) else np.nan


def _distance_gaps(evidence: Evidence, row: ContrastResult) -> Iterator[_Gap]:
    end = row.stages[1]
    for table in (table for table in evidence.scores.main_tables() if table.info.kind_class.is_distance):
        found = measure(evidence.scores, [table], cell_weights(row.arm, row.against, [end]))
        if found.interval and found.means and len(found.seeds) > 1:
            own, other = (found.means[str(arm), end].mean() for arm in (row.arm, row.against))
            yield table.info.name, own, other, found.interval.p
