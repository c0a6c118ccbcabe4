"""Group relative policy optimisation (Shao et al. 2024), anchored to the stage's parent.

The loss is TRL's default: a mean over all reply tokens of the step, and the k3 estimate of the KL
weighted by the importance ratio, which makes its gradient that of the KL.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from forklab.data.schedule import RngKey, RowBatchSampler
from forklab.randomness import derive_seed
from forklab.study.code import CodeField
from forklab.study.keying import Indirect
from forklab.study.mixes import Mix, Phase
from forklab.study.spec import Count, NonNegative, Positive
from forklab.study.stages import SourceSize, TokenEstimate, View
from forklab.tasks.base import Task
from forklab.tasks.catalog import constant_baseline
from forklab.tasks.user_code import import_function
from forklab.text.examples import Group, count_scored, reply_example
from forklab.text.render import Renderer, Segment
from forklab.train.first_rows import PreviewInputs, ShownRow, sampled_rows
from forklab.train.objective import StepBatch, Unit, token_totals
from forklab.train.objectives.prompts import PromptSampler, row_prompts, task_prompts
from forklab.train.stage import StageInputs, TrainedStage, TrainingSetup

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.train.learner import Learner

_BASELINE_PROBLEMS = 2000
_GENERATED_PROMPT_TOKENS = 32  # roughly


class GrpoStage(TrainedStage):
    # The model writes its own tokens, so only the steps can be held equal.
    dose_unit: ClassVar[Literal["steps"]] = "steps"
    progress_log: ClassVar[str] = "reward"
    alternatives: ClassVar[tuple[set[str], ...]] = ({"task", "data"},)

    kind: Literal["grpo"]
    task: Task | None = None
    """Generated problems: `gcd`, `countdown` or `graded`, alone or as `{kind: gcd, ...}`."""
    data: Indirect[Mix | None] = None
    """Rows with a question and an answer or, with `reward`, any prompts."""
    reward: CodeField | None = None
    """Your own `reward(prompt, completion, row) -> float`."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """The replies that are sampled for each prompt."""
    max_len: Count = 512
    """Prompts that leave no room for `max_new_tokens` within this are dropped and counted."""
    max_new_tokens: Count = 32
    temperature: Positive = 1.0
    beta: NonNegative = 0.01
    """The weight of the KL anchor to the stage's parent."""
    clip: Positive = 0.2
    """The probability ratio is clipped to 1 ± this."""
    updates_per_rollout: Count = 1
    """Steps taken on each batch of samples. Clipping acts from the second."""
    variant: Literal["grpo", "dr_grpo", "reinforce"] = "grpo"
    """`dr_grpo` does not divide by the group's spread or the replies' length; `reinforce` has no baseline."""

    def mix(self) -> tuple[Phase, ...]:
        return self.data or ()

    def describe_data(self) -> str:
        return f"{self.task.kind} problems" if self.task else super().describe_data()

    def planned(self, earlier_tokens: int | None, context: int | None) -> Self:
        self.fit_context("max_new_tokens", context)
        return self

    def data_view(self, source: str, streamed: bool, context: int | None) -> View:
        room = max(1, self.fit_context("max_len", context) - self.max_new_tokens)
        return View("prompt" if self.reward else "problem", room)

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        prompts, rows = (self.steps or 0) * self.batch_size, {name: size.rows for name, size in sizes.items()}
        length = self.max_new_tokens + _GENERATED_PROMPT_TOKENS if self.task else self.max_len
        passes = self.passes_over(prompts / self.updates_per_rollout, rows)
        return TokenEstimate(prompts * self.group_size * length, False, passes)

    def forward_passes(self) -> int:
        return 2 + bool(self.beta)

    def check_tools(self, folder: Path, config: dict[str, Any]) -> None:
        super().check_tools(folder, config)
        if self.reward:
            import_function(self.reward, folder)

    def first_rows(self, inputs: PreviewInputs, count: int) -> list[ShownRow]:
        """Its prompts. What is scored is sampled only when it trains."""
        if self.task:
            draw = task_prompts(self.task, self.batch_size, inputs.renderer, inputs.rng_key, None)
            prompts = ((number, p.tokens) for number in range(self._rollouts()) for p in draw(number)[0])
            rows = [
                ShownRow(self.describe_data(), number + 1, [Segment(tokens, [False] * len(tokens))])
                for number, tokens in islice(prompts, count)
            ]
        else:
            rows = sampled_rows(self._sampler(inputs), self.batch_size, inputs.rng_key, count)
        # Those are the numbers of rollouts, each of which lasts several steps.
        stride = self.updates_per_rollout
        return [replace(row, step=row.step and (row.step - 1) * stride + 1) for row in rows]

    def setup(self, inputs: StageInputs) -> TrainingSetup:
        rollouts, size = self._rollouts(), self.batch_size
        custom, sampler = import_function(self.reward, inputs.folder) if self.reward else None, None
        if self.task:
            prompts = task_prompts(self.task, size, inputs.renderer, inputs.rng_key, custom)
        else:
            sampler = self._sampler(inputs)
            prompts = row_prompts(sampler, custom)
        # The baseline samples the whole stage, since a sequence of sources changes along it.
        sampled = () if custom else range(0, rollouts, max(1, rollouts * size // _BASELINE_PROBLEMS))
        problems = [prompt.problem for number in sampled for prompt in prompts(number)[0] if prompt.problem]
        objective = Grpo(inputs.learner, prompts, self, inputs.renderer, inputs.rng_key)
        return TrainingSetup(objective, sampler, constant_baseline(problems) if problems else None)

    def _rollouts(self) -> int:
        return math.ceil((self.steps or 0) / self.updates_per_rollout)

    def _sampler(self, inputs: StageInputs | PreviewInputs) -> RowBatchSampler:
        size = self.batch_size
        return RowBatchSampler(inputs.datasets, self.mix(), self._rollouts() * size, size, inputs.rng_key)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.task is None) == (self.data is None):
            raise ValueError("give either 'task' (such as gcd) or 'data' (your own problems)")
        return self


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
        self, learner: Learner, prompts: PromptSampler, stage: GrpoStage, renderer: Renderer, rng_key: RngKey
    ) -> None:
        self.learner, self.prompts, self.stage = learner, prompts, stage
        self.renderer, self.rng_key = renderer, rng_key
        self.steps, self.stride = stage.steps or 0, stage.updates_per_rollout
        self._current: StepBatch | None = None

    def batch(self, step: int) -> StepBatch:
        if self._current is None or step % self.stride == 0:
            self._current = self._roll_out(step // self.stride)
        return self._current

    def _roll_out(self, number: int) -> StepBatch:
        from forklab.model.sample import Sampling, sample

        stage, size = self.stage, self.stage.group_size
        everything, rows = self.prompts(number)
        mine = self.learner.ranks.shard(list(enumerate(everything)))
        samples = sample(
            self.learner.sampler(),
            [prompt.tokens for _, prompt in mine for _ in range(size)],
            Sampling(stage.max_new_tokens, self.renderer.stop_ids, stage.temperature),
            [derive_seed("sample", *self.rng_key, number, item, k) for item, _ in mine for k in range(size)],
        )
        groups, rewards = [], []
        for index, (_, prompt) in enumerate(mine):
            replies = [reply.tokens for reply in samples[index * size : (index + 1) * size]]
            groups.append([reply_example(prompt.tokens, reply) for reply in replies])
            rewards.append([prompt.reward(self.renderer.decode(reply)) for reply in replies])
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
        import torch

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
