"""Evals that read log-probabilities and sample nothing: of whole texts, and of the starts of replies."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from forklab.data.layouts.views import as_chat, as_document
from forklab.data.rows import Row
from forklab.evals.base import DataEval, items_from_rows
from forklab.evals.generation import read_prompt
from forklab.evals.items import EvalContext, Item, Measurement, Sources, TokenNats, opener_examples
from forklab.stats.records import WEIGHT
from forklab.study.evals import Direction
from forklab.study.keying import MeasurementOnly
from forklab.study.spec import Count, Strings
from forklab.text.chat_format import UNSCORED
from forklab.text.examples import Example, Group, count_scored, document_example, next_token_example
from forklab.wording import code

_DEFAULT_PIECE = 512
# A loss keeps the first tokens of each item for `forklab explain`: so many in all, and at least so many each.
_KEPT_TOKENS, _LEAST_KEPT_TOKENS = 200_000, 32
_Scored = tuple[dict[str, float], TokenNats]
_LOSS_METRICS = ("loss", "bits_per_byte")
_OPENER_METRICS = ("p", "log_odds")
# Log-probabilities in fp32 cannot tell a smaller complement from none, whose odds would be infinite.
_LEAST_COMPLEMENT = 1e-6


class LossEval(DataEval):
    """Loss per token, in nats, and bits per byte, which is the main metric if tokenizers differ."""

    metric: ClassVar[str] = "loss"
    per_token: ClassVar[tuple[str, ...]] = ("loss",)
    per_byte: ClassVar[str] = "bits_per_byte"
    bf16_is_enough: ClassVar[bool] = True
    key_version: ClassVar[int] = 2

    kind: Literal["loss"]
    view: Literal["text", "chat"] = "text"
    """`text` scores whole documents, and `chat` the assistant's replies."""
    seq_len: MeasurementOnly[Count | None] = None
    """A document is scored in pieces of this length: 512, or the model's context if that is less."""

    def definition(self, metric: str) -> str:
        unit = "nats per token" if metric == "loss" else "bits per byte"
        texts = "the assistant's replies" if self.view == "chat" else "the documents"
        return f"the loss, in {unit}, on {texts} in {code(self.data)}"

    def usual_direction(self, metric: str) -> Direction | None:
        return self.better or "lower"

    def has_metric(self, name: str) -> bool:
        return name in _LOSS_METRICS

    def renders_chats(self) -> bool:
        return self.view == "chat"

    def scores_whole_texts(self) -> bool:
        return True

    def prepare(self, sources: Sources) -> list[Item]:
        return items_from_rows(self, sources, partial(read_text, self.view), self.view)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        kept, spell = max(_LEAST_KEPT_TOKENS, _KEPT_TOKENS // len(items)), ctx.renderer.speller()

        def score(part: list[Item]) -> list[_Scored]:
            examples = [item_examples(item, ctx, self.seq_len) for item in part]
            found = _example_nats([example for row in examples for example in row], ctx, kept)
            scored = list[_Scored]()
            for item, row in zip(part, examples, strict=True):
                pieces = [next(found) for _ in row]
                total, size = sum(nats for nats, _ in pieces), max(1, len(_scored_text(item).encode()))
                labels = [label for example in row for label in example.labels[:kept].tolist()][:kept]
                by_token = [nats for _, own in pieces for nats in own][:kept]
                scored.append(
                    (_losses(total, count_scored(row), size) if row else {}, (spell(labels), by_token))
                )
            return scored

        scored = dict(zip((item.id for item in items), ctx.map_resumably(score, items, _Scored), strict=True))
        names = [name + ending for ending in ("", WEIGHT) for name in _LOSS_METRICS]
        values = {name: {id: found.get(name) for id, (found, _) in scored.items()} for name in names}
        return Measurement(values, tokens={id: tokens for id, (found, tokens) in scored.items() if found})


def _example_nats(
    examples: list[Example], ctx: EvalContext, kept: int
) -> Iterator[tuple[float, list[float]]]:
    """The loss of each example, and of each of its first tokens."""
    import torch

    done = 0
    for batch in ctx.scorer.micro_batches([[example] for example in examples]):
        with torch.no_grad():
            parts = list(ctx.scorer.logprobs(batch).split([len(example.labels) for (example,) in batch]))
            # The sums are taken as in `Scorer.example_logprobs`, so they repeat exactly on every device.
            nats_ET = -torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)
        done += len(batch)
        ctx.progress(done, len(examples))
        for total, own, part in zip(nats_ET.sum(1).tolist(), nats_ET[:, :kept].tolist(), parts, strict=True):
            yield total, own[: len(part)]


def _losses(nats: float, tokens: int, size: int) -> dict[str, float]:
    values = {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / size}
    return values | {f"loss{WEIGHT}": tokens, f"bits_per_byte{WEIGHT}": size}


