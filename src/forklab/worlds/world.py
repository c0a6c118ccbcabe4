"""A hidden Markov process whose states fall into task classes: its sampler, Bayes filter and loss.

Axes: B sequences, L tokens in a sequence, X tokens of the world, S states, C classes.
Beliefs are row vectors over the state after the last token. Logarithms are natural.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from forklab.errors import InputError

RANK_TOLERANCE = 1e-9
_MAX_SEQUENCES = 300_000


@dataclass(frozen=True, eq=False)
class World:
    transitions: np.ndarray  # [x, s, r] = P(token x and next state r | state s)
    classes: np.ndarray  # of each state, numbered from 0
    given_token_classes: np.ndarray | None = None

    @property
    def tokens(self) -> int:
        return len(self.transitions)

    @cached_property
    def membership(self) -> np.ndarray:
        """[S, C]. A belief times this is its class marginal."""
        return np.eye(self.classes.max() + 1)[self.classes]

    @cached_property
    def emissions(self) -> np.ndarray:
        """[S, X]. A belief times this is the distribution of the next token."""
        return self.transitions.sum(2).T

    @cached_property
    def start(self) -> np.ndarray:
        """The stationary distribution. If there are several, the one that a uniform start settles into."""
        left, values, right = np.linalg.svd(self.transitions.sum(0) - np.eye(len(self.classes)))
        null = values < RANK_TOLERANCE
        stationary, basins = left[:, null].T, right[null].T
        probs = basins.mean(0) @ np.linalg.solve(stationary @ basins, stationary)
        probs[probs < 1e-14] = 0  # A transient state must stay impossible.
        return probs / probs.sum()

    @cached_property
    def token_classes(self) -> np.ndarray:
        """The class that each token answers for: unless given, the likeliest one after that token alone."""
        if self.given_token_classes is not None:
            return self.given_token_classes
        return (self.start @ self.transitions @ self.membership).round(12).argmax(1)

    def sample(self, rng: np.random.Generator, sequences: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, and the state after each: both [B, L]."""
        size = len(self.classes)
        moves = self.transitions.transpose(1, 0, 2).reshape(size, -1).cumsum(1)
        draws = rng.random((length + 1, sequences))
        tokens, states = np.empty((2, sequences, length), dtype=np.int64)
        state = pick(self.start.cumsum(), draws[0])
        for position in range(length):
            tokens[:, position], state = np.divmod(pick(moves[state], draws[position + 1]), size)
            states[:, position] = state
        return tokens, states

    def filter(self, tokens_BL: np.ndarray) -> np.ndarray:
        """[B, L + 1, S]: the belief before any token, and after each."""
        beliefs = [np.tile(self.start, (len(tokens_BL), 1))]
        for position, column in enumerate(tokens_BL.T):
            joint = (beliefs[-1][:, None] @ self.transitions[column])[:, 0]
            evidence = joint.sum(1, keepdims=True)
            if not evidence.all():
                raise InputError(
                    f"the history is impossible in this world: token {column[evidence.argmin()]} at place "
                    f"{position + 1} has probability 0 after those before it."
                )
            beliefs.append(joint / evidence)
        return np.stack(beliefs, 1)

    def belief(self, history: Sequence[int]) -> np.ndarray:
        if unknown := [token for token in history if not 0 <= token < self.tokens]:
            raise InputError(f"there is no token {unknown[0]}; this world has 0 to {self.tokens - 1}.")
        return self.filter(np.array([history], dtype=np.int64))[0, -1]

    def bayes_losses(self, length: int, start: np.ndarray | None = None) -> list[float]:
        """The exact predictor's expected loss on each of the first tokens, over all possible sequences."""
        joint, losses = (self.start[None] if start is None else start), list[float]()
        for position in range(length):
            if position:
                joint = (joint @ self.transitions).reshape(-1, len(self.classes))
            sequence_probs = joint @ self.emissions
            losses.append(_entropy(sequence_probs) - _entropy(sequence_probs.sum(1)))
        return losses

    def entropy_rate(self) -> tuple[float, float]:
        """Bounds on the Bayes loss of a late token: with and without knowing the first state."""
        size = len(self.classes)
        length = 1 + min(12, int(np.log(max(1, _MAX_SEQUENCES / size)) / np.log(max(2, self.tokens))))
        return self.bayes_losses(length, np.diag(self.start))[-1], self.bayes_losses(length)[-1]


def pick(cumulative: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Inverts cumulative probabilities on the last axis at uniform draws. Never picks a probability of 0."""
    return (cumulative <= draws[..., None] * cumulative[..., -1:]).sum(-1)


def product(task: np.ndarray, nuisance: np.ndarray) -> np.ndarray:
    """Two independent processes as one: state (c, n) is c * N + n, and token (y, z) is y * Z + z."""
    return np.array([np.kron(first, second) for first in task for second in nuisance])


def _entropy(probs: np.ndarray) -> float:
    positive = probs[probs > 0]
    return float(-(positive * np.log(positive)).sum())
