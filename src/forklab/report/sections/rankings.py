"""Rankings, as sentences and as a table."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median

from forklab.report.blocks import Cells, Chart, Gallery, Paragraph, Section, Table, count, quantity, section
from forklab.report.heatmap import WITHHELD_TILE, Tile, heat_map, is_many
from forklab.report.names import Names, names_of, without_backticks
from forklab.report.plots import (
    BETTER,
    GREY,
    INK,
    WITHHELD,
    WORSE,
    Estimate,
    Forest,
    SeriesStyle,
    direction_of,
    sign_of,
)
from forklab.report.sections.scores import MOST_ARMS, MOST_CHARTS
from forklab.stats.contrasts.ranking import RankedArm
from forklab.stats.contrasts.sentences import Statement, arm_words, few_replicates, measure_words, when
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.wording import amount, code, level, number, some

METHOD = (
    "An arm is ruled out when another is clearly better, allowing for the noise of both seeds and items and "
    "for the number of arms. In each ranking, the arms that remain include the best one, and no arm "
    "trails the best by more than its bound, with 95% confidence for all of this together."
)
CAPTION = (
    "A dot is an arm that could be best, and a cross one that is ruled out. The bar reaches to the most by "
    "which it may trail, or ends in an arrow if that is off the scale. The number is the arm's score, and a "
    "band is the margin."
)
HEAT_CAPTION = (
    "Scores, with rates in %. A bold arm could be best on that eval. Colour shows the distance from the "
    "median arm, and is no test. A × is withheld."
)


def rankings(records: Records, results: Results) -> Section | None:
    names, charts, maps = names_of(records.design), list[Chart](), []
    for _, ranking in groupby(results.rankings, key=lambda row: row.name):
        groups = [list(rows) for _, rows in groupby(ranking, key=lambda row: row.eval)]
        groups = [rows for rows in groups if rows[0].estimate is not None]
        if groups and is_many(len(groups[0]), len(groups)):
            maps.append(_heat_map(groups, names))
            groups = groups[:1]  # The first is `overall` where there is one.
        charts += [_chart(rows, names) for rows in groups]
    galleries = Gallery(charts[:MOST_CHARTS], CAPTION), Gallery(maps, HEAT_CAPTION)
    return section("Rankings", Paragraph(METHOD), *galleries, ranking_table(results.rankings))


def chart_names(results: Results, name: str) -> list[str]:
    """The charts that may show this ranking, the most fitting first."""
    rows = [row for row in results.rankings if row.name == name]
    headlines = dict.fromkeys(row.eval for row in rows if row.primary)
    together = [f"heat-{name}"] if rows and len(headlines) > 1 else []
    return [*together, *(f"ranking-{name}-{each}" for each in headlines)]


def _chart(rows: Sequence[RankedArm], names: Names) -> Chart:
    first, scale, entries = rows[0], 100 if rows[0].rate else 1, []
    contender, ruled_out = (BETTER, WORSE) if first.better else (INK, GREY)
    shown = [row for at, row in enumerate(rows) if at < MOST_ARMS or names.controls == {row.arm}]
    control = None
    for row in shown:
        behind = None if row.estimate is None else scale * abs(row.estimate - (first.estimate or 0))
        most = None if row.trails_at_most is None else scale * row.trails_at_most
        style = SeriesStyle(contender, "o") if row.could_be_best else SeriesStyle(ruled_out, "X")
        label, score = names.arm_in_figure(row.arm), level(row.estimate, row.rate)
        if row.withheld and row.could_be_best:
            style, score, most = WITHHELD, "withheld", None
        entries.append(Estimate(label, style, behind, behind, most, bold=row.could_be_best, remark=score))
        if names.controls == {row.arm} and behind is not None:
            control = behind, "control"
    label = f"behind the {'best' if first.better else 'highest'} ({'points' if first.rate else first.metric})"
    title = f"{code(first.name)}: {names.eval_in_text(first.eval)} {when([first.stage])}"
    if len(shown) < len(rows):
        title += f" ({len(shown)} of {len(rows)} arms)"
    margin = first.margin and scale * first.margin
    # With few seeds the bounds are so long that they would squeeze all the arms into one spot.
    limit = 2 * max([margin or 0, *(entry.value or 0 for entry in entries)])
    better = direction_of(-1 if first.better else 0)
    data = Forest(entries, label, margin, one_sided=True, better=better, control=control, limit=limit)
    return data.chart(f"ranking-{first.name}-{first.eval}", title)


def _heat_map(groups: Sequence[Sequence[RankedArm]], names: Names) -> Chart:
    tiles = {}
    for rows in groups:
        middle = median(row.estimate for row in rows if row.estimate is not None)
        for row in rows:
            if row.estimate is not None:
                text, unit = number(row.estimate, row.rate), "points" if row.rate else row.metric
                tile = Tile(text, row.estimate - middle, sign_of(row.better), unit, bold=row.could_be_best)
                if row.withheld and row.could_be_best:
                    tile = WITHHELD_TILE
                tiles[names.arm_in_figure(row.arm), names.eval_in_figure(row.eval)] = tile
    first = groups[0][0]
    title = f"{code(first.name)}: every eval {when([first.stage])}, in the order of {code(first.eval)}"
    return heat_map(f"heat-{first.name}", title, tiles, "the median")


def could_be_best(row: RankedArm) -> str:
    if not row.could_be_best:
        return "no"
    return "withheld" if row.withheld else "yes"


def ranking_table(rows: Sequence[RankedArm]) -> Table:
    cells: list[Cells] = []
    for row in rows:
        figures = (quantity(x, row.rate) for x in (row.estimate, row.trails_at_most))
        verdict: Cells = [row.arm, could_be_best(row), count(row.rank)]
        basis: Cells = [count(row.seeds), "points" if row.rate else row.metric, row.stage]
        note = without_backticks(" ".join([*row.withheld, row.scope]))
        cells.append([row.name, row.eval, *verdict, *figures, *basis, row.better or "higher (assumed)", note])
    columns = ["contrast", "eval", "arm", "could be best", "rank", "estimate"]
    columns += ["trails at most", "seeds", "unit", "stage", "better", "notes"]
    caption = "The estimate of the first arm tends to flatter it, since it was picked for being first."
    return Table(
        "rankings", "Every ranking", columns, cells, caption, folded=len(cells) > 40, details=("notes",)
    )


def statements(results: Results, name: str, primary: bool = False) -> list[Statement]:
    """One for each eval of a ranking or, with `primary`, for each of its headlines."""
    rows = (row for row in results.rankings if row.name == name and (row.primary or not primary))
    return [_statement(list(arms), results.design) for _, arms in groupby(rows, key=lambda row: row.eval)]


def _statement(rows: Sequence[RankedArm], design: Design) -> Statement:
    first, best = rows[0], "best" if rows[0].better else "highest"
    what = measure_words(first.eval, first.metric, design.label_of(first.eval, first.metric))
    if first.estimate is None:
        reason = design.why_emptied(first.eval) or f"there are no results {when([first.stage])}"
        text = f"The arms could not be ranked by {what}, since {reason}."
        return Statement(text, (), first.name, "inconclusive")
    what += f" {when([first.stage])}"
    if first.withheld:
        text = f"There is no verdict on which arm is {best} in {what}."
        advice = tuple(dict.fromkeys(fault.advice for fault in first.faults))
        return Statement(text, advice, first.name, "withheld", withheld=tuple(f.reason for f in first.faults))
    return Statement(
        _claim(rows, names_of(design), what, best),
        (*_details(rows), *first.notes),
        first.name,
        "decided" if first.decided else "inconclusive",
        first.provisional and first.decided,
        scope=first.scope,
        caveats=(*few_replicates(first.replicates, first.seeds), *first.caveats),
    )


def _claim(rows: Sequence[RankedArm], names: Names, what: str, best: str) -> str:
    first, contenders = rows[0], [row for row in rows if row.could_be_best]

    def named(row: RankedArm) -> str:
        return arm_words(row.arm, names.arm_labels.get(row.arm, ""))

    def bound(row: RankedArm) -> str:
        # Every rate is within 100 points of the best, so such a bound says nothing.
        if row.trails_at_most is None or (row.rate and row.trails_at_most >= 1):
            return ""
        return f"at most {amount(row.trails_at_most, row.rate)}, with 95% confidence"

    safest = min(rows, key=lambda row: math.inf if row.trails_at_most is None else row.trails_at_most)
    if len(contenders) == 1:
        winner = contenders[0]
        text = f"{named(winner)} is {best} in {what}, at {level(winner.estimate, first.rate)}."
        runner_up = next((row for row in rows if row is not winner and row.estimate is not None), None)
        if runner_up is None:
            return text
        text += f" The next, {code(runner_up.arm)}, "
        # Means over different seeds are no measure of the gap, which is paired.
        if runner_up.seeds == winner.seeds and winner is first:
            text += f"trails by {amount(abs((winner.estimate or 0) - (runner_up.estimate or 0)), first.rate)}"
            text += f" ({bound(runner_up)})" if bound(runner_up) else ""
        else:
            text += f"trails by {bound(runner_up)}" if bound(runner_up) else "is ruled out"
        small = first.margin and (runner_up.trails_at_most or math.inf) <= first.margin
        return f"{text}, which is real, and too small to matter." if small else f"{text}."
    if first.decided:
        margin = amount(first.margin, first.rate)
        text = f"{named(safest)} is {best} in {what}, or within {margin} of the {best}."
        trails = f"It scores {level(safest.estimate, first.rate)}, and trails the {best} by {bound(safest)}."
        return f"{text} {trails}" if bound(safest) else text
    if len(contenders) == len(rows):
        text = f"The data cannot tell which of the {len(rows)} arms is {best} in {what}."
    else:
        arms = (
            some(code(row.arm) for row in contenders) if len(contenders) <= 3 else f"{len(contenders)} arms"
        )
        out = len(rows) - len(contenders)
        text = f"Any of {arms} could be {best} in {what}, and {out} {'is' if out == 1 else 'are'} ruled out."
    if not bound(safest):
        return f"{text} {named(first)} comes first, at {level(first.estimate, first.rate)}."
    choice = f"{named(safest)}, at {level(safest.estimate, first.rate)}"
    return f"{text} The safest choice is {choice}, which trails the {best} by {bound(safest)}."


def _details(rows: Sequence[RankedArm]) -> Iterator[str]:
    yield f"In order: {some((f'{code(row.arm)} ({level(row.estimate, row.rate)})' for row in rows), 6)}."
    if out := [code(row.arm) for row in rows if not row.could_be_best]:
        yield f"Ruled out: {some(out, 8)}."
    if rows[0].better is None:
        yield "The eval does not say which way is better, so the highest score comes first."
