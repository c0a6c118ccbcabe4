"""Gathering the losses of single tokens for the records, within a limit on their size."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from forklab.nodes.evals import TOKENS, read_tokens
from forklab.planning.plan import Plan
from forklab.stats.records import Cell, TokenLosses

_MOST_VALUES = 200_000  # For each eval. That adds under 1 MB to records.zip.
_MOST_SEEDS = 10  # Of each arm and stage, since every seed's file has to be read.


def token_losses(plan: Plan, items: pd.DataFrame) -> Iterator[TokenLosses]:
    """For each eval whose nodes kept its tokens, those of the items on which the arms differ most."""
    keys: dict[str, dict[Cell, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    named = {stage for contrast in plan.study.file.contrasts.values() for stage in contrast.stages()}
    recorded = set(items[["arm", "seed"]].drop_duplicates().itertuples(index=False, name=None))
    for cell in (cell for cell in plan.evals.cells if (cell.arm, cell.seed) in recorded):
        if ("@" not in cell.stage or cell.stage in named) and (plan.store.path(cell.key) / TOKENS).is_file():
            keys[cell.eval][cell.arm, cell.stage][cell.key] = None
    for name, by_cell in keys.items():
        nodes = {cell: list(found)[:_MOST_SEEDS] for cell, found in by_cell.items()}
        first = next(iter(nodes.values()))[0]
        lengths = {item: len(tokens) for item, (tokens, _) in read_tokens(plan.store.path(first)).items()}
        order = [item for item in _by_disagreement(items[items["eval"] == name]) if lengths.get(item)]
        sizes = 2 * len(nodes) * np.cumsum([lengths[item] for item in order])
        if chosen := order[: max(1, int((sizes <= _MOST_VALUES).sum()))]:
            yield _gathered(plan, name, nodes, chosen)


def _by_disagreement(rows: pd.DataFrame) -> list[str]:
    """The items, by the largest gap between two arms' mean losses after one stage."""
    means = rows[rows["metric"] == "loss"].groupby(["item", "stage", "arm"], sort=False)["value"].mean()
    by_stage = means.groupby(["item", "stage"], sort=False)
    gaps = (by_stage.max() - by_stage.min()).groupby("item", sort=False).max()
    return list(gaps.sort_values(ascending=False, kind="stable").index)


def _gathered(plan: Plan, name: str, nodes: dict[Cell, list[str]], chosen: list[str]) -> TokenLosses:
    found = TokenLosses(name, {}, {item: {} for item in chosen})
    for (arm, stage), keys in nodes.items():
        seeds = [read_tokens(plan.store.path(key), chosen) for key in keys]
        for item in chosen:
            own = [seed[item] for seed in seeds if item in seed]
            # An arm with another tokenizer has other tokens, which cannot be set against these.
            rows = [nats for tokens, nats in own if tokens == found.tokens.setdefault(item, tokens)]
            if rows and np.isfinite(rows).all():
                halves = [np.mean(half, axis=0).round(4).tolist() for half in (rows[::2], rows[1::2]) if half]
                found.nats[item].setdefault(arm, {})[stage] = halves
    return found
