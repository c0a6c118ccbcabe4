"""Rankings, as sentences and as a table."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median

from forklab.report.blocks import Cells, Chart, Gallery, Paragraph, Section, Table, count, quantity, section
from forklab.report.heatmap import Tile, heat_map, is_many
from forklab.report.names import Names, code, names_of
from forklab.report.plots import (
    BETTER,
    GREY,
    INK,
    WORSE,
    Estimate,
    Forest,
    SeriesStyle,
    direction_of,
    sign_of,
)
from forklab.report.sections.scores import MOST_ARMS, MOST_CHARTS
from forklab.stats.contrasts.ranking import RankedArm
from forklab.stats.contrasts.sentences import Statement, score_name, sentence, when
from forklab.stats.records import OVERALL, Design, Records
from forklab.stats.results import Results
from forklab.wording import amount, level, number, some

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
    "median arm, and is no test."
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
                tiles[names.arm_in_figure(row.arm), names.eval_in_figure(row.eval)] = tile
    first = groups[0][0]
    title = f"{code(first.name)}: every eval {when([first.stage])}, in the order of {code(first.eval)}"
    return heat_map(f"heat-{first.name}", title, tiles, "the median")


def ranking_table(rows: Sequence[RankedArm]) -> Table:
    cells: list[Cells] = []
    for row in rows:
        figures = (quantity(x, row.rate) for x in (row.estimate, row.trails_at_most))
        verdict: Cells = [row.arm, "yes" if row.could_be_best else "no", count(row.rank)]
        basis: Cells = [count(row.seeds), "points" if row.rate else row.metric, row.stage]
        cells.append([row.name, row.eval, *verdict, *figures, *basis, row.better or "higher (assumed)"])
    columns = ["contrast", "eval", "arm", "could be best", "rank", "estimate"]
    columns += ["trails at most", "seeds", "unit", "stage", "better"]
    caption = "The estimate of the first arm tends to flatter it, since it was picked for being first."
    return Table("rankings", "Every ranking", columns, cells, caption, folded=len(cells) > 40)


def statements(results: Results, name: str) -> list[Statement]:
    rows = (row for row in results.rankings if row.name == name)
    return [_statement(list(arms), results.design) for _, arms in groupby(rows, key=lambda row: row.eval)]


def _statement(rows: Sequence[RankedArm], design: Design) -> Statement:
    first, contenders = rows[0], [row for row in rows if row.could_be_best]
    what = "the overall score" if first.eval == OVERALL else score_name(first.eval, first.metric)
    if first.estimate is None:
        reason = design.why_emptied(first.eval) or f"there are no results {when([first.stage])}"
        text = f"The arms could not be ranked by {what}, since {reason}."
        return Statement(text, (), first.name, "inconclusive")
    if first.withheld:
        text = f"There is no verdict on which arm is best in {what}. {' '.join(first.withheld)}"
        return Statement(text, (), first.name, "withheld")
    best = "best" if first.better else "highest"
    safest = min(rows, key=lambda row: float("inf") if row.trails_at_most is None else row.trails_at_most)
    if len(contenders) == 1:
        claim = f"{contenders[0].arm} is {best} in {what}"
    elif first.decided:
        claim = (
            f"{safest.arm} is {best} in {what}, or within {amount(first.margin, first.rate)} of the {best}"
        )
    elif len(contenders) == len(rows):
        claim = f"the data cannot tell which of the {len(rows)} arms is {best} in {what}"
    else:
        claim = f"any of {some(row.arm for row in contenders)} could be {best} in {what}"
    sentences = [sentence(f"{when([first.stage])}, {claim}."), *(f"But {text}." for text in first.caveats)]
    details = (*_details(rows, safest, best), *first.notes, first.scope)
    verdict = "" if first.decided else "inconclusive"
    return Statement(" ".join(sentences), details, first.name, verdict, first.provisional and first.decided)


def _details(rows: Sequence[RankedArm], safest: RankedArm, best: str) -> Iterator[str]:
    first, out = rows[0], [row for row in rows if not row.could_be_best]
    yield f"In order: {some((f'{row.arm} ({level(row.estimate, row.rate)})' for row in rows), 6)}."
    # Every rate is within 100 points of the best, so such a bound recommends no arm.
    if safest.trails_at_most and not (safest.rate and safest.trails_at_most >= 1):
        most = amount(safest.trails_at_most, safest.rate)
        yield f"The safest choice is {safest.arm}, which trails the {best} by at most {most}."
    if out:
        yield f"Ruled out: {some((row.arm for row in out), 8)}."
    if first.better is None:
        yield "The eval does not say which way is better, so the highest score comes first."
