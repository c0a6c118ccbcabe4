"""Pretraining and SFT: cross-entropy, with every scored token of a step weighing the same."""

from collections.abc import Callable, Sequence

from torch import Tensor

from forklab.text.examples import Group
from forklab.train.learner import Learner
from forklab.train.objective import StepBatch, Unit, token_totals

# From a step to its groups and a digest of which they are.
Groups = Callable[[int], tuple[list[Group], str]]


class Likelihood:
    stride = 1

    def __init__(self, learner: Learner, groups: Groups, steps: int) -> None:
        self.learner, self.groups, self.steps = learner, groups, steps

    def batch(self, step: int) -> StepBatch:
        everything, rows = self.groups(step)
        groups = self.learner.ranks.share(everything)
        totals = token_totals(groups)
        return StepBatch([Unit(group) for group in groups], totals["scored_tokens"], rows, totals)

    def loss(self, units: Sequence[Unit]) -> dict[str, Tensor]:
        return {"loss": self.learner.policy.cross_entropy([unit.group for unit in units])}
