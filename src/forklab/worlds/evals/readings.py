"""What the `fates` eval measures on one model alone. Axes: L blocks, N rows, D width, A actions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import softmax

from forklab.evals.probing import (
    Probe,
    divergence,
    effective_rank,
    encoding,
    exchange,
    fit_probes,
    nonlinear_r_squared,
    total_variation,
)
from forklab.model.scorer import Scorer
from forklab.randomness import derive_seed, stream
from forklab.worlds.evals.base import check_rows, read_model
from forklab.worlds.kernel import PARTS
from forklab.worlds.trial import ProbeSet

_EXCHANGED = 1024  # sequences, at their last decision
_RANDOM_SUBSPACES = 4
_POINTS_SHOWN = 400


@dataclass(frozen=True, eq=False)
class Reading:
    values: dict[str, float]
    logprobs: np.ndarray  # [N, A]
    probes: dict[str, tuple[slice, list[Probe]]]  # by kernel part: the blocks read, and a probe per fold
    shape: tuple[int, ...]  # of the activations
    figures: dict[str, Any]


class Reader:
    def __init__(
        self,
        scorer: Scorer,
        trial: ProbeSet,
        vocabulary: tuple[np.ndarray, int],
        blocks: Literal["all", "best"],
        progress: Callable[[int, int], None],
    ) -> None:
        self.scorer, self.trial, self.vocabulary, self.progress = scorer, trial, vocabulary, progress
        self.actions = vocabulary[0][trial.game.actions]
        self.parts = [part for part in PARTS if part in trial.targets]
        self.together = blocks == "all"
        features = scorer.config.hidden_size * (len(scorer.blocks) if self.together else 1)
        alone = ", or set blocks: best" if self.together else ""
        check_rows(len(trial.folds), features, f"Raise the eval's 'sequences' or 'decisions'{alone}.")
        self.states_LND, self.logprobs_NA = self._run(trial.tokens)

    def features(self, blocks: slice) -> np.ndarray:
        return np.hstack(list(self.states_LND[blocks]))

    @cached_property
    def best(self) -> dict[str, tuple[float, slice]]:
        """For each target, its R² and the blocks that give it."""
        if self.together:
            return {name: (r2, slice(None)) for name, r2 in self._score(slice(None)).items()}
        peaks = {name: int(np.argmax(r2)) for name, r2 in self.by_block.items()}
        return {name: (self.by_block[name][at], slice(at, at + 1)) for name, at in peaks.items()}

    @cached_property
    def by_block(self) -> dict[str, list[float]]:
        scores = [self._score(slice(at, at + 1)) for at in range(len(self.states_LND))]
        return {name: [score[name] for score in scores] for name in self.trial.targets}

    def problem(self, part: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The features, targets and folds that a kernel part is probed with."""
        return self.features(self.best[part][1]), self.trial.targets[part], self.trial.folds

    def reading(self) -> Reading:
        trial, game, policy = self.trial, self.trial.game, np.exp(self.logprobs_NA)
        kernel = np.hstack([trial.targets[part] for part in self.parts])
        share, subspace = encoding(self.states_LND[-1], kernel)
        ranks = [effective_rank(states) for states in self.states_LND]
        values = {"reward": float((policy * game.rewards(trial.beliefs)).sum(1).mean())}
        values |= {f"r2_{name}": self.best[name][0] for name in ("class", *self.parts)}
        values |= {"share": share, "rank": ranks[-1], **self._use(subspace)}
        values |= {f"r2_{part}_nonlinear": nonlinear_r_squared(*self.problem(part)) for part in self.parts}
        probes = {part: (self.best[part][1], fit_probes(*self.problem(part))) for part in self.parts}
        if game.source.actions == "tied":
            with np.errstate(divide="ignore"):
                bayes = np.log(trial.beliefs @ game.world.emissions)
                values["kl_bayes"] = divergence(bayes, self.logprobs_NA)

        shown = np.linspace(0, len(policy) - 1, min(len(policy), _POINTS_SHOWN), dtype=int)
        decoded = trial.decode(self.features(self.best["simplex"][1]))["simplex"]
        true = trial.targets["simplex"]
        points = {"corners": trial.corners, "true": true[shown], "decoded": decoded[shown]}
        simplex = {name: rows.round(3).tolist() for name, rows in points.items()}
        by_block = {f"r2_{name}": self.by_block[name] for name in ("class", *self.parts)}
        figures = {"simplex": simplex, "by_block": by_block | {"rank": ranks}}
        return Reading(values, self.logprobs_NA, probes, self.states_LND.shape, figures)

    def _score(self, blocks: slice) -> dict[str, float]:
        return self.trial.score(self.trial.decode(self.features(blocks)))

    def _use(self, subspace: np.ndarray) -> dict[str, float]:
        """How far the policy moves for a twin's inputs, and for its last-block state within a subspace."""
        trial, game, policy = self.trial, self.trial.game, np.exp(self.logprobs_NA)
        twin_states, twin_logprobs = self._run(trial.twins)
        classes = np.eye(len(game.tied))[game.action_classes]
        membership = game.world.membership
        values = {
            "D": total_variation(policy, np.exp(twin_logprobs)),
            "D_class": total_variation(policy @ classes, np.exp(twin_logprobs) @ classes),
            "twin_gap": total_variation(trial.beliefs @ membership, trial.twin_beliefs @ membership),
        }
        decisions = len(trial.moments)
        last = slice(decisions - 1, decisions * _EXCHANGED, decisions)

        @torch.no_grad()
        def moved(basis: np.ndarray) -> float:
            states = torch.from_numpy(exchange(self.states_LND[-1, last], twin_states[-1, last], basis))
            logits = self.scorer.logits_from(states, self.actions)
            return total_variation(policy[last], softmax(logits.cpu().numpy().astype(float), 1))

        random = np.linalg.qr(stream("subspaces").normal(size=(_RANDOM_SUBSPACES, *subspace.shape)))[0]
        return values | {"D_subspace": moved(subspace), "D_random": float(np.mean([*map(moved, random)]))}

    def _run(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        game = self.trial.game
        inputs, positions = game.inputs(tokens, *self.vocabulary), game.positions[self.trial.moments]
        return read_model(self.scorer, inputs, positions, self.actions, self.progress)


def untrained_copy(scorer: Scorer) -> Scorer:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed("untrained"))
        model = type(scorer.model)(copy.deepcopy(scorer.model.config))
    return Scorer(model, scorer.compute, scorer.fast)
