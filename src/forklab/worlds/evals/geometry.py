"""Where a model changed: whether the belief's subspace turned, and whether its body or its head reroutes.

Axes: N rows, D width, A actions.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from forklab.errors import InputError
from forklab.evals.items import EvalContext, Item, Measurement
from forklab.evals.probing import divergence, mean_angle, ratio, subspaces, total_variation
from forklab.worlds.evals.base import LEAST_USE, OneStepEval, read_model, whole
from forklab.worlds.kernel import PARTS
from forklab.worlds.trial import ProbeSet

if TYPE_CHECKING:
    from forklab.model.scorer import Scorer

_METRICS = (
    *(f"rotation{ending}" for ending in ("", "_vis", "_inv", "_class", "_noise")),
    *("U", "U_old_head", "U_new_head", "U_next", "kl_next"),
)
_ROWS_AT_ONCE = 1024


class GeometryEval(OneStepEval):
    """How far the belief's subspace has turned, and the policy's head against the next-token head."""

    metric: ClassVar[str] = "rotation"

    kind: Literal["geometry"]

    def has_metric(self, name: str) -> bool:
        return name in _METRICS

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        trial, path = self.trial(items), ctx.references[self.reference]
        game, vocabulary = trial.game, self.vocabulary(trial.game.alphabet, ctx)
        reference = ctx.scorer if ctx.path == path else ctx.load(path)
        old = self.of_reference(items, ctx, lambda: _read(reference, trial, vocabulary, ctx))
        new = old if ctx.path == path else _read(ctx.scorer, trial, vocabulary, ctx)
        if new.states.shape != old.states.shape:
            raise InputError(f"this model and '{self.reference}' differ in width. Name another reference.")
        values = rotations(new.states, old.states, trial)
        if game.has_ties:
            pairs = {"U": (new, ctx.scorer), "U_old_head": (new, reference), "U_new_head": (old, ctx.scorer)}
            actions = vocabulary[0][game.actions]
            before = _use(old, reference, actions)
            for name, (body, head) in pairs.items():
                values[name] = ratio(_use(body, head, actions), before, LEAST_USE)
        if new.next_tokens and old.next_tokens:
            moved = [total_variation(*np.exp(pair)) for pair in (new.next_tokens, old.next_tokens)]
            values["U_next"] = ratio(moved[0], moved[1], LEAST_USE)
            with np.errstate(divide="ignore"):
                bayes = np.log(game.world.filter(trial.tokens)[:, -2] @ game.world.emissions)
                values["kl_next"] = divergence(bayes, new.next_tokens[0])
        return whole(values, is_reference=ctx.path == path)


@dataclass(frozen=True, eq=False)
class _Body:
    states: np.ndarray  # [N, D], of the last block
    twin_states: np.ndarray
    next_tokens: tuple[np.ndarray, ...]  # log-probabilities for sequences and twins, where no decision falls


def rotations(states_ND: np.ndarray, reference_ND: np.ndarray, trial: ProbeSet) -> dict[str, float | None]:
    """Mean principal angles, in degrees, between the subspaces that encode a target in the two models."""
    targets = {name: trial.targets[name] for name in ("class", *PARTS) if name in trial.targets}

    def fitted(states: np.ndarray, rows: np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
        found = subspaces(states[rows], {name: target[rows] for name, target in targets.items()})
        kernel = np.hstack([found[part] for part in PARTS if part in found])
        return {f"rotation_{name}": basis for name, basis in found.items()} | {"rotation": kernel}

    own, before = fitted(states_ND), fitted(reference_ND)
    # A part that has shrunk is fitted badly, and the error of that fit would pass for a rotation.
    odd = np.arange(len(states_ND)) // len(trial.moments) % 2 == 1
    noise = mean_angle(fitted(states_ND, odd)["rotation"], fitted(states_ND, ~odd)["rotation"])
    return {name: mean_angle(own[name], before[name]) for name in own} | {"rotation_noise": noise}


def _read(scorer: "Scorer", trial: ProbeSet, vocabulary: tuple[np.ndarray, int], ctx: EvalContext) -> _Body:
    game = trial.game
    # With a spacing of 1, every position at which a next token was learnt is a decision.
    between = game.source.spacing > 1
    positions = game.positions[[*trial.moments, *[game.length - 1] * between]]
    states, next_tokens = [], []
    for tokens in (trial.tokens, trial.twins):
        inputs, symbols = game.inputs(tokens, *vocabulary), vocabulary[0][: game.world.tokens]
        blocks, logprobs = read_model(scorer, inputs, positions, symbols, ctx.progress)
        states.append(blocks[-1][np.arange(len(logprobs)) % len(positions) < len(trial.moments)])
        next_tokens += [logprobs[len(positions) - 1 :: len(positions)]] * between
    return _Body(states[0], states[1], tuple(next_tokens))


def _use(body: _Body, head: "Scorer", actions: np.ndarray) -> float:
    """D for one model's last states, read through another's final norm and head."""
    import torch

    @torch.no_grad()
    def policy(states_ND: np.ndarray) -> np.ndarray:
        parts = torch.from_numpy(states_ND).split(_ROWS_AT_ONCE)
        logits = torch.cat([head.logits_from(part, actions) for part in parts])
        return logits.cpu().double().softmax(1).numpy()

    return total_variation(policy(body.states), policy(body.twin_states))
