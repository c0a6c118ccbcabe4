"""Training on a hidden Markov world: predicting its tokens, or choosing an action at each decision.

Axes: N decisions, A actions, K samples per decision, P scored positions, V tokens of the vocabulary. In a
multi-step world: G groups of K episodes, each with H decisions.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from forklab.data.schedule import RngKey
from forklab.data.sources.base import BaseSource
from forklab.errors import InputError
from forklab.randomness import stream
from forklab.study.keying import Indirect
from forklab.study.sources import SourceSettings
from forklab.study.spec import Count, NonNegative
from forklab.study.stages import BaseStage, SourceSize, TokenEstimate
from forklab.text.examples import Example, Group
from forklab.text.render import Renderer
from forklab.text.symbols import symbol_ids
from forklab.train.objective import DeviceLoss, StepBatch, Unit, token_totals
from forklab.train.objectives.dpo import preference_loss
from forklab.train.objectives.grpo import advantages
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.stage import StageInputs, TrainedStage, TrainingSetup
from forklab.worlds.episodes import SteeredGame, token_ids
from forklab.worlds.game import Game
from forklab.worlds.source import WorldSource
from forklab.worlds.world import pick

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scored, Scorer
    from forklab.train.learner import Learner


class WorldStage(TrainedStage):
    """Training on a hidden Markov world."""

    source_kind: ClassVar[str] = "world"

    kind: Literal["world"]
    data: Indirect[str]
    """A source with `world`."""
    objective: Literal["pretrain", "sft", "dpo", "grpo", "dr_grpo", "reinforce", "exact"]
    """`pretrain` predicts its tokens. The others act at its decisions; `exact` is RL with no sampling."""
    beta: NonNegative = 0.0
    """The weight of the KL anchor to the stage's parent, or DPO's beta."""
    next_token_weight: NonNegative = 0.0
    """The weight of an added next-token loss, at the positions that `pretrain` scores and no decision has."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """Actions sampled per decision by `grpo`, `dr_grpo` and `reinforce`; in a multi-step world, episodes."""
    credit: Literal["end", "next"] = "end"
    """In a multi-step world, an action earns the episode's reward, or what it would if it were the last."""

    def sources(self) -> tuple[str, ...]:
        return (self.data,)

    def describe_data(self) -> str:
        return self.data

    def environment(self, source: BaseSource, context: int | None) -> BaseSource:
        game = _game(source)
        if context and (size := game.positions[-1] + 1) > context:
            raise InputError(
                f"its {size} tokens are more than the model's context of {context}. Lower 'decisions'."
            )
        if isinstance(game, SteeredGame) and self.objective in ("sft", "dpo", "exact"):
            raise InputError(
                f"'{self.objective}' needs a known right answer, which a multi-step world lacks. "
                "Use 'grpo', 'dr_grpo' or 'reinforce'."
            )
        if self.credit == "next" and (isinstance(game, Game) or self.objective == "pretrain"):
            raise InputError("'credit' is for RL in a multi-step world. Remove it from the stage.")
        if self.next_token_weight and isinstance(game, SteeredGame):
            raise InputError("'next_token_weight' is for one-step worlds. Remove it from the stage.")
        if self.next_token_weight and game.source.spacing == 1:
            raise InputError(
                "'next_token_weight' acts between decisions, and here a decision follows every token. "
                "Raise the source's 'spacing' to 2 or more."
            )
        if self.objective == "pretrain":
            # Pretraining takes no action, so arms that differ only in `actions` can share it.
            return source.model_copy(update={"actions": "tied"})
        _ = game.actions  # This checks that the world has actions of that design.
        return source

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        game = _game(sizes[self.data].source)
        world = game.source
        length = 1 + world.decisions * (world.spacing + world.query)
        if isinstance(game, SteeredGame):
            length = (length + world.decisions - 1) * (1 if self.objective == "pretrain" else self.group_size)
        return TokenEstimate((self.steps or 0) * self.batch_size * length, exact=True)

    def has_reference(self) -> bool:
        return bool(self.beta)

    def draws_ahead(self, environment: object) -> bool:
        is_steered = isinstance(environment, WorldSource) and environment.is_steered()
        return self.objective == "pretrain" or not is_steered

    def forward_passes(self) -> int:
        return 1 + bool(self.beta)

    def same_objective(self, other: BaseStage) -> bool:
        return isinstance(other, WorldStage) and other.objective == self.objective

    def setup(self, inputs: StageInputs) -> TrainingSetup:
        game = _game(inputs.environment)
        if isinstance(game, SteeredGame):
            steering = Steering(game, inputs, self)
            if self.objective == "pretrain":
                return TrainingSetup(Likelihood(inputs.learner, steering.next_tokens, self.steps or 0))
            return TrainingSetup(steering)
        episodes = Episodes(game, inputs.renderer, self.batch_size, inputs.rng_key)
        if self.objective == "pretrain":
            return TrainingSetup(Likelihood(inputs.learner, episodes.next_tokens, self.steps or 0))
        return TrainingSetup(Decisions(inputs.learner, episodes, self))

    @model_validator(mode="after")
    def _weights_suit_objective(self) -> Self:
        if self.next_token_weight and self.objective == "pretrain":
            raise ValueError("'pretrain' is the next-token loss already; remove 'next_token_weight'")
        if self.beta and self.objective in ("pretrain", "sft"):
            raise ValueError(f"'{self.objective}' has no anchor; set 'beta: 0' or choose another objective")
        if self.objective == "dpo" and not self.beta:
            raise ValueError("'dpo' has no gradient at beta 0; set a beta such as 0.1")
        return self


