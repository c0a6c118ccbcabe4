"""Contrasts as forest plots and tables, from look to look, and beside their costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from forklab.report import blocks, plots
from forklab.report.blocks import Cells, Chart, Gallery, Section, Table, count, probability, section
from forklab.report.heatmap import WITHHELD_TILE, Tile, heat_map, is_many
from forklab.report.names import Names, names_of, without_backticks
from forklab.report.plots import (
    GREY,
    Estimate,
    Line,
    Lines,
    SeriesStyle,
    arm_styles,
    direction_of,
    with_direction,
)
from forklab.report.sections import erosion
from forklab.stats.comparisons import costs_of, declared_contrasts
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.sentences import measure_name, subject, when
from forklab.stats.contrasts.unpaired import are_unpaired
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import first_seeds
from forklab.stats.verdicts import ContrastResult
from forklab.wording import code, number, some

MOST_FOREST_ROWS = 48
HEAT_CAPTION = (
    "Estimates, with rates in points. A bold one is clearly higher or lower, and a pale one is undecided or "
    "within the margin. A × is withheld. Columns of one unit share a scale of colour."
)
METHOD = (
    "Each estimate is a mean of differences paired by seed and item. Its 95% interval treats both seeds and "
    "items as samples. Intervals and p values have Holm's adjustment, so they always agree: "
    "the headline rows of the primary contrast are one family, and all other rows are another."
)
MOST_LOOK_CHARTS = 8
History = dict[int, ContrastResult]  # By the look's number of seeds.


def contrasts(records: Records, results: Results) -> Section | None:
    rows = best_first(results.contrasts or [row for row in results.unplanned if row.name != "cost"])
    names = names_of(records.design)
    questions: dict[str, list[ContrastResult]] = {}
    by_source = records.design.ablation.contrasts if records.design.ablation else ()
    for row in rows:
        if row.estimate is not None and row.name not in by_source:
            name = "-".join([row.name, *([] if results.contrasts else row.stages)])
            questions.setdefault(name, []).append(row)
    charts, maps = [], []
    for name, members in questions.items():
        if is_many(len({row.arm for row in members}), len({row.eval for row in members})):
            maps.append(_heat_map(records.design, name, members, names))
            headlines = [row for row in members if row.headline]
            members = headlines if len({row.eval for row in headlines}) == 1 else []
        # Quantities with different units or directions cannot share an axis.
        panels: dict[str, list[ContrastResult]] = {}
        for row in members:
            panels.setdefault(_forest_name(name, row, members), []).append(row)
        charts += [_forest(records.design, stem, panel, names) for stem, panel in panels.items()]
    return section(
        "Contrasts" if results.contrasts else "Unplanned differences",
        blocks.Paragraph(METHOD + _unpaired(results, rows) + erosion.method(records.design)),
        blocks.keyed_gallery(charts),
        Gallery(maps, HEAT_CAPTION),
        contrast_table("contrasts", "Every contrast", rows),
        _noise_table(rows),
        _variant_table(rows),
        _paper_table(results),
    )


def best_first(rows: Sequence[ContrastResult]) -> list[ContrastResult]:
    """Within each contrast, the arms in the order of their first headline. An arm's rows stay together."""
    questions = {key: at for at, key in enumerate(dict.fromkeys((row.name, row.stages) for row in rows))}
    merits: dict[tuple[str, tuple[str, ...], str], float] = {}
    for row in sorted(rows, key=lambda row: not row.headline):
        merit = -math.inf if row.estimate is None else row.estimate * (row.good_sign or 1)
        merits.setdefault((row.name, row.stages, row.arm), merit)
    return sorted(rows, key=lambda r: (questions[r.name, r.stages], -merits[r.name, r.stages, r.arm], r.arm))


def chart_names(results: Results, name: str) -> list[str]:
    """The charts that may show this contrast, the most fitting first."""
    rows = [row for row in results.contrasts if row.name == name and row.estimate is not None]
    return [*(_forest_name(name, row, rows) for row in rows if row.headline), f"heat-{name}"]


