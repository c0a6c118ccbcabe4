"""The study's tree, and what each stage was trained on."""

import json
from collections.abc import Sequence

from forklab.report.blocks import Branch, Number, Paragraph, Section, Table, Tree, count, section, share
from forklab.stats.erosion import relative_dose, shows_doses
from forklab.stats.lineage import BASE, arm_named, path_to, split_step, stages_run_once
from forklab.stats.precision import describe_precision
from forklab.stats.records import ArmInfo, Design, Records, StageInfo, Training
from forklab.stats.results import Results
from forklab.study.spec import format_count
from forklab.wording import UNKNOWN, counted, number, some

Route = tuple[ArmInfo, list[StageInfo]]  # an arm, and the stages still ahead of it on one path


def study(records: Records, results: Results) -> Section | None:
    design = records.design
    if not any(arm.stages for arm in design.arms):
        return None
    routes = [(arm, path_to(arm, stage.name)) for arm in design.arms for stage in _last_stages(arm)]
    bases: dict[str, list[Route]] = {}
    for route in routes:
        bases.setdefault(route[0].base, []).append(route)
    roots = []
    for base, members in bases.items():
        tokens = members[0][0].base_tokens
        each = "one for each seed" if members[0][0].seed_bases else ""
        lines = (base, each, f"{format_count(tokens)} tokens" if tokens else "")
        roots.append(Branch(BASE, _present(lines), _changes(members, BASE), _branches(design, members)))
    marks = "Marked stages are where an arm differs from its control."
    note = Paragraph(f"{marks} {reseeding(design)} {describe_precision(design)}".rstrip())
    return section("The study", note, Tree(roots, folded=len(routes) > 12), _doses(design))


def reseeding(design: Design) -> str:
    shared = stages_run_once(design)
    cells = [(arm.name, stage.name) for arm in design.arms for stage in arm.stages]
    reseeded = dict.fromkeys(stage for arm, stage in cells if (arm, stage) not in shared)
    once = [f"{name} in {arm}" if name in reseeded else name for arm, name in cells if (arm, name) in shared]
    if len(design.seeds) == 1:
        return "Every stage ran with one seed."
    most = "up to" if design.seed_counts else "the"
    sentences = [
        f"Reseeded for each of {most} {len(design.seeds)} seeds: {some(reseeded, 12) or 'no stage'}."
    ]
    if own := [arm for arm in design.arms if arm.seed_bases]:
        where = "" if len(own) == len(design.arms) else f" in {some(arm.name for arm in own)}"
        sentences.append(
            f"Each seed has its own base{where}, so intervals cover the noise of pretraining too."
        )
    elif any(arm.base_tokens != 0 for arm in design.arms):
        sentences.append(
            "All seeds of an arm start from one base, so intervals leave out its pretraining's noise."
        )
    if once:
        sentences.append(f"Run once for all seeds, and so one replicate: {some(once, 12)}.")
    return " ".join(sentences)


def _last_stages(arm: ArmInfo) -> list[StageInfo]:
    parents = {split_step(stage.parent)[0] for stage in arm.stages}
    return [stage for stage in arm.stages if stage.name not in parents]


def _branches(design: Design, routes: Sequence[Route]) -> tuple[Branch, ...]:
    """Arms stay in one branch for as long as their stages are alike."""
    alike: dict[str, list[Route]] = {}
    for arm, path in routes:
        if path:
            # A source's settings, such as its filter, are no part of the stage that reads it.
            here = (found for found in arm.differences if found.place == path[0].name)
            sources = [(found.setting, found.value) for found in here if found.setting.startswith("data.")]
            recipe = json.dumps([vars(path[0]), sources], sort_keys=True, default=str)
            alike.setdefault(recipe, []).append((arm, path))
    branches = []
    for members in alike.values():
        stage = members[0][1][0]
        step = split_step(stage.parent)[1]
        children = _branches(design, [(arm, path[1:]) for arm, path in members])
        lines = (
            "skipped" if stage.skipped else stage.data,
            f"from step {step}" if step is not None else "",
            f"carries {some(carried)}" if (carried := stage.settings.get("carry")) else "",
            "run once" if stage.shared else "",
            "" if children or len(design.arms) == 1 else f"arm: {some((arm.name for arm, _ in members), 3)}",
        )
        title = stage.name if stage.kind == stage.name else f"{stage.name} ({stage.kind})"
        branches.append(Branch(title, _present(lines), _changes(members, stage.name), children))
    return tuple(branches)


def _changes(routes: Sequence[Route], place: str) -> tuple[str, ...]:
    differences = (found for arm, _ in routes for found in arm.differences if found.place == place)
    return tuple(dict.fromkeys(f"{found.setting}: {found.control} → {found.value}" for found in differences))


def _present(lines: Sequence[str]) -> tuple[str, ...]:
    return tuple(line for line in lines if line)


def sources_text(training: Training) -> str:
    parts = []
    for source in training.sources:
        facts = [f"{format_count(source.tokens)} tokens"]
        if (passes := source.passes) is not None:
            facts.append(f"{passes:.2g} passes" if passes < 10 else f"{passes:.0f} passes")
        facts += [f"{counted(rows, 'row')} dropped: {why}" for why, rows in source.dropped.items() if rows]
        if source.truncated:
            facts.append(f"{counted(source.truncated, 'row')} truncated")
        parts.append(f"{source.name} ({', '.join(facts)})")
    return "; ".join(parts)


def _doses(design: Design) -> Table:
    rows: dict[tuple[str, str], list[str | Number]] = {}
    with_doses = shows_doses(design)
    for run in design.runs:
        if (training := run.training) and (run.arm, run.stage) not in rows:
            stage = path_to(arm_named(design, run.arm), run.stage)[-1]
            dose = [_dose(training) if stage.kind_class.pretrains else ""] if with_doses else []
            norm = Number(training.update_norm, number(training.update_norm))
            data = sources_text(training) or (UNKNOWN if training.steps is None else stage.data)
            sizes = count(training.steps), count(training.tokens)
            rows[run.arm, run.stage] = [run.arm, run.stage, *sizes, *dose, norm, data]
    dose_column = ["relative dose"] if with_doses else []
    columns = ["arm", "stage", "steps", "tokens", *dose_column, "update norm", "data"]
    caption = "For each arm's first seed. The update norm is the change of the weights over their norm."
    if with_doses:
        caption += " The relative dose is a stage's tokens as a percentage of all earlier ones."
    return Table("training", "What each stage read", columns, list(rows.values()), caption)


def _dose(training: Training) -> str | Number:
    return "from scratch" if training.earlier_tokens == 0 else share(relative_dose(training))
