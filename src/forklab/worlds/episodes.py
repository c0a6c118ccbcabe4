"""A multi-step world as a model meets it, and playing its episodes.

The model reads a start token and then, once per decision, some world tokens, a query and the action that was
taken. Axes: B episodes, H decisions, P tokens before a decision, S states, A actions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from forklab.worlds.catalog import parse_steered
from forklab.worlds.game import GameSettings, alphabet_of
from forklab.worlds.steering import SteeredWorld
from forklab.worlds.world import pick

# From the symbols read so far [B, ...], the beliefs [B, S] and the decisions left, each action's probability.
Actor = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


@dataclass(frozen=True, eq=False)
class Played:
    symbols: np.ndarray  # [B, ...]: places in the alphabet, up to the last decision and without the start
    actions: np.ndarray  # [B, H]
    beliefs: np.ndarray  # [B, H, S], before each action
    rewards: np.ndarray  # [B, H], had the episode ended with that action
    expected: np.ndarray  # [B]: the last reward, averaged over the states that the history allows


@dataclass(frozen=True, eq=False)
class SteeredGame:
    source: GameSettings  # with the world's definition in place of its name

    @cached_property
    def world(self) -> SteeredWorld:
        return parse_steered(self.source.world)

    @cached_property
    def alphabet(self) -> list[str]:
        return alphabet_of(self.source, self.world.process.tokens, len(self.world.moves))

    @cached_property
    def actions(self) -> np.ndarray:
        """Places in the alphabet."""
        return self.world.process.tokens + 1 + np.arange(len(self.world.moves))

    @cached_property
    def positions(self) -> np.ndarray:
        """The input position of each decision."""
        return (self.source.spacing + self.source.query + 1) * np.arange(1, self.source.decisions + 1) - 1

    def draws(self, rng: np.random.Generator, episodes: int, decisions: int) -> np.ndarray:
        """Uniform draws [B, H, P + 2]: for the first state, for each token and for each move."""
        return rng.random((episodes, decisions, self.source.spacing + 2))

    def play(self, actor: Actor, draws: np.ndarray, choices_BH: np.ndarray) -> Played:
        """`choices` are the uniform draws that pick the actions, so that episodes can share their `draws`."""
        world, process = self.world, self.world.process
        (episodes, decisions), size = choices_BH.shape, len(world.rewards)
        steps = process.transitions.transpose(1, 0, 2).reshape(size, -1).cumsum(1)
        state, belief = pick(process.start.cumsum(), draws[:, 0, 0]), np.tile(process.start, (episodes, 1))
        read, actions, beliefs, rewards = [], [], [], []
        for decision in range(decisions):
            for draws_B in draws[:, decision, 1:-1].T:
                token, state = np.divmod(pick(steps[state], draws_B), size)
                belief = _updated(belief, process.transitions, token)
                read.append(token)
            read += [np.full(episodes, process.tokens)] * self.source.query
            probs_BA = actor(np.stack(read, 1), belief, decisions - decision)
            action = pick(probs_BA.cumsum(1), choices_BH[:, decision])
            state = pick(world.moves[action, state].cumsum(1), draws[:, decision, -1])
            read.append(self.actions[action])
            actions.append(action)
            beliefs.append(belief)
            rewards.append(world.rewards[state])
            belief = _updated(belief, world.moves, action)
        stacked = (np.stack(rows, 1) for rows in (read[:-1], actions, beliefs, rewards))
        return Played(*stacked, expected=belief @ world.rewards)  # type: ignore[misc]

    def at_random(self, symbols: np.ndarray, beliefs: np.ndarray, left: int) -> np.ndarray:
        return np.full((len(beliefs), len(self.actions)), 1 / len(self.actions))

    def planner(self, horizon: int) -> Actor:
        """Starts the best plan of at most `horizon` actions at each decision. Ties are broken at random."""

        def act(_symbols: np.ndarray, beliefs: np.ndarray, left: int) -> np.ndarray:
            return best_actions(self.world.plan_values(beliefs, self.source.spacing, min(horizon, left)))

        return act


def best_actions(values_BA: np.ndarray) -> np.ndarray:
    best = values_BA >= values_BA.max(1, keepdims=True) - 1e-12
    return best / best.sum(1, keepdims=True)


def token_ids(symbols: np.ndarray, ids: np.ndarray, start: int) -> np.ndarray:
    """What the model reads, given the token id of each symbol of the alphabet."""
    return np.hstack([np.full((len(symbols), 1), start), ids[symbols]])


def _updated(beliefs_BS: np.ndarray, matrices: np.ndarray, which_B: np.ndarray) -> np.ndarray:
    joint = np.empty_like(beliefs_BS)
    for number in np.unique(which_B):
        joint[which_B == number] = beliefs_BS[which_B == number] @ matrices[number]
    return joint / joint.sum(1, keepdims=True)
