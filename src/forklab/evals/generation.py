"""Evals that sample a reply to each prompt, and the evals whose replies a judge scores."""

import json
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from forklab.data.layouts.views import as_prompt, question_of, view_rows
from forklab.data.rows import Row, column_text
from forklab.evals.base import BaseEval, DataEval, items_from_rows, parts_of, unread_columns
from forklab.evals.items import ITEMS_PER_PIECE, EvalContext, Item, Measurement, Reply, Sources
from forklab.evals.judges.base import BaseJudge, Exchange, Judge
from forklab.kinds import JUDGES
from forklab.model.size import LEAST_ROOM
from forklab.randomness import derive_seed
from forklab.study.keying import Indirect, MeasurementOnly
from forklab.study.spec import Count, NonNegative, as_list
from forklab.text.render import Message

# The replies of every scorer are keyed as this kind's are, so all evals that sample alike share them.
_KIND_IN_KEYS = "refusal"

Judges = Annotated[
    Indirect[tuple[Judge, ...]],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=Judge | list[Judge]),
]


class GenerationEval(DataEval):
    # A judge's key holds the key of its replies, so this also renews verdicts, and changes no reward's key.
    key_version: ClassVar[int] = 2

    max_new_tokens: MeasurementOnly[Count | None] = None
    """Unless given, a reply runs to its stop token, within the model's context and 4,096 tokens."""
    temperature: MeasurementOnly[NonNegative] = 0.0
    """0 is greedy."""

    def reply_tokens(self) -> int | None:
        return self.max_new_tokens or LEAST_ROOM

    def is_random(self) -> bool:
        return bool(self.reply_tokens()) and self.temperature > 0

    def prepare(self, sources: Sources) -> list[Item]:
        return items_from_rows(self, sources, read_prompt)

    def sample(self, items: list[Item], ctx: EvalContext) -> list[Reply]:
        """One reply to each item's messages."""
        from forklab.model.sample import Sampling
        from forklab.model.sampling.series import Series

        series = Series(calls=max(1, len(items) // ITEMS_PER_PIECE))

        def answer(part: list[Item]) -> list[Reply]:
            prompts = [item.renderer(ctx.renderer).prompt(exchange_of(item).turns()) for item in part]
            samples = ctx.sample(
                prompts,
                Sampling(self.max_new_tokens, ctx.renderer.stop_ids, self.temperature, series=series),
                [derive_seed("reply", ctx.seed, item.text) for item in part],
                ctx.progress,
            )
            return [
                Reply(item.id, ctx.renderer.decode(reply.tokens, prompt), reply.finished)
                for item, prompt, reply in zip(part, prompts, samples, strict=True)
            ]

        return ctx.map_resumably(answer, items, Reply)


class RepliesEval(GenerationEval):
    """Only stores replies. Each judge is a node of its own, so a new judge samples nothing again."""

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        return Measurement(replies=self.sample(items, ctx))

    def has_metric(self, name: str) -> bool:
        judges = self.judges().items()
        return any(name == metric + end for end, judge in judges for metric in judge.metric_names())


class JudgedEval(RepliesEval):
    """An eval whose `judge` setting names its judges."""

    judge: Judges

    def judges(self) -> dict[str, BaseJudge]:
        named = {"": self.judge[0]}
        for number, judge in enumerate(self.judge[1:], start=2):
            named[f"_{judge.kind}{number if f'_{judge.kind}' in named else ''}"] = judge
        return named


class ScorerEval(RepliesEval):
    """Mixed with a kind of judge, this gives the kind of eval that has the judge's name and settings."""

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.judges()[""].metric_names()[0]

    def judges(self) -> dict[str, BaseJudge]:
        judge = JUDGES.load(self.kind)
        return {"": judge.model_construct(**{name: getattr(self, name) for name in judge.model_fields})}

    def sampler(self) -> BaseEval:
        sampling = RepliesEval.model_fields.keys() - {"kind", "cluster", "group", "label"}
        return RepliesEval(kind=_KIND_IN_KEYS, **{name: getattr(self, name) for name in sampling})

    def prepare(self, sources: Sources) -> list[Item]:
        """Each item keeps its row. A bad label skips no row, since evals that share replies number alike."""
        source, items, first_copy = sources.specs[self.data], [], dict[str, str]()
        rows = view_rows(sources.rows(self.data), read_prompt, source.skip_bad_rows, sources.dropped)
        unread = unread_columns(self, sources)
        for number, (row, (text, messages)) in enumerate(rows, start=1):
            unread.check(row, as_prompt)
            original = first_copy.setdefault(json.dumps(messages), str(number))
            cluster = original if self.cluster is None else column_text(row, self.cluster)
            group = None if self.group is None else column_text(row, self.group)
            content = {"messages": messages, "row": row.fields, "origin": row.origin}
            items.append(
                Item(str(number), text, content, cluster, group, source.special_tokens, parts_of(row, text))
            )
        return items

    def shown_prompt(self, item: Item) -> str:
        return exchange_of(item).whole_prompt()


def read_prompt(row: Row) -> tuple[str, list[Message]]:
    messages = as_prompt(row)
    return question_of(messages), messages


def exchange_of(item: Item, reply: str = "") -> Exchange:
    """An item's content may be a list of messages, or a mapping with `messages` and the item's `row`."""
    content = item.content
    if isinstance(content, dict) and "messages" in content:
        row = Row(content.get("row", {}), content.get("origin", f"item {item.id}"))
        return Exchange(item.text, reply, content["messages"], row)
    return Exchange(item.text, reply, content if isinstance(content, list) else ())
