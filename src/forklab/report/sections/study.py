"""The study as it ran: its tree, what each stage was trained on, and where the numbers came from."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from forklab.report.blocks import (
    Branch,
    Cells,
    Number,
    Paragraph,
    Section,
    Table,
    Tree,
    count,
    section,
    share,
)
from forklab.report.names import describe_arm, describe_difference, without_backticks
from forklab.stats.erosion import relative_dose, shows_doses
from forklab.stats.lineage import BASE, arm_named, distinct_trainings, path_to, split_step, stages_run_once
from forklab.stats.precision import describe_precision
from forklab.stats.records import ArmInfo, Design, Records, StageInfo, StageRun, Training
from forklab.stats.replicates import shared_bases
from forklab.stats.results import Results
from forklab.study.spec import format_count
from forklab.wording import UNKNOWN, code, counted, number, some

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
    changes = [[arm.name, without_backticks(describe_arm(arm))] for arm in design.arms if arm.differences]
    arms = Table("arms", "How each arm differs from its control", ["arm", "change"], changes)
    return section("The study", note, arms, Tree(roots, folded=len(routes) > 12), _doses(design))


def reseeding(design: Design) -> str:
    shared = stages_run_once(design)
    cells = [(arm.name, stage.name) for arm in design.arms for stage in arm.stages]
    reseeded = dict.fromkeys(stage for arm, stage in cells if (arm, stage) not in shared)
    once = [
        f"{code(name)} in {code(arm)}" if name in reseeded else code(name)
        for arm, name in cells
        if (arm, name) in shared
    ]
    if len(design.seeds) == 1:
        return "Every stage ran with one seed."
    most = "up to" if design.seed_counts or len(set(design.arm_seeds.values())) > 1 else "the"
    stages = some(map(code, reseeded), 12) or "no stage"
    sentences = [f"Reseeded for each of {most} {len(design.seeds)} seeds: {stages}."]
    if own := [arm for arm in design.arms if arm.seed_bases]:
        where = "" if len(own) == len(design.arms) else f" in {some(code(arm.name) for arm in own)}"
        sentences.append(
            f"Each seed has its own base{where}, so intervals cover the noise of pretraining too."
        )
    elif not design.arm_seeds and any(arm.base_tokens != 0 for arm in design.arms):
        sentences.append(
            "All seeds of an arm start from one base, so intervals leave out its pretraining's noise."
        )
    if dealt := shared_bases(design):
        sentences.append(
            f"The seeds are dealt over {len(set(dealt.values()))} pretrainings, which are the replicates."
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
        differences = [found for arm, _ in members for found in arm.differences if found.place == stage.name]
        # The control's node shows the whole mix, and another arm's shows what changed.
        has_change = any(found.setting in ("data", "skip") for found in differences)
        data = "skipped" if stage.skipped else stage.data
        lines = (
            "" if has_change else data,
            f"from step {step}" if step is not None else "",
            f"carries {some(carried)}" if (carried := stage.settings.get("carry")) else "",
            "run once" if stage.shared else "",
            ""
            if children or len(design.arms) == 1
            else f"arm: {some((_arm_name(a) for a, _ in members), 3)}",
        )
        title = code(stage.name) + ("" if stage.kind == stage.name else f" ({stage.kind})")
        branches.append(Branch(title, _present(lines), _changes(members, stage.name), children))
    return tuple(branches)


def _changes(routes: Sequence[Route], place: str) -> tuple[str, ...]:
    differences = (found for arm, _ in routes for found in arm.differences if found.place == place)
    return tuple(dict.fromkeys(map(describe_difference, differences)))


def _arm_name(arm: ArmInfo) -> str:
    return f"{code(arm.name)} ({arm.label})" if arm.label else code(arm.name)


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
            facts.append(source.truncation())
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


def provenance(records: Records, results: Results) -> Section | None:
    design = records.design
    failures = [[failure.label, failure.kind, failure.message] for failure in design.failures]
    facts = list(flatten(design.provenance))
    columns = ["node", "kind", "message"]
    failed = Table("failures", "Nodes that did not finish", columns, failures, folded=False)
    setup = Table("provenance", "Command, versions and hardware", ["what", "value"], facts, folded=False)
    return section(
        "Provenance", failed, setup, _paths(design), _evals(results), _overlap(design), _nodes(design)
    )


def _paths(design: Design) -> Table:
    rows: list[Cells] = [
        [path.name, path.reason, counted(len(path.nodes), f"{path.kind} node"), some(path.nodes, 2)]
        for path in design.paths_not_taken
    ]
    columns = ["fast path", "reason", "where", "such as"]
    return Table("fast_paths", "Fast paths not taken", columns, rows, folded=False)


def _overlap(design: Design) -> Table:
    rows: list[Cells] = [
        [
            info.name,
            item,
            "left out" if info.overlap_left_out else "counted",
            info.overlap_texts.get(item, ""),
        ]
        for info in design.evals
        for item in info.overlap or ()
    ]
    return Table(
        "overlap",
        "Items found in training data",
        ["eval", "item", "in the figures", "text"],
        rows,
        folded=True,
    )


def _evals(results: Results) -> Table:
    rows: list[Cells] = []
    for info in results.design.evals:
        table = results.scores.tables.get((info.name, info.metric))
        row: Cells = [info.name, info.kind, info.role, info.metric]
        row.append(count(len(table.items) if table else None))
        row.append(count(len(set(table.clusters))) if table and table.clusters is not None else "")
        unknown = "all, on purpose" if info.of_training_data else "not checked"
        row.append(unknown if info.overlap is None else count(len(info.overlap)))
        row.append("" if info.overlap is None else count(len(info.unchecked)))
        dropped = ", ".join(f"{lost:,} ({reason})" for reason, lost in info.dropped.items())
        rows.append([*row, dropped, ", ".join(info.judges.values())])
    columns = ["eval", "kind", "role", "metric", "items", "clusters"]
    columns += ["in training data", "checked only as whole copies", "dropped", "judges"]
    return Table("evals", "Evals", columns, rows, folded=True)


def flatten(facts: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield [f"{prefix}{key}", ", ".join(map(str, value))]
        else:
            yield [f"{prefix}{key}", UNKNOWN if value is None else str(value)]


def _nodes(design: Design) -> Table:
    by_key: dict[str, list[StageRun]] = {}
    for run in design.runs:
        if run.training:
            by_key.setdefault(run.key, []).append(run)
    rows: list[Cells] = []
    for run, training in distinct_trainings(design):
        sharers = by_key[run.key]
        arms, seeds = some(other.arm for other in sharers), some((other.seed for other in sharers), 10)
        seconds = count(None if training.seconds is None else round(training.seconds))
        ran_on = (
            ", ".join(f"{key} {value}" for key, value in training.placement.items() if value != []) or UNKNOWN
        )
        rows.append([run.stage, arms, seeds, run.key, seconds, ran_on, training.rows_digest or UNKNOWN])
    columns = ["stage", "arms", "seeds", "key", "seconds", "ran on", "rows digest"]
    return Table("nodes", "Trained nodes", columns, rows, folded=True)