def _forest_name(name: str, row: ContrastResult, rows: Sequence[ContrastResult]) -> str:
    first = next(each for each in rows if (each.rate and row.rate) or each.metric == row.metric)
    parts = ["forest", name] if row.rate else ["forest", name, row.metric]
    if row.good_sign != first.good_sign:
        parts.append(direction_of(row.good_sign) or "neutral")
    return "-".join(parts)


def _unpaired(results: Results, rows: Sequence[ContrastResult]) -> str:
    arms = [row.arm for row in rows if row.against and are_unpaired(results.scores, row.arm, row.against)]
    if not arms:
        return ""
    return (
        f" The exception is {some(map(code, arms))}, whose seeds are not the control's: there the seeds "
        "are unpaired, and a dot is one seed set against the other arm's mean."
    )


def contrast_table(name: str, title: str, rows: Sequence[ContrastResult]) -> Table:
    cells: list[Cells] = []
    for row in rows:
        figures = blocks.signed_cells(row.estimate, row.low, row.high, rate=row.rate)
        figures += [probability(row.p), probability(row.p_adjusted), _unit(row)]
        basis: Cells = [" → ".join(row.stages), row.against or "", count(row.seeds), count(row.items)]
        why = [f"Withheld: {text}" for text in row.withheld] or [f"{row.reason}."]
        reason = without_backticks(" ".join(filter(None, [*why, *row.notes, row.scope, row.next_step])))
        cells.append([row.name, row.arm, row.eval, row.shown_verdict, *figures, *basis, reason, row.outcome])
    columns = ["contrast", "arm", "eval", "verdict", "estimate", "95% low", "95% high", "p", "adjusted p"]
    columns += ["unit", "stage", "against", "seeds", "items", "reason", "outcome"]
    details = ("p", "against", "items", "reason")
    return Table(name, title, columns, cells, folded=len(cells) > 24, details=details)


def _measured(row: ContrastResult) -> str:
    return without_backticks(subject(row))


def _unit(row: ContrastResult) -> str:
    return f"{'points' if row.rate else row.metric} {row.per}".strip()


def _noise_table(rows: Sequence[ContrastResult]) -> Table:
    cells: list[Cells] = []
    for row in rows:
        if row.item_share is not None or row.pairing_removed is not None:
            from_seeds = None if row.item_share is None else 1 - row.item_share
            shares = (from_seeds, row.item_share, row.pairing_removed)
            cells.append(
                [row.name, row.arm, row.eval, *(blocks.quantity(share, rate=True) for share in shares)]
            )
    columns = ["contrast", "arm", "eval", "from seeds, %", "from items, %", "removed by pairing, %"]
    caption = (
        "Shares of each estimate's variance. More seeds shrink only the first. The last is how much less the "
        "seeds vary than they would if the arms were not paired. With few seeds, all three are rough."
    )
    return Table("noise", "Where the noise comes from", columns, cells, caption, folded=len(cells) > 12)


def _variant_table(rows: Sequence[ContrastResult]) -> Table:
    cells: list[Cells] = []
    for row in rows:
        for other in row.variants:
            figures = blocks.signed_cells(row.estimate, other.estimate, other.low, other.high, rate=row.rate)
            cells.append([row.name, row.arm, row.eval, other.label, *figures, _unit(row), count(other.items)])
    columns = ["contrast", "arm", "eval", "variant", "headline"]
    columns += ["estimate", "95% low", "95% high", "unit", "items"]
    caption = (
        "The headline uses every benchmark and the main judge. Where items found in training data are "
        "left out, they are left out for all arms."
    )
    return Table("variants", "The same contrasts, measured otherwise", columns, cells, caption)


def _paper_table(results: Results) -> Table:
    cells: list[Cells] = [
        [row.name, row.eval, "Welch", f"{row.arm} against {row.against}", "", probability(row.welch_p)]
        for row in results.contrasts
        if row.welch_p is not None
    ]
    for test in results.anovas:
        arms, f = some(test.arms, 8), blocks.quantity(test.f)
        cells.append([test.name, test.eval, "ANOVA", arms, f, probability(test.p)])
    title = "Welch and ANOVA, for comparison with papers"
    columns = ["contrast", "eval", "test", "arms", "F", "p"]
    caption = (
        "On the means of the seeds that all the named arms have. They ignore the pairing and the sampling "
        "of items, are not adjusted, and decide nothing here."
    )
    return Table("unpaired-tests", title, columns, cells, caption, folded=True)


