"""What became of the information that a `fates` or `probe` eval follows, and the figures that show it."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from forklab.report.blocks import Cells, Chart, Gallery, Number, Paragraph, Section, Table, count, section
from forklab.report.names import without_backticks
from forklab.report.plots import (
    GREY,
    INK,
    Line,
    Lines,
    SeriesStyle,
    arm_styles,
    finish,
    look,
    wrapped,
)
from forklab.report.sections.curves import eval_chart
from forklab.report.sections.withheld import withheld_arms, withheld_note
from forklab.stats import fates as naming
from forklab.stats.contrasts.sentences import Statement
from forklab.stats.fates import PARTS, REROUTED, RESCALED, Fate, describe_fates, fates_of
from forklab.stats.lineage import arm_named, path_to, split_step
from forklab.stats.records import Design, Detail, Records
from forklab.stats.results import Results
from forklab.wording import code

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANELS_PER_ROW = 3
Points = Sequence[Sequence[float]]
_MOST_GROUPS, _MOST_PANELS = 4, 9
_HEADLINE = ("R_vis", "R_inv", "R", "U", "A", "auc", "auc_acts")
_PROBES = {
    "": "refitted probe",
    "_nonlinear": "nonlinear probe",
    "_frozen": "the reference's probe",
    "_untrained": "untrained network",
    "_untrained_nonlinear": "untrained network, nonlinear probe",
    "_last_tokens": "last tokens alone",
}
_CHECKS = {
    "reward": "reward",
    "gamma": "gamma",
    "kl_optimum": "KL to the anchored optimum",
    "rank_ratio": "effective rank, as a ratio",
    "r2_class": "R² of the class marginal",
    **{f"r2_vis{ending}": f"R² of the visible part: {probe}" for ending, probe in _PROBES.items()},
    **{f"r2_inv{ending}": f"R² of the invisible part: {probe}" for ending, probe in _PROBES.items()},
    "D": "D: how far the policy moves",
    "D_subspace": "D for an exchange in the fitted subspace",
    "D_random": "D for an exchange in a random subspace",
    "D_class": "D on class totals",
    "twin_gap": "gap between twins' class marginals",
    "auc_words": "AUC of the prompt's words alone",
}
_R2_BY_DEPTH = {"r2_vis": "R², visible part", "r2_inv": "R², invisible part"}
_DEPTH = {**_R2_BY_DEPTH, "rank": "effective rank", "auc": "AUC"}
_RULES = (
    "Figures are means, with the range over seeds. The first rule that matches gives the name: erased if "
    f"R < {naming.ERASED}, partly erased if R < {naming.PARTLY_ERASED}, rerouted if U < {naming.REROUTED}, "
    f"amplified if U > {naming.AMPLIFIED}, rescaled if A < {naming.RESCALED}, and otherwise preserved; where "
    "use is not defined, only kept. These thresholds are conventions."
)
_BROKEN = f" A run whose reward fell, or whose class has an R² below {naming.CLASS_KNOWN}, gets no name."


@dataclass(frozen=True)
class Simplex:
    corners: Points
    true: Points
    decoded: Sequence[tuple[str, Points]]  # a title, and the same rows as a probe places them


def draw_simplex(figure: "Figure", data: Simplex) -> None:
    from matplotlib.colors import hsv_to_rgb

    true, panels = np.array(data.true), [("true belief", data.true), *data.decoded]
    # A point keeps the colour of its true place, so that a wrong place shows.
    hue = np.arctan2(*true.T) / (2 * np.pi) % 1
    colours = hsv_to_rgb(np.stack([hue, np.hypot(*true.T).clip(0, 1), np.full_like(hue, 0.8)], 1))
    outline = np.array([*data.corners, data.corners[0]])
    for at, (title, points) in enumerate(panels, start=1):
        axes = figure.add_subplot(math.ceil(len(panels) / PANELS_PER_ROW), PANELS_PER_ROW, at)
        axes.plot(*outline.T, color="#9aa1ad", linewidth=0.8)
        x, y = np.array(points).T
        axes.scatter(x, y, c=colours, s=4, linewidths=0)
        axes.set(xlim=(-1.2, 1.2), ylim=(outline[:, 1].min() - 0.3, 1.25), aspect="equal")
        axes.set_title(wrapped(title, 18), fontsize=9)
        axes.set_axis_off()


@dataclass(frozen=True)
class Place:
    label: str
    look: SeriesStyle
    used: float
    room: float
    kept: float


@dataclass(frozen=True)
class FateMap:
    places: Sequence[Place]
    fill: str  # the name of the R that fills the markers


def draw_fate_map(figure: "Figure", data: FateMap) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    axes, shades = figure.subplots(), ScalarMappable(Normalize(0, 1, clip=True), "Greys")
    legend: dict[str, Any] = {}
    for place in data.places:
        style: dict[str, Any] = {"marker": place.look.marker, "mec": place.look.colour, "ms": 9, "mew": 1.6}
        axes.plot(place.used, place.room, mfc=shades.to_rgba(np.array(place.kept)), **style)
        (legend[place.label],) = axes.plot([], [], linestyle="", mfc="white", **style)
    axes.axvline(REROUTED, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
    right = max(1.25, 1.1 * max(place.used for place in data.places))
    axes.hlines(RESCALED, REROUTED, right, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
    rooms, least = [place.room for place in data.places], min(place.used for place in data.places)
    low, high = min(0.1, min(rooms) / 2), max(2.5, 2 * max(rooms))
    axes.set(yscale="log", xlim=(min(0, least) - 0.08, right), ylim=(low, high))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.yaxis.set_minor_formatter(lambda *_: "")
    for text, x, y, side, edge in (
        ("rerouted", REROUTED - 0.02, high, "right", "top"),
        ("preserved", REROUTED + 0.02, high, "left", "top"),
        ("rescaled", REROUTED + 0.02, low * 1.05, "left", "bottom"),
    ):
        axes.text(x, y, text, color=GREY, size=8.5, ha=side, va=edge)
    figure.colorbar(shades, ax=axes, label=f"{data.fill} (0: erased)", aspect=30)
    finish(figure, axes, "U: use", "A: share of variance", legend)


def fates(records: Records, results: Results) -> Section | None:
    return _section("Fates", "fates", records.design, results)


def concepts(records: Records, results: Results) -> Section | None:
    return _section("Concepts", "probe", records.design, results)


def world_statements(results: Results) -> list[Statement]:
    return _statements(results, "fates")


def concept_statements(results: Results) -> list[Statement]:
    return _statements(results, "probe")


def _statements(results: Results, kind: str) -> list[Statement]:
    statements = []
    for statement in describe_fates(results.design, results.scores, kind):
        faults = (fault for row in results.contrasts if row.eval == statement.topic for fault in row.faults)
        reasons = tuple(dict.fromkeys(fault.reason for fault in faults))
        statements.append(replace(statement, verdict="withheld" if reasons else "", withheld=reasons))
    return statements


def _section(heading: str, kind: str, design: Design, results: Results) -> Section | None:
    found = [fate for fate in fates_of(design, results.scores) if fate.kind == kind]
    if not found:
        return None
    groups = _groups(design, found)
    shown = list(groups.items())[:_MOST_GROUPS]
    caption = "On a fate map, each marker is one seed."
    if kind == "fates":
        caption += (
            " A simplex shows the belief as a linear probe decodes it from held-out sequences, for the "
            "first seed. Each point has the colour of its true place."
        )
    if len(groups) > len(shown):
        caption += f" Only the first {len(shown)} of {len(groups)} are drawn."
    maps = [chart for pair in shown for draw in (_fate_map, _simplex) for chart in draw(design, *pair)]
    depths = [chart for pair in shown for chart in _depth_charts(design, *pair)]
    introduction = Paragraph(
        "R is what a freshly fitted probe recovers, U how much the model's behaviour depends on it, and "
        "A its share of the last block's variance. Each is a ratio to the reference checkpoint."
    )
    curves = [*_courses(design, results, kind), *_gamma_charts(design, found), *depths]
    on_curves = "Bold lines are means over seeds. By depth, each block is measured alone."
    galleries = Gallery(maps, caption), Gallery(curves, on_curves)
    note = withheld_note(results, {fate.eval for fate in found})
    return section(
        heading, note, introduction, _headline(results, kind, found), *galleries, _checks(kind, found)
    )


def spread_cell(fate: Fate, metric: str) -> str | Number:
    values = fate.values(metric)
    return Number(fmean(values) if values else None, fate.spread(metric)) if fate.has(metric) else ""


def _headline(results: Results, kind: str, found: Sequence[Fate]) -> Table:
    metrics = [metric for metric in _HEADLINE if any(fate.has(metric) for fate in found)]
    parts = {part: metric for part, metric in PARTS[kind].items() if metric in metrics}
    places = [place for place in ("eval", "stage") if len({getattr(fate, place) for fate in found}) > 1]
    rows: list[Cells] = []
    for fate in found:
        where = [getattr(fate, place) for place in (*places, "arm")]
        names = [fate.name(metric) if fate.has(metric) else "" for metric in parts.values()]
        if fate.arm in withheld_arms(results, fate.eval, [fate.stage]):
            names = [name and "withheld" for name in names]
        figures = [spread_cell(fate, metric) for metric in metrics]
        rows.append([*where, *names, *figures, count(len(fate.replicates))])
    columns = [*places, "arm", *parts, *metrics, "seeds"]
    title = "Each fate" if "stage" in places else f"Each fate after {code(found[0].stage)}"
    caption = _RULES + _BROKEN if kind == "fates" else _RULES
    return Table(kind, title, columns, rows, caption, folded=len(rows) > 24)


def _checks(kind: str, found: Sequence[Fate]) -> Table:
    rows: list[Cells] = [
        [fate.eval, fate.stage, fate.arm, words, spread_cell(fate, metric)]
        for fate in found
        for metric, words in _CHECKS.items()
        if fate.has(metric)
    ]
    columns = ["eval", "stage", "arm", "measure", "mean (range)"]
    return Table(f"{kind}-checks", "Other measures, and baselines", columns, rows, folded=True)


def _groups(design: Design, found: Sequence[Fate]) -> dict[str, list[Fate]]:
    """Arms that start a stage from one checkpoint belong in one figure. A probe's arms always do."""
    keys = {(run.arm, run.stage): run.key for run in reversed(design.runs)}
    groups: dict[tuple[str, ...], list[Fate]] = {}
    for fate in found:
        arm = arm_named(design, fate.arm)
        parent = path[-1].parent if (path := path_to(arm, fate.stage)) else fate.stage
        start = keys.get((arm.name, split_step(parent)[0]), arm.base) if fate.kind == "fates" else ""
        groups.setdefault((fate.eval, fate.stage, start), []).append(fate)
    titled = {}
    for (name, stage, _), group in groups.items():
        alone = sum(other[:2] == (name, stage) for other in groups) == 1
        others = " and others" if len(group) > 2 else "".join(f" and {code(fate.arm)}" for fate in group[1:])
        where = "" if alone else f", {code(group[0].arm)}{others}"
        titled[f"{code(name)} after {code(stage)}{where}"] = group
    return titled


