"""What a contrast's rows are measured on: which evals and, for a contrast with `tune`, which arms."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np

from forklab.stats.contrasts.base import BaseContrast, Choice, contrasts_of
from forklab.stats.records import OVERALL, ArmInfo, Design, EvalInfo
from forklab.stats.scores import Scores, ScoreTable, first_seeds, kin_of, later_seeds, measure
from forklab.study.evals import Direction
from forklab.wording import counted, some


@dataclass(frozen=True)
class Target:
    """One eval, the benchmarks of `overall`, or the two evals of a `minus`."""

    eval: str
    metric: str
    tables: tuple[ScoreTable, ...]  # empty when any of them has no records
    rate: bool
    headline: bool

    @property
    def subtracts(self) -> bool:
        return any(table.factor < 0 for table in self.tables)

    def without(self, names: Collection[str]) -> tuple[ScoreTable, ...]:
        """The tables of an `overall` that leaves out these evals, in which the others keep their weights."""
        rest = [table for table in self.tables if table.info.name not in names]
        return _weighted(rest, [1.0] * len(rest))

    @property
    def better(self) -> Direction | None:
        """Which way is better, if all its tables agree on that."""
        directions = {table.info.better.get(table.metric) for table in self.tables}
        return directions.pop() if len(directions) == 1 else None


def targets_of(design: Design, scores: Scores, contrast: BaseContrast) -> list[Target]:
    # An eval whose data failed to load has no record at all.
    infos = {name: EvalInfo(name, "unknown", "unknown") for name in contrast.evals()}
    infos |= {info.name: info for info in design.evals}
    singles, benchmarks = [], []
    for name in contrast.evals():
        metric = contrast.metric or infos[name].metric
        table = scores.tables.get((name, metric))
        singles.append(Target(name, metric, (table,) if table else (), metric in infos[name].rates, False))
        if infos[name].role == "benchmark":
            benchmarks.append(singles[-1])
    if contrast.minus:
        return [_subtracted(*singles), *(singles if contrast.tests_each_side else ())]
    recorded = [target for target in benchmarks if target.tables]
    metrics = {target.metric for target in recorded}
    opposed = {"higher", "lower"} <= {infos[target.eval].better.get(target.metric) for target in recorded}
    scales = {infos[target.eval].scale_of(target.metric) for target in recorded}
    # A mean of a rate and a loss, or of a good and a bad thing, would be a number with no meaning.
    if len(benchmarks) > 1 and not opposed and len(scales) == 1:
        complete = len(recorded) == len(benchmarks)
        weights = [contrast.weights().get(target.eval, 1.0) for target in benchmarks]
        tables = _weighted([target.tables[0] for target in benchmarks], weights) if complete else ()
        metric = metrics.pop() if len(metrics) == 1 else "mean"
        return [Target(OVERALL, metric, tables, recorded[0].rate, True), *singles]
    headlines = {target.eval for target in benchmarks or singles}
    return [replace(target, headline=target.eval in headlines) for target in singles]


def _weighted(tables: Sequence[ScoreTable], weights: Sequence[float]) -> tuple[ScoreTable, ...]:
    """Tables are averaged, so each is scaled by its weight over the mean weight."""
    pairs = list(zip(tables, weights, strict=True))
    total = sum(table.factor * weight for table, weight in pairs)
    return tuple(_scaled(table, weight * len(pairs) / total) for table, weight in pairs)


def other_judges(scores: Scores, target: Target) -> Iterator[tuple[str, list[ScoreTable]]]:
    """Each other judge that all its evals have, with the tables that stand in for the target's."""
    judges = target.tables[0].info.judges
    for metric in judges if target.metric in judges else ():
        found = [scores.tables.get((table.info.name, metric)) for table in target.tables]
        tables = [table for table in found if table]
        if metric != target.metric and len(tables) == len(found):
            pairs = zip(tables, target.tables, strict=True)
            yield judges[metric], [_scaled(new, old.factor) for new, old in pairs]


def _subtracted(first: Target, second: Target) -> Target:
    # Tables are averaged, so twice the one and minus twice the other give their difference.
    parts = zip((*first.tables, *second.tables), (2.0, -2.0), strict=True)
    scaled = (_scaled(table, factor) for table, factor in parts) if first.tables and second.tables else ()
    # A larger effect on one eval than on another is neither better nor worse.
    tables = tuple(replace(table, info=replace(table.info, better={})) for table in scaled)
    return Target(f"{first.eval} minus {second.eval}", first.metric, tables, first.rate, True)


