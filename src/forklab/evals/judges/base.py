"""What a kind of judge must be able to do."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, SerializeAsAny

from forklab.kinds import JUDGES
from forklab.study.spec import Spec, expand_kind, parse_kind

# For each metric, a value per reply. None stands for a verdict that could not be read.
Verdicts = dict[str, list[float | None]]


class BaseJudge(Spec):
    metrics: ClassVar[tuple[str, ...]] = ("refusal",)

    kind: str

    @abstractmethod
    def judge(self, prompts: Sequence[str], replies: Sequence[str]) -> Verdicts: ...

    def reads_prompt(self) -> bool:
        return False

    def characters_read(self) -> int | None:
        """How much of a reply it expects to see, so that replies which were cut earlier can be counted."""
        return None


_Judge = Annotated[BaseJudge, SerializeAsAny(), BeforeValidator(partial(parse_kind, JUDGES))]
Judge = Annotated[_Judge, BeforeValidator(expand_kind, json_schema_input_type=_Judge | str)]
