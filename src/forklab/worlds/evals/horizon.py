"""What a model holds of the beliefs that matter now, only later or never in a multi-step world.

Axes: N episodes, S states, A actions.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from forklab.errors import InputError
from forklab.evals.items import EvalContext, Item, Measurement, Sources
from forklab.evals.probing import FOLDS, encoding, fit_probes, predict, r_squared, ratio
from forklab.randomness import stream
from forklab.study.evals import Direction
from forklab.study.spec import Count
from forklab.worlds.episodes import Actor, SteeredGame, best_actions, token_ids
from forklab.worlds.evals.base import (
    LEAST_R2,
    LEAST_SHARE,
    WorldEval,
    check_rows,
    read_model,
    whole,
    world_item,
)
from forklab.worlds.source import WorldSource
from forklab.worlds.world import RANK_TOLERANCE

if TYPE_CHECKING:
    from forklab.model.scorer import Scorer

_METRICS = (
    r"reward(_planner|_myopic)?|foresight(_blind)?"
    r"|(R|A|share)_(now|later|never)|r2_(now|later|never)(_untrained)?"
)
_MOST_PLANS = 10_000


class HorizonEval(WorldEval):
    """What became of the beliefs that matter now, only later or never in a multi-step world."""

    kind: Literal["horizon"]
    horizon: Annotated[Count, Field(ge=2)] = 2
    """Probes read the decision that has so many actions left, its own included."""

    def has_metric(self, name: str) -> bool:
        return bool(re.fullmatch(_METRICS, name))

    def usual_direction(self, metric: str) -> Direction | None:
        return "higher" if metric in ("reward", "foresight") else None

    def prepare(self, sources: Sources) -> list[Item]:
        source = self.world_source(sources)
        if not source.is_steered():
            raise InputError(f"'{self.data}' is a world with no 'moves'. Measure it with 'kind: fates'.")
        if self.horizon > source.decisions:
            raise InputError(
                f"its horizon is {self.horizon}, and an episode has {source.decisions}. Lower it."
            )
        if len(SteeredGame(source).actions) ** self.horizon > _MOST_PLANS:
            raise InputError(f"a horizon of {self.horizon} gives over {_MOST_PLANS:,} plans. Lower it.")
        return [world_item(source)]

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        from forklab.worlds.evals.readings import untrained_copy

        histories = make_histories(json.dumps(items[0].content), self.sequences, self.horizon)
        game, path = histories.game, ctx.references[self.reference]
        ids, start = self.vocabulary(game.alphabet, ctx)

        def read(scorer: "Scorer", symbols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs, last = token_ids(symbols, ids, start), np.array([symbols.shape[1]])
            states, logprobs = read_model(scorer, inputs, last, ids[game.actions], ctx.progress)
            return states, np.exp(logprobs)

        def read_reference() -> list[dict[str, float]]:
            reference = ctx.load(path)
            return [
                histories.held(read(one, histories.symbols)[0])
                for one in (reference, untrained_copy(reference))
            ]

        before, untrained = self.of_reference(items, ctx, read_reference)
        states, policy = read(ctx.scorer, histories.symbols)
        own = before if ctx.path == path else histories.held(states)
        values: dict[str, float | None] = {
            "reward": histories.reward(lambda symbols, *_: read(ctx.scorer, symbols)[1]),
            "reward_planner": histories.reward(game.planner(int(math.log(_MOST_PLANS, len(game.actions))))),
            "reward_myopic": histories.reward(game.planner(1)),
            "foresight": histories.foresight(policy),
            "foresight_blind": histories.foresight(histories.blind),
        }
        for time in histories.targets:
            values[f"R_{time}"] = ratio(own[f"r2_{time}"], before[f"r2_{time}"], LEAST_R2)
            values[f"A_{time}"] = ratio(own[f"share_{time}"], before[f"share_{time}"], LEAST_SHARE)
            values[f"r2_{time}_untrained"] = untrained[f"r2_{time}"]
        return whole(values | own, is_reference=ctx.path == path)


@dataclass(frozen=True, eq=False)
class Histories:
    """The histories that every model is probed on. Their actions are random, so no policy shapes them."""

    game: SteeredGame
    symbols: np.ndarray
    targets: dict[str, np.ndarray]  # by time, for the parts that vary
    values_NA: np.ndarray  # of the best plan that starts with each action
    blind: np.ndarray  # [N, A]: the choice of a planner that lacks the part that matters later

    def held(self, states_LND: np.ndarray) -> dict[str, float]:
        features, folds = np.hstack(list(states_LND)), np.arange(len(self.symbols)) % FOLDS
        check_rows(len(folds), features.shape[1], "Raise the eval's 'sequences'.")
        values = {}
        for time, target in self.targets.items():
            predicted = predict(fit_probes(features, target, folds), features, folds)
            values[f"r2_{time}"] = r_squared(target, predicted)
            values[f"share_{time}"] = encoding(states_LND[-1], target)[0]
        return values

    def foresight(self, policy_NA: np.ndarray) -> float | None:
        """The value of the policy's action, from 0 for a random action to 1 for the best plan's."""
        gains = self.values_NA - self.values_NA.mean(1, keepdims=True)
        return ratio(float((policy_NA * gains).sum(1).mean()), float(gains.max(1).mean()), RANK_TOLERANCE)

    def reward(self, actor: Actor) -> float:
        shape = len(self.symbols), self.game.source.decisions
        draws = self.game.draws(stream("episodes"), *shape)
        return float(self.game.play(actor, draws, stream("choices").random(shape)).expected.mean())


@lru_cache(maxsize=4)
def make_histories(source: str, sequences: int, horizon: int) -> Histories:
    game = SteeredGame(WorldSource.model_validate_json(source))
    world, spacing, rng = game.world, game.source.spacing, stream("trial")
    shape = sequences, game.source.decisions - horizon + 1
    played = game.play(game.at_random, game.draws(rng, *shape), rng.random(shape))
    beliefs, targets = played.beliefs[:, -1], dict[str, np.ndarray]()
    for time, coordinates in world.parts(spacing, horizon).items():
        # A model that kept only the more urgent parts must not seem to have kept this one.
        part = beliefs @ coordinates - _predicted(beliefs @ coordinates, list(targets.values()))
        if part.var(0).sum() > RANK_TOLERANCE:
            targets[time] = part
    guessed = _predicted(beliefs, [target for time, target in targets.items() if time != "later"])
    blind = best_actions(world.plan_values(guessed, spacing, horizon))
    return Histories(game, played.symbols, targets, world.plan_values(beliefs, spacing, horizon), blind)


def _predicted(targets: np.ndarray, known: list[np.ndarray]) -> np.ndarray:
    features = np.hstack([np.ones((len(targets), 1)), *known])
    return features @ np.linalg.lstsq(features, targets, rcond=RANK_TOLERANCE)[0]
