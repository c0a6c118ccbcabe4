"""How many seeds and items a question needs, from the variances that a pilot showed."""

import math
from dataclasses import dataclass

from scipy import special

from forklab.stats.interval import Interval, Stratum, variance_and_df

MOST_SEEDS = 500
_SEED_COUNTS = (*range(2, 31), *range(35, 101, 5), *range(125, MOST_SEEDS + 1, 25))


@dataclass(frozen=True)
class Goal:
    """What a planned study should be able to show."""

    effect: float  # the true difference that is assumed
    margin: float | None = None  # given: show equivalence; otherwise: show a difference
    alpha: float = 0.05
    power: float = 0.8


def expected_error(
    pilot: Interval, seeds: int, more_items: float = 1, cautious: bool = False
) -> tuple[float, float]:
    """The standard error and degrees of freedom with so many replicates and `more_items` times the items."""
    pilot_seeds, weight = len(pilot.seed_means), len(pilot.strata) ** -2
    residual = weight * sum(part.residual_ms / part.items for part in pilot.strata)
    between_seeds = pilot_seeds * pilot.seed_variance
    pilot_df = pilot.seed_df or pilot_seeds - 1
    if cautious:
        # The upper 80% confidence bound: a few seeds say little about how much seeds vary.
        between_seeds *= pilot_df / float(special.chdtri(pilot_df, 0.8))
    seed_variance = (max(between_seeds - residual, 0) + residual / more_items) / seeds
    strata = []
    for part in pilot.strata:
        items = part.items if part.items == 1 else max(2, round(part.items * more_items))
        item_ms = part.residual_ms + seeds * max(part.item_ms - part.residual_ms, 0) / pilot_seeds
        strata.append(Stratum(items, item_ms, part.residual_ms))
    variance, df = variance_and_df(seed_variance, seeds, strata, pilot_df + seeds - pilot_seeds)
    return math.sqrt(variance), df


def chance(goal: Goal, error: float, df: float) -> float:
    """The probability that a study with this standard error reaches the goal."""
    if goal.margin is None:
        critical = special.stdtrit(df, 1 - goal.alpha / 2)
        return sum(_exceeds(critical, df, effect, error) for effect in (goal.effect, -goal.effect))
    # Both one-sided tests must reject. Adding their failure rates errs on the side of more seeds.
    critical = special.stdtrit(df, 1 - goal.alpha)
    gaps = (goal.margin - goal.effect, goal.margin + goal.effect)
    return max(0.0, sum(_exceeds(critical, df, gap, error) for gap in gaps) - 1)


def seeds_needed(pilot: Interval, goal: Goal, more_items: float = 1, cautious: bool = False) -> int | None:
    """None when even `MOST_SEEDS` would not do. Counts above 30 are rounded up."""

    def enough(seeds: int) -> bool:
        return chance(goal, *expected_error(pilot, seeds, more_items, cautious)) >= goal.power

    return next(filter(enough, _SEED_COUNTS)) if enough(MOST_SEEDS) else None


def detectable_effect(pilot: Interval, seeds: int, alpha: float = 0.05, power: float = 0.8) -> float:
    error, df = expected_error(pilot, seeds)
    low, high = 0.0, 1000.0  # in standard errors
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if chance(Goal(middle, alpha=alpha), 1, df) >= power else (middle, high)
    return high * error


def _exceeds(critical: float, df: float, effect: float, error: float) -> float:
    """P(t > critical) under the noncentral t distribution."""
    if error == 0:
        return float(effect > 0)
    below = float(special.nctdtr(df, effect / error, critical))
    # scipy gives NaN far out in a tail, where the answer is plain.
    return float(effect / error > critical) if math.isnan(below) else 1 - below
