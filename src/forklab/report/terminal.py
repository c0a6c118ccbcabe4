"""The closing summary of a command."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from forklab.report.first_screen import MOST_DOUBTS, FirstScreen, first_screen
from forklab.report.plots import shortened
from forklab.report.sections.contrasts import best_first
from forklab.report.sections.rankings import could_be_best
from forklab.report.sections.signal import noise_sentence
from forklab.stats.levels import mean_level
from forklab.stats.power import MOST_SEEDS
from forklab.stats.precision import describe_precision
from forklab.stats.results import Results
from forklab.stats.sample_size import PowerPlan
from forklab.wording import UNKNOWN, amount, counted, duration, level, number, percent, span

MOST_LINES = 23  # A command adds a blank line and the path of the report, which makes 25.
_STYLES = {"better": "bold blue", "worse": "bold yellow"}
_TERM_TURNS = {"Measure": (0, 1, 3, 5), "Arms": (1, 2, 3, 4, 5), "Training": (5,)}
Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class _Paragraph:
    text: str
    style: str = ""
    # For each of its first lines, the turn in which it gets that line. Lower turns come first.
    turns: Sequence[int] = (0,)


def print_summary(results: Results, console: Console) -> None:
    """The report's first screen, and then as many rows of its tables as there is room for."""
    notes = [noise_sentence(results)] if any(not found.mostly_noise for found in results.signal) else []
    if results.design.precision == "auto":
        notes.append(describe_precision(results.design))
    tables = [_contrast_rows(results), _ranking_rows(results)]
    if results.rankings and results.rankings[0].primary:
        tables.reverse()
    if not results.contrasts and not results.rankings:
        tables = [_score_rows(results)]
    print_first_screen(first_screen(results), console, [rows for rows in tables if len(rows) > 1], notes)


def print_first_screen(
    first: FirstScreen, console: Console, tables: Sequence[Rows] = (), notes: Sequence[str] = ()
) -> None:
    """Lines are dealt out in turns, so that the answer and its doubts are the last to be cut."""
    doubts = first.doubts()
    terms = {heading: text for heading, text in first.terms if heading not in ("Control", "Arm")}
    if first.arms_in_brief:
        terms["Arms"] = first.arms_in_brief
    paragraphs = [
        _Paragraph(f"{first.title} ({', '.join(first.facts)}). {first.question}", "", (0, 1, 2, 4, 6, 6)),
        *(
            _Paragraph(f"{name}: {text}", "dim", _TERM_TURNS.get(name, (2, 5)))
            for name, text in terms.items()
        ),
        _Paragraph(f"Answer: {first.leading[0].text}", "bold", (0, 0, 0, 0, 0, 1, 1, 1, 1)),
        *(_Paragraph(statement.text, "", (1, 1, 2, 3, 4)) for statement in first.leading[1:]),
        _Paragraph(first.scope(), "", (0, 1, 3, 3)),
        _Paragraph(first.cost, "", (1, 1, 3)),
        *(
            _Paragraph(f"Doubt ({doubt.kind}): {doubt.text} {doubt.advice}", "yellow", (0, 0, 1, 4, 6, 6))
            for doubt in doubts[:MOST_DOUBTS]
        ),
        _Paragraph(first.unshown() and f"The report has {first.unshown()}.", "yellow", (0, 1)),
        _Paragraph(first.next_step, "", (0, 1, 3, 4)),
        *(_Paragraph(note, "dim", (5, 5)) for note in notes),
    ]
    wrapped = [_wrap(paragraph.text, console.width) for paragraph in paragraphs]
    wishes = [
        (turn, at) for at, paragraph in enumerate(paragraphs) for turn in paragraph.turns[: len(wrapped[at])]
    ]
    granted = Counter(at for _, at in sorted(wishes)[: MOST_LINES - bool(tables)])
    for at, paragraph in enumerate(paragraphs):
        lines = wrapped[at][: granted[at]]
        if lines and len(lines) < len(wrapped[at]):
            lines[-1] = _cut(lines[-1], console.width)
        for line in lines:
            console.print(Text(line, paragraph.style), soft_wrap=True)
    if tables:
        _print_rows(tables, console, MOST_LINES - granted.total())


def _wrap(text: str, width: int) -> list[str]:
    """Later lines are indented, so that paragraphs need no blank lines between them."""
    if not text:
        return []
    lines = plain_text(text.strip()).wrap(Console(), max(width - 2, 10), overflow="fold")
    return [("  " if at else "") + line.plain.rstrip() for at, line in enumerate(lines)]


def _cut(line: str, width: int) -> str:
    """Ends a paragraph early: after a sentence if this line ends one, and otherwise after a word."""
    if ". " in line:
        return f"{line.rpartition('. ')[0]}. …"
    kept = set_cell_size(line, width - 1)
    return f"{kept.rpartition(' ')[0].rstrip() or kept[:-1]} …"


