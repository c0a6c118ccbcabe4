"""What lies behind pass@1: more tries, confidence, abstention, and examples that explain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from forklab.report.blocks import Chart, Gallery, Number, Section, Table, count, quantity, section
from forklab.report.grade_charts import GUESSING, by_grade, level_line
from forklab.report.plots import Lines, arm_looks, draw_lines, look
from forklab.report.sections.gaps import MOST_CHARTS, MOST_GROUPS, signed_interval
from forklab.stats.grades import Rung, ladder_of, rungs_of, task_sheets
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import Scores, Sheet

_MOST_ARMS = 3  # that get charts of their own


def attempts(records: Records, results: Results) -> Section | None:
    design, scores = records.design, results.scores
    sheets = task_sheets(scores)
    most = max((_ks(sheet)[-1] for sheet in sheets), default=1)
    tries = [c for sheet in sheets if 1 < _ks(sheet)[-1] == most for c in _try_charts(design, scores, sheet)]
    return section(
        "Tries, confidence and examples",
        Gallery(
            tries[:MOST_CHARTS],
            "pass@k is the chance that one of k replies is right. With many tries guessing gets there too, "
            "so only the distance above it shows a skill.",
        ),
        Gallery(
            list(_confidence_charts(design, scores, sheets)),
            "Confidence is the chance that two replies give the same answer. It equals pass@1 for a model "
            "that knows what it knows. Abstention is the share of replies that say that they cannot answer.",
        ),
        _by_grade(design, scores, sheets),
        _explanations(scores, sheets),
    )


def _ks(sheet: Sheet) -> list[int]:
    return sorted(
        int(metric.removeprefix("pass@")) for metric in sheet.info.rates if metric.startswith("pass@")
    )


def _first_and_last(sheet: Sheet) -> list[str]:
    stages = sheet.whole_stages()
    return list(dict.fromkeys([stages[0], stages[-1]]))


def _try_charts(design: Design, scores: Scores, sheet: Sheet) -> Iterator[Chart]:
    ks, whole = _ks(sheet), Rung(sheet)
    places, metrics = [math.log2(k) for k in ks], [f"pass@{k}" for k in ks]
    ticks = [(x, str(k)) for x, k in zip(places, ks, strict=True)][:: -2 if len(ks) > 6 else -1]
    for stage in _first_and_last(sheet):
        lines = [level_line("guessing", GUESSING, [whole.guessing(design, metric) for metric in metrics])]
        lines += [
            level_line(label, style, [whole.mean(scores, arm, stage, metric) for metric in metrics])
            for arm, (label, style) in arm_looks(design).items()
        ]
        data = Lines(
            [replace(line, x=places) for line in lines], "tries (k)", "pass@k (%)", ticks, percent=True
        )
        yield Chart(f"tries-{sheet.info.name}-{stage}", f"{sheet.info.name} after {stage}", draw_lines, data)


def _confidence_charts(design: Design, scores: Scores, sheets: Sequence[Sheet]) -> Iterator[Chart]:
    ladder = ladder_of([sheet for sheet in sheets if "confidence" in sheet.info.rates])
    if not 1 < len(ladder) <= MOST_GROUPS or len(design.arms) > _MOST_ARMS:
        return
    for stage in _first_and_last(ladder[0].sheet):
        for arm in design.arms:
            lines = [
                level_line(
                    metric, look(index), [rung.mean(scores, arm.name, stage, metric) for rung in ladder]
                )
                for index, metric in enumerate(("pass@1", "confidence", "abstention"))
            ]
            yield by_grade(f"confidence-{arm.name}-{stage}", f"{arm.name} after {stage}", ladder, lines, "%")


def _places(sheets: Sequence[Sheet]) -> Iterator[tuple[list[str | Number], Rung, str, str]]:
    """Every group of every cell, with the first columns of its row."""
    for sheet in sheets:
        rungs, stages = [*rungs_of(sheet), Rung(sheet)], sheet.whole_stages()
        for arm, stage in (cell for cell in sheet.cells if cell[1] in stages):
            for rung in rungs:
                yield [sheet.info.name, stage, arm, rung.group or "all", count(rung.items)], rung, arm, stage


def _by_grade(design: Design, scores: Scores, sheets: Sequence[Sheet]) -> Table:
    rows, others = [], ("confidence", "abstention", "unanswered", "unfinished")
    for row, rung, arm, stage in _places(sheets):
        k = _ks(rung.sheet)[-1]
        one, many = (
            [
                quantity(rung.mean(scores, arm, stage, metric), True),
                quantity(rung.guessing(design, metric), True),
            ]
            for metric in ("pass@1", f"pass@{k}")
        )
        rest = (quantity(rung.mean(scores, arm, stage, metric), True) for metric in others)
        rows.append([*row, *one, count(k), *many, *rest])
    columns = ["eval", "stage", "arm", "group", "items", "pass@1", "guess@1", "k", "pass@k", "guess@k"]
    return Table(
        "attempts",
        "Every grade beside guessing",
        [*columns, *others],
        rows,
        "In %. An unanswered reply states no single answer, and an unfinished one reached the token limit. "
        "Confidence needs two samples or more.",
        folded=len(rows) > 12,
    )


def _explanations(scores: Scores, sheets: Sequence[Sheet]) -> Table:
    rows = []
    for sheet in sheets:
        if (explained := scores.sheets.get((sheet.info.name, "explained_pass@1"))) is None:
            continue
        gains = replace(
            sheet, cells={cell: explained.cells[cell] - table for cell, table in sheet.cells.items()}
        )
        for row, rung, arm, stage in _places([sheet]):
            without, with_them, changed, cut = (
                quantity(rung.mean(scores, arm, stage, metric), True)
                for metric in ("pass@1", "explained_pass@1", "changed", "explained_unfinished")
            )
            gain = Rung(gains, rung.group).measure(scores, {(arm, stage): 1.0})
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
