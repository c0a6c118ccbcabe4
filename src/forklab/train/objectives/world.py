"""Training on a hidden Markov world: predicting its tokens, or choosing an action at each decision.

Axes: N decisions, A actions, K samples per decision.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forklab.beliefs.game import Game
from forklab.beliefs.world import pick
from forklab.data.schedule import RngKey
from forklab.model.packing import to_device
from forklab.randomness import stream
from forklab.study.stages import WorldStage
from forklab.text.examples import Example, Group
from forklab.text.render import Renderer
from forklab.text.symbols import symbol_ids
from forklab.train.learner import Learner
from forklab.train.objective import Objective, StepBatch, Unit, token_totals
from forklab.train.objectives.dpo import preference_loss
from forklab.train.objectives.grpo import advantages
from forklab.train.objectives.likelihood import Likelihood


class Episodes:
    """Fresh sequences at every step, the same for every objective."""

    def __init__(self, game: Game, renderer: Renderer, batch_size: int, rng_key: RngKey) -> None:
        self.game, self.batch_size, self.rng_key = game, batch_size, rng_key
        self.ids, self.start = symbol_ids(renderer, game.alphabet)

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
        """The model's inputs, the tokens with one more to predict, the states after them, and a digest."""
        game = self.game
        tokens, states = game.world.sample(
            stream("world", *self.rng_key, step), self.batch_size, game.length + 1
        )
        digest = hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
        return game.inputs(tokens, self.ids, self.start), tokens, states, digest

    def next_tokens(self, step: int) -> tuple[list[Group], str]:
        inputs, tokens, _, digest = self.draw(step)
        rows = zip(inputs, self.ids[tokens], strict=True)
        return [[Example(row, self.game.positions, labels)] for row, labels in rows], digest


class Decisions:
    """Every objective that acts at the decisions, on the softmax over the action tokens alone."""

    stride = 1

    def __init__(self, learner: Learner, episodes: Episodes, stage: WorldStage) -> None:
        self.learner, self.episodes, self.stage = learner, episodes, stage
        self.game, self.steps = episodes.game, stage.steps or 0
        self.action_ids = episodes.ids[self.game.actions]
        self._labels = np.array([actions[0] for actions in self.game.tied])

    def batch(self, step: int) -> StepBatch:
        game, (inputs, tokens, states, digest) = self.game, self.episodes.draw(step)
        hidden = game.world.classes[states[:, game.moments - 1]]
        rewards = game.rewards(game.world.filter(tokens)[:, game.moments])
        draws = stream("actions", *self.episodes.rng_key, step).random((*hidden.shape, self.stage.group_size))
        positions, labels = game.positions[game.moments], self.action_ids[self._labels[hidden]]
        units = self.learner.ranks.share(
            [
                Unit([Example(inputs[at], positions, labels[at])], (hidden[at], rewards[at], draws[at]))
                for at in range(len(inputs))
            ]
        )
        totals = token_totals([unit.group for unit in units])
        return StepBatch(units, totals["scored_tokens"], digest, totals)

    def loss(self, units: Sequence[Unit]) -> dict[str, Tensor]:
        stage, groups, policy = self.stage, [unit.group for unit in units], self.learner.policy
        hidden_N, rewards_NA, draws_NK = map(np.concatenate, zip(*(unit.data for unit in units), strict=True))
        logprobs_NA = policy.logits(groups, self.action_ids).log_softmax(-1)
        sums = {"reward": (logprobs_NA.exp() * policy.tensor(rewards_NA)).sum()}
        if stage.beta:
            with torch.no_grad():
                reference_NA = self.learner.reference.logits(groups, self.action_ids).log_softmax(-1)
            log_ratio_NA = logprobs_NA - reference_NA
            sums["kl"] = (logprobs_NA.exp() * log_ratio_NA).sum()

        if stage.objective == "sft":
            return sums | {"loss": -self._at(logprobs_NA, self._labels[hidden_N, None]).sum()}
        if stage.objective == "dpo":
            right_NA = self.game.action_classes == hidden_N[:, None]
            pairs = [pick(side.cumsum(1), draws_NK[:, k]) for k, side in enumerate((right_NA, ~right_NA))]
            chosen, rejected = self._at(log_ratio_NA, np.stack(pairs, 1)).T
            return sums | preference_loss(stage.beta * (chosen - rejected))
        if stage.objective == "exact":
            expected_reward = sums["reward"]
        else:
            # A diverged policy must reach the loop's check as a loss, and not fail here as an index.
            probs_NA = logprobs_NA.detach().exp().nan_to_num(1).cpu().numpy().astype(float)
            actions_NK = pick(probs_NA.cumsum(1)[:, None], draws_NK)
            advantage_NK = advantages(
                self.game.action_classes[actions_NK] == hidden_N[:, None], stage.objective
            )
            expected_reward = (policy.tensor(advantage_NK) * self._at(logprobs_NA, actions_NK)).mean(1).sum()
        return sums | {"loss": stage.beta * sums.get("kl", 0) - expected_reward}

    def _at(self, values_NA: Tensor, actions_NK: np.ndarray) -> Tensor:
        return values_NA.gather(1, to_device(actions_NK, self.learner.policy.compute.device))


def world_objective(
    stage: WorldStage, game: Game, learner: Learner, renderer: Renderer, rng_key: RngKey
) -> Objective:
    episodes = Episodes(game, renderer, stage.batch_size, rng_key)
    if stage.objective == "pretrain":
        return Likelihood(learner, episodes.next_tokens, stage.steps or 0)
    return Decisions(learner, episodes, stage)
