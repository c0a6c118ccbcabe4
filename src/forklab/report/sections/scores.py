"""The scores themselves: stage by stage with every seed, by group of items, and by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from forklab.report import blocks
from forklab.report.blocks import Cells, Chart, Gallery, Section, Table, count, quantity, section
from forklab.report.heatmap import Tile, heat_map, is_many
from forklab.report.names import names_of
from forklab.report.plots import (
    COLOURS,
    CONTROL,
    INK,
    Estimate,
    Forest,
    Line,
    Lines,
    SeriesStyle,
    arm_styles,
    sign_of,
    with_direction,
)
from forklab.stats.levels import floor_of, mean_level
from forklab.stats.lineage import ancestors
from forklab.stats.records import ArmInfo, Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import ScoreTable, measure
from forklab.wording import code, number

MOST_CHARTS = 12
MOST_ARMS = 48
_FEWER_SEEDS = " Some arms have fewer seeds, so compare arms by the contrasts and not by these means."
_LayerCurves = dict[str, list[list[float | None]]]  # arm -> for each seed, a value per layer


def scores(records: Records, results: Results) -> Section | None:
    tables = [table for table in results.scores.main_tables() if table.whole_stages()]
    arms = len(records.design.arms)
    if arms > len(COLOURS) and is_many(arms, len(tables)):
        return section("Scores", _heat_gallery(results, tables), score_table(results))
    charts = [chart for table in tables[:MOST_CHARTS] for chart in _charts(results, table)][: 2 * MOST_CHARTS]
    caption = "Small dots and faint lines are single seeds."
    caption += " Bars are each score's own 95% interval. They may overlap where a paired contrast is clear."
    if len(tables) > MOST_CHARTS:
        caption += f" Only the first {MOST_CHARTS} evals are drawn."
    if results.design.seed_counts:
        caption += _FEWER_SEEDS
    return section("Scores", Gallery(charts, caption), score_table(results))


def sorted_means(table: ScoreTable, stage: str) -> dict[str, float]:
    """Each arm's mean score, the best first, or the highest if the direction is unknown."""
    means = {arm: mean_level(table, (arm, at)) for arm, at in table.cells if at == stage}
    known = {arm: mean for arm, mean in means.items() if mean is not None}
    lowest_first = table.info.better.get(table.metric) == "lower"
    return dict(sorted(known.items(), key=lambda pair: pair[1], reverse=not lowest_first))


def eval_title(design: Design, table: ScoreTable, stage: str = "") -> str:
    title = names_of(design).eval_in_text(table.info.name) + (f" after {code(stage)}" if stage else "")
    return f"{title} (a cost)" if table.info.role == "cost" else title


def _heat_gallery(results: Results, tables: Sequence[ScoreTable]) -> Gallery:
    """Every arm on every eval, after each stage at which the eval was measured."""
    names, controls = names_of(results.design), {arm.name: arm.control for arm in results.design.arms}
    several_stages = len({stage for table in tables for stage in table.whole_stages()}) > 1
    tiles, places = {}, dict[str, list[float]]()
    for table in tables:
        sign, unit = sign_of(table.info.better.get(table.metric)), str(table.info.scale_of(table.metric))
        for stage in table.whole_stages():
            means, name = sorted_means(table, stage), table.info.name
            column = f"{name} after {stage}" if several_stages else names.eval_in_figure(name)
            for place, (arm, mean) in enumerate(means.items()):
                reference = (
                    means.get(controls[arm] or arm, mean) if names.controls else median(means.values())
                )
                row = names.arm_in_figure(arm)
                tiles[row, column] = Tile(number(mean, table.rate), mean - reference, sign, unit)
                if stage == table.whole_stages()[-1]:
                    places.setdefault(row, []).append(place / len(means))
    ordered = dict(sorted(tiles.items(), key=lambda pair: fmean(places.get(pair[0][0], [1]))))
    against = "the control" if names.controls else "the median"
    caption = (
        "Means over seeds, with rates in %. Arms are in the order of their mean rank after the last stage. "
        f"Colour shows the distance from {against}, and is no test."
    )
    if results.design.seed_counts:
        caption += _FEWER_SEEDS
    return Gallery(
        [heat_map("scores", "Every arm on every eval", ordered, against)] if tiles else [], caption
    )


