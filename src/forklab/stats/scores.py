"""The item records as arrays, and the one way in which a weighted sum of them is measured."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from forklab.stats.interval import Interval, Unanimous, crossed_interval, fill_blanks
from forklab.stats.lineage import BASE, split_step
from forklab.stats.records import Cell, Design, EvalInfo
from forklab.study.contrasts import parse_point

Weights = Mapping[Cell, float]


@dataclass(frozen=True)
class ScoreTable:
    """One metric of one eval."""

    info: EvalInfo
    metric: str
    items: list[str]
    clusters: np.ndarray | None  # a cluster number per item
    cells: dict[Cell, np.ndarray]  # seeds × items; NaN where there is no finite value
    recorded: dict[Cell, np.ndarray]  # per seed: whether it has any row at all
    # Like `cells`, for points such as `dpo@last3` that contrasts name and no single checkpoint stands for.
    derived: dict[Cell, np.ndarray] = field(default_factory=dict)
    factor: float = 1.0  # What the recorded values have been multiplied by.
    item_weights: dict[Cell, np.ndarray] = field(default_factory=dict)  # Empty if items weigh alike.
    # Like `cells`: the share of an item's replies that the token limit cut. Only for cells that have any.
    cut: dict[Cell, np.ndarray] = field(default_factory=dict)

    def has(self, cell: Cell) -> bool:
        return cell in self.cells or cell in self.derived

    def values(self, cell: Cell) -> np.ndarray:
        return self.cells[cell] if cell in self.cells else self.derived[cell]

    @property
    def rate(self) -> bool:
        return self.metric in self.info.rates

    @property
    def span(self) -> float:
        """How far apart two of its values can be."""
        return abs(self.factor) if self.rate else np.inf

    def part(self, rows: slice | list[int] = slice(None), kept: np.ndarray | None = None) -> "ScoreTable":
        """The table with only these seeds, and only the items for which `kept` is true."""
        columns = slice(None) if kept is None else kept

        def of(matrices: dict[Cell, np.ndarray]) -> dict[Cell, np.ndarray]:
            return {cell: values[rows][:, columns] for cell, values in matrices.items()}

        return replace(
            self,
            items=np.array(self.items, object)[columns].tolist(),
            clusters=None if self.clusters is None else self.clusters[columns],
            cells=of(self.cells),
            recorded={cell: has[rows] for cell, has in self.recorded.items()},
            derived=of(self.derived),
            item_weights={cell: weights[columns] for cell, weights in self.item_weights.items()},
            cut=of(self.cut),
        )

    def stages(self) -> list[str]:
        return list(dict.fromkeys(stage for _, stage in self.cells))

    def whole_stages(self) -> list[str]:
        return [stage for stage in self.stages() if split_step(stage)[1] is None]

    def by_cluster(self, matrix: np.ndarray, kept: np.ndarray, cell: Cell | None = None) -> np.ndarray:
        """The kept columns of a seeds × items table, with related items averaged into one."""
        if self.item_weights:
            first = next(iter(self.item_weights))
            weights = self.item_weights.get(cell or first, self.item_weights[first])
            clusters = np.arange(len(self.items)) if self.clusters is None else self.clusters
            return _linearised(matrix[:, kept], weights[kept], clusters[kept])
        if self.clusters is None:
            return matrix[:, kept]
        _, cluster, sizes = np.unique(self.clusters[kept], return_inverse=True, return_counts=True)
        return np.array([np.bincount(cluster, row) / sizes for row in matrix[:, kept]])

    def seed_means(self, cell: Cell) -> list[float | None]:
        """Each seed's mean over the items that it has."""
        return [
            float(self.by_cluster(row[None], kept, cell).mean()) if (kept := ~np.isnan(row)).any() else None
            for row in self.values(cell)
        ]