def _name(figure: str, title: str) -> str:
    return "-".join([figure, *without_backticks(title).replace(",", "").split()])


def _fate_map(design: Design, title: str, group: Sequence[Fate]) -> Iterator[Chart]:
    fill = [metric for metric in PARTS[group[0].kind].values() if group[0].has(metric)][-1]
    styles, places = arm_styles(design), []
    for fate in group:
        for numbers in fate.replicates:
            used, room, kept = (numbers.get(metric) for metric in ("U", "A", fill))
            named = not naming.name_fate(numbers, fill).startswith(naming.BROKEN)
            if named and room and used is not None and kept is not None:
                places.append(Place(*styles[fate.arm], used, room, kept))
    if places:
        data = FateMap(places, fill)
        yield Chart(_name("fate-map", title), f"Fate map: {title}", draw_fate_map, data, (4.6, 3.8))


def _gamma_charts(design: Design, found: Sequence[Fate]) -> Iterator[Chart]:
    """A line for each set of arms that differ in beta alone."""
    series: dict[str, dict[float, Fate]] = {}
    for fate in (fate for fate in found if fate.values("gamma")):
        arm = arm_named(design, fate.arm)
        for stage in (stage for stage in arm.stages if stage.name == fate.stage and stage.kind == "world"):
            settings = dict(stage.settings)
            beta = settings.pop("beta", 0.0)
            factors = {factor: level for factor, level in arm.factors.items() if not factor.endswith("beta")}
            alike = json.dumps([fate.eval, fate.stage, arm.base, factors, settings], sort_keys=True)
            series.setdefault(alike, {})[beta] = fate
    curves = [curve for curve in series.values() if len(curve) > 1][:7]
    betas = sorted({beta for curve in curves for beta in curve})
    lines: list[Line] = []
    for index, curve in enumerate(curves):
        first = curve[min(curve)]
        arm = arm_named(design, first.arm)
        objective = path_to(arm, first.stage)[-1].settings["objective"]
        label = ", ".join([objective, *(level for f, level in arm.factors.items() if not f.endswith("beta"))])
        if any(line.label == label for line in lines):
            label += f" (as {first.arm})"
        points = [(betas.index(beta), curve[beta].values("gamma")) for beta in sorted(curve)]
        seed_x, seed_y = [x for x, ys in points for _ in ys], [y for _, ys in points for y in ys]
        lines.append(Line(label, look(index), [x for x, _ in points], [fmean(ys) for _, ys in points]))
        lines.append(Line(label, look(index), seed_x, seed_y, faint=True, joined=False))
    if lines:
        ticks = [(at, f"{beta:g}") for at, beta in enumerate(betas)]
        data = Lines(lines, "beta (in equal steps)", "gamma", ticks, [(0, ""), (1, "the anchored optimum")])
        yield data.chart("gamma-against-beta", "Gamma against beta")


