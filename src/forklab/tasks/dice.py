"""The random choices of a problem generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Option = TypeVar("Option")


@dataclass(frozen=True, slots=True)
class Dice:
    rng: np.random.Generator
    bound: int | None = None

    def number(self, low: int, high: int, scale: int = 1) -> int:
        """From low to high inclusive, with both ends pulled in to the bound (in units of 1/scale)."""
        if self.bound is not None and high > self.bound * scale:
            high = self.bound * scale
            low = low if 2 * low <= high else 1
        return int(self.rng.integers(low, high + 1))

    def signed(self, high: int) -> int:
        """Never zero."""
        return self.number(1, high) * self.pick((1, -1))

    def pick(self, options: Sequence[Option]) -> Option:
        return options[int(self.rng.integers(len(options)))]
