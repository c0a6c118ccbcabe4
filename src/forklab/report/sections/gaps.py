"""The gap between an arm and its control on problems: by grade, by stage and across a sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from forklab.report.blocks import Cells, Chart, Gallery, Section, Table, quantity, section, signed_cells
from forklab.report.names import without_backticks
from forklab.report.plots import WITHHELD, Line, Lines, SeriesStyle, arm_styles, look
from forklab.report.sections.withheld import withheld_arms, withheld_note
from forklab.stats.grades import ItemGroup, asks_about_ceiling, grade_groups, item_groups_of, task_tables
from forklab.stats.interval import Interval
from forklab.stats.lineage import ancestors
from forklab.stats.records import ArmInfo, Cell, Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import Scores, ScoreTable
from forklab.stats.terms import add_up, cell_weights
from forklab.tasks.problems import GRADES
from forklab.wording import code

MOST_CHARTS = 8
MOST_GROUPS = 20
MOST_LINES = 7
GUESSING = SeriesStyle("#b8bdc7", "X")

Arms = Sequence[ArmInfo]
_GAP = "gap in pass@1 (points)\nhigher is better"
_COLUMNS = ("eval", "arm", "stage", "pass@1", "control", "gap", "95% low", "95% high")
_CHANGE = ("change", "its low", "its high")


def gaps(records: Records, results: Results) -> Section | None:
    design, scores = records.design, results.scores
    if not asks_about_ceiling(design):
        return None
    tables, arms = task_tables(scores), [arm for arm in design.arms if arm.control]
    grades = grade_groups(tables)
    drawn = 1 < len(grades) <= MOST_GROUPS
    swept = any(arm.factors for arm in arms)
    levels = _level_charts(design, scores, grades) if drawn and not swept else ()
    over_grades = _gap_charts(results, grades, arms) if drawn and arms else ()
    over_sweep = [chart for table in tables for chart in _sweep_charts(results, table, arms)]
    title = "The gap by grade" if len(grades) > 1 else "The gap on tasks"
    on_gaps = (
        "A gap is the arm minus its control, so zero means that it is closed. Bars are 95% intervals, "
        "not adjusted for their number."
    )
    if len(scores.seeds) == 1:
        on_gaps += " With one seed they cover items only."
    on_levels = "Means over seeds. A guess is an answer drawn from other problems of the same standard."
    return section(
        title if arms and tables else "Scores by grade",
        withheld_note(results, {table.info.name for table in tables}),
        Gallery([*over_sweep, *over_grades][:MOST_CHARTS], on_gaps),
        Gallery([*levels, *_byte_charts(design, scores)][:MOST_CHARTS], on_levels),
        _by_stage(results, tables, arms),
        _by_level(results, tables, arms),
    )


def _gap(arm: ArmInfo, stage: str) -> dict[Cell, float]:
    return cell_weights(arm.name, arm.control, [stage])


def _is_withheld(results: Results, table: ScoreTable, arm: ArmInfo, stage: str) -> bool:
    return arm.name in withheld_arms(results, table.info.name, [stage])


def _gap_lines(
    results: Results, label: str, style: SeriesStyle, gaps: Sequence[tuple[ItemGroup, ArmInfo, str]]
) -> list[Line]:
    """A gap with no verdict leaves the line, and stands alone with no bar."""
    found = [subset.measure(results.scores, _gap(arm, stage)) for subset, arm, stage in gaps]
    held = [_is_withheld(results, subset.table, arm, stage) for subset, arm, stage in gaps]
    kept = [None if withheld else gap for gap, withheld in zip(found, held, strict=True)]
    alone = [gap.estimate if gap and withheld else None for gap, withheld in zip(found, held, strict=True)]
    lines = [interval_line(label, style, kept)] if not all(held) else []
    return [*lines, replace(level_line("withheld", WITHHELD, alone), joined=False)] if any(held) else lines


def _ends(design: Design, table: ScoreTable) -> list[str]:
    """The first measured stage, and the stages that no measured stage continues."""
    stages = table.whole_stages()
    continued = {name for stage in stages for name in ancestors(design.arms[0], stage)}
    return [stage for stage in stages if stage == stages[0] or stage not in continued]


def _arm_lines(design: Design, scores: Scores, grades: list[ItemGroup], stage: str, scale: int) -> list[Line]:
    return [
        level_line(label, style, [subset.mean(scores, arm, stage) for subset in grades], scale)
        for arm, (label, style) in arm_styles(design).items()
    ]


def _level_charts(design: Design, scores: Scores, grades: list[ItemGroup]) -> Iterator[Chart]:
    guessing = level_line("guessing", GUESSING, [subset.guessing(design, "pass@1") for subset in grades])
    for stage in _ends(design, grades[0].table):
        lines = [*_arm_lines(design, scores, grades, stage, scale=100), guessing]
        yield by_grade(f"grades-{stage}", f"After {code(stage)}", grades, lines, "pass@1 (%)")


def _gap_charts(results: Results, grades: list[ItemGroup], arms: Arms) -> Iterator[Chart]:
    """With a sweep, a chart for each stage and a line for each arm. Without, the other way round."""
    stages = _ends(results.design, grades[0].table)
    charts: dict[str, list[tuple[str, ArmInfo, str]]]
    if any(arm.factors for arm in arms):
        charts = {f"Gap after {code(stage)}": [(arm.name, arm, stage) for arm in arms] for stage in stages}
    else:
        charts = {
            f"{code(arm.name)} minus {code(arm.control or '')}": [(f"after {s}", arm, s) for s in stages]
            for arm in arms
        }
    for title, members in charts.items():
        lines = [
            line
            for index, (label, arm, stage) in enumerate(members)
            for line in _gap_lines(results, label, look(index), [(subset, arm, stage) for subset in grades])
        ]
        if len(members) <= MOST_LINES:
            yield by_grade(f"gaps-{without_backticks(title)}", title, grades, lines, _GAP)


def _series(arms: Arms) -> Iterator[tuple[str, list[ArmInfo]]]:
    """For each swept factor, the arms that differ in it alone."""
    series: dict[tuple[str, ...], list[ArmInfo]] = {}
    for arm in arms:
        for factor in arm.factors:
            others = [level for name, level in arm.factors.items() if name != factor]
            series.setdefault((factor, arm.family, *others), []).append(arm)
    return ((key[0], members) for key, members in series.items() if len(members) > 1)


def _sweep_charts(results: Results, table: ScoreTable, arms: Arms) -> Iterator[Chart]:
    for factor, members in _series(arms):
        lines = []
        for index, stage in enumerate(table.whole_stages()[:MOST_LINES]):
            points = [(ItemGroup(table), arm, stage) for arm in members]
            lines += _gap_lines(results, f"after {stage}", look(index), points)
        ticks = list(enumerate(arm.factors[factor] for arm in members))
        held = "".join(f", {name} {level}" for name, level in members[0].factors.items() if name != factor)
        title = f"Gap of {code(members[0].family)} on {code(table.info.name)}{held}"
        data = Lines(side_by_side(lines), factor, _GAP, ticks, rules=[(0, "")])
        yield data.chart(f"gaps-{factor}-{members[0].family}-{table.info.name}{held}", title)


def _byte_charts(design: Design, scores: Scores) -> Iterator[Chart]:
    for (name, metric), table in scores.tables.items():
        grades = item_groups_of(table) if metric == "bits_per_byte" else []
        for stage in table.whole_stages()[-1:] if 1 < len(grades) <= MOST_GROUPS else ():
            lines = _arm_lines(design, scores, grades, stage, scale=1)
            yield by_grade(
                f"bytes-{name}", f"{code(name)} after {code(stage)}", grades, lines, "bits per byte"
            )


def signed_interval(found: Interval | None) -> Cells:
    return signed_cells(found.estimate, *found.bounds(), rate=True) if found else ["", "", ""]


def _gap_cells(
    results: Results, table: ScoreTable, arm: ArmInfo, stage: str, change: Interval | None
) -> tuple[Cells, Cells]:
    """The two scores with their gap, and the cells of a change in that gap."""
    scores, whole = results.scores, ItemGroup(table)
    means = (quantity(whole.mean(scores, name, stage), True) for name in (arm.name, arm.control or ""))
    gap, changed = signed_interval(whole.measure(scores, _gap(arm, stage))), signed_interval(change)
    if _is_withheld(results, table, arm, stage):
        gap, changed = [gap[0], "withheld", "withheld"], [changed[0], "", ""]
    return [*means, *gap], changed


def _by_stage(results: Results, tables: Sequence[ScoreTable], arms: Arms) -> Table:
    rows: list[Cells] = []
    for table in tables:
        for arm in arms:
            for stage in table.whole_stages():
                start = next((name for name in ancestors(arm, stage) if name in table.whole_stages()), "")
                change = add_up([_gap(arm, stage), _gap(arm, start)], [1, -1])
                found = ItemGroup(table).measure(results.scores, change) if start else None
                own, changed = _gap_cells(results, table, arm, stage, found)
                rows.append([table.info.name, arm.name, stage, *own, start, *changed])
    caption = "In points, over all grades. A gap can also close because the control gets worse."
    return Table("gaps", "What each stage does to the gap", [*_COLUMNS, "since", *_CHANGE], rows, caption)


def _by_level(results: Results, tables: Sequence[ScoreTable], arms: Arms) -> Table:
    rows: list[Cells] = []
    for table in tables:
        stage = table.whole_stages()[-1]
        for _, (first, *later) in _series(arms):
            for arm in (first, *later):
                change = add_up([_gap(arm, stage), _gap(first, stage)], [1, -1])
                found = None if arm is first else ItemGroup(table).measure(results.scores, change)
                own, changed = _gap_cells(results, table, arm, stage, found)
                rows.append([table.info.name, arm.name, stage, *own, *changed])
    caption = "In points, after the last stage. The change is from the gap at the sweep's first level."
    return Table("gaps-swept", "What the sweep does to the gap", [*_COLUMNS, *_CHANGE], rows, caption)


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
