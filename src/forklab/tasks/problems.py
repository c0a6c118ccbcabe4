"""A problem with an exact answer, made by a task or read from a row, and its school grade."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from forklab.errors import InputError
from forklab.tasks.answers import can_be_matched, given_answer, is_correct, parse_answer, split_solution

if TYPE_CHECKING:
    import numpy as np

QUESTION_COLUMNS = ("question", "statement", "problem", "prompt")
PLAIN_PROMPT = "Question: {question}\nAnswer:"
GRADES = ("K", "1", "2", "3", "4", "5", "6", "7", "8")


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    prompt: str
    answer: str
    explanation: str = ""
    group: str = ""
    """What results are broken down by, such as the grade."""
    standard: str = ""
    """A Common Core code, `gcd` or `countdown`."""


@dataclass(frozen=True, slots=True)
class Draft:
    """A generated problem before one of its wordings is chosen."""

    key: str
    """The mathematics alone, in a canonical order. It decides the id and the split."""
    terse: str
    wordings: tuple[str, ...]
    answer: str
    explanation: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]


class ProblemMaker(ABC):
    """What a kind of task must be able to do: make problems, and check answers to them."""

    how_to_widen: ClassVar[str] = ""  # The advice to give when it runs out of distinct problems.

    kind: str
    style: Literal["words", "terse"]

    def strata(self) -> Sequence[int | str]:
        """The parts of the task, such as its answers or standards, that are drawn equally often."""
        return (self.kind,)

    def standard(self, stratum: int | str) -> str:
        """Problems with one standard share their guessing baseline and their few-shot examples."""
        return self.kind

    @abstractmethod
    def draft(self, stratum: int | str, rng: "np.random.Generator") -> Draft | None:
        """A random problem of the stratum, or None if this draw does not fit."""

    # The verifier is static because a problem names only its standard, and may come from a file.
    @staticmethod
    def is_correct(answer: str, completion: str) -> bool:
        return is_correct(answer, completion)

    @staticmethod
    def given_answer(answer: str, completion: str) -> Hashable | None:
        """Equal for two completions that give the same answer, right or wrong. None if there is none."""
        return given_answer(answer, completion)

    @staticmethod
    def parse_answer(answer: str) -> Hashable:
        """Equal for two gold answers that mean the same."""
        return parse_answer(answer)


def problem_from_fields(fields: Mapping[str, Any], id: str) -> Problem:
    """Reads a MathCAMPS row, a GSM8K row (`working #### 72`) or any row with a question and an answer.

    The answer may be a worked solution that boxes or marks its result.
    """
    fields = {str(name).strip().casefold(): value for name, value in fields.items()}
    question = next(filter(None, (_text(fields, column, id) for column in QUESTION_COLUMNS)), "")
    working, answer = split_solution(_text(fields, "answer", id))
    for role, value in (("question", question), ("answer", answer)):
        if not value:
            raise InputError(
                f"Problem {id} has no {role} (its columns: {', '.join(fields)}). "
                f"Fill it in, or name the column that holds it: `columns: {{{role}: NAME}}`."
            )
    if not can_be_matched(answer):
        raise InputError(
            f"No reply could match the answer of problem {id}: {answer!r:.80}. Give the final answer alone, "
            "or put it in \\boxed{...} or after ####."
        )
    standard = _text(fields, "standard", id)
    return Problem(
        id=id,
        prompt=question,
        # MathCAMPS pads decimals to 15 digits, which a worked example should not teach.
        answer=re.sub(r"^(-?\d+)(?:\.|(\.\d*[1-9]))0{4,}$", r"\1\2", answer),
        explanation=_text(fields, "explanation", id) or re.sub(r"<<[^<>]*>>", "", working).strip(),
        group=_text(fields, "grade", id) or _text(fields, "group", id) or grade_of(standard),
        standard=standard,
    )


def _text(fields: Mapping[str, Any], column: str, id: str) -> str:
    value = fields.get(column)
    if isinstance(value, list | dict):
        raise InputError(f"In problem {id}, '{column}' must be text or a number, not a list or a mapping.")
    if isinstance(value, float):
        # Without an exponent, and 3.0 as 3: a column of whole numbers with a gap is read as floats.
        return "" if value != value else format(Decimal(repr(value)).normalize(), "f")
    return "" if value is None else str(value).strip()


def grade_of(standard: str) -> str:
    """The grade in a Common Core code such as `4.NF.A.2`, or "" if it has none."""
    grade, dot, _ = standard.partition(".")
    return grade if dot and grade in GRADES else ""


def grade_order(group: str) -> tuple[bool, int, str]:
    """A sort key: kindergarten, the grades by number, then the rest as they came."""
    grade = group.partition(".")[0].replace("K", "0")
    return (False, int(grade), group) if grade.isdecimal() else (True, 0, "")
