"""The closing summary of a command."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from forklab.report.answer import answer
from forklab.report.sections.signal import noise_sentence
from forklab.stats.alarms.alarm import Alarm
from forklab.stats.contrasts.sentences import Statement
from forklab.stats.levels import mean_level
from forklab.stats.power import MOST_SEEDS
from forklab.stats.precision import describe_precision
from forklab.stats.results import Results
from forklab.stats.sample_size import PowerPlan
from forklab.stats.verdicts import ContrastResult
from forklab.wording import UNKNOWN, amount, duration, level, number, p_value, percent, span

MOST_ROWS = 24
_STYLES = {"higher": "bold blue", "lower": "bold yellow", "equivalent": "bold green"}


def print_summary(results: Results, console: Console) -> None:
    if results.contrasts:
        _print_contrasts(results, console)
    if results.rankings:
        _print_rankings(results, console)
    if not results.contrasts and not results.rankings:
        _print_scores(results, console)
    if results.design.description and not results.design.runs:
        console.print(plain_text(results.design.description))
    if results.design.precision == "auto" and (precision := describe_precision(results.design)):
        console.print(plain_text(precision, "dim"))
    if any(not found.mostly_noise for found in results.signal) and (noisy := noise_sentence(results)):
        console.print(plain_text(noisy))
    print_answer(results.alarms, answer(results), console)


def print_answer(alarms: Sequence[Alarm], statements: Sequence[Statement], console: Console) -> None:
    for alarm in alarms:
        console.print(Text.assemble((f"alarm ({alarm.kind}): ", "yellow"), plain_text(alarm.message)))
    for statement in statements:
        console.print()
        console.print(plain_text(statement.text, "bold"))
        for detail in statement.details:
            console.print(Padding.indent(plain_text(detail), 2))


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
        table.add_row(*(plain_text(cell, _STYLES.get(cell.partition(" (")[0], "")) for cell in row))
    # A file or a pipe has no edge at which to break a name or an interval.
    (console if console.is_terminal else Console(file=console.file, width=200)).print(table)


def _print_contrasts(results: Results, console: Console) -> None:
    rows = list(results.contrasts)
    if len(rows) > MOST_ROWS:
        rows = [row for row in rows if row.headline][:MOST_ROWS]
    cells = []
    for row in rows:
        estimate, interval = number(row.estimate, row.rate, signed=True), span(row.low, row.high, row.rate)
        cells.append(
            [row.name, row.arm, row.eval, _verdict_text(row), estimate, interval, p_value(row.p_adjusted)]
        )
    columns = ["contrast", "arm", "eval", "verdict", "estimate", "95% interval", "adj. p"]
    print_table(console, columns, cells, 4)
    _print_footnote(console, any(row.rate for row in rows), len(results.contrasts) - len(rows))


def _print_rankings(results: Results, console: Console) -> None:
    rows = []
    for row in results.rankings[:MOST_ROWS]:
        figures = [
            str(row.rank or UNKNOWN),
            *(number(x, row.rate) for x in (row.estimate, row.trails_at_most)),
        ]
        rows.append([row.name, row.eval, row.arm, "yes" if row.could_be_best else "no", *figures])
    columns = ["contrast", "eval", "arm", "could be best", "rank", "estimate", "trails at most"]
    print_table(console, columns, rows, 4)
    _print_footnote(console, any(row.rate for row in results.rankings), len(results.rankings) - len(rows))


def _print_footnote(console: Console, rates: bool, left_out: int) -> None:
    notes = ["Rates are in points."] if rates else []
    if left_out:
        notes.append(f"The report has {left_out} more rows.")
    if notes:
        console.print(plain_text(" ".join(notes), "dim"))


def _verdict_text(row: ContrastResult) -> str:
    if row.withheld:
        return "withheld"
    if row.verdict == "equivalent" and row.excludes_zero:
        return "equivalent (real, but small)"
    return f"{row.verdict} ({row.outcome})" if row.outcome in ("better", "worse") else row.verdict


def _print_scores(results: Results, console: Console) -> None:
    rows = [
        [table.info.name, table.metric, stage, arm, level(mean_level(table, (arm, stage)), table.rate)]
        for table in results.scores.main_tables()
        for arm, stage in table.cells
        if stage in table.whole_stages()
    ]
    if rows:
        print_table(console, ["eval", "metric", "stage", "arm", "mean"], rows[:MOST_ROWS], 4)
    if len(rows) > MOST_ROWS:
        console.print(plain_text(f"The report has {len(rows) - MOST_ROWS} more rows.", "dim"))