def score_table(results: Results) -> Table:
    rows: list[Cells] = []
    for table in results.scores.tables.values():
        cells = ((arm, stage) for stage in table.whole_stages() for arm in sorted_means(table, stage))
        for arm, stage in cells:
            means = [mean for mean in table.seed_means((arm, stage)) if mean is not None]
            mean, baseline = float(np.mean(means)), table.info.baselines.get(table.metric)
            where = [table.info.name, table.metric, stage, arm, "%" if table.rate else ""]
            levels = (quantity(value, table.rate) for value in (mean, min(means), max(means)))
            headroom = quantity(min(1 - mean, mean - floor_of(table)), True) if table.rate else ""
            guess = "" if baseline is None else quantity(baseline, table.rate)
            rows.append([*where, *levels, count(len(means)), headroom, guess])
    columns = ["eval", "metric", "stage", "arm", "unit", "mean", "lowest seed", "highest seed", "seeds"]
    note = "Headroom is the distance to the nearer of floor and ceiling. "
    note += "The baseline is what guessing scores."
    return Table("scores", "Every score", [*columns, "headroom", "baseline"], rows, note)


def score_label(table: ScoreTable) -> str:
    return with_direction(_measure(table), table.info.better.get(table.metric))


def _measure(table: ScoreTable) -> str:
    return f"{table.metric} (%)" if table.rate else table.metric


def baseline_rules(table: ScoreTable) -> list[tuple[float, str]]:
    baseline = table.info.baselines.get(table.metric)
    return [] if baseline is None else [(baseline * (100 if table.rate else 1), "baseline")]


def seed_lines(
    label: str, look: SeriesStyle, table: ScoreTable, arm: str, points: Sequence[tuple[float, str | None]]
) -> Iterator[Line]:
    """A faint line per seed and a bold one for their mean, through (x, stage); no stage is a break."""
    scale = 100 if table.rate else 1
    gap = [None] * len(next(iter(table.cells.values())))
    columns = [table.seed_means((arm, at)) if at and (arm, at) in table.cells else gap for _, at in points]
    xs = [x for x, _ in points]
    ys = [None if y is None else scale * y for seed in zip(*columns, strict=True) for y in (*seed, None)]
    yield Line(label, look, [*xs, xs[-1]] * len(gap), ys, faint=True)
    present = [[y for y in column if y is not None] for column in columns]
    yield Line(label, look, xs, [scale * float(np.mean(column)) if column else None for column in present])


def _own_estimate(results: Results, table: ScoreTable, arm: str, stage: str, look: SeriesStyle) -> Estimate:
    interval = measure(results.scores, [table], {(arm, stage): 1.0}).interval
    if interval is None:
        return Estimate(arm, look, None, None, None)
    scale, (low, high) = 100 if table.rate else 1, interval.bounds()
    seeds = [scale * mean for mean in interval.seed_means]
    if low is None or high is None:
        return Estimate(arm, look, scale * interval.estimate, None, None, seeds)
    low = max(low, 0) if table.rate else low
    return Estimate(arm, look, scale * interval.estimate, scale * low, scale * high, seeds)


def interval_bars(
    results: Results,
    table: ScoreTable,
    arm: str,
    points: Sequence[tuple[float, str | None]],
    look: SeriesStyle,
) -> list[tuple[float, float, float]]:
    own = [(x, _own_estimate(results, table, arm, at, look)) for x, at in points if at]
    return [
        (x, found.low, found.high) for x, found in own if found.low is not None and found.high is not None
    ]


def _charts(results: Results, table: ScoreTable) -> Iterator[Chart]:
    """At one stage, or with more arms than colours, each arm gets a row of its own."""
    if len(table.whole_stages()) > 1 and len(results.design.arms) <= len(COLOURS):
        yield _slope_chart(results, table)
        return
    baseline = next((value for value, _ in baseline_rules(table)), None)
    names, better = names_of(results.design), table.info.better.get(table.metric)
    for stage in table.whole_stages():
        arms, rows, control = list(sorted_means(table, stage)), [], None
        for arm in (arm for at, arm in enumerate(arms) if at < MOST_ARMS or names.controls == {arm}):
            style = CONTROL if arm in names.controls else SeriesStyle(INK, "o")
            own = _own_estimate(results, table, arm, stage, style)
            rows.append(replace(own, label=names.arm_in_figure(arm)))
            if names.controls == {arm} and own.value is not None:
                control = own.value, "control"
        title = eval_title(results.design, table, stage)
        title += f" ({len(rows)} of {len(arms)} arms)" if len(rows) < len(arms) else ""
        # The last stage has the name that a smaller study's one chart has.
        stem = f"scores-{table.info.name}" + ("" if stage == table.whole_stages()[-1] else f"-{stage}")
        data = Forest(
            rows, _measure(table), from_zero=False, better=better, control=control, baseline=baseline
        )
        yield data.chart(stem, title)


