"""An effect along a swept factor, with a line for each level of the others."""

from collections.abc import Iterator
from dataclasses import replace

from forklab.report.blocks import Chart, Gallery, Section, section
from forklab.report.names import names_of
from forklab.report.plots import (
    WITHHELD,
    Line,
    Lines,
    SeriesStyle,
    direction_of,
    look,
    sign_of,
    with_direction,
)
from forklab.report.sections.withheld import withheld_arms, withheld_note
from forklab.stats.comparisons import measure_at_look
from forklab.stats.contrasts.sentences import (
    Statement,
    effect_name,
    few_replicates,
    measure_name,
    measure_words,
    sentence,
    when,
)
from forklab.stats.grid import Explanation, FactorEffect, Sweep, checked_interval, sweeps_of
from forklab.stats.interval import Interval
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.stats.terms import axis_of, cell_weights
from forklab.stats.verdicts import ENOUGH_SEEDS
from forklab.wording import code, counted, with_interval

MOST_CHARTS = 8
Points = list[tuple[float, Interval]]


def sweeps(records: Records, results: Results) -> Section | None:
    found = list(sweeps_of(records.design, results.scores))
    charts = [_chart(results, sweep) for sweep in found]
    note = withheld_note(results, {sweep.target.eval for sweep in found})
    caption = "Bars are 95% intervals, and the small dots are single seeds."
    caption += " A difference or a protection is zero where an arm equals the arm that it is compared with."
    return section(
        "Across the sweep", note, Gallery([chart for chart in charts if chart][:MOST_CHARTS], caption)
    )


def _chart(results: Results, sweep: Sweep) -> Chart | None:
    arms, target, names = sweep.arms, sweep.target, names_of(results.design)
    along = max(sweep.factors, key=lambda f: (f in arms[0].factor_values, len({a.factors[f] for a in arms})))
    axis = axis_of(arms, along)
    positions = axis.positions.tolist()
    series: dict[str, Points] = {}
    withheld, without_verdict = withheld_arms(results, target.eval, sweep.stages), Points()
    for x, arm, against in zip(positions, arms, sweep.opponents, strict=True):
        weights = cell_weights(arm.name, against, sweep.stages)
        if interval := measure_at_look(results.design, results.scores, target.tables, weights).interval:
            label = ", ".join(f"{name} {arm.factors[name]}" for name in sweep.factors if name != along)
            checked = checked_interval(results.design, results.scores, results.replies, sweep, weights)
            if checked is None or arm.name in withheld:
                without_verdict.append((x, interval))
            else:
                series.setdefault(label or arm.family, []).append((x, checked))
    if not series and not without_verdict:
        return None
    lines: list[Line] = []
    nudge = (max(positions) - min(positions)) * min(0.025, 0.15 / max(len(series), 1))
    for index, (label, points) in enumerate(series.items()):
        shift = (index - (len(series) - 1) / 2) * nudge
        shifted = sorted(((x + shift, interval) for x, interval in points), key=lambda point: point[0])
        lines += _lines(label, look(index), shifted, 100 if target.rate else 1)
    if without_verdict:
        estimates = [(100 if target.rate else 1) * found.estimate for _, found in without_verdict]
        lines.append(Line("withheld", WITHHELD, [x for x, _ in without_verdict], estimates, joined=False))
    what = measure_name(sweep.stages, sweep.opponents[0])
    x_label = f"{along} (log scale)" if axis.log else along
    y_label = f"{what} ({'points' if target.rate else target.metric})"
    # An erosion is before minus after, so its better side is the opposite of the score's.
    y_label = with_direction(y_label, direction_of(sign_of(target.better) * (-1 if what == "erosion" else 1)))
    ticks = sorted({(x, arm.factors[along]) for x, arm in zip(positions, arms, strict=True)})
    data = Lines(lines, x_label, y_label, ticks, rules=[] if what == "score" else [(0, "")])
    title = f"{code(arms[0].family)} on {names.eval_in_text(target.eval)} {when(sweep.stages)}"
    return data.chart(_chart_name(sweep), title)


def _lines(label: str, style: SeriesStyle, points: Points, scale: float) -> Iterator[Line]:
    bounds = [(x, *interval.bounds()) for x, interval in points]
    bars = [(x, scale * low, scale * high) for x, low, high in bounds if low is not None and high is not None]
    estimates = [scale * found.estimate for _, found in points]
    yield Line(label, style, [x for x, _ in points], estimates, bars=bars)
    seeds = [(x, scale * mean) for x, interval in points for mean in interval.seed_means]
    yield Line(label, style, [x for x, _ in seeds], [y for _, y in seeds], faint=True, joined=False)


def explanations(results: Results) -> Iterator[Statement]:
    """An explanation of the primary contrast leads the first screen, with the chart of its sweep."""
    design = results.design
    swept = sweeps_of(design, results.scores) if results.explanations else ()
    by_question = {(each.arms[0].family, each.target.eval, each.stages): each for each in swept}
    for found in results.explanations:
        sweep = by_question[found.arm, found.eval, found.stages]
        metric, question = sweep.target.metric, (found.eval, found.stages)
        statement = _explanation(
            found, measure_words(found.eval, metric, design.label_of(found.eval, metric))
        )
        rows = [row for row in results.contrasts if row.primary and (row.eval, row.stages) == question]
        yield replace(statement, chart=_chart_name(sweep), scope=rows[0].scope) if rows else statement


def _chart_name(sweep: Sweep) -> str:
    return f"sweep-{sweep.name}-{sweep.arms[0].family}-{sweep.target.eval}"


def _explanation(found: Explanation, measured: str) -> Statement:
    leading, other = (code(effect.factor) for effect in found.effects)
    effect = effect_name(found.arm, found.against, found.stages, measured)
    unsure = f"{effect} depends on {leading}; the data cannot tell whether {other} matters as much."
    text = {
        "one explains": f"Of the two factors, {leading} rather than {other} explains {effect}.",
        "one matters": sentence(unsure),
        "both matter": f"Both {leading} and {other} affect {effect}.",
        "they interact": f"Neither {leading} nor {other} alone explains {effect}: they interact.",
        "cannot tell": f"The data cannot tell whether {leading} or {other} explains {effect}.",
    }[found.conclusion]

    def size(change: FactorEffect) -> str:
        return with_interval(change.estimate, change.low, change.high, found.rate)

    details = [
        f"As {code(e.factor)} goes from {e.first} to {e.last}, it changes by {size(e)}."
        for e in found.effects
    ]
    joint = size(found.interaction)
    details.append(f"The change along one factor differs by {joint} between the ends of the other.")
    text += f" {details.pop(-1 if found.conclusion == 'they interact' else 0)}"
    details.append(f"This rests on the {counted(found.seeds, 'seed')} that every point of the sweep has.")
    if found.dose_follows_both:
        details.append(
            "The window's relative dose changes along both factors, so it alone could account for both. "
            "To separate them, sweep the relative dose itself."
        )
    provisional = found.seeds < ENOUGH_SEEDS and found.conclusion != "cannot tell"
    caveats = few_replicates(found.seeds, found.seeds)
    if found.dose_follows_both:
        caveats += ("the window's relative dose changes along both factors, and could account for both",)
    return Statement(text, tuple(details), found.interaction.factor, provisional=provisional, caveats=caveats)
