"""Measures promotion on a table, and the error rates of ladders and grids. ladder.md has the figures.

python benchmarks/ladder.py DATADECIDE.csv [promotion] [replay] [ladders] [grids]
"""

import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

import forklab
from forklab.stats.comparisons import declared_contrasts
from forklab.stats.contrasts.kinds import DifferenceContrast
from forklab.stats.contrasts.ranking import RankingContrast, rankings
from forklab.stats.indexing import index_scores
from forklab.stats.records import ITEM_COLUMNS, ArmInfo, Design, EvalInfo, Records, Size
from forklab.stats.sizes.places import places_at, promoted
from forklab.stats.sizes.pooling import grid_effects

SCORE, LARGEST, BUDGET = "olmes_macro_accuracy", "1B", 0.25
RANKING, DIFFERENCE = (
    RankingContrast(eval=("bench",), at="end"),
    DifferenceContrast(eval=("bench",), at="end"),
)


def records_of(values: dict[str, np.ndarray], size: Size | None, contrast: object = RANKING) -> Records:
    """`values` has each arm's seeds × items. The first arm is the control."""
    control, (seeds, items) = next(iter(values)), next(iter(values.values())).shape
    rows = [
        (arm, seed, "end", "bench", "score", str(item), table[seed, item])
        for arm, table in values.items()
        for seed, item in product(range(seeds), range(items))
    ]
    arms = tuple(ArmInfo(arm, arm, None if arm == control else control) for arm in values)
    evals = (EvalInfo("bench", "imported", "score", better={"score": "higher"}),)
    design = Design("simulated", arms, tuple(range(seeds)), evals, {"best": contrast}, size=size)
    return Records(design, pd.DataFrame(rows, columns=ITEM_COLUMNS))


def best_first(values: dict[str, np.ndarray], size: Size) -> list[str]:
    return [place.arm for place in places_at(records_of(values, size))]


def promotion(table: pd.DataFrame) -> None:
    """`analyze --size` on the table up to each size, judged by the means at the largest."""
    sizes, truth = (
        list(table["size"].unique()),
        table[table["size"] == LARGEST].groupby("recipe")[SCORE].mean(),
    )
    print("| Up to | Promoted | The leader loses | The best promoted arm loses | Pairs in the order of 1B |")
    table = table.drop(columns=["step", "tokens", "flops"])
    agreement = {each.size: each.pairs for each in forklab.analyze(table, size="size").sizes.agreement}
    for at, size in enumerate(sizes[:-1]):
        found = forklab.analyze(table[table["size"].isin(sizes[: at + 1])], size="size").sizes
        leader, best = (
            100 * (truth.max() - truth[arms].max()) for arms in ([found.leaders[size]], [*found.promote])
        )
        print(f"| {size} | {len(found.promote)} | {leader:.2f} | {best:.2f} | {agreement[size]:.0%} |")


