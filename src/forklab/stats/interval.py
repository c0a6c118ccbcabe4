"""The interval for a table of paired differences in which both seeds and items are samples.

In a study with planned looks, the interval holds at all the looks together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, Literal

import numpy as np
from scipy import special

_POINTS = 201  # The grid of `levels`. Simpson's rule needs an odd number.
_ALPHAS = (1e-8, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.7, 0.99)
Covers = Literal["seeds and items", "seeds only", "items only", "nothing"]
# The samples that mislead most are those that lack the rare seeds, so they understate the skew.
_SKEW_FACTOR = 2.0
_SKEW_SEEDS = 10  # Fewer seeds say too little about their skew to be worth the power that it costs.


@dataclass(frozen=True)
class Look:
    """One of a study's planned looks. Without any, there is one look, and nothing is adjusted.

    A look's level comes from Pocock-type alpha spending (Lan and DeMets 1983).
    """

    planned: tuple[int, ...] = ()  # The number of seeds at each look.
    number: int = 0
    # A ranking saves most by dropping arms soon, so it spends as much on each doubling of the seeds.
    early: bool = False

    def last(self) -> "Look":
        return replace(self, number=len(self.planned) - 1)

    def level(self, alpha: float) -> float:
        """The two-sided level at this look that makes the error rate over all looks `alpha`."""
        return self._convert(alpha, _ALPHAS, self._nominal())

    def repeated_p(self, p: float) -> float:
        """The least `alpha` at which this look would reject. Holm's method applies to this p as to any."""
        return self._convert(p, self._nominal(), _ALPHAS)

    def _nominal(self) -> tuple[float, ...]:
        if len(self.planned) < 2:
            return _ALPHAS
        return tuple(levels(self.planned, alpha, self.early)[self.number] for alpha in _ALPHAS)

    def _convert(self, level: float, given: Sequence[float], wanted: Sequence[float]) -> float:
        """Both directions read one table, so that a p value and an interval always agree."""
        if len(self.planned) < 2:
            return level
        if level < given[0]:
            return level * wanted[0] / given[0]
        return float(np.exp(np.interp(math.log(level), np.log(given), np.log(wanted), right=0)))


def look_at(planned: tuple[int, ...], seeds: int) -> Look:
    """A number of seeds between two looks counts as the later one."""
    return Look(planned, next((at for at, count in enumerate(planned) if count >= seeds), len(planned) - 1))


