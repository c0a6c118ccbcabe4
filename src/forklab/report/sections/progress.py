"""Scores against progress, for the contrasts that match the arms on it."""

import numpy as np

from forklab.report.blocks import Chart, Gallery, Section, section
from forklab.report.figures.plots import Line, Lines, arm_styles
from forklab.report.sections.scores import MOST_CHARTS, score_label
from forklab.stats.progress import checkpoints, progress_curves, stage_lengths
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.stats.scores import ScoreTable
from forklab.study.contrasts import parse_point


def against_progress(records: Records, results: Results) -> Section | None:
    scores = results.scores
    asked = dict.fromkeys(
        (name, row.eval, row.metric)
        for row in results.contrasts
        for name in row.stages
        if name in scores.matched
    )
    charts = [
        _chart(results, name, scores.tables[key, metric])
        for name, key, metric in asked
        if (key, metric) in scores.tables
    ]
    caption = "Each faint line is one run, and the bold line is the mean at each checkpoint."
    return section(
        "Scores against progress", Gallery([chart for chart in charts if chart][:MOST_CHARTS], caption)
    )


def _chart(results: Results, name: str, table: ScoreTable) -> Chart | None:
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
    title = f"{table.info.name} against {point.progress}"
    return data.chart(f"progress-{name}-{table.info.name}-{table.metric}", title) if lines else None
