"""The kinds of task and their settings. The code that draws and checks problems is in `forklab.tasks`."""

import re
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny, WithJsonSchema, field_validator, model_validator

from forklab.errors import suggest
from forklab.kinds import TASKS
from forklab.randomness import Dice
from forklab.study.spec import Count, Spec, Strings, as_list, expand_kind, parse_kind
from forklab.tasks.graded import elementary, middle
from forklab.tasks.graded.wording import singular_after_one
from forklab.tasks.problems import GRADES, Draft, ProblemMaker, grade_of
from forklab.tasks.puzzles import draft_countdown, draft_gcd, evaluate, final_expression

_GENERATORS = elementary.GENERATORS | middle.GENERATORS
STANDARDS = tuple(_GENERATORS)


def _expand_grades(value: Any) -> tuple[str, ...]:
    chosen: set[str] = set()
    for entry in as_list(value):
        ends = ["K" if end.strip() == "0" else end.strip() for end in str(entry).upper().split("-")]
        if len(ends) > 2 or not set(ends) <= set(GRADES) or ends != sorted(ends, key=GRADES.index):
            raise ValueError(f"'{entry}' is not a grade; write K, 1 to 8, or a range such as K-5")
        chosen.update(GRADES[GRADES.index(ends[0]) : GRADES.index(ends[-1]) + 1])
    return tuple(grade for grade in GRADES if grade in chosen)


Grades = Annotated[
    tuple[str, ...],
    BeforeValidator(_expand_grades),
    WithJsonSchema({"type": ["string", "integer", "array"], "items": {"type": ["string", "integer"]}}),
]


class BaseTask(Spec, ProblemMaker):
    kind: str
    style: Literal["words", "terse"] = "words"
    """`terse` gives short prompts such as `gcd(12, 18) = ?`, for tiny models."""


_Task = Annotated[BaseTask, SerializeAsAny(), BeforeValidator(partial(parse_kind, TASKS))]
Task = Annotated[_Task, BeforeValidator(expand_kind, json_schema_input_type=_Task | str)]


class GcdTask(BaseTask):
    """The greatest common divisor of two numbers. Every answer is equally likely."""

    how_to_widen: ClassVar[str] = "A larger `max_number` gives more."

    kind: Literal["gcd"] = "gcd"
    max_number: Count = Field(default=500, ge=20, le=10**15)
    max_answer: Annotated[Count, Field(ge=2, le=10_000)] | None = None
    """Unless given, 20, or a tenth of `max_number` if that is less."""

    @model_validator(mode="after")
    def _room_for_every_answer(self) -> Self:
        if self.max_answer and self.max_number < 10 * self.max_answer:
            raise ValueError(
                f"answers up to {self.max_answer} need a max_number of at least {10 * self.max_answer}; "
                "raise max_number or lower max_answer"
            )
        return self

    def strata(self) -> range:
        return range(1, (self.max_answer or min(20, self.max_number // 10)) + 1)

    def draft(self, stratum: int | str, rng: np.random.Generator) -> Draft | None:
        return draft_gcd(Dice(rng), int(stratum), self.max_number)


class CountdownTask(BaseTask):
    """Reach a target with + - * / and brackets, using each given number once."""

    how_to_widen: ClassVar[str] = "A larger `max_target` or `max_number` gives more."

    kind: Literal["countdown"] = "countdown"
    numbers: Count = Field(default=3, ge=2, le=8)
    """How many numbers a problem gives."""
    max_number: Count = Field(default=25, ge=5, le=10_000)
    max_target: Count = Field(default=100, ge=10)

    def draft(self, stratum: int | str, rng: np.random.Generator) -> Draft | None:
        return draft_countdown(Dice(rng), self.numbers, self.max_number, self.max_target)

    @staticmethod
    def is_correct(answer: str, completion: str) -> bool:
        """Whether the completion's one final expression has the numbers and the value of the solution."""
        given = final_expression(completion)
        return given is not None and given == evaluate(answer)

    @staticmethod
    def given_answer(answer: str, completion: str) -> Hashable | None:
        return final_expression(completion)

    @staticmethod
    def parse_answer(answer: str) -> Hashable:
        return evaluate(answer)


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
        draft = _GENERATORS[str(stratum)](Dice(rng, self.max_operand))
        if draft is None:
            return None
        # The dice bound what is drawn. This also bounds what is derived, such as a dividend.
        if self.max_operand and max(map(float, re.findall(r"\d+(?:\.\d+)?", draft.terse))) > self.max_operand:
            return None
        return replace(draft, wordings=tuple(map(singular_after_one, draft.wordings)))
