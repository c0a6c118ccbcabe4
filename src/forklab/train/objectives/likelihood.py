"""Cross-entropy, in which every scored token of a step weighs the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from forklab.train.objective import Batches, DeviceLoss, StepBatch, Unit, token_totals

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scored
    from forklab.train.learner import Learner


@dataclass
class Likelihood(DeviceLoss):
    learner: Learner
    batches: Batches
    steps: int
    stride = 1

    def batch(self, step: int) -> StepBatch:
        everything, rows = self.batches(step)
        groups = self.learner.ranks.shard(everything)
        totals = token_totals(groups)
        return StepBatch([Unit(group) for group in groups], totals["scored_tokens"], rows, totals)

    def loss_of(self, scored: Scored, given: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.learner.policy.cross_entropy(scored)}
