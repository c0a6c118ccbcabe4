"""The answer and the sections of a report on a fit of mixes."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from forklab.report import blocks
from forklab.report.blocks import Cells, Chart, Gallery, Paragraph, Section, Table, count, quantity, section
from forklab.report.plots import GREY, Estimate, Forest, SeriesStyle, finish, look, outcome_style, wrapped
from forklab.stats.contrasts.sentences import Statement
from forklab.stats.mixture.findings import MixFindings, SourceCurve, source_curves, varied
from forklab.stats.mixture.fit import GOAL, Predicted, predict, predict_change
from forklab.wording import code, counted, number, percent, some, with_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CHARTS = 6
_MOST_CURVES = 4
_MOST_BARS = 20
_MOST_PAIRS = 10
_TOO_NARROW = "If a response has a sharp peak or a threshold, such intervals cover only 80 to 90%."
_YAML_WORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


def mixture_statements(found: MixFindings) -> list[Statement]:
    fit, mixture, check = found.fit, found.mixture, found.fit.checks[GOAL]
    if not fit.trusted:
        advice = "Add runs whose mixes differ more, repeat a few, or choose a goal that is less noisy."
        text = "The fit is not trusted, so no mix is recommended."
        return [Statement(text, (advice,), "mix", "inconclusive", scope=" ".join(check.doubts))]
    trust = trust_statement(found)
    if found.best is None:
        return [
            Statement("No mix near the runs meets every bound and hold.", (), "mix", "inconclusive"),
            trust,
        ]

    value, low, high = _estimate(predict_change(fit, found.best, found.reference), 0, GOAL)
    details = [
        f"One run of it should score {number(mixture.predicted)} on the goal (95% interval "
        f"{number(mixture.low)} to {number(mixture.high)}), where {_better(found)} is better.",
    ]
    change = f"Against {found.reference_name}, the goal changes by {with_interval(value, low, high, False)}."
    caveats = (f"the runs do not show that it beats {found.reference_name}",) if low <= 0 <= high else ()
    text = f"The best predicted mix is {best_shares(found)}. {change}"
    return [Statement(text, (*details, *edge_of_range(found)), "mix", caveats=caveats), trust]


def best_shares(found: MixFindings) -> str:
    assert found.best is not None
    used = (at for at in np.argsort(-found.best, kind="stable") if found.best[at])
    return some((f"{percent(found.best[at])} {code(found.sources[at])}" for at in used), 5)


def trust_statement(found: MixFindings) -> Statement:
    check = found.fit.checks[GOAL]
    noise = "No mix was repeated, so the noise between runs was not measured."
    if check.noise is not None:
        noise = f"Repeated runs of one mix have a standard deviation of {number(check.noise)}."
    errors = (
        f"Its typical error is {number(check.error)}, "
        f"against a standard deviation of {number(check.spread)} among the runs."
    )
    text = f"The fit predicts runs that it did not see: Spearman's correlation is {check.spearman:.2f}."
    return Statement(text, (errors, noise), "check")


def edge_of_range(found: MixFindings) -> Iterator[str]:
    if found.best is None:
        return
    at_most = varied(found.fit) & (found.best > 0.99 * found.fit.shares.max(axis=0)) & (found.best < 0.99)
    if at_most.any():
        names = some(code(found.sources[at]) for at in np.flatnonzero(at_most))
        yield f"The best mix has as much of {names} as any run had, so more may be better still."


def parts_of(found: MixFindings) -> Sequence[Callable[[MixFindings], Section | None]]:
    """A fit that is not trusted shows only its check, since its curves would be noise."""
    return PARTS if found.fit.trusted else (_checks,)


def mixture_sections(found: MixFindings) -> list[Section]:
    return list(filter(None, (part(found) for part in parts_of(found))))


def mixture_lead(sections: Sequence[Section]) -> Gallery:
    """The chart that stands beside the answer."""
    gallery = next(block for block in sections[0].blocks if isinstance(block, Gallery))
    return Gallery(gallery.charts[:1], gallery.caption)


def weights_yaml(weights: dict[str, float]) -> str:
    """The mix as the `data` of a stage. A source with no share is left out."""

    def key(name: str) -> str:
        bare = re.fullmatch(r"[A-Za-z_][\w./-]*", name) and name.lower() not in _YAML_WORDS
        return name if bare else json.dumps(name, ensure_ascii=not name.isprintable())

    lines = (
        f"  {key(name)}: {np.format_float_positional(share, trim='-')}"
        for name, share in weights.items()
        if share
    )
    return "\n".join(["data:", *lines])


def _better(found: MixFindings) -> str:
    return "higher" if found.fit.sign > 0 else "lower"


def _estimate(found: Predicted, row: int, column: int) -> tuple[float, float, float]:
    return float(found.value[row, column]), float(found.low[row, column]), float(found.high[row, column])


def _targets(found: MixFindings) -> list[tuple[int, str]]:
    """Each column with its name: the goal, and then the evals by how much they move it."""
    sway = np.abs(found.fit.goal) * [check.spread for check in found.fit.checks[:GOAL]]
    return [(GOAL, "goal"), *((int(at), found.evals[at]) for at in np.argsort(-sway, kind="stable"))]


def _charted(found: MixFindings, targets: list[tuple[int, str]]) -> list[tuple[int, str]]:
    return targets[: _MOST_CHARTS if len(found.evals) > 1 else 1]


def _labels(names: Sequence[str]) -> list[str]:
    """Names without the words that start them all, as in `train_the_pile_arxiv`, which crowd a figure."""
    starts = (names[0][: match.end()] for match in re.finditer(r"[_/]", names[0]))
    shared = [start for start in starts if all(name.startswith(start) and name != start for name in names)]
    return [name.removeprefix(shared[-1]) if shared and len(shared[-1]) > 8 else name for name in names]


def _best(found: MixFindings) -> Section | None:
    if found.best is None or found.mixture.weights is None:
        return None
    best, low, high = found.best, found.fit.shares.min(axis=0), found.fit.shares.max(axis=0)
    order, labels = np.argsort(-best, kind="stable"), _labels(found.sources)
    shown = order[:_MOST_BARS]
    bars = _Bars([labels[at] for at in shown], best[shown], found.reference[shown], found.reference_name)
    chart = Chart("mix-best", "The best predicted mix", _draw_bars, bars, (4.6, 1.4 + 0.2 * len(shown)))
    caption = f"The largest {_MOST_BARS} shares are shown." if len(order) > _MOST_BARS else ""
    rows: list[Cells] = [
        [found.sources[at], *(quantity(part[at], rate=True) for part in (best, found.reference, low, high))]
        for at in order
    ]
    columns = ["source", "best mix (%)", f"{found.reference_name} (%)", "least tried (%)", "most tried (%)"]
    paste = "Paste these weights into the stage."
    if found.mixture.confirmed and not found.mixture.beats_control:
        paste = "Fresh seeds did not confirm that these weights beat the written mix and keep every hold."
    return section(
        "The best mix",
        Paragraph(paste),
        blocks.Snippet(weights_yaml(found.mixture.weights)),
        Gallery([chart], caption),
        Table("mix-weights", "Shares", columns, rows),
    )


@dataclass(frozen=True)
class _Bars:
    labels: list[str]
    best: np.ndarray
    reference: np.ndarray
    reference_name: str


def _draw_bars(figure: "Figure", data: _Bars) -> None:
    axes, places = figure.subplots(), range(len(data.labels))
    bars = axes.barh(places, 100 * data.best, color=look(0).colour, height=0.7)
    (marks,) = axes.plot(100 * data.reference, places, "s", color=GREY, ms=5, mec="white", clip_on=False)
    axes.set_yticks(places, [wrapped(label, 26, 1) for label in data.labels])
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    finish(figure, axes, "share (%)", "", {"the best mix": bars, data.reference_name: marks})


def _responses(found: MixFindings) -> Section | None:
    curves = source_curves(found)
    targets = [(column, name) for column, name in _targets(found) if found.fit.checks[column].trusted]
    rows: list[Cells] = []
    for column, name in targets:
        for curve in curves:
            rows.append([name, curve.source])
            for end in (0, -1):
                change = blocks.signed_cells(*_estimate(curve.change, end, column), rate=False)
                rows[-1] += [quantity(curve.shares[end], rate=True), *change]
    columns = ["eval", "source"]
    for way in ("less", "more"):
        columns += [f"{way}: share (%)", f"{way}: change", f"{way}: low", f"{way}: high"]
    caption = (
        f"The change from {found.reference_name} as one source's share moves and the others keep their "
        f"ratios, with 95% intervals. {_TOO_NARROW}"
    )
    labels = dict(zip(found.sources, _labels(found.sources), strict=True))
    looks: dict[str, SeriesStyle] = {}
    charts = [_curve_chart(curves, labels, looks, *target) for target in _charted(found, targets) if curves]
    unfitted = [name for name, check in zip(found.evals, found.fit.checks, strict=False) if not check.trusted]
    return section(
        "How each eval responds to each source",
        Gallery(
            charts, f"{caption} Each chart has the sources that matter most, and the table has them all."
        ),
        Table("mix-responses", "With less and with more of each source", columns, rows, caption),
        Paragraph(f"Left out, because their own fits are not trusted: {some(unfitted, 8)}.")
        if unfitted
        else None,
    )


@dataclass(frozen=True)
class _Band:
    label: str
    look: SeriesStyle
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _curve_chart(
    curves: list[SourceCurve], labels: dict[str, str], looks: dict[str, SeriesStyle], column: int, name: str
) -> Chart:
    """A source is added to `looks` when it is first drawn, so that it looks the same in every chart."""
    largest = sorted(curves, key=lambda curve: -np.ptp(curve.change.value[:, column]))[:_MOST_CURVES]
    bands = []
    for curve in largest:
        style = looks.setdefault(curve.source, look(len(looks)))
        parts = (part[:, column] for part in (curve.change.value, curve.change.low, curve.change.high))
        bands.append(_Band(labels[curve.source], style, 100 * curve.shares, *parts))
    return Chart(f"mix-response-{name}", name, _draw_bands, bands)


def _draw_bands(figure: "Figure", bands: list[_Band]) -> None:
    axes, legend = figure.subplots(), {}
    for band in bands:
        colour = band.look.colour
        axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.15, linewidth=0)
        (legend[band.label],) = axes.plot(
            band.x, band.y, color=colour, marker=band.look.marker, markevery=[-1]
        )
    axes.axhline(0, color=GREY, linewidth=0.8, zorder=1)
    finish(figure, axes, "the source's share (%)", "change in the score", legend)


def _trade_offs(found: MixFindings) -> Section | None:
    if found.best is None or len(found.evals) < 2:
        return None
    change, level = predict_change(found.fit, found.best, found.reference), predict(found.fit, found.best)
    labels, rows, points = [*_labels(found.evals), "goal"], list[Cells](), []
    for column, name in _targets(found):
        if found.fit.checks[column].trusted:
            estimate = _estimate(change, 0, column)
            rows.append([name, quantity(level.value[0, column]), *blocks.signed_cells(*estimate, rate=False)])
            outcome = _outcome(*estimate[1:], (*found.signs, found.fit.sign)[column])
            style, remark = outcome_style(outcome), "" if outcome == "undecided" else outcome
            points.append(Estimate(labels[column], style, *estimate, bold=column == GOAL, remark=remark))
        else:
            rows.append([name, *[quantity(None)] * 4])
    title = f"The best mix against {found.reference_name}"
    chart = Forest(points[:_MOST_BARS], "predicted change").chart("mix-trade-offs", title)
    caption = "An eval whose own fit is not trusted has no prediction."
    if found.mixture.confirmed:
        title += ", predicted for the search's seed and items"
    return section(
        "Trade-offs between evals",
        Gallery([chart], f"The lines are 95% intervals, and a clear change has a colour. {_TOO_NARROW}"),
        Table("mix-trade-offs", title, ["eval", "predicted", "change", "low", "high"], rows, caption),
        _opposed(found),
    )


def _outcome(low: float, high: float, sign: int) -> str:
    if low <= 0 <= high or not sign:
        return "undecided"
    return "better" if sign * low > 0 else "worse"


def _opposed(found: MixFindings) -> Table | None:
    fitted = [at for at, sign in enumerate(found.signs) if sign and found.fit.checks[at].trusted]
    if len(fitted) < 2:
        return None
    values = (predict(found.fit, found.fit.shares).value[:, :GOAL] * found.signs)[:, fitted]
    matrix = np.corrcoef(values.T)
    pairs = sorted((matrix[a, b], fitted[a], fitted[b]) for a, b in np.argwhere(np.triu(matrix) < -0.2))
    rows: list[Cells] = [[found.evals[a], found.evals[b], quantity(r)] for r, a, b in pairs[:_MOST_PAIRS]]
    caption = "The correlation of their fitted scores over the mixes that were run."
    return Table(
        "mix-opposed", "Evals that pull against each other", ["eval", "against", "correlation"], rows, caption
    )


def _checks(found: MixFindings) -> Section | None:
    fit, rows, charts = found.fit, list[Cells](), []
    for column, name in _targets(found):
        check = fit.checks[column]
        figures = map(quantity, (check.spearman, check.error, check.spread, check.noise))
        weight = quantity(None if column == GOAL else fit.goal[column])
        rows.append([name, weight, count(check.runs), *figures, "yes" if check.trusted else "no"])
    for column, name in _charted(found, _targets(found)):
        points = fit.held_out[:, column], fit.measured[:, column]
        charts.append(
            Chart(f"mix-held-out-{name}", f"Predicted against measured: {name}", _draw_check, points)
        )
    columns = ["eval", "weight in the goal", "runs", "Spearman", "error", "spread", "noise", "trusted"]
    caption = (
        "The error is the root mean square on held-out runs. The spread is the standard deviation of all "
        "runs, and the noise is the standard deviation among repeated runs of one mix."
    )
    held_out = f"Each of {counted(len(fit.shares), 'run')} is predicted by a fit that saw no run of its mix."
    return section(
        "Predicted against measured",
        Gallery(charts, held_out),
        Table("mix-checks", "The check of each fit", columns, rows, caption),
    )


def _draw_check(figure: "Figure", points: tuple[np.ndarray, np.ndarray]) -> None:
    axes = figure.subplots()
    axes.plot(*points, "o", color=look(0).colour, ms=5 if len(points[0]) < 100 else 3, mew=0, alpha=0.7)
    middle = float(np.nanmedian(points[1]))
    axes.axline((middle, middle), slope=1, color=GREY, linewidth=0.8, zorder=1)
    finish(figure, axes, "predicted", "measured", {})


PARTS = (_best, _responses, _trade_offs, _checks)
