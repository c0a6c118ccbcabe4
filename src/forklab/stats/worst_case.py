"""How far the gaps in the data, or a difference at the start, could have moved an estimate."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from forklab.stats.contrasts.unpaired import UnpairedEstimate, compare, seeds_of
from forklab.stats.faults import Fault, Question, measured_cell
from forklab.stats.interval import Interval
from forklab.stats.records import Cell
from forklab.stats.scores import ScoreTable
from forklab.wording import amount, counted, percent, some

MATCH_MARGIN = 0.02  # For rates, unless a `match` contrast declares a margin.
WIDE_GAP = 0.1  # Rates that start so far apart need only the usual level of significance.
MISMATCH_ALPHA = 0.01  # How often, in a whole contrast, arms that start alike are found not to.
LEAST_DOUBT = 0.005  # A doubt about a rate that is smaller withholds nothing.
FEW_LOST = 0.25  # Later looks can outweigh one lost seed, or this share of them.


@dataclass(frozen=True)
class Doubt:
    """The true figure may lie up to `below` under the estimate and `above` over it, before any noise."""

    below: float
    above: float
    fault: Fault
    passing: bool = False  # Whether more seeds would make it smaller.


def allowing_for(doubts: Iterable[Doubt], interval: Interval) -> Interval:
    for doubt in doubts:
        interval = interval.widened(doubt.below, doubt.above)
    return interval


def undoing(doubts: Iterable[Doubt], interval: Interval, rate: bool) -> tuple[Fault, ...]:
    """For a question that is open: the doubts that outweigh its noise, so that more seeds will not do."""
    if len(interval.seed_means) < 2:
        return ()
    noise = max(2 * (interval.error or 0), LEAST_DOUBT if rate else 0)
    goes_on = interval.look.number < len(interval.look.planned) - 1
    return tuple(d.fault for d in doubts if max(d.below, d.above) > noise and not (d.passing and goes_on))


def unmatched_start(question: Question, margin: float | None, tests: int) -> Doubt | None:
    """An arm that starts higher has more to lose, which could explain as much as the gap itself."""
    if len(question.stages) < 2 or len(question.arms) < 2:
        return None
    before, rate = question.stages[0], all(table.rate for table in question.tables)
    weights = {cell: -weight for cell, weight in question.weights.items() if cell[1] == before}
    gap = compare(question.scores, question.tables, weights).interval
    if gap is None or (size := abs(gap.estimate)) <= (margin or MATCH_MARGIN * rate):
        return None
    # Starts that every seed shares have no noise, and so no p.
    if (
        gap.p is not None
        and gap.error
        and gap.p > (0.05 if rate and size > WIDE_GAP else MISMATCH_ALPHA / tests)
    ):
        return None
    if len(question.arms) > 2:
        reason = f"the arms already differ after {before}, along the same factor"
    else:
        high, low = sorted(weights, key=lambda cell: -weights[cell] * gap.estimate)
        reason = (
            f"{high[0]} starts {amount(size, rate)} above {low[0]} after {before}, and so has more to lose"
        )
    advice = (
        f"Train {before} until the arms match, or compare the scores after the update with a `difference`."
    )
    return Doubt(size, size, Fault(reason, advice))


def gaps(question: Question, less: float | None = None) -> Doubt | None:
    """The worst that lost seeds, missing values and cut replies could hide."""
    found, tables = question.found, question.tables
    cut = [cell for cell in question.weights if any(measured_cell(cell) in table.cut for table in tables)]
    if not (found.lost_seeds or found.blanks or found.lost_items or cut):
        return None
    due = {arm: _seeds_due(question, arm) for arm in question.arms}
    ends, lost = np.zeros(2), dict[str, set[int]]()
    missing, cut_shares = dict[tuple[str, str], float](), dict[tuple[str, str], float]()
    for table in tables:
        kept = _items_due(question, table)
        for cell, weight in question.weights.items():
            rows, where = due[cell[0]], (cell[0], table.info.name)
            unknown_SI = np.isnan(table.values(cell)) & kept
            absent_S = rows & (unknown_SI.sum(axis=1) == kept.sum())
            lost.setdefault(cell[0], set()).update(np.array(question.scores.seeds)[absent_S].tolist())
            share = unknown_SI[rows & ~absent_S][:, kept].mean() if (rows & ~absent_S).any() else 0
            missing[where] = max(missing.get(where, 0), float(share))
            if (cut_SI := table.cut.get(measured_cell(cell))) is not None:
                cut_shares[where] = max(cut_shares.get(where, 0), float(cut_SI[rows].mean()))
            means = [
                table.by_cluster(each[rows], kept, cell).mean()
                for each in _extremes(question, table, cell, absent_S)
            ]
            ends += np.sort(weight * np.array(means)) / len(tables)
    causes = _causes(lost, missing, cut_shares)
    estimate = float(np.mean(list(found.per_seed.values()))) + (less or 0)
    below, above = max(estimate - ends[0], 0.0), max(ends[1] - estimate, 0.0)
    if not causes or max(below, above) <= 1e-12 * np.abs(ends).max():
        return None
    few_lost = all(len(seeds) <= max(1, FEW_LOST * due[arm].sum()) for arm, seeds in lost.items())
    passing = few_lost and not any([*missing.values(), *cut_shares.values()])
    fault = Fault(some((cause.reason for cause in causes), 4), " ".join(cause.advice for cause in causes))
    return Doubt(float(below), float(above), fault, passing)


def _causes(
    lost: dict[str, set[int]], missing: dict[tuple[str, str], float], cut: dict[tuple[str, str], float]
) -> list[Fault]:
    causes = []
    if failed := [f"{counted(len(seeds), 'seed')} of {arm}" for arm, seeds in lost.items() if seeds]:
        causes.append(
            Fault(f"there is no result for {some(failed)}", "Mend what lost the seeds, and run them again.")
        )
    for shares, reason, advice in (
        (missing, "{} of the values of {} on {} are missing", "Score the missing items."),
        (cut, "the token limit cut {} of the replies of {} on {}", "Raise the eval's `max_new_tokens`."),
    ):
        if any(shares.values()):
            worst = max(shares, key=shares.__getitem__)
            causes.append(Fault(reason.format(percent(shares[worst]), *worst), advice))
    return causes


def _seeds_due(question: Question, arm: str) -> np.ndarray:
    """The seeds at which the arm was run, and without which the comparison could be unfair."""
    design, scores = question.design, question.scores
    unpaired = isinstance(question.found, UnpairedEstimate)
    due = ~np.isin(scores.seeds, design.unplanned_seeds(*([arm] if unpaired else question.arms)))
    if unpaired:
        return due & seeds_of(scores, arm)
    for each in question.arms if not design.runs else ():
        # In a table, an arm whose seeds merely end early was given fewer.
        due[np.flatnonzero(seeds_of(scores, each)).max(initial=0) + 1 :] = False
    if len(question.arms) > 1:  # A seed that failed in all the arms favours none of them.
        ends = [table.values(cell) for table in question.tables for cell in question.ends]
        due &= ~np.isnan(np.concatenate(ends, axis=1)).all(axis=1)
    return due


def _items_due(question: Question, table: ScoreTable) -> np.ndarray:
    """An item that no arm has at some stage is not part of the question."""
    by_stage = (
        [table.values(cell) for cell in question.weights if cell[1] == stage] for stage in question.stages
    )
    return np.all([~np.isnan(np.concatenate(cells)).all(axis=0) for cells in by_stage if cells], axis=0)


def _extremes(question: Question, table: ScoreTable, cell: Cell, absent_S: np.ndarray) -> list[np.ndarray]:
    """The cell's values with all that is unknown at its least, and at its most."""
    values_SI, cut_SI = table.values(cell), table.cut.get(measured_cell(cell), 0.0)
    least_SI, most_SI = _limits(table, cell, absent_S)
    known = ~np.isnan(values_SI)
    reach_SI = cut_SI * (most_SI - least_SI)
    extremes = [
        np.where(known, np.maximum(values_SI - reach_SI, np.minimum(least_SI, values_SI)), least_SI),
        np.where(known, np.minimum(values_SI + reach_SI, np.maximum(most_SI, values_SI)), most_SI),
    ]
    if better := table.info.better.get(table.metric):  # A run that diverged is no better than the others.
        rows = absent_S & [
            (cell[0], seed, measured_cell(cell)[1]) in question.design.diverged
            for seed in question.scores.seeds
        ]
        extremes[better == "higher"][rows] = np.nanmean(values_SI)
    return extremes


def _limits(table: ScoreTable, cell: Cell, absent_S: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A scale's ends or, for a score that has none, as far from an item's mean as any arm came."""
    shape = table.values(cell).shape
    scale = (0, 1) if table.rate else table.info.scale if table.metric == table.info.metric else None
    if scale:
        least, most = sorted(table.factor * end for end in scale)
        return np.full(shape, least), np.full(shape, most)
    seen = [table.values(each) for each in (*table.cells, *table.derived) if each[1] == cell[1]]
    runs_RI = np.ma.masked_invalid(np.concatenate(seen))
    centre_I = runs_RI.mean(axis=0).filled(np.nan)
    deviations_RI = runs_RI - centre_I
    least, most = (
        centre_I + np.where(absent_S[:, None], end(deviations_RI.mean(axis=1)), end(deviations_RI))
        for end in (np.ma.min, np.ma.max)
    )
    return least, most
