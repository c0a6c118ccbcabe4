"""The kinds of contrast that are weighted sums of scores, which are all but `ranking`."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from forklab.stats.contrasts.base import AcrossUpdate, AtStage, Comparison, OfEither, Slope
from forklab.stats.contrasts.sentences import against_of, arm_of, estimate_text, sentence, subject, when
from forklab.stats.records import Design
from forklab.stats.terms import Term
from forklab.stats.verdicts import ALPHA, ContrastResult
from forklab.study.spec import Positive, Strings
from forklab.wording import amount, code


class DifferenceContrast(AtStage, Comparison):
    """Arm minus control, after one stage."""

    has_costs: ClassVar[bool] = True
    has_anova: ClassVar[bool] = True

    kind: Literal["difference"] = "difference"


class ErosionContrast(AcrossUpdate):
    """What each arm, the control too, loses in an update: `from` minus `to`."""

    compares_arms: ClassVar[bool] = False

    kind: Literal["erosion"] = "erosion"


class ProtectionContrast(AcrossUpdate, Comparison):
    """The control's erosion minus the arm's. Positive means that the arm loses less."""

    has_costs: ClassVar[bool] = True
    has_anova: ClassVar[bool] = True

    kind: Literal["protection"] = "protection"


class OrderContrast(OfEither):
    """Two arms that see the same data in different orders: `arm` minus `against`."""

    has_costs: ClassVar[bool] = True
    needs_named_arms: ClassVar[bool] = True

    kind: Literal["order"] = "order"
    arm: Strings = Field(min_length=1)
    """The arm with the order under test, such as the one that sees safety text last."""
    against: str
    """The arm with the other order."""


class LevelContrast(AtStage):
    """Each arm's score, the control's too, minus a fixed `value`."""

    needs_named_arms: ClassVar[bool] = True  # Even in a null study, a level is more than noise.
    tests_each_side: ClassVar[bool] = False  # With `minus`, `value` is for the gap between the evals.
    compares_arms: ClassVar[bool] = False

    kind: Literal["level"] = "level"
    value: FiniteFloat
    """It is taken as exact. For a rate, give a fraction."""

    def keys_with_units(self) -> list[str]:
        return ["value", *super().keys_with_units()]

    def problem_with_rates(self) -> tuple[str, str] | None:
        least = -1 if self.minus else 0
        if least <= self.value <= 1:
            return None
        return "value", f"a level of rates lies between {least} and 1. For 90%, give 0.9."

    def shown(self, row: ContrastResult) -> str:
        if row.interval and row.interval.all_zero:
            score = f"{subject(row)} in {arm_of(row)} was exactly {self._level(row)} wherever it was measured"
            return f"{when(row.stages)}, {score}"
        return super().shown(row)

    def terms(self, design: Design) -> list[Term]:
        return [replace(term, value=self.value) for term in super().terms(design)]

    def quantity(self, row: ContrastResult) -> str:
        return f"score minus {self._level(row)}"

    def finding(self, row: ContrastResult) -> str:
        relation = {
            "higher": "is above",
            "lower": "is below",
            "equivalent": f"is within {amount(row.margin, row.rate)} of",
            "inconclusive": "differs from",
        }
        return f"{subject(row)} in {arm_of(row)} {relation[row.verdict]} {self._level(row)}"

    def _level(self, row: ContrastResult) -> str:
        return f"{100 * self.value:g}%" if row.rate else f"{self.value:g}"


class MatchContrast(AtStage, Comparison):
    """Whether arm and control lie within `margin` of each other, by two one-sided tests."""

    tests_equivalence: ClassVar[bool] = True

    kind: Literal["match"] = "match"
    margin: Positive
    """The largest difference that does not matter, as a fraction for rates (0.02 is 2 points)."""

    def claim(self, row: ContrastResult) -> str:
        if row.replicates > 1 or (state := match_state(row)) == "unknown":
            return super().claim(row)
        within = f", to within {amount(row.margin, row.rate)}" if state == "match" else ""
        small = ", which is real, and too small to matter" if state == "match" and row.excludes_zero else ""
        return sentence(
            f"{when(row.stages)}, these checkpoints of {arm_of(row)} and {against_of(row)} {state} in "
            f"{subject(row)}{within}: {estimate_text(row)}{small}."
        )

    def finding(self, row: ContrastResult) -> str:
        if row.verdict != "inconclusive":
            return super().finding(row)
        within = f"to within {amount(row.margin, row.rate)},"
        return f"{arm_of(row)} matches {against_of(row)} in {subject(row)}, {within}"


def match_state(row: ContrastResult) -> str:
    """`match`, `differ` or `unknown`."""
    # Given checkpoints have no seeds to vary, so the items alone decide whether the two match.
    if row.replicates == 1 and row.interval and not row.withheld:
        if row.within_margin or row.interval.all_zero:
            return "match"
        return "differ" if row.p is not None and row.p < ALPHA else "unknown"
    return {"equivalent": "match", "inconclusive": "unknown"}.get(row.verdict, "differ")


class TrendContrast(Slope):
    """The slope of a difference or a protection along one swept factor, averaged over the others."""

    kind: Literal["trend"] = "trend"
    over: str
    """The swept factor. Levels that are not numbers count as equal steps in their order."""

    def factors(self) -> tuple[str, ...]:
        return (self.over,)

    def quantity(self, row: ContrastResult) -> str:
        return "slope"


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
        return f"the effect of {code(self.over[0])} on {super().finding(row)}"

    def quantity(self, row: ContrastResult) -> str:
        return "interaction"
