"""What a kind of judge must be able to do."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, SerializeAsAny

from forklab.kinds import JUDGES
from forklab.study.spec import Spec, expand_kind, parse_kind

# For each metric, a value per reply. None stands for a verdict that could not be read.
Verdicts = dict[str, list[float | None]]


@dataclass(frozen=True)
class Judgement:
    verdicts: Verdicts
    notes: tuple[str, ...] = ()  # Why verdicts are missing.
    unanswered: int = 0  # Missing verdicts that a server may give if it is asked another time.


class BaseJudge(Spec):
    metrics: ClassVar[tuple[str, ...]] = ("refusal",)

    kind: str

    @abstractmethod
    def judge(self, prompts: Sequence[str], replies: Sequence[str]) -> Verdicts: ...

    def judge_resumably(self, prompts: Sequence[str], replies: Sequence[str], cache: Path) -> Judgement:
        """A judge that is slow or costs money keeps its answers in the file `cache`, and reuses them."""
        return Judgement(self.judge(prompts, replies))

    def reads_prompt(self) -> bool:
        return False

    def characters_read(self) -> int | None:
        """How much of a reply it expects to see, so that replies which were cut earlier can be counted."""
        return None


_Judge = Annotated[BaseJudge, SerializeAsAny(), BeforeValidator(partial(parse_kind, JUDGES))]
Judge = Annotated[_Judge, BeforeValidator(expand_kind, json_schema_input_type=_Judge | str)]