def _linearised(values_SI: np.ndarray, weights_I: np.ndarray, clusters_I: np.ndarray) -> np.ndarray:
    """A value per cluster, such that their plain mean and its error are those of the weighted mean.

    This is the delta method for a ratio: the mean, plus each cluster's weighted deviations from it.
    """
    cluster = np.unique(clusters_I, return_inverse=True)[1]
    shares = weights_I / weights_I.sum()
    means = (values_SI * shares).sum(axis=1, keepdims=True)
    deviations = np.array([np.bincount(cluster, row) for row in (values_SI - means) * shares])
    return means + deviations * deviations.shape[1]


@dataclass(frozen=True)
class Crossings:
    """Where runs reach one level of progress. Runs that start beyond it or never reach it are left out."""

    level: float | None = None
    steps: dict[tuple[str, int], float] = field(default_factory=dict)  # By arm and seed.
    missed: tuple[tuple[str, int], ...] = ()
    problem: str = ""  # Why there is no level.


@dataclass(frozen=True)
class Scores:
    seeds: tuple[int, ...]
    tables: dict[tuple[str, str], ScoreTable]  # by eval and metric
    keys: dict[tuple[str, int, str], str]  # arm, seed, stage -> the key of its node
    matched: dict[str, Crossings] = field(default_factory=dict)  # By the point's name, such as `dpo@kl=0.2`.
    # By arm, seed and stage. Seeds with one origin, such as a pretraining, are one replicate between them.
    origins: dict[tuple[str, int, str], str] = field(default_factory=dict)
    arm_seeds: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # As in `Design`.
    copies: dict[Cell, list[int]] = field(default_factory=dict)  # Cells whose seeds are all one run.
    trained_once: frozenset[Cell] = frozenset()  # The stages that the study trained once for all seeds.

    @cached_property
    def seeds_run(self) -> dict[str, np.ndarray]:
        """For each arm, which of the seeds it has a run or any record of, with or without a value."""
        found = {arm: np.isin(self.seeds, seeds) for arm, seeds in self.arm_seeds.items()}
        for table in self.tables.values():
            for (arm, _), recorded in table.recorded.items():
                found[arm] = found.get(arm, False) | recorded
        return found

    @cached_property
    def has_stages(self) -> bool:
        """Whether the scores come from a study's own nodes, and not from a table."""
        return any(stage != BASE for _, _, stage in self.keys)

    def main_tables(self) -> list[ScoreTable]:
        return [table for table in self.tables.values() if table.metric == table.info.metric]


@dataclass(frozen=True)
class PairedEstimate:
    interval: Interval | None  # None when the cells have no seed or no item in common
    per_seed: Mapping[int, float] = field(default_factory=dict)  # Seeds with the same checkpoints are one.
    replicates: tuple[int, ...] = ()  # The first seed of each replicate.
    means: Mapping[Cell, np.ndarray] | None = None  # each cell's mean per replicate, on the same items
    lost_seeds: tuple[int, ...] = ()
    lost_items: int = 0
    blanks: int = 0  # Pairs of a seed and an item that were left out, although the item was not.
    one_node: bool = False  # several seeds, but all of them name the same checkpoints

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(self.per_seed)

    @property
    def items(self) -> int:
        return sum(stratum.items for stratum in self.interval.strata) if self.interval else 0


Tables = Sequence[ScoreTable]
Filter = Callable[[ScoreTable], np.ndarray]  # says which of a table's items to keep


