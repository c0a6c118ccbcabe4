"""The prompts of an RL step, and their rewards: from a verifier, from the user's function or from a judge."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny

from forklab.data.rows import Row
from forklab.data.schedule import RngKey, RowBatchSampler
from forklab.errors import NodeError
from forklab.evals.judges.base import BaseJudge, Exchange, Judge, answer_scoring
from forklab.evals.judges.function import call_function
from forklab.kinds import JUDGES
from forklab.randomness import stream
from forklab.store.keys import digest_of
from forklab.study.code import Code, CodeField
from forklab.study.spec import expand_kind, parse_kind
from forklab.study.tasks import BaseTask
from forklab.tasks.catalog import draw_problem, reward
from forklab.tasks.problems import Problem
from forklab.tasks.reasoning import is_only_reasoning
from forklab.text.render import Renderer
from forklab.user_code import import_function


@dataclass(frozen=True)
class RewardedPrompt:
    tokens: list[int]
    exchange: Exchange  # What a function or a judge reads. Its reply is empty.
    problem: Problem | None = None  # What a verifier reads.


# From the number of a rollout to its prompts and a digest of which prompts they are.
PromptSampler = Callable[[int], tuple[list[RewardedPrompt], str]]
# From prompts and the K replies to each, to a reward per reply. NaN is a reply that got no score.
GroupRewards = Callable[[Sequence[RewardedPrompt], Sequence[Sequence[str]]], np.ndarray]


def _as_reward(value: Any) -> Any:
    if value in JUDGES.names() or (isinstance(value, dict) and "kind" in value):
        return parse_kind(JUDGES, expand_kind(value))
    if isinstance(value, Code | BaseJudge):
        return value
    return Code.model_validate({"function": value} if isinstance(value, str) else value)


Reward = Annotated[
    Code | BaseJudge, SerializeAsAny(), BeforeValidator(_as_reward, json_schema_input_type=CodeField | Judge)
]


def task_prompts(task: BaseTask, count: int, renderer: Renderer, rng_key: RngKey) -> PromptSampler:
    def draw(rollout: int) -> tuple[list[RewardedPrompt], str]:
        problems = [
            draw_problem(task, "train", stream("problem", *rng_key, rollout, n)) for n in range(count)
        ]
        prompts = [_posing(p, renderer.prompt([{"role": "user", "content": p.prompt}])) for p in problems]
        return prompts, digest_of([problem.prompt for problem in problems])

    return draw


def row_prompts(sampler: RowBatchSampler) -> PromptSampler:
    def prompt(fields: dict[str, Any], tokens: list[int]) -> RewardedPrompt:
        if "problem" in fields:
            return _posing(Problem(**fields["problem"]), tokens)
        # A row keeps its turns and its origin only if a judge gives the reward.
        row = Row(fields["row"], fields.get("origin", ""))
        return RewardedPrompt(tokens, Exchange(fields["prompt"], "", fields.get("messages", ()), row))

    def draw(rollout: int) -> tuple[list[RewardedPrompt], str]:
        picks, digest = sampler.step(rollout)
        return [prompt(rows.fields[row], rows.tokens(row).tolist()) for rows, row in picks], digest

    return draw


def _posing(problem: Problem, tokens: list[int]) -> RewardedPrompt:
    return RewardedPrompt(tokens, Exchange(problem.prompt, "", row=problem_row(problem.answer)), problem)


def problem_row(answer: Any) -> Row:
    return Row({"answer": answer}, "a generated problem")


def group_rewards(setting: Code | BaseJudge | None, folder: Path) -> GroupRewards:
    """The rewards that a stage's `reward` names. Without one, each problem's verifier gives them."""
    if isinstance(setting, BaseJudge):
        return judged_rewards(setting, folder)
    return reply_by_reply(_function_reward(setting, folder) if setting else _verified_reward)


def reply_by_reply(reward_of: Callable[[RewardedPrompt, str], float]) -> GroupRewards:
    def rewards(prompts: Sequence[RewardedPrompt], replies: Sequence[Sequence[str]]) -> np.ndarray:
        values_GK = [
            [0.0 if is_only_reasoning(reply) else reward_of(prompt, reply) for reply in group]
            for prompt, group in zip(prompts, replies, strict=True)
        ]
        return _unanswered_last(np.array(values_GK), _unanswered(replies)) if prompts else np.empty(0)

    return rewards


def _unanswered(replies: Sequence[Sequence[str]]) -> np.ndarray:
    return np.array([[is_only_reasoning(reply) for reply in group] for group in replies])


def _unanswered_last(rewards_GK: np.ndarray, unanswered_GK: np.ndarray) -> np.ndarray:
    """A reply that is only reasoning gets 0 or, where rewards are negative, the lowest of its group."""
    return np.where(unanswered_GK, np.fmin.reduce(rewards_GK, 1, keepdims=True, initial=0), rewards_GK)


def _verified_reward(prompt: RewardedPrompt, reply: str) -> float:
    assert prompt.problem is not None  # A stage without `reward` reads its rows as problems.
    return reward(prompt.problem, reply)


def _function_reward(code: Code, folder: Path) -> Callable[[RewardedPrompt, str], float]:
    """Unlike a judge, a reward function must score every reply."""
    function = import_function(code, folder)

    def reward_of(prompt: RewardedPrompt, reply: str) -> float:
        where = f"the prompt {prompt.exchange.prompt[:80]!r} and the completion {reply[:80]!r}"
        value = call_function(code, function, replace(prompt.exchange, reply=reply), where)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise NodeError(
                f"{code.function} returned {value!r} for {where}. Return a finite number for every reply."
            )
        return float(value)

    return reward_of


def judged_rewards(judge: BaseJudge, folder: Path) -> GroupRewards:
    """A judge of pairs has no control here. Each reply meets its two neighbours in a ring of its group."""
    score, warned = answer_scoring(judge, folder), False

    def rewards(prompts: Sequence[RewardedPrompt], replies: Sequence[Sequence[str]]) -> np.ndarray:
        nonlocal warned
        if not prompts:  # A rank may have no share of a small batch.
            return np.empty(0)
        exchanges = [
            replace(prompt.exchange, reply=reply, other=group[k - 1])
            for prompt, group in zip(prompts, replies, strict=True)
            for k, reply in enumerate(group)
        ]
        judged = score(exchanges, None)
        values_GK = np.array(judged.verdicts[judge.metric_names()[0]], float).reshape(len(prompts), -1)
        unanswered_GK = _unanswered(replies)
        walkover_GK = np.roll(unanswered_GK, 1, axis=1) & judge.compares
        unscored = np.isnan(values_GK[~(unanswered_GK | walkover_GK)])
        if unscored.size and unscored.all():
            problem = f"The reward '{judge.kind}' scored none of a step's {values_GK.size} replies."
            raise NodeError(" ".join([problem, *judged.notes]))
        if unscored.any() and judged.notes and not warned:
            logging.getLogger(__name__).warning("The reward: %s", " ".join(judged.notes))
            warned = True
        if judge.compares:
            wins_GK = np.select([unanswered_GK, walkover_GK], [0.0, 1.0], values_GK)
            values_GK = _mean_of_known(np.stack([wins_GK, 1 - np.roll(wins_GK, -1, axis=1)]), 0, np.nan)
        return _unanswered_last(values_GK, unanswered_GK)

    return rewards


def fill_unscored(rewards_GK: np.ndarray) -> np.ndarray:
    """A reply with no score takes its group's mean, which leaves the baseline as it is."""
    return np.where(np.isnan(rewards_GK), _mean_of_known(rewards_GK, 1, 0.0)[:, None], rewards_GK)


def _mean_of_known(values: np.ndarray, axis: int, otherwise: float) -> np.ndarray:
    # Measured from the largest, equal values give that value exactly, so a flat group stays flat.
    first = np.fmax.reduce(values, axis, keepdims=True)
    known = (~np.isnan(values)).sum(axis)
    mean = first.squeeze(axis) + np.nansum(values - first, axis) / np.maximum(known, 1)
    return np.where(known > 0, mean, otherwise)
