"""Sets one threshold so that the Clopper-Pearson bound on the leak meets a limit.

Everything but the last stage's threshold is frozen first, so the candidate cascades are nested. They
are tested from the strictest on, stopping at the first that fails. Such a fixed sequence needs no
correction for the number of tests, and it comes down to an order statistic of the scores.

The bound is exact for held-out scores. Cross-fitted scores are not independent, and come from other models
than the final one, so their bound is approximate. benchmarks/filter_coverage.py measures how often it holds.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import betaincinv

CONFIDENCE = 0.95
_CALIBRATION_SHARE = 0.45
# Scores move in their last digits with the machine and the batch. With this margin, a tie is always dropped.
_TIE_MARGIN = 1e-4


def leak_bound(leaked: int, documents: int, confidence: float = CONFIDENCE) -> float:
    """The one-sided upper confidence bound on a rate."""
    return 1.0 if leaked >= documents else float(betaincinv(leaked + 1, documents - leaked, confidence))


def describe_bound(summary: Mapping[str, Any]) -> str:
    """What a filter promises, from the summary of its fit."""
    claim = f"on documents drawn like the labelled ones, the leak is at most {summary['leak_bound']:.2%}"
    count = f"{summary['calibration_leaked']:,} of {summary['calibration']:,}"
    if not summary.get("cross_fitted"):
        return f"{claim} with 95% confidence ({count} held-out documents got through)."
    return (
        f"{claim} with about 95% confidence ({count} beyond-scope documents got through models that were "
        "fitted without them). Such a cross-fitted bound is checked by simulation, and is not exact."
    )


def exact_interval(count: int, total: int) -> tuple[float, float]:
    """The two-sided Clopper-Pearson interval of a rate."""
    each_side = (1 + CONFIDENCE) / 2
    return 1 - leak_bound(total - count, total, each_side), leak_bound(count, total, each_side)


def documents_needed(max_leak: float) -> int:
    """How many documents beyond the scope it takes to meet the limit when none of them leaks."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_leak))


def allowed_leaks(documents: int, max_leak: float) -> int:
    """The most leaks among so many documents that still meet the limit, or -1 if even none is too many."""
    leaks = np.arange(documents)
    return int((betaincinv(leaks + 1, documents - leaks, CONFIDENCE) <= max_leak).sum()) - 1


def calibration_size(available: int, max_leak: float) -> int:
    """How many of the documents beyond the scope to hold out. It depends on no score."""
    size = max(int(available * _CALIBRATION_SHARE), documents_needed(max_leak))
    leaks = allowed_leaks(size, max_leak)
    # Held-out documents that do not allow one more leak only tighten the threshold, so they go to training.
    while leak_bound(leaks, size - 1) <= max_leak:
        size -= 1
    return size


def calibrated_threshold(scores: np.ndarray, max_leak: float) -> float:
    """The highest score to keep, given those of documents beyond the scope (infinite if already dropped)."""
    leaks = allowed_leaks(len(scores), max_leak)
    return -math.inf if leaks < 0 else float(np.sort(scores)[leaks]) - _TIE_MARGIN
