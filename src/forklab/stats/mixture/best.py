"""The best mix that the runs support."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy  # Its modules load on first use, so a report with no fit does not wait for them.

from forklab.stats.mixture.fit import GOAL, MixFit, normalised, one_thread, predict_change

_STARTS = 3
_SLACK = 1e-4  # The optimiser aims this far inside each constraint, since it meets them only roughly.


@dataclass(frozen=True)
class Hold:
    """An eval that may be worse than under the control mix by at most `margin`."""

    eval: int  # its column
    margin: float
    lower: bool  # whether a lower score is better


def best_mix(
    fit: MixFit,
    control: np.ndarray | None = None,
    holds: Sequence[Hold] = (),
    upper: np.ndarray | None = None,
) -> np.ndarray | None:
    """The shares to recommend, or None if the fit is not trusted or no mix meets the constraints.

    `upper` bounds each share. Holds are against `control`, which is the answer if nothing beats it.
    """
    return optimise_mix(fit, control, holds, upper) if fit.trusted else None


@one_thread
def optimise_mix(
    fit: MixFit, control: np.ndarray | None, holds: Sequence[Hold], upper: np.ndarray | None
) -> np.ndarray | None:
    """As `best_mix`, but for any fit.

    An optimiser seeks out a fit's errors, so the goal and each hold count as one standard error worse than
    predicted. Each share stays within the range that was tried, and the mix stays within the ellipsoid of
    the runs, which keeps together any sources that were only ever varied together.
    """
    if holds and control is None:
        raise ValueError("A hold needs a control mix.")
    against = fit.shares.mean(axis=0) if control is None else normalised(control)[0]
    known = np.vstack([against, np.unique(fit.shares, axis=0)])
    low, high = known.min(axis=0), np.minimum(known.max(axis=0), 1 if upper is None else upper)
    low = np.minimum(low, high)
    if high.sum() < 1 - 1e-9:
        return None
    columns = [GOAL, *(hold.eval for hold in holds)]
    signs = np.array([fit.sign, *(-1 if hold.lower else 1 for hold in holds)])
    margins = np.array([0, *(hold.margin for hold in holds)])
    spreads = np.array([fit.checks[column].spread or 1 for column in columns])

    def assess(mixes: np.ndarray) -> np.ndarray:
        """For each mix, its gain and then the room left in each constraint."""
        change = predict_change(fit, mixes, against)
        cautious = signs * change.value[:, columns] - (change.high - change.value)[:, columns] / 2
        return np.column_stack([(cautious + margins) / spreads, 1 - _remoteness(known, mixes)])

    @lru_cache(maxsize=4)
    def value(roots: tuple[float, ...]) -> np.ndarray:
        return assess(normalised(np.square(roots)))[0]

    @lru_cache(maxsize=4)
    def slopes(roots: tuple[float, ...]) -> np.ndarray:
        nudged = np.array(roots) + 1e-6 * np.eye(len(roots))
        return (assess(normalised(nudged**2)) - value(roots)).T / 1e-6

    def climb(start: np.ndarray) -> np.ndarray:
        """Works on the square roots of the shares, since a score is steepest where a share is near zero."""
        room = {"fun": lambda x: value(tuple(x))[1:] - _SLACK, "jac": lambda x: slopes(tuple(x))[1:]}
        whole = {"fun": lambda x: x @ x - 1, "jac": lambda x: 2 * x}
        found = scipy.optimize.minimize(
            lambda x: -value(tuple(x))[0],
            np.sqrt(start),
            jac=lambda x: -slopes(tuple(x))[0],
            method="SLSQP",
            bounds=scipy.optimize.Bounds(np.sqrt(low), np.sqrt(high)),
            constraints=[{"type": "ineq", **room}, {"type": "eq", **whole}],
            options={"maxiter": 60, "ftol": 1e-5},
        )
        return found.x**2

    def ranked(mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mixes from best to worst, and whether each meets the constraints."""
        table = assess(mixes)
        shortfall = np.maximum(-table[:, 1:] - 1e-9, 0).sum(axis=1)
        order = np.lexsort([-table[:, 0], shortfall])
        return mixes[order], shortfall[order] == 0

    tried, _ = ranked(capped(known, high))
    # The first start is inside the simplex, where no share is stuck at zero.
    starts = [capped(known.mean(axis=0), high)[0], *tried[: _STARTS - 1]]
    mixes, allowed = ranked(np.vstack([tried[0], capped(np.array([climb(start) for start in starts]), high)]))
    return mixes[0] if allowed[0] else None


def capped(mixes: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Cuts each share to its bound, and deals what was cut to the other sources in proportion."""
    mixes = normalised(mixes)
    full = np.zeros(mixes.shape, bool)
    while (over := mixes > upper).any():
        full |= over
        rest = np.where(full, 0, mixes + 1e-12)  # Sources at zero take the rest if no other can.
        left = np.maximum(1 - (full * upper).sum(axis=1, keepdims=True), 0)
        mixes = np.where(full, upper, left * rest / np.maximum(rest.sum(axis=1, keepdims=True), 1e-300))
    return mixes


def _remoteness(known: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """Each mix's squared Mahalanobis distance from the known mixes, as a share of the largest of theirs."""
    centre, covariance = known.mean(axis=0), np.cov(known.T)
    # The ridge lets a mix stray a little in a direction in which no run varied.
    precision = np.linalg.inv(covariance + 1e-4 * np.trace(covariance) * np.eye(len(centre)) / len(centre))
    distances = [((rows - centre) @ precision * (rows - centre)).sum(axis=1) for rows in (mixes, known)]
    return distances[0] / distances[1].max()
