"""Rankings, as sentences and as a table."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from forklab.report.blocks import Cells, Chart, Gallery, Paragraph, Section, Table, count, quantity, section
from forklab.report.plots import GREY, Estimate, Forest, SeriesStyle, look
from forklab.report.sections.scores import MOST_ARMS, MOST_CHARTS
from forklab.stats.contrasts.ranking import RankedArm
from forklab.stats.contrasts.sentences import Statement, score_name, sentence, when
from forklab.stats.records import OVERALL, Design, Records
from forklab.stats.results import Results
from forklab.wording import amount, level, some

METHOD = (
    "An arm is ruled out when another is clearly better, allowing for the noise of both seeds and items and "
    "for the number of arms. In each ranking, the arms that remain include the best one, and no arm "
    "trails the best by more than its bound, with 95% confidence for all of this together."
)
CAPTION = (
    "A dot is an arm that could be best, and a cross one that is ruled out. The bar reaches to the most by "
    "which it may trail. A band is the margin."
)


def rankings(records: Records, results: Results) -> Section | None:
    groups = [list(rows) for _, rows in groupby(results.rankings, key=lambda row: (row.name, row.eval))]
    gallery = Gallery(
        [_chart(rows) for rows in groups if rows[0].estimate is not None][:MOST_CHARTS], CAPTION
    )
    return section("Rankings", Paragraph(METHOD), gallery, ranking_table(results.rankings))


def _chart(rows: Sequence[RankedArm]) -> Chart:
    first, scale, entries = rows[0], 100 if rows[0].rate else 1, []
    for row in rows[:MOST_ARMS]:
        behind = None if row.estimate is None else scale * abs(row.estimate - (first.estimate or 0))
        most = None if row.trails_at_most is None else scale * row.trails_at_most
        style = look(0) if row.could_be_best else SeriesStyle(GREY, "X")
        entries.append(Estimate(row.arm, style, behind, behind, most, bold=row.could_be_best))
    label = f"behind the {'best' if first.better else 'highest'} ({'points' if first.rate else first.metric})"
    title = f"{first.name}: {score_name(first.eval, first.metric)} {when([first.stage])}"
    data = Forest(entries, label, first.margin and scale * first.margin, one_sided=True)
    return data.chart(f"ranking-{first.name}-{first.eval}", title)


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
    details = (*_details(rows, safest, best), *first.notes, *filter(None, [first.next_step]))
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
