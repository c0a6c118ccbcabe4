"""Measures a filter on labelled documents: what it keeps, what it leaks, and what each stage costs."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from forklab.curate.calibration import exact_interval, leak_bound
from forklab.curate.filter import Filter
from forklab.curate.inputs import Labelled, fingerprints
from forklab.errors import InputError

_EXAMPLES, _EXCERPT, _CURVE_POINTS = 3, 600, 200


@dataclass(frozen=True)
class Rate:
    """A proportion with its two-sided 95% Clopper-Pearson interval. They are None if `total` is 0."""

    count: int
    total: int
    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class StageCost:
    stage: str
    threshold: float
    in_scope_dropped: Rate
    in_scope_characters: float | None  # the share of all in-scope characters that this stage drops
    beyond_dropped: Rate


@dataclass(frozen=True)
class Mistake:
    text: str
    grade: str | None
    stage: str | None  # the stage that dropped an in-scope document, or None for a leak


@dataclass(frozen=True)
class Audit:
    recall: Rate
    leak: Rate
    leak_bound: float | None  # the one-sided 95% bound that these documents give
    recall_by_characters: float | None
    stages: list[StageCost]
    grades: dict[str, Rate]
    curve: list[tuple[float, float]]  # (leak, recall) at each threshold of the last stage
    lost: list[Mistake]
    leaked: list[Mistake]
    seen_in_fit: int
    warnings: list[str]
    fit: dict[str, Any]


def audit_filter(cascade: Filter, documents: Sequence[Labelled]) -> Audit:
    if not documents:
        raise InputError("There are no documents to audit the filter on.")
    scores = cascade.scores([document.text for document in documents])
    reasons = np.array(cascade.reasons_from(scores), object)
    kept = np.array([reason is None for reason in reasons])
    inside = np.array([document.in_scope for document in documents], bool)
    sizes = np.array([len(document.text) for document in documents]) * inside

    def character_share(chosen: np.ndarray) -> float | None:
        return float(sizes[chosen].sum() / sizes.sum()) if sizes.any() else None

    def examples(chosen: np.ndarray, most: int) -> list[Mistake]:
        # The examples are spread evenly through the file, because its first rows may all be alike.
        rows = np.flatnonzero(chosen).tolist()
        rows = rows[:: max(len(rows) // most, 1)][:most]
        return [Mistake(_excerpt(documents[row].text), documents[row].grade, reasons[row]) for row in rows]

    stages, lost = [], []
    for stage, threshold in cascade.thresholds.items():
        dropped = reasons == stage
        in_scope, beyond = _rate(dropped[inside]), _rate(dropped[~inside])
        stages.append(StageCost(stage, threshold, in_scope, character_share(dropped), beyond))
        lost += examples(inside & dropped, _EXAMPLES)
    grades = np.array([document.grade for document in documents], object)
    grade_names = sorted(set(grades) - {None}, key=_grade_order)
    leak, hashes = _rate(kept[~inside]), fingerprints(documents)
    seen = int(np.isin(hashes, cascade.seen).sum())
    repeats = len(hashes) - len(np.unique(hashes))
    return Audit(
        recall=_rate(kept[inside]),
        leak=leak,
        leak_bound=leak_bound(leak.count, leak.total) if leak.total else None,
        recall_by_characters=character_share(kept),
        stages=stages,
        grades={grade: _rate(kept[grades == grade]) for grade in grade_names},
        curve=_curve(cascade.last_scores(scores), inside),
        lost=lost,
        leaked=examples(kept & ~inside, 3 * _EXAMPLES),
        seen_in_fit=seen,
        warnings=_warnings(documents, seen, repeats, leak, cascade.summary["max_leak"]),
        fit=dict(cascade.summary),
    )


def audit_json(audit: Audit) -> dict[str, Any]:
    """The audit as JSON, in which `recall` and `leak` are plain fractions, or null where unknown."""
    headline: dict[str, Any] = {"format": 1}
    for name, rate in (("recall", audit.recall), ("leak", audit.leak)):
        headline |= {name: rate.value, f"{name}_low": rate.low, f"{name}_high": rate.high}
    headline |= {"in_scope": audit.recall.total, "in_scope_kept": audit.recall.count}
    headline |= {"beyond": audit.leak.total, "beyond_kept": audit.leak.count}
    return headline | {key: value for key, value in asdict(audit).items() if key not in headline}


def describe(rate: Rate) -> str:
    if rate.value is None:
        return "unknown (no such documents)"
    interval = f"95% interval {rate.low:.1%} to {rate.high:.1%}"
    return f"{rate.value:.1%} ({interval}; {rate.count:,} of {rate.total:,})"


def _rate(hits: np.ndarray) -> Rate:
    count, total = int(hits.sum()), len(hits)
    if not total:
        return Rate(0, 0, None, None, None)
    return Rate(count, total, count / total, *exact_interval(count, total))


def _curve(scores: np.ndarray, inside: np.ndarray) -> list[tuple[float, float]]:
    if inside.all() or not inside.any():
        return []
    thresholds = np.unique(np.append(scores[np.isfinite(scores)], -np.inf))
    thresholds = thresholds[np.unique(np.linspace(0, len(thresholds) - 1, _CURVE_POINTS).round().astype(int))]
    leak = np.searchsorted(np.sort(scores[~inside]), thresholds, "right") / (~inside).sum()
    recall = np.searchsorted(np.sort(scores[inside]), thresholds, "right") / inside.sum()
    return list(zip(leak.tolist(), recall.tolist(), strict=True))


def _warnings(
    documents: Sequence[Labelled], seen: int, repeats: int, leak: Rate, max_leak: float
) -> list[str]:
    notes = []
    if seen:
        notes.append(
            f"The filter was fitted on {seen:,} of these {len(documents):,} documents, so its figures look "
            "better than they are. Audit it on documents that it has not seen."
        )
    if leak.low is not None and leak.low > max_leak:
        notes.append(
            f"The leak is above the limit of {100 * max_leak:g}%. A bound holds only for documents like "
            "those that the filter was fitted on: fit it on a random sample of this corpus."
        )
    if (repeated := repeats / len(documents)) > 0.01:
        notes.append(f"{repeated:.0%} of the documents are copies, so the intervals are too narrow.")
    if modelled := sum(document.model_labelled for document in documents):
        notes.append(
            f"{modelled:,} documents are model-labelled. The rates measure agreement with that model, on the "
            "clear cases in which its answers were unanimous."
        )
    if leak.total in (0, len(documents)):
        missing = "beyond the scope, so the leak" if leak.total == 0 else "in scope, so recall"
        notes.append(f"No document is {missing} is unknown.")
    return notes


def _grade_order(grade: str) -> tuple[float, str]:
    """Sorts K as 0, numbered grades by their number, and other names last."""
    if number := re.match(r"-?\d+(\.\d+)?", grade):
        return float(number[0]), grade
    return (0 if grade.upper() == "K" else np.inf), grade


def _excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT else text[:_EXCERPT] + "…"
