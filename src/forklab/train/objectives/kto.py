"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), on replies labelled desirable or undesirable."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from forklab.study.spec import Count, Positive
from forklab.text.examples import Example, reply_example
from forklab.train.objective import DeviceLoss, StepBatch, Unit, token_totals
from forklab.train.stage import RowStage, StageInputs, TrainingSetup, longest_row

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scored
    from forklab.train.learner import Learner

# Gives a step's replies, each with whether it is desirable, and a digest of which they are.
LabelledBatches = Callable[[int], tuple[list[tuple[Example, bool]], str]]


class KtoStage(RowStage):
    view: ClassVar[Literal["unpaired"]] = "unpaired"
    progress_log: ClassVar[str] = "margin"
    progress_label: ClassVar[str] = "KTO's reward margin"

    kind: Literal["kto"]
    batch_size: Annotated[Count, Field(ge=2)] = 8
    """Replies per step. The KL is estimated by exchanging them among their prompts, which takes two."""
    beta: Positive = 0.1
    """The scale of the log-ratio. A larger one keeps the model closer to the stage's parent."""
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0
    """Raise the weight of the rarer label, so that both labels weigh about the same in all."""

    def forward_passes(self) -> int:
        return 4  # The policy and the reference each read the rows, and the rows with exchanged replies.

    def setup(self, inputs: StageInputs) -> TrainingSetup:
        sampler = self.batch_sampler(inputs)

        def batches(step: int) -> tuple[list[tuple[Example, bool]], str]:
            picks, digest = sampler.step(step)
            return [(rows.examples(row)[0], rows.label(row) == "desirable") for rows, row in picks], digest

        return TrainingSetup(Kto(inputs.learner, batches, sampler.steps, self), sampler)


@dataclass
class Kto(DeviceLoss):
    learner: Learner
    replies: LabelledBatches
    steps: int
    stage: KtoStage
    stride, by_example = 1, True

    def batch(self, step: int) -> StepBatch:
        everything, rows = self.replies(step)
        examples = [example for example, _ in everything]
        # A last step of one row has nothing to exchange with, so it borrows from the step before.
        last = self.replies(step - 1)[0][-1][0] if len(examples) == 1 and step else examples[-1]
        kl = self._kl(list(zip(examples, [last, *examples[:-1]], strict=True)))
        mine = self.learner.ranks.shard(everything)
        units = [Unit([example], (desirable, kl)) for example, desirable in mine]
        averages = {"kl": [kl], "desirable": [float(desirable) for _, desirable in mine]}
        return StepBatch(units, len(units), rows, token_totals([unit.group for unit in units]), averages)

    def given(self, units: Sequence[Unit]) -> dict[str, Any]:
        stage, (labels, kls) = self.stage, zip(*(unit.data for unit in units), strict=True)
        weight = np.where(labels, stage.desirable_weight, stage.undesirable_weight)
        values = {"sign": np.where(labels, 1, -1), "weight": weight, "kl": kls[0]}
        return {name: np.array(value, np.float32) for name, value in values.items()}

    def loss_of(self, scored: Scored, given: dict[str, Tensor]) -> dict[str, Tensor]:
        import torch

        stage, sign, weight = self.stage, given["sign"], given["weight"]
        with torch.no_grad():
            reference = self.learner.reference.example_logprobs(scored)
        log_ratio = self.learner.policy.example_logprobs(scored) - reference
        return {
            "loss": (weight * torch.sigmoid(-sign * stage.beta * (log_ratio - given["kl"]))).sum(),
            "margin": (sign * stage.beta * log_ratio).sum(),
        }

    def _kl(self, exchanges: list[tuple[Example, Example]]) -> float:
        """The reference point: the mean log-ratio of each prompt with another row's reply, and at least 0.

        It is taken over the whole step, so that micro-batches and ranks do not change the loss.
        """
        import torch

        policy, reference, ranks = self.learner.sampler(), self.learner.reference, self.learner.ranks
        limit = longest_row(self.stage.max_len, policy.context)
        groups = []
        for own, other in ranks.shard(exchanges):
            prompt = own.inputs[: own.positions[0] + 1].tolist()
            groups.append([reply_example(prompt, other.labels[: limit and limit - len(prompt)].tolist())])
        with torch.no_grad(), self.learner.working_weights():
            sums = [
                (policy.example_logprobs(part) - reference.example_logprobs(part)).sum()
                for part in policy.micro_batches(groups)
            ]
        return max(math.fsum(ranks.gather(float(sum(sums)))) / len(exchanges), 0.0)
