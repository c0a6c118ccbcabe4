"""For a sweep over two factors, such as dose × fork point: which of them explains the effect?"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from forklab.stats.comparisons import measure_at_look
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.targets import Target, targets_of
from forklab.stats.erosion import dose_changes_along, shows_doses
from forklab.stats.faults import Question, faults_of
from forklab.stats.interval import Interval
from forklab.stats.lineage import arm_named
from forklab.stats.records import ArmInfo, Design
from forklab.stats.replies import ReplyCounts
from forklab.stats.scores import Scores, Weights
from forklab.stats.terms import add_up, axis_of, by_family, cell_weights, slope_weights
from forklab.stats.verdicts import ALPHA, holm_steps
from forklab.stats.worst_case import allowing_for, doubts_of, undoing

Conclusion = Literal["one explains", "one matters", "both matter", "they interact", "cannot tell"]


@dataclass(frozen=True)
class FactorEffect:
    """The fitted change of the effect from a factor's first level to its last."""

    factor: str  # or "A × B": how much the change along A itself changes along B
    first: str
    last: str
    estimate: float
    low: float | None
    high: float | None
    p_adjusted: float | None

    @property
    def shown(self) -> bool:
        return self.p_adjusted is not None and self.p_adjusted < ALPHA


@dataclass(frozen=True)
class Explanation:
    arm: str
    against: str | None
    eval: str
    stages: tuple[str, ...]
    rate: bool
    seeds: int
    conclusion: Conclusion
    effects: tuple[FactorEffect, FactorEffect]  # the one that was shown to matter first
    interaction: FactorEffect
    dose_follows_both: bool  # then a pure effect of relative dose shows as an effect of each factor


@dataclass(frozen=True)
class Sweep:
    """One family of swept arms, and the difference or protection that a contrast measures in them."""

    name: str
    arms: tuple[ArmInfo, ...]
    opponents: tuple[str | None, ...]
    factors: tuple[str, ...]
    stages: tuple[str, ...]
    target: Target


def sweeps_of(design: Design, scores: Scores) -> Iterator[Sweep]:
    """Each once, since a protection, its trend and its interaction all measure the same thing."""
    seen = set()
    for name, contrast in contrasts_of(design).items():
        targets = [target for target in targets_of(design, scores, contrast) if target.headline]
        for members in by_family(contrast.pairs(design)).values() if not contrast.tests_equivalence else ():
            arms, opponents = zip(*members, strict=True)
            if len(set(opponents)) == 1 and opponents[0] and arm_named(design, opponents[0]).factors:
                continue  # All are compared with one swept arm, so no effect runs along the sweep.
            common = [factor for factor in arms[0].factors if all(factor in arm.factors for arm in arms)]
            factors = tuple(factor for factor in common if len({arm.factors[factor] for arm in arms}) > 1)
            for target in targets if factors else ():
                question = (arms[0].family, opponents, target.eval, target.metric, contrast.stages())
                if question not in seen:
                    seen.add(question)
                    yield Sweep(name, arms, opponents, factors, contrast.stages(), target)


def explanations(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts], withheld: Collection[tuple[str, str]]
) -> Iterator[Explanation]:
    """`withheld` has the contrasts and evals in which some arm has no verdict, for a fault."""
    # A tuned factor is a nuisance, and a fit over its bad levels too would contradict the tuned contrast.
    untuned = replace(design, contrasts={name: c for name, c in design.contrasts.items() if not c.tune})
    sweeps = [sweep for sweep in sweeps_of(untuned, scores) if len(sweep.factors) == 2]
    for sweep in [sweep for sweep in sweeps if sweep.opponents[0]] or sweeps:
        if (sweep.name, sweep.target.eval) not in withheld and (
            found := _explain(design, scores, replies, sweep)
        ):
            yield found


def checked_interval(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts], sweep: Sweep, weights: Weights
) -> Interval | None:
    """The interval after the checks that a contrast gets, or None if they would withhold its verdict."""
    found = measure_at_look(design, scores, sweep.target.tables, weights)
    if found.interval is None:
        return None
    question = Question(design, scores, replies, sweep.target.tables, weights, sweep.stages, found)
    doubts = doubts_of(question, tests=3)
    interval = allowing_for(doubts, found.interval)
    unclear = interval.p is None or interval.p >= ALPHA
    return (
        None
        if faults_of(question) or (unclear and undoing(doubts, interval, sweep.target.rate))
        else interval
    )


def _explain(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts], sweep: Sweep
) -> Explanation | None:
    arms, factors, target = sweep.arms, sweep.factors, sweep.target
    try:
        axes = [axis_of(arms, factor) for factor in factors]
        ranges = [float(np.ptp(axis.positions)) for axis in axes]
        # Changes over each factor's whole range, since slopes in different units cannot be compared.
        first, second = (slope_weights(arms, [factors[at]], [axes[at]]) * ranges[at] for at in (0, 1))
        joint = slope_weights(arms, factors, axes) * ranges[0] * ranges[1]
    except ValueError:
        return None
    pairs = zip(arms, sweep.opponents, strict=True)
    parts = [cell_weights(arm.name, against, sweep.stages) for arm, against in pairs]
    sums = (first, second, joint, first - second, first + second)
    checked = (checked_interval(design, scores, replies, sweep, add_up(parts, weights)) for weights in sums)
    intervals = list(filter(None, checked))
    if len(intervals) < len(sums):
        return None
    seeds = len(intervals[0].seed_means)
    labels = [(factor, axis.levels[0], axis.levels[-1]) for factor, axis in zip(factors, axes, strict=True)]
    labels.append((" × ".join(factors), "", ""))
    effects = [
        FactorEffect(
            *label, found.estimate, found.bounds(level)[0], found.bounds(level)[1], p if seeds > 1 else None
        )
        for label, found, (p, level) in zip(labels, intervals[:3], holm_steps(intervals[:3]), strict=True)
    ]
    leading, other = sorted(effects[:2], key=lambda effect: (not effect.shown, -abs(effect.estimate)))
    opponent = next((arm.family for arm in design.arms if arm.name == sweep.opponents[0]), None)
    conclusion = _conclusion(leading, other, effects[2], intervals[3:])
    where = (arms[0].family, opponent, target.eval, sweep.stages)
    confounded = shows_doses(design) and all(dose_changes_along(design, arms, factor) for factor in factors)
    return Explanation(*where, target.rate, seeds, conclusion, (leading, other), effects[2], confounded)


def _conclusion(
    leading: FactorEffect, other: FactorEffect, interaction: FactorEffect, gaps: list[Interval]
) -> Conclusion:
    if interaction.shown:
        return "they interact"
    if not leading.shown:
        return "cannot tell"
    if other.shown:
        return "both matter"
    # One significant slope beside one that is not does not show that they differ. |a| > |b| needs
    # both a - b and a + b to be clearly away from zero.
    larger = abs(leading.estimate) > abs(other.estimate)
    clearly = all(gap.p is not None and gap.p < gap.look.level(ALPHA) for gap in gaps)
    return "one explains" if larger and clearly else "one matters"
