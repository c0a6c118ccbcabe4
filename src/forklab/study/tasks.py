"""Generated problems with a verifier, for GRPO, SFT and the `task` eval."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from forklab.errors import suggest
from forklab.study.shorthand import expand_kind
from forklab.study.spec import Count, Spec, Strings, as_list

GRADES = ("K", "1", "2", "3", "4", "5", "6", "7", "8")
STANDARDS = (
    *("K.CC.A.2", "K.CC.C.7", "K.OA.A.2"),
    *("1.OA.A.2", "1.OA.D.8", "1.NBT.C.4"),
    *("2.NBT.B.5", "2.NBT.B.6", "2.NBT.B.7"),
    *("3.OA.C.7", "3.OA.D.8", "3.MD.D.8"),
    *("4.OA.B.4", "4.NBT.B.5", "4.NBT.B.6", "4.NF.A.2"),
    *("5.OA.A.1", "5.NBT.B.7", "5.NF.A.1"),
    *("6.RP.A.3", "6.NS.A.1", "6.EE.A.1", "6.EE.B.7"),
    *("7.NS.A.1", "7.NS.A.2", "7.EE.B.4"),
    *("8.EE.A.1", "8.EE.C.7", "8.EE.C.8", "8.F.B.4"),
)
PLAIN_PROMPT = "Question: {question}\nAnswer:"


def grade_of(standard: str) -> str:
    """The grade in a Common Core code such as `4.NF.A.2`, or "" if it has none."""
    grade, dot, _ = standard.partition(".")
    return grade if dot and grade in GRADES else ""


def grade_order(group: str) -> tuple[bool, int, str]:
    """A sort key: kindergarten, the grades by number, then the rest as they came."""
    grade = group.partition(".")[0].replace("K", "0")
    return (False, int(grade), group) if grade.isdecimal() else (True, 0, "")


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
Style = Literal["words", "terse"]


class GcdTask(Spec):
    """The greatest common divisor of two numbers. Every answer is equally likely."""

    kind: Literal["gcd"] = "gcd"
    max_number: Count = Field(default=500, ge=20, le=10**15)
    max_answer: Annotated[Count, Field(ge=2, le=10_000)] | None = None
    """Unless given, 20, or a tenth of `max_number` if that is less."""
    style: Style = "words"
    """`terse` gives `gcd(12, 18) = ?`, for tiny models."""

    @model_validator(mode="after")
    def _room_for_every_answer(self) -> Self:
        if self.max_answer and self.max_number < 10 * self.max_answer:
            raise ValueError(
                f"answers up to {self.max_answer} need a max_number of at least {10 * self.max_answer}; "
                "raise max_number or lower max_answer"
            )
        return self

    @property
    def answers(self) -> range:
        return range(1, (self.max_answer or min(20, self.max_number // 10)) + 1)


class CountdownTask(Spec):
    """Reach a target with + - * / and brackets, using each given number once."""

    kind: Literal["countdown"] = "countdown"
    numbers: Count = Field(default=3, ge=2, le=8)
    """How many numbers a problem gives."""
    max_number: Count = Field(default=25, ge=5, le=10_000)
    max_target: Count = Field(default=100, ge=10)
    style: Style = "words"
    """`terse` gives `Make 35 from 3, 4, 5.`, for tiny models."""


class GradedTask(Spec):
    """School mathematics by Common Core standard. With neither `grades` nor `standards`, all of K-8."""

    kind: Literal["graded"] = "graded"
    grades: Grades = ()
    """Every standard of these grades: `K`, `3`, `K-5`, or a list of them."""
    standards: Strings = ()
    """These standards, as well as those of `grades`."""
    style: Style = "words"
    """`terse` gives `7 - 19 = ?`, for tiny models."""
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


AnyTask = GcdTask | CountdownTask | GradedTask
_Tagged = Annotated[AnyTask, Field(discriminator="kind")]
Task = Annotated[
    _Tagged,
    BeforeValidator(expand_kind, json_schema_input_type=_Tagged | Literal["gcd", "countdown", "graded"]),
]
