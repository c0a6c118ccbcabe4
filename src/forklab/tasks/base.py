"""What a kind of task must be able to do: make problems, and check answers to them."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny

from forklab.kinds import TASKS
from forklab.study.spec import Spec, expand_kind, parse_kind
from forklab.tasks.answers import given_answer, is_correct, parse_answer
from forklab.tasks.problems import Draft

PLAIN_PROMPT = "Question: {question}\nAnswer:"


class BaseTask(Spec):
    how_to_widen: ClassVar[str] = ""  # The advice to give when it runs out of distinct problems.

    kind: str
    style: Literal["words", "terse"] = "words"
    """`terse` gives short prompts such as `gcd(12, 18) = ?`, for tiny models."""

    def strata(self) -> Sequence[int | str]:
        """The parts of the task, such as its answers or standards, that are drawn equally often."""
        return (self.kind,)

    def standard(self, stratum: int | str) -> str:
        """Problems with one standard share their guessing baseline and their few-shot examples."""
        return self.kind

    @abstractmethod
    def draft(self, stratum: int | str, rng: np.random.Generator) -> Draft | None:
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


_Task = Annotated[BaseTask, SerializeAsAny(), BeforeValidator(partial(parse_kind, TASKS))]
Task = Annotated[_Task, BeforeValidator(expand_kind, json_schema_input_type=_Task | str)]
