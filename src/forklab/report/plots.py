"""The style of every figure, and the three kinds of plot that the standard sections use."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forklab.report.blocks import Chart
from forklab.report.names import names_of
from forklab.stats.records import Design
from forklab.study.evals import Direction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK, GREY = "#1d2330", "#5f6672"
# Okabe and Ito's blue and vermilion, which people with any common colour blindness can tell apart.
# They mean better and worse here and in page.css, so no arm or series has either.
BETTER, WORSE = "#0072b2", "#d55e00"
COLOURS = ("#009e73", "#882e72", "#bfa100", "#cc79a7", "#000000", "#7a5c3e", "#8fae4f")
MARKERS = ("o", "^", "D", "v", "P", "X", "*", "h")
MOST_KEYS = 24  # in a legend
STYLE = {
    "text.parse_math": False,  # names come from users, so a `$` must not start a formula
    "font.size": 9.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#9aa1ad",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ebef",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "forklab",
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class SeriesStyle:
    """A colour with its own marker, so that colour is never the only cue."""

    colour: str
    marker: str


def look(index: int) -> SeriesStyle:
    return SeriesStyle(COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)])


CONTROL = SeriesStyle(GREY, "s")
# A result with no verdict has no interval, and the colour of the page's doubts.
WITHHELD = SeriesStyle("#7a6200", "d")


def outcome_style(outcome: str) -> SeriesStyle:
    """Only `better` and `worse` have a colour. An undecided outcome is paler than a decided one."""
    colours = {"better": BETTER, "worse": WORSE, "undecided": GREY}
    return SeriesStyle(colours.get(outcome, INK), "o")


def direction_of(sign: int) -> Direction | None:
    if not sign:
        return None
    return "higher" if sign > 0 else "lower"


def sign_of(better: Direction | None) -> int:
    return {"higher": 1, "lower": -1, None: 0}[better]


def with_direction(label: str, better: Direction | None) -> str:
    """An axis label that says which way is better, if that is known."""
    return f"{label}\n{better} is better" if better else label


def arm_styles(design: Design) -> dict[str, tuple[str, SeriesStyle]]:
    """Each arm's legend entry and look. In a large sweep, the arms of a family share one."""
    swept = len(design.arms) > len(COLOURS)
    labels = {arm.name: arm.family if swept else arm.name for arm in design.arms}
    labels |= {name: f"{labels[name]} (control)" for name in names_of(design).controls}
    controls = list(dict.fromkeys(labels[arm.control] for arm in design.arms if arm.control))
    grey = controls if len(controls) == 1 else []
    others = [label for label in dict.fromkeys(labels.values()) if label not in grey]
    styles = {label: look(index) for index, label in enumerate(others)}
    styles |= dict.fromkeys(grey, CONTROL)
    return {name: (label, styles[label]) for name, label in labels.items()}


@dataclass(frozen=True)
class Line:
    """A None in `y` breaks the line."""

    label: str
    look: SeriesStyle
    x: Sequence[float]
    y: Sequence[float | None]
    faint: bool = False  # a single seed
    dots: bool = True
    bars: Sequence[tuple[float, float, float]] = ()  # x, low, high
    joined: bool = True


@dataclass(frozen=True)
class Lines:
    lines: Sequence[Line]
    x_label: str
    y_label: str
    ticks: Sequence[tuple[float, str]] = ()
    rules: Sequence[tuple[float, str]] = ()  # horizontal, with a label or ""
    percent: bool = False  # shows all of 0-100, so that headroom is visible and noise is not magnified
    margin: float | None = None  # a band around zero
    marks: Sequence[tuple[float, str]] = ()  # vertical rules
    places: bool = False  # Whether `y` is a rank, so that 1 is at the top.

    def chart(self, name: str, title: str) -> Chart:
        labels = list(dict.fromkeys(line.label for line in self.lines))
        # A long legend must not squeeze the plot.
        rows = math.ceil(len(labels) / _legend_columns(labels)) if 0 < len(labels) <= MOST_KEYS else 0
        return Chart(name, title, draw_lines, self, (4.6, 3.3 + 0.2 * max(rows - 2, 0)))