def measure(
    scores: Scores, tables: Tables, weights: Weights, keep: Filter | None = None, less: float | None = None
) -> PairedEstimate:
    """The weighted sum of cells `less` a constant, paired by seed and item, and averaged over the tables.

    A blank leaves out that one item of that one seed, in all the cells. A seed that is left with under
    half as many items as the best seed is left out whole. Seeds with one origin are averaged into one
    replicate, so that the interval covers the noise of that level.
    """
    if not tables or not all(table.has(cell) for table in tables for cell in weights):
        return PairedEstimate(None, lost_seeds=scores.seeds)
    stacks = [np.array([table.values(cell) for cell in weights]) for table in tables]
    counts = [(~np.isnan(stack).any(axis=0)).sum(axis=1) for stack in stacks]
    present = np.all([(count > 0) & (2 * count >= count.max(initial=0)) for count in counts], axis=0)
    lost_seeds = tuple(seed for seed, has in zip(scores.seeds, present, strict=True) if not has)
    if not present.any():
        return PairedEstimate(None, lost_seeds=lost_seeds)
    runs = _runs(scores, tables, weights, np.flatnonzero(present).tolist())
    seeds = [scores.seeds[rows[0]] for rows in runs]
    replicate_S = _replicates(scores, weights, seeds)
    sizes_R = np.bincount(replicate_S)
    averaging_RS = (np.arange(len(sizes_R))[:, None] == replicate_S) / sizes_R[:, None]
    factors = np.array(list(weights.values()))

    matrices, cell_means, observed, lost_items, blanks = [], [], [], 0, 0
    for table, stack in zip(tables, stacks, strict=True):
        stack = np.stack([stack[:, rows].mean(axis=1) for rows in runs], axis=1)
        wanted = keep(table) if keep else np.ones(len(table.items), bool)
        whole = ~np.isnan(stack).any(axis=0)
        kept = wanted & whole.any(axis=0)
        lost_items += int(wanted.sum() - kept.sum())
        if not kept.any():
            return PairedEstimate(None, lost_seeds=lost_seeds, lost_items=lost_items)
        if missing := int((~whole[:, kept]).sum()):
            stack[:, :, kept] = fill_blanks(stack[:, :, kept], whole[:, kept])
        blanks += missing
        observed.append(float(whole[:, kept].mean()))
        values = np.array(
            [table.by_cluster(matrix, kept, cell) for matrix, cell in zip(stack, weights, strict=True)]
        )
        matrix = np.einsum("c,csi->si", factors, values) - (less or 0)
        # Equal cells must cancel exactly, or rounding would pass for a very consistent effect.
        matrix[np.abs(matrix) <= 1e-13 * np.einsum("c,csi->si", np.abs(factors), np.abs(values))] = 0
        matrices.append(matrix)
        cell_means.append(values.mean(axis=2) @ averaging_RS.T)
    per_seed_S = np.mean([matrix.mean(axis=1) for matrix in matrices], axis=0)
    if len(sizes_R) < len(seeds):
        matrices = [averaging_RS @ matrix for matrix in matrices]
    # A weighted sum of rates cannot exceed the sum of the weights on one side.
    limit = max(factors.clip(0).sum(), -factors.clip(None, 0).sum()) * np.mean([t.span for t in tables])
    interval = replace(crossed_interval(matrices, observed), limit=float(limit))
    if 1 < len(sizes_R) < len(seeds):
        squares = np.sum((per_seed_S - np.array(interval.seed_means)[replicate_S]) ** 2)
        within = squares / (len(seeds) - len(sizes_R)) * np.mean(1 / sizes_R) / len(sizes_R)
        interval = replace(interval, within_variance=float(within))
    if less is not None and all(table.rate for table in tables):
        interval = _level_of_rates(interval, tables, matrices, less)
    return PairedEstimate(
        interval,
        per_seed=dict(zip(seeds, per_seed_S.tolist(), strict=True)),
        replicates=tuple(seeds[at] for at in np.unique(replicate_S, return_index=True)[1]),
        means=dict(zip(weights, np.mean(cell_means, axis=0), strict=True)),
        lost_seeds=lost_seeds,
        lost_items=lost_items,
        blanks=blanks,
        one_node=len(runs) == 1 < len(runs[0]),
    )