def _game(source: SourceSettings | None) -> Game | SteeredGame:
    assert isinstance(source, WorldSource)
    return SteeredGame(source) if source.is_steered() else Game(source)


class Episodes:
    """Fresh sequences at every step, the same for every objective."""

    def __init__(self, game: Game, renderer: Renderer, batch_size: int, rng_key: RngKey) -> None:
        self.game, self.batch_size, self.rng_key = game, batch_size, rng_key
        self.ids, self.start = symbol_ids(renderer, game.alphabet)

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
        """The model's inputs, the world's tokens (one more than the inputs), its states, and a digest."""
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


class Decisions(DeviceLoss):
    """The objectives that choose an action at each decision. The policy is a softmax over action tokens."""

    stride, exact_shape = 1, True

    def __init__(self, learner: Learner, episodes: Episodes, stage: WorldStage) -> None:
        self.learner, self.episodes, self.stage = learner, episodes, stage
        self.game, self.steps = episodes.game, stage.steps or 0
        self.action_ids = episodes.ids[self.game.actions]
        self._labels = np.array([actions[0] for actions in self.game.tied])
        # The policy and the prediction are the same logits, so a next-token loss must leave decisions alone.
        self._is_decision = np.isin(np.arange(self.game.length + 1), self.game.moments)

    def batch(self, step: int) -> StepBatch:
        game, (inputs, tokens, states, digest) = self.game, self.episodes.draw(step)
        hidden = game.world.classes[states[:, game.moments - 1]]
        rewards = game.rewards(game.world.filter(tokens)[:, game.moments])
        draws = stream("actions", *self.episodes.rng_key, step).random((*hidden.shape, self.stage.group_size))
        positions, labels = game.positions[game.moments], self.action_ids[self._labels[hidden]]
        if self.stage.next_token_weight:
            everywhere = self.episodes.ids[tokens]
            everywhere[:, game.moments] = labels
            positions, labels = game.positions, everywhere
        units = self.learner.ranks.shard(
            [
                Unit([Example(inputs[at], positions, labels[at])], (hidden[at], rewards[at], draws[at]))
                for at in range(len(inputs))
            ]
        )
        totals = token_totals([unit.group for unit in units])
        return StepBatch(units, len(units) * len(game.moments), digest, totals)

    def given(self, units: Sequence[Unit]) -> dict[str, Any]:
        stage = self.stage
        hidden_N, rewards_NA, draws_NK = map(np.concatenate, zip(*(unit.data for unit in units), strict=True))
        given = {"actions": self.action_ids, "rewards": rewards_NA.astype(np.float32)}
        if stage.next_token_weight:
            is_decision_P = np.tile(self._is_decision, len(units))
            labels_P = np.concatenate([unit.group[0].labels for unit in units])
            given["deciding"] = np.flatnonzero(is_decision_P)
            given["predicting"] = np.flatnonzero(~is_decision_P)
            given["next_tokens"] = labels_P[~is_decision_P, None]
        right_NA = self.game.action_classes == hidden_N[:, None]
        if stage.objective == "sft":
            return given | {"taken": self._labels[hidden_N, None]}
        if stage.objective == "dpo":
            pairs = [pick(side.cumsum(1), draws_NK[:, k]) for k, side in enumerate((right_NA, ~right_NA))]
            return given | {"taken": np.stack(pairs, 1)}
        if stage.objective == "exact":
            return given
        # Row r holds the advantage of a wrong action and of a right one, in a group with r right ones.
        table = advantages(np.tri(stage.group_size + 1, stage.group_size, -1), stage.objective)[:, [-1, 0]]
        if self.learner.policy.compute.device == "mps":  # It has no float64.
            draws_NK = draws_NK.astype(np.float32)
        return given | {"right": right_NA, "draws": draws_NK, "advantages": table.astype(np.float32)}

    def loss_of(self, scored: Scored, given: dict[str, Tensor]) -> dict[str, Tensor]:
        policy, weight = self.learner.policy, self.stage.next_token_weight
        if not weight:
            return self._decision_loss(policy.logits(scored, given["actions"]), scored, given)
        logits_PV = policy.logits(scored)
        logits_NA = logits_PV.index_select(0, given["deciding"]).index_select(1, given["actions"])
        sums = self._decision_loss(logits_NA, scored, given)
        logprobs = _at(logits_PV.index_select(0, given["predicting"]).log_softmax(-1), given["next_tokens"])
        # The loop divides every sum by the number of decisions, which makes this a mean per token.
        next_token_loss = -logprobs.mean() * len(logits_NA)
        return sums | {"loss": sums["loss"] + weight * next_token_loss, "next_token_loss": next_token_loss}

    def _decision_loss(
        self, logits_NA: Tensor, scored: Scored, given: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        import torch

        stage, logprobs_NA = self.stage, logits_NA.log_softmax(-1)
        sums = {"reward": (logprobs_NA.exp() * given["rewards"]).sum()}
        if stage.beta:
            with torch.no_grad():
                reference_NA = self.learner.reference.logits(scored, given["actions"]).log_softmax(-1)
            if stage.next_token_weight:
                reference_NA = reference_NA.index_select(0, given["deciding"])
            log_ratio_NA = logprobs_NA - reference_NA
            sums["kl"] = (logprobs_NA.exp() * log_ratio_NA).sum()

        if stage.objective == "sft":
            return sums | {"loss": -_at(logprobs_NA, given["taken"]).sum()}
        if stage.objective == "dpo":
            chosen, rejected = _at(log_ratio_NA, given["taken"]).T
            return sums | preference_loss(stage.beta * (chosen - rejected))
        if stage.objective == "exact":
            expected_reward = sums["reward"]
        else:
            actions_NK = _sample(logprobs_NA.detach(), given["draws"])
            right_NK = _at(given["right"], actions_NK).long()
            advantage_NK = given["advantages"][right_NK.sum(1, keepdim=True), right_NK]
            expected_reward = (advantage_NK * _at(logprobs_NA, actions_NK)).mean(1).sum()
        return sums | {"loss": stage.beta * sums.get("kl", 0) - expected_reward}


def _sample(logprobs_NA: Tensor, draws_NK: Tensor) -> Tensor:
    """Does what `pick` does, on the device."""
    import torch

    # A diverged policy must reach the loop's check as a loss, and not fail here as an index.
    probs_NA = logprobs_NA.exp().nan_to_num(1).to(draws_NK.dtype)
    # A GPU has no deterministic cumulative sum.
    cumulative_N1A = torch.stack(list(accumulate(probs_NA.unbind(1))), 1)[:, None]
    return (cumulative_N1A[..., :-1] <= draws_NK[..., None] * cumulative_N1A[..., -1:]).sum(-1)


def _at(values_NA: Tensor, actions_NK: Tensor) -> Tensor:
    """The values of the actions. The gradient of `gather` would be a scatter, which a graph may refuse."""
    import torch

    starts_N1 = torch.arange(0, values_NA.numel(), values_NA.shape[1], device=values_NA.device)[:, None]
    return values_NA.flatten().index_select(0, (starts_N1 + actions_NK).flatten()).view(actions_NK.shape)


class Steering(DeviceLoss):
    """Training on a multi-step world: predicting its tokens under random actions, or RL on whole episodes."""

    stride, exact_shape = 1, True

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

    def given(self, units: Sequence[Unit]) -> dict[str, Any]:
        actions_N, advantage_N = map(np.concatenate, zip(*(unit.data for unit in units), strict=True))
        weights_NA = np.eye(len(self.action_ids))[actions_N] * advantage_N[:, None]
        return {"actions": self.action_ids, "weights": weights_NA.astype(np.float32)}

    def loss_of(self, scored: Scored, given: dict[str, Tensor]) -> dict[str, Tensor]:
        import torch

        logprobs_NA = self.learner.policy.logits(scored, given["actions"]).log_softmax(-1)
        loss = -(given["weights"] * logprobs_NA).sum()
        if not self.stage.beta:
            return {"loss": loss}
        with torch.no_grad():
            reference_NA = self.learner.reference.logits(scored, given["actions"]).log_softmax(-1)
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
        with torch.no_grad(), self.learner.working_weights():
            logits = torch.cat(
                [sampler.logits(part, self.action_ids) for part in sampler.micro_batches(groups)]
            )
        # A diverged policy must reach the loop's check as a loss, and not fail here as an index.
        return logits.softmax(-1).nan_to_num(1).cpu().numpy().astype(float)[copies.ravel()]