def draw_lines(figure: "Figure", data: Lines) -> None:
    axes = figure.subplots()
    legend = {}
    # Many seeds are drawn more faintly, so that they do not hide their means.
    faint_points = sum(y is not None for line in data.lines if line.faint and line.dots for y in line.y)
    faintness = 0.45 if faint_points < 80 else 0.18
    for line in sorted(data.lines, key=lambda line: not line.faint):
        (handle,) = axes.plot(
            line.x,
            [math.nan if y is None else y for y in line.y],
            color=line.look.colour,
            marker=line.look.marker,
            markevery=None if line.dots else [-1],  # Colours repeat among many arms, so each line has one.
            markersize=3.2 if line.faint else 6,
            markeredgewidth=0 if line.faint else 0.6,
            markeredgecolor="white",
            linewidth=(0.8 if line.faint else 2) if line.joined else 0,
            alpha=faintness if line.faint else 1,
        )
        if line.bars:
            axes.vlines(*zip(*line.bars, strict=True), color=line.look.colour, linewidth=1.4)
        legend[line.label] = handle
    for height, label in data.rules:
        axes.axhline(height, color=GREY, linewidth=0.8, linestyle="--" if label else "-", zorder=1)
        if label:
            transform = axes.get_yaxis_transform()
            axes.text(0.01, height, label, color=GREY, size=8, va="bottom", transform=transform)
    for x, label in data.marks:
        axes.axvline(x, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
        axes.text(
            x, 1, label, color=GREY, size=8, ha="center", va="bottom", transform=axes.get_xaxis_transform()
        )
    if data.margin:
        axes.axhspan(-data.margin, data.margin, color=GREY, alpha=0.12, linewidth=0)
    if data.ticks:
        crowded = sum(len(label) + 2 for _, label in data.ticks) > 44
        tilt: dict[str, Any] = {"rotation": 30, "ha": "right"} if crowded else {}
        axes.set_xticks([x for x, _ in data.ticks], [shortened(label, 18) for _, label in data.ticks], **tilt)
        if len(data.ticks) == 1:
            axes.set_xlim(data.ticks[0][0] - 0.5, data.ticks[0][0] + 0.5)
        else:
            axes.margins(x=0.1)
    elif all(x == int(x) for line in data.lines for x in line.x):
        axes.locator_params(axis="x", integer=True, nbins=6)
    if data.places:
        axes.invert_yaxis()
        axes.set_yticks(sorted({1, *(int(y) for y in axes.get_yticks() if 1 <= y <= axes.get_ylim()[0])}))
    if data.percent:
        axes.set_ylim(-3, 103)
    axes.grid(axis="y")
    finish(figure, axes, data.x_label, data.y_label, legend)


@dataclass(frozen=True)
class Estimate:
    label: str
    look: SeriesStyle
    value: float | None
    low: float | None
    high: float | None
    seeds: Sequence[float] = ()
    bold: bool = False
    remark: str = ""  # A word or a number at the end of its row in a forest.


@dataclass(frozen=True)
class Forest:
    rows: Sequence[Estimate | str]  # text is a heading
    x_label: str
    margin: float | None = None
    from_zero: bool = True  # Scores, unlike differences, need no line at zero.
    one_sided: bool = False  # Whether the margin's band starts at zero.
    better: Direction | None = None  # The side that is marked as better.
    control: tuple[float, str] | None = None  # Where a named rule marks the control.
    limit: float | None = None  # A bar that reaches further ends here, in an arrow.
    baseline: float | None = None  # What guessing scores.

    def estimates(self) -> list[Estimate]:
        return [row for row in self.rows if isinstance(row, Estimate) and row.value is not None]

    def key(self) -> Iterator[str]:
        """Explains the marks that mean the same in every forest."""
        if any(row.look == WITHHELD for row in self.estimates()):
            yield "A diamond has no interval, since its verdict is withheld."
        if self.margin:
            yield "The grey band is the margin: a gap within it is too small to matter."

    def labels(self) -> list[tuple[str, str]]:
        """Each row's name and the label under it. Many short names get one line each, to fit a screen."""
        texts = [row if isinstance(row, str) else row.label for row in self.rows]
        if len(texts) > 12 and not any("\n" in text for text in texts) and max(map(len, texts)) <= 32:
            return [(shortened(text, 32), "") for text in texts]
        # A swept arm's name has no space at which to wrap.
        spaced = (re.sub(r"(?<=\w)(?=\[)|(?<=,)(?=\w+=)", " ", text).partition("\n") for text in texts)
        return [(wrapped(name, 26), wrapped(label, 26)) for name, _, label in spaced]

    def chart(self, name: str, title: str, key: tuple[str, ...] = ()) -> Chart:
        lines = max((len("\n".join(parts).splitlines()) for parts in self.labels()), default=1)
        roomy = 0.6 if len(self.rows) <= 4 else 0.34
        each = max(0.15 * lines + 0.03, roomy if len(self.rows) <= 12 else 0)
        height = 1.15 + each * max(len(self.rows), 2)
        return Chart(name, title, draw_forest, self, (4.6, height), key)


def draw_forest(figure: "Figure", data: Forest) -> None:
    axes, thickness = figure.subplots(), 1 if len(data.rows) <= 12 else 0.6
    for at, row in enumerate(data.rows):
        if isinstance(row, str) or row.value is None:
            continue
        colour = row.look.colour
        axes.plot(row.seeds, [at + 0.26] * len(row.seeds), "o", color=colour, ms=3.2, mew=0, alpha=0.5)
        if row.low is not None and row.high is not None:
            low, high = (min(end, data.limit or math.inf) for end in (row.low, row.high))
            axes.plot([low, high], [at, at], color=colour, linewidth=thickness * (2.6 if row.bold else 1.5))
            if high < row.high:
                axes.plot(high, at, ">", color=colour, ms=4, mew=0)
        axes.plot(row.value, at, row.look.marker, color=colour, ms=8 if row.bold else 6, mec="white", mew=0.6)
        if row.remark:
            beside = axes.get_yaxis_transform()
            axes.text(1.02, at, row.remark, color=colour, size=8.5, va="center", transform=beside)
    if data.from_zero:
        axes.axvline(0, color=GREY, linewidth=0.9, zorder=1)
    if data.baseline is not None:
        axes.axvline(data.baseline, color=GREY, linewidth=0.9, linestyle=":", zorder=1)
        axes.text(data.baseline, 0.01, " baseline", color=GREY, size=8, transform=axes.get_xaxis_transform())
    _mark_sides(axes, data)
    if data.margin:
        axes.axvspan(0 if data.one_sided else -data.margin, data.margin, color=GREY, alpha=0.12, linewidth=0)
    _name_rows(axes, data)
    axes.set_ylim(len(data.rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="x")
    figure.supxlabel(wrapped(data.x_label, 60, 3), size=9.5)


def _name_rows(axes: "Axes", data: Forest) -> None:
    """A label stands under its name in grey italics. Blank lines in each text leave room for the other."""
    labels = data.labels()
    size = 9.5 if len(labels) <= 12 else 8.5
    names = [name + "\n" * len(label.splitlines()) for name, label in labels]
    axes.set_yticks(range(len(names)), names, size=size, va="center")
    for tick, row in zip(axes.get_yticklabels(), data.rows, strict=True):
        if isinstance(row, str):
            tick.set(fontweight="bold")
    style: dict[str, Any] = {
        "color": GREY,
        "style": "italic",
        "size": size - 1,
        "ha": "right",
        "va": "center",
    }
    for at, (name, label) in enumerate(labels):
        if label:
            text = "\n" * len(name.splitlines()) + label
            axes.annotate(text, (0, at), (-3.5, -1), axes.get_yaxis_transform(), "offset points", **style)


def _mark_sides(axes: "Axes", data: Forest) -> None:
    """The control's name stands over its rule, and above that an arrow points to the better side."""
    if data.control:
        x, name = data.control
        axes.axvline(x, color=GREY, linewidth=0.9, linestyle="--", zorder=1)
        low, high = axes.get_xlim()
        side = ("left", "center", "right")[min(2, int(3 * (x - low) / (high - low)))]
        above = axes.get_xaxis_transform()
        axes.text(x, 1, shortened(name, 30), color=GREY, size=8.5, ha=side, va="bottom", transform=above)
    if data.better:
        ends = [("← worse", WORSE), ("better →", BETTER)]
        if data.better == "lower":
            ends = [("← better", BETTER), ("worse →", WORSE)]
        for x, (text, colour) in enumerate(ends):
            style: dict[str, Any] = {"color": colour, "size": 8.5, "ha": "right" if x else "left"}
            lift = (0, 15 if data.control else 4)
            axes.annotate(text, (x, 1), lift, "axes fraction", "offset points", **style)


@dataclass(frozen=True)
class Crosses:
    points: Sequence[tuple[Estimate, Estimate]]  # x and y; the label and look are x's
    x_label: str
    y_label: str


def draw_crosses(figure: "Figure", data: Crosses) -> None:
    axes = figure.subplots()
    legend = {}
    for x, y in data.points:
        if x.value is None or y.value is None:
            continue
        colour = x.look.colour
        if x.low is not None and x.high is not None:
            axes.plot([x.low, x.high], [y.value] * 2, color=colour, linewidth=1.2, alpha=0.7)
        if y.low is not None and y.high is not None:
            axes.plot([x.value] * 2, [y.low, y.high], color=colour, linewidth=1.2, alpha=0.7)
        (legend[x.label],) = axes.plot(x.value, y.value, x.look.marker, color=colour, ms=7, mec="white")
    axes.axhline(0, color=GREY, linewidth=0.8, zorder=1)
    axes.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    finish(figure, axes, data.x_label, data.y_label, legend)


def finish(figure: "Figure", axes: "Axes", x_label: str, y_label: str, legend: dict[str, Any]) -> None:
    axes.set(xlabel=wrapped(x_label, 52), ylabel=wrapped(y_label, 32))
    labels = [shortened(label, 48) for label in legend]
    if 0 < len(labels) <= MOST_KEYS:
        columns = _legend_columns(labels)
        handles, placeholders = list(legend.values()), ["."] * len(labels)
        keys = figure.legend(handles, placeholders, loc="outside upper center", ncols=columns)
        # The labels are set afterwards, because matplotlib leaves out one that starts with an underscore.
        for text, label in zip(keys.get_texts(), labels, strict=True):
            text.set_text(label)
        for key in filter(None, keys.legend_handles):
            key.set(alpha=1, linewidth=2)


def _legend_columns(labels: Sequence[str]) -> int:
    return max(1, min(len(labels), 56 // (min(max(map(len, labels)), 48) + 7)))


def shortened(text: str, width: int) -> str:
    """Cuts the middle, since a sweep's names differ at their ends. SVG cannot hold control characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def wrapped(text: str, width: int, lines: int = 2) -> str:
    """What follows a first line break is wrapped apart, as an arm's label or a direction is."""
    parts = (textwrap.wrap(shortened(part, lines * width), width) for part in text.split("\n", 1))
    return "\n".join(line for part in parts for line in part)
