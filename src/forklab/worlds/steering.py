"""A world whose hidden state the actions change, with a reward after the last: its kernels and its plans.

Between two actions the world emits `spacing` tokens. A *plan* is a fixed sequence of actions, and a
*policy* may also react to those tokens. What either earns is linear in the belief, so it has a value for each
state, and a change of belief is reward-null if it is orthogonal to all those values.

Axes: N rows, S states, A actions, K directions.
"""

from dataclasses import dataclass

import numpy as np

from forklab.worlds.world import RANK_TOLERANCE, World

# When a part of the belief matters: to the next action if it were the last, only to longer plans, or to none.
TIMES = ("now", "later", "never")


@dataclass(frozen=True, eq=False)
class SteeredWorld:
    process: World  # what happens between actions; it has one class
    moves: np.ndarray  # [a, s, r] = P(next state r | state s, action a)
    rewards: np.ndarray  # of ending in each state
    factors: tuple[int, ...] = ()  # the sizes of the variables that make up a state, the slowest first

    def plan_span(self, spacing: int, horizon: int) -> np.ndarray:
        """A basis [S, K] of the values of all plans with `horizon` actions, and of a constant."""
        span = _span(np.ones((len(self.rewards), 1)), (self.moves @ self.rewards).T / self._scale)
        for _ in range(horizon - 1):
            span = _span(*(self._leap(spacing) @ span))
        return span

    def policy_span(self, spacing: int, horizon: int) -> np.ndarray:
        """The same for all policies, of which there are doubly exponentially many.

        Their values are one policy's plus a space of differences. A policy chooses its continuation freely
        after each run of tokens, so each token's matrix carries the differences back on its own.
        """
        values_AS = self.moves @ self.rewards
        differences = _span((values_AS - values_AS[0]).T / self._scale)
        for _ in range(horizon - 1):
            for _ in range(spacing):
                differences = _span(*(self.process.transitions @ differences))
            values_AS = self._leap(spacing) @ values_AS[0]
            differences = _span((values_AS - values_AS[0]).T / self._scale, *(self.moves @ differences))
        return _span(np.ones((len(self.rewards), 1)), values_AS[:1].T / self._scale, differences)

    def kernel_dimensions(self, spacing: int, horizon: int) -> dict[str, int]:
        spans = {"plans": self.plan_span(spacing, horizon), "policies": self.policy_span(spacing, horizon)}
        return {name: len(span) - span.shape[1] for name, span in spans.items()}

    def plan_values(self, beliefs_NS: np.ndarray, spacing: int, horizon: int) -> np.ndarray:
        """[N, A]: what the best plan that starts with each action earns."""
        values_ASK = (self.moves @ self.rewards)[..., None]
        for _ in range(horizon - 1):
            values_ASK = self._leap(spacing) @ np.hstack(list(values_ASK))
        return np.stack([(beliefs_NS @ values).max(1) for values in values_ASK], 1)

    def factor_times(self, spacing: int, horizon: int) -> list[str]:
        """When each factor matters: it does if some plan's value changes with that factor alone."""
        spans = [self.plan_span(spacing, steps).reshape(*self.factors, -1) for steps in (1, horizon)]
        read = [[np.ptp(span, axis).max() > 1e-7 for span in spans] for axis in range(len(self.factors))]
        return [TIMES[[*flags, True].index(True)] for flags in read]

    def parts(self, spacing: int, horizon: int) -> dict[str, np.ndarray]:
        """For each time, a matrix [S, K] that turns beliefs into its coordinates.

        They are the marginals of its factors or, if the world names none, orthogonal parts of the belief.
        """
        if not self.factors:
            now = self.plan_span(spacing, 1)
            later = _span(_without(self.plan_span(spacing, horizon), now))
            never = _span(_without(np.eye(len(now)), np.hstack([now, later])))
            return dict(zip(TIMES, (now, later, never), strict=True))
        levels = np.unravel_index(np.arange(len(self.rewards)), self.factors)
        parts = {time: np.empty((len(self.rewards), 0)) for time in TIMES}
        for time, size, level in zip(self.factor_times(spacing, horizon), self.factors, levels, strict=True):
            parts[time] = np.hstack([parts[time], np.eye(size)[level]])
        return parts

    @property
    def _scale(self) -> float:
        return float(np.ptp(self.rewards))

    def _leap(self, spacing: int) -> np.ndarray:
        """[A, S, S]: from one decision to the next, whatever the tokens between."""
        return self.moves @ np.linalg.matrix_power(self.process.transitions.sum(0), spacing)


def _span(*columns: np.ndarray) -> np.ndarray:
    left, values, _ = np.linalg.svd(np.hstack(columns), full_matrices=False)
    return left[:, values > RANK_TOLERANCE]


def _without(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return columns - basis @ (basis.T @ columns)
