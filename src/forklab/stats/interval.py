"""The interval for a table of paired differences in which both seeds and items are samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

Covers = Literal["seeds and items", "seeds only", "items only", "nothing"]


@dataclass(frozen=True)
class Stratum:
    """The two-way mean squares of one benchmark."""

    items: int
    item_ms: float
    residual_ms: float


@dataclass(frozen=True)
class Interval:
    estimate: float
    error: float | None  # the standard error; None when the data say nothing about it
    df: float | None
    p: float | None
    seed_means: tuple[float, ...]
    strata: tuple[Stratum, ...]
    all_zero: bool

    @property
    def covers(self) -> Covers:
        many_items = any(stratum.items > 1 for stratum in self.strata)
        if len(self.seed_means) > 1:
            return "seeds and items" if many_items else "seeds only"
        return "items only" if many_items else "nothing"

    def bounds(self, level: float = 0.95) -> tuple[float, float] | tuple[None, None]:
        if self.error is None or self.df is None:
            return None, None
        half_width = float(special.stdtrit(self.df, 0.5 + level / 2)) * self.error
        return self.estimate - half_width, self.estimate + half_width


def crossed_interval(tables: Sequence[np.ndarray]) -> Interval:
    """The mean of one or more seeds × items tables, each with equal weight.

    Several tables are benchmarks measured on the same seeds: their items are independent samples,
    but a seed's luck is common to all of them, so it is taken from the per-seed means over all tables.
    """
    seed_means = np.mean([table.mean(axis=1) for table in tables], axis=0)
    estimate, seeds = float(seed_means.mean()), len(seed_means)
    strata = tuple(_mean_squares(table) for table in tables)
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
    error = math.sqrt(variance)
    return result(error, df, float(2 * special.stdtr(df, -abs(estimate) / error)))


def variance_and_df(seed_variance: float, seeds: int, strata: Sequence[Stratum]) -> tuple[float, float]:
    """Adds the items' share to the seeds' share of the variance; Satterthwaite's degrees of freedom."""
    variance = seed_variance
    spread = seed_variance**2 / (seeds - 1) if seeds > 1 else 0.0
    sizes = [seeds] if seeds > 1 else []
    for part in strata:
        if part.items > 1:
            cells = seeds * part.items * len(strata) ** 2
            variance += max(part.item_ms - part.residual_ms, 0) / cells
            spread += (part.item_ms / cells) ** 2 / (part.items - 1)
            sizes.append(part.items)
    return variance, max(min(sizes) - 1, variance**2 / spread if spread else 0.0)


def _mean_squares(table: np.ndarray) -> Stratum:
    seeds, items = table.shape
    if items == 1:
        return Stratum(1, 0.0, 0.0)
    item_means = table.mean(axis=0)
    residuals = table - item_means - table.mean(axis=1, keepdims=True) + item_means.mean()
    residual_ms = float((residuals**2).sum()) / ((seeds - 1) * (items - 1)) if seeds > 1 else 0.0
    return Stratum(items, seeds * float(item_means.var(ddof=1)), residual_ms)
