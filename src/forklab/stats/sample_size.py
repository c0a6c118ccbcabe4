"""Sizes the next study from a pilot: seeds, items, and the training that they cost."""

import math
from dataclasses import dataclass

from forklab.errors import InputError, suggest
from forklab.stats.advice import Cost, cost_per_seed
from forklab.stats.power import Goal, detectable_effect, seeds_needed
from forklab.stats.results import Results
from forklab.stats.verdicts import ALPHA, ENOUGH_SEEDS, ContrastResult

MORE_ITEMS = (1, 2, 4)


@dataclass(frozen=True)
class Option:
    """One way to reach the goal. Seeds are None when no practical number would."""

    items: int
    seeds: int | None
    cautious_seeds: int | None  # if seeds vary as much as the pilot's upper 80% bound allows
    extra_seconds: float | None  # of training, beyond the pilot's; None if unknown
    extra_flops: float | None


@dataclass(frozen=True)
class PowerPlan:
    name: str
    arm: str
    eval: str
    rate: bool
    goal: Goal
    pilot_seeds: int
    pilot_estimate: float
    detectable: float  # the smallest difference that the pilot itself had the power to find
    options: tuple[Option, ...]


def plan_power(
    results: Results, effect: float | None = None, power: float = 0.8, contrast: str | None = None
) -> list[PowerPlan]:
    """A plan for each headline row of a contrast, by default the primary one."""
    names = results.design.contrasts
    if not names:
        raise InputError(
            "This study declares no contrast, so there is nothing to size. Add one and run again."
        )
    if contrast is not None and contrast not in names:
        raise InputError(f"The study has no contrast '{contrast}'. {suggest(contrast, names)}")
    if not 0.5 <= power < 1:
        raise InputError(f"A power of {power} is out of range. Give one from 0.5 to below 1, such as 0.8.")
    if effect is not None and (effect == 0 or not math.isfinite(effect)):
        raise InputError("The effect must be a number other than zero, such as 0.05 for 5 points.")
    headlines = [row for row in results.contrasts if row.name == contrast and row.headline]
    rows = headlines if contrast else [row for row in results.contrasts if row.primary]
    if effect is not None and abs(effect) >= 1 and any(row.rate and not row.per for row in rows):
        raise InputError(f"Effects on rates are fractions: for {effect:g} points, give {effect / 100:g}.")
    usable = [
        row for row in rows if row.replicates > 1 and not row.withheld and row.interval and row.interval.error
    ]
    if not usable:
        reasons = "".join(f" ({row.arm}: {row.reason})" for row in rows[:1])
        raise InputError(
            f"The pilot does not show how much seeds vary{reasons}. Run it with two or more seeds whose "
            "results differ."
        )
    per_seed = cost_per_seed(results.design)
    return [_plan(row, names[row.name].tests_equivalence, effect, power, per_seed) for row in usable]


def _plan(row: ContrastResult, matching: bool, effect: float | None, power: float, cost: Cost) -> PowerPlan:
    pilot = row.interval
    assert pilot is not None
    if matching:
        goal = Goal(effect or 0.0, row.margin, ALPHA, power)
    else:
        # Holm's first step, which is all that one real effect among many tests can count on.
        goal = Goal(pilot.estimate if effect is None else effect, None, ALPHA / row.tests, power)
    options = []
    for more in MORE_ITEMS if row.covers == "seeds and items" else (1,):
        counts = (seeds_needed(pilot, goal, more, cautious) for cautious in (False, True))
        # Seeds that share a pretraining come with as many further pretrainings.
        each = row.seeds / row.replicates
        seeds, cautious_seeds = (count and math.ceil(each * max(count, ENOUGH_SEEDS)) for count in counts)
        extra = None if seeds is None else max(seeds - row.seeds, 0)
        seconds, flops = (None if extra is None or one is None else one * extra for one in cost)
        options.append(Option(more * row.items, seeds, cautious_seeds, seconds, flops))
    detectable = detectable_effect(pilot, row.replicates, ALPHA / row.tests, power)
    question = (row.name, row.arm, row.eval, row.rate, goal)
    return PowerPlan(*question, row.seeds, pilot.estimate, detectable, tuple(options))
