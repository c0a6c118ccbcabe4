"""Does an arm's score lie at a known value, such as a theory's or a paper's?"""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import FiniteFloat

from forklab.stats.contrasts.base import AtStage
from forklab.stats.contrasts.sentences import sentence, subject, when
from forklab.stats.records import Design
from forklab.stats.terms import Term
from forklab.stats.verdicts import ContrastResult
from forklab.wording import amount


class LevelContrast(AtStage):
    """Each arm's score, the control's too, minus a fixed `value`."""

    needs_named_arms: ClassVar[bool] = True  # Its estimate is no noise, even in a null study.
    tests_each_side: ClassVar[bool] = False  # Its `value` is then that of the gap.

    kind: Literal["level"] = "level"
    value: FiniteFloat
    """It is taken as exact. For a rate, give a fraction."""

    def problem_with_rates(self) -> tuple[str, str] | None:
        least = -1 if self.minus else 0
        if least <= self.value <= 1:
            return None
        return "value", f"a level of rates lies between {least} and 1. For 90%, give 0.9."

    def claim(self, row: ContrastResult) -> str:
        if row.interval and row.interval.all_zero:
            score = f"{subject(row)} in {row.arm} was exactly {self._shown(row)} wherever it was measured"
            return sentence(f"{when(row.stages)}, {score}.")
        return super().claim(row)

    def terms(self, design: Design) -> list[Term]:
        return [replace(term, value=self.value) for term in super().terms(design)]

    def quantity(self, row: ContrastResult) -> str:
        return f"score minus {self._shown(row)}"

    def finding(self, row: ContrastResult) -> str:
        relation = {
            "higher": "is above",
            "lower": "is below",
            "equivalent": f"is within {amount(row.margin, row.rate)} of",
            "inconclusive": "differs from",
        }
        return f"{subject(row)} in {row.arm} {relation[row.verdict]} {self._shown(row)}"

    def _shown(self, row: ContrastResult) -> str:
        return f"{100 * self.value:g}%" if row.rate else f"{self.value:g}"
