"""Holm's adjustment, Cohen's kappa, and the unpaired tests that papers report.

Every report has the unpaired tests. They take their distributions from scipy.special, because importing
scipy.stats would add about a third to the time of a cached run.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import special


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


@cache
def dunnett_tail(alpha: float, rivals: int) -> float:
    """The one-sided level of each of so many tests against one arm, such that any errs with chance alpha."""
    own_noise, weights = np.polynomial.hermite_e.hermegauss(60)
    bounds = np.linspace(0, 8, 801)
    held = special.ndtr(np.sqrt(2) * bounds[:, None] + own_noise) ** rivals @ weights / weights.sum()
    return float(special.ndtr(-np.interp(1 - alpha, held, bounds)))


def welch_df(variances: Sequence[float], dfs: Sequence[float]) -> float:
    """Satterthwaite's degrees of freedom for a sum of variances."""
    spread = sum(variance**2 / max(df, 1) for variance, df in zip(variances, dfs, strict=True))
    return sum(variances) ** 2 / spread if spread else 0.0


def welch(first: Sequence[float], second: Sequence[float]) -> float | None:
    """The p of Welch's t test, or None where it is undefined."""
    if min(len(first), len(second)) < 2 or _constant(first, second):
        return None
    a, b = (np.var(sample, ddof=1) / len(sample) for sample in (first, second))
    df = welch_df([float(a), float(b)], [len(first) - 1, len(second) - 1])
    return float(2 * special.stdtr(df, -abs(np.mean(first) - np.mean(second)) / np.sqrt(a + b)))


def anova(samples: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """F and p of a one-way analysis of variance, or None where it is undefined."""
    between_df, within_df = len(samples) - 1, sum(len(sample) - 1 for sample in samples)
    if between_df < 1 or within_df < 1 or _constant(*samples):
        return None
    grand_mean = np.concatenate(samples).mean()
    between = sum(len(sample) * (np.mean(sample) - grand_mean) ** 2 for sample in samples)
    within = sum(len(sample) * np.var(sample) for sample in samples)
    f = float((between / between_df) / (within / within_df))
    return f, float(special.fdtrc(between_df, within_df, f))


def cohen_kappa(first: np.ndarray, second: np.ndarray) -> float | None:
    """Agreement beyond chance. It is undefined (None) if all the verdicts of both sides are the same."""
    from sklearn.metrics import cohen_kappa_score

    return float(cohen_kappa_score(first, second)) if len(np.union1d(first, second)) > 1 else None


def _constant(*samples: Sequence[float]) -> bool:
    return all(np.ptp(sample) <= 1e-12 * np.abs(sample).max() for sample in samples)
