"""The schedule and the data order of a stage that goes on where earlier ones stopped.

Both follow from the earlier stages' settings, so neither needs anything stored.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from forklab.data.continuation import DataPosition
from forklab.data.schedule import Datasets, RngKey
from forklab.train.first_rows import PreviewInputs
from forklab.train.objective import Objective, StepBatch
from forklab.train.stage import TrainedStage, TrainingSetup


@dataclass(frozen=True)
class Leg:
    """One stage of a run that is split into several."""

    name: str
    stage: TrainedStage
    seed: int
    datasets: Datasets
    keys: Mapping[str, str]  # Of each source's tokenized rows.
    stop: int | None = None  # The step at which the next leg forks, unless that is its end.


@dataclass(frozen=True)
class Start:
    """Where a stage starts. Without `carry` that is the beginning of everything."""

    datasets: Datasets
    rng_key: RngKey
    batch: int = 0  # The number of its first batch, for draws other than the order of the rows.
    step: int = 0  # The number of its first step in the schedule.
    horizon: int | None = None  # The steps of a schedule that is carried.

    def apply(self, setup: TrainingSetup) -> Objective:
        if not self.batch:
            return setup.objective
        if setup.sampler:
            setup.sampler.first_step = self.batch
        return _Later(setup.objective, self.batch * setup.objective.stride)


def find_start(legs: Sequence[Leg], inputs: Callable[[Start], PreviewInputs]) -> Start:
    """That of the last leg."""
    position, start, previous = DataPosition(), Start({}, ()), None
    for leg in legs:
        stage, own_key = leg.stage, (leg.seed, leg.name, leg.stage.reshuffle)
        carried = stage.carry if previous else ()
        if "schedule" not in carried:
            start = replace(start, step=0, horizon=None)
        # Seeds that continue one shared stage would otherwise be copies of one run.
        reseeded = previous is None or bool(stage.reshuffle) or leg.seed != previous.seed
        if "order" in carried:
            position = position.reshuffled(leg.keys, stage.mix(), own_key) if reseeded else position
            start = replace(start, datasets=position.resume(leg.datasets, leg.keys, stage.mix(), own_key))
        else:
            position, start = DataPosition(), replace(start, datasets=leg.datasets)
        if reseeded or "order" not in carried or not (previous and stage.same_objective(previous.stage)):
            start = replace(start, rng_key=own_key, batch=0)
        if leg is legs[-1]:
            break
        sampler = stage.batch_sampler(inputs(start))
        length = stage.num_steps() or (sampler.steps if sampler else 0)
        steps = leg.stop or length
        batches = math.ceil(steps / stage.steps_per_batch())
        position = position.after(sampler, leg.keys, batches) if sampler else position
        horizon, previous = start.horizon or length, leg
        start = replace(start, batch=start.batch + batches, step=start.step + steps, horizon=horizon)
    return start


class _Later:
    """An objective whose random draws are those of later steps."""

    def __init__(self, objective: Objective, first_step: int) -> None:
        self._objective, self._first_step = objective, first_step
        self.steps, self.stride, self.loss = objective.steps, objective.stride, objective.loss

    def batch(self, step: int) -> StepBatch:
        return self._objective.batch(self._first_step + step)
