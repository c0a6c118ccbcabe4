"""How often the 95% interval covers a known effect, beside the intervals that it replaces.

Usage: python benchmarks/coverage.py [STUDIES]
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats

from forklab.stats.interval import crossed_interval

EFFECT = 0.05
Draw = Callable[[np.random.Generator, int], list[np.ndarray]]


def binary(rng, seeds, seed_sd=0.0, item_sd=0.0, items=300, seed_effects=None, effect=EFFECT):
    """Differences of two 0/1 scores. Seeds and items shift the arm's rate, and the shifts average zero."""
    if seed_effects is None:
        seed_effects = np.clip(rng.normal(0, seed_sd, (seeds, 1)), -3 * seed_sd, 3 * seed_sd)
    item_effects = rng.choice([-item_sd, item_sd], items)
    rate = 0.45 + effect + seed_effects + item_effects
    return [(rng.random((seeds, items)) < rate) * 1.0 - (rng.random((seeds, items)) < 0.45)]


def three_benchmarks(rng, seeds):
    luck = np.clip(rng.normal(0, 0.03, (seeds, 1)), -0.09, 0.09)
    parts = ((50, 0.0), (150, 0.05), (400, 0.1))
    return [binary(rng, seeds, 0, 0.2, items, luck, effect)[0] for items, effect in parts]


def skewed_seeds(rng, seeds):
    """One seed in three jumps by 40 points."""
    return binary(rng, seeds, seed_effects=0.4 * ((rng.random((seeds, 1)) < 1 / 3) - 1 / 3))


def few_clusters(rng, seeds, clusters):
    """Each column is the mean of a cluster, and one cluster in five responds 30 points more."""
    cluster_effects = 0.3 * ((rng.random(clusters) < 0.2) - 0.2)
    return [
        EFFECT + cluster_effects + rng.normal(0, 0.01, (seeds, 1)) + rng.normal(0, 0.05, (seeds, clusters))
    ]


def rare_flips(rng, seeds):
    """Near a ceiling: 1 item in 200 differs each way, whatever the seed."""
    return [EFFECT + rng.choice([-1.0, 0.0, 1.0], (seeds, 300), p=[0.005, 0.99, 0.005])]


CASES: dict[str, Draw] = {
    **{
        f"seeds {100 * seed_sd:.0f}, items {100 * item_sd:.0f}": partial(
            binary, seed_sd=seed_sd, item_sd=item_sd
        )
        for seed_sd in (0, 0.02, 0.06)
        for item_sd in (0, 0.3)
    },
    "`overall` of three benchmarks": three_benchmarks,
    "rare flips": rare_flips,
    "skewed seeds": skewed_seeds,
    "4 skewed clusters": partial(few_clusters, clusters=4),
    "10 skewed clusters": partial(few_clusters, clusters=10),
}


def simulate(draw: Draw, seeds: int, studies: int) -> np.ndarray:
    """Coverage of forklab's interval, of t over seeds and of t over items; then forklab's width ratio."""
    rng = np.random.default_rng(seeds)
    rows, seed_means, item_means = [], [], []
    for _ in range(studies):
        tables = draw(rng, seeds)
        interval = crossed_interval(tables).allowing_for_skew()
        low, high = interval.bounds()
        rows.append((low, high, interval.estimate))
        seed_means.append(interval.seed_means)
        item_means.append(np.concatenate([table.mean(axis=0) for table in tables]))
    low, high, estimates = np.array(rows, float).T

    def t_covers(samples: list) -> float:
        errors = stats.sem(samples, axis=1) * stats.t.ppf(0.975, len(samples[0]) - 1)
        return np.mean(np.abs(estimates - EFFECT) <= errors)

    ideal_width = 2 * 1.96 * estimates.std()
    ours = np.mean((low <= EFFECT) & (high >= EFFECT))
    return np.array([ours, t_covers(seed_means), t_covers(item_means), np.nanmean(high - low) / ideal_width])


def main() -> None:
    studies = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print("| Noise | 3 seeds | 5 seeds | 10 seeds | Seeds only | Items only | Width |")
    print("| --- |" + " ---: |" * 6)
    for name, draw in CASES.items():
        found = np.array([simulate(draw, seeds, studies) for seeds in (3, 5, 10)])
        cells = [f"{100 * ours:.1f}" for ours in found[:, 0]]
        cells += [f"{100 * column.min():.0f}-{100 * column.max():.0f}" for column in found[:, 1:3].T]
        print(f"| {name} | {' | '.join(cells)} | {' / '.join(f'{w:.1f}' for w in found[:, 3])} |", flush=True)


if __name__ == "__main__":
    main()
