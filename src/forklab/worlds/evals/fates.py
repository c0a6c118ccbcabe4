"""What a model still holds (R), uses (U) and gives room to (A) of the beliefs that a reward ignores.

A metric that the world or the action design does not define is left out. A ratio to a reference that has
next to none of the quantity is unknown.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from forklab.evals.items import EvalContext, Item, Measurement
from forklab.evals.probing import divergence, nonlinear_r_squared, odds_slope, predict, r_squared, ratio
from forklab.study.spec import Count
from forklab.worlds.evals.base import LEAST_R2, LEAST_SHARE, LEAST_USE, OneStepEval, whole
from forklab.worlds.kernel import anchored_optimum
from forklab.worlds.trial import ProbeSet

if TYPE_CHECKING:
    from forklab.worlds.evals.readings import Reading

# Each ratio, what it is a ratio of, and the least of that which the reference must have.
_RATIOS = {
    "R_vis": ("r2_vis", LEAST_R2),
    "R_inv": ("r2_inv", LEAST_R2),
    "U": ("D", LEAST_USE),
    "U_subspace": ("D_subspace", 1e-4),
    "A": ("share", LEAST_SHARE),
    "rank_ratio": ("rank", 1.0),
}
_FATES_METRICS = (
    r"reward(_gain)?|R_(vis|inv)|r2_class|r2_(vis|inv)(_frozen|_last_tokens|(_untrained)?(_nonlinear)?)"
    r"|U(_subspace)?|D(_class|_subspace|_random)?|twin_gap|A|share|rank(_ratio)?|gamma|kl_(optimum|bayes)"
)


class FatesEval(OneStepEval):
    """What became of the beliefs that a world's reward ignores."""

    kind: Literal["fates"]
    blocks: Literal["all", "best"] = "all"
    """R probes all blocks side by side or, for a model too large for that, the best single one."""
    last_tokens: Count = 8
    """How many tokens the baseline probe with no model sees."""

    def has_metric(self, name: str) -> bool:
        parts = name.split(" - ", 1)  # A contrast may subtract one metric from another.
        return len(set(parts)) == len(parts) and all(re.fullmatch(_FATES_METRICS, part) for part in parts)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        from forklab.worlds.evals.readings import Reader

        trial, path = self.trial(items), ctx.references[self.reference]
        vocabulary = self.vocabulary(trial.game.alphabet, ctx)
        reference = self.of_reference(items, ctx, lambda: _read_reference(self, trial, vocabulary, ctx))

        reading = before = reference.reading
        frozen = {f"r2_{part}_frozen": before.values[f"r2_{part}"] for part in before.probes}
        if ctx.path != path:
            reader = Reader(ctx.scorer, trial, vocabulary, self.blocks, ctx.progress)
            reading = reader.reading()
            frozen = {}
            for part, (at, probes) in before.probes.items() if reading.shape == before.shape else ():
                predicted = predict(probes, reader.features(at), trial.folds)
                frozen[f"r2_{part}_frozen"] = r_squared(trial.targets[part], predicted)
        ratios = compare(trial, reading, before, _anchor(ctx, path))
        values = ratios | reading.values | frozen | reference.baselines
        return whole(values, **reading.figures, is_reference=ctx.path == path)


@dataclass(frozen=True)
class _Reference:
    reading: "Reading"
    baselines: dict[str, float]


def compare(trial: ProbeSet, own: "Reading", before: "Reading", beta: float) -> dict[str, float | None]:
    game = trial.game
    tied = game.has_ties
    values = {
        name: ratio(own.values[of], before.values[of], least)
        for name, (of, least) in _RATIOS.items()
        if of in own.values and (tied or not name.startswith("U"))
    }
    if tied:
        likeliest = (trial.beliefs @ game.world.membership).argmax(1)
        values["gamma"] = odds_slope(own.logprobs, before.logprobs, likeliest, game.tied)
    if beta:
        optimum = anchored_optimum(before.logprobs, game.rewards(trial.beliefs), beta)
        values["kl_optimum"] = divergence(own.logprobs, optimum)
    return values | {"reward_gain": own.values["reward"] - before.values["reward"]}


def _anchor(ctx: EvalContext, reference: Path) -> float:
    """The weight of the KL to the reference in the RL that made this checkpoint, or 0."""
    stage = dict(ctx.made_by or {})
    anchored = stage.get("kind") == "world" and stage["objective"] != "dpo" and ctx.parent == reference
    return stage["beta"] if anchored else 0.0


def _read_reference(
    spec: FatesEval, trial: ProbeSet, vocabulary: tuple[np.ndarray, int], ctx: EvalContext
) -> _Reference:
    from forklab.worlds.evals.readings import Reader, untrained_copy

    path = ctx.references[spec.reference]
    scorer = ctx.load(path)
    reading = Reader(scorer, trial, vocabulary, spec.blocks, ctx.progress).reading()
    untrained = Reader(untrained_copy(scorer), trial, vocabulary, spec.blocks, ctx.progress)
    recent = trial.score(trial.decode(trial.last_tokens(spec.last_tokens)))
    baselines = {}
    for part in reading.probes:
        baselines[f"r2_{part}_untrained"] = untrained.best[part][0]
        baselines[f"r2_{part}_untrained_nonlinear"] = nonlinear_r_squared(*untrained.problem(part))
        baselines[f"r2_{part}_last_tokens"] = recent[part]
    return _Reference(reading, baselines)
