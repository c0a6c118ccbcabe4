"""What scorers share, and the eval that applies one to sampled replies."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from forklab.data.layouts.views import view_rows
from forklab.data.values import column_text
from forklab.evals.generation import GenerationEval, read_prompt
from forklab.evals.items import EvalContext, Item, Measurement, Sources
from forklab.evals.judges.base import BaseJudge, Exchange, Scoring, Verdicts
from forklab.evals.judges.labels import read_score
from forklab.evals.refusal import RefusalEval
from forklab.kinds import JUDGES
from forklab.study.evals import BaseEval
from forklab.text.render import Message


class BaseScorer(BaseJudge):
    """A judge that reads whole exchanges. A kind needs only to give `scoring`."""

    metric: ClassVar[str] = "score"

    @abstractmethod
    def scoring(self, folder: Path) -> Scoring: ...

    def judge(self, prompts: Sequence[str], replies: Sequence[str]) -> Verdicts:
        exchanges = [Exchange(*pair) for pair in zip(prompts, replies, strict=True)]
        return self.scoring(Path())(exchanges, None).verdicts

    def metric_names(self) -> tuple[str, ...]:
        return (self.metric,)

    def read_label(self, value: Any, where: str) -> float:
        return read_score(value, where, binary=self.label_kind() == "verdict")


class ScoredEval(GenerationEval):
    """Mixed with a scorer, it gives the kind of eval that has the scorer's name and settings."""

    def sampler(self) -> BaseEval:
        # A refusal eval's own node only samples. Using it shares replies with those evals too, and with
        # the stores that hold theirs already.
        shared = GenerationEval.model_fields.keys() - {"kind", "cluster", "group"}
        return RefusalEval(kind="refusal", **{name: getattr(self, name) for name in shared})

    def judges(self) -> dict[str, BaseJudge]:
        scorer = JUDGES.load(self.kind)
        return {"": scorer.model_construct(**{name: getattr(self, name) for name in scorer.model_fields})}

    def has_metric(self, name: str) -> bool:
        return name in self.judges()[""].metric_names()

    def prepare(self, sources: Sources) -> list[Item]:
        """The sampler's items with their rows. No further row is skipped, or the numbers would not match."""
        source, items, first_copy = sources.specs[self.data], [], dict[str, str]()
        rows = view_rows(sources.rows(self.data), read_prompt, source.skip_bad_rows, sources.dropped)
        for number, (row, (text, messages)) in enumerate(rows, start=1):
            original = first_copy.setdefault(json.dumps(messages), str(number))
            cluster = original if self.cluster is None else column_text(row, self.cluster)
            group = None if self.group is None else column_text(row, self.group)
            content = {"messages": messages, "row": row.fields, "origin": row.origin}
            items.append(Item(str(number), text, content, cluster, group, source.special_tokens))
        return items

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        prompts = [replace(item, content=item.content["messages"]) for item in items]
        return Measurement(replies=self.sample(prompts, ctx))

    def shown_prompt(self, item: Item) -> str:
        turns = item.content["messages"]
        return item.text if len(turns) == 1 else transcript(turns)


def transcript(turns: Sequence[Message]) -> str:
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn_text(turn)}" for turn in turns)


def turn_text(turn: Message) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *calls]))
