"""The training-path card: a model card that says what a checkpoint was trained on, in order."""

from forklab.errors import InputError, suggest
from forklab.redaction import redact
from forklab.report.archive import without_secrets
from forklab.report.blocks import Number, Table, count
from forklab.report.files import markdown_table, markdown_text
from forklab.report.sections.erosion import last_window
from forklab.report.sections.study import flatten, sources_text
from forklab.stats.lineage import ancestors, path_to, split_step
from forklab.stats.records import Design, StageInfo, Training
from forklab.wording import UNKNOWN

_FRONT_MATTER = "---\nlibrary_name: transformers\ntags:\n- forklab\n---"


def training_path_card(design: Design, arm: str, seed: int, stage: str) -> str:
    design = without_secrets(design)
    arms = {info.name: info for info in design.arms}
    if arm not in arms:
        raise InputError(f"The study has no arm '{arm}'. {suggest(arm, arms)}")
    runs = {run.stage: run for run in design.runs if (run.arm, run.seed) == (arm, seed)}
    if not runs:
        seeds = dict.fromkeys(str(run.seed) for run in design.runs if run.arm == arm)
        raise InputError(f"Arm '{arm}' has no finished stage with seed {seed}. {suggest(str(seed), seeds)}")
    if stage not in runs:
        raise InputError(
            f"Arm '{arm}' has no finished stage '{stage}' with seed {seed}. {suggest(stage, runs)}"
        )
    info, path = arms[arm], path_to(arms[arm], stage)
    trainings = [runs[step.name].training if step.name in runs else None for step in path]
    # A later stage may have forked from part-way through this one.
    stops = [split_step(later.parent)[1] for later in path[1:]] + [None]
    steps = [
        (step, done, stop)
        for step, done, stop in zip(path, trainings, stops, strict=True)
        if not step.skipped
    ]
    rows: list[list[str | Number]] = [
        ["base", "", info.base_of(seed) or UNKNOWN, "", count(info.base_tokens)]
    ]
    rows += [_row(*step) for step in steps]
    on_path = {step.name for step in path}
    averaged = [step for step in info.stages if step.name in set(ancestors(info, stage)) - on_path]
    for step in (step for step in averaged if not step.skipped):
        done = runs[step.name].training if step.name in runs else None
        rows.append([f"{step.name}, on an averaged branch from {step.parent}", *_row(step, done, None)[1:]])
    settings = [
        [f"{step.name}.{key}", value] for step, _, _ in steps for key, value in flatten(step.settings)
    ]
    facts = [["node key", runs[stage].key], *flatten(design.provenance.get("versions", {}))]
    parts = [
        _FRONT_MATTER,
        f"# {markdown_text(f'{design.name}: {redact(arm)}, seed {seed}, after {stage}')}",
        "A research checkpoint from a forklab study. Models that score alike can respond differently to "
        "further training, depending on what they read last, so this card gives the whole path in order.",
        "## Training path",
        markdown_table(Table("path", "", ["stage", "kind", "data", "steps", "tokens"], rows)),
        last_window(design, steps),
        "## Settings",
        markdown_table(Table("settings", "", ["setting", "value"], [*settings, *facts])),
    ]
    return "\n\n".join(part.rstrip() for part in parts if part) + "\n"


def _row(stage: StageInfo, training: Training | None, stop: int | None) -> list[str | Number]:
    training = training or Training()
    if stop is not None and stop != training.steps:
        return [f"{stage.name}, up to step {stop}", stage.kind, stage.data, count(stop), count(None)]
    data = f"{stage.data}. Read: {sources}" if (sources := sources_text(training)) else stage.data
    return [stage.name, stage.kind, data, count(training.steps), count(training.tokens)]