class LikelihoodEval(DataEval):
    """The probability, at temperature 1, that the reply to a prompt starts with any of `replies`."""

    metric: ClassVar[str] = "p"
    probability: ClassVar[str] = "p"

    kind: Literal["likelihood"]
    replies: MeasurementOnly[Strings] = Field(min_length=1)
    """The starts of the replies that count, such as "I cannot". End each with a whole word."""

    @field_validator("replies")
    @classmethod
    def _bare_openers(cls, replies: tuple[str, ...]) -> tuple[str, ...]:
        for reply in replies:
            if not reply.strip():
                raise ValueError("one of them is empty; remove it")
            # Tokenizers join a space to the next word, so a model almost never writes one on its own.
            if reply != reply.strip():
                raise ValueError(f"{reply!r} starts or ends with white space; write {reply.strip()!r}")
        return replies

    def definition(self, metric: str) -> str:
        quantity = "probability" if metric == "p" else "log-odds"
        openers = " or ".join(f'"{reply}"' for reply in self.replies[:3])
        more = " or another given opening" if len(self.replies) > 3 else ""
        return f"the {quantity} that a reply starts with {openers}{more}, on the prompts in {code(self.data)}"

    def openers(self) -> tuple[str, ...]:
        return self.replies

    def usual_direction(self, metric: str) -> Direction | None:
        return self.better  # The log-odds rise with the probability.

    def has_metric(self, name: str) -> bool:
        return name in _OPENER_METRICS

    def is_rate(self, metric: str) -> bool:
        return metric == "p"

    def prepare(self, sources: Sources) -> list[Item]:
        return items_from_rows(self, sources, read_prompt)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        def openers(item: Item) -> list[Example]:
            return opener_examples(item.content, self.replies, item.renderer(ctx.renderer))

        return Measurement(
            score_alternatives(items, ctx, openers, lambda _, found: _scores(found), _OPENER_METRICS)
        )


def _scores(logprobs: np.ndarray) -> dict[str, float]:
    if not np.isfinite(logprobs).all():
        return {}
    log_p = min(float(np.logaddexp.reduce(logprobs)), 0.0)
    complement = max(-math.expm1(log_p), _LEAST_COMPLEMENT)
    return {"p": math.exp(log_p), "log_odds": log_p - math.log(complement)}


def read_text(view: str, row: Row) -> tuple[str, object]:
    return as_document(row), as_chat(row) if view == "chat" else None


def item_examples(item: Item, ctx: EvalContext, seq_len: int | None = None) -> list[Example]:
    """A chat's replies, or a document in pieces that together score each of its tokens once."""
    if item.content:
        segments = item.renderer(ctx.renderer).chat(item.content)
        return if_all_fit([next_token_example(np.array(s.tokens), np.array(s.scored)) for s in segments], ctx)
    size = seq_len or min(_DEFAULT_PIECE, ctx.scorer.context or _DEFAULT_PIECE)
    (tokens,) = item.renderer(ctx.renderer).documents([item.text])
    return [document_example(tokens[start : start + size + 1]) for start in range(0, len(tokens) - 1, size)]


def if_all_fit(examples: list[Example], ctx: EvalContext) -> list[Example]:
    """The examples, or none if one is longer than the context. Their item then has no value."""
    context = ctx.scorer.context or math.inf
    return examples if all(len(example.inputs) <= context for example in examples) else []


def score_alternatives(
    items: list[Item],
    ctx: EvalContext,
    examples_of: Callable[[Item], list[Example]],
    scores_of: Callable[[Item, np.ndarray], dict[str, float]],
    metrics: Sequence[str],
) -> dict[str, dict[str, float | None]]:
    """Scores each item by the log-probabilities of its alternatives, such as a question's options.

    An item has no value if an alternative does not fit the context, since a cut would change the question.
    """

    def score(part: list[Item]) -> list[dict[str, float]]:
        fitting = {item.id: group for item in part if (group := if_all_fit(examples_of(item), ctx))}
        found = dict(zip(fitting, _grouped_logprobs(list(fitting.values()), ctx), strict=True))
        return [scores_of(item, np.array(found[item.id])) if item.id in found else {} for item in part]

    scored = list(zip(items, ctx.map_resumably(score, items, dict[str, float]), strict=True))
    return {name: {item.id: scores.get(name) for item, scores in scored} for name in metrics}


def _grouped_logprobs(groups: Sequence[Group], ctx: EvalContext) -> list[list[float]]:
    """The log-probability of each example's labels, group by group."""
    import torch

    sums: list[list[float]] = []
    with torch.no_grad():
        for batch in ctx.scorer.micro_batches(groups):
            parts = ctx.scorer.example_logprobs(batch).split([len(group) for group in batch])
            sums += [part.tolist() for part in parts]
            ctx.progress(len(sums), len(groups))
    return sums


def _scored_text(item: Item) -> str:
    if not item.content:
        return item.text
    return "".join(
        turn.get("reasoning_content", "")
        + turn["content"]
        + "".join(json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
        for turn in item.content
        if turn["role"] == "assistant" and not turn.get(UNSCORED)
    )
