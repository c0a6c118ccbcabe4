"""What counts as a replicate: the seeds that share an origin, and what a verdict is therefore about."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from forklab.stats.lineage import BASE, ancestors, arm_named, stage_class, stages_run_once
from forklab.stats.records import ArmInfo, Cell, Design
from forklab.stats.scores import Scores
from forklab.study.contrasts import parse_point
from forklab.wording import code, some

About = Literal["recipe", "checkpoints"]
_ROUNDING = 1e-5  # Two evals of one checkpoint can differ by this share of a value.


def places_to(arm: ArmInfo, point: str) -> list[str]:
    """The base and the stages that made a checkpoint, first to last."""
    return [*ancestors(arm, point), parse_point(point).stage]


def nodes_of(scores: Scores, arm: str, place: str) -> dict[int, str]:
    """For each seed, the key of a stage's node or the name of its own base."""
    return {seed: key for seed in scores.seeds if (key := scores.keys.get((arm, seed, place)))}


def _first_node(scores: Scores, arm: str, place: str) -> str | None:
    return next(iter(nodes_of(scores, arm, place).values()), None)


def _reseeded(design: Design, scores: Scores, cell: Cell) -> Iterator[str]:
    """The places on the way to a checkpoint that have several runs. Those of the first are the replicates."""
    places = places_to(arm_named(design, cell[0]), cell[1])
    return (place for place in places if len(set(nodes_of(scores, cell[0], place).values())) > 1)


def with_origins(design: Design, scores: Scores) -> Scores:
    """Notes the runs that several seeds start from, and the seeds that are copies of one another."""
    origins: dict[tuple[str, int, str], str] = {}
    whole, copies = _whole_cells(scores), dict[Cell, list[int]]()
    for arm, stage in whole:
        place = next(_reseeded(design, scores, (arm, stage)), None)
        nodes = nodes_of(scores, arm, place) if place else {}
        if len(set(nodes.values())) < len(nodes):
            origins |= {(arm, seed, stage): key for seed, key in nodes.items()}
    measured = dict.fromkeys(cell for table in scores.main_tables() for cell in table.cells)
    for (arm, stage), seeds in copied_seeds(design, scores, measured):
        if len(seeds) == len(_seeds_with_values(scores, (arm, stage))):
            copies[arm, stage] = seeds
        elif (arm, stage) in whole:
            origin = origins.get((arm, seeds[0], stage), f"seed {seeds[0]}")
            origins |= {(arm, seed, stage): origin for seed in seeds}
    once = stages_run_once(design) & {(run.arm, run.stage) for run in design.runs if run.training}
    return replace(scores, origins=origins, copies=copies, trained_once=frozenset(once))


def shared_bases(design: Design) -> dict[tuple[str, int], str]:
    """By arm and seed, the one of several pretrainings that it starts from, if some seeds share one."""
    found = {(arm.name, seed): base for arm in design.arms for seed, base in arm.seed_bases.items()}
    keys: dict[Cell, dict[int, str]] = defaultdict(dict)
    for run in design.runs:
        keys[run.arm, run.stage][run.seed] = run.key
    # An arm that `until` settled early may have one seed on each run, and its runs need names all the same.
    dealt = {stage for (_, stage), by_seed in keys.items() if 1 < len({*by_seed.values()}) < len(by_seed)}
    for (arm, stage), by_seed in keys.items():
        numbers = {key: number for number, key in enumerate(dict.fromkeys(by_seed.values()))}
        if stage in dealt and len(numbers) > 1:
            for seed, key in by_seed.items():
                found.setdefault((arm, seed), f"{stage} {numbers[key]}")
    return found if not design.runs or len(set(found.values())) < len(design.seeds) else {}


def base_column(design: Design) -> dict[tuple[str, int], str]:
    """By arm and seed, a table's `base`. Without it, single pretrainings would pass for their recipes."""
    once, names, starts = stages_run_once(design), dict[str, str](), dict[str, str]()
    for arm in design.arms:
        if arm.base and arm.base_tokens != 0 and not arm.seed_bases:
            starts[arm.name] = arm.base
    for run in design.runs:
        if run.training and (run.arm, run.stage) in once:
            starts[run.arm] = names.setdefault(run.key, f"{run.stage} of {run.arm}")
    found = shared_bases(design)
    if found or len(set(starts.values())) > 1 or 0 < len(starts) < len(design.arms):
        return {(arm, seed): start for arm, start in starts.items() for seed in design.seeds} | found
    return {}


def _whole_cells(scores: Scores) -> Collection[Cell]:
    cells = (cell for table in scores.main_tables() for cell in table.cells)
    return dict.fromkeys((arm, parse_point(stage).stage) for arm, stage in cells)


def _seeds_with_values(scores: Scores, cell: Cell) -> dict[int, np.ndarray]:
    """Every value that each seed has in this cell, over all evals."""
    matrices = [table.cells[cell] for table in scores.main_tables() if cell in table.cells]
    rows = zip(scores.seeds, np.concatenate(matrices, axis=1), strict=True) if matrices else ()
    return {seed: values for seed, values in rows if not np.isnan(values).all()}