def replay(table: pd.DataFrame) -> None:
    """A ladder of three sizes. With one seed for each run, it is replayed on all 27 choices of seeds."""
    sizes, flops = list(table["size"].unique()), table.groupby("size")["flops"].first()
    runs = {key: rows[SCORE].to_numpy()[:, None] for key, rows in table.groupby(["size", "recipe"])}
    arms = list(table["recipe"].unique())
    truth = {arm: runs[LARGEST, arm].mean() for arm in arms}
    print("| Sizes | Arms | Cost | Points lost with one seed | The worst of the 27 | With three seeds |")
    for first in sizes[: sizes.index("300M") + 1]:
        middle, half = "530M" if first == "300M" else "300M", len(promoted(arms))
        spent = len(arms) * flops[first] + half * flops[middle]
        last = int((BUDGET * len(arms) * flops[LARGEST] - spent) // flops[LARGEST])
        losses = []
        for seeds in [*product([[0], [1], [2]], repeat=3), [[0, 1, 2]] * 3]:
            left = arms
            for size, count, own in zip((first, middle, LARGEST), (half, last, 1), seeds, strict=True):
                left = best_first({arm: runs[size, arm][own] for arm in left}, Size(size))[:count]
            losses.append(100 * (max(truth.values()) - truth[left[0]]))
        cost = (spent + last * flops[LARGEST]) / (len(arms) * flops[LARGEST])
        figures = f"{cost:.1%} | {np.mean(losses[:-1]):.2f} | {max(losses[:-1]):.2f} | {losses[-1]:.2f}"
        print(f"| {first}, {middle}, {LARGEST} | {len(arms)}, {half}, {last} | {figures} |")


def finds_a_winner(rng: np.random.Generator, contrast: object, apart: bool, seeds: int = 5) -> bool:
    """Twelve equal arms, of which three go on. An arm's luck on a seed or an item holds at each size.

    Without `apart`, the last size is scored on the seeds and the items that chose.
    """
    arms, items, split = [f"arm{number}" for number in range(12)], 36, ("bench",) if apart else ()
    on_seeds = {arm: rng.normal(0, 0.2, (2, seeds, 1)) for arm in arms}
    on_items = {arm: rng.normal(0, 1, items) for arm in arms}

    def scores(names: list[str], at: int) -> dict[str, np.ndarray]:
        return {arm: on_seeds[arm][at] + on_items[arm] + rng.normal(0, 0.5, (seeds, items)) for arm in names}

    order = best_first(scores(arms, 0), Size("small", last=False, split_evals=split))
    going_on = list(dict.fromkeys([*(arms[:1] if contrast is DIFFERENCE else []), *order]))[:3]
    records = records_of(scores(going_on, int(apart)), Size("large", split_evals=split), contrast)
    evidence = records.design, index_scores(records), ()
    differs = any(row.verdict != "inconclusive" for row in declared_contrasts(*evidence))
    return differs or any(not row.could_be_best for row in rankings(*evidence))


def ladders(studies: int = 1000) -> None:
    print("| Contrast | forklab | On the seeds and items that chose |")
    for contrast in (RANKING, DIFFERENCE):
        rng = np.random.default_rng(0)
        rates = (
            np.mean([finds_a_winner(rng, contrast, apart) for _ in range(studies)]) for apart in (True, False)
        )
        print("| `{}` | {:.1%} | {:.1%} |".format(contrast.kind, *rates))


def has_verdict(differences_SP: np.ndarray) -> bool:
    """Whether the pooled effect of an arm with these leads, by seed and size, gets a verdict."""
    *smaller, largest = (
        records_of(
            {"control": base, "arm": base + lead[:, None]}, Size(str(at), value=at, unit="size"), DIFFERENCE
        )
        for at, lead in enumerate(differences_SP.T, start=1)
        for base in [at + np.arange(len(lead))[:, None] / 7]
    )
    records = replace(largest, smaller=tuple(smaller))
    (effect,) = grid_effects(records, records.design, index_scores(records), ())
    return effect.pooled.verdict != "inconclusive"


def grids(studies: int = 1000) -> None:
    print("| Share of the noise that follows the seed | False verdicts | Verdicts when all 18 runs are won |")
    for share in (0, 0.5, 0.9):
        rng = np.random.default_rng(0)
        noise = rng.normal(0, share**0.5, (10 * studies, 3, 1))
        noise = noise + rng.normal(0, (1 - share) ** 0.5, (10 * studies, 3, 6))
        won = (noise + 1.5)[(noise > -1.5).all(axis=(1, 2))]
        false, true = (
            np.mean([has_verdict(each) for each in drawn]) for drawn in (noise[:studies], won[: studies // 4])
        )
        print(f"| {share:.0%} | {false:.1%} | {true:.1%} |")


if __name__ == "__main__":
    parts = sys.argv[2:] or ["promotion", "replay", "ladders", "grids"]
    for part in (promotion, replay):
        if part.__name__ in parts:
            part(pd.read_csv(sys.argv[1]))
    for simulation in (ladders, grids):
        if simulation.__name__ in parts:
            simulation()
