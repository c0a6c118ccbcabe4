"""A contrast item by item: which items carry it, and whether any of them stands out from the seeds' noise.

The largest of many noisy effects is always large. So items are chosen on some seeds and scored on others.
Axes: S is seeds, F is folds of seeds, I is items, and K is the number of items that are chosen.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from forklab.stats.contrasts.unpaired import are_unpaired
from forklab.stats.scores import Scores, ScoreTable, Tables, Weights, measure

ALPHA = 0.05
LEAST_SEEDS = 3  # With two, scores of 0 or 1 agree by chance more often than the test allows for.
_MOST_FOLDS, _ROTATIONS = 9, 199
_FOLDS_FOR_SIGNS = 7  # Fewer folds have too few patterns of signs for a small p.
_MOST_CANDIDATES = 2000  # The test looks at the items that vary most, which bounds its time.


@dataclass(frozen=True)
class ItemEffects:
    """Each item's part in a weighted sum of cells."""

    items: list[tuple[ScoreTable, int]]  # Each item's table, and its column there.
    effects_I: np.ndarray  # The mean over seeds.
    weights_I: np.ndarray  # Its weight in the contrast's mean. The weights add up to 1.
    by_seed_SI: np.ndarray  # One row for each independent replicate. NaN where there is no value.
    rows: dict[str, np.ndarray]  # For each arm, the place of each replicate among the study's seeds.


@dataclass(frozen=True)
class Concentration:
    """How unevenly an effect lies on the items, measured on seeds that had no part in choosing them."""

    # The chance of items that stand out as much if all have the same true effect. None with too few seeds.
    p: float | None
    standing_out_I: np.ndarray
    held_out_I: np.ndarray  # An item's mean effect in the folds for which the other seeds chose it, or NaN.
    tenth: int  # A tenth of the items, rounded up.
    tenth_share: float | None  # The share of the contrast that the leading tenth carries.


def item_effects(scores: Scores, tables: Tables, weights: Weights, less: float = 0.0) -> ItemEffects | None:
    """The effects on the seeds that the contrast uses. None if no item has one."""
    arms = list(dict.fromkeys(arm for arm, _ in weights))
    # Arms whose seeds do not pair up are independent, so their seeds may be set against each other in order.
    sides = [[arm] for arm in arms] if len(arms) == 2 and are_unpaired(scores, *arms) else [arms]
    parts = [{cell: weight for cell, weight in weights.items() if cell[0] in side} for side in sides]
    found = [measure(scores, tables, part) for part in parts]
    if not all(each.interval for each in found):
        return None
    replicates = min(len(each.replicates) for each in found)
    means, by_seed, rows = [], [], dict[str, np.ndarray]()
    for side, part, each in zip(sides, parts, found, strict=True):
        sums_SI = np.hstack([_weighted_sum(table, part) for table in tables])
        places = np.array([scores.seeds.index(seed) for seed in each.replicates[:replicates]])
        means.append(_mean(sums_SI[~np.isin(scores.seeds, each.lost_seeds)]))
        by_seed.append(sums_SI[places])
        rows |= dict.fromkeys(side, places)
    # Equal cells must cancel exactly, or rounding would pass for an effect on which all seeds agree.
    effects_I, by_seed_SI = (np.round(np.sum(part, axis=0) - less, 12) for part in (means, by_seed))
    kept_I = ~np.isnan(effects_I)
    items = [(table, column) for table in tables for column in range(len(table.items))]
    kept_by_table = np.split(kept_I, np.cumsum([len(table.items) for table in tables])[:-1])
    if not all(kept.any() for kept in kept_by_table):
        return None
    shares = [_weights(table, kept, weights) for table, kept in zip(tables, kept_by_table, strict=True)]
    return ItemEffects(
        [item for item, kept in zip(items, kept_I, strict=True) if kept],
        effects_I[kept_I],
        np.concatenate(shares) / len(tables),
        by_seed_SI[:, kept_I],
        rows,
    )


def _weighted_sum(table: ScoreTable, weights: Weights) -> np.ndarray:
    """In the eval's own unit. A weighted `overall` has multiplied the table by its `factor`."""
    return np.sum([weight * table.values(cell) for cell, weight in weights.items()], axis=0) / table.factor


def _weights(table: ScoreTable, kept_I: np.ndarray, weights: Weights) -> np.ndarray:
    """A loss weighs an item by its tokens. Otherwise each cluster counts once."""
    if known := [table.item_weights[cell] for cell in weights if cell in table.item_weights]:
        sizes_I = np.mean(known, axis=0)[kept_I]
    elif table.item_weights:
        sizes_I = next(iter(table.item_weights.values()))[kept_I]
    elif table.clusters is not None:
        sizes_I = 1 / np.bincount(table.clusters[kept_I])[table.clusters[kept_I]]
    else:
        sizes_I = np.ones(kept_I.sum())
    return table.factor * sizes_I / sizes_I.sum()


