"""Next-token prediction on documents."""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from forklab.data.schedule import MixtureSchedule, TokenBatchSampler
from forklab.errors import SettingError
from forklab.study.spec import Count, Positive
from forklab.study.stages import SourceSize, TokenEstimate, View
from forklab.text.examples import Group
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.stage import DataStage, StageInputs, TrainingSetup


class PretrainStage(DataStage):
    budgets: ClassVar[tuple[str, ...]] = ("tokens", "dose", "steps", "epochs")
    alternatives: ClassVar[tuple[set[str], ...]] = (set(budgets),)
    pretrains: ClassVar[bool] = True

    kind: Literal["pretrain"]
    tokens: Count | None = None
    """Exactly so many tokens are predicted, so the last batch may be short."""
    dose: Positive | None = None
    """The budget as a part of all earlier training: 0.01 after 49B tokens is 490M."""
    seq_len: Count = 256

    def planned(self, earlier_tokens: int | None, context: int | None) -> Self:
        """With its budget in tokens, so that two ways to write one budget give one key."""
        self.check_fits("seq_len", context)
        tokens = self.exact_tokens(self.steps)
        if self.dose:
            if not earlier_tokens:
                raise SettingError(
                    "dose", "the earlier tokens are not known. Set base.tokens_seen, or use 'tokens'."
                )
            tokens = max(1, round(self.dose * earlier_tokens))
        return self.model_copy(update={"tokens": tokens, "steps": None, "dose": None})

    def num_steps(self) -> int | None:
        return self.tokens and math.ceil(self.tokens / (self.batch_size * self.seq_len))

    def draws_ahead(self, environment: object) -> bool:
        return True

    def has_reference(self) -> bool:
        return False

    def exact_tokens(self, steps: int | None = None) -> int | None:
        return steps * self.batch_size * self.seq_len if steps else self.tokens

    def data_view(self, source: str, streamed: bool, context: int | None) -> View:
        if not (streamed and self.tokens):
            return View("text")
        needed = MixtureSchedule(self.data, self.tokens, self.tokens).totals[source]
        return View("text", take_tokens=max(1, needed))

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        tokens = {name: size.tokens for name, size in sizes.items()}
        budget = self.tokens or self.epochs_of(tokens.values())
        return TokenEstimate(budget, True, self.passes_over(budget, tokens))

    def setup(self, inputs: StageInputs) -> TrainingSetup:
        datasets = inputs.datasets
        tokens = (
            self.tokens or self.epochs_of([int(each.rows.lengths.sum()) for each in datasets.values()]) or 0
        )
        sampler = TokenBatchSampler(
            datasets, self.data, tokens, self.batch_size, self.seq_len, inputs.rng_key
        )

        def batches(step: int) -> tuple[list[Group], str]:
            pieces, digest = sampler.step(step)
            return [[piece] for piece in pieces], digest

        return TrainingSetup(Likelihood(inputs.learner, batches, sampler.steps), sampler)
