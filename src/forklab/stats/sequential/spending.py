"""The level of each planned look, by Pocock-type alpha spending (Lan and DeMets 1983)."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

_POINTS = 201  # Odd, for Simpson's rule.
_ALPHAS = (1e-8, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.7, 0.99)


@dataclass(frozen=True)
class Look:
    """One of a study's planned looks. Without any, there is one look, and nothing is adjusted."""

    planned: tuple[int, ...] = ()  # The number of seeds at each.
    number: int = 0

    def last(self) -> "Look":
        return Look(self.planned, len(self.planned) - 1)

    def level(self, alpha: float) -> float:
        """The two-sided level at this look that makes the error rate over all looks `alpha`."""
        return levels(self.planned, alpha)[self.number] if len(self.planned) > 1 else alpha

    def repeated_p(self, p: float) -> float:
        """The least `alpha` at which this look would reject. Holm's method applies to it as to any p."""
        if len(self.planned) < 2:
            return p
        nominal = [self.level(alpha) for alpha in _ALPHAS]
        if p < nominal[0]:
            return p * _ALPHAS[0] / nominal[0]
        return float(np.exp(np.interp(math.log(p), np.log(nominal), np.log(_ALPHAS), right=0)))


def look_at(planned: tuple[int, ...], seeds: int) -> Look:
    """A number of seeds between two looks counts as the later one."""
    return Look(planned, next((at for at, count in enumerate(planned) if count >= seeds), len(planned) - 1))


@cache
def levels(planned: tuple[int, ...], alpha: float) -> tuple[float, ...]:
    """Integrates the law of the running sum over the paths that have not stopped (Armitage et al. 1969)."""
    simpson = np.array([1, *(4, 2) * (_POINTS // 2)], float)
    simpson[-1] = 1
    sums, mass, before, spent, found = np.zeros(1), np.ones(1), 0, 0.0, []
    for seeds in planned:
        step, due = math.sqrt(seeds - before), alpha * math.log1p((math.e - 1) * seeds / planned[-1]) - spent
        low, high = 0.0, 10 * math.sqrt(seeds)
        for _ in range(45):
            bound = (low + high) / 2
            crossing = 2 * mass @ special.ndtr((sums - bound) / step)
            low, high = (bound, high) if crossing > due else (low, bound)
        found.append(2 * float(special.ndtr(-bound / math.sqrt(seeds))))
        grid = np.linspace(-bound, bound, _POINTS)
        density = np.exp(-0.5 * ((grid[:, None] - sums) / step) ** 2) @ mass / (step * math.sqrt(2 * math.pi))
        sums, mass, before, spent = grid, density * simpson * (grid[1] - grid[0]) / 3, seeds, spent + due
    return tuple(found)