def _scaled(table: ScoreTable, factor: float) -> ScoreTable:
    if factor == 1:
        return table
    cells, derived = (
        {cell: factor * values for cell, values in part.items()} for part in (table.cells, table.derived)
    )
    return replace(table, cells=cells, derived=derived, factor=factor * table.factor)


def a_third(units: Iterable[str]) -> tuple[str, ...]:
    """The order of the digests is the same for every metric, and unrelated to that of the file."""
    return tuple(sorted(set(units), key=lambda unit: crc32(unit.encode(errors="replace")))[::3])


def set_aside(scores: Scores, evals: Collection[str], choosing: bool) -> Scores:
    """Splits these evals: a third of their items, or of their clusters, chooses, and the rest is scored."""

    def part(table: ScoreTable) -> ScoreTable:
        units = [table.info.clusters.get(item, item) for item in table.items]
        if table.info.name not in evals or len(set(units)) < 3:
            return table
        third = set(table.info.choosing or a_third(units))
        return table.part(kept=np.array([(unit in third) == choosing for unit in units]))

    return replace(scores, tables={key: part(table) for key, table in scores.tables.items()})


def _chosen_and_scored(contrast: BaseContrast) -> set[str]:
    """The evals that would both choose a level and be scored at it."""
    if contrast.tune is None:
        return set()
    return set(contrast.evals()) & ({contrast.tune.by} if contrast.tune.by else set(contrast.eval))


def scored_part(design: Design, scores: Scores, contrast: BaseContrast) -> tuple[Design, Scores]:
    """The seeds and items of a contrast, which leave out those that its tuning or a ladder chose on."""
    design, scores = later_seeds(design, scores, contrast.tuning_seeds())
    split = _chosen_and_scored(contrast).union(design.size.split_evals if design.size else ())
    return design, set_aside(scores, split, choosing=False)


def with_choices(design: Design, scores: Scores) -> Design:
    """The design in which each contrast that has `tune` knows its arms."""
    contrasts = {
        name: contrast.choosing(_choose(design, scores, contrast)) if contrast.tune else contrast
        for name, contrast in contrasts_of(design).items()
    }
    return replace(design, contrasts=contrasts)


def _choose(design: Design, scores: Scores, contrast: BaseContrast) -> dict[str, Choice]:
    """Each arm's best level of the swept factor, chosen on seeds that the contrast then leaves out."""
    tune = contrast.tune
    assert tune is not None
    kin = sorted(kin_of(scores, scores.seeds[: tune.seeds]))
    design, scores = first_seeds(design, scores, tune.seeds)
    whole, scores = scores, set_aside(scores, _chosen_and_scored(contrast), choosing=True)
    split = any(len(table.items) < len(whole.tables[key].items) for key, table in scores.tables.items())
    chooser = {"eval": (tune.by,), "metric": None} if tune.by else {}
    asked = contrast.model_copy(update=chooser | {"minus": None})
    target = next(target for target in targets_of(design, scores, asked) if target.headline)
    sign = -1.0 if target.better == "lower" else 1.0

    def merit(arm: ArmInfo) -> tuple[int, float]:
        """A level at which a run diverged ranks below every level at which fewer did."""
        found = measure(scores, target.tables, {(arm.name, contrast.stages()[-1]): sign})
        return -len(found.lost_seeds), found.interval.estimate if found.interval else -np.inf

    groups: dict[tuple[object, ...], list[ArmInfo]] = {}
    for arm in design.arms:
        others = (level for factor, level in arm.factors.items() if factor != tune.over)
        groups.setdefault((arm.family, *others), []).append(arm)
    choices: dict[str, Choice] = {}
    for arms in groups.values():
        best = max(arms, key=merit)
        way = "lowest" if sign < 0 else "highest"
        note = f"{best.name} had the {way} {target.eval} of {counted(len(arms), 'level')} of {tune.over}"
        note += f" on {'seed' if tune.seeds == 1 else 'seeds'} {some(scores.seeds, 8)}"
        note += f"{' and a third of the items' if split else ''}, which this leaves out."
        if kin:
            note += f" It also leaves out the seeds that start from the same runs: {some(kin, 8)}."
        values = [arm.factor_values[tune.over] for arm in arms if tune.over in arm.factor_values]
        if len(values) == len(arms) and best.factor_values[tune.over] in (min(values), max(values)):
            note += " It is at an end of the sweep, so a better level may lie beyond."
        choices |= {arm.name: Choice(best.name, note) for arm in arms}
    return choices
