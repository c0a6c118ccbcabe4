"""Group relative policy optimisation (Shao et al. 2024), anchored to the stage's parent.

The loss is TRL's default: a mean over all reply tokens of the step, and the k3 estimate of the KL
weighted by the importance ratio, which makes its gradient that of the KL. GSPO (Zheng et al. 2025) and
RLOO (Ahmadian et al. 2024) are variants of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from forklab.data.schedule import RngKey, RowBatchSampler
from forklab.errors import NodeError
from forklab.evals.judges.base import BaseJudge
from forklab.model.size import LEAST_ROOM, REPLY_CAP
from forklab.randomness import derive_seed
from forklab.study.code import Code
from forklab.study.keying import Indirect
from forklab.study.spec import Count, NonNegative, Positive
from forklab.study.stages import Mix, Phase, SourceSize, TokenEstimate, View, source_shares
from forklab.study.tasks import Task
from forklab.tasks.catalog import constant_baseline
from forklab.text.examples import Group, count_scored, reply_example
from forklab.text.render import Renderer, Segment
from forklab.train.first_rows import PreviewInputs, ShownRow, sampled_rows
from forklab.train.objective import DeviceLoss, StepBatch, Unit, token_totals
from forklab.train.objectives.rewards import (
    GroupRewards,
    PromptSampler,
    Reward,
    fill_unscored,
    group_rewards,
    problem_row,
    row_prompts,
    task_prompts,
)
from forklab.train.stage import GUESSED_ROW_TOKENS, StageInputs, TrainedStage, TrainingSetup, longest_row
from forklab.user_code import import_function
from forklab.wording import percent

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scored
    from forklab.train.learner import Learner

ReplySums = Callable[["Tensor"], "Tensor"]  # From a value for each token to a sum for each reply.

_BASELINE_PROBLEMS = 2000
_GENERATED_PROMPT_TOKENS = 32  # roughly
_GUESSED_REPLY_TOKENS = 256  # What a plan assumes without `max_new_tokens`.
# Without `max_new_tokens`, a stage stops once more than this share of the replies of so many steps was cut.
_MANY_CUT, _CUT_STEPS = 0.2, 10
_SAMPLER_SHARE = 0.1  # The sampler may keep so much of a GPU's memory during the updates.
_TRL_NAMES = {"epsilon": "clip", "num_iterations": "updates_per_rollout", "num_generations": "group_size"}
_RATIO_SETTINGS = ("clip", "epsilon_high", "importance_sampling_level")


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
    reward: Reward | None = None
    """Your own `reward(prompt, completion, row) -> float`, or a judge such as `{kind: check, ...}`."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """The replies that are sampled for each prompt."""
    max_len: Count | None = None
    """Prompts that leave no room for a reply within this or the model's context are dropped and counted."""
    max_new_tokens: Count | None = None
    """Unless given, a reply runs to its stop token, within the model's context and 4,096 tokens."""
    temperature: Positive = 1.0
    beta: NonNegative = 0.01
    """The weight of the KL anchor to the stage's parent."""
    clip: Positive = 0.2
    """The probability ratio is clipped to 1 ± this."""
    epsilon_high: Positive | None = None
    """The ratio's upper limit is 1 + this, if it is to differ from `clip`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` clips one ratio for each reply, the geometric mean of its tokens' ratios."""
    updates_per_rollout: Count = 1
    """Steps taken on each batch of samples. Clipping acts from the second."""
    variant: Literal["grpo", "dr_grpo", "reinforce", "gspo", "rloo"] = "grpo"
    """`dr_grpo` does not divide by the group's spread or the replies' length; `reinforce` has no baseline;
    `gspo` has one ratio for each reply, and weighs replies equally; `rloo` has a leave-one-out baseline."""

    def mix(self) -> tuple[Phase, ...]:
        return self.data or ()

    def describe_data(self) -> str:
        return f"{self.task.kind} problems" if self.task else super().describe_data()

    def planned(self, earlier_tokens: int | None, context: int | None) -> Self:
        self.check_fits("max_new_tokens", context)
        return self

    def data_view(self, source: str, streamed: bool, context: int | None) -> View:
        longest = longest_row(self.max_len, context)
        room = longest and max(1, longest - (self.max_new_tokens or min(LEAST_ROOM, longest // 2)))
        return View("prompt" if self.reward else "problem", room, keep_turns=bool(self._judge()) or None)

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        prompts, rows = (self.steps or 0) * self.batch_size, {name: size.rows for name, size in sizes.items()}
        reply, shares = self.max_new_tokens or _GUESSED_REPLY_TOKENS, source_shares(self.mix())
        guess = self.max_len or max(GUESSED_ROW_TOKENS, reply + _GENERATED_PROMPT_TOKENS)
        lengths = (
            shares[name] * (size.tokens_per_row + reply if size.tokens_per_row else guess)
            for name, size in sizes.items()
        )
        length = reply + _GENERATED_PROMPT_TOKENS if self.task else sum(lengths)
        passes = self.passes_over(prompts / self.updates_per_rollout, rows)
        return TokenEstimate(round(prompts * self.group_size * length), False, passes)

    def check_log(self, log: Sequence[Mapping[str, Any]]) -> None:
        """A cut reply seldom earns its reward, so many of them would train the model to be brief."""
        if self.max_new_tokens:
            return
        shares = [entry["cut_replies"] for entry in log[-_CUT_STEPS:]]
        if sum(shares) > _MANY_CUT * min(_CUT_STEPS, self.steps or 1):
            raise NodeError(
                f"By step {len(log)}, {percent(sum(shares) / len(shares))} of the latest replies were cut "
                f"before their stop token, by the model's context or at {REPLY_CAP:,} tokens, so training "
                "would punish their length. If the model never stops, teach it to with an `sft` stage first. "
                "To allow longer replies, or to train on cut ones, set `max_new_tokens`."
            )

    def has_reference(self) -> bool:
        return bool(self.beta)

    def decoding_per_step(self) -> float:
        return (self.max_new_tokens or _GUESSED_REPLY_TOKENS) / self.updates_per_rollout

    def forward_passes(self) -> int:
        return 2 + bool(self.beta)

    @classmethod
    def idle_settings(cls, given: Mapping[str, Any]) -> list[str]:
        found, variant = super().idle_settings(given), given.get("variant")
        on_ratio = [f"`{name}`" for name in _RATIO_SETTINGS if given.get(name) is not None]
        if variant == "gspo":
            on_ratio.append("the sequence ratio of `gspo`")
        if on_ratio and 1 in (given.get("updates_per_rollout", 1), given.get("steps")):
            found.append(
                f"{' and '.join(on_ratio)} can have no effect, since every ratio is 1 in the first update on "
                "a batch of samples. Set `updates_per_rollout` and `steps` to 2 or more"
            )
        elif "importance_sampling_level" in given and variant in ("gspo", "rloo"):
            found.append(f"`importance_sampling_level` has no effect, since `{variant}` has its own ratio")
        return found

    def check_tools(self, folder: Path, config: dict[str, Any]) -> None:
        super().check_tools(folder, config)
        if isinstance(self.reward, Code):
            import_function(self.reward, folder)
        if judge := self._judge():
            judge.check_tools(folder)
            if self.task:
                judge.check_row(problem_row("0"))

    def _judge(self) -> BaseJudge | None:
        return self.reward if isinstance(self.reward, BaseJudge) else None

    def first_rows(self, inputs: PreviewInputs, count: int) -> list[ShownRow]:
        """The prompts alone, since the replies are sampled only during training."""
        if self.task:
            draw = task_prompts(self.task, self.batch_size, inputs.renderer, inputs.rng_key)
            prompts = (
                (number, p.tokens)
                for number in range(self._rollouts())
                for p in draw(inputs.first_batch + number)[0]
            )
            rows = [
                ShownRow(self.describe_data(), number + 1, [Segment(tokens, [False] * len(tokens))])
                for number, tokens in islice(prompts, count)
            ]
        else:
            rows = sampled_rows(self._sampler(inputs), inputs.rng_key, count)
        # So far `step` counts rollouts, each of which lasts several steps.
        stride = self.updates_per_rollout
        return [replace(row, step=row.step and (row.step - 1) * stride + 1) for row in rows]

    def setup(self, inputs: StageInputs) -> TrainingSetup:
        rollouts, size = self._rollouts(), self.batch_size
        if self.task:
            sampler, prompts = None, task_prompts(self.task, size, inputs.renderer, inputs.rng_key)
        else:
            sampler = self._sampler(inputs)
            prompts = row_prompts(sampler)
        # The baseline samples the whole stage, since a sequence of sources changes along it.
        sampled = () if self.reward else range(0, rollouts, max(1, rollouts * size // _BASELINE_PROBLEMS))
        problems = [prompt.problem for number in sampled for prompt in prompts(number)[0] if prompt.problem]
        rewards = group_rewards(self.reward, inputs.folder)
        objective = Grpo(inputs.learner, prompts, self, inputs.renderer, inputs.rng_key, rewards)
        return TrainingSetup(objective, sampler, constant_baseline(problems) if problems else None)

    def batch_sampler(self, inputs: PreviewInputs) -> RowBatchSampler | None:
        return self._sampler(inputs) if self.data else None

    def steps_per_batch(self) -> int:
        return self.updates_per_rollout

    def _rollouts(self) -> int:
        return math.ceil((self.steps or 0) / self.updates_per_rollout)

    def _sampler(self, inputs: StageInputs | PreviewInputs) -> RowBatchSampler:
        size = self.batch_size
        return RowBatchSampler(inputs.datasets, self.mix(), self._rollouts() * size, size, inputs.rng_key)

    @model_validator(mode="before")
    @classmethod
    def _trl_names(cls, given: Any) -> Any:
        """The nearest spelling would mislead: `epsilon` is not `epsilon_high`."""
        for theirs, ours in _TRL_NAMES.items():
            if isinstance(given, dict) and theirs in given and theirs not in cls.model_fields:
                raise ValueError(f"TRL's '{theirs}' is called '{ours}' here. Rename it")
        return given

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
    if variant == "rloo":
        return _leave_one_out(centred)
    return (
        centred / (shifted.std(1, ddof=1, keepdims=True) + 1e-4) if variant in ("grpo", "gspo") else centred
    )


def _leave_one_out(values_GK: Any) -> Any:
    """Each value less the mean of the others in its group."""
    return values_GK - (values_GK.sum(1)[:, None] - values_GK) / (values_GK.shape[1] - 1)


@dataclass
class Rollout:
    """What a group keeps between the updates on it."""

    advantages: np.ndarray  # one per reply
    # The log-probabilities under the `old` policy that sampled it, and under the `reference`.
    kept: dict[str, Tensor] = field(default_factory=dict)


class Grpo(DeviceLoss):
    by_position, keeps = ("token_advantages", "old", "reference"), True

    def __init__(
        self,
        learner: Learner,
        prompts: PromptSampler,
        stage: GrpoStage,
        renderer: Renderer,
        rng_key: RngKey,
        rewards: GroupRewards,
    ) -> None:
        from forklab.model.sampling.series import Series

        self.learner, self.prompts, self.stage = learner, prompts, stage
        self.by_example = stage.variant in ("gspo", "rloo") or stage.importance_sampling_level == "sequence"
        self.renderer, self.rng_key, self.rewards = renderer, rng_key, rewards
        self.steps, self.stride = stage.steps or 0, stage.updates_per_rollout
        self._current: StepBatch | None = None
        # A sharded policy is gathered at new addresses for each rollout, so nothing is kept for it.
        kept_share = 0 if learner.sharded else _SAMPLER_SHARE
        self.series = Series(math.ceil(self.steps / self.stride), stage.compile, kept_share)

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
            Sampling(stage.max_new_tokens, self.renderer.stop_ids, stage.temperature, series=self.series),
            [derive_seed("sample", *self.rng_key, number, item, k) for item, _ in mine for k in range(size)],
        )
        groups, texts = [], []
        for index, (_, prompt) in enumerate(mine):
            replies = [reply.tokens for reply in samples[index * size : (index + 1) * size]]
            groups.append([reply_example(prompt.tokens, reply) for reply in replies])
            texts.append([self.renderer.decode(reply, prompt.tokens) for reply in replies])
        rewards_GK = self.rewards([prompt for _, prompt in mine], texts).reshape(-1, size)
        batch = self.batch_of(groups, fill_unscored(rewards_GK), rows)
        averages = {
            "reply_tokens": [float(len(reply.tokens)) for reply in samples],
            "cut_replies": [float(not reply.finished) for reply in samples],
        }
        if isinstance(stage.reward, BaseJudge):
            unscored = np.isnan(rewards_GK)
            averages |= {"reward": rewards_GK[~unscored].tolist(), "unscored": unscored.ravel().tolist()}
        return replace(batch, averages=batch.averages | averages)

    def batch_of(self, groups: Sequence[Group], rewards_GK: np.ndarray, rows: str) -> StepBatch:
        units = [
            Unit(group, Rollout(values))
            for group, values in zip(groups, advantages(rewards_GK, self.stage.variant), strict=True)
            # With no anchor, a group with no advantage has no gradient. It still counts in the weight.
            if self.stage.beta or values.any()
        ]
        totals = token_totals(groups)
        longest = self.stage.max_new_tokens or longest_row(REPLY_CAP, self.learner.policy.context)
        per_reply = {"dr_grpo": longest, "gspo": 1, "rloo": 1}.get(self.stage.variant)
        weight = rewards_GK.size * per_reply if per_reply else totals["scored_tokens"]
        averages = {
            "reward": rewards_GK.ravel().tolist(),
            "flat_groups": (np.ptp(rewards_GK, axis=1) == 0).tolist(),
        }
        return StepBatch(units, weight, rows, totals, averages)

    def given(self, units: Sequence[Unit]) -> dict[str, Any]:
        import torch

        rollouts = [unit.data for unit in units]
        advantage_GK = np.stack([rollout.advantages for rollout in rollouts]).astype(np.float32)
        lengths = [len(reply.labels) for unit in units for reply in unit.group]
        given: dict[str, Any]
        if self.by_example:
            given = {"advantages": advantage_GK, "lengths": np.array(lengths, np.float32)}
        else:
            given = {"token_advantages": np.repeat(advantage_GK.ravel(), lengths)}
        return given | {name: torch.cat([each.kept[name] for each in rollouts]) for name in rollouts[0].kept}

    def keep(self, units: Sequence[Unit], values: dict[str, Tensor]) -> None:
        sizes = [count_scored(unit.group) for unit in units]
        for name, value in values.items():
            for unit, part in zip(units, value[: sum(sizes)].split(sizes), strict=True):
                unit.data.kept[name] = part

    def loss_of(self, scored: Scored, given: dict[str, Tensor]) -> dict[str, Tensor]:
        import torch

        stage, new = self.stage, {}
        if stage.beta and "reference" not in given:
            with torch.no_grad():
                new["reference"] = self.learner.reference.logprobs(scored, stage.temperature)
        logprobs = self.learner.policy.logprobs(scored, stage.temperature)
        if "old" not in given:
            new["old"] = logprobs.detach()
        loss = self._rloo_loss if stage.variant == "rloo" else self._grpo_loss
        sums = loss(logprobs, given | new, partial(self.learner.policy.example_sums, groups=scored))
        return sums | new

    def _grpo_loss(
        self, logprobs: Tensor, given: dict[str, Tensor], reply_sums: ReplySums
    ) -> dict[str, Tensor]:
        stage, log_ratio = self.stage, logprobs - given["old"]
        ratio, gspo = log_ratio.exp(), stage.variant == "gspo"
        if self.by_example:
            mean_ratio = (reply_sums(log_ratio) / given["lengths"]).exp()
            sums = self._clipped_loss(
                mean_ratio, given["advantages"].flatten(), 1 if gspo else given["lengths"]
            )
        else:
            sums = self._clipped_loss(ratio, given["token_advantages"])
        if stage.beta:
            gap = given["reference"] - logprobs
            kl = ratio * (gap.exp() - gap - 1)
            sums["kl"] = (reply_sums(kl) / given["lengths"] if gspo else kl).sum()
            sums["loss"] = sums["loss"] + stage.beta * sums["kl"]
        return sums

    def _rloo_loss(
        self, logprobs: Tensor, given: dict[str, Tensor], reply_sums: ReplySums
    ) -> dict[str, Tensor]:
        """A whole reply is one action. Its KL is taken off its reward, and so enters the baseline too."""
        old, advantage_GK = given["old"], given["advantages"]
        kl_GK = reply_sums(old - given.get("reference", old)).view(advantage_GK.shape)
        advantage = advantage_GK - self.stage.beta * _leave_one_out(kl_GK)
        sums = self._clipped_loss(reply_sums(logprobs - old).exp(), advantage.flatten())
        return sums | ({"kl": kl_GK.sum()} if self.stage.beta else {})

    def _clipped_loss(self, ratio: Tensor, advantage: Tensor, weight: Tensor | int = 1) -> dict[str, Tensor]:
        low, high = self.stage.clip, self.stage.epsilon_high or self.stage.clip
        plain, clipped = ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
        return {
            "loss": -(weight * plain.minimum(clipped)).sum(),
            "clipped": (weight * (clipped < plain)).sum(),
        }
