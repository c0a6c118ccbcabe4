"""A filter's audit as one self-contained page, in the frame of a study's report."""

import tempfile
from pathlib import Path

from forklab.curate.audit import Audit, Mistake, Rate, describe
from forklab.curate.calibration import describe_bound
from forklab.errors import InputError
from forklab.report import blocks
from forklab.report.blocks import Cells, Gallery, Section, Table, count, quantity, section
from forklab.report.files import write_chart, write_file, write_table
from forklab.report.first_screen import FirstScreen
from forklab.report.page import Page, fill_frame
from forklab.report.plots import Line, Lines, look
from forklab.stats.alarms.alarm import Alarm
from forklab.stats.contrasts.sentences import Statement
from forklab.store.outputs import check_file, is_forklab_page, writing_file
from forklab.wording import counted

_MOST_GRADES_DRAWN = 20


def write_audit(audit: Audit, out: Path, title: str) -> Path:
    """Writes the page to `out`, or to `audit.html` in it if it is a folder, and returns its path."""
    path = out if out.suffix.lower() in (".html", ".htm") else out / "audit.html"
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        raise InputError(f"Cannot write {path}. Give --out an .html file or a folder.")
    check_file(path, is_forklab_page)
    sections = list(filter(None, (make(audit) for make in (_stages, _trade_off, _grades, _mistakes))))
    facts = ["filter audit", counted(audit.recall.total + audit.leak.total, "document")]
    statements, alarms = _statements(audit), [Alarm("warning", warning, "") for warning in audit.warnings]
    page = Page(
        FirstScreen(title, facts, statements, statements, alarms),
        sections=sections,
        footer="Intervals are Clopper-Pearson. “audit --json” prints every figure.",
        most_rows=len(audit.grades) + len(audit.stages),
    )
    with tempfile.TemporaryDirectory() as folder, writing_file(path) as scratch:
        for block in (block for part in sections for block in part.blocks):
            if isinstance(block, Table):
                write_table(block, Path(folder))
            for chart in block.charts if isinstance(block, Gallery) else ():
                write_chart(chart, Path(folder))
        write_file(scratch, fill_frame(page, Path(folder)).lstrip())
    return path


def _statements(audit: Audit) -> list[Statement]:
    fit, by_length = audit.fit, audit.recall_by_characters
    length = () if by_length is None else (f"By length, it keeps {by_length:.1%} of the in-scope text.",)
    bound = f"Its fit, with a limit of {100 * fit['max_leak']:g}%, found that {describe_bound(fit)}"
    recall = Statement(f"In-scope documents kept: {describe(audit.recall)}.", length, "recall")
    leak = Statement(f"Beyond-scope documents let through: {describe(audit.leak)}.", (bound,), "leak")
    return [recall, leak]


def _cells(rate: Rate) -> Cells:
    interval = "n/a" if rate.value is None else f"{rate.low:.1%} to {rate.high:.1%}"
    return [count(rate.count), quantity(rate.value, rate=True), interval]


def _stages(audit: Audit) -> Section | None:
    in_scope = ["in scope lost", "%", "95% interval", "% by length"]
    columns = ["stage", "drops above", *in_scope, "beyond caught", "%"]
    rows: list[Cells] = []
    for cost in audit.stages:
        lost = [*_cells(cost.in_scope_dropped), quantity(cost.in_scope_characters, rate=True)]
        rows.append([cost.stage, quantity(cost.threshold), *lost, *_cells(cost.beyond_dropped)[:2]])
    caption = "The stages run in this order, and a document counts for the first that drops it."
    table = Table("stages", "Documents dropped", columns, rows, caption, folded=False)
    return section("What each stage costs", table)


def _trade_off(audit: Audit) -> Section | None:
    if audit.leak.value is None or audit.recall.value is None:
        return None
    leaks, recalls = ([100 * point[axis] for point in audit.curve] for axis in (0, 1))
    lines = [
        Line("other thresholds", look(0), leaks, recalls, dots=False),
        Line("this filter", look(1), [100 * audit.leak.value], [100 * audit.recall.value], joined=False),
    ]
    chart = Lines(lines, "leak (%)", "recall (%)", percent=True).chart("curve", "Recall against leak")
    caption = (
        f"Only the threshold of the last stage ({audit.stages[-1].stage}) moves. A point picked from this "
        "curve has no bound: fit again with another --max-leak."
    )
    return section("The trade-off", Gallery([chart], caption))


def _grades(audit: Audit) -> Section | None:
    rows: list[Cells] = [[grade, count(rate.total), *_cells(rate)] for grade, rate in audit.grades.items()]
    rates = list(audit.grades.values())
    bars = [(at, 100 * (rate.low or 0), 100 * (rate.high or 0)) for at, rate in enumerate(rates)]
    line = Line("kept", look(0), list(range(len(rates))), [100 * r.count / r.total for r in rates], bars=bars)
    lines = Lines([line], "grade", "documents kept (%)", list(enumerate(audit.grades)), percent=True)
    charts = [lines.chart("grades", "Retention by grade")] if 0 < len(rows) <= _MOST_GRADES_DRAWN else []
    columns = ["grade", "documents", "kept", "%", "95% interval"]
    table = Table("grades", "Documents kept", columns, rows, folded=False)
    return section("Retention by grade", Gallery(charts, "The bars are 95% intervals."), table)


def _mistakes(audit: Audit) -> Section | None:
    lost = blocks.Transcripts("In scope, but dropped", list(map(_example, audit.lost)))
    leaked = blocks.Transcripts("Beyond the scope, but kept", list(map(_example, audit.leaked)))
    return section("Mistakes", lost, leaked)


def _example(mistake: Mistake) -> blocks.Transcript:
    outcome = f"dropped by {mistake.stage}" if mistake.stage else "kept"
    label = f"{outcome} · grade {mistake.grade}" if mistake.grade else outcome
    return blocks.Transcript(label, mistake.text, ())