def _print_rows(tables: Sequence[Rows], console: Console, room: int) -> None:
    """Each table starts with its headings. The last line is kept for a count of the rows left out."""
    left_out = 0
    room -= sum(len(rows) + 1 for rows in tables) > room
    for rows in tables:
        shown = rows[: room - 1] if room > 2 else []
        left_out += len(rows) - max(len(shown), 1)
        if shown:
            console.print()
            for line in _aligned(shown, console.width):
                console.print(line, soft_wrap=True)
            room -= len(shown) + 1
    if left_out:
        console.print(plain_text(f"The report has {counted(left_out, 'further result')}.", "dim"))


def _aligned(rows: Rows, width: int) -> Iterator[Text]:
    """Names, in the first three columns, are shortened to fit. Verdicts and numbers never are."""
    widths = [max(cell_len(row[at]) for row in rows) for at in range(len(rows[0]))]
    while sum(widths) + 2 * (len(widths) - 1) > width and max(widths[:3]) > 8:
        # The arm's name is what tells rows apart, so it keeps three times the room of the others.
        widths[
            max((at for at in range(3) if widths[at] > 8), key=lambda at: widths[at] / (3 if at == 1 else 1))
        ] -= 1
    for at, row in enumerate(rows):
        cells = [
            plain_text(set_cell_size(shortened(cell, most), most), _STYLES.get(cell, "") if at else "dim")
            for cell, most in zip(row, widths, strict=True)
        ]
        line = Text("  ").join(cells)
        line.rstrip()
        yield line


def print_power(plans: Sequence[PowerPlan], console: Console) -> None:
    for plan in plans:
        goal = plan.goal
        aim = f"detect {amount(abs(goal.effect), plan.rate)}"
        if goal.margin is not None:
            aim = f"show a match within {amount(goal.margin, plan.rate)} when the true difference is "
            aim += amount(goal.effect, plan.rate)
        console.print(plain_text(f"{plan.name}: {plan.arm} on {plan.eval}", "bold"))
        pilot = (
            f"The pilot estimated {amount(plan.pilot_estimate, plan.rate, signed=True)} with "
            f"{plan.pilot_seeds} seeds, enough to detect {amount(plan.detectable, plan.rate)}."
        )
        console.print(plain_text(f"{pilot} To {aim}, with {percent(goal.power)} power:"))
        rows = []
        for option in plan.options:
            seeds = (str(count or f"over {MOST_SEEDS}") for count in (option.seeds, option.cautious_seeds))
            flops = UNKNOWN if option.extra_flops is None else f"{option.extra_flops:.2g}"
            rows.append([f"{option.items:,}", *seeds, duration(option.extra_seconds), flops])
        print_table(console, ["items", "seeds", "seeds, to be safe", "more training", "more FLOPs"], rows, 0)
    console.print(
        "'To be safe' allows for how little a pilot says about the spread between seeds. A pilot's own "
        "estimate tends to flatter, so plan with --effect for the smallest effect that matters. "
        "To add seeds and look again without raising the risk of a false finding, use `until`.",
        highlight=False,
    )


def plain_text(text: str, style: str = "") -> Text:
    """Users' text with no markup and no control character that a terminal would obey."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def print_table(console: Console, columns: Sequence[str], rows: list[list[str]], text_columns: int) -> None:
    """The columns after the first `text_columns` are aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for at, name in enumerate(columns):
        table.add_column(plain_text(name), justify="left" if at < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain_text, row))
    # A file or a pipe has no edge at which to break a name or an interval.
    (console if console.is_terminal else Console(file=console.file, width=200)).print(table)


def _contrast_rows(results: Results) -> Rows:
    rows = [["contrast", "arm", "eval", "verdict", "estimate", "95% interval"]]
    for row in sorted(best_first(results.contrasts), key=lambda row: (not row.primary, not row.headline)):
        estimate = number(row.estimate, row.rate, signed=True) + (" pts" if row.rate and row.interval else "")
        verdict = row.outcome if row.outcome in ("better", "worse") else row.shown_verdict
        if row.verdict == "equivalent" and row.excludes_zero:
            verdict = "real, too small"
        rows.append([row.name, row.arm, row.eval, verdict, estimate, span(row.low, row.high, row.rate)])
    return rows


def _ranking_rows(results: Results) -> Rows:
    rows = [["ranking", "arm", "eval", "could be best", "score", "trails at most"]]
    for row in sorted(results.rankings, key=lambda row: not row.primary):
        figures = level(row.estimate, row.rate), amount(row.trails_at_most, row.rate)
        rows.append([row.name, row.arm, row.eval, could_be_best(row), *figures])
    return rows


def _score_rows(results: Results) -> Rows:
    return [["eval", "arm", "stage", "metric", "mean"]] + [
        [table.info.name, arm, stage, table.metric, level(mean_level(table, (arm, stage)), table.rate)]
        for table in results.scores.main_tables()
        for arm, stage in table.cells
        if stage in table.whole_stages()
    ]
