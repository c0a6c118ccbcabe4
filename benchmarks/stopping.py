"""Error rates and cost of `until`, in simulated studies that go through forklab's own stopping rule.

Usage: python benchmarks/stopping.py [STUDIES] [ITEMS.csv]

ITEMS.csv is the `items.csv` of a study with many seeds. Its paired erosions are resampled as noise.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from forklab.stats.comparisons import declared_contrasts
from forklab.stats.contrasts.kinds import DifferenceContrast
from forklab.stats.records import ArmInfo, Design, EvalInfo
from forklab.stats.scores import Scores, ScoreTable
from forklab.stats.stopping import next_look

LOOKS = (5, 10, 20, 40, 80)
INFO = EvalInfo("score", "imported", "score")


def normal(rng, item_sd=0.0, seeds=lambda rng: rng.normal(size=(LOOKS[-1], 1))):
    """One arm's scores. The difference of two arms' means has a standard deviation of 1 between seeds."""
    noise = np.sqrt(0.9) * seeds(rng) + rng.normal(0, np.sqrt(0.1 * 50), (LOOKS[-1], 50))
    return (noise + rng.normal(0, item_sd, 50)) / np.sqrt(2)


def independent(draw):
    return lambda rng, arms: [draw(rng) for _ in range(arms)]


def skewed(rng, arms):
    """The control has no noise, and each other arm's seeds are exponential: a skew of 2."""
    draw = partial(normal, seeds=lambda rng: rng.exponential(size=(LOOKS[-1], 1)) - 1)
    return [np.zeros((LOOKS[-1], 50)), *(np.sqrt(2) * draw(rng) for _ in range(arms - 1))]


def resampled(table):
    """Draws both seeds and items with replacement, so the table's own mean is the true effect."""
    table = (table - table.mean()) / table.mean(axis=1).std()

    def draw(rng, arms):
        seeds, items = table.shape
        picks = (
            np.ix_(rng.integers(0, seeds, LOOKS[-1]), rng.integers(0, items, items)) for _ in range(arms - 1)
        )
        return [np.zeros((LOOKS[-1], items)), *(table[pick] for pick in picks)]

    return draw


def real_noise(path):
    frame = pd.read_csv(path)
    unit = "cluster" if "cluster" in frame else "item"
    for name, part in frame.groupby("eval"):
        cells = part.groupby(["arm", "stage", "seed", unit], sort=False)["value"].mean().unstack()
        (control, arm), (before, after) = part["arm"].unique()[:2], part["stage"].unique()[:2]
        erosion = [cells.loc[each, before] - cells.loc[each, after] for each in (control, arm)]
        yield f"real, `{name}`", resampled((erosion[0] - erosion[1]).to_numpy())


def study(values, margin):
    """Runs the looks on each arm's seeds × items values. Returns how it stopped, and every look's rows."""
    arms = tuple(ArmInfo(str(n), str(n), "0" if n else None) for n in range(len(values)))
    contrast = DifferenceContrast(eval=("score",), at="end", margin=margin)
    design = Design("simulated", arms, (), (INFO,), {"question": contrast}, looks=LOOKS)
    decision, rows = dict.fromkeys((arm.name for arm in arms), LOOKS[0]), []
    while isinstance(decision, dict):
        seeds = np.arange(max(decision.values()))
        design = replace(design, seeds=tuple(seeds.tolist()), seed_counts=decision)
        run = {(arm, "end"): seeds < count for arm, count in decision.items()}
        cells = {
            cell: np.where(has[:, None], values[int(cell[0])][seeds], np.nan) for cell, has in run.items()
        }
        table = ScoreTable(INFO, "score", list(map(str, range(values[0].shape[1]))), None, cells, run)
        rows.append(declared_contrasts(design, Scores(design.seeds, {("score", "score"): table}, {}), ()))
        decision = next_look(design, rows[-1])
    return decision, rows


def rates(draw, arms, studies, rng):
    """False findings at any look, false equivalences at any look, and the cost of an effect of 1 SD."""

    def simulate(effect, margin=None):
        for _ in range(studies):
            control, *others = draw(rng, arms)
            stopping, looks = study([control, *(other + effect for other in others)], margin)
            yield stopping, [row for rows in looks for row in rows]

    false = np.mean([any(row.verdict != "inconclusive" for row in rows) for _, rows in simulate(0)])
    # Each arm's equivalence is a claim of its own, so this counts the first arm's, on the worse side.
    same = max(
        np.mean([any(row.verdict == "equivalent" and row.arm == "1" for row in rows) for _, rows in found])
        for found in (simulate(0.75, 0.75), simulate(-0.75, 0.75))
    )
    ends = [[stopping for stopping, _ in simulate(effect)] for effect in (1, -1)]
    decided = np.mean([stopping.reason == "decided" for side in ends for stopping in side])
    return false, same, [np.mean([stopping.seeds for stopping in side]) for side in ends], decided


def main(studies="2000", items=None):
    cases = [
        ("normal seeds", independent(normal), 2),
        ("normal seeds and items", independent(partial(normal, item_sd=1.0)), 2),
        ("the same, 4 arms", independent(partial(normal, item_sd=1.0)), 4),
        ("skewed seeds", skewed, 2),
        *((name, draw, 2) for name, draw in (real_noise(items) if items else ())),
    ]
    print("| Noise | False finding | False equivalence | Seeds at +1, -1 SD | Decided |\n|" + " --- |" * 5)
    for name, draw, arms in cases:
        false, same, (up, down), decided = rates(draw, arms, int(studies), np.random.default_rng(0))
        print(f"| {name} | {false:.1%} | {same:.1%} | {up:.1f}, {down:.1f} | {decided:.1%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
