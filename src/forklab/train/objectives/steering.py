"""Training on a multi-step world: predicting its tokens under random actions, or RL on whole episodes.

Axes: G groups, K episodes in a group, H decisions, N decisions of all episodes, A actions.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from forklab.beliefs.episodes import SteeredGame, token_ids
from forklab.randomness import stream
from forklab.text.examples import Example, Group
from forklab.text.symbols import symbol_ids
from forklab.train.objective import StepBatch, Unit, token_totals
from forklab.train.objectives.grpo import advantages

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scorer
    from forklab.train.objectives.world import WorldStage
    from forklab.train.stage import StageInputs


class Steering:
    stride = 1

    def __init__(self, game: SteeredGame, inputs: StageInputs, stage: WorldStage) -> None:
        self.game, self.stage, self.steps = game, stage, stage.steps or 0
        self.learner, self.rng_key = inputs.learner, inputs.rng_key
        self.ids, self.start = symbol_ids(inputs.renderer, game.alphabet)
        self.action_ids = self.ids[game.actions]

    def next_tokens(self, step: int) -> tuple[list[Group], str]:
        """Every position is scored on the next world token, so a decision's state must hold the belief."""
        game, length = self.game, self.game.positions[-1] + 1
        # One more decision gives the last positions a token to predict.
        draws, choices, digest = self._draw(step, game.source.decisions + 1, 1)
        symbols = game.play(game.at_random, draws, choices[:, 0]).symbols
        emitted = np.flatnonzero(symbols[0] < game.world.process.tokens)
        labels = self.ids[symbols[:, emitted[np.searchsorted(emitted, np.arange(length))]]]
        rows = zip(token_ids(symbols, self.ids, self.start)[:, :length], labels, strict=True)
        return [[Example(row, np.arange(length), own)] for row, own in rows], digest

    def batch(self, step: int) -> StepBatch:
        """The episodes of a group share their draws, so that their rewards differ by their actions."""
        game, stage, size = self.game, self.stage, self.stage.group_size
        draws, choices_GKH, digest = self._draw(step, game.source.decisions, size)
        mine, sampler = self.learner.ranks.shard(list(range(len(draws)))), self.learner.sampler()
        if not mine:
            return StepBatch([], 0, digest, token_totals([]))
        played = game.play(
            lambda symbols, *_: self._probabilities(sampler, symbols),
            draws[mine].repeat(size, 0),
            np.concatenate(choices_GKH[mine]),
        )
        inputs, units = token_ids(played.symbols, self.ids, self.start), []
        for rows in np.arange(len(inputs)).reshape(-1, size):
            rewards_KH, actions_KH = played.rewards[rows], played.actions[rows]
            credit_HK = rewards_KH.T if stage.credit == "next" else rewards_KH.T[[-1] * len(game.positions)]
            group = [Example(inputs[at], game.positions, self.action_ids[played.actions[at]]) for at in rows]
            units.append(Unit(group, (actions_KH.ravel(), advantages(credit_HK, stage.objective).T.ravel())))
        totals = token_totals([unit.group for unit in units])
        return StepBatch(units, totals["scored_tokens"], digest, totals, {"reward": played.expected.tolist()})

    def loss(self, units: Sequence[Unit]) -> dict[str, Tensor]:
        import torch

        groups, policy = [unit.group for unit in units], self.learner.policy
        actions_N, advantage_N = map(np.concatenate, zip(*(unit.data for unit in units), strict=True))
        logprobs_NA = policy.logits(groups, self.action_ids).log_softmax(-1)
        weights_NA = np.eye(len(self.action_ids))[actions_N] * advantage_N[:, None]
        loss = -(policy.tensor(weights_NA) * logprobs_NA).sum()
        if not self.stage.beta:
            return {"loss": loss}
        with torch.no_grad():
            reference_NA = self.learner.reference.logits(groups, self.action_ids).log_softmax(-1)
        kl = (logprobs_NA.exp() * (logprobs_NA - reference_NA)).sum()
        return {"loss": loss + self.stage.beta * kl, "kl": kl}

    def _draw(self, step: int, decisions: int, copies: int) -> tuple[np.ndarray, np.ndarray, str]:
        episodes = self.stage.batch_size
        draws = self.game.draws(stream("world", *self.rng_key, step), episodes, decisions)
        choices = stream("actions", *self.rng_key, step).random((episodes, copies, decisions))
        return draws, choices, hashlib.sha256(draws.tobytes()).hexdigest()[:16]

    def _probabilities(self, sampler: Scorer, symbols: np.ndarray) -> np.ndarray:
        import torch

        # Episodes of a group that have acted alike so far are read once.
        histories, copies = np.unique(symbols, axis=0, return_inverse=True)
        last, unused = np.array([symbols.shape[1]]), np.zeros(1, dtype=np.int64)
        groups = [[Example(row, last, unused)] for row in token_ids(histories, self.ids, self.start)]
        with torch.no_grad():
            logits = torch.cat(
                [sampler.logits(part, self.action_ids) for part in sampler.micro_batches(groups)]
            )
        # A diverged policy must reach the loop's check as a loss, and not fail here as an index.
        return logits.softmax(-1).nan_to_num(1).cpu().numpy().astype(float)[copies.ravel()]
