"""An effect along a swept factor, with a line for each level of the others."""

from collections.abc import Iterator, Sequence

from forklab.report.answer import measure_name
from forklab.report.blocks import Chart, Gallery, Section, section
from forklab.report.figures.plots import Line, Lines, Look, draw_lines, look
from forklab.stats.grid import Sweep, sweeps_of
from forklab.stats.interval import Interval
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.stats.scores import Scores, measure
from forklab.stats.terms import axis_of, cell_weights

MOST_CHARTS = 8


def sweeps(records: Records, results: Results) -> Section | None:
    charts = [
        chart
        for sweep in sweeps_of(records.design, results.scores)
        if (chart := _chart(results.scores, sweep))
    ]
    caption = "Bars are 95% intervals, and the small dots are single seeds."
    return section("Across the sweep", Gallery(charts[:MOST_CHARTS], caption))


def _chart(scores: Scores, sweep: Sweep) -> Chart | None:
    arms, target = sweep.arms, sweep.target
    along = max(sweep.factors, key=lambda f: (f in arms[0].factor_values, len({a.factors[f] for a in arms})))
    axis = axis_of(arms, along)
    positions = axis.positions.tolist()
    series: dict[str, list[tuple[float, Interval]]] = {}
    for x, arm, against in zip(positions, arms, sweep.opponents, strict=True):
        if interval := measure(scores, target.tables, cell_weights(arm.name, against, sweep.stages)).interval:
            label = ", ".join(
                f"{factor} {arm.factors[factor]}" for factor in sweep.factors if factor != along
            )
            series.setdefault(label or arm.family, []).append((x, interval))
    if not series:
        return None
    lines: list[Line] = []
    nudge = (max(positions) - min(positions)) * min(0.025, 0.15 / len(series))
    for index, (label, points) in enumerate(series.items()):
        shift = (index - (len(series) - 1) / 2) * nudge
        shifted = sorted(((x + shift, interval) for x, interval in points), key=lambda point: point[0])
        lines += _lines(label, look(index), shifted, 100 if target.rate else 1)
    what = measure_name(sweep.stages, sweep.opponents[0])
    data = Lines(
        lines,
        along + " (log scale)" * axis.log,
        f"{what} ({'points' if target.rate else target.metric})",
        ticks=sorted({(x, arm.factors[along]) for x, arm in zip(positions, arms, strict=True)}),
        rules=[] if what == "score" else [(0, "")],
    )
    title = f"{arms[0].family} on {target.eval}: {' → '.join(sweep.stages)}"
    return Chart(f"sweep-{sweep.name}-{arms[0].family}-{target.eval}", title, draw_lines, data)


def _lines(label: str, style: Look, points: Sequence[tuple[float, Interval]], scale: float) -> Iterator[Line]:
    bounds = [(x, *interval.bounds()) for x, interval in points]
    bars = [(x, scale * low, scale * high) for x, low, high in bounds if low is not None and high is not None]
    yield Line(
        label, style, [x for x, _ in points], [scale * found.estimate for _, found in points], bars=bars
    )
    seeds = [(x, scale * mean) for x, interval in points for mean in interval.seed_means]
    yield Line(label, style, [x for x, _ in seeds], [y for _, y in seeds], faint=True, joined=False)
