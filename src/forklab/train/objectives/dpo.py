"""Direct preference optimisation (Rafailov et al. 2023), against the stage's parent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from forklab.study.spec import Positive
from forklab.train.objective import Batches, StepBatch, Unit, token_totals
from forklab.train.stage import ChatStage

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.train.learner import Learner


class DpoStage(ChatStage):
    view: ClassVar[Literal["pair"]] = "pair"
    progress_log: ClassVar[str] = "margin"

    kind: Literal["dpo"]
    beta: Positive = 0.1
    """The scale of the margin. A larger one keeps the model closer to the stage's parent."""
    length_normalised: bool = False
    """Compare log-probabilities per token instead of per reply."""

    def forward_passes(self) -> int:
        return 2

    def objective(self, learner: Learner, batches: Batches, steps: int) -> Dpo:
        return Dpo(learner, batches, steps, self)


@dataclass
class Dpo:
    learner: Learner
    pairs: Batches
    steps: int
    stage: DpoStage
    stride = 1

    def batch(self, step: int) -> StepBatch:
        everything, rows = self.pairs(step)
        pairs = self.learner.ranks.shard(everything)
        return StepBatch([Unit(pair) for pair in pairs], len(pairs), rows, token_totals(pairs))

    def loss(self, units: Sequence[Unit]) -> dict[str, Tensor]:
        import torch

        pairs, policy = [unit.group for unit in units], self.learner.policy
        # The same layout as the policy's pass, so that the first loss is ln 2 in any precision.
        with torch.no_grad():
            reference = self.learner.reference.example_logprobs(pairs)
        log_ratio = policy.example_logprobs(pairs) - reference
        if self.stage.length_normalised:
            log_ratio = log_ratio / policy.tensor([len(reply.labels) for pair in pairs for reply in pair])
        return preference_loss(self.stage.beta * (log_ratio[0::2] - log_ratio[1::2]))


def preference_loss(margin: Tensor) -> dict[str, Tensor]:
    """`margin` is beta times the chosen reply's log-ratio to the reference, less the rejected one's."""
    from torch.nn.functional import logsigmoid

    return {
        "loss": -logsigmoid(margin).sum(),
        "margin": margin.sum(),
        "accuracy": (margin > 0).sum(),
    }
