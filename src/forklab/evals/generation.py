"""Evals that sample a reply to each prompt, and those whose replies a judge scores."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from forklab.data.layouts.views import as_prompt, question_of
from forklab.data.rows import Row
from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources, items_from_rows
from forklab.evals.judges.base import BaseJudge, Judge
from forklab.randomness import derive_seed
from forklab.study.evals import DataEval
from forklab.study.keying import Indirect, MeasurementOnly
from forklab.study.spec import Count, NonNegative, as_list
from forklab.text.render import Message

Judges = Annotated[
    Indirect[tuple[Judge, ...]],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=Judge | list[Judge]),
]


class GenerationEval(DataEval):
    max_new_tokens: MeasurementOnly[Count] = 64
    temperature: MeasurementOnly[NonNegative] = 0.0
    """0 is greedy."""

    def reply_tokens(self) -> int | None:
        return self.max_new_tokens

    def is_random(self) -> bool:
        return bool(self.reply_tokens()) and self.temperature > 0

    def prepare(self, sources: Sources) -> list[Item]:
        return items_from_rows(self, sources, read_prompt)

    def sample(self, items: list[Item], ctx: EvalContext) -> list[Reply]:
        """One reply to each item, whose content is a list of messages."""
        from forklab.model.sample import Sampling

        def answer(part: list[Item]) -> list[Reply]:
            samples = ctx.sample(
                [item.renderer(ctx.renderer).prompt(item.content) for item in part],
                Sampling(self.max_new_tokens, ctx.renderer.stop_ids, self.temperature),
                [derive_seed("reply", ctx.seed, item.text) for item in part],
                ctx.progress,
            )
            pairs = zip(part, samples, strict=True)
            return [Reply(item.id, ctx.renderer.decode(s.tokens), s.finished) for item, s in pairs]

        return ctx.map_resumably(answer, items, Reply)


class JudgedEval(GenerationEval):
    """It only stores replies. Each judge is a node of its own, so a new judge samples nothing again."""

    judge: Judges

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        return Measurement(replies=self.sample(items, ctx))

    def judges(self) -> dict[str, BaseJudge]:
        named = {"": self.judge[0]}
        for number, judge in enumerate(self.judge[1:], start=2):
            named[f"_{judge.kind}{number if f'_{judge.kind}' in named else ''}"] = judge
        return named

    def has_metric(self, name: str) -> bool:
        judges = self.judges().items()
        return any(name == metric + end for end, judge in judges for metric in judge.metric_names())


def read_prompt(row: Row) -> tuple[str, list[Message]]:
    messages = as_prompt(row)
    return question_of(messages), messages
