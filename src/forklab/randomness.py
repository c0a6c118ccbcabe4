"""Random streams named by what they are for, so that no draw depends on an earlier one."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Option = TypeVar("Option")


def derive_seed(*rng_key: str | int) -> int:
    """A 63-bit seed that is the same in every process and release."""
    digest = hashlib.sha256(json.dumps(rng_key).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def stream(*rng_key: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*rng_key))


@dataclass(frozen=True, slots=True)
class Dice:
    """The random choices of a generator of problems or text."""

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
