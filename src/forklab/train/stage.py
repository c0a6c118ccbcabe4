"""The objective for each kind of stage, fed from its tokenised sources."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forklab.beliefs.game import Game
from forklab.data.schedule import Pool, RowFeed, Stream, TokenFeed
from forklab.study.sources import WorldSource
from forklab.study.stages import DataStage, DpoStage, GrpoStage, PretrainStage, TrainedStage, WorldStage
from forklab.tasks.catalog import constant_baseline
from forklab.tasks.user_code import import_function
from forklab.text.examples import Group
from forklab.text.render import Renderer
from forklab.train.decisions import world_objective
from forklab.train.dpo import Dpo
from forklab.train.grpo import Grpo
from forklab.train.learner import Learner
from forklab.train.likelihood import Likelihood
from forklab.train.objective import Objective
from forklab.train.questions import row_questions, task_questions

_BASELINE_PROBLEMS = 2000


@dataclass(frozen=True)
class Materials:
    learner: Learner
    renderer: Renderer
    pools: dict[str, Pool]
    names: Stream  # the seed and the stage's name: never the arm or the parent
    folder: Path  # the study's
    world: dict[str, Any] | None = None  # a world stage's source


@dataclass(frozen=True)
class Course:
    objective: Objective
    feed: RowFeed | TokenFeed | None = None
    constant_baseline: float | None = None


def build_course(stage: TrainedStage, given: Materials) -> Course:
    if isinstance(stage, PretrainStage):
        return _pretraining(stage, given)
    if isinstance(stage, GrpoStage):
        return _grpo(stage, given)
    if isinstance(stage, WorldStage):
        game = Game(WorldSource.model_validate(given.world))
        return Course(world_objective(stage, game, given.learner, given.renderer, given.names))
    assert isinstance(stage, DataStage)
    return _supervised(stage, given)


def _pretraining(stage: PretrainStage, given: Materials) -> Course:
    held = sum(int(pool.rows.lengths.sum()) for pool in given.pools.values())
    tokens = stage.tokens or math.ceil((stage.epochs or 0) * held)
    feed = TokenFeed(given.pools, stage.data, tokens, stage.batch_size, stage.seq_len, given.names)

    def groups(step: int) -> tuple[list[Group], str]:
        pieces, digest = feed.step(step)
        return [[piece] for piece in pieces], digest

    return Course(Likelihood(given.learner, groups, feed.steps), feed)


def _supervised(stage: DataStage, given: Materials) -> Course:
    held = sum(len(pool.rows) for pool in given.pools.values())
    rows = stage.steps * stage.batch_size if stage.steps else math.ceil((stage.epochs or 0) * held)
    feed = RowFeed(given.pools, stage.data, rows, stage.batch_size, given.names)

    def groups(step: int) -> tuple[list[Group], str]:
        picks, digest = feed.step(step)
        return [source.examples(row) for source, row in picks], digest

    if isinstance(stage, DpoStage):
        return Course(Dpo(given.learner, groups, feed.steps, stage), feed)
    return Course(Likelihood(given.learner, groups, feed.steps), feed)


def _grpo(stage: GrpoStage, given: Materials) -> Course:
    rollouts = math.ceil((stage.steps or 0) / stage.updates_per_rollout)
    custom = import_function(stage.reward, given.folder) if stage.reward else None
    feed = None
    if stage.task:
        questions = task_questions(stage.task, stage.batch_size, given.renderer, given.names, custom)
    else:
        feed = RowFeed(
            given.pools, stage.data or (), rollouts * stage.batch_size, stage.batch_size, given.names
        )
        questions = row_questions(feed, custom)
    # Spread over the stage, since a sequence of sources changes along it.
    sampled = range(0, rollouts, max(1, rollouts * stage.batch_size // _BASELINE_PROBLEMS))
    problems = [] if custom else [q.problem for number in sampled for q in questions(number)[0] if q.problem]
    objective = Grpo(given.learner, questions, stage, given.renderer, given.names)
    return Course(objective, feed, constant_baseline(problems) if problems else None)
