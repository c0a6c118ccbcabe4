"""The `graded` task. A standard's generator returns None for a draw that does not fit."""

import re
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from forklab.errors import suggest
from forklab.study.spec import Count, Strings
from forklab.tasks.base import BaseTask
from forklab.tasks.dice import Dice
from forklab.tasks.graded import elementary, middle
from forklab.tasks.graded.wording import singular_after_one
from forklab.tasks.grades import Grades, grade_of
from forklab.tasks.problems import Draft

GENERATORS = elementary.GENERATORS | middle.GENERATORS
STANDARDS = tuple(GENERATORS)


class GradedTask(BaseTask):
    """School mathematics by Common Core standard. With neither `grades` nor `standards`, all of K-8."""

    how_to_widen: ClassVar[str] = "More standards or a larger `max_operand` give more."

    kind: Literal["graded"] = "graded"
    grades: Grades = ()
    """Every standard of these grades: `K`, `3`, `K-5`, or a list of them."""
    standards: Strings = ()
    """These standards, as well as those of `grades`."""
    max_operand: Annotated[Count, Field(ge=10)] | None = None
    """No number in a problem is larger than this, signs aside."""

    @field_validator("standards")
    @classmethod
    def _known(cls, standards: tuple[str, ...]) -> tuple[str, ...]:
        for standard in standards:
            if standard not in STANDARDS:
                raise ValueError(f"there is no generator for '{standard}'. {suggest(standard, STANDARDS)}")
        return tuple(standard for standard in STANDARDS if standard in standards)

    @property
    def chosen_standards(self) -> tuple[str, ...]:
        chosen = tuple(code for code in STANDARDS if code in self.standards or grade_of(code) in self.grades)
        return chosen or STANDARDS

    def strata(self) -> tuple[str, ...]:
        return self.chosen_standards

    def standard(self, stratum: int | str) -> str:
        return str(stratum)

    def draft(self, stratum: int | str, rng: np.random.Generator) -> Draft | None:
        draft = GENERATORS[str(stratum)](Dice(rng, self.max_operand))
        if draft is None:
            return None
        # The dice bound what is drawn. This also bounds what is derived, such as a dividend.
        if self.max_operand and max(map(float, re.findall(r"\d+(?:\.\d+)?", draft.terse))) > self.max_operand:
            return None
        return replace(draft, wordings=tuple(map(singular_after_one, draft.wordings)))
