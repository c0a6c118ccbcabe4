"""The fixed sequences on which every model of a world is measured, with their exact beliefs and targets.

A row is one decision of one sequence. A sequence's rows are adjacent, and share a fold.
"""

from dataclasses import dataclass

import numpy as np

from forklab.evals.probing import FOLDS, fit_probes, predict, r_squared
from forklab.randomness import stream
from forklab.worlds.game import Game
from forklab.worlds.kernel import coordinates, nuisance_factor, twins


@dataclass(frozen=True, eq=False)
class ProbeSet:
    game: Game
    moments: np.ndarray  # world tokens read at each decision that is measured
    tokens: np.ndarray
    twins: np.ndarray
    beliefs: np.ndarray  # by row
    twin_beliefs: np.ndarray
    targets: dict[str, np.ndarray]  # `class`, `simplex`, and the kernel parts that the world has
    corners: np.ndarray  # of the polygon that `simplex` lies in
    folds: np.ndarray

    def decode(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Held-out predictions of every target."""
        together = np.hstack(list(self.targets.values()))
        predictions = predict(fit_probes(features, together, self.folds), features, self.folds)
        ends = np.cumsum([target.shape[1] for target in self.targets.values()])
        return dict(zip(self.targets, np.split(predictions, ends[:-1], axis=1), strict=True))

    def score(self, predictions: dict[str, np.ndarray]) -> dict[str, float]:
        return {name: r_squared(self.targets[name], values) for name, values in predictions.items()}

    def last_tokens(self, count: int) -> np.ndarray:
        """The latest tokens at each row, one-hot: what a model with no belief could hold."""
        places = self.moments[:, None] - 1 - np.arange(min(count, self.game.length))
        one_hot = np.eye(self.game.world.tokens)[self.tokens[:, places]] * (places >= 0)[..., None]
        return one_hot.reshape(len(self.folds), -1)


def make_probe_set(game: Game, sequences: int, decisions: int) -> ProbeSet:
    world, moments = game.world, game.moments[-decisions:]
    tokens = world.sample(stream("trial"), sequences, game.length)[0]
    others = twins(world, tokens, moments, stream("twins"))
    beliefs, twin_beliefs = (np.concatenate(world.filter(rows)[:, moments]) for rows in (tokens, others))

    # The simplex plot shows the nuisance's belief if it has three states or more, and else the whole belief.
    size = len(nuisance.classes) if (nuisance := nuisance_factor(world)) else 0
    shown = beliefs.reshape(len(beliefs), -1, size).sum(1) if size > 2 else beliefs
    angles = 2 * np.pi * np.arange(shown.shape[1]) / shown.shape[1]
    corners = np.stack([np.sin(angles), np.cos(angles)], 1)

    targets = coordinates(world, beliefs) | {"simplex": shown @ corners}
    folds = np.repeat(np.arange(sequences) % FOLDS, len(moments))
    return ProbeSet(game, moments, tokens, others, beliefs, twin_beliefs, targets, corners, folds)
