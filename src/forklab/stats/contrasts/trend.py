"""Does an effect grow along a sweep?"""

from typing import Literal

from forklab.stats.contrasts.base import Slope
from forklab.stats.verdicts import ContrastResult


class TrendContrast(Slope):
    """The slope of a difference or a protection along one swept factor, averaged over the others."""

    kind: Literal["trend"] = "trend"
    over: str
    """The swept factor. Levels that are not numbers count as equal steps in their order."""

    def factors(self) -> tuple[str, ...]:
        return (self.over,)

    def quantity(self, row: ContrastResult) -> str:
        return "slope"
