"""How far the gaps in the data, or a difference at the start, could have moved an estimate."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from forklab.stats.contrasts.unpaired import UnpairedEstimate, compare, seeds_of
from forklab.stats.faults import Fault, Question, collapse_fault, measured_cell
from forklab.stats.interval import Interval
from forklab.stats.records import Cell
from forklab.stats.replies import MANY_DEGENERATE
from forklab.stats.scores import ScoreTable, Tables
from forklab.wording import amount, counted, percent, some

MATCH_MARGIN = 0.02  # For rates, unless a `match` contrast declares a margin.
WIDE_GAP = 0.1  # Rates that start so far apart need only the usual level of significance.
MISMATCH_ALPHA = 0.01  # How often, in a whole contrast, arms that start alike are found not to.
LEAST_DOUBT = 0.005  # A doubt about a rate that is smaller withholds nothing.
COLLAPSE_GAP = 0.05  # A smaller difference in the share of collapsed replies is passed over.
FEW_LOST = 0.25  # Later looks can outweigh one lost seed, or this share of them.


@dataclass(frozen=True)
class Doubt:
    """The true figure may lie up to `below` under the estimate and `above` over it, before any noise."""

    below: float
    above: float
    fault: Fault
    passing: bool = False  # Whether more seeds would make it smaller.
    variance: float = 0.0  # How much noisier the estimate could be if the unknown values were known.


def doubts_of(question: Question, less: float | None = None, tests: int = 1) -> tuple[Doubt, ...]:
    """`less` is the value of a `level`, and `tests` the number of estimates in the contrast."""
    found = _gaps(question, less), _unequal_collapse(question), _unmatched_start(question, tests)
    return tuple(filter(None, found))


def allowing_for(doubts: Iterable[Doubt], interval: Interval) -> Interval:
    for doubt in doubts:
        if doubt.variance and interval.error and interval.seed_df:
            interval = interval.with_seed_variance(interval.seed_variance + doubt.variance, interval.seed_df)
        interval = interval.widened(doubt.below, doubt.above)
    return interval


def undoing(doubts: Iterable[Doubt], interval: Interval, rate: bool) -> tuple[Fault, ...]:
    """For a question that is open: the doubts that outweigh its noise, so that more seeds will not do."""
    if len(interval.seed_means) < 2:
        return ()
    noise = max(2 * (interval.error or 0), LEAST_DOUBT if rate else 0)
    goes_on = interval.look.number < len(interval.look.planned) - 1
    return tuple(d.fault for d in doubts if max(d.below, d.above) > noise and not (d.passing and goes_on))


def _unmatched_start(question: Question, tests: int) -> Doubt | None:
    """An arm that starts higher has more to lose, which could explain as much as the gap itself."""
    if len(question.stages) < 2 or len(question.arms) < 2:
        return None
    before, tables = question.stages[0], question.tables
    weights = {cell: -weight for cell, weight in question.weights.items() if cell[1] == before}
    rate = all(table.rate for table in tables)
    margin = _match_margin(question) or (MATCH_MARGIN if rate else 0)

    def clear_gap(part: Tables, factor: float = 1.0) -> float:
        """The gap at the start in the eval's own unit, or 0 if it is small or may be noise."""
        gap = compare(question.scores, part, weights).interval
        if gap is None or (size := abs(gap.estimate / factor)) <= margin:
            return 0.0
        alpha = (0.05 if rate and size > WIDE_GAP else MISMATCH_ALPHA / tests) * len(part) / len(tables)
        # Starts that every seed shares have no noise, and so no p.
        return 0.0 if gap.error and gap.p is not None and gap.p > alpha else gap.estimate / factor

    gap, where = clear_gap(tables), f"after {before}"
    size = abs(gap)
    if len(tables) > 1:
        # Gaps in opposite directions cancel in a mean of evals, although one may erode and the other not.
        each = [clear_gap([table], table.factor) for table in tables]
        sizes = np.abs(each) * [abs(table.factor) for table in tables]
        if sizes.mean() > size and not np.isclose(sizes.mean(), size):
            widest = int(sizes.argmax())
            size, gap, where = float(sizes.mean()), each[widest], f"on {tables[widest].info.name} {where}"
    if not size:
        return None
    if len(question.arms) > 2:
        reason = f"the arms already differ {where}, along the same factor"
    else:
        high, low = sorted(weights, key=lambda cell: -weights[cell] * gap)
        reason = f"{high[0]} starts {amount(abs(gap), rate)} above {low[0]} {where}, and so has more to lose"
    advice = (
        "Compare the scores after the update with a `difference`, or, if the arms were meant to start level, "
        f"train {before} until they do."
    )
    return Doubt(size, size, Fault(reason, advice))


