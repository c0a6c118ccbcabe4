"""The objective for each kind of stage, fed from its tokenised sources."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forklab.beliefs.game import Game
from forklab.data.schedule import RngKey, RowBatchSampler, TokenBatchSampler, TokenizedDataset
from forklab.study.sources import WorldSource
from forklab.study.stages import DataStage, DpoStage, GrpoStage, PretrainStage, TrainedStage, WorldStage
from forklab.tasks.catalog import constant_baseline
from forklab.tasks.user_code import import_function
from forklab.text.examples import Group
from forklab.text.render import Renderer
from forklab.train.learner import Learner
from forklab.train.objective import Objective
from forklab.train.objectives.dpo import Dpo
from forklab.train.objectives.grpo import Grpo
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.prompts import row_prompts, task_prompts
from forklab.train.objectives.world import world_objective

_BASELINE_PROBLEMS = 2000


@dataclass(frozen=True)
class StageInputs:
    learner: Learner
    renderer: Renderer
    datasets: dict[str, TokenizedDataset]
    rng_key: RngKey  # the seed and the stage's name: never the arm or the parent
    folder: Path  # the study's
    world: dict[str, Any] | None = None  # a world stage's source


@dataclass(frozen=True)
class TrainingSetup:
    objective: Objective
    sampler: RowBatchSampler | TokenBatchSampler | None = None
    constant_baseline: float | None = None


def build_setup(stage: TrainedStage, given: StageInputs) -> TrainingSetup:
    if isinstance(stage, PretrainStage):
        return _pretraining(stage, given)
    if isinstance(stage, GrpoStage):
        return _grpo(stage, given)
    if isinstance(stage, WorldStage):
        game = Game(WorldSource.model_validate(given.world))
        return TrainingSetup(world_objective(stage, game, given.learner, given.renderer, given.rng_key))
    assert isinstance(stage, DataStage)
    return _supervised(stage, given)


def _pretraining(stage: PretrainStage, given: StageInputs) -> TrainingSetup:
    held = sum(int(dataset.rows.lengths.sum()) for dataset in given.datasets.values())
    tokens = stage.tokens or math.ceil((stage.epochs or 0) * held)
    sampler = TokenBatchSampler(
        given.datasets, stage.data, tokens, stage.batch_size, stage.seq_len, given.rng_key
    )

    def groups(step: int) -> tuple[list[Group], str]:
        pieces, digest = sampler.step(step)
        return [[piece] for piece in pieces], digest

    return TrainingSetup(Likelihood(given.learner, groups, sampler.steps), sampler)


def _supervised(stage: DataStage, given: StageInputs) -> TrainingSetup:
    held = sum(len(dataset.rows) for dataset in given.datasets.values())
    rows = stage.steps * stage.batch_size if stage.steps else math.ceil((stage.epochs or 0) * held)
    sampler = RowBatchSampler(given.datasets, stage.data, rows, stage.batch_size, given.rng_key)

    def groups(step: int) -> tuple[list[Group], str]:
        picks, digest = sampler.step(step)
        return [source.examples(row) for source, row in picks], digest

    if isinstance(stage, DpoStage):
        return TrainingSetup(Dpo(given.learner, groups, sampler.steps, stage), sampler)
    return TrainingSetup(Likelihood(given.learner, groups, sampler.steps), sampler)


def _grpo(stage: GrpoStage, given: StageInputs) -> TrainingSetup:
    rollouts = math.ceil((stage.steps or 0) / stage.updates_per_rollout)
    custom = import_function(stage.reward, given.folder) if stage.reward else None
    sampler = None
    if stage.task:
        questions = task_prompts(stage.task, stage.batch_size, given.renderer, given.rng_key, custom)
    else:
        sampler = RowBatchSampler(
            given.datasets, stage.data or (), rollouts * stage.batch_size, stage.batch_size, given.rng_key
        )
        questions = row_prompts(sampler, custom)
    # Spread over the stage, since a sequence of sources changes along it.
    sampled = range(0, rollouts, max(1, rollouts * stage.batch_size // _BASELINE_PROBLEMS))
    problems = [] if custom else [q.problem for number in sampled for q in questions(number)[0] if q.problem]
    objective = Grpo(given.learner, questions, stage, given.renderer, given.rng_key)
    return TrainingSetup(objective, sampler, constant_baseline(problems) if problems else None)
