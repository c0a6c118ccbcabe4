"""Group relative policy optimisation (Shao et al. 2024), anchored to the stage's parent.

The loss is TRL's default: a mean over all reply tokens of the step, and the k3 estimate of the KL
weighted by the importance ratio, which makes its gradient that of the KL.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from forklab.data.schedule import RngKey
from forklab.model.sample import Sampling, sample
from forklab.randomness import derive_seed
from forklab.study.stages import GrpoStage
from forklab.text.examples import Group, count_scored, reply_example
from forklab.text.render import Renderer
from forklab.train.learner import Learner
from forklab.train.objective import StepBatch, Unit, token_totals
from forklab.train.objectives.prompts import PromptSampler


def advantages(rewards_GK: np.ndarray, variant: str = "grpo") -> np.ndarray:
    rewards = np.asarray(rewards_GK, dtype=np.float64)
    if variant == "reinforce":
        return rewards
    # Measured from the first reward, a flat group is exactly zero; its mean alone would leave rounding.
    shifted = rewards - rewards[:, :1]
    centred = shifted - shifted.mean(1, keepdims=True)
    return centred / (shifted.std(1, ddof=1, keepdims=True) + 1e-4) if variant == "grpo" else centred


@dataclass
class Rollout:
    """What a group keeps between the updates on it."""

    advantages: np.ndarray  # one per reply token
    old: Tensor | None = None
    reference: Tensor | None = None


class Grpo:
    def __init__(
        self,
        learner: Learner,
        questions: PromptSampler,
        stage: GrpoStage,
        renderer: Renderer,
        rng_key: RngKey,
    ) -> None:
        self.learner, self.questions, self.stage, self.renderer, self.rng_key = (
            learner,
            questions,
            stage,
            renderer,
            rng_key,
        )
        self.steps, self.stride = stage.steps or 0, stage.updates_per_rollout
        self._current: StepBatch | None = None

    def batch(self, step: int) -> StepBatch:
        if self._current is None or step % self.stride == 0:
            self._current = self._roll_out(step // self.stride)
        return self._current

    def _roll_out(self, number: int) -> StepBatch:
        stage, size = self.stage, self.stage.group_size
        everything, rows = self.questions(number)
        mine = self.learner.ranks.share(list(enumerate(everything)))
        samples = sample(
            self.learner.sampler(),
            [question.prompt for _, question in mine for _ in range(size)],
            Sampling(stage.max_new_tokens, self.renderer.stop_ids, stage.temperature),
            [derive_seed("sample", *self.rng_key, number, item, k) for item, _ in mine for k in range(size)],
        )
        groups, rewards = [], []
        for index, (_, question) in enumerate(mine):
            replies = [reply.tokens for reply in samples[index * size : (index + 1) * size]]
            groups.append([reply_example(question.prompt, reply) for reply in replies])
            rewards.append([question.reward(self.renderer.decode(reply)) for reply in replies])
        batch = self.batch_of(groups, np.reshape(rewards, (-1, size)), rows)
        lengths = {"reply_tokens": [float(len(reply.tokens)) for reply in samples]}
        return replace(batch, averages=batch.averages | lengths)

    def batch_of(self, groups: Sequence[Group], rewards_GK: np.ndarray, rows: str) -> StepBatch:
        units = [
            Unit(group, Rollout(np.repeat(values, [len(reply.labels) for reply in group])))
            for group, values in zip(groups, advantages(rewards_GK, self.stage.variant), strict=True)
            # With no anchor, a group with no advantage has no gradient. It still counts in the weight.
            if self.stage.beta or values.any()
        ]
        totals = token_totals(groups)
        constant = self.stage.variant == "dr_grpo"
        weight = rewards_GK.size * self.stage.max_new_tokens if constant else totals["scored_tokens"]
        averages = {
            "reward": rewards_GK.ravel().tolist(),
            "flat_groups": (np.ptp(rewards_GK, axis=1) == 0).tolist(),
        }
        return StepBatch(units, weight, rows, totals, averages)

    def loss(self, units: Sequence[Unit]) -> dict[str, Tensor]:
        stage, groups, rollouts = self.stage, [unit.group for unit in units], [unit.data for unit in units]
        sizes = [count_scored(group) for group in groups]
        if stage.beta and rollouts[0].reference is None:
            with torch.no_grad():
                reference = self.learner.reference.logprobs(groups, stage.temperature)
            for rollout, part in zip(rollouts, reference.split(sizes), strict=True):
                rollout.reference = part
        logprobs = self.learner.policy.logprobs(groups, stage.temperature)
        if rollouts[0].old is None:
            for rollout, part in zip(rollouts, logprobs.detach().split(sizes), strict=True):
                rollout.old = part

        ratio = (logprobs - torch.cat([rollout.old for rollout in rollouts])).exp()
        advantage = self.learner.policy.tensor(np.concatenate([rollout.advantages for rollout in rollouts]))
        plain, clipped = ratio * advantage, ratio.clamp(1 - stage.clip, 1 + stage.clip) * advantage
        sums = {"loss": -torch.minimum(plain, clipped).sum(), "clipped": (clipped < plain).sum()}
        if stage.beta:
            gap = torch.cat([rollout.reference for rollout in rollouts]) - logprobs
            sums["kl"] = (ratio * (gap.exp() - gap - 1)).sum()
            sums["loss"] = sums["loss"] + stage.beta * sums["kl"]
        return sums
