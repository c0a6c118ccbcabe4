"""Which evals carry signal: the spread between arms over the spread between seeds.

This is the signal-to-noise ratio of Heineman et al. 2025, "Signal and Noise". They take the range of the
models' scores. Here the signal is an SD, which does not grow with the number of arms, and the part of it
that the seeds' noise explains is taken out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.records import Design
from forklab.stats.scores import Scores, ScoreTable, measure


@dataclass(frozen=True)
class Signal:
    """One eval after one stage. Rates are fractions."""

    eval: str
    metric: str
    stage: str
    arms: int  # Those with two or more replicates.
    between_arms: float  # The SD of the arms' true means.
    between_seeds: float  # The SD of one run's score, pooled over the arms.
    ratio: float | None  # None if the seeds do not vary at all.
    mostly_noise: bool  # Whether the seeds differ more than the arms do.
    rate: bool


def signals(design: Design, scores: Scores) -> Iterator[Signal]:
    """Every eval at the last stage of each contrast, or at its own last stage if no contrast reads one."""
    contrasts = contrasts_of(design).values()
    # Where arms are meant to match, a lack of signal says nothing against an eval.
    stages = list(dict.fromkeys(each.stages()[-1] for each in contrasts if not each.tests_equivalence))
    asked = {(name, contrast.metric) for contrast in contrasts for name in contrast.evals()}
    for (name, metric), table in scores.tables.items():
        if metric == table.info.metric or (name, metric) in asked:
            compared = [at for at in stages if any(table.has((arm.name, at)) for arm in design.arms)]
            found = (_signal(design, scores, table, at) for at in compared or table.whole_stages()[-1:])
            yield from filter(None, found)


def _signal(design: Design, scores: Scores, table: ScoreTable, stage: str) -> Signal | None:
    own = (measure(scores, [table], {(arm.name, stage): 1.0}) for arm in design.arms)
    runs = [
        dict(zip(found.replicates, found.interval.seed_means, strict=True))
        for found in own
        if found.interval and len(found.replicates) > 1
    ]
    if len(runs) < 2:
        return None
    between_arms, between_seeds = spreads(runs)
    ratio = between_arms / between_seeds if between_seeds else None
    facts = (len(runs), between_arms, between_seeds, ratio, between_arms < between_seeds, table.rate)
    return Signal(table.info.name, table.metric, stage, *facts)


def spreads(runs: Sequence[dict[int, float]]) -> tuple[float, float]:
    """The SDs between arms and between seeds, by the method of moments, from each arm's score by seed."""
    values = [np.array(list(arm.values())) for arm in runs]
    counts = np.array([len(arm) for arm in values])
    within = residual = np.average([arm.var(ddof=1) for arm in values], weights=counts - 1)
    if all(arm.keys() == runs[0].keys() for arm in runs):
        # What a seed adds to all arms alike does not move them apart.
        values_AS = np.array([[arm[seed] for seed in runs[0]] for arm in runs])
        residual = (values_AS - values_AS.mean(axis=0)).var(axis=1, ddof=1).sum() / (len(runs) - 1)
    between = np.var([arm.mean() for arm in values], ddof=1) - np.mean(residual / counts)
    rounding = (1e-12 * max(np.abs(arm).max() for arm in values)) ** 2
    return (
        math.sqrt(between) if between > rounding else 0.0,
        math.sqrt(within) if within > rounding else 0.0,
    )
