"""How often a search confirms a gain, with simulated scores. mixture.md has the method and the figures.

python benchmarks/search.py [SEARCHES]
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from forklab.randomness import stream
from forklab.runner.collect import arm_info
from forklab.runner.search import after_round, first_round, with_mix_records
from forklab.stats.records import ITEM_COLUMNS, Design, EvalInfo, Records
from forklab.stats.results import summarise
from forklab.study.load import Study, load_study
from forklab.study.references import measured_stages

SOURCES, ITEMS = ("web", "code", "maths"), 60
# From an eval, a stage and the shares to the expected loss of each item.
Truth = Callable[[str, str, np.ndarray], np.ndarray | float]


def loss_study(evals: tuple[str, ...] = ("goal",), **keys: Any) -> dict[str, Any]:
    """A study whose files are never read."""
    window = {"kind": "pretrain", "data": {"web": 2, "code": 1, "maths": 1}, "tokens": 1000}
    return {
        "name": "simulated",
        "base": "model",
        "data": {name: {"path": f"{name}.jsonl"} for name in (*SOURCES, "chats", "test")},
        "stages": {"window": window, "sft": {"kind": "sft", "data": "chats", "steps": 1}},
        "evals": {name: {"kind": "loss", "data": "test"} for name in evals},
        **keys,
    }


def simulated_records(study: Study, truth: Truth, noise: float) -> Records:
    """Each run adds noise to all its items together, and again to each item."""
    rows, file = [], study.file
    for arm in study.arms:
        window = arm.recipe.stages["window"]
        shares = np.array([window.mix()[0].weights.get(name, 0) for name in SOURCES])
        for seed in study.seeds(arm.name):
            rng = stream("simulated", seed, window.reshuffle, str(shares))
            for name in file.evals:
                for stage in measured_stages(file, name):
                    values = truth(name, stage, shares) + noise * (rng.normal() + rng.normal(size=ITEMS))
                    rows += [
                        (arm.name, seed, stage, name, "loss", f"q{at}", v) for at, v in enumerate(values)
                    ]
    items = pd.DataFrame(rows, columns=list(ITEM_COLUMNS))
    return with_mix_records(study, Records(simulated_design(study), items))


def simulated_design(study: Study) -> Design:
    file = study.file
    return Design(
        name=file.name,
        arms=tuple(arm_info(arm, study.arms[0] if arm.control else None) for arm in study.arms),
        seeds=study.seeds(),
        seed_counts={arm: count for arm, count in study.seed_counts.items() if count < len(study.seeds())},
        evals=tuple(EvalInfo(name, "loss", "loss", better={"loss": "lower"}) for name in file.evals),
        contrasts=file.contrasts,
    )


def simulated_search(
    content: dict[str, Any], truth: Truth, noise: float, upper: tuple[float, ...] = (1, 1, 1)
) -> Records:
    study = first_round(load_study(content), upper)
    while following := after_round(study, records := simulated_records(study, truth, noise)):
        study = following
    return records


def main(searches: int) -> None:
    print("| Sources | Searches | Trusted | Tested on fresh seeds | Gain confirmed |")
    for name, taste in (("alike", 0.0), ("alike on average", 30.0)):
        found = []
        for number in range(searches):
            # Each item prefers some sources, but no source is better over all the items that could be drawn.
            tastes = np.random.default_rng(number).normal(0, taste, (ITEMS, len(SOURCES)))
            search = {"stage": "window", "goal": {"eval": "goal"}, "runs": 12}
            content = loss_study(search=search, seeds=[10 * number])
            records = simulated_search(content, lambda _, __, shares, each=tastes: each @ shares, 1.0)
            mixture = summarise(records).mixture
            found.append([mixture.trusted, bool(mixture.confirmed), mixture.beats_control])
        print("|", " | ".join(map(str, [name, searches, *np.sum(found, axis=0)])), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