def _courses(design: Design, results: Results, kind: str) -> Iterator[Chart]:
    for table in results.scores.tables.values():
        if table.info.kind == kind and table.metric in PARTS[kind].values():
            for stage in dict.fromkeys(name for name, step in map(split_step, table.stages()) if step):
                chart, title = eval_chart(design, table, stage), f"{table.metric} during {code(stage)}"
                yield replace(chart, name=f"{chart.name}-{table.metric.lower()}", title=title)


def _details(design: Design, group: Sequence[Fate]) -> Iterator[tuple[str, SeriesStyle, list[Detail]]]:
    """The reference, if it was measured, and then each arm: every seed's figures."""
    arms, styles = [fate.arm for fate in group], arm_styles(design)
    own = [detail for detail in design.details if detail.eval == group[0].eval and detail.arm in arms]
    earlier = [detail for detail in own if detail.data["is_reference"] and detail.arm == arms[0]]
    if earlier:
        label = f"reference ({earlier[0].stage})"
        yield label, SeriesStyle(INK, "o"), [detail for detail in earlier if detail.stage == earlier[0].stage]
    for fate in group:
        yield *styles[fate.arm], [d for d in own if (d.arm, d.stage) == (fate.arm, fate.stage)]


def _simplex(design: Design, title: str, group: Sequence[Fate]) -> Iterator[Chart]:
    if group[0].kind == "fates":
        views = [(label, seeds[0].data["simplex"]) for label, _, seeds in _details(design, group)]
        first = views[-1][1]
        decoded = [(label, view["decoded"]) for label, view in views if view["true"] == first["true"]]
        data = Simplex(first["corners"], first["true"], decoded[: _MOST_PANELS - 1])
        size = 4.6, 1.55 * math.ceil((1 + len(data.decoded)) / PANELS_PER_ROW)
        yield Chart(_name("simplex", title), f"Belief simplex: {title}", draw_simplex, data, size)


def _depth_charts(design: Design, title: str, group: Sequence[Fate]) -> Iterator[Chart]:
    details = list(_details(design, group))
    for metric, words in _DEPTH.items():
        lines = []
        for label, style, seeds in details:
            if metric in seeds[0].data["by_block"]:
                means = np.mean([seed.data["by_block"][metric] for seed in seeds], axis=0).tolist()
                lines.append(Line(label, style, list(range(1, len(means) + 1)), means, dots=len(means) <= 12))
        if lines:
            yield Lines(lines, "block", words).chart(_name(f"depth-{metric}", title), f"By depth: {title}")
