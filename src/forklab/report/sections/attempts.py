"""What lies behind pass@1: more tries, confidence, abstention, and examples that explain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from forklab.report.blocks import Chart, Gallery, Number, Section, Table, count, quantity, section
from forklab.report.figures.grades import GUESSING, by_grade, level_line
from forklab.report.figures.plots import Lines, arm_styles, draw_lines, look
from forklab.report.sections.gaps import MOST_CHARTS, MOST_GROUPS, signed_interval
from forklab.stats.grades import ItemGroup, grade_groups, item_groups_of, task_tables
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import Scores, ScoreTable

_MOST_ARMS = 3  # that get charts of their own


def attempts(records: Records, results: Results) -> Section | None:
    design, scores = records.design, results.scores
    tables = task_tables(scores)
    most = max((_ks(table)[-1] for table in tables), default=1)
    tries = [c for table in tables if 1 < _ks(table)[-1] == most for c in _try_charts(design, scores, table)]
    return section(
        "Tries, confidence and examples",
        Gallery(
            tries[:MOST_CHARTS],
            "pass@k is the chance that one of k replies is right. With many tries guessing gets there too, "
            "so only the distance above it shows a skill.",
        ),
        Gallery(
            list(_confidence_charts(design, scores, tables)),
            "Confidence is the chance that two replies give the same answer. It equals pass@1 for a model "
            "that knows what it knows. Abstention is the share of replies that say that they cannot answer.",
        ),
        _by_grade(design, scores, tables),
        _explanations(scores, tables),
    )


def _ks(table: ScoreTable) -> list[int]:
    return sorted(
        int(metric.removeprefix("pass@")) for metric in table.info.rates if metric.startswith("pass@")
    )


def _first_and_last(table: ScoreTable) -> list[str]:
    stages = table.whole_stages()
    return list(dict.fromkeys([stages[0], stages[-1]]))


def _try_charts(design: Design, scores: Scores, table: ScoreTable) -> Iterator[Chart]:
    ks, whole = _ks(table), ItemGroup(table)
    places, metrics = [math.log2(k) for k in ks], [f"pass@{k}" for k in ks]
    ticks = [(x, str(k)) for x, k in zip(places, ks, strict=True)][:: -2 if len(ks) > 6 else -1]
    for stage in _first_and_last(table):
        lines = [level_line("guessing", GUESSING, [whole.guessing(design, metric) for metric in metrics])]
        lines += [
            level_line(label, style, [whole.mean(scores, arm, stage, metric) for metric in metrics])
            for arm, (label, style) in arm_styles(design).items()
        ]
        data = Lines(
            [replace(line, x=places) for line in lines], "tries (k)", "pass@k (%)", ticks, percent=True
        )
        yield Chart(f"tries-{table.info.name}-{stage}", f"{table.info.name} after {stage}", draw_lines, data)


def _confidence_charts(design: Design, scores: Scores, tables: Sequence[ScoreTable]) -> Iterator[Chart]:
    grades = grade_groups([table for table in tables if "confidence" in table.info.rates])
    if not 1 < len(grades) <= MOST_GROUPS or len(design.arms) > _MOST_ARMS:
        return
    for stage in _first_and_last(grades[0].table):
        for arm in design.arms:
            lines = [
                level_line(
                    metric, look(index), [subset.mean(scores, arm.name, stage, metric) for subset in grades]
                )
                for index, metric in enumerate(("pass@1", "confidence", "abstention"))
            ]
            yield by_grade(f"confidence-{arm.name}-{stage}", f"{arm.name} after {stage}", grades, lines, "%")


def _places(tables: Sequence[ScoreTable]) -> Iterator[tuple[list[str | Number], ItemGroup, str, str]]:
    """Every group of every cell, with the first columns of its row."""
    for table in tables:
        subsets, stages = [*item_groups_of(table), ItemGroup(table)], table.whole_stages()
        for arm, stage in (cell for cell in table.cells if cell[1] in stages):
            for subset in subsets:
                yield (
                    [table.info.name, stage, arm, subset.group or "all", count(subset.items)],
                    subset,
                    arm,
                    stage,
                )


def _by_grade(design: Design, scores: Scores, tables: Sequence[ScoreTable]) -> Table:
    rows, others = [], ("confidence", "abstention", "unanswered", "unfinished")
    for row, subset, arm, stage in _places(tables):
        k = _ks(subset.table)[-1]
        one, many = (
            [
                quantity(subset.mean(scores, arm, stage, metric), True),
                quantity(subset.guessing(design, metric), True),
            ]
            for metric in ("pass@1", f"pass@{k}")
        )
        rest = (quantity(subset.mean(scores, arm, stage, metric), True) for metric in others)
        rows.append([*row, *one, count(k), *many, *rest])
    columns = ["eval", "stage", "arm", "group", "items", "pass@1", "guess@1", "k", "pass@k", "guess@k"]
    return Table(
        "attempts",
        "Every group beside guessing",
        [*columns, *others],
        rows,
        "In %. An unanswered reply states no single answer, and an unfinished one reached the token limit. "
        "Confidence needs two samples or more.",
        folded=len(rows) > 12,
    )


def _explanations(scores: Scores, tables: Sequence[ScoreTable]) -> Table:
    rows = []
    for table in tables:
        if (explained := scores.tables.get((table.info.name, "explained_pass@1"))) is None:
            continue
        gains = replace(
            table, cells={cell: explained.cells[cell] - matrix for cell, matrix in table.cells.items()}
        )
        for row, subset, arm, stage in _places([table]):
            without, with_them, changed, cut = (
                quantity(subset.mean(scores, arm, stage, metric), True)
                for metric in ("pass@1", "explained_pass@1", "changed", "explained_unfinished")
            )
            gain = ItemGroup(gains, subset.group).measure(scores, {(arm, stage): 1.0})
            rows.append([*row, without, with_them, *signed_interval(gain), changed, cut])
    columns = ["eval", "stage", "arm", "group", "items", "without", "with", "gain", "95% low", "95% high"]
    return Table(
        "explanations",
        "Examples without and with explanations",
        [*columns, "answer changed", "unfinished with"],
        rows,
        "pass@1 in %, after the same examples. A change is between the two greedy answers.",
        folded=len(rows) > 12,
    )
