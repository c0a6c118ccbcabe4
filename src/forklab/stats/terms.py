"""Weights on the scores of arms and stages, which is what every kind of contrast comes down to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from forklab.stats.records import ArmInfo, Cell

Scale = Literal["auto", "linear", "log"]


@dataclass(frozen=True)
class Term:
    """One arm's part of a contrast."""

    arm: str
    against: str | None
    weights: dict[Cell, float]
    per: str = ""  # a slope's unit, such as "per tenfold dose"
    problem: str = ""  # why there are no weights
    value: float | None = None  # a constant that is taken from the weighted sum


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


def by_family(pairs: list[tuple[ArmInfo, str | None]]) -> dict[str, list[tuple[ArmInfo, str | None]]]:
    families: dict[str, list[tuple[ArmInfo, str | None]]] = {}
    for pair in pairs:
        families.setdefault(pair[0].family, []).append(pair)
    return families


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
