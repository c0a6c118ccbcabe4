"""For a sweep over two factors, such as dose × fork point: which of them explains the effect?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from forklab.stats.classical import holm
from forklab.stats.comparisons import Target, targets_of
from forklab.stats.interval import Interval
from forklab.stats.records import ArmInfo, Design
from forklab.stats.scores import Scores, measure
from forklab.stats.terms import add_up, axis_of, by_family, cell_weights, pairs_of, slope_weights
from forklab.stats.verdicts import ALPHA
from forklab.study.contrasts import Contrast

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


def swept_factors(arms: list[ArmInfo]) -> list[str]:
    names = dict.fromkeys(name for arm in arms for name in arm.factors)
    return [name for name in names if len({arm.factors.get(name) for arm in arms}) > 1]


def explanations(design: Design, scores: Scores) -> Iterator[Explanation]:
    seen = set()
    for contrast in design.contrasts.values():
        if contrast.kind in ("match", "erosion"):
            continue
        for family, members in by_family(pairs_of(design, contrast)).items():
            for target in targets_of(design, scores, contrast):
                question = (family, members[0][1], target.eval, target.metric, contrast.stages())
                if target.headline and question not in seen:
                    seen.add(question)
                    if found := _explain(design, scores, contrast, members, target):
                        yield found


def _explain(
    design: Design,
    scores: Scores,
    contrast: Contrast,
    members: list[tuple[ArmInfo, str | None]],
    target: Target,
) -> Explanation | None:
    arms = [arm for arm, _ in members]
    factors = swept_factors(arms)
    if len(factors) != 2:
        return None
    try:
        axes = [axis_of(arms, factor) for factor in factors]
        ranges = [float(np.ptp(axis.positions)) for axis in axes]
        # Changes over each factor's whole range, since slopes in different units cannot be compared.
        first, second = (slope_weights(arms, [factors[at]], [axes[at]]) * ranges[at] for at in (0, 1))
        joint = slope_weights(arms, factors, axes) * ranges[0] * ranges[1]
    except ValueError:
        return None
    parts = [cell_weights(arm.name, against, contrast.stages()) for arm, against in members]
    sums = (first, second, joint, first - second, first + second)
    intervals = [
        found
        for weights in sums
        if (found := measure(scores, target.sheets, add_up(parts, weights)).interval)
    ]
    if len(intervals) < len(sums):
        return None
    seeds = len(intervals[0].seed_means)
    adjusted = holm([1.0 if found.p is None else found.p for found in intervals[:3]])
    labels = [(factor, axis.levels[0], axis.levels[-1]) for factor, axis in zip(factors, axes, strict=True)]
    effects = [
        FactorEffect(*label, found.estimate, *found.bounds(), p if seeds > 1 else None)
        for label, found, p in zip(
            [*labels, (" × ".join(factors), "", "")], intervals, adjusted, strict=False
        )
    ]
    leading, other = sorted(effects[:2], key=lambda effect: (not effect.shown, -abs(effect.estimate)))
    opponent = next((arm.family for arm in design.arms if arm.name == members[0][1]), None)
    conclusion = _conclusion(leading, other, effects[2], intervals[3:])
    where = (arms[0].family, opponent, target.eval, contrast.stages())
    return Explanation(*where, target.rate, seeds, conclusion, (leading, other), effects[2])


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
    return (
        "one explains"
        if larger and all(gap.p is not None and gap.p < ALPHA for gap in gaps)
        else "one matters"
    )