def _estimate(label: str, style: SeriesStyle, row: ContrastResult) -> Estimate:
    scale = 100 if row.rate else 1
    value, low, high = (None if x is None else scale * x for x in (row.estimate, row.low, row.high))
    return Estimate(label, style, value, low, high, [scale * x for x in row.per_seed.values()], row.headline)


def _forest(design: Design, name: str, rows: Sequence[ContrastResult], names: Names) -> Chart:
    first, total = rows[0], len(rows)
    if total > MOST_FOREST_ROWS / 2:
        rows = ([row for row in rows if row.headline] or rows)[:MOST_FOREST_ROWS]
    several_evals = len({row.eval for row in rows}) > 1
    entries: list[Estimate | str] = []
    for at, row in enumerate(rows):
        if several_evals and (at == 0 or rows[at - 1].arm != row.arm):
            entries.append(names.arm_in_figure(row.arm))
        label = names.eval_in_figure(row.eval) if several_evals else names.arm_in_figure(row.arm)
        remark = row.outcome if row.outcome in ("better", "worse") else row.shown_verdict
        style = plots.WITHHELD if row.withheld else plots.outcome_style(row.outcome)
        entries.append(replace(_estimate(label, style, row), remark=remark))
    what = "" if several_evals else f" in {_measured(rows[0])}"
    label = f"{_quantity(design, first)}{what} ({_unit(first)})"
    margin = first.margin and first.margin * (100 if first.rate else 1)
    on = "" if several_evals else f" {names.eval_in_text(rows[0].eval)}"
    title = f"{code(first.name)}:{on} {when(first.stages)}"
    if len(rows) < total:
        title += f" ({len(rows)} of {total} rows)"
    against = _opponent(rows, names)
    control = (0, against) if against else None
    data = plots.Forest(entries, label, margin, better=direction_of(first.good_sign), control=control)
    return data.chart(name, title, tuple(_forest_key(data)))


def _forest_key(data: plots.Forest) -> Iterator[str]:
    rows = data.estimates()
    if any(row.low is not None for row in rows):
        yield "Bars are 95% intervals."
    if any(row.seeds for row in rows):
        yield "The small dots are single seeds."
    yield from data.key()
    reaches = (max(-(row.low or 0), row.high or 0) for row in rows if row.remark == "equivalent")
    if any(reach > (data.margin or math.inf) for reach in reaches):
        yield "Equivalence is tested with narrower, one-sided bounds, so its bar may pass the band."


def _quantity(design: Design, row: ContrastResult) -> str:
    fixed = row.against is None and row.against_value is not None
    return contrasts_of(design)[row.name].quantity(row) if fixed else measure_name(row.stages, row.against)


def _opponent(rows: Sequence[ContrastResult], names: Names) -> str:
    """What zero stands for. It is empty unless every row is a difference from another arm."""
    opponents = {"" if row.per else row.against or "" for row in rows}
    if "" in opponents:
        return ""
    if len(opponents) == 1:
        return names.marked(opponents.pop())
    return "its control" if opponents <= names.controls else "the other arm"


def _heat_map(design: Design, name: str, rows: Sequence[ContrastResult], names: Names) -> Chart:
    tiles = {}
    for row in rows:
        clear, text = row.verdict in ("higher", "lower"), number(row.estimate, row.rate, signed=True)
        tile = Tile(text, row.estimate or 0, row.good_sign, _unit(row), bold=clear, pale=not clear)
        tiles[names.arm_in_figure(row.arm), names.eval_in_figure(row.eval)] = (
            WITHHELD_TILE if row.withheld else tile
        )
    title = f"{code(rows[0].name)}: {_quantity(design, rows[0])} on every eval {when(rows[0].stages)}"
    return heat_map(f"heat-{name}", title, tiles, plots.shortened(_opponent(rows, names), 24) or "zero")


