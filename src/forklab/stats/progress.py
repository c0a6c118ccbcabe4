"""Scores within a stage: averaged over its last checkpoints, or read where runs have come equally far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean, median

import numpy as np

from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.lineage import split_step
from forklab.stats.records import Cell, Design, StageRun
from forklab.stats.scores import Crossings, Scores, ScoreTable, Tables
from forklab.stats.terms import Term
from forklab.study.contrasts import StagePoint, parse_point
from forklab.wording import counted, number, some


@dataclass(frozen=True)
class ProgressCurve:
    steps: np.ndarray
    values: np.ndarray


def logged_curve(run: StageRun, name: str) -> ProgressCurve | None:
    """A quantity in a run's training log, by the number of updates that the model had had."""
    if not run.log or any(name not in entry for entry in run.log):
        return None
    ends = np.array([entry["step"] for entry in run.log])
    # An entry is a mean over the steps since the previous one, and each step logs before it updates.
    steps = (np.append(0, ends[:-1]) + ends - 1) / 2
    return ProgressCurve(steps, np.array([entry[name] for entry in run.log]))


def crossings(
    curves: Mapping[tuple[str, int], ProgressCurve], level: float | None, smooth: bool
) -> Crossings:
    """Where each run reaches `level`, which by default is the furthest that every run reaches.

    Each entry of a training log comes from another batch, so one lucky batch would pass the level early.
    `smooth` reads the least-squares monotone fit instead.
    """
    # Single entries are noisy, so the two halves of the curves say whether progress rises or falls.
    halves = [np.array_split(curve.values, 2) for curve in curves.values()]
    way = 1 if sum(late.mean() - early.mean() for early, late in halves) >= 0 else -1
    rising = {run: way * curve.values for run, curve in curves.items()}
    if smooth:
        from scipy.optimize import isotonic_regression

        rising = {run: isotonic_regression(values).x for run, values in rising.items()}
    goal = min(values.max() for values in rising.values()) if level is None else way * level
    if level is None and goal <= max(values[0] for values in rising.values()):
        # A match at the start would call any two arms equivalent.
        return Crossings(problem="some run never gets beyond where another starts, so they share no level")
    steps = {}
    for run, values in rising.items():
        if values[0] <= goal <= values.max():
            first = int(np.argmax(values >= goal))
            around = slice(max(first - 1, 0), first + 1)
            steps[run] = float(np.interp(goal, values[around], curves[run].steps[around]))
    return Crossings(float(way * goal), steps, tuple(run for run in curves if run not in steps))


def with_points(design: Design, scores: Scores) -> Scores:
    lengths = stage_lengths(design)
    derived: dict[tuple[str, str], dict[Cell, np.ndarray]] = {key: {} for key in scores.tables}
    matched = {}
    for name, arms in _named_points(design, scores).items():
        point = parse_point(name)
        if point.progress:
            matched[name] = _match(design, scores, point, arms)
        for key, table in scores.tables.items():
            for arm in arms:
                by_step = checkpoints(table, arm, point.stage, length := lengths.get((arm, point.stage)))
                if point.progress:
                    values = _interpolate(table, by_step, scores.seeds, arm, matched[name])
                elif point.last:
                    values = _mean_of_last(table, by_step, (arm, point.stage), length, point.last)
                else:  # A step that is a snapshot in one arm may be the end of a shorter stage in another.
                    values = table.cells[by_step[point.step]] if point.step in by_step else None
                if values is not None:
                    derived[key][arm, name] = values
    tables = {key: replace(table, derived=derived[key]) for key, table in scores.tables.items()}
    return replace(scores, tables=tables, matched=matched)


def stage_lengths(design: Design) -> dict[Cell, int]:
    """The steps of each arm's stages."""
    return {(r.arm, r.stage): r.training.steps for r in design.runs if r.training and r.training.steps}


def checkpoints(table: ScoreTable, arm: str, stage: str, length: int | None) -> dict[int, Cell]:
    """An arm's measured checkpoints of a stage, in the order of their steps."""
    found: dict[int, Cell] = {}
    for cell in (cell for cell in table.cells if cell[0] == arm):
        name, step = split_step(cell[1])
        if name == stage and (step := length if step is None else step) is not None:
            found.setdefault(step, cell)
    return dict(sorted(found.items()))


def _named_points(design: Design, scores: Scores) -> dict[str, list[str]]:
    """Each point within a stage that a contrast names, with the arms that are compared there."""
    whole = {stage for table in scores.tables.values() for stage in table.whole_stages()}
    named: dict[str, dict[str, None]] = {}
    for contrast in contrasts_of(design).values():
        for name in contrast.stages():
            if name not in whole and parse_point(name).stage != name:
                arms = (each for arm, other in contrast.pairs(design) for each in (arm.name, other) if each)
                named.setdefault(name, {}).update(dict.fromkeys(arms))
    return {name: list(arms) for name, arms in named.items()}