def copied_seeds(
    design: Design, scores: Scores, cells: Iterable[Cell] = ()
) -> Iterator[tuple[Cell, list[int]]]:
    """Seeds of an arm that should be runs of their own, and agree on more values than chance explains."""
    for arm, stage in cells or _whole_cells(scores):
        info, nodes = arm_named(design, arm), nodes_of(scores, arm, stage)
        # forklab's own loop always takes the seed, so equal scores there only show a very small update.
        reseeded = _reseeded(design, scores, (arm, stage))
        if stage == BASE or any(stage_class(info, place).trained for place in reseeded):
            continue
        values, first_seeds = _seeds_with_values(scores, (arm, stage)), dict[object, int]()
        for seed in values:
            first_seeds.setdefault(nodes.get(seed, seed), seed)
        for seeds in _twins({seed: values[seed] for seed in first_seeds.values()}):
            known_I = ~np.isnan([values[seed] for seed in seeds]).any(axis=0)
            if _too_alike(values[seeds[0]][known_I], len(seeds), len(values)):
                yield (arm, stage), seeds


def _twins(values: dict[int, np.ndarray]) -> Iterator[list[int]]:
    """Groups of seeds that agree, but for rounding, wherever both have a value."""
    seeds, values_SI = np.array(list(values)), np.array(list(values.values()))
    left = np.arange(len(seeds))
    while len(left) > 1:
        first_I, alike = values_SI[left[0]], left
        tolerance_I = _ROUNDING * np.minimum(np.abs(first_I), np.nanstd(first_I))
        for items in (slice(32), slice(None)):  # A few items rule out most seeds quickly.
            apart = np.abs(values_SI[alike, items] - first_I[items]) > tolerance_I[items]
            alike = alike[~apart.any(axis=1)]
        common = (~np.isnan(values_SI[alike] + first_I)).sum(axis=1)
        alike = alike[2 * common > common[0]]
        if len(alike) > 1:
            yield seeds[alike].tolist()
        left = np.setdiff1d(left, alike, assume_unique=True)


def _too_alike(values: np.ndarray, copies: int, seeds: int) -> bool:
    # Seeds may well agree on an eval that nearly every item passes or fails.
    if len(values) - np.unique(values, return_counts=True)[1].max(initial=0) >= 10:
        return True
    # Two accuracies can tie by luck, so a few numbers count only if they are precise and every seed has them.
    precise = len(np.unique(values[np.abs(values - values.round(2)) > 1e-9]))
    return copies == seeds and (copies - 1) * precise >= 3


def unreplicated(design: Design, scores: Scores, cells: Iterable[Cell]) -> tuple[list[str], list[str]]:
    """The stages that the study trained just once on the way to these cells.

    The first list has those of which the arms have different runs, and the second those that all share.
    """
    paths = {(arm, place) for arm, point in cells for place in places_to(arm_named(design, arm), point)}
    arms = {arm for arm, _ in paths}
    found: tuple[dict[str, None], dict[str, None]] = ({}, {})
    for arm, place in sorted(paths & scores.trained_once):
        if stage_class(arm_named(design, arm), place).seeded:
            keys = {_first_node(scores, a, place) if (a, place) in paths else "" for a in arms}
            found[len(keys) == 1][place] = None
    return list(found[0]), list(found[1])


def scope(design: Design, scores: Scores, cells: Iterable[Cell], replicates: int) -> tuple[About, str]:
    """Whether a verdict is about a recipe or about given checkpoints, and a sentence that says so."""
    cells = list(cells)
    last = dict(cells)  # Each arm's last stage.
    arms, (differing, common) = (
        [arm_named(design, name) for name in last],
        unreplicated(design, scores, cells),
    )
    given = [arm for arm in arms if arm.base_tokens != 0 and len({*arm.seed_bases.values()}) < 2]
    starts = {next(iter(arm.seed_bases.values()), arm.base) for arm in arms}
    if given and (len(starts) > 1 or len(given) < len(arms)):
        differing.append(BASE)
    loaded = [
        place
        for arm in arms
        for place in places_to(arm, last[arm.name])[1:]
        if arm.stages and not stage_class(arm, place).seeded and (arm.name, place) in stages_run_once(design)
        if len({_first_node(scores, each, place) for each in last}) > 1
    ]
    if replicates < 2:
        return "checkpoints", "It is about these checkpoints, and not about the recipe that made them."
    if fixed := [*differing, *loaded] or (common if len(arms) == 1 else []):
        return "checkpoints", (
            f"It is about given checkpoints, and not about the recipe that made them: "
            f"{some(map(code, fixed))} was not trained again for other seeds."
        )
    place = next(_reseeded(design, scores, (arms[0].name, last[arms[0].name])), None)
    if place is None and all(arm.seed_bases for arm in arms):
        return "recipe", f"It is about the recipe, over {replicates} runs, all from one base model."
    if place is None:
        return "recipe", (
            "It is about the recipe, if each seed is a run of its own. Where seeds share a pretrained model, "
            "name it in a `base` column."
        )
    runs = f"{replicates} base models" if place == BASE else f"{replicates} separate runs of {code(place)}"
    start = f", all from one run of {some(map(code, common))}" if common else ""
    return "recipe", f"Based on {runs}{start}, so it is about the recipe and not only these models."
