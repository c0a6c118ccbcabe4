"""Direct preference optimisation (Rafailov et al. 2023), against the stage's parent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forklab.study.stages import DpoStage
from forklab.train.learner import Learner
from forklab.train.objective import StepBatch, Unit, token_totals
from forklab.train.objectives.likelihood import Groups


class Dpo:
    stride = 1

    def __init__(self, learner: Learner, pairs: Groups, steps: int, stage: DpoStage) -> None:
        self.learner, self.pairs, self.steps, self.stage = learner, pairs, steps, stage

    def batch(self, step: int) -> StepBatch:
        everything, rows = self.pairs(step)
        pairs = self.learner.ranks.share(everything)
        return StepBatch([Unit(pair) for pair in pairs], len(pairs), rows, token_totals(pairs))

    def loss(self, units: Sequence[Unit]) -> dict[str, Tensor]:
        pairs, policy = [unit.group for unit in units], self.learner.policy
        # The same layout as the policy's pass, so that the first loss is ln 2 in any precision.
        with torch.no_grad():
            reference = self.learner.reference.example_logprobs(pairs)
        log_ratio = policy.example_logprobs(pairs) - reference
        if self.stage.length_normalised:
            log_ratio = log_ratio / policy.tensor([len(reply.labels) for pair in pairs for reply in pair])
        return preference_loss(self.stage.beta * (log_ratio[0::2] - log_ratio[1::2]))


def preference_loss(margin: Tensor) -> dict[str, Tensor]:
    """`margin` is beta times the chosen reply's gain in log-probability, less the rejected one's."""
    return {
        "loss": -torch.nn.functional.logsigmoid(margin).sum(),
        "margin": margin.sum(),
        "accuracy": (margin > 0).sum(),
    }
