"""The base classes of the stages that the training loop trains.

Planning imports these classes and their kinds, so they import torch only inside functions.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from forklab.data.schedule import RngKey, RowBatchSampler, TokenBatchSampler, TokenizedDataset
from forklab.data.sources.base import BaseSource
from forklab.errors import SettingError
from forklab.study.keying import Indirect
from forklab.study.spec import Count, Positive
from forklab.study.stages import Mix, Phase, SourceSize, TokenEstimate, View, source_shares
from forklab.study.training import LoopSettings
from forklab.text.examples import Group
from forklab.text.render import Renderer
from forklab.train.first_rows import PreviewInputs, ShownRow, sampled_rows
from forklab.train.objective import Batches, Objective

if TYPE_CHECKING:
    from forklab.train.learner import Learner

# What a plan assumes of a row that has no `max_len` and is not tokenized yet.
GUESSED_ROW_TOKENS = 512


@dataclass(frozen=True)
class StageInputs:
    learner: "Learner"
    renderer: Renderer
    datasets: dict[str, TokenizedDataset]
    rng_key: RngKey  # Holds the seed and the stage's name, and never the arm, so that arms stay paired.
    folder: Path  # The study's folder.
    environment: BaseSource | None = None  # The stage's source, if the source has no rows.


@dataclass(frozen=True)
class TrainingSetup:
    objective: Objective
    sampler: RowBatchSampler | TokenBatchSampler | None = None
    constant_baseline: float | None = None  # In RL, the reward of the best constant answer.


class TrainedStage(LoopSettings):
    """A stage that forklab's loop trains."""

    @abstractmethod
    def setup(self, inputs: StageInputs) -> TrainingSetup:
        """Builds the objective that the loop trains."""

    def first_rows(self, inputs: PreviewInputs, count: int) -> list[ShownRow]:
        """What `forklab preview` shows, which is nothing for a stage that has no text."""
        return []

    def batch_sampler(self, inputs: PreviewInputs) -> RowBatchSampler | TokenBatchSampler | None:
        """The sampler that training would use. An objective needs its learner only for its first batch."""
        if not self.mix():
            return None
        no_learner = cast("Learner", None)
        return self.setup(
            StageInputs(no_learner, inputs.renderer, inputs.datasets, inputs.rng_key, inputs.folder)
        ).sampler

    def planned(self, earlier_tokens: int | None, context: int | None) -> Self:
        """Checks the stage against the model's context, and settles a budget that depends on its past."""
        return self

    def data_view(self, source: str, streamed: bool, context: int | None) -> View:
        """How the rows of one source of its mix are tokenized."""
        raise NotImplementedError

    def flops_per_token(self, parameters: int) -> float:
        """Two per parameter for each forward pass, and four for the backward pass."""
        return 2.0 * (self.forward_passes() + 2) * parameters

    def decoding_per_step(self) -> float:
        """About how many steps the sampler takes for each step of training."""
        return 0

    def draws_ahead(self, environment: object) -> bool:
        """Whether its batches depend on the step alone, so that they can be prepared before their turn."""
        return False

    def suits_graphs(self, environment: object) -> bool:
        """Whether, with a small model on a GPU, its steps should need nothing but replays of graphs."""
        return self.compile is not False and self.optim != "muon" and self.draws_ahead(environment)

    def forward_passes(self) -> int:
        return 1

    def environment(self, source: BaseSource, context: int | None) -> BaseSource:
        """For a source that has no rows: checks it, and returns the part that matters to this stage."""
        return source

    def check_tools(self, folder: Path, config: dict[str, Any]) -> None:
        if self.lora:
            from forklab.train.lora import check_lora

            check_lora(self.lora, config)

    def passes_over(self, budget: float | None, sizes: Mapping[str, int | None]) -> dict[str, float]:
        """How often a budget of rows or tokens goes through each source whose size is known."""
        shares = source_shares(self.mix())
        return {name: budget * shares[name] / size for name, size in sizes.items() if budget and size}

    def check_fits(self, setting: str, context: int | None) -> None:
        length = getattr(self, setting)
        if length and context and length > context:
            raise SettingError(
                setting, f"{length} is more than the model's context of {context} tokens. Lower it."
            )


def longest_row(max_len: int | None, context: int | None) -> int | None:
    return min(filter(None, (max_len, context)), default=None)


class DataStage(TrainedStage):
    budgets: ClassVar[tuple[str, ...]] = ("steps", "epochs")
    alternatives: ClassVar[tuple[set[str], ...]] = (set(budgets),)

    data: Indirect[Mix]
    """A source; `{a: 3, b: 1}` for a mix; `[a, b]` or `[{data: a, share: 3}, b]` for a sequence."""
    epochs: Positive | None = None
    """As many rows (for pretraining, tokens) as its sources hold together, times this."""

    def mix(self) -> tuple[Phase, ...]:
        return self.data

    def first_rows(self, inputs: PreviewInputs, count: int) -> list[ShownRow]:
        sampler = self.batch_sampler(inputs)
        return sampled_rows(sampler, inputs.rng_key, count) if sampler else []

    def epochs_of(self, sizes: Collection[int | None]) -> int | None:
        """The budget that `epochs` gives for sources of these sizes."""
        return math.ceil(self.epochs * sum(filter(None, sizes))) if self.epochs and all(sizes) else None


class RowStage(DataStage):
    """Trains on whole rows that go through the chat template."""

    # A pair gives two examples: chosen, then rejected.
    view: ClassVar[Literal["chat", "pair", "unpaired"]] = "chat"

    max_len: Count | None = None
    """A row is cut here or at the model's context, and dropped if no reply is left. Both are counted."""
    max_reply_len: Count | None = None
    """Cut each reply after so many tokens."""

    def data_view(self, source: str, streamed: bool, context: int | None) -> View:
        return View(self.view, longest_row(self.max_len, context), self.max_reply_len)

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        rows = {name: size.rows for name, size in sizes.items()}
        budget = self._num_rows(rows.values())
        longest = min([self.max_len or GUESSED_ROW_TOKENS, *(s.context for s in sizes.values() if s.context)])
        guess = longest * (2 if self.view == "pair" else 1)
        shares = source_shares(self.data)
        length = sum(shares[name] * (size.tokens_per_row or guess) for name, size in sizes.items())
        return TokenEstimate(budget and round(budget * length), False, self.passes_over(budget, rows))

    def batch_sampler(self, inputs: StageInputs | PreviewInputs) -> RowBatchSampler:
        rows = self._num_rows([len(dataset.rows) for dataset in inputs.datasets.values()]) or 0
        return RowBatchSampler(inputs.datasets, self.data, rows, self.batch_size, inputs.rng_key)

    def _num_rows(self, sizes: Collection[int | None]) -> int | None:
        return self.steps * self.batch_size if self.steps else self.epochs_of(sizes)


class ChatStage(RowStage):
    """Trains on chats or pairs. A kind needs only to give its `objective`."""

    @abstractmethod
    def objective(self, learner: "Learner", batches: Batches, steps: int) -> Objective: ...

    def setup(self, inputs: StageInputs) -> TrainingSetup:
        sampler = self.batch_sampler(inputs)

        def batches(step: int) -> tuple[list[Group], str]:
            picks, digest = sampler.step(step)
            return [source.examples(row) for source, row in picks], digest

        return TrainingSetup(self.objective(inputs.learner, batches, sampler.steps), sampler)
