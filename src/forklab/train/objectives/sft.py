"""Supervised fine-tuning on the assistant's turns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from forklab.data.schedule import FilledBatchSampler, RowBatchSampler
from forklab.errors import SettingError
from forklab.study.spec import Count
from forklab.study.stages import SourceSize, TokenEstimate, source_shares
from forklab.train.first_rows import PreviewInputs
from forklab.train.objective import Batches
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.stage import ChatStage, StageInputs, longest_row

if TYPE_CHECKING:
    from forklab.train.learner import Learner


class SftStage(ChatStage):
    kind: Literal["sft"]
    batch_tokens: Count | None = None
    """In place of `batch_size`: a step takes whole chats with about so many tokens, prompts included."""

    def draws_ahead(self, environment: object) -> bool:
        return True

    def has_reference(self) -> bool:
        return False

    def why_not_carry_order(self) -> str:
        return "`batch_tokens` cuts the batches for one stage's length" if self.batch_tokens else ""

    def planned(self, earlier_tokens: int | None, context: int | None) -> Self:
        longest = self.max_len and longest_row(self.max_len, context)
        if self.batch_tokens and longest and self.batch_tokens < longest:
            raise SettingError(
                "batch_tokens",
                f"a step must have room for a chat of {longest} tokens. Raise this, or lower `max_len`.",
            )
        return self

    @classmethod
    def idle_settings(cls, given: Mapping[str, Any]) -> list[str]:
        both = bool(given.get("batch_tokens")) and "batch_size" in given
        return super().idle_settings(given) + ["`batch_size` has no effect with `batch_tokens`"] * both

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        if not (self.batch_tokens and self.steps):
            return super().estimate(sizes)
        tokens, shares = self.steps * self.batch_tokens, source_shares(self.data)
        lengths = [shares[name] * size.tokens_per_row for name, size in sizes.items() if size.tokens_per_row]
        rows = tokens / sum(lengths) if len(lengths) == len(shares) else None
        return TokenEstimate(tokens, False, self.passes_over(rows, {n: s.rows for n, s in sizes.items()}))

    def batch_sampler(self, inputs: StageInputs | PreviewInputs) -> RowBatchSampler:
        if not self.batch_tokens:
            return super().batch_sampler(inputs)
        rows = self.epochs_of([len(dataset.rows) for dataset in inputs.datasets.values()])
        return FilledBatchSampler(
            inputs.datasets, self.data, self.batch_tokens, inputs.rng_key, self.steps, rows
        )

    def objective(self, learner: "Learner", batches: Batches, steps: int) -> Likelihood:
        return Likelihood(learner, batches, steps)
