"""The one training loop. An objective supplies the batches and the loss."""

import math
from collections import Counter
from collections.abc import Container, Generator
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from forklab.errors import NonFiniteLoss
from forklab.model.device import fit_batch
from forklab.study.training import LoopSettings
from forklab.text.examples import prompt_example
from forklab.train.graphs import FixedStep, GraphedSteps, Unread
from forklab.train.learner import Learner
from forklab.train.muon import hidden_matrices
from forklab.train.objective import Objective, StepBatch
from forklab.train.optimiser import Optimiser, learning_rate
from forklab.train.resume import Checkpoints, Log

# The most steps whose results wait on the device. A read makes the host wait until all are done.
_MOST_UNREAD = 32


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
    pauses: Container[int] | None = None,
) -> Generator[Log, None, None]:
    """Yields the log so far: once before the first step that is left, and then after each step.

    A stage that continues another is given its `optimiser`, and its place in a schedule of `horizon` steps.
    Give `pauses` if the batches do not depend on the model. Graphs then run ahead of the log, which is
    yielded only now and then, and always after the numbers of steps in `pauses`.
    """
    learner.compile_for(objective, fit_batch(micro_batch_tokens))
    optimiser = optimiser or new_optimiser(learner, stage)
    log = checkpoints.restore(optimiser.state())
    yield log
    steps, unread = range(len(log), objective.steps), list[Unread]()

    def record(entry: dict[str, Any], lr: float, norm: float) -> None:
        if not (math.isfinite(entry["loss"]) and math.isfinite(norm)):
            raise NonFiniteLoss(f"The loss or its gradient is not finite at step {len(log) + 1}. Lower lr.")
        log.append({"step": len(log) + 1, "lr": lr, "grad_norm": norm} | entry)
        stage.check_log(log)

    def read() -> None:
        for each, (*sums, norm) in zip(unread, graphs.read(unread), strict=True):
            named = dict(zip(each.names, sums, strict=True))
            record(_entry(learner, each.batch, named, each.batch.weight), each.lr, norm)
        unread.clear()

    with closing(GraphedSteps(learner, objective, optimiser, steps, pauses is not None)) as graphs:
        for step in steps:
            lr = learning_rate(stage, first_step + step, horizon or objective.steps)
            batch = graphs.batch(step, fit_batch(micro_batch_tokens))
            if isinstance(batch, FixedStep):
                unread.append(graphs.take(batch, lr))
            else:
                read()
                entry = accumulate(learner, objective, batch, fit_batch(micro_batch_tokens))
                record(entry, lr, norm := optimiser.gradient_norm())
                optimiser.step(lr, norm)
            done, is_last = step + 1, step + 1 == objective.steps
            saves = not is_last and done % objective.stride == 0 and checkpoints.due(done)
            # Weights are handed on or saved only once every step before them is known to be finite.
            if pauses is None or done in pauses or is_last or saves or len(unread) in (0, _MOST_UNREAD):
                read()
                yield log
            if saves:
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
    with learner.working_weights():
        for index in range(passes):
            units = parts[index] if index < len(parts) else []
            compute = partial(objective.loss, units) if units else partial(_no_loss, learner)
            with learner.fitting(units, micro_batch_tokens):
                part_sums = learner.backward(compute, 1 / weight, last=index == passes - 1)
            for name, value in part_sums.items():
                sums[name] = sums[name] + value if name in sums else value

    # The sums are read from the device only here, because each read makes the host wait.
    return _entry(learner, batch, {name: float(value) for name, value in sums.items()}, weight)


def _entry(learner: Learner, batch: StepBatch, sums: dict[str, float], weight: float) -> dict[str, Any]:
    local = {name: value / weight for name, value in sums.items()} | batch.totals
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
