"""How far each run has come at each step of a stage, and where it reaches a level."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from forklab.stats.records import StageRun


@dataclass(frozen=True)
class ProgressCurve:
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Crossings:
    """Where runs reach one level of progress. Those that start beyond it or never reach it are left out."""

    level: float | None = None
    steps: dict[tuple[str, int], float] = field(default_factory=dict)  # By arm and seed.
    missed: tuple[tuple[str, int], ...] = ()
    problem: str = ""  # Why there is no level.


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
    """With no `level`, it takes the furthest that every run reaches.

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
