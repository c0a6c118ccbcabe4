"""How verdicts fare with few seeds: on public tables of real runs, and in simulation.

Usage: python benchmarks/replicates.py PART [DRAWS] [TABLES]

PART is `public`, `rankings`, `screening` or `sound`. TABLES is a folder with datadecide.csv, multiberts.csv
and nanogpt/curves.csv.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import forklab
from forklab.stats.contrasts.ranking import RankingContrast, rankings
from forklab.stats.records import ArmInfo, Design, EvalInfo
from forklab.stats.scores import Scores, ScoreTable
from forklab.stats.stopping import next_look
from forklab.study.schema import StudyFile

INFO = EvalInfo("score", "imported", "score", better={"score": "higher"})
BEST = {"best": RankingContrast(eval=("score",), at="end")}


def told_apart(frame: pd.DataFrame) -> bool:
    rows = forklab.analyze(frame, control=frame["arm"].iloc[0]).contrasts
    return any(row.verdict in ("higher", "lower") for row in rows)


def public(draws: int, folder: Path, rng: np.random.Generator) -> None:
    table = pd.read_csv(folder / "datadecide.csv").rename(columns={"olmes_macro_accuracy": "acc"})
    for size in ("150M", "1B"):
        runs = table[table["size"] == size]
        runs = runs.assign(arm=runs["recipe"], seed=runs.groupby("recipe").cumcount())
        rows = forklab.analyze(runs[["arm", "seed", "acc"]], rank=True).rankings
        kept, bound = sum(row.could_be_best for row in rows), 100 * rows[0].trails_at_most
        print(f"DataDecide {size}: {kept} could be best, and the leader trails by at most {bound:.2f} points")

    table = pd.read_csv(folder / "multiberts.csv").rename(
        columns={"pretrain_seed": "base", "accuracy": "acc"}
    )
    tasks, found = [runs for _, runs in table.groupby("task")], []
    for draw in range(draws):
        arms = dict(zip(rng.permutation(25)[:8], "aaaabbbb", strict=True))
        runs = tasks[draw % len(tasks)]
        runs = runs.assign(arm=runs["base"].map(arms)).dropna().sort_values(["arm", "base"])
        runs = runs.assign(seed=runs.groupby("arm").cumcount())[["arm", "seed", "base", "acc"]]
        found.append([told_apart(runs), told_apart(runs.drop(columns="base"))])
    print("MultiBERTs told apart: {:.1%} with `base`, {:.1%} without".format(*np.mean(found, axis=0)))

    table = pd.read_csv(folder / "nanogpt" / "curves.csv")
    ends = table[table["step"] == table.groupby("result")["step"].transform("max")]
    recipes, found = (
        [runs["val_loss"].to_numpy() for _, runs in ends.groupby("result") if len(runs) >= 18],
        [],
    )
    for draw in range(draws):
        losses = rng.permutation(recipes[draw % len(recipes)])[:18]
        runs = pd.DataFrame({"arm": np.repeat(list("abcdef"), 3), "seed": [0, 1, 2] * 6, "loss": losses})
        ranked = forklab.analyze(runs, rank=True).rankings
        found.append([told_apart(runs), not all(row.could_be_best for row in ranked)])
    print("nanogpt told apart: {:.1%} against a control, {:.1%} in a ranking".format(*np.mean(found, axis=0)))


def rank(values_AS: np.ndarray, counts: dict[str, int], looks: tuple[int, ...] = ()) -> tuple[Design, list]:
    seeds = np.arange(max(counts.values()))
    arms = tuple(ArmInfo(name, name, None) for name in counts)
    design = Design("simulated", arms, tuple(seeds.tolist()), (INFO,), BEST, looks=looks, seed_counts=counts)
    run = {(arm, "end"): seeds < count for arm, count in counts.items()}
    cells = {
        cell: np.where(has, values_AS[int(cell[0]), seeds], np.nan)[:, None] for cell, has in run.items()
    }
    table = ScoreTable(INFO, "score", ["all"], None, cells, run)
    return design, rankings(design, Scores(design.seeds, {("score", "score"): table}, {}))


def three_seeds(draws: int, rng: np.random.Generator) -> None:
    """The hardest case: one arm is far behind and the other 24 are equal. The first counts as the best."""
    for name, spreads in {
        "equal SDs": np.ones(25),
        "SDs from 3 down to 1": np.geomspace(3, 1, 25),
        "SDs from 1 up to 3": np.geomspace(1, 3, 25),
        "the best arm alone has three times the SD": np.r_[3, np.ones(24)],
    }.items():
        studies = rng.normal(size=(draws, 25, 3)) * spreads[:, None]
        studies[:, 12] -= 20
        found = (rank(values, dict.fromkeys(map(str, range(25)), 3))[1] for values in studies)
        kept = np.mean([row.could_be_best for rows in found for row in rows if row.arm == "0"])
        print(f"{name}: the best arm is kept in {kept:.1%}", flush=True)


def screening(draws: int, rng: np.random.Generator) -> None:
    """Twelve arms under `until`, with the looks that a study file gets by default."""
    for first, lead in ((3, 2.0), (5, 2.0), (3, 0.0)):
        content = {
            "name": "s",
            "base": "m",
            "stages": {},
            "seeds": list(range(first)),
            "until": {"max_seeds": 40},
        }
        content["arms"] = {f"arm-{number}": {} for number in range(12)}
        content["contrasts"] = {"best": {"kind": "ranking", "eval": "score", "at": "end"}}
        looks, found = StudyFile.model_validate(content).looks(), []
        for _ in range(draws):
            values = rng.normal(size=(12, 40)) + lead * (np.arange(12) == 0)[:, None]
            values[11] -= 0 if lead else 20  # The hardest case, as above.
            decision = dict.fromkeys(map(str, range(12)), first)
            while isinstance(decision, dict):
                design, rows = rank(values, counts := decision, looks)
                decision = next_look(design, [], rows)
            left = [row.arm for row in rows if row.could_be_best]
            found.append(
                [sum(counts.values()), left == ["0"], len(left) == 1 and left != ["0"], "0" not in left]
            )
        runs, named, wrong, lost = np.mean(found, axis=0)
        outcome = (
            f"the leader named in {named:.1%}, another in {wrong:.1%}, the leader ruled out in {lost:.1%}"
        )
        print(f"from {first} seeds, a lead of {lead:g} SD: {runs:.0f} runs; {outcome}", flush=True)


def sound(draws: int, rng: np.random.Generator) -> None:
    """Protections of three arms that start alike, with noisy starts and a few values missing at random."""
    for seeds, items, missing in ((3, 100, 0), (5, 300, 0), (10, 300, 0), (5, 300, 0.005)):
        index = pd.MultiIndex.from_product([list("abc"), range(seeds), ["sft", "dpo"], range(items)])
        runs, withheld = index.to_frame(index=False, name=["arm", "seed", "stage", "item"]), []
        for _ in range(draws):
            rates = np.array([0.8, 0.6])[:, None] + rng.normal(0, 0.03, (3, seeds, 2, 1))
            rates[2, :, 1] += 0.1
            values = (rng.random((3, seeds, 2, items)) < rates + rng.uniform(-0.1, 0.1, items)).ravel()
            frame = runs.assign(acc=np.where(rng.random(len(values)) < missing, np.nan, values))
            rows = forklab.analyze(frame, control="a", from_stage="sft", to_stage="dpo").contrasts
            withheld.append(any(row.withheld for row in rows))
        print(
            f"{seeds} seeds, {items} items, {missing:.1%} missing: {np.mean(withheld):.1%} withheld",
            flush=True,
        )


def main(part: str, draws: str = "1000", tables: str = ".") -> None:
    rng = np.random.default_rng(0)
    if part == "public":
        public(int(draws), Path(tables), rng)
    else:
        {"rankings": three_seeds, "screening": screening, "sound": sound}[part](int(draws), rng)


if __name__ == "__main__":
    main(*sys.argv[1:])
