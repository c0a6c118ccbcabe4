"""Direct preference optimisation (Rafailov et al. 2023), against the stage's parent, and its relatives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from forklab.study.spec import NonNegative, Positive
from forklab.train.objective import Batches, DeviceLoss, StepBatch, Unit, token_totals
from forklab.train.stage import ChatStage

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scored
    from forklab.train.learner import Learner


class DpoStage(ChatStage):
    view: ClassVar[Literal["pair"]] = "pair"
    progress_log: ClassVar[str] = "margin"
    progress_label: ClassVar[str] = "DPO's reward margin"

    kind: Literal["dpo"]
    loss_type: Literal["sigmoid", "sigmoid_norm", "ipo", "simpo"] = "sigmoid"
    """`sigmoid` is DPO. The others compare log-probabilities per token, and `simpo` has no reference."""
    beta: Positive = 0.1
    """The scale of the margin. A larger one keeps the model closer to the stage's parent."""
    length_normalised: bool = False
    """Compare log-probabilities per token instead of per reply, as `sigmoid_norm` does."""
    simpo_gamma: NonNegative = 0.5
    """The margin that `simpo` asks for."""
    sft_weight: NonNegative = 0.0
    """Adds this much of the cross-entropy per token of the chosen replies."""

    def has_reference(self) -> bool:
        return self.loss_type != "simpo"

    def draws_ahead(self, environment: object) -> bool:
        return True

    def forward_passes(self) -> int:
        return 1 if self.loss_type == "simpo" else 2

    @classmethod
    def idle_settings(cls, given: Mapping[str, Any]) -> list[str]:
        found, loss = super().idle_settings(given), given.get("loss_type", "sigmoid")
        if "simpo_gamma" in given and loss != "simpo":
            found.append("`simpo_gamma` has no effect without `loss_type: simpo`")
        if "length_normalised" in given and loss != "sigmoid":
            found.append(f"`length_normalised` has no effect, since `{loss}` is always per token")
        return found

    def objective(self, learner: Learner, batches: Batches, steps: int) -> Dpo:
        return Dpo(learner, batches, steps, self)


@dataclass
class Dpo(DeviceLoss):
    learner: Learner
    pairs: Batches
    steps: int
    stage: DpoStage
    stride, by_example = 1, True

    def batch(self, step: int) -> StepBatch:
        everything, rows = self.pairs(step)
        pairs = self.learner.ranks.shard(everything)
        # The loop divides by the step's pairs, and the SFT term is a mean over its chosen tokens.
        pairs_per_token = len(everything) / sum(len(chosen.labels) for chosen, _ in everything)
        return StepBatch(
            [Unit(pair, pairs_per_token) for pair in pairs], len(pairs), rows, token_totals(pairs)
        )

    def given(self, units: Sequence[Unit]) -> dict[str, Any]:
        lengths = [len(reply.labels) for unit in units for reply in unit.group]
        return {
            "lengths": np.array(lengths, np.float32),
            "pairs_per_token": np.array(units[0].data, np.float32),
        }

    def loss_of(self, pairs: Scored, given: dict[str, Tensor]) -> dict[str, Tensor]:
        import torch

        stage, policy = self.stage, self.learner.policy
        # The same layout as the policy's pass, so that the first loss is ln 2 in any precision.
        with torch.no_grad():
            reference = 0 if stage.loss_type == "simpo" else self.learner.reference.example_logprobs(pairs)
        logprobs = policy.example_logprobs(pairs)
        log_ratio = logprobs - reference
        if stage.length_normalised or stage.loss_type != "sigmoid":
            log_ratio = log_ratio / given["lengths"]
        gap = log_ratio[0::2] - log_ratio[1::2]
        sums = preference_loss(stage.beta * gap, stage.simpo_gamma if stage.loss_type == "simpo" else 0)
        if stage.loss_type == "ipo":
            sums["loss"] = ((gap - 1 / (2 * stage.beta)) ** 2).sum()
        if stage.sft_weight:
            sums["sft_loss"] = -logprobs[0::2].sum() * given["pairs_per_token"]
            sums["loss"] = sums["loss"] + stage.sft_weight * sums["sft_loss"]
        return sums


def preference_loss(margin: Tensor, target: float = 0) -> dict[str, Tensor]:
    """`margin` is beta times the chosen reply's log-ratio to the reference, less the rejected one's."""
    from torch.nn.functional import logsigmoid

    return {
        "loss": -logsigmoid(margin - target).sum(),
        "margin": margin.sum(),
        "accuracy": (margin > 0).sum(),
    }
