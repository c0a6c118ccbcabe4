"""Rankings, as sentences and as a table."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median

from forklab.report.blocks import (
    Cells,
    Chart,
    Gallery,
    Paragraph,
    Section,
    Table,
    count,
    keyed_gallery,
    quantity,
    section,
)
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
    galleries = keyed_gallery(charts[:MOST_CHARTS]), Gallery(maps, HEAT_CAPTION)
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
    for row in shown:
        behind = None if row.estimate is None else scale * abs(row.estimate - (first.estimate or 0))
        most = None if row.trails_at_most is None else scale * row.trails_at_most
        style = SeriesStyle(contender, "o") if row.could_be_best else SeriesStyle(ruled_out, "X")
        label, score = names.arm_in_figure(row.arm), level(row.estimate, row.rate)
        if row.withheld and row.could_be_best:
            style, score, most = WITHHELD, "withheld", None
        least = scale * row.trails_at_least
        entries.append(Estimate(label, style, behind, least, most, bold=row.could_be_best, remark=score))
    label = f"behind the {'best' if first.better else 'highest'} ({'points' if first.rate else first.metric})"
    title = f"{code(first.name)}: {names.eval_in_text(first.eval)} {when([first.stage])}"
    if len(shown) < len(rows):
        title += f" ({len(shown)} of {len(rows)} arms)"
    margin = first.margin and scale * first.margin
    # With few seeds the bounds are so long that they would squeeze all the arms into one spot.
    limit = 2 * max([margin or 0, *(entry.value or 0 for entry in entries)])
    better = direction_of(-1 if first.better else 0)
    data = Forest(entries, label, margin, one_sided=True, better=better, limit=limit)
    return data.chart(f"ranking-{first.name}-{first.eval}", title, tuple(_key(data)))


def _key(data: Forest) -> Iterator[str]:
    rows = data.estimates()
    marks = {"o": "A dot is an arm that could be best.", "X": "A cross is an arm that is ruled out."}
    yield from (text for marker, text in marks.items() if any(row.look.marker == marker for row in rows))
    if any(row.high for row in rows):
        yield "A bar spans how far the arm may truly be behind the best."
    if data.limit and any((row.high or 0) > data.limit for row in rows):
        yield "A bar that ends in an arrow runs off the scale."
    if any(row.look != WITHHELD for row in rows):
        yield "The number is the arm's score."
    yield from data.key()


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
        f"{_claim(rows, names_of(design), what, best)}\n{_out_of_order(rows)}".rstrip(),
        (*_details(rows), *first.notes),
        first.name,
        "decided" if first.decided else "inconclusive",
        first.provisional and first.decided,
        scope=first.scope,
        caveats=(*few_replicates(first.replicates, first.seeds), *first.caveats),
    )


def _claim(rows: Sequence[RankedArm], names: Names, what: str, best: str) -> str:
    first, contenders = rows[0], [row for row in rows if row.could_be_best]
    better = "better" if first.better else "higher"

    def named(row: RankedArm) -> str:
        return arm_words(row.arm, names.arm_labels.get(row.arm, ""))

    if len(contenders) == 1:
        winner = contenders[0]
        text = f"{named(winner)} is {best} in {what}, at {level(winner.estimate, first.rate)}."
        return f"{text} {_lead(winner, rows)}".rstrip()
    safest = min(rows, key=lambda row: math.inf if row.trails_at_most is None else row.trails_at_most)
    most, score = safest.trails_at_most, level(safest.estimate, first.rate)
    risk = f"another arm could truly be up to {amount(most, first.rate)} {better}, with 95% confidence"
    if first.decided:
        margin = amount(first.margin, first.rate)
        text = f"{named(safest)} is {best} in {what}, or within the margin of {margin} of the {best}."
        return f"{text} It scored {score}; {risk}."
    if len(contenders) == len(rows):
        text = f"The data cannot tell which of the {len(rows)} arms is {best} in {what}."
    else:
        arms = (
            some(code(row.arm) for row in contenders) if len(contenders) <= 3 else f"{len(contenders)} arms"
        )
        out = len(rows) - len(contenders)
        text = f"Any of {arms} could be {best} in {what}, and {out} {'is' if out == 1 else 'are'} ruled out."
    text += f" {named(first)} scored {best} ({level(first.estimate, first.rate)})"
    # Every rate is within 100 points of the best, so such a bound says nothing.
    if most is None or (first.rate and most >= 1):
        return f"{text}."
    if safest is first:
        return f"{text}; {risk}."
    return f"{text}, but the safest choice is {named(safest)} ({score}): {risk}."


def _lead(winner: RankedArm, rows: Sequence[RankedArm]) -> str:
    """The winner's lead over the runner-up, with the bound that shows it and the margin."""
    second = next((row for row in rows if row is not winner and row.estimate is not None), None)
    if second is None:
        return ""
    if not second.trails_at_least:
        return f"The next, {code(second.arm)}, is ruled out."
    lead = f"at least {amount(second.trails_at_least, winner.rate)}, allowing for noise"
    # Means over different seeds are no measure of the gap, which is paired.
    if second.seeds == winner.seeds and winner is rows[0]:
        lead = f"{amount(abs((winner.estimate or 0) - (second.estimate or 0)), winner.rate)} ({lead})"
    text = f"It leads the next, {code(second.arm)}, by {lead}"
    if not winner.margin:
        return f"{text}."
    margin = amount(winner.margin, winner.rate)
    if (second.trails_at_most or math.inf) <= winner.margin:
        return f"{text}, which is real, and too small to matter (under {margin})."
    return f"{text}. The margin, under which a lead does not matter, is {margin}."


def _out_of_order(rows: Sequence[RankedArm]) -> str:
    """Why an arm could be best although one that ranks above it is ruled out."""
    out = next((at for at, row in enumerate(rows) if not row.could_be_best), len(rows))
    kept = [row for row in rows[out:] if row.could_be_best and row.estimate is not None]
    if not kept:
        return ""
    causes = ("fewer seeds" if row.seeds < rows[out].seeds else "results that vary more" for row in kept)
    arms = some((code(row.arm) for row in kept), 2)
    verb, stays = ("has", "stays") if len(kept) == 1 else ("have", "stay")
    cause = " or ".join(dict.fromkeys(causes))
    return f"{arms} {verb} {cause}, and so {stays} in although a higher arm is ruled out."


def _details(rows: Sequence[RankedArm]) -> Iterator[str]:
    yield f"In order: {some((f'{code(row.arm)} ({level(row.estimate, row.rate)})' for row in rows), 6)}."
    if out := [code(row.arm) for row in rows if not row.could_be_best]:
        yield f"Ruled out: {some(out, 8)}."
    if rows[0].better is None:
        yield "The eval does not say which way is better, so the highest score comes first."