def costs(records: Records, results: Results) -> Section | None:
    styles = arm_styles(records.design)
    panels: dict[tuple[str, str, str], list[tuple[ContrastResult, ContrastResult]]] = {}
    for row in results.contrasts:
        if row.headline and records.design.contrasts[row.name].has_costs and row.estimate is not None:
            for cost in costs_of(results.unplanned, row):
                if cost.estimate is not None and not (row.withheld or cost.withheld):
                    panels.setdefault((row.name, row.eval, cost.eval), []).append((row, cost))
    charts = []
    for names, pairs in panels.items():
        row, cost = pairs[0]
        points = [(_estimate(*styles[x.arm], x), _estimate(*styles[y.arm], y)) for x, y in pairs]
        y_label = f"difference in {_measured(cost)} after {cost.stages[0]} ({_unit(cost)})"
        x_label = f"{measure_name(row.stages, row.against)} in {_measured(row)} ({_unit(row)})"
        x_label = with_direction(x_label, direction_of(row.good_sign))
        y_label = with_direction(y_label, direction_of(cost.good_sign))
        title, data = f"{code(row.name)} against {code(cost.eval)}", plots.Crosses(points, x_label, y_label)
        charts.append(Chart(f"costs-{'-'.join(names)}", title, plots.draw_crosses, data))
    introduction = blocks.Paragraph(
        "An arm that gains on one eval may pay for it on another. These are each "
        "arm's differences from its control on the evals marked as costs, adjusted among themselves."
    )
    rows = best_first([row for row in results.unplanned if row.name == "cost"])
    table = contrast_table("costs", "Every cost", rows)
    gallery = Gallery(charts[:6], "Bars are 95% intervals, and the control lies where the two rules cross.")
    return section("Costs beside benefits", introduction, gallery, table)


def looks(records: Records, results: Results) -> Section | None:
    """How each question's interval narrowed from look to look."""
    design = results.design
    reached = [seeds for seeds in design.looks if seeds <= len(design.seeds)]
    if len(reached) < 2:
        return None
    asked = {row.name for row in results.contrasts if row.primary}
    questions = replace(design, contrasts={name: c for name, c in design.contrasts.items() if name in asked})
    withheld = {(row.name, row.arm) for row in results.contrasts if row.primary and row.withheld}
    panels: dict[tuple[str, str], dict[str, History]] = {}
    for seeds in reached:
        for row in declared_contrasts(*first_seeds(questions, results.scores, seeds), ()):
            # An arm that got no more seeds has nothing new at later looks.
            grew = all(design.seed_counts.get(arm, seeds) >= seeds for arm in row.arms)
            if row.primary and row.estimate is not None and grew and (row.name, row.arm) not in withheld:
                panels.setdefault((row.name, row.eval), {}).setdefault(row.arm, {})[seeds] = row
    charts = [_looks_chart(design, reached, arms) for arms in list(panels.values())[:MOST_LOOK_CHARTS]]
    caption = "Bars are 95% intervals that hold at all looks together, and a band is the margin."
    return section("From look to look", Gallery(charts, caption))


def _looks_chart(design: Design, reached: list[int], arms: dict[str, History]) -> Chart:
    first = next(row for history in arms.values() for row in history.values())
    styles, scale, lines = arm_styles(design), 100 if first.rate else 1, []
    for index, (arm, history) in enumerate(arms.items()):
        shift = (index - (len(arms) - 1) / 2) * min(0.1, 0.6 / len(arms))
        rows = {reached.index(seeds) + shift: row for seeds, row in history.items()}
        bounds = [(x, row.low, row.high) for x, row in rows.items()]
        bars = [
            (x, scale * low, scale * high) for x, low, high in bounds if low is not None and high is not None
        ]
        estimates = [scale * (row.estimate or 0) for row in rows.values()]
        lines.append(Line(*styles.get(arm, (arm, SeriesStyle(GREY, "o"))), list(rows), estimates, bars=bars))
    unit = f"{'points' if first.rate else first.metric} {first.per}".strip()
    y_label = f"{contrasts_of(design)[first.name].quantity(first)} ({unit})"
    y_label = with_direction(y_label, direction_of(first.good_sign))
    ticks = [(at, str(seeds)) for at, seeds in enumerate(reached)]
    data = Lines(lines, "seeds", y_label, ticks, [(0, "")], margin=first.margin and scale * first.margin)
    return data.chart(
        f"looks-{first.name}-{first.eval}", f"{code(first.name)}: {names_of(design).eval_in_text(first.eval)}"
    )