def _mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(axis=axis).filled(np.nan)


def concentration(by_seed_SI: np.ndarray, weights_I: np.ndarray) -> Concentration | None:
    """Leaves out each fold of seeds in turn. None if there is only one seed or one item."""
    seeds, items = by_seed_SI.shape
    if seeds < 2 or items < 2:
        return None
    folds = np.array_split(np.arange(seeds), min(seeds, _MOST_FOLDS))
    # How far each item is from its seed's mean effect. A missing value is evidence for nothing.
    excess_SI = np.nan_to_num(np.round(by_seed_SI - _mean(by_seed_SI, axis=1)[:, None], 12))
    excess_FI = np.array([excess_SI[fold].sum(axis=0) / math.sqrt(len(fold)) for fold in folds])
    p, count = _test(excess_FI, math.ceil(items / 4)) if seeds >= LEAST_SEEDS else (None, 0)

    effects_I = np.nan_to_num(_mean(by_seed_SI))
    overall = effects_I @ weights_I
    leading = np.argsort(-np.abs(excess_FI.sum(axis=0)), kind="stable")[:count]
    # An item that moves less than the others is unusual too, but it does not carry the effect.
    standing_out_I = np.isin(np.arange(items), leading) & (np.abs(effects_I) > 2 * abs(overall))
    standing_out_I &= p is not None and p <= ALPHA

    tenth, carried, held_out_SI = math.ceil(items / 10), 0.0, np.full((seeds, items), np.nan)
    for fold in folds:
        others_I = np.nan_to_num(_mean(np.delete(by_seed_SI, fold, axis=0)))
        chosen = np.argsort(-np.abs(others_I), kind="stable")[: max(tenth, standing_out_I.sum())]
        held_out_SI[np.ix_(fold, chosen)] = by_seed_SI[np.ix_(fold, chosen)]
        carrying = np.argsort(-np.sign(overall) * others_I, kind="stable")[:tenth]
        carried += np.nansum(by_seed_SI[np.ix_(fold, carrying)] * weights_I[carrying])
    total = np.nansum(by_seed_SI * weights_I)
    return Concentration(
        p, standing_out_I, _mean(held_out_SI), tenth, float(carried / total) if total else None
    )


def _test(excess_FI: np.ndarray, most: int) -> tuple[float, int]:
    """The p of the best held-out score, and the number of items that gives that score.

    If no item differs from the others, the folds are independent draws around zero, and they are as likely
    with other signs or, for normal noise, rotated (Langsrud 2005). That holds however the items are
    correlated, which matters because one lucky seed moves many items at once.
    """
    # Signs and rotations keep each item's sum of squares, so choosing candidates by it biases nothing.
    candidates = np.argsort(-(excess_FI**2).sum(axis=0), kind="stable")[:_MOST_CANDIDATES]
    excess_FI = excess_FI[:, candidates]
    observed_K = _held_out_scores(excess_FI, most)
    if observed_K.max() <= 0:
        return 1.0, 0
    rivals = [_held_out_scores(mixing @ excess_FI, most).max() for mixing in _mixings(len(excess_FI))]
    beaten = sum(rival >= observed_K.max() * (1 - 1e-9) for rival in rivals)
    return float(1 + beaten) / (1 + len(rivals)), int(observed_K.argmax()) + 1


def _mixings(folds: int) -> np.ndarray:
    """Matrices that turn the folds into others that are as likely. The identity is left out."""
    if folds >= _FOLDS_FOR_SIGNS:  # Flipping every sign changes no score, so the first fold keeps its sign.
        return np.array([np.diag((1, *signs)) for signs in itertools.product((1, -1), repeat=folds - 1)][1:])
    bases, triangles = np.linalg.qr(np.random.default_rng(0).normal(size=(_ROTATIONS, folds, folds)))
    return bases * np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]


def _held_out_scores(excess_FI: np.ndarray, most: int) -> np.ndarray:
    """For each number of items: how far each fold moves the way that the other folds' leading items do."""
    others_FI = excess_FI.sum(axis=0) - excess_FI
    chosen_FK = np.argsort(-np.abs(others_FI), axis=1, kind="stable")[:, :most]
    agreement_K = np.take_along_axis(np.sign(others_FI) * excess_FI, chosen_FK, axis=1).mean(axis=0)
    return agreement_K.cumsum() / np.sqrt(np.arange(1, len(agreement_K) + 1))
