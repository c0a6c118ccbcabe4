"""The gap between an arm and its control on problems: by grade, by stage and across a sweep."""

from collections.abc import Iterator, Sequence

from forklab.report.blocks import Chart, Gallery, Number, Section, Table, quantity, section
from forklab.report.figures.grades import GUESSING, by_grade, interval_line, level_line, side_by_side
from forklab.report.figures.plots import Lines, arm_styles, draw_lines, look
from forklab.stats.grades import ItemGroup, asks_about_ceiling, grade_groups, item_groups_of, task_tables
from forklab.stats.interval import Interval
from forklab.stats.lineage import ancestors
from forklab.stats.records import ArmInfo, Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import Cell, Scores, ScoreTable
from forklab.stats.terms import add_up, cell_weights

MOST_CHARTS = 8
MOST_GROUPS = 20
MOST_LINES = 7

Cells = list[str | Number]
_GAP = "gap in pass@1 (points)"
_INTERVAL = ("95% low", "95% high")


def gaps(records: Records, results: Results) -> Section | None:
    design, scores = records.design, results.scores
    if not asks_about_ceiling(design):
        return None
    tables, arms = task_tables(scores), [arm for arm in design.arms if arm.control]
    grades = grade_groups(tables)
    drawn = 1 < len(grades) <= MOST_GROUPS
    swept = any(arm.factors for arm in arms)
    levels = _level_charts(design, scores, grades) if drawn and not swept else ()
    over_grades = _gap_charts(design, scores, grades, arms) if drawn and arms else ()
    over_sweep = [chart for table in tables for chart in _sweep_charts(scores, table, arms)]
    return section(
        ("The gap by grade" if len(grades) > 1 else "The gap on tasks")
        if arms and tables
        else "Scores by grade",
        Gallery(
            [*over_sweep, *over_grades][:MOST_CHARTS],
            "A gap is the arm minus its control, so zero means that it is closed. Bars are 95% intervals, "
            "not adjusted for their number."
            + " With one seed they cover items only."
            * (len(scores.seeds) == 1),
        ),
        Gallery(
            [*levels, *_byte_charts(design, scores)][:MOST_CHARTS],
            "Means over seeds. A guess is an answer drawn from other problems of the same standard.",
        ),
        _by_stage(scores, tables, arms),
        _by_level(scores, tables, arms),
    )


def _gap(arm: ArmInfo, stage: str) -> dict[Cell, float]:
    return cell_weights(arm.name, arm.control, [stage])


def _ends(design: Design, table: ScoreTable) -> list[str]:
    """The first measured stage, and those that no measured stage continues."""
    stages = table.whole_stages()
    continued = {name for stage in stages for name in ancestors(design.arms[0], stage)}
    return [stage for stage in stages if stage == stages[0] or stage not in continued]


def _level_charts(design: Design, scores: Scores, grades: Sequence[ItemGroup]) -> Iterator[Chart]:
    guessing = level_line("guessing", GUESSING, [subset.guessing(design, "pass@1") for subset in grades])
    for stage in _ends(design, grades[0].table):
        lines = [
            level_line(label, style, [subset.mean(scores, arm, stage) for subset in grades])
            for arm, (label, style) in arm_styles(design).items()
        ]
        yield by_grade(f"grades-{stage}", f"After {stage}", grades, [*lines, guessing], "pass@1 (%)")


def _gap_charts(
    design: Design, scores: Scores, grades: Sequence[ItemGroup], arms: list[ArmInfo]
) -> Iterator[Chart]:
    """With a sweep, a chart for each stage and a line for each arm. Without, the other way round."""
    stages = _ends(design, grades[0].table)
    charts: dict[str, list[tuple[str, ArmInfo, str]]]
    if any(arm.factors for arm in arms):
        charts = {f"Gap after {stage}": [(arm.name, arm, stage) for arm in arms] for stage in stages}
    else:
        charts = {f"{arm.name} minus {arm.control}": [(f"after {s}", arm, s) for s in stages] for arm in arms}
    for title, members in charts.items():
        lines = [
            interval_line(label, look(index), [subset.measure(scores, _gap(arm, stage)) for subset in grades])
            for index, (label, arm, stage) in enumerate(members)
        ]
        if len(lines) <= MOST_LINES:
            yield by_grade(f"gaps-{title}", title, grades, lines, _GAP)


