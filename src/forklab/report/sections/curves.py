"""What happened during training: the loss or reward, evals taken part-way, and scores against progress."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from forklab.report.blocks import Chart, Gallery, Section, section
from forklab.report.plots import COLOURS, GREY, Line, Lines, SeriesStyle, arm_styles
from forklab.report.sections.scores import (
    MOST_CHARTS,
    baseline_rules,
    eval_title,
    interval_bars,
    score_label,
    seed_lines,
)
from forklab.stats.lineage import arm_named, path_to, split_step, stage_class
from forklab.stats.progress import checkpoints, progress_curves, stage_lengths
from forklab.stats.records import Design, Records, StageRun
from forklab.stats.results import Results
from forklab.stats.scores import ScoreTable
from forklab.study.contrasts import parse_point
from forklab.wording import code, some

MOST_POINTS, MOST_BARS = 60, 20


def training(records: Records, results: Results) -> Section | None:
    by_stage: dict[str, list[StageRun]] = {}
    for run in records.design.runs:
        if run.log and run.training:
            by_stage.setdefault(run.stage, []).append(run)
    charts = [
        _training_chart(records.design, stage, runs, key)
        for stage, runs in by_stage.items()
        for key in _drawn(records.design, runs[0])
    ]
    caption = "Faint lines are runs, and bold ones their means. Long logs are averaged over nearby steps."
    return section("Training curves", Gallery([chart for chart in charts if chart], caption))


def _drawn(design: Design, run: StageRun) -> list[str]:
    # An RL loss hovers around zero whatever is learnt; the reward is what shows progress.
    if any("reward" in step for step in run.log):
        return ["reward"]
    progress = stage_class(arm_named(design, run.arm), run.stage).progress_log
    return ["loss", progress] if progress else ["loss"]


def _training_chart(design: Design, stage: str, runs: list[StageRun], key: str) -> Chart | None:
    styles = arm_styles(design)
    nodes: dict[str, list[StageRun]] = {}
    for run in runs:
        nodes.setdefault(run.key, []).append(run)
    lines = []
    for sharers in nodes.values():
        label, look = _shared_style(design, styles, {run.arm for run in sharers})
        log = sharers[0].log
        points = [(float(row.get("step", at)), float(row[key])) for at, row in enumerate(log) if key in row]
        width = math.ceil(len(points) / MOST_POINTS) or 1
        bins = [points[start : start + width] for start in range(0, len(points), width)]
        means = [sum(y for _, y in part) / len(part) for part in bins]
        xs, ys = [part[-1][0] for part in bins], [y if math.isfinite(y) else None for y in means]
        if points:
            lines.append(Line(label, look, xs, ys, faint=len(nodes) > 2, dots=len(xs) < 3))
    lines += _means([line for line in lines if line.faint])
    baselines = {run.training.constant_baseline for run in runs if run.training and key == "reward"}
    rules = [(value, "best constant answer") for value in sorted(b for b in baselines if b is not None)[-1:]]
    name, title = (
        (stage, code(stage)) if key in ("loss", "reward") else (f"{stage}-{key}", f"{code(stage)}: {key}")
    )
    return Lines(lines, "step", key, rules=rules).chart(f"training-{name}", title) if lines else None


def _means(lines: list[Line]) -> list[Line]:
    """The mean line of the runs that have one label and the same steps."""
    groups: dict[tuple[object, ...], list[Line]] = {}
    for line in lines:
        groups.setdefault((line.label, *line.x), []).append(line)
    return [
        replace(
            runs[0],
            y=[None if None in ys else fmean(ys) for ys in zip(*(run.y for run in runs), strict=True)],
            faint=False,
        )
        for runs in groups.values()
    ]


def _shared_style(
    design: Design, styles: dict[str, tuple[str, SeriesStyle]], names: set[str]
) -> tuple[str, SeriesStyle]:
    """A run that several arms share has the colour of one, and is named for what they have in common."""
    arms = [arm for arm in design.arms if arm.name in names]
    if len({styles[name] for name in names}) == 1:
        return styles[arms[0].name]
    if len(arms) == len(design.arms):
        return "shared by all arms", SeriesStyle(GREY, "o")
    common = [
        f"{f}={level}" for f, level in arms[0].factors.items() if all(a.factors[f] == level for a in arms)
    ]
    label = some((arm.family for arm in arms), 3) + (f"[{','.join(common)}]" if common else "")
    # A control's grey would be the same at every point of a sweep.
    return label, next(
        (style for arm in arms if (style := styles[arm.name][1]).colour != GREY), styles[arms[0].name][1]
    )


def during_training(records: Records, results: Results) -> Section | None:
    charts = [
        chart
        for table in results.scores.main_tables()
        for stage in dict.fromkeys(name for name, step in map(split_step, table.stages()) if step is not None)
        for chart in eval_charts(results, table, stage)
    ]
    note = "Each faint line is one seed, and a bar is the 95% interval of their mean. "
    note += "Step 0 is the stage's starting checkpoint, where that was measured."
    return section("Evals during training", Gallery(charts[:MOST_CHARTS], note))


def eval_charts(results: Results, table: ScoreTable, stage: str) -> Iterator[Chart]:
    """Over steps, and over tokens too if another trainer has counted them at every checkpoint."""
    design, counts = results.design, dict[tuple[str, int], list[int]]()
    yield eval_chart(design, table, stage, results)
    for run in (run for run in design.runs if run.stage == stage):
        for step, tokens in run.tokens_at.items():
            counts.setdefault((run.arm, step), []).append(tokens)
    lengths = stage_lengths(design)
    measured = {
        (arm.name, step)
        for arm in design.arms
        for step in checkpoints(table, arm.name, stage, lengths.get((arm.name, stage)))
        if step
    }
    if counts and measured <= counts.keys():
        yield eval_chart(design, table, stage, results, {at: fmean(each) for at, each in counts.items()})


def eval_chart(
    design: Design,
    table: ScoreTable,
    stage: str,
    results: Results | None = None,
    tokens: dict[tuple[str, int], float] | None = None,
) -> Chart:
    """`results` adds intervals. `tokens`, by arm and step, takes the place of the steps."""
    styles, lines = arm_styles(design), list[Line]()
    for arm in design.arms:
        parts = [(name, *split_step(name)) for who, name in table.cells if who == arm.name]
        points = {step: name for name, whole, step in parts if whole == stage and step is not None}
        path = path_to(arm, stage)
        if path and (arm.name, path[-1].parent) in table.cells:
            points.setdefault(0, path[-1].parent)
        runs = (run for run in design.runs if (run.arm, run.stage) == (arm.name, stage))
        last = next((run.training.steps for run in runs if run.training), None)
        if last and (arm.name, stage) in table.cells:
            points.setdefault(last, stage)
        if points:
            placed = [(tokens.get((arm.name, x), 0) if tokens else x, at) for x, at in sorted(points.items())]
            seeds, mean = seed_lines(*styles[arm.name], table, arm.name, placed)
            if results and len(design.arms) <= len(COLOURS):
                spaced = placed[:: -math.ceil(len(placed) / MOST_BARS)]
                mean = replace(mean, bars=interval_bars(results, table, arm.name, spaced, mean.look))
            lines += [seeds, mean]
    axis, ending = (f"tokens of {stage}", "-tokens") if tokens else (f"step of {stage}", "")
    data = Lines(lines, axis, score_label(table), (), baseline_rules(table), table.rate)
    return data.chart(
        f"during-{stage}-{table.info.name}{ending}", f"{eval_title(design, table)} during {code(stage)}"
    )


def against_progress(records: Records, results: Results) -> Section | None:
    """For the contrasts that match the arms on their progress."""
    scores = results.scores
    asked = dict.fromkeys(
        (name, row.eval, row.metric)
        for row in results.contrasts
        for name in row.stages
        if name in scores.matched
    )
    charts = [
        _progress_chart(results, name, scores.tables[key, metric])
        for name, key, metric in asked
        if (key, metric) in scores.tables
    ]
    caption = "Each faint line is one run, and the bold line is the mean at each checkpoint."
    return section(
        "Scores against progress", Gallery([chart for chart in charts if chart][:MOST_CHARTS], caption)
    )


def _progress_chart(results: Results, name: str, table: ScoreTable) -> Chart | None:
    design, scores, point = results.design, results.scores, parse_point(name)
    lengths, scale, lines = stage_lengths(design), 100 if table.rate else 1, []
    for arm, (label, look) in arm_styles(design).items():
        by_step = checkpoints(table, arm, point.stage, lengths.get((arm, point.stage)))
        means = np.array([table.seed_means(cell) for cell in by_step.values()], float)
        runs = [
            (np.interp(list(by_step), curve.steps, curve.values), scale * ys)
            for (_, seed), curve in progress_curves(design, scores, point, [arm]).items()
            if by_step and np.isfinite(ys := means[:, scores.seeds.index(seed)]).all()
        ]
        lines += [Line(label, look, xs.tolist(), ys.tolist(), faint=True, dots=False) for xs, ys in runs]
        if runs:
            lines.append(Line(label, look, *np.mean(runs, axis=0).tolist()))
    level = scores.matched[name].level
    marks = [] if level is None else [(level, "compared here")]
    data = Lines(lines, f"{point.progress} during {point.stage}", score_label(table), marks=marks)
    title = f"{eval_title(design, table)} against {code(point.progress)}"
    return data.chart(f"progress-{name}-{table.info.name}-{table.metric}", title) if lines else None
