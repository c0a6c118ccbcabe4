"""SFT with the focal loss (Lin et al. 2017), which gives less weight to tokens that are already likely."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from forklab.plugin import Batches, ChatStage, Likelihood, Unit


class FocalStage(ChatStage):
    """Fine-tuning on the assistant's turns with the focal loss."""

    kind: Literal["focal"]
    gamma: float = Field(default=2.0, ge=0)
    """The exponent of each token's weight. 0 gives plain SFT."""

    def objective(self, learner: Any, batches: Batches, steps: int) -> "FocalLoss":
        return FocalLoss(learner, batches, steps, self.gamma)


@dataclass
class FocalLoss(Likelihood):
    gamma: float

    def loss(self, units: Sequence[Unit]) -> dict[str, Any]:
        """Sums over the scored tokens. The loop divides them by the number of those in the whole step."""
        logprobs = self.learner.policy.logprobs([unit.group for unit in units])
        # The floor keeps the gradient finite for a certain token when gamma is below 1.
        weights = (-logprobs.expm1()).clamp_min(1e-12) ** self.gamma
        return {"loss": -(weights * logprobs).sum(), "cross_entropy": -logprobs.sum()}
