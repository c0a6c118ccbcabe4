"""What is concluded from a fit, with the names of its sources and evals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from forklab.stats.mixture.best import Hold, best_mix
from forklab.stats.mixture.fit import GOAL, MixFit, Predicted, normalised, predict, predict_change
from forklab.stats.mixture.propose import rounded

_CURVE_POINTS = 8  # on each side of the reference mix
HoldState = Literal["held", "broken", "undecided"]


@dataclass(frozen=True)
class Mixture:
    """`mixture` in results.json. With no mix to recommend, the weights and the prediction are None."""

    weights: dict[str, float] | None
    predicted: float | None  # the goal, with a 95% interval for one new run
    low: float | None
    high: float | None
    held_out_spearman: float | None
    trusted: bool
    doubts: tuple[str, ...]
    confirmed: str | None = None  # The contrast in which a search's best mix met the control on fresh seeds.
    beats_control: bool = False  # Whether that contrast shows a gain, with every hold kept.
    holds: dict[str, HoldState] = field(default_factory=dict)  # By eval, on those fresh seeds.


@dataclass(frozen=True)
class MixFindings:
    fit: MixFit
    sources: tuple[str, ...]
    evals: tuple[str, ...]
    reference: np.ndarray  # the mix from which changes are measured
    reference_name: str
    best: np.ndarray | None
    mixture: Mixture
    signs: tuple[int, ...]  # For each eval, 1 if higher is better, -1 if lower is, and 0 if that is unknown.


@dataclass(frozen=True)
class SourceCurve:
    """The change from the reference mix as one source's share moves, and the others keep their ratios."""

    source: str
    shares: np.ndarray  # rising
    change: Predicted


def conclude(
    fit: MixFit,
    sources: Sequence[str],
    evals: Sequence[str],
    control: np.ndarray | None = None,
    holds: Sequence[Hold] = (),
    upper: np.ndarray | None = None,
) -> MixFindings:
    if (best := best_mix(fit, control, holds, upper)) is not None:
        best = rounded(best, upper, fit.shares.max(axis=0))[0]
    return findings_at(fit, sources, evals, best, control)


def findings_at(
    fit: MixFit,
    sources: Sequence[str],
    evals: Sequence[str],
    best: np.ndarray | None,
    control: np.ndarray | None,
) -> MixFindings:
    check = fit.checks[GOAL]
    mixture = Mixture(None, None, None, None, check.spearman, check.trusted, check.doubts)
    if best is not None:
        found = predict(fit, best)
        value, low, high = (float(part[0, GOAL]) for part in (found.value, found.low, found.high))
        weights = dict(zip(sources, best.tolist(), strict=True))
        mixture = Mixture(weights, value, low, high, check.spearman, True, ())
    reference = fit.shares.mean(axis=0) if control is None else normalised(control)[0]
    name = "the runs' average mix" if control is None else "the control"
    signs = tuple(int(fit.sign * np.sign(weight)) for weight in fit.goal)
    return MixFindings(fit, tuple(sources), tuple(evals), reference, name, best, mixture, signs)


def varied(fit: MixFit) -> np.ndarray:
    """Whether each source's share varies by more than the rounding of a table would make it."""
    return np.ptp(fit.shares, axis=0) > 0.02 * np.minimum(fit.shares.max(axis=0), 1 - fit.shares.min(axis=0))


def source_curves(found: MixFindings) -> list[SourceCurve]:
    """Each curve runs from the least share that was tried to the 90th percentile, past which runs are few."""
    curves = []
    for at in np.flatnonzero(varied(found.fit)):
        tried, now = found.fit.shares[:, at], found.reference[at]
        most = np.quantile(tried, 0.9)
        ends = min(tried.min(), now), now, max(most if most > 1.02 * now else tried.max(), now)
        # The points crowd towards zero, where a score is steepest.
        shares = np.interp(np.linspace(0, 2, 2 * _CURVE_POINTS + 1), range(3), np.sqrt(ends)) ** 2
        others = found.reference if now < 1 else found.fit.shares.mean(axis=0)
        mixes = np.outer(1 - shares, others / (1 - others[at]))
        mixes[:, at] = shares
        curves.append(
            SourceCurve(found.sources[at], shares, predict_change(found.fit, mixes, found.reference))
        )
    return curves
