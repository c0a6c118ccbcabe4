"""What lies behind pass@1: more tries, confidence, abstention, and examples that explain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from forklab.report.blocks import Cells, Chart, Gallery, Section, Table, count, quantity, section
from forklab.report.plots import Lines, arm_styles, look
from forklab.report.sections.gaps import (
    GUESSING,
    MOST_CHARTS,
    MOST_GROUPS,
    by_grade,
    level_line,
    signed_interval,
)
from forklab.stats.grades import ItemGroup, grade_groups, item_groups_of, task_tables
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import Scores, ScoreTable
from forklab.wording import code

_MOST_ARMS = 3  # that get charts of their own


def attempts(records: Records, results: Results) -> Section | None:
    design, scores = records.design, results.scores
    tables = task_tables(scores)
    most = max((_ks(table)[-1] for table in tables), default=1)
    tries = [c for table in tables if 1 < _ks(table)[-1] == most for c in _try_charts(design, scores, table)]
    on_tries = (
        "pass@k is the chance that one of k replies is right. With many tries guessing gets there too, "
        "so only the distance above it shows a skill."
    )
    on_confidence = (
        "Confidence is the chance that two replies give the same answer. It equals pass@1 for a model "
        "that knows what it knows. Abstention is the share of replies that say that they cannot answer."
    )
    confidence = list(_confidence_charts(design, scores, tables))
    galleries = Gallery(tries[:MOST_CHARTS], on_tries), Gallery(confidence, on_confidence)
    by_group, explanations = _by_grade(design, scores, tables), _explanations(scores, tables)
    return section("Tries, confidence and examples", *galleries, by_group, explanations)


def _ks(table: ScoreTable) -> list[int]:
    return sorted(int(name.removeprefix("pass@")) for name in table.info.rates if name.startswith("pass@"))


def _first_and_last(table: ScoreTable) -> list[str]:
    stages = table.whole_stages()
    return list(dict.fromkeys([stages[0], stages[-1]]))


def _try_charts(design: Design, scores: Scores, table: ScoreTable) -> Iterator[Chart]:
    ks, whole = _ks(table), ItemGroup(table)
    places, metrics = [math.log2(k) for k in ks], [f"pass@{k}" for k in ks]
    ticks = [(x, str(k)) for x, k in zip(places, ks, strict=True)][:: -2 if len(ks) > 6 else -1]
    for stage in _first_and_last(table):
        lines = [level_line("guessing", GUESSING, [whole.guessing(design, metric) for metric in metrics])]
        for arm, (label, style) in arm_styles(design).items():
            lines.append(level_line(label, style, [whole.mean(scores, arm, stage, m) for m in metrics]))
        lines = [replace(line, x=places) for line in lines]
        data = Lines(lines, "tries (k)", "pass@k (%)", ticks, percent=True)
        yield data.chart(f"tries-{table.info.name}-{stage}", f"{code(table.info.name)} after {code(stage)}")


def _confidence_charts(design: Design, scores: Scores, tables: Sequence[ScoreTable]) -> Iterator[Chart]:
    grades = grade_groups([table for table in tables if "confidence" in table.info.rates])
    if not 1 < len(grades) <= MOST_GROUPS or len(design.arms) > _MOST_ARMS:
        return
    for stage in _first_and_last(grades[0].table):
        for arm in design.arms:
            lines = []
            for index, metric in enumerate(("pass@1", "confidence", "abstention")):
                means = [subset.mean(scores, arm.name, stage, metric) for subset in grades]
                lines.append(level_line(metric, look(index), means))
            yield by_grade(
                f"confidence-{arm.name}-{stage}", f"{code(arm.name)} after {code(stage)}", grades, lines, "%"
            )


def _places(tables: Sequence[ScoreTable]) -> Iterator[tuple[Cells, ItemGroup, str, str]]:
    """Every group of every cell, with the first columns of its row."""
    for table in tables:
        subsets, stages = [*item_groups_of(table), ItemGroup(table)], table.whole_stages()
        for arm, stage in (cell for cell in table.cells if cell[1] in stages):
            for subset in subsets:
                row: Cells = [table.info.name, stage, arm, subset.group or "all", count(subset.items)]
                yield row, subset, arm, stage


def _by_grade(design: Design, scores: Scores, tables: Sequence[ScoreTable]) -> Table:
    rows, others = [], ("confidence", "abstention", "unanswered", "unfinished")
    for row, subset, arm, stage in _places(tables):
        k = _ks(subset.table)[-1]
        metrics = ("pass@1", f"pass@{k}", *others)
        one, many, *rest = (quantity(subset.mean(scores, arm, stage, metric), True) for metric in metrics)
        guess_one, guess_many = (quantity(subset.guessing(design, metric), True) for metric in metrics[:2])
        rows.append([*row, one, guess_one, count(k), many, guess_many, *rest])
    columns = ["eval", "stage", "arm", "group", "items", "pass@1", "guess@1", "k", "pass@k", "guess@k"]
    caption = (
        "In %. An unanswered reply states no single answer, and an unfinished one reached the token limit. "
        "Confidence needs two samples or more."
    )
    return Table("attempts", "Every group beside guessing", [*columns, *others], rows, caption)


def _explanations(scores: Scores, tables: Sequence[ScoreTable]) -> Table:
    rows = []
    for table in tables:
        if (explained := scores.tables.get((table.info.name, "explained_pass@1"))) is None:
            continue
        changes = {cell: explained.cells[cell] - matrix for cell, matrix in table.cells.items()}
        gains = replace(table, cells=changes)
        for row, subset, arm, stage in _places([table]):
            metrics = ("pass@1", "explained_pass@1", "changed", "explained_unfinished")
            means = [quantity(subset.mean(scores, arm, stage, metric), True) for metric in metrics]
            gain = ItemGroup(gains, subset.group).measure(scores, {(arm, stage): 1.0})
            rows.append([*row, *means[:2], *signed_interval(gain), *means[2:]])
    columns = ["eval", "stage", "arm", "group", "items", "without", "with", "gain", "95% low", "95% high"]
    columns += ["answer changed", "unfinished with"]
    caption = "pass@1 in %, after the same examples. A change is between the two greedy answers."
    return Table("explanations", "Examples without and with explanations", columns, rows, caption)