@cache
def levels(planned: tuple[int, ...], alpha: float, early: bool = False) -> tuple[float, ...]:
    """Integrates the law of the running sum over the paths that have not stopped (Armitage et al. 1969)."""
    simpson = np.array([1, *(4, 2) * (_POINTS // 2)], float)
    simpson[-1] = 1
    sums, mass, before, spent, found = np.zeros(1), np.ones(1), 0, 0.0, []
    for seeds in planned:
        share = math.log1p((math.e - 1) * seeds / planned[-1])
        if early:
            share = math.log(2 * seeds / planned[0]) / math.log(2 * planned[-1] / planned[0])
        step, due = math.sqrt(seeds - before), alpha * share - spent
        low, high = 0.0, 10 * math.sqrt(seeds)
        for _ in range(45):
            bound = (low + high) / 2
            crossing = 2 * mass @ special.ndtr((sums - bound) / step)
            low, high = (bound, high) if crossing > due else (low, bound)
        found.append(2 * float(special.ndtr(-bound / math.sqrt(seeds))))
        grid = np.linspace(-bound, bound, _POINTS)
        density = np.exp(-0.5 * ((grid[:, None] - sums) / step) ** 2) @ mass / (step * math.sqrt(2 * math.pi))
        sums, mass, before, spent = grid, density * simpson * (grid[1] - grid[0]) / 3, seeds, spent + due
    return tuple(found)


@dataclass(frozen=True)
class Stratum:
    """The two-way mean squares of one benchmark."""

    items: int
    item_ms: float
    residual_ms: float


@dataclass(frozen=True)
class Interval:
    exact_test: ClassVar[str] = "a sign test"  # The test that gives `p` when `error` is 0.

    estimate: float
    error: float | None  # the standard error; None when the data say nothing about it
    df: float | None
    p: float | None
    seed_means: tuple[float, ...]  # One for each replicate.
    strata: tuple[Stratum, ...]
    all_zero: bool
    limit: float = math.inf  # The furthest that the quantity can be from `centre`.
    seed_variance: float = 0.0  # The replicates' part of the estimate's variance.
    seed_df: float = 0.0  # The degrees of freedom of `seed_variance`.
    # If seeds share a pretraining: the part of `seed_variance` that more seeds on each would shrink.
    within_variance: float | None = None
    slack: tuple[float, float] = (0.0, 0.0)  # How far a fault could at worst have moved it up, and down.
    look: Look = field(default_factory=Look)
    skew: float = 0.0  # The skew of the estimate that the bounds and p allow for.
    centre: float = 0.0

    @property
    def covers(self) -> Covers:
        many_items = any(stratum.items > 1 for stratum in self.strata)
        if len(self.seed_means) > 1:
            return "seeds and items" if many_items else "seeds only"
        return "items only" if many_items else "nothing"

    @property
    def item_share(self) -> float | None:
        """The share of the estimate's variance that comes from the items, which no seed reduces."""
        if not self.error or self.covers != "seeds and items":
            return None
        return min(1.0, variance_and_df(0, len(self.seed_means), self.strata)[0] / self.error**2)

    def bounds(self, level: float = 0.95) -> tuple[float, float] | tuple[None, None]:
        if self.error is None or self.df is None:
            return None, None
        below, above = np.add(self.allowances(self.look.level(1 - level) / 2), self.slack).tolist()
        least, most = self.centre - self.limit, self.centre + self.limit
        return max(self.estimate - below, least), min(self.estimate + above, most)

    def allowances(self, tail: float) -> tuple[float, float]:
        """How far below and above the estimate the one-sided bounds lie, each with this error rate."""
        assert self.error is not None and self.df is not None
        t = float(special.stdtrit(self.df, 1 - tail))
        shift = self.skew * (2 * t * t + 1) / 6
        return (t + max(-shift, 0)) * self.error, (t + max(shift, 0)) * self.error

    def with_seed_variance(self, seed_variance: float, seed_df: float) -> "Interval":
        """The interval that has another estimate of how much replicates vary."""
        variance, df = variance_and_df(seed_variance, len(self.seed_means), self.strata, seed_df)
        error = math.sqrt(variance)
        return replace(self, error=error, df=df, seed_variance=seed_variance, seed_df=seed_df)._with_p()

    def allowing_for_skew(self, least_seeds: int = _SKEW_SEEDS) -> "Interval":
        """Extends the side of the seeds' long tail by the Cornish-Fisher term of t (Johnson 1978).

        The other side stays where it is, so the result always contains the t interval.
        """
        seeds = len(self.seed_means)
        # A replicate that is a mean of several seeds has little of their skew left.
        if seeds < (least_seeds if self.within_variance is None else _SKEW_SEEDS) or not self.error:
            return self
        cubes = float(np.sum((np.array(self.seed_means) - self.estimate) ** 3))
        third_cumulant = seeds * cubes / (seeds - 1) / (seeds - 2)
        # Skew misleads t through the sample's own variance, and so less once other arms lend theirs.
        own_share = ((seeds - 1) / max(self.seed_df, seeds - 1)) ** 2
        return replace(
            self, skew=own_share * _SKEW_FACTOR * third_cumulant / seeds**2 / self.error**3
        )._with_p()

    def widened(self, below: float, above: float) -> "Interval":
        """The interval that holds even if the estimate belongs so much lower, or higher."""
        return replace(self, slack=(self.slack[0] + below, self.slack[1] + above))._with_p()

    @property
    def _from_zero(self) -> float:
        """How far the estimate is from zero in the worst case."""
        return max(abs(self.estimate) - self.slack[self.estimate < 0], 0)

    def _with_p(self) -> "Interval":
        """The p is the level at which the bound that faces zero reaches it."""
        if not self.error or self.df is None:
            return self if self._from_zero or self.p is None else replace(self, p=1.0)
        against = max(-self.skew * np.sign(self.estimate), 0)
        rest = max(self._from_zero / self.error - against / 6, 0)
        t = 2 * rest / (1 + math.sqrt(1 + 4 * against * rest / 3))
        return replace(self, p=float(2 * special.stdtr(self.df, -t)))


@dataclass(frozen=True)
class Unanimous(Interval):
    """For rates whose items all score 0, or all 1. The bounds are Clopper and Pearson's, over the items."""

    exact_test: ClassVar[str] = "an exact binomial test"

    room: tuple[float, float] = (0.0, 0.0)  # How far other items could take the estimate down, and up.

    @classmethod
    def of(cls, found: Interval, room: tuple[float, float]) -> "Unanimous":
        items = min(part.items for part in found.strata)
        return replace(cls(**vars(found), room=room), error=0.0, df=items, all_zero=False)._with_p()

    def _with_p(self) -> "Unanimous":
        items, to_zero = min(part.items for part in self.strata), self.room[self.estimate < 0]
        share = self._from_zero / to_zero if to_zero else float(self._from_zero != 0)
        return replace(self, p=min(1.0, 2 * max(1 - share, 0) ** items))

    def allowances(self, tail: float) -> tuple[float, float]:
        unseen = 1 - tail ** (1 / min(part.items for part in self.strata))
        return self.room[0] * unseen, self.room[1] * unseen


def fill_blanks(values_CSI: np.ndarray, known_SI: np.ndarray) -> np.ndarray:
    """Puts each cell's least-squares fit of seed effect plus item effect where `known` is false.

    The mean of a filled table is the usual estimate for an unbalanced two-way layout, so an easy item
    that one seed lacks does not count against that seed.
    """
    known, per_item = known_SI.astype(float), known_SI.sum(axis=0)
    zeroed_CSI = np.where(known_SI, values_CSI, 0)
    item_means_CI = zeroed_CSI.sum(axis=1) / per_item
    # With the item effects eliminated, one small system gives the seed effects.
    system_SS = np.diag(known.sum(axis=1)) - (known / per_item) @ known.T
    seeds_CS = (zeroed_CSI.sum(axis=2) - item_means_CI @ known.T) @ np.linalg.pinv(system_SS, rcond=1e-10)
    items_CI = item_means_CI - seeds_CS @ known / per_item
    return np.where(known_SI, values_CSI, seeds_CS[:, :, None] + items_CI[:, None, :])


def crossed_interval(tables: Sequence[np.ndarray], observed: Sequence[float] = ()) -> Interval:
    """The mean of one or more seeds × items tables, each with equal weight.

    Several tables are benchmarks measured on the same seeds: their items are independent samples,
    but a seed's effect is common to all of them, so it is taken from the per-seed means over all tables.
    `observed` is the share of each table that was not filled in by `fill_blanks`.
    """
    seed_means = np.mean([table.mean(axis=1) for table in tables], axis=0)
    estimate, seeds = float(seed_means.mean()), len(seed_means)
    strata = tuple(map(_mean_squares, tables, observed or [1.0] * len(tables)))
    size = max(float(np.abs(table).max()) for table in tables)
    most_items = max(stratum.items for stratum in strata)

    def result(error: float | None, df: float | None, p: float | None) -> Interval:
        return Interval(estimate, error, df, p, tuple(seed_means.tolist()), strata, all_zero=size == 0)

    if size == 0 or seeds == most_items == 1:
        return result(None, None, None)

    rounding = (1e-12 * size) ** 2
    seed_variance = float(seed_means.var(ddof=1)) / seeds if seeds > 1 else 0.0
    if seed_variance <= rounding:
        # Counts of a few flipped items often tie across seeds. That is luck, not certainty:
        # the residual is the least that seeds can be expected to vary by.
        seed_variance = sum(part.residual_ms / part.items for part in strata) / (seeds * len(strata) ** 2)
    variance, df = variance_and_df(seed_variance, seeds, strata)
    if variance <= rounding:
        # Every difference is the same, so t is undefined. A sign test still says how surprising that is.
        p = min(1.0, 2 * 0.5 ** max(seeds, most_items)) if abs(estimate) > 1e-12 * size else 1.0
        return result(0.0, df, p) if most_items > 1 else result(None, None, p)
    return result(None, None, None).with_seed_variance(seed_variance, seeds - 1)


def variance_and_df(
    seed_variance: float, seeds: int, strata: Sequence[Stratum], seed_df: float = 0
) -> tuple[float, float]:
    """Adds the items' share to the seeds' share of the variance; Satterthwaite's degrees of freedom."""
    variance = seed_variance
    spread = seed_variance**2 / (seed_df or seeds - 1) if seeds > 1 else 0.0
    sizes = [seeds] if seeds > 1 else []
    for part in strata:
        if part.items > 1:
            cells = seeds * part.items * len(strata) ** 2
            variance += max(part.item_ms - part.residual_ms, 0) / cells
            spread += (part.item_ms / cells) ** 2 / (part.items - 1)
            sizes.append(part.items)
    return variance, max(min(sizes) - 1, variance**2 / spread if spread else 0.0)


def _mean_squares(table: np.ndarray, observed: float) -> Stratum:
    seeds, items = table.shape
    if items == 1:
        return Stratum(1, 0.0, 0.0)
    item_means = table.mean(axis=0)
    residuals = table - item_means - table.mean(axis=1, keepdims=True) + item_means.mean()
    residual_ms = float((residuals**2).sum()) / ((seeds - 1) * (items - 1)) if seeds > 1 else 0.0
    # Filled values have no residual, and every mean rests on fewer values. Each costs one factor.
    return Stratum(items, seeds * float(item_means.var(ddof=1)), residual_ms / observed**2)