def _series(arms: Sequence[ArmInfo]) -> Iterator[tuple[str, list[ArmInfo]]]:
    """For each swept factor, the arms that differ in it alone."""
    series: dict[tuple[str, ...], list[ArmInfo]] = {}
    for arm in arms:
        for factor in arm.factors:
            others = [level for name, level in arm.factors.items() if name != factor]
            series.setdefault((factor, arm.family, *others), []).append(arm)
    return ((key[0], members) for key, members in series.items() if len(members) > 1)


def _sweep_charts(scores: Scores, table: ScoreTable, arms: Sequence[ArmInfo]) -> Iterator[Chart]:
    for factor, members in _series(arms):
        lines = [
            interval_line(
                f"after {stage}", look(n), [ItemGroup(table).measure(scores, _gap(a, stage)) for a in members]
            )
            for n, stage in enumerate(table.whole_stages()[:MOST_LINES])
        ]
        ticks = list(enumerate(arm.factors[factor] for arm in members))
        held = "".join(f", {name} {level}" for name, level in members[0].factors.items() if name != factor)
        title = f"Gap of {members[0].family} on {table.info.name}{held}"
        data = Lines(side_by_side(lines), factor, _GAP, ticks, rules=[(0, "")])
        yield Chart(f"gaps-{factor}-{members[0].family}-{table.info.name}{held}", title, draw_lines, data)


def _byte_charts(design: Design, scores: Scores) -> Iterator[Chart]:
    for (name, metric), table in scores.tables.items():
        grades = item_groups_of(table) if metric == "bits_per_byte" else []
        for stage in table.whole_stages()[-1:] if 1 < len(grades) <= MOST_GROUPS else ():
            lines = [
                level_line(label, style, [subset.mean(scores, arm, stage) for subset in grades], scale=1)
                for arm, (label, style) in arm_styles(design).items()
            ]
            yield by_grade(f"bytes-{name}", f"{name} after {stage}", grades, lines, "bits per byte")


def signed_interval(found: Interval | None) -> Cells:
    values = (found.estimate, *found.bounds()) if found else ()
    return [quantity(value, rate=True, signed=True) for value in values] or [""] * 3


def _scores_and_gap(scores: Scores, whole: ItemGroup, arm: ArmInfo, stage: str) -> Cells:
    means = (whole.mean(scores, name, stage) for name in (arm.name, arm.control or ""))
    return [
        *(quantity(mean, True) for mean in means),
        *signed_interval(whole.measure(scores, _gap(arm, stage))),
    ]


def _by_stage(scores: Scores, tables: Sequence[ScoreTable], arms: Sequence[ArmInfo]) -> Table:
    rows: list[Cells] = []
    for table in tables:
        for arm in arms:
            for stage in table.whole_stages():
                start = next((name for name in ancestors(arm, stage) if name in table.whole_stages()), "")
                change = add_up([_gap(arm, stage), _gap(arm, start)], [1, -1])
                found = ItemGroup(table).measure(scores, change) if start else None
                own = _scores_and_gap(scores, ItemGroup(table), arm, stage)
                rows.append([table.info.name, arm.name, stage, *own, start, *signed_interval(found)])
    return Table(
        "gaps",
        "What each stage does to the gap",
        [
            "eval",
            "arm",
            "stage",
            "pass@1",
            "control",
            "gap",
            *_INTERVAL,
            "since",
            "change",
            "its low",
            "its high",
        ],
        rows,
        "In points, over all grades. A gap can also close because the control gets worse.",
        folded=len(rows) > 12,
    )


def _by_level(scores: Scores, tables: Sequence[ScoreTable], arms: Sequence[ArmInfo]) -> Table:
    rows: list[Cells] = []
    for table in tables:
        stage = table.whole_stages()[-1]
        for _, (first, *later) in _series(arms):
            for arm in (first, *later):
                change = add_up([_gap(arm, stage), _gap(first, stage)], [1, -1])
                found = None if arm is first else ItemGroup(table).measure(scores, change)
                own = _scores_and_gap(scores, ItemGroup(table), arm, stage)
                rows.append([table.info.name, arm.name, stage, *own, *signed_interval(found)])
    return Table(
        "gaps-swept",
        "What the sweep does to the gap",
        ["eval", "arm", "stage", "pass@1", "control", "gap", *_INTERVAL, "change", "its low", "its high"],
        rows,
        "In points, after the last stage. The change is from the gap at the sweep's first level.",
        folded=len(rows) > 12,
    )
