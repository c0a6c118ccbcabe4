"""From the table of item records to an array of seeds × items for each eval, metric, arm and stage."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np
import pandas as pd

from forklab.errors import InputError
from forklab.stats.lineage import BASE, split_step
from forklab.stats.progress import with_points
from forklab.stats.records import WEIGHT, Cell, Design, EvalInfo, Records
from forklab.stats.replicates import with_origins
from forklab.stats.scores import Scores, ScoreTable

_Tables = dict[tuple[str, str], ScoreTable]


def index_scores(records: Records) -> Scores:
    design, frame = records.design, records.items
    keys = {(run.arm, run.seed, run.stage): run.key for run in design.runs}
    keys |= {(arm.name, seed, BASE): base for arm in design.arms for seed, base in arm.seed_bases.items()}
    if frame.empty:
        return Scores(design.seeds, {}, keys)
    seeds = tuple(dict.fromkeys([*design.seeds, *(int(seed) for seed in frame["seed"].unique())]))
    seed_rows = pd.Index(seeds).get_indexer(frame["seed"].astype(int))
    codes, names = {}, {}
    for column in ("arm", "stage", "eval", "metric", "item"):
        codes[column], found = pd.factorize(frame[column], use_na_sentinel=False)
        names[column] = [str(name) for name in found]
    values = frame["value"].to_numpy(dtype=float, na_value=np.nan)
    values = np.where(np.isfinite(values), values, np.nan)
    cell_codes = codes["arm"] * len(names["stage"]) + codes["stage"]

    arm_order = {arm.name: place for place, arm in enumerate(design.arms)}
    stage_order = {name: place for place, name in enumerate(_stage_order(design, names["stage"]))}

    def in_study_order(cell: Cell) -> tuple[int, float, int]:
        stage, step = split_step(cell[1])
        return stage_order[stage], np.inf if step is None else step, arm_order[cell[0]]

    infos = {info.name: info for info in design.evals}
    tables = {}
    grouped = pd.Series(values).groupby([codes["eval"], codes["metric"]], sort=True).indices
    for (eval_code, metric_code), rows in sorted(grouped.items()):
        name, metric = names["eval"][eval_code], names["metric"][metric_code]
        info = infos.setdefault(name, EvalInfo(name, "unknown", metric))
        cell_at, cell_ids = pd.factorize(cell_codes[rows])
        item_at, item_ids = pd.factorize(codes["item"][rows])
        shape = (len(cell_ids), len(seeds), len(item_ids))
        matrix = _fill(name, shape, (cell_at, seed_rows[rows], item_at), values[rows])
        recorded = np.zeros(shape[:2], bool)
        recorded[cell_at, seed_rows[rows]] = True
        pairs = (divmod(int(code), len(names["stage"])) for code in cell_ids)
        cells = {(names["arm"][arm], names["stage"][stage]): at for at, (arm, stage) in enumerate(pairs)}
        order = sorted(cells, key=in_study_order)
        items = [names["item"][code] for code in item_ids]
        values_of = {cell: matrix[cells[cell]] for cell in order}
        seeds_of = {cell: recorded[cells[cell]] for cell in order}
        clusters = _cluster_numbers(info, items)
        tables[name, metric] = ScoreTable(info, metric, items, clusters, values_of, seeds_of)
    for name, metric in list(tables):
        if (name, metric + WEIGHT) in tables:
            tables[name, metric] = _weighted(tables[name, metric], tables.pop((name, metric + WEIGHT)))
    tables |= _metric_gaps(design, tables)
    eval_order = list(infos)
    tables = dict(sorted(tables.items(), key=lambda entry: eval_order.index(entry[0][0])))
    scores = Scores(seeds, _with_cut_replies(records, seeds, tables), keys, arm_seeds=design.arm_seeds)
    return with_points(design, with_origins(design, scores))


def _metric_gaps(design: Design, tables: _Tables) -> _Tables:
    """A table for each metric like `R_inv - R_vis` that a contrast names, if a model has one of each."""
    gaps = {}
    for contrast in design.contrasts.values():
        metric = contrast.metric or ""
        left, _, right = metric.partition(" - ")
        for name in contrast.evals():
            first, second = tables.get((name, left)), tables.get((name, right))
            if not (first and second) or (name, metric) in tables:
                continue
            if len(first.items) == 1 and first.items == second.items and not (first.rate or second.rate):
                both = [cell for cell in first.cells if cell in second.cells]
                cells = {cell: first.cells[cell] - second.cells[cell] for cell in both}
                recorded = {cell: first.recorded[cell] & second.recorded[cell] for cell in both}
                gaps[name, metric] = ScoreTable(first.info, metric, first.items, None, cells, recorded)
    return gaps


def _with_cut_replies(records: Records, seeds: tuple[int, ...], tables: _Tables) -> _Tables:
    # A refusal shows in the opening of a reply, so what follows cannot change its score.
    whole = {info.name: info for info in records.design.evals if not info.kind_class.scores_opening}
    where = attrgetter("eval", "arm", "stage", "seed", "item")
    cut = Counter(
        where(reply)
        for reply in records.completions
        if not reply.finished and reply.eval in whole
        if len(reply.text) < (whole[reply.eval].judge_window or math.inf)
    )
    replies = Counter(map(where, records.completions)) if cut else cut
    for key, table in tables.items():
        shares: dict[Cell, np.ndarray] = defaultdict(partial(np.zeros, (len(seeds), len(table.items))))
        columns = {item: at for at, item in enumerate(table.items)} if cut else {}
        for (name, arm, stage, seed, item), count in cut.items():
            if name == key[0] and item in columns:
                shares[arm, stage][seeds.index(seed), columns[item]] = (
                    count / replies[name, arm, stage, seed, item]
                )
        tables[key] = replace(table, cut=dict(shares))
    return tables


def _weighted(table: ScoreTable, weights: ScoreTable) -> ScoreTable:
    """An item that a cell has no weight for takes its mean weight in the other cells."""
    columns = pd.Index(weights.items).get_indexer(table.items)
    known = {cell: np.ma.masked_invalid(found).mean(axis=0) for cell, found in weights.cells.items()}
    usual = np.ma.stack(list(known.values())).mean(axis=0).filled(1.0)
    by_cell = {cell: own.filled(usual)[columns] for cell, own in known.items()}
    if (columns < 0).any() or any((found <= 0).any() for found in by_cell.values()):
        raise InputError(
            f"Eval '{table.info.name}' needs a '{weights.metric}' above 0 for each item of '{table.metric}'. "
            "Add the missing rows, or remove that metric to weigh items alike."
        )
    return replace(table, item_weights=by_cell)


def _stage_order(design: Design, measured: list[str]) -> list[str]:
    declared = [stage.name for arm in design.arms for stage in arm.stages]
    order = list(dict.fromkeys([BASE, *declared, *(split_step(stage)[0] for stage in measured)]))
    # Imported results have no tree, but an update's start still comes before its end.
    for contrast in design.contrasts.values() if not declared else ():
        places = sorted(order.index(stage) for stage in contrast.stages() if stage in order)
        if len(places) == 2:
            order[places[0]], order[places[1]] = contrast.stages()
    return order


def _fill(name: str, shape: tuple[int, ...], at: tuple[np.ndarray, ...], values: np.ndarray) -> np.ndarray:
    if np.prod(shape, dtype=float) > max(10 * len(values), 1e7):
        raise InputError(
            f"Eval '{name}' has {shape[2]:,} different items in {len(values):,} rows, so few of them repeat "
            "across arms, seeds and stages. Give an item the same id wherever it is measured."
        )
    filled = np.zeros(shape, bool)
    filled[at] = True
    if filled.sum() < len(values):
        raise InputError(
            f"Eval '{name}' has {len(values) - filled.sum():,} rows that repeat an arm, seed, stage, metric "
            "and item. Give each item its own id, and relate items through a cluster."
        )
    matrix = np.full(shape, np.nan)
    matrix[at] = values
    return matrix


def _cluster_numbers(info: EvalInfo, items: list[str]) -> np.ndarray | None:
    if not info.clusters:
        return None
    numbers: dict[object, int] = {}
    # An item with no cluster stands alone, even if a cluster happens to have its name.
    return np.array([numbers.setdefault(info.clusters.get(item, (item,)), len(numbers)) for item in items])
