"""What a policy earns in a world, and how it splits a class between tied actions. It fits no probe."""

from typing import ClassVar, Literal

import numpy as np

from forklab.evals.items import EvalContext, Item, Measurement
from forklab.evals.probing import odds_size, odds_slope, ratio
from forklab.study.evals import Direction
from forklab.worlds.evals.base import OneStepEval, read_model, whole


class PolicyEval(OneStepEval):
    """A policy's reward and log-odds in a world. It is cheap enough to draw a learning curve."""

    needs_kernel: ClassVar[bool] = False

    kind: Literal["policy"]

    def has_metric(self, name: str) -> bool:
        return name in ("reward", "reward_best", "gamma", "amplification")

    def usual_direction(self, metric: str) -> Direction | None:
        return "higher" if metric == "reward" else None

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        trial, path = self.trial(items), ctx.references[self.reference]
        game, rewards = trial.game, trial.game.rewards(trial.beliefs)
        ids, start = self.vocabulary(game.alphabet, ctx)
        question = game.inputs(trial.tokens, ids, start), game.positions[trial.moments], ids[game.actions]
        own = read_model(ctx.scorer, *question, ctx.progress)[1]
        values: dict[str, float | None] = {
            "reward": float((np.exp(own) * rewards).sum(1).mean()),
            "reward_best": float(rewards.max(1).mean()),
        }
        if game.has_ties:
            before = own
            if ctx.path != path:
                before = self.of_reference(
                    items, ctx, lambda: read_model(ctx.load(path), *question, ctx.progress)[1]
                )
            likeliest = (trial.beliefs @ game.world.membership).argmax(1)
            sizes = (odds_size(logprobs, likeliest, game.tied) for logprobs in (own, before))
            values["gamma"] = odds_slope(own, before, likeliest, game.tied)
            values["amplification"] = ratio(next(sizes), next(sizes), 1e-3)
        return whole(values, is_reference=ctx.path == path)
