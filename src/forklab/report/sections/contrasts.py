"""Contrasts as forest plots and tables, from look to look, and beside their costs."""

from collections.abc import Sequence
from dataclasses import replace

from forklab.report import blocks, plots
from forklab.report.blocks import Cells, Chart, Gallery, Section, Table, count, probability, section
from forklab.report.plots import GREY, Estimate, Line, Lines, SeriesStyle, arm_styles, look
from forklab.report.sections import erosion
from forklab.stats.comparisons import costs_of, declared_contrasts
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.sentences import measure_name, subject
from forklab.stats.contrasts.unpaired import are_unpaired
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.stats.scores import first_seeds
from forklab.stats.verdicts import ContrastResult
from forklab.wording import some

MOST_FOREST_ROWS = 48
FOREST_CAPTION = (
    "Bars are 95% intervals, and the small dots are single seeds. A band is the margin, within which the "
    "narrower 90% interval must lie for equivalence."
)
METHOD = (
    "Each estimate is a mean of differences paired by seed and item. Its 95% interval treats both seeds and "
    "items as samples, and is not adjusted for other tests. Verdicts use Holm-adjusted p values: "
    "the headline rows of the primary contrast are one family, and all other rows are another."
)
MOST_LOOK_CHARTS = 8
History = dict[int, ContrastResult]  # By the look's number of seeds.


def contrasts(records: Records, results: Results) -> Section | None:
    rows = results.contrasts or tuple(row for row in results.unplanned if row.name != "cost")
    panels: dict[tuple[str, tuple[str, ...], str], list[ContrastResult]] = {}
    for row in rows:
        if row.estimate is not None:
            # Quantities with different units cannot share an axis.
            panels.setdefault((row.name, row.stages, "" if row.rate else row.metric), []).append(row)
    charts = []
    for (name, stages, metric), members in panels.items():
        parts = [name, *([] if results.contrasts else stages), *([metric] if metric else [])]
        charts.append(_forest(records.design, "-".join(parts), members))
    return section(
        "Contrasts" if results.contrasts else "Unplanned differences",
        blocks.Paragraph(METHOD + _unpaired(results, rows) + erosion.method(records.design)),
        Gallery(charts, FOREST_CAPTION),
        contrast_table("contrasts", "Every contrast", rows),
        _noise_table(rows),
        _variant_table(rows),
        _paper_table(results),
    )


def _unpaired(results: Results, rows: Sequence[ContrastResult]) -> str:
    arms = [row.arm for row in rows if row.against and are_unpaired(results.scores, row.arm, row.against)]
    if not arms:
        return ""
    return (
        f" The exception is {some(arms)}, whose seeds are not the control's: there the seeds are unpaired, "
        "and a dot is one seed set against the other arm's mean."
    )


def contrast_table(name: str, title: str, rows: Sequence[ContrastResult]) -> Table:
    cells: list[Cells] = []
    for row in rows:
        figures = blocks.signed_cells(row.estimate, row.low, row.high, rate=row.rate)
        figures += [probability(row.p), probability(row.p_adjusted), _unit(row)]
        basis: Cells = [" → ".join(row.stages), row.against or "", count(row.seeds), count(row.items)]
        reason = " ".join([f"{row.reason}.", *row.notes, row.next_step]).strip()
        cells.append([row.name, row.arm, row.eval, row.verdict, *figures, *basis, reason, row.outcome])
    columns = ["contrast", "arm", "eval", "verdict", "estimate", "95% low", "95% high", "p", "adjusted p"]
    columns += ["unit", "stage", "against", "seeds", "items", "reason", "outcome"]
    return Table(name, title, columns, cells, folded=len(cells) > 24)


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


def _forest(design: Design, name: str, rows: Sequence[ContrastResult]) -> Chart:
    styles, first, total = arm_styles(design), rows[0], len(rows)
    if total > MOST_FOREST_ROWS / 2:
        rows = ([row for row in rows if row.headline] or rows)[:MOST_FOREST_ROWS]
    several_evals = len({row.eval for row in rows}) > 1
    entries: list[Estimate | str] = []
    for at, row in enumerate(rows):
        if several_evals and (at == 0 or rows[at - 1].arm != row.arm):
            entries.append(row.arm)
        style = styles[row.arm][1] if row.arm in styles else look(0)
        entries.append(_estimate(row.eval if several_evals else row.arm, style, row))
    what = "" if several_evals else f", {subject(rows[0])}"
    fixed = first.against is None and first.against_value is not None
    measure = contrasts_of(design)[first.name].quantity(first) if fixed else ""
    label = f"{measure or measure_name(first.stages, first.against)}{what} ({_unit(first)})"
    margin = first.margin and first.margin * (100 if first.rate else 1)
    title = f"{first.name}: {' → '.join(first.stages)}"
    if len(rows) < total:
        title += f" ({len(rows)} of {total} rows)"
    return plots.Forest(entries, label, margin).chart(f"forest-{name}", title)


def costs(records: Records, results: Results) -> Section | None:
    styles = arm_styles(records.design)
    panels: dict[tuple[str, str, str], list[tuple[ContrastResult, ContrastResult]]] = {}
    for row in results.contrasts:
        if row.headline and records.design.contrasts[row.name].has_costs and row.estimate is not None:
            for cost in costs_of(results.unplanned, row):
                if cost.estimate is not None:
                    panels.setdefault((row.name, row.eval, cost.eval), []).append((row, cost))
    charts = []
    for names, pairs in panels.items():
        row, cost = pairs[0]
        points = [(_estimate(*styles[x.arm], x), _estimate(*styles[y.arm], y)) for x, y in pairs]
        y_label = f"difference in {subject(cost)} after {cost.stages[0]} ({_unit(cost)})"
        x_label = f"{measure_name(row.stages, row.against)}, {subject(row)} ({_unit(row)})"
        title, data = f"{row.name} against {cost.eval}", plots.Crosses(points, x_label, y_label)
        charts.append(Chart(f"costs-{'-'.join(names)}", title, plots.draw_crosses, data))
    introduction = blocks.Paragraph(
        "An arm that gains on one eval may pay for it on another. These are each "
        "arm's differences from its control on the evals marked as costs, adjusted among themselves."
    )
    table = contrast_table("costs", "Every cost", [row for row in results.unplanned if row.name == "cost"])
    gallery = Gallery(charts[:6], "Bars are 95% intervals.")
    return section("Costs beside benefits", introduction, gallery, table)


def looks(records: Records, results: Results) -> Section | None:
    """How each question's interval narrowed from look to look."""
    design = results.design
    reached = [seeds for seeds in design.looks if seeds <= len(design.seeds)]
    if len(reached) < 2:
        return None
    asked = {row.name for row in results.contrasts if row.primary}
    questions = replace(design, contrasts={name: c for name, c in design.contrasts.items() if name in asked})
    panels: dict[tuple[str, str], dict[str, History]] = {}
    for seeds in reached:
        for row in declared_contrasts(*first_seeds(questions, results.scores, seeds), ()):
            # An arm that got no more seeds has nothing new at later looks.
            grew = all(design.seed_counts.get(arm, seeds) >= seeds for arm in row.arms)
            if row.primary and row.estimate is not None and grew:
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
    ticks = [(at, str(seeds)) for at, seeds in enumerate(reached)]
    data = Lines(lines, "seeds", y_label, ticks, [(0, "")], margin=first.margin and scale * first.margin)
    return data.chart(f"looks-{first.name}-{first.eval}", f"{first.name}: {subject(first)}")
