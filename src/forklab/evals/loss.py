"""Loss per token, in nats, and bits per byte, which does not depend on the tokenizer."""

import math
from collections.abc import Sequence

import numpy as np

from forklab.data.layouts import as_chat, as_document
from forklab.data.rows import Row
from forklab.evals.items import Item, Measurement, Sources, Subject, items_from_rows
from forklab.study.evals import LossEval
from forklab.text.examples import Example, count_scored, document_example, next_token_example

_DEFAULT_PIECE = 512


def prepare(spec: LossEval, sources: Sources) -> list[Item]:
    def read(row: Row) -> tuple[str, object]:
        return as_document(row), as_chat(row) if spec.view == "chat" else None

    return items_from_rows(spec, sources, read)


def measure(spec: LossEval, items: list[Item], subject: Subject) -> Measurement:
    def score(part: list[Item]) -> list[tuple[float, float]]:
        examples = [item_examples(item, subject, spec.seq_len) for item in part]
        nats = iter(-np.array(summed_logprobs([example for row in examples for example in row], subject)))
        totals = [sum(next(nats) for _ in row) for row in examples]
        return [
            (total / count_scored(row), total / math.log(2) / max(1, len(_scored_text(item).encode())))
            for item, row, total in zip(part, examples, totals, strict=True)
        ]

    scores = dict(zip((item.id for item in items), subject.spread(score, items), strict=True))
    metrics = ("loss", "bits_per_byte")
    return Measurement(
        {metric: {item: float(pair[n]) for item, pair in scores.items()} for n, metric in enumerate(metrics)}
    )


def item_examples(item: Item, subject: Subject, seq_len: int | None = None) -> list[Example]:
    """A chat's replies, or a document in pieces that together score each of its tokens once."""
    if item.content:
        segments = subject.renderer.chat(item.content)
        return [
            next_token_example(np.array(segment.tokens), np.array(segment.scored)) for segment in segments
        ]
    size = seq_len or min(_DEFAULT_PIECE, subject.scorer.context or _DEFAULT_PIECE)
    (tokens,) = subject.renderer.documents([item.text])
    return [document_example(tokens[start : start + size + 1]) for start in range(0, len(tokens) - 1, size)]


def summed_logprobs(examples: Sequence[Example], subject: Subject) -> list[float]:
    import torch

    sums: list[float] = []
    with torch.no_grad():
        for groups in subject.scorer.micro_batches([[example] for example in examples]):
            sums += subject.scorer.example_logprobs(groups).tolist()
            subject.progress(len(sums), len(examples))
    return sums


def _scored_text(item: Item) -> str:
    return (
        "".join(turn["content"] for turn in item.content if turn["role"] == "assistant")
        if item.content
        else item.text
    )