def _level_of_rates(found: Interval, tables: Tables, matrices: list[np.ndarray], less: float) -> Interval:
    """A score has ends of its own, and one that sits at an end is uncertain although nothing varies."""
    ends = np.sort([(0.0, table.factor) for table in tables]) - less
    least, most = ends.mean(axis=0).tolist()
    found = replace(found, centre=(least + most) / 2, limit=(most - least) / 2)
    at_an_end = (
        any(np.allclose(matrix, end, rtol=0, atol=1e-12) for end in pair)
        for matrix, pair in zip(matrices, ends, strict=True)
    )
    if all(at_an_end) and all(part.items > 1 for part in found.strata):
        return Unanimous.of(found, (max(found.estimate - least, 0), max(most - found.estimate, 0)))
    return found


def _replicates(scores: Scores, weights: Weights, seeds: list[int]) -> np.ndarray:
    """A number for each seed. Two seeds get the same one if they have one origin in any of the cells."""
    replicate_S = np.arange(len(seeds))
    for arm, stage in weights if scores.origins else ():
        first: dict[object, int] = {}
        for at, seed in enumerate(seeds):
            origin = scores.origins.get((arm, seed, parse_point(stage).stage), seed)
            kept, merged = sorted(replicate_S[[first.setdefault(origin, at), at]])
            replicate_S[replicate_S == merged] = kept
    return np.unique(replicate_S, return_inverse=True)[1]


def _runs(scores: Scores, tables: Tables, weights: Weights, rows: list[int]) -> list[list[int]]:
    """Groups the seeds that were measured on the very same checkpoints."""

    def node(cell: Cell, row: int) -> object:
        arm, stage = cell
        if key := scores.keys.get((arm, scores.seeds[row], parse_point(stage).stage)):
            return key
        # A base has no node. It is one checkpoint unless each seed initialises its own.
        matrices = (table.values(cell) for table in tables)
        if stage == BASE and all(np.array_equal(t[row], t[rows[0]], equal_nan=True) for t in matrices):
            return BASE
        return row

    groups: dict[tuple[object, ...], list[int]] = {}
    for row in rows:
        groups.setdefault(tuple(node(cell, row) for cell in weights), []).append(row)
    return list(groups.values())


def first_seeds(design: Design, scores: Scores, count: int) -> tuple[Design, Scores]:
    """The study with only its first seeds, as an earlier look saw it."""
    fewer = {arm: seeds for arm, seeds in design.seed_counts.items() if seeds < count}
    rows = list(range(len(scores.seeds))[:count])
    return replace(design, seeds=design.seeds[:count], seed_counts=fewer), _seed_rows(scores, rows)


def kin_of(scores: Scores, seeds: Collection[int]) -> set[int]:
    """The other seeds that start from the same run as one of these, in any arm."""
    runs = {(arm, stage, run) for (arm, seed, stage), run in scores.origins.items() if seed in seeds}
    found = {seed for (arm, seed, stage), run in scores.origins.items() if (arm, stage, run) in runs}
    return found.difference(seeds)


def later_seeds(design: Design, scores: Scores, skipped: int) -> tuple[Design, Scores]:
    """The study without its first seeds and their kin. Each look then has `skipped` fewer seeds."""
    if not skipped:
        return design, scores
    looks = tuple(count - skipped for count in design.looks)
    counts = {arm: count - skipped for arm, count in design.seed_counts.items()}
    design = replace(design, seeds=design.seeds[skipped:], looks=looks, seed_counts=counts)
    kin = kin_of(scores, scores.seeds[:skipped])
    rows = [row for row, seed in enumerate(scores.seeds) if row >= skipped and seed not in kin]
    return design, _seed_rows(scores, rows)


def _seed_rows(scores: Scores, rows: list[int]) -> Scores:
    seeds = tuple(scores.seeds[row] for row in rows)
    tables = {key: table.part(rows) for key, table in scores.tables.items()}
    matched = {
        name: replace(found, missed=tuple(run for run in found.missed if run[1] in seeds))
        for name, found in scores.matched.items()
    }
    return replace(scores, seeds=seeds, tables=tables, matched=matched)
