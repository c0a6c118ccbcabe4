"""Comparing two imported arms whose seeds do not pair up."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from forklab.stats.classical import welch_df
from forklab.stats.interval import Interval, Stratum
from forklab.stats.lineage import BASE
from forklab.stats.scores import Filter, PairedEstimate, Scores, ScoreTable, Tables, Weights, measure
from forklab.wording import counted


@dataclass(frozen=True)
class UnpairedEstimate(PairedEstimate):
    """Its seeds are those of the arm that has fewer, each set against the other arm's mean."""

    note: str = ""


def seeds_of(scores: Scores, arm: str) -> np.ndarray:
    return scores.seeds_run.get(arm, np.zeros(len(scores.seeds), bool))


def are_unpaired(scores: Scores, arm: str, other: str) -> bool:
    """Whether two imported arms share no seed, just one of several, or only the numbers of their seeds."""
    if scores.arm_seeds:  # Pairing `checkpoints` would leave out the runs that have no partner.
        return scores.arm_seeds.get(arm) != scores.arm_seeds.get(other)
    if scores.has_stages:  # In a study, a seed that an arm lacks has failed.
        return False
    own, others = seeds_of(scores, arm), seeds_of(scores, other)
    ours, theirs = ([scores.keys.get((name, seed, BASE)) for seed in scores.seeds] for name in (arm, other))
    named, named_by_other = {*ours} - {None}, {*theirs} - {None}
    # Two arms with one base each are given checkpoints, whose later seeds still pair up.
    if len(named | named_by_other) > 2:
        clash = any(a != b for a, b in compress(zip(ours, theirs, strict=True), own & others))
        if clash or (named - named_by_other and named_by_other - named):
            return True
    return bool((own & others).sum() < min(2, own.sum(), others.sum()))


def seeds_due(scores: Scores, arm: str, arms: list[str]) -> np.ndarray:
    """The seeds that an arm should have, which leaves out those that only unpaired arms were run with."""
    unpaired = [other for other in arms if are_unpaired(scores, arm, other)]
    if not unpaired:
        return np.ones(len(scores.seeds), bool)
    return np.any([seeds_of(scores, other) for other in arms if other not in unpaired], axis=0)


def compare(scores: Scores, tables: Tables, weights: Weights, keep: Filter | None = None) -> PairedEstimate:
    """`measure`, or Welch's comparison with the items' share added if the two arms are unpaired."""
    # Each arm, with the first arm that it is paired with. A slope has several arms on each side.
    named = list(dict.fromkeys(arm for arm, _ in weights))
    side_of = {
        arm: next(first for first in named if first == arm or not are_unpaired(scores, arm, first))
        for arm in named
    }
    arms = list(dict.fromkeys(side_of.values()))
    recorded = all(table.has(cell) for table in tables for cell in weights)
    if len(arms) != 2 or not tables or not recorded or not are_unpaired(scores, *arms):
        return measure(scores, tables, weights, keep)
    parts = [{cell: weight for cell, weight in weights.items() if side_of[cell[0]] == arm} for arm in arms]
    usable = [np.isin(scores.seeds, measure(scores, tables, part).seeds) for part in parts]

    def item_means(table: ScoreTable) -> np.ndarray:
        """The difference on each item, which is NaN unless both arms have it."""
        total = np.zeros(len(table.items))
        for part, rows in zip(parts, usable, strict=True):
            values = np.sum([weight * table.values(cell)[rows] for cell, weight in part.items()], axis=0)
            total += np.ma.masked_invalid(values).mean(axis=0).filled(np.nan) if rows.any() else np.nan
        return total

    def wanted(table: ScoreTable) -> np.ndarray:
        return keep(table) if keep else np.ones(len(table.items), bool)

    def shared(table: ScoreTable) -> np.ndarray:
        return wanted(table) & ~np.isnan(item_means(table))

    sides = [measure(scores, tables, part, shared) for part in parts]
    fewer, more = sorted(sides, key=lambda side: len(side.replicates))
    if fewer.interval is None or more.interval is None:
        return PairedEstimate(None)
    gaps = [table.by_cluster(item_means(table)[None], shared(table))[0] for table in tables]
    interval = _welch_interval(fewer.interval, more.interval, gaps)
    if all(table.rate for table in tables):
        span = float(np.mean([table.span for table in tables]))
        interval = replace(interval, limit=span * sum(map(abs, weights.values())) / 2)
    ran = {arm: np.array(scores.seeds)[seeds_of(scores, arm)].tolist() for arm in arms}
    lost = {
        seed for arm, side in zip(arms, sides, strict=True) for seed in side.lost_seeds if seed in ran[arm]
    }
    sizes = (f"{counted(len(side.seeds), 'seed')} of {arm}" for arm, side in zip(arms, sides, strict=True))
    return UnpairedEstimate(
        interval,
        per_seed={seed: value + more.interval.estimate for seed, value in fewer.per_seed.items()},
        replicates=fewer.replicates,
        means={**(fewer.means or {}), **(more.means or {})},
        lost_seeds=tuple(sorted(lost)),
        lost_items=sum(int((wanted(table) & ~shared(table)).sum()) for table in tables),
        blanks=fewer.blanks + more.blanks,
        note=f"The arms have different seeds, so this is an unpaired estimate, from {' and '.join(sizes)}.",
    )


def _welch_interval(fewer: Interval, more: Interval, gaps: list[np.ndarray]) -> Interval:
    """The sum of two means over independent seeds. `gaps` has each benchmark's mean sum on each item."""
    sides, seeds = (fewer, more), len(fewer.seed_means)
    estimate = fewer.estimate + more.estimate
    size = max(abs(mean) for side in sides for mean in side.seed_means)
    variances = [_variance_of_mean(side, (1e-12 * size) ** 2) for side in sides]
    variance = sum(variances)
    strata = []
    for at, gap in enumerate(gaps):
        residual = sum(side.strata[at].residual_ms / len(side.seed_means) for side in sides)
        between = float(gap.var(ddof=1)) if len(gap) > 1 else 0.0
        strata.append(Stratum(len(gap), seeds * between, seeds * residual))
        # The items are the same in both arms, so only their effect on the difference counts.
        variance += max(between - residual, 0) / (len(gap) * len(gaps) ** 2)
    seed_means = tuple(mean + more.estimate for mean in fewer.seed_means)
    all_zero = variance == 0 and not any(gap.any() for gap in gaps)
    found = Interval(estimate, None, None, None, seed_means, tuple(strata), all_zero)
    if seeds == 1 or variance <= (1e-12 * size) ** 2:
        return found
    return found.with_seed_variance(sum(variances), welch_df(variances, [side.seed_df for side in sides]))


def _variance_of_mean(side: Interval, rounding: float) -> float:
    seeds = len(side.seed_means)
    if seeds > 1 and (variance := float(np.var(side.seed_means, ddof=1))) > rounding:
        return variance / seeds
    # Seeds that tie are expected to vary by the residual, as in the paired interval.
    return sum(part.residual_ms / part.items for part in side.strata) / (seeds * len(side.strata) ** 2)
