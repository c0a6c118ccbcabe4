"""Checking that what a study asks of its `checkpoints` is there, or may still come."""

from forklab.study.arms import BASE, Arm
from forklab.study.checkpoints import TRAIN, CheckpointsStage
from forklab.study.contrasts import parse_point
from forklab.study.document import Blame, Place
from forklab.study.references import PARENT, during_stages, measured_stages
from forklab.study.schema import StudyFile
from forklab.wording import some


def check_saved_runs(study: StudyFile, arms: list[Arm], blame: Blame) -> None:
    for arm in arms:
        for name, stage in arm.recipe.stages.items():
            if isinstance(stage, CheckpointsStage) and not (arm.runs and name == TRAIN):
                raise blame(("stages", name, "kind"), "write `checkpoints:` at the top of the study instead.")
    if not study.checkpoints:
        return
    for arm in arms:
        _check_stages(study, arm, blame)
    for name, spec in study.evals.items():
        stages, references = measured_stages(study, name), spec.references()
        if not study.has_base() and (
            BASE in (*stages, *references) or (TRAIN in stages and PARENT in references)
        ):
            problem = "it needs the model that the runs started from. Name that under `base`."
            raise blame(("evals", name), problem)
    for name, contrast in study.contrasts.items():
        for point in map(parse_point, contrast.stages()):
            if point.stage == TRAIN and point.step is not None:
                _check_step(arms, point.step, ("contrasts", name), blame)
                for every in (during_stages(study, each)[TRAIN] for each in contrast.evals()):
                    if point.step % every:
                        problem = f"its eval runs every {every} steps, and so not at step {point.step}."
                        raise blame(("contrasts", name), f"{problem} Change one or the other.")


def _check_stages(study: StudyFile, arm: Arm, blame: Blame) -> None:
    train, base = arm.recipe.stages[TRAIN], arm.recipe.base
    if not isinstance(train, CheckpointsStage) or train.model_fields_set - {"kind", "runs", "shared"}:
        raise blame(
            ("checkpoints",), f"'{TRAIN}' is done, so no arm or sweep can change it. Remove the change."
        )
    if study.has_base() and base.per_seed:
        raise blame((BASE,), "beside `checkpoints` it names one model. Remove `{seed}` or the list.")
    for name, stage in arm.recipe.stages.items():
        if name != TRAIN and BASE in arm.parents(name):
            raise blame(
                ("stages", name), f"beside `checkpoints`, stages start from '{TRAIN}' and not the base."
            )
        if stage.at_step and arm.parent(name) == TRAIN:
            _check_step([arm], stage.at_step, ("stages", name, "at_step"), blame)


def _check_step(arms: list[Arm], step: int, place: Place, blame: Blame) -> None:
    runs = [run for arm in arms for run in arm.runs.values()]
    steps = sorted({each for run in runs for each in run.steps})
    to_come = step > steps[-1] and any(run.log and not run.finished for run in runs)
    if step not in steps and not to_come:
        whose = f" of {arms[0].family}" if len(arms) == 1 else ""
        raise blame(
            place, f"no run{whose} has a whole checkpoint at step {step}. There are {some(steps, 12)}."
        )
