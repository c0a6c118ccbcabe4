"""Which factors of a sweep are sizes or budgets, and a table's sizes as such a sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from forklab.stats.lineage import BASE, arm_named, path_to
from forklab.stats.records import ArmInfo, Design, Records
from forklab.wording import some

_GROWTH = 1.2  # A factor is a size if it changes the parameters or a stage's tokens by this ratio.
_PARAMETERS = ""  # The key of the parameters, beside the names of stages.


@dataclass(frozen=True)
class SizeAxis:
    factor: str
    unit: str  # Such as `parameters`, `tokens in pretrain` or `FLOPs`.
    values: dict[str, float]  # By arm. Only their ratios mean anything.


def lines_along(arms: Sequence[ArmInfo], factor: str) -> list[list[ArmInfo]]:
    """The groups of arms that differ in this factor alone."""
    lines: dict[tuple[str, ...], list[ArmInfo]] = {}
    for arm in arms:
        others = tuple(level for name, level in arm.factors.items() if name != factor)
        lines.setdefault(others, []).append(arm)
    return list(lines.values())


def size_axes(design: Design, arms: Sequence[ArmInfo], stage: str) -> Iterator[SizeAxis]:
    """`arms` are one family at each point of a sweep, and `stage` is where they are measured."""
    if not design.runs:
        for factor in arms[0].factor_values:
            yield SizeAxis(factor, factor, {arm.name: arm.factor_values[factor] for arm in arms})
        return
    extents = {arm.name: _extents(design, arm, stage) for arm in arms}
    known = [part for part in extents[arms[0].name] if all(each.get(part) for each in extents.values())]
    for factor in arms[0].factors:
        lines = lines_along(arms, factor)
        if any(len({arm.architecture for arm in line}) > 1 for line in lines):
            continue  # A trend in parameters would pass off the architecture's effect as one of size.
        grown = [
            part
            for part in known
            if any(_grows([extents[arm.name][part] for arm in line]) for line in lines)
            # Other data gives a stage of so many steps other tokens, and that is no budget.
            if all(len({_data(arm, part) for arm in line}) == 1 for line in lines)
        ]
        stages = [part for part in grown if part != _PARAMETERS]
        values = {
            name: (own[_PARAMETERS] if _PARAMETERS in grown else 1) * (sum(own[s] for s in stages) or 1)
            for name, own in extents.items()
        }
        if _PARAMETERS in grown:
            yield SizeAxis(factor, "FLOPs" if stages else "parameters", values)
        elif stages:
            yield SizeAxis(factor, f"tokens in {some(stages)}", values)


def _grows(values: Sequence[float]) -> bool:
    return max(values) >= _GROWTH * min(values)


def _data(arm: ArmInfo, stage: str) -> str | None:
    return next((info.data for info in arm.stages if info.name == stage), None)


def _extents(design: Design, arm: ArmInfo, stage: str) -> dict[str, float]:
    """The arm's parameters, and the tokens that its model read in each stage. 0 is unknown."""
    trained = {run.stage: run.training for run in design.runs if run.arm == arm.name and run.training}
    path = [(info.name, trained[info.name]) for info in path_to(arm, stage) if info.name in trained]
    extents = {_PARAMETERS: float(arm.parameters or 0), BASE: float(arm.base_tokens or 0)}
    for at, (name, training) in enumerate(path):
        # The next stage may start part-way through this one.
        after = path[at + 1][1].earlier_tokens if at + 1 < len(path) else None
        before = training.earlier_tokens
        extents[name] = (training.tokens or 0) if after is None or before is None else after - before
    return extents


def as_sweep(records: Records) -> Records | None:
    """A table's sizes as one sweep. None if arms were dropped on the way, which biases a mean over sizes."""
    design, sizes = records.design, (*records.smaller, records)
    names = {arm.name for arm in design.arms}
    if (
        design.runs
        or design.looks
        or any(arm.name not in names for each in sizes for arm in each.design.arms)
    ):
        return None
    arms, frames, slots = [], [], dict[str, list[int]]()
    for each in reversed(sizes):
        size = each.design.size
        assert size and size.value
        suffix = f"[{size.unit}={size.name}]"
        for name, rows in each.items.groupby("arm", observed=True, sort=False):
            arm = arm_named(each.design, str(name))
            seeds = _into_slots(sorted(rows["seed"].unique().tolist()), slots.setdefault(arm.name, []))
            frames.append(rows.assign(arm=arm.name + suffix, seed=rows["seed"].map(seeds)))
            swept = replace(arm, name=arm.name + suffix, control=arm.control and arm.control + suffix)
            bases = {seeds[seed]: base for seed, base in arm.seed_bases.items() if seed in seeds}
            factors, values = {size.unit: size.name}, {size.unit: size.value}
            arms.append(replace(swept, factors=factors, factor_values=values, seed_bases=bases))
    arms.sort(key=lambda arm: list(arm.factor_values.values()))
    all_seeds = tuple(sorted({seed for own in slots.values() for seed in own}))
    swept_design = replace(design, arms=tuple(arms), seeds=all_seeds, size=None)
    return Records(swept_design, pd.concat(frames, ignore_index=True))


def _into_slots(seeds: list[int], slots: list[int]) -> dict[int, int]:
    """A seed that the arm has at a larger size keeps its number. Another takes a free one, or a new slot."""
    free = [slot for slot in slots if slot not in seeds]
    moved = dict(zip((seed for seed in seeds if seed not in slots), free, strict=False))
    slots += [seed for seed in seeds if seed not in slots and seed not in moved]
    return {seed: moved.get(seed, seed) for seed in seeds}
