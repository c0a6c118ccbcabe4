"""How often `forklab explain` says that items stand out when none does, and how often it finds planted ones.

    python benchmarks/explain.py [--trials 400] [--items TABLE --arm ARM --against ARM]

TABLE is an items.csv with many seeds, in which ARM is a reshuffle of the other. Its seeds are subsampled.

The share of 400 trials in which any of 200 items stands out. Each figure near 5% is uncertain by about 1
point. The planted rows have 10 planted items. The last two rows come from 30 seeds of `quickstart` and of its
reshuffled control, so their trials overlap.

| noise                  | 3 seeds | 5 seeds | 6 seeds | 10 seeds | 20 seeds |
| normal                 |    2.8% |    4.2% |    5.8% |     4.2% |     6.2% |
| heavy_tails            |    2.0% |    1.5% |    2.2% |     5.2% |     4.8% |
| lucky_seeds            |    4.8% |    5.0% |    4.8% |     5.0% |     4.0% |
| right_or_wrong         |    2.2% |    7.2% |    7.8% |     5.8% |     3.5% |
| rare_flips             |    0.0% |    0.0% |    0.0% |     4.8% |     4.5% |
| planted_right_or_wrong |   41.2% |   98.5% |   99.8% |   100.0% |   100.0% |
| planted_two_sd         |   81.0% |  100.0% |  100.0% |   100.0% |   100.0% |
| opener                 |    2.8% |    3.0% |    4.0% |     6.0% |     4.0% |
| refusal                |    2.5% |    1.8% |    3.5% |     0.8% |     0.5% |

Below seven seeds the test assumes normal noise, and on scores of 0 or 1 it can exceed its 5% a little.
"""

import argparse

import numpy as np
import pandas as pd

from forklab.stats.breakdown import concentration

ITEMS, PLANTED = 200, 10
SEEDS = (3, 5, 6, 10, 20)


def normal(rng, seeds):
    return rng.normal(size=(seeds, ITEMS))


def heavy_tails(rng, seeds):
    return rng.standard_t(3, size=(seeds, ITEMS)) * rng.lognormal(size=ITEMS)


def lucky_seeds(rng, seeds):
    """A seed moves all the sensitive items together."""
    return rng.normal(size=(seeds, 1)) * rng.lognormal(size=ITEMS) + 0.3 * normal(rng, seeds)


def right_or_wrong(rng, seeds, planted=0):
    chances = rng.beta(0.5, 0.5, size=ITEMS)
    raised = chances.copy()
    chances[:planted], raised[:planted] = 0.1, 0.9
    return (rng.random((seeds, ITEMS)) < raised) * 1.0 - (rng.random((seeds, ITEMS)) < chances)


def rare_flips(rng, seeds):
    return (rng.random((seeds, ITEMS)) < 0.02) * 1.0 - (rng.random((seeds, ITEMS)) < 0.02)


def planted_right_or_wrong(rng, seeds):
    return right_or_wrong(rng, seeds, PLANTED)


def planted_two_sd(rng, seeds):
    return normal(rng, seeds) + 2 * (np.arange(ITEMS) < PLANTED)


def real_noise(path, arm, against):
    """For each eval, a way to draw seeds of the protection between its first and last stage."""
    for name, rows in pd.read_csv(path).groupby("eval"):
        cells = rows.pivot_table("value", ["arm", "stage", "seed"], "item")
        before, after = rows["stage"].iloc[[0, -1]]
        arm_change, other_change = (cells.loc[a, after] - cells.loc[a, before] for a in (arm, against))
        table = (arm_change - other_change).to_numpy()
        yield name, lambda rng, seeds, table=table: rng.choice(table, seeds, replace=False)


def stands_out(table):
    return concentration(table, np.full(table.shape[1], 1 / table.shape[1])).standing_out_I.any()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--items")
    parser.add_argument("--arm", default="reshuffled")
    parser.add_argument("--against")
    options = parser.parse_args()
    nulls = (normal, heavy_tails, lucky_seeds, right_or_wrong, rare_flips)
    cases = [(draw.__name__, draw) for draw in (*nulls, planted_right_or_wrong, planted_two_sd)]
    if options.items:
        cases = list(real_noise(options.items, options.arm, options.against))
    print("| noise | " + " | ".join(f"{seeds} seeds" for seeds in SEEDS) + " |")
    for name, draw in cases:
        rng = np.random.default_rng(1)
        rates = (np.mean([stands_out(draw(rng, seeds)) for _ in range(options.trials)]) for seeds in SEEDS)
        print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)


if __name__ == "__main__":
    main()
