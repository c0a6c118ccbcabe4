"""Lines over grades, or over any other row of labelled places."""

from collections.abc import Sequence
from dataclasses import replace

from forklab.report.blocks import Chart
from forklab.report.figures.plots import Line, Lines, SeriesStyle
from forklab.stats.grades import ItemGroup
from forklab.stats.interval import Interval
from forklab.tasks.problems import GRADES

GUESSING = SeriesStyle("#b8bdc7", "X")


def level_line(label: str, look: SeriesStyle, values: Sequence[float | None], scale: float = 100) -> Line:
    return Line(label, look, range(len(values)), [None if y is None else scale * y for y in values])


def interval_line(label: str, look: SeriesStyle, intervals: Sequence[Interval | None]) -> Line:
    bounds = [(x, *found.bounds()) for x, found in enumerate(intervals) if found]
    bars = [(x, 100 * low, 100 * high) for x, low, high in bounds if low is not None and high is not None]
    line = level_line(label, look, [found.estimate if found else None for found in intervals])
    return replace(line, bars=bars)


def side_by_side(lines: Sequence[Line]) -> list[Line]:
    """Shifts each line a little, so that equal values and their bars do not hide each other."""
    shifts = [(index - (len(lines) - 1) / 2) * min(0.07, 0.4 / len(lines)) for index in range(len(lines))]
    return [
        replace(line, x=[x + by for x in line.x], bars=[(x + by, low, high) for x, low, high in line.bars])
        for line, by in zip(lines, shifts, strict=True)
    ]


def by_grade(name: str, title: str, grades: Sequence[ItemGroup], lines: list[Line], y_label: str) -> Chart:
    """A chart in % shows the whole scale, and one in points has a rule at zero."""
    groups = [subset.group or "" for subset in grades]
    x_label = "grade" if set(groups) <= set(GRADES) else "group"
    rules = [(0, "")] if "points" in y_label else []
    data = Lines(side_by_side(lines), x_label, y_label, list(enumerate(groups)), rules, "%" in y_label)
    return data.chart(name, title)
