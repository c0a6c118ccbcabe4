"""Turns a contrast into weights on arms. Every kind of contrast is a weighted sum of cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forklab.stats.records import ArmInfo, Design
from forklab.stats.scores import Cell
from forklab.study.contrasts import Comparison, Contrast, InteractionContrast, Scale, TrendContrast


@dataclass(frozen=True)
class Term:
    """One arm's part of a contrast."""

    arm: str
    against: str | None
    weights: dict[Cell, float]
    per: str = ""  # a slope's unit, such as "per tenfold dose"
    problem: str = ""  # why there are no weights


@dataclass(frozen=True)
class Axis:
    """A swept factor as numbers."""

    positions: np.ndarray  # one per arm
    per: str
    levels: tuple[str, ...]  # lowest position first
    log: bool = False


def cell_weights(arm: str, against: str | None, stages: Sequence[str]) -> dict[Cell, float]:
    """With one stage a score or a difference; with two an erosion or a protection."""
    if len(stages) == 1:
        return {(arm, stages[0]): 1.0} | ({(against, stages[0]): -1.0} if against else {})
    before, after = stages
    if against is None:
        return {(arm, before): 1.0, (arm, after): -1.0}
    return {(against, before): 1.0, (against, after): -1.0, (arm, before): -1.0, (arm, after): 1.0}


def add_up(parts: Sequence[dict[Cell, float]], factors: Sequence[float] | np.ndarray) -> dict[Cell, float]:
    total: dict[Cell, float] = {}
    for weights, factor in zip(parts, factors, strict=True):
        for cell, weight in weights.items():
            total[cell] = total.get(cell, 0.0) + float(factor) * weight
    return total


def pairs_of(design: Design, contrast: Contrast) -> list[tuple[ArmInfo, str | None]]:
    """Each tested arm, and the arm that it is compared with, if any."""
    arms = [arm for arm in design.arms if not contrast.arm or {arm.name, arm.family} & set(contrast.arm)]
    if not isinstance(contrast, Comparison):
        return [(arm, None) for arm in arms]
    pairs = [(arm, _opponent(design, arm, contrast.against)) for arm in arms]
    compared = [pair for pair in pairs if pair[1] not in (None, pair[0].name)]
    # A sweep of one arm has no control, and its own score or erosion can still have a trend.
    return compared or ([(arm, None) for arm in arms] if contrast.factors() else [])


def by_family(pairs: list[tuple[ArmInfo, str | None]]) -> dict[str, list[tuple[ArmInfo, str | None]]]:
    families: dict[str, list[tuple[ArmInfo, str | None]]] = {}
    for pair in pairs:
        families.setdefault(pair[0].family, []).append(pair)
    return families


def terms_of(design: Design, contrast: Contrast) -> list[Term]:
    pairs, stages = pairs_of(design, contrast), contrast.stages()
    if not isinstance(contrast, TrendContrast | InteractionContrast):
        return [Term(arm.name, against, cell_weights(arm.name, against, stages)) for arm, against in pairs]
    family_of = {arm.name: arm.family for arm in design.arms}
    terms = []
    for family, members in by_family(pairs).items():
        arms, opponent = [arm for arm, _ in members], members[0][1]
        against = family_of[opponent] if opponent else None
        try:
            axes = [axis_of(arms, factor, contrast.scale) for factor in contrast.factors()]
            slope = slope_weights(arms, contrast.factors(), axes)
        except ValueError as problem:
            terms.append(Term(family, against, {}, problem=str(problem)))
            continue
        weights = add_up([cell_weights(arm.name, other, stages) for arm, other in members], slope)
        terms.append(Term(family, against, weights, per=", ".join(axis.per for axis in axes)))
    return terms


def axis_of(arms: Sequence[ArmInfo], factor: str, scale: Scale = "auto") -> Axis:
    levels = list(dict.fromkeys(arm.factors.get(factor, "") for arm in arms))
    if len(levels) < 2 or any(factor not in arm.factors for arm in arms):
        raise ValueError(f"'{factor}' does not take two or more levels in this arm")
    if any(factor not in arm.factor_values for arm in arms):
        if scale == "log":
            raise ValueError(f"the levels of '{factor}' are not numbers, so they have no log scale")
        steps = np.array([levels.index(arm.factors[factor]) for arm in arms], float)
        return Axis(steps, f"per step of {factor} ({' → '.join(levels)})", tuple(levels))
    values = np.array([arm.factor_values[factor] for arm in arms])
    ordered = tuple(dict.fromkeys(arms[at].factors[factor] for at in np.argsort(values)))
    if scale == "log" and values.min() <= 0:
        raise ValueError(f"'{factor}' has a level of zero or less, so it has no log scale")
    if scale == "log" or (scale == "auto" and values.min() > 0 and values.max() >= 9.999 * values.min()):
        return Axis(np.log10(values), f"per tenfold {factor}", ordered, log=True)
    return Axis(values, f"per unit of {factor}", ordered)


def slope_weights(arms: Sequence[ArmInfo], factors: Sequence[str], axes: Sequence[Axis]) -> np.ndarray:
    """Least-squares weights for the slope of one axis, or of the product of two.

    Each combination of the other factors gets an intercept of its own, so that a grid with
    holes does not pass their effect off as this one's.
    """
    others = [tuple(level for name, level in arm.factors.items() if name not in factors) for arm in arms]
    nuisance = [np.array([other == point for other in others], float) for point in dict.fromkeys(others)]
    centred = [axis.positions - axis.positions.mean() for axis in axes]
    target = np.prod(centred, axis=0)
    if len(axes) > 1:
        nuisance += [positions / (np.abs(positions).max() or 1) for positions in centred]
    columns = np.column_stack(nuisance)
    residual = target - columns @ np.linalg.lstsq(columns, target)[0]
    if residual @ residual <= 1e-12 * (target @ target):
        raise ValueError(f"the sweep does not vary {' × '.join(factors)} apart from its other factors")
    return residual / (residual @ residual)


def _opponent(design: Design, arm: ArmInfo, name: str | None) -> str | None:
    if name is None:
        return arm.control
    for other in design.arms:
        if other.name == name or (other.family == name and other.factors.items() <= arm.factors.items()):
            return other.name
    return None