def _slope_chart(results: Results, table: ScoreTable) -> Chart:
    design = results.design
    stages, styles = table.whole_stages(), arm_styles(design)
    labels = list(dict.fromkeys(label for label, _ in styles.values()))
    lines: list[Line] = []
    for arm in design.arms:
        label, look = styles[arm.name]
        # Side by side, so that arms with equal scores do not hide each other.
        shift = (labels.index(label) - (len(labels) - 1) / 2) * min(0.06, 0.4 / len(labels))
        points = [(stages.index(at) + shift if at else 0, at) for at in _route(design, arm, stages)]
        seeds, mean = seed_lines(label, look, table, arm.name, points)
        lines += [seeds, replace(mean, bars=interval_bars(results, table, arm.name, points, look))]
    ticks = list(enumerate(stages))
    data = Lines(lines, "measured after", score_label(table), ticks, baseline_rules(table), table.rate)
    return data.chart(f"scores-{table.info.name}", eval_title(design, table))


def _route(design: Design, arm: ArmInfo, stages: list[str]) -> list[str | None]:
    """Joins each stage to its nearest measured ancestor, so that siblings are not drawn as a sequence."""
    route: list[str | None] = []
    for stage in stages:
        # Imported results have no tree, and only the contrasts say what follows what.
        updates = [c.stages()[0] for c in design.contrasts.values() if c.stages()[1:] == (stage,)]
        earlier = [name for name in (ancestors(arm, stage) if arm.stages else updates) if name in stages][-1:]
        if route and earlier != route[-1:]:
            route += [None, *earlier]
        route.append(stage)
    return route


def groups(records: Records, results: Results) -> Section | None:
    rows: list[Cells] = []
    for found in results.groups:
        rate = results.scores.tables[found.eval, found.metric].rate
        gaps = blocks.signed_cells(found.difference, found.low, found.high, rate=rate)
        where = [found.eval, found.stage, found.group, found.arm]
        own: Cells = [count(found.items), "points" if rate else found.metric, quantity(found.value, rate)]
        rows.append([*where, *own, *(gaps if found.against else [""] * 3)])
    columns = ["eval", "stage", "group", "arm", "items", "unit", "mean"]
    columns += ["minus control", "95% low", "95% high"]
    note = "These intervals are not adjusted for the number of groups, so they suggest and do not decide."
    gallery = Gallery(list(_group_charts(results))[:MOST_CHARTS], "Means over seeds.")
    return section("By group", blocks.Paragraph(note), gallery, Table("groups", "Every group", columns, rows))


def _group_charts(results: Results) -> Iterator[Chart]:
    for table in results.scores.main_tables():
        name, last = table.info.name, table.whole_stages()[-1:]
        shown = [found for found in results.groups if found.eval == name and found.stage in last]
        names = list(dict.fromkeys(found.group for found in shown))
        lines = []
        for arm, (label, look) in arm_styles(results.design).items():
            own = [found for found in shown if found.arm == arm]
            ys = [found.value * (100 if table.rate else 1) for found in own]
            lines.append(Line(label, look, [names.index(found.group) for found in own], ys, joined=False))
        if 0 < len(names) <= 20:
            ticks = list(enumerate(names))
            data = Lines(lines, "group", score_label(table), ticks, baseline_rules(table), table.rate)
            yield data.chart(f"groups-{name}", eval_title(results.design, table, last[0]))


def by_layer(records: Records, results: Results) -> Section | None:
    """For evals that give a value for each layer, such as how far the layer moved."""
    design = records.design
    meanings = {info.name: label for info in design.evals if (label := info.kind_class.layer_label)}
    panels: dict[tuple[str, str], _LayerCurves] = {}
    for detail in design.details:
        if detail.eval in meanings and "@" not in detail.stage:
            curves = panels.setdefault((detail.eval, detail.stage), {})
            curves.setdefault(detail.arm, []).append(detail.data["by_layer"])
    charts = [
        _layer_lines(design, curves, meanings[name]).chart(
            f"layers-{name}-{stage}", f"{code(name)} after {code(stage)}"
        )
        for (name, stage), curves in panels.items()
    ]
    caption = "Each faint line is one seed, and the bold line is their mean."
    if len(charts) > MOST_CHARTS:
        caption += f" Only the first {MOST_CHARTS} of {len(charts)} are drawn."
    return section("Layer by layer", Gallery(charts[:MOST_CHARTS], caption))


def _layer_lines(design: Design, curves: _LayerCurves, meaning: str) -> Lines:
    lines, styles = [], arm_styles(design)
    for arm, seeds in curves.items():
        layers = list(range(1, len(seeds[0]) + 1))
        known = [[value for value in layer if value is not None] for layer in zip(*seeds, strict=True)]
        lines += [Line(*styles[arm], layers, values, faint=True) for values in seeds]
        lines.append(Line(*styles[arm], layers, [fmean(values) if values else None for values in known]))
    return Lines(lines, "layer", meaning)