def _mean_of_last(
    table: ScoreTable, by_step: dict[int, Cell], end: Cell, length: int | None, count: int
) -> np.ndarray | None:
    # Step 0 is the checkpoint that the stage started from, and no product of it.
    cells = [*(cell for step, cell in by_step.items() if 0 < step < (length or inf)), end][-count:]
    if end not in table.cells or len(cells) < count:
        return None
    return np.mean([table.cells[cell] for cell in cells], axis=0)


def _match(design: Design, scores: Scores, point: StagePoint, arms: list[str]) -> Crossings:
    if curves := progress_curves(design, scores, point, arms):
        return crossings(curves, point.level, smooth=bool(point.logged))
    return Crossings(problem=f"there are no records of {point.progress} during {point.stage}")


def progress_curves(
    design: Design, scores: Scores, point: StagePoint, arms: list[str]
) -> dict[tuple[str, int], ProgressCurve]:
    """Each run's progress, by arm and seed. A run whose curve has a gap is left out."""
    lengths = stage_lengths(design)
    curves: dict[tuple[str, int], ProgressCurve | None] = {}
    if point.logged:
        runs = (run for run in design.runs if run.stage == point.stage and run.arm in arms)
        curves = {(run.arm, run.seed): logged_curve(run, point.logged) for run in runs}
    elif table := _progress_table(scores, point):
        for arm in arms:
            by_step = checkpoints(table, arm, point.stage, lengths.get((arm, point.stage)))
            means = np.array([table.seed_means(cell) for cell in by_step.values()], float)
            for seed, values in zip(scores.seeds, means.T, strict=False):
                curves[arm, seed] = ProgressCurve(np.array(list(by_step)), values)
    return {
        run: curve
        for run, curve in curves.items()
        if curve and len(curve.steps) > 1 and np.isfinite(curve.values).all()
    }


def _progress_table(scores: Scores, point: StagePoint) -> ScoreTable | None:
    name, metric = point.eval_and_metric()
    tables = (table for table in scores.tables.values() if table.info.name == name)
    return next((table for table in tables if table.metric == (metric or table.info.metric)), None)


def _interpolate(
    table: ScoreTable, by_step: dict[int, Cell], seeds: tuple[int, ...], arm: str, found: Crossings
) -> np.ndarray | None:
    """Each item's score on the straight line between the checkpoints on either side of the crossing."""
    if len(by_step) < 2:
        return None
    steps, cells = list(by_step), list(by_step.values())
    values = np.full((len(seeds), len(table.items)), np.nan)
    for row, seed in enumerate(seeds):
        step = found.steps.get((arm, seed))
        if step is not None and steps[0] <= step <= steps[-1]:
            place = float(np.interp(step, steps, range(len(steps))))
            before, after = (table.cells[cells[int(at)]][row] for at in (np.floor(place), np.ceil(place)))
            values[row] = before + place % 1 * (after - before)
    return values


def why_unmatched(scores: Scores, stages: Sequence[str], term: Term) -> str:
    """For a term with no estimate: the reason, if it is that the runs reach no common level of progress."""
    for name in (name for name in stages if name in scores.matched):
        if problem := scores.matched[name].problem or _missed(scores, name, term):
            return problem
    return ""


def progress_notes(
    scores: Scores, stages: Sequence[str], term: Term, tables: Tables, seeds: Sequence[int]
) -> tuple[list[str], list[str]]:
    """The caveats and the notes on where a term at matched progress was read."""
    caveats, notes = [], []
    for name in (name for name in reversed(stages) if name in scores.matched):
        found, point, goal = scores.matched[name], parse_point(name), _goal(scores, name)
        arms = [arm for arm, stage in term.weights if stage == name]
        steps = {arm: [found.steps[arm, s] for s in seeds if (arm, s) in found.steps] for arm in arms}
        where = some(f"{fmean(reached):.1f} in {arm}" for arm, reached in steps.items())
        notes.append(f"Scores are read where {goal}, on average at step {where}.")
        if missed := _missed(scores, name, term):
            caveats.append(missed)
        early = [
            arm
            for arm in arms
            for table in tables
            if median(steps[arm]) < min(filter(None, checkpoints(table, arm, point.stage, None)), default=inf)
        ]
        if early:
            caveats.append(
                f"in {some(early)} {goal} before the first measured checkpoint, so lower the eval's `every`"
            )
    return caveats, notes


def _goal(scores: Scores, name: str) -> str:
    return f"{parse_point(name).progress} passes {number(scores.matched[name].level)}"


def _missed(scores: Scores, name: str, term: Term) -> str:
    runs = [f"{arm} seed {seed}" for arm, seed in scores.matched[name].missed if (arm, name) in term.weights]
    if not runs:
        return ""
    return f"there is no step at which {_goal(scores, name)} in {counted(len(runs), 'run')} ({some(runs, 3)})"