def _match_margin(question: Question) -> float | None:
    """The margin within which the study calls two arms matched at the start, if it says."""
    evals = {table.info.name for table in question.tables}
    matches = (each for each in question.design.contrasts.values() if each.tests_equivalence)
    margins = (m.margin for m in matches if evals <= set(m.eval) and m.stages() == question.stages[:1])
    return next(margins, None)


def _unequal_collapse(question: Question) -> Doubt | None:
    """Too few collapsed replies to withhold every verdict can still make an effect of their own size."""
    shares = {(each.eval, each.arm, each.stage): each.collapsed_share for each in question.replies}
    size, worst = 0.0, dict[tuple[str, str, str], float]()
    for table in (table for table in question.tables if table.rate and shares):
        places = {cell: (table.info.name, *measured_cell(cell)) for cell in question.weights}
        own = {place: shares.get(place, 0.0) for place in places.values()}
        gap = abs(sum(weight * own[places[cell]] for cell, weight in question.weights.items()))
        if gap >= COLLAPSE_GAP and max(own.values()) < MANY_DEGENERATE:
            size, worst = size + gap * table.span / len(question.tables), worst | own
    if not size:
        return None
    name, arm, stage = max(worst, key=worst.__getitem__)
    return Doubt(size, size, collapse_fault(worst[name, arm, stage], name, arm, stage))


def _gaps(question: Question, less: float | None) -> Doubt | None:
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
    causes = _causes(lost, missing, cut_shares, imported=not question.design.runs)
    estimate = float(np.mean(list(found.per_seed.values()))) + (less or 0)
    below, above = max(estimate - ends[0], 0.0), max(ends[1] - estimate, 0.0)
    if not causes or max(below, above) <= 1e-12 * np.abs(ends).max():
        return None
    few_lost = all(len(seeds) <= max(1, FEW_LOST * due[arm].sum()) for arm, seeds in lost.items())
    lost_only = not any([*missing.values(), *cut_shares.values()])
    fault = Fault(some((cause.reason for cause in causes), 4), " ".join(cause.advice for cause in causes))
    variance = 0.0 if lost_only else _hidden_variance(question)
    return Doubt(float(below), float(above), fault, few_lost and lost_only, variance)


def _hidden_variance(question: Question) -> float:
    """If only failures go unscored, the scores that are left vary less than the whole would."""
    scores, weights = question.scores, question.weights

    def at_worst(table: ScoreTable, upwards: bool) -> ScoreTable:
        due_I, cells = _items_due(question, table), {}
        for cell, weight in weights.items():
            absent_S = np.isnan(table.values(cell)).all(axis=1)
            extreme_SI = _extremes(question, table, cell, absent_S)[(weight > 0) == upwards]
            cells[cell] = np.where(~absent_S[:, None] & due_I, extreme_SI, np.nan)
        return replace(table, cells=cells)

    def variance(tables: Tables) -> float:
        interval = compare(scores, tables, weights).interval
        return interval.error**2 if interval and interval.error else 0.0

    worst = max(
        variance([at_worst(table, upwards) for table in question.tables]) for upwards in (False, True)
    )
    return max(worst - variance(question.tables), 0.0)


def _causes(
    lost: dict[str, set[int]],
    missing: dict[tuple[str, str], float],
    cut: dict[tuple[str, str], float],
    imported: bool,
) -> list[Fault]:
    causes = []
    if failed := [f"{counted(len(seeds), 'seed')} of {arm}" for arm, seeds in lost.items() if seeds]:
        advice = "Mend what lost the seeds, and run them again."
        if imported:
            advice += " If they were never run, give each arm seed numbers that no other arm has."
        causes.append(Fault(f"there is no result for {some(failed)}", advice))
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
