"""Borrowing strength between arms: each arm's variance is shrunk towards that of the others.

The weights are those of limma's moderated t (Smyth 2004), except that a variance is shrunk downwards only
with care. An arm that is noisier than the rest would otherwise be ruled out too often.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from scipy import special

from forklab.stats.classical import welch_df
from forklab.stats.contrasts.unpaired import UnpairedEstimate
from forklab.stats.interval import fill_blanks
from forklab.stats.lineage import arm_named
from forklab.stats.records import Design
from forklab.stats.replicates import places_to
from forklab.stats.scores import PairedEstimate, Scores, Tables, measure
from forklab.stats.terms import cell_weights

ENOUGH_DF = 20  # A pair with so many degrees of freedom gains little, and keeps its own variance.
MISFIT = 0.01  # How often, in a whole contrast, a pair is wrongly found to be unlike its arms.
Moderation = Callable[[str, str, PairedEstimate], PairedEstimate]


def moderation(
    design: Design, scores: Scores, tables: Tables, stages: Sequence[str], arms: list[str]
) -> Moderation:
    """A function that gives the estimate for two of these arms the variance that all of them suggest."""

    @cache
    def seed_means(seeds: int) -> dict[str, dict[int, float]]:
        """Each replicate's mean among so many first seeds, for the arms in which those vary."""
        first = replace(scores, seeds=scores.seeds[:seeds]), [table.part(slice(seeds)) for table in tables]
        measured = {arm: measure(*first, cell_weights(arm, None, stages)) for arm in arms}
        return {
            arm: dict(zip(found.replicates, found.interval.seed_means, strict=True))
            for arm, found in measured.items()
            if found.interval and len(set(found.interval.seed_means)) > 1
        }

    @cache
    def variances(pool: tuple[str, ...], paired: bool, seeds: int) -> dict[str, tuple[float, float]]:
        means_AS = np.array(
            [[seed_means(seeds)[arm].get(seed, np.nan) for seed in scores.seeds] for arm in pool]
        )
        found = zip(*shrunk_variances(means_AS, paired), strict=True)
        return dict(zip(pool, found, strict=True))

    @cache
    def nodes(arm: str) -> tuple[str, ...]:
        keys = (
            scores.keys.get((arm, scores.seeds[0], place))
            for place in places_to(arm_named(design, arm), stages[-1])[1:]
        )
        return (*filter(None, keys), arm)

    def moderate(arm: str, other: str, found: PairedEstimate) -> PairedEstimate:
        interval, pair = found.interval, (arm, other)
        if len(arms) < 3 or interval is None or not interval.error or not 0 < interval.seed_df < ENOUGH_DF:
            return found
        paired = not isinstance(found, UnpairedEstimate)
        # A pair that `until` settled keeps the variance of that look, or later seeds could open it again.
        seeds = min(design.seed_counts.get(name, len(scores.seeds)) for name in pair)
        runs = seed_means(seeds)
        pool = _siblings(pair, {name: nodes(name) for name in runs})
        if len(pool) < 3 or (paired and set(found.replicates) != runs[arm].keys() & runs[other].keys()):
            return found
        (first, first_df), (second, second_df) = (variances(pool, paired, seeds)[name] for name in pair)
        sizes = [len(found.replicates if paired else runs[name]) for name in pair]
        parts = [first / sizes[0], second / sizes[1]]
        dfs = [len(runs[name]) - 1 for name in pool]
        pooled_df = sum(dfs) - (max(dfs) if paired else 0)
        df, own_df = min(welch_df(parts, [first_df, second_df]), pooled_df), interval.seed_df
        below = special.chdtr(own_df, own_df * interval.seed_variance / sum(parts)) if sum(parts) > 0 else 1
        if df <= own_df or not min(below, 1 - below) > MISFIT / len(pool) ** 2:
            return found
        variance = (own_df * interval.seed_variance + (df - own_df) * sum(parts)) / df
        return replace(found, interval=interval.with_seed_variance(variance, df))

    return moderate


def _siblings(pair: tuple[str, str], nodes: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    """The pair, and one arm of each other branch that starts where these two part.

    Arms that have more training in common vary less against each other, so only these are alike.
    """
    if not set(pair) <= nodes.keys():
        return ()
    first, second = (nodes[arm] for arm in pair)
    depth = next(at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    branches: dict[str, str] = {}
    for arm in (*pair, *nodes):
        if nodes[arm][:depth] == first[:depth]:
            branches.setdefault(nodes[arm][depth], arm)
    return tuple(sorted(branches.values()))


def shrunk_variances(means_AS: np.ndarray, paired: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each arm's variance between seeds, and its degrees of freedom. NaN is a seed that an arm lacks.

    If the arms are paired, what a seed does to all of them is taken out first.
    """
    means_AS = means_AS[:, ~np.isnan(means_AS).all(axis=0)]
    known_AS = ~np.isnan(means_AS)
    filled_AS = fill_blanks(means_AS[None], known_AS)[0]
    freedom_AS = known_AS * (1 - 1 / known_AS.sum(axis=1, keepdims=True))
    if paired:
        residuals_AS = filled_AS - filled_AS.mean(axis=0)
        residuals_AS -= residuals_AS.mean(axis=1, keepdims=True)
        freedom_AS *= 1 - 1 / known_AS.sum(axis=0)
    else:
        residuals_AS = np.nan_to_num(means_AS - np.nanmean(means_AS, axis=1, keepdims=True))
    squares_A, df_A = (residuals_AS**2).sum(axis=1), known_AS.sum(axis=1) - 1.0
    common = squares_A.sum() / freedom_AS.sum()
    own_A = squares_A / freedom_AS.sum(axis=1).clip(1e-9)
    if not common > 0:
        return own_A, df_A
    # How much more the logarithms of the variances spread than sampling alone would make them.
    logs_A = np.log(own_A.clip(1e-5 * common)) - special.digamma(df_A / 2) + np.log(df_A / 2)
    excess = logs_A.var(ddof=1) - special.polygamma(1, df_A / 2).mean()
    # The prior has 2x degrees of freedom, where the excess is trigamma(x), or about 1/x + 1/(2x²).
    prior_df = min((1 + np.sqrt(1 + 2 * excess)) / excess, df_A.sum()) if excess > 0 else df_A.sum()
    shrunk_A = (prior_df * common + df_A * own_A) / (prior_df + df_A)
    # Three seeds cannot show that one arm is noisier than the rest, so its own variance is then the floor.
    stands_out_A = special.chdtrc(df_A, df_A * own_A / common) < MISFIT
    kept_A = np.where(stands_out_A, 1, np.minimum(1, 2 / df_A) ** 2)
    above_A = kept_A * (own_A - shrunk_A).clip(0)
    # What an arm keeps above the shrunk variance rests on its own seeds alone.
    spread_A = shrunk_A**2 / (prior_df + df_A) + above_A**2 / df_A
    return shrunk_A + above_A, np.minimum((shrunk_A + above_A) ** 2 / spread_A, prior_df + df_A)
