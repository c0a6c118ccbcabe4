"""The Erosion instrument's alarms. They stay silent unless a contrast spans an update."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.contrasts.unpaired import compare
from forklab.stats.erosion import asks_about_erosion, relative_dose
from forklab.stats.interval import crossed_interval
from forklab.stats.lineage import arm_named, paired_runs, places, stage_class
from forklab.stats.progress import logged_curve
from forklab.stats.records import StageRun
from forklab.stats.scores import ScoreTable, measure
from forklab.stats.terms import cell_weights
from forklab.stats.verdicts import ALPHA, ContrastResult
from forklab.stats.worst_case import MATCH_MARGIN
from forklab.study.contrasts import LOGGED, parse_point
from forklab.wording import amount, code, number, percent, some

LOW_DOSE = 0.001
JUDGES_APART = 0.05
FAR_APART = 0.25  # A gap in progress, as a share of the further arm's progress.
LAST_SHARE = 0.2  # The mean of this last part of a training log says where a run ended.
# What a contrast calls the measure, what a sentence calls it, both arms' progress, and their gap's p value.
_Gap = tuple[str, str, float, float, float | None]


def low_doses(evidence: Evidence) -> Iterator[Alarm]:
    low: dict[str, dict[str, float]] = defaultdict(dict)
    unknown = []
    for arm, run, _ in paired_runs(evidence.design) if asks_about_erosion(evidence.design) else ():
        if run.training and run.stage in places(arm) and stage_class(arm, run.stage).pretrains:
            dose = relative_dose(run.training)
            if run.training.earlier_tokens is None:
                unknown.append(run.stage)
            elif dose is not None and dose < 0.99 * LOW_DOSE:  # a budget of whole steps may fall just short
                low[run.stage][arm.name] = dose
    for stage, arms in low.items():
        shares = some((f"{percent(dose)} in {arm}" for arm, dose in arms.items()), 3)
        advice = (
            "The final-window paper found its effect at 0.1-1%, so a null result here does not contradict "
            "it. Lengthen the window or fork an earlier checkpoint."
        )
        yield Alarm("low_dose", f"As a share of earlier training, {stage} is only {shares}.", advice)
    if unknown:
        finding = f"The relative dose of {some(unknown)} is unknown, as the earlier tokens were not counted."
        advice = (
            "Give `tokens_seen` under `base` to compare it with the final-window paper's range of 0.1-1%."
        )
        yield Alarm("unknown_dose", finding, advice, primary=False)


def unmatched(evidence: Evidence) -> Iterator[Alarm]:
    matches = (row for row in evidence.contrasts if evidence.design.contrasts[row.name].tests_equivalence)
    margins = {(row.eval, row.stages[0]): row.margin for row in matches}
    found: dict[str, list[str]] = defaultdict(list)
    primary = set()
    for row, table in _across_updates(evidence):
        before = row.stages[0]
        gap = compare(evidence.scores, [table], cell_weights(row.arm, row.against, [before])).interval
        if row.against is None or gap is None:
            continue
        margin = margins.get((row.eval, before)) or (MATCH_MARGIN if row.rate else None)
        clear = gap.p is not None and gap.p < ALPHA
        # With few seeds even a wide gap is seldom significant, and it still spoils the comparison.
        if abs(gap.estimate) > (margin or 0) and (clear or (margin and abs(gap.estimate) > 2.5 * margin)):
            side = "above" if gap.estimate > 0 else "below"
            size = amount(abs(gap.estimate), row.rate)
            found[before].append(f"{row.arm} is {size} {side} {row.against} on {row.eval}")
            if _is_primary(evidence, row):
                primary.add(before)
    for stage, gaps in found.items():
        yield Alarm(
            "unmatched",
            f"The arms are not matched before the update: after {stage}, {some(gaps, 3, '; ')}.",
            "An arm that starts higher has more to lose. Compare the scores after the update as well. "
            f"If the arms were meant to start level, train {stage} until they do.",
            stage in primary,
        )


def judges_disagree(evidence: Evidence) -> Iterator[Alarm]:
    scores, found, primary = evidence.scores, [], False
    for row, table in _across_updates(evidence):
        judges = table.info.judges
        for metric in judges if row.metric in judges else ():
            other = scores.tables.get((row.eval, metric))
            if other is None or other is table:
                continue
            for arm, against in dict.fromkeys([(row.arm, None), (row.against, None), (row.arm, row.against)]):
                weights = cell_weights(arm or row.arm, against, row.stages)
                a, b = (measure(scores, [judged], weights).interval for judged in (table, other))
                if a and b and _materially_apart(a.estimate, b.estimate):
                    primary |= _is_primary(evidence, row)
                    found.append(
                        f"the {'protection' if against else 'erosion'} of {arm or row.arm} on {row.eval} is "
                        f"{amount(a.estimate, True)} by {judges[row.metric]} but "
                        f"{number(b.estimate, True)} by {judges[metric]}"
                    )
    if found:
        finding = f"A change of wording could explain the erosion: {some(found, 3, '; ')}."
        advice = "Read the items that flipped, and settle it with a stronger judge; nothing needs retraining."
        yield Alarm("judges_disagree", finding, advice, primary)


def _is_primary(evidence: Evidence, row: ContrastResult) -> bool:
    """Unlike `row.primary`, this holds for each benchmark within a primary mean as well."""
    return row.name in primary_contrasts(evidence.design)


def _materially_apart(a: float, b: float) -> bool:
    return abs(a - b) >= max(JUDGES_APART, 0.25 * max(abs(a), abs(b)))


def _across_updates(evidence: Evidence) -> Iterator[tuple[ContrastResult, ScoreTable]]:
    """The erosions and protections of single arms on single evals."""
    for row in evidence.contrasts:
        table = evidence.scores.tables.get((row.eval, row.metric))
        if len(row.stages) == 2 and table and row.interval and not row.per:
            yield row, table


def unequal_progress(evidence: Evidence) -> Iterator[Alarm]:
    """For arms that an update moved by different amounts."""
    rows = [row for row in evidence.contrasts if len(row.stages) == 2 and row.against and not row.per]
    rows = [row for row in rows if row.interval]
    ends = {(row.arm, row.against, row.stages[1]): (row, parse_point(row.stages[1])) for row in rows}
    answered = {(row.arm, row.against, end.stage) for row, end in ends.values() if end.progress}
    runs = {(run.arm, run.seed, run.stage): run for run in evidence.design.runs}
    found, stages, points, primary = [], [], [], False
    asked = {(row.arm, row.against, row.stages[1]) for row in rows if row.primary}
    for row, end in ends.values():
        if (row.arm, row.against, end.stage) in answered:
            continue
        for name, words, own, other, p in [*_logged_gap(evidence, runs, row), *_distance_gaps(evidence, row)]:
            if p is not None and p < ALPHA and abs(own - other) > FAR_APART * max(abs(own), abs(other)):
                primary |= (row.arm, row.against, row.stages[1]) in asked
                moved = f"{number(own)} in {code(row.arm)} but by {number(other)} in {code(str(row.against))}"
                found.append(f"{words or code(name)} moved by {moved}")
                stages.append(code(end.stage))
                points.append(f"{end.stage}@{name}={'LEVEL' if evidence.design.looks else 'auto'}")
    if found:
        yield Alarm(
            "unequal_progress",
            f"An arm may keep more only because {some(stages)} moved it less: {some(found, 3, '; ')}.",
            f"Run the evals during the stage with `every`, and add the same contrast with `to: {points[0]}`.",
            primary,
        )


def _logged_gap(
    evidence: Evidence, runs: dict[tuple[str, int, str], StageRun], row: ContrastResult
) -> Iterator[_Gap]:
    end, arms = parse_point(row.stages[1]), (row.arm, str(row.against))
    stage = stage_class(arm_named(evidence.design, row.arm), end.stage)
    name = stage.progress_log
    gains = [
        [_gain(runs.get((arm, seed, end.stage)), name, end.step) for arm in arms] for seed in row.per_seed
    ]
    if name and (paired := [pair for pair in gains if np.isfinite(pair).all()]):
        own, other = np.array(paired).T
        p = crossed_interval([(own - other)[:, None]]).p
        yield LOGGED + name, stage.progress_label, own.mean(), other.mean(), p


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
            yield table.info.name, "", own, other, found.interval.p
