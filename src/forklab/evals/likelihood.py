"""The probability that a reply starts with one of some openers, which varies less than a sampled reply."""

import math
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from forklab.evals.generation import read_prompt
from forklab.evals.items import EvalContext, Item, Measurement, Sources, items_from_rows, opener_examples
from forklab.evals.loss import score_alternatives
from forklab.study.evals import DataEval, Direction
from forklab.study.keying import MeasurementOnly
from forklab.study.spec import Strings
from forklab.text.examples import Example

_METRICS = ("p", "log_odds")
# Log-probabilities in fp32 cannot tell a smaller complement from none, whose odds would be infinite.
_LEAST_COMPLEMENT = 1e-6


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

    def openers(self) -> tuple[str, ...]:
        return self.replies

    def usual_direction(self, metric: str) -> Direction | None:
        return self.better  # The log-odds rise with the probability.

    def has_metric(self, name: str) -> bool:
        return name in _METRICS

    def is_rate(self, metric: str) -> bool:
        return metric == "p"

    def prepare(self, sources: Sources) -> list[Item]:
        return items_from_rows(self, sources, read_prompt)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        def openers(item: Item) -> list[Example]:
            return opener_examples(item.content, self.replies, item.renderer(ctx.renderer))

        return Measurement(score_alternatives(items, ctx, openers, lambda _, found: _scores(found), _METRICS))


def _scores(logprobs: np.ndarray) -> dict[str, float]:
    if not np.isfinite(logprobs).all():
        return {}
    log_p = min(float(np.logaddexp.reduce(logprobs)), 0.0)
    complement = max(-math.expm1(log_p), _LEAST_COMPLEMENT)
    return {"p": math.exp(log_p), "log_odds": log_p - math.log(complement)}
