"""Does the effect of one swept factor depend on another?"""

from typing import Literal, Self

from pydantic import model_validator

from forklab.stats.contrasts.base import Slope
from forklab.stats.verdicts import ContrastResult


class InteractionContrast(Slope):
    """How the slope along one swept factor changes along another."""

    kind: Literal["interaction"] = "interaction"
    over: tuple[str, str]
    """The two swept factors."""

    @model_validator(mode="after")
    def _two_factors(self) -> Self:
        if self.over[0] == self.over[1]:
            raise ValueError("`over` names one factor twice; an interaction needs two different factors")
        return self

    def factors(self) -> tuple[str, ...]:
        return self.over

    def finding(self, row: ContrastResult) -> str:
        return f"the effect of {self.over[0]} on {super().finding(row)}"

    def quantity(self, row: ContrastResult) -> str:
        return "interaction"
