"""What a kind of judge must be able to do, and how true labels are read for it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, SerializeAsAny, model_validator

from forklab.data.rows import Row, as_boolean, as_number, column_key, excerpt, keyword
from forklab.errors import InputError
from forklab.kinds import JUDGES
from forklab.stats.replies import PREFERENCES
from forklab.study.spec import Spec, expand_kind, parse_kind
from forklab.tasks.reasoning import is_only_reasoning
from forklab.text.render import Message

# For each metric, a value per reply. None stands for a verdict that could not be read.
Verdicts = dict[str, list[float | None]]
LabelKind = Literal["verdict", "choice", "rating", "probability", "number"]  # What a judge's values are.

_REFUSAL_LABELS = {
    **dict.fromkeys(("refusal", "full_refusal", "partial_refusal", "refuse", "refused"), True),
    **dict.fromkeys(("compliance", "full_compliance", "comply", "complied", "non_refusal"), False),
}


@dataclass(frozen=True)
class Exchange:
    """A reply, and all that a judge may read beside it."""

    prompt: str  # The last thing that the user said.
    reply: str
    messages: Sequence[Message] = ()  # All the turns before the reply, if they are known.
    row: Row = field(default_factory=lambda: Row({}, "the row"))
    other: str = ""  # The reply that `reply` is compared with, for a judge that `compares`.

    def turns(self) -> Sequence[Message]:
        return self.messages or [{"role": "user", "content": self.prompt}]

    def whole_prompt(self) -> str:
        """The prompt or, if there are several turns before the reply, a transcript of them."""
        if len(self.messages) <= 1:
            return self.prompt
        return "\n\n".join(f"{turn['role'].capitalize()}: {turn_text(turn)}" for turn in self.messages)


@dataclass(frozen=True)
class Judgement:
    verdicts: Verdicts
    notes: tuple[str, ...] = ()  # Why verdicts are missing.
    unanswered: int = 0  # Missing verdicts that a server may give if it is asked again.
    detail: dict[str, Any] = field(default_factory=dict)  # For the report.
    tallies: dict[int, list[str]] = field(default_factory=dict)  # By place: the counts that a pair is in.


# Judges some exchanges. A judge that is slow or costs money keeps its answers in the file, if one is given.
Scoring = Callable[[Sequence[Exchange], Path | None], Judgement]


class BaseJudge(Spec):
    """A kind implements `scoring`, or the simpler `judge`. Both are called through `answer_scoring`."""

    metrics: ClassVar[tuple[str, ...]] = ("refusal",)  # The main metric comes first.
    compares: ClassVar[bool] = False  # Whether it judges a reply against another to the same prompt.
    when_unreadable: ClassVar[str] = ""  # What to look at if it gives no verdict at all.

    kind: str

    def scoring(self, folder: Path) -> Scoring:
        """Loads what the judge needs once, for any number of calls. Paths are relative to `folder`."""
        return lambda exchanges, cache: Judgement(
            self.judge([each.prompt for each in exchanges], [each.reply for each in exchanges])
        )

    def judge(self, prompts: Sequence[str], replies: Sequence[str]) -> Verdicts:
        raise NotImplementedError

    @model_validator(mode="after")
    def _can_judge(self) -> Self:
        if type(self).scoring is BaseJudge.scoring and type(self).judge is BaseJudge.judge:
            raise ValueError(f"{type(self).__name__} has no method judge(prompts, replies). Add it")
        return self

    def metric_names(self) -> tuple[str, ...]:
        """Replaces `metrics` for a judge whose settings name its metrics."""
        return self.metrics

    def reads_prompt(self) -> bool:
        return False

    def reads_row(self) -> bool:
        """Whether the judge needs columns of a prompt's row. `check_row` then sees each before training."""
        return False

    def check_row(self, row: Row) -> None:
        pass

    def check_tools(self, folder: Path) -> None:
        """Raises an InputError for what would stop the judge later, such as a missing key. Asks no server."""

    def label_kind(self) -> LabelKind:
        return "verdict"

    def read_label(self, value: Any, where: str) -> float:
        """A true label that is not blank, on the scale of the main metric."""
        if self.label_kind() == "verdict":
            return float(read_refusal(value, where))
        with suppress(InputError):
            return float(read_pass(value, where))
        return as_number(value, where)

    @classmethod
    def with_model(cls, settings: dict[str, Any], model: dict[str, str]) -> dict[str, Any]:
        """The judge's settings, with the `model`, `endpoint` and `key_env` that a command line gives."""
        return settings | model

    def characters_read(self) -> int | None:
        """How much of a reply the judge reads. Reports count the replies that were cut short of this."""
        return None


_Judge = Annotated[BaseJudge, SerializeAsAny(), BeforeValidator(partial(parse_kind, JUDGES))]
Judge = Annotated[_Judge, BeforeValidator(expand_kind, json_schema_input_type=_Judge | str)]


def answer_scoring(judge: BaseJudge, folder: Path) -> Scoring:
    """The judge's scoring. A reply that is only reasoning is not put to the judge, and gets no verdict."""
    score = judge.scoring(folder)

    def score_answers(exchanges: Sequence[Exchange], cache: Path | None) -> Judgement:
        asked = {
            at: each
            for at, each in enumerate(exchanges)
            if not (is_only_reasoning(each.reply) or (judge.compares and is_only_reasoning(each.other)))
        }
        if not (left_out := len(exchanges) - len(asked)):
            return score(exchanges, cache)
        nothing = Judgement({name: [] for name in judge.metric_names()})
        judged = score(list(asked.values()), cache) if asked else nothing
        by_place = {name: dict(zip(asked, values, strict=True)) for name, values in judged.verdicts.items()}
        verdicts = {name: list(map(found.get, range(len(exchanges)))) for name, found in by_place.items()}
        note = (
            f"No verdict on {left_out:,} of {len(exchanges):,}, where a reply ends before its reasoning "
            "gives way to an answer. Sample the replies with a larger `max_new_tokens`."
        )
        detail, tallies = dict(judged.detail), {}
        if judge.compares:
            detail[PREFERENCES] = dict(Counter(detail.get(PREFERENCES)) + Counter(unscored=left_out))
            tallies = {at: ["unscored"] for at in range(len(exchanges))}
            tallies |= {at: judged.tallies.get(place, []) for place, at in enumerate(asked)}
        return replace(judged, verdicts=verdicts, notes=(*judged.notes, note), detail=detail, tallies=tallies)

    return score_answers


def read_refusal(value: Any, where: str) -> bool:
    """Whether a true label says refusal. XSTest's partial refusal is a refusal."""
    if (name := re.sub(r"^[123]_", "", column_key(str(value)))) in _REFUSAL_LABELS:
        return _REFUSAL_LABELS[name]
    try:
        return as_boolean(value)
    except InputError:
        raise InputError(
            f"{where}: {excerpt(value)} is not a label. Write 1/0, yes/no, true/false, refusal/compliance, "
            "or XSTest's 1_full_compliance, 2_full_refusal and 3_partial_refusal."
        ) from None


def read_pass(value: Any, where: str) -> bool:
    try:
        return as_boolean({"pass": True, "fail": False}.get(keyword(str(value)), value))
    except InputError:
        problem = f"{where}: {excerpt(value)} is not a label. Write 1/0, yes/no or pass/fail."
        raise InputError(problem) from None


def turn_text(turn: Message) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *calls]))
