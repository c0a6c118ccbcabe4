"""The one training loop. An objective supplies the batches and the loss."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from forklab.errors import NonFiniteLoss
from forklab.model.device import fit_batch
from forklab.study.training import LoopSettings
from forklab.text.examples import prompt_example
from forklab.train.learner import Learner
from forklab.train.muon import hidden_matrices
from forklab.train.objective import Objective, StepBatch
from forklab.train.optimiser import Optimiser, learning_rate
from forklab.train.resume import Checkpoints, Log


def new_optimiser(learner: Learner, stage: LoopSettings) -> Optimiser:
    return Optimiser(learner.weights(), stage, hidden_matrices(learner.policy))


def train(
    learner: Learner,
    objective: Objective,
    stage: LoopSettings,
    micro_batch_tokens: int,
    checkpoints: Checkpoints,
    optimiser: Optimiser | None = None,
    first_step: int = 0,
    horizon: int | None = None,
) -> Iterator[Log]:
    """Yields the log so far: once before the first step that is left, and then after each step.

    A stage that continues another is given its `optimiser`, and its place in a schedule of `horizon` steps.
    """
    learner.compile_for(objective, fit_batch(micro_batch_tokens))
    optimiser = optimiser or new_optimiser(learner, stage)
    log = checkpoints.restore(optimiser.state())
    yield log
    for step in range(len(log), objective.steps):
        entry = accumulate(learner, objective, objective.batch(step), fit_batch(micro_batch_tokens))
        norm, lr = (
            optimiser.gradient_norm(),
            learning_rate(stage, first_step + step, horizon or objective.steps),
        )
        if not (math.isfinite(entry["loss"]) and math.isfinite(norm)):
            raise NonFiniteLoss(f"The loss or its gradient is not finite at step {step + 1}. Lower lr.")
        optimiser.step(lr, norm)
        log.append({"step": step + 1, "lr": lr, "grad_norm": norm} | entry)
        stage.check_log(log)
        yield log
        if step + 1 < objective.steps and (step + 1) % objective.stride == 0 and checkpoints.due(step + 1):
            checkpoints.save(optimiser.state(), log)


def accumulate(
    learner: Learner, objective: Objective, batch: StepBatch, micro_batch_tokens: int
) -> dict[str, Any]:
    """Leave the whole step's gradient on the weights, and return what to log of it."""
    parts = learner.split(batch.units, micro_batch_tokens)
    weights, counts = zip(*learner.ranks.gather((batch.weight, len(parts))), strict=True)
    weight, passes = sum(weights), max(1, *counts)

    # All ranks must make the same number of backward passes, so one with fewer micro-batches adds empty ones.
    sums: dict[str, Tensor] = {}
    for index in range(passes):
        units = parts[index] if index < len(parts) else []
        compute = partial(objective.loss, units) if units else partial(_no_loss, learner)
        with learner.fitting(units, micro_batch_tokens):
            part_sums = learner.backward(compute, 1 / weight, last=index == passes - 1)
        for name, value in part_sums.items():
            sums[name] = sums[name] + value if name in sums else value

    # The sums are read from the device only here, because each read makes the host wait.
    local = {name: float(value) / weight for name, value in sums.items()} | batch.totals
    totals: Counter[str] = Counter()
    averages: dict[str, list[float]] = {}
    for rank_totals, rank_averages in learner.ranks.gather((local, batch.averages)):
        totals.update(rank_totals)
        for name, values in rank_averages.items():
            averages.setdefault(name, []).extend(values)
    means = {name: fmean(values) for name, values in averages.items() if values}
    return {**totals, **means, "rows": batch.rows}


def _no_loss(learner: Learner) -> dict[str, Tensor]:
    return {"loss": 0 * learner.policy.cross_entropy([[prompt_example([0])]])}
