"""Results across sizes: the arms' places in a ladder or a table, and one effect across a grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from forklab.report.blocks import (
    Cells,
    Chart,
    Gallery,
    Number,
    Section,
    Table,
    count,
    probability,
    quantity,
    section,
    share,
    signed_cells,
)
from forklab.report.plots import (
    COLOURS,
    GREY,
    Estimate,
    Forest,
    Line,
    Lines,
    SeriesStyle,
    direction_of,
    look,
    outcome_style,
)
from forklab.stats.contrasts.sentences import (
    Statement,
    against_of,
    arm_of,
    estimate_text,
    few_replicates,
    measure_name,
    measure_words,
    subject,
    when,
)
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.stats.sizes.places import Sizes
from forklab.stats.sizes.pooling import GridEffect
from forklab.stats.verdicts import ContrastResult
from forklab.wording import code, counted, some

MOST_STATEMENTS, MOST_CHARTS, MOST_PROMOTED = 2, 8, 16
PLACES_CHART = "sizes-places"
_NO_LARGER = "This says nothing of a size that was not run."


def statements(results: Results) -> list[Statement]:
    """What opens the answer."""
    found = _grid_statements([effect for effect in results.grids if effect.pooled.primary])
    return [*found, _places_statement(results, results.sizes)] if results.sizes else found


def side_statements(results: Results) -> list[Statement]:
    return _grid_statements([effect for effect in results.grids if not effect.pooled.primary])


def _grid_statements(grids: Sequence[GridEffect]) -> list[Statement]:
    found: list[Statement] = []
    for _, group in groupby(grids, key=lambda effect: effect.pooled.name):
        effects = list(group)
        found += map(_grid_statement, effects) if len(effects) <= MOST_STATEMENTS else [_tally(effects)]
    return found


def _grid_statement(effect: GridEffect) -> Statement:
    row, grid = effect.pooled, f"the {len(effect.sizes)} sizes that were run"
    about = Statement("", topic=row.name, chart=_grid_chart_name(row))
    if row.withheld:
        pair = f"{arm_of(row)} against {against_of(row)}"
        text = f"There is no verdict on {pair} in {subject(row)} across {grid}."
        advice = tuple(dict.fromkeys(fault.advice for fault in row.faults))
        reasons = tuple(fault.reason for fault in row.faults)
        return replace(about, text=text, details=advice, verdict="withheld", withheld=reasons)
    decided = row.verdict != "inconclusive"
    claim = f"{'' if decided else 'the data cannot tell whether '}{effect.contrast.finding(row)}"
    text = f"On average over {grid}, {claim} {when(row.stages)}: {estimate_text(row)}."
    details = [f"This rests on {counted(row.seeds, 'seed')} at each of {effect.points} points: {row.reason}."]
    if effect.runs:
        details.append(f"Of the {effect.runs} pairs of runs, {effect.agreeing} have this sign.")
    details += [*(_trend_sentence(effect, trend) for trend in effect.trends), *_multiple_sentences(effect)]
    return replace(
        about,
        text=" ".join([text, *_signs(effect)]),
        details=(*details, *row.notes),
        verdict=row.verdict,
        provisional=row.provisional and decided,
        outcome=row.outcome if row.outcome in ("better", "worse") else "",
        scope=f"{row.scope} {_NO_LARGER}",
        caveats=_caveats(row),
    )


def _caveats(row: ContrastResult) -> tuple[str, ...]:
    return (*few_replicates(row.replicates, row.seeds), *row.caveats) if row.verdict != "inconclusive" else ()


def _signs(effect: GridEffect) -> Iterator[str]:
    clear = [size for size in effect.reversed_at if effect.sizes[size].verdict in ("higher", "lower")]
    if clear:
        yield f"But the effect is clearly the opposite at {some(clear, 4, '; ')}."
    elif effect.pooled.verdict in ("higher", "lower") and effect.reversed_at:
        yield f"The sign does not hold at {some(effect.reversed_at, 4, '; ')}, which may be noise."
    elif effect.pooled.verdict in ("higher", "lower"):
        yield "The estimate has this sign at every size."


def _trend_sentence(effect: GridEffect, row: ContrastResult) -> str:
    if row.withheld or row.estimate is None:
        return f"There is no trend {row.per}: {row.reason}."
    change = {"higher": "rises with size", "lower": "falls with size"}.get(row.verdict, "has no clear trend")
    if row.verdict in ("higher", "lower") and not effect.reversed_at:  # A negative effect grows as it falls.
        change = (
            "grows with size" if row.estimate * (effect.pooled.estimate or 0) > 0 else "shrinks with size"
        )
    return f"The {measure_name(row.stages, row.against)} {change}: {estimate_text(row)}."


def _multiple_sentences(effect: GridEffect) -> Iterator[str]:
    row = effect.pooled
    for unit, group in groupby(effect.multiples, key=lambda multiple: multiple.unit):
        multiples = sorted(group, key=lambda multiple: multiple.times)
        times = " to ".join(dict.fromkeys(f"{each.times:.2f}" for each in (multiples[0], multiples[-1])))
        where = f"at {multiples[0].point}" if len(multiples) == 1 else f"at {len(multiples)} points"
        yield (
            f"To score as {code(row.arm)} does, {against_of(row)} needs about {times} times its {unit}, "
            f"as interpolated on its own curve {where}."
        )


def _tally(effects: Sequence[GridEffect]) -> Statement:
    first, groups = effects[0].pooled, dict[str, list[str]]()
    one_eval = len({effect.pooled.eval for effect in effects}) == 1
    rows = sorted((effect.pooled for effect in effects), key=lambda row: -abs(row.estimate or 0))
    for row in rows:
        standing = "withheld" if row.withheld else row.verdict if row.outcome == "different" else row.outcome
        groups.setdefault(standing, []).append(code(row.arm) + ("" if one_eval else f" on {code(row.eval)}"))
    tally = some(f"{len(arms)} {'is' if len(arms) == 1 else 'are'} {word}" for word, arms in groups.items())
    what = f"{subject(first)} {when(first.stages)}" if one_eval else f"the evals of {code(first.name)}"
    text = f"Of {len(rows)} comparisons with {against_of(first)} in {what}, over all sizes, {tally}."
    named = [f"{word.capitalize()}: {some(arms)}." for word, arms in groups.items() if word != "undecided"]
    details = [f"{code(each.pooled.arm)}: {sign}" for each in effects for sign in _signs(each)]
    caveats = tuple(dict.fromkeys(caveat for row in rows for caveat in _caveats(row)))
    return Statement(
        " ".join([text, *named]),
        tuple(details[:8]),
        first.name,
        provisional=bool(caveats),
        chart=_grid_chart_name(rows[0]),
        scope=_NO_LARGER,
        withheld=tuple(dict.fromkeys(fault.reason for row in rows for fault in row.faults)),
        caveats=caveats,
    )


def _places_statement(results: Results, sizes: Sizes) -> Statement:
    size, (last, leader) = results.design.size, list(sizes.leaders.items())[-1]
    assert size
    what = measure_words(sizes.eval, sizes.metric, results.design.label_of(sizes.eval, sizes.metric))
    what = f"keeping {what}" if len(sizes.stages) == 2 else what
    text = f"At size {last}, the largest that was run, {code(leader)} has the best mean in {what}"
    ranked = [row for row in results.rankings if row.primary and row.eval == sizes.eval and row.could_be_best]
    text += ", which may be luck." if len(ranked) > 1 else "."
    if others := [(arm, name) for name, arm in sizes.leaders.items() if arm != leader]:
        text += f" At size {others[-1][1]} the leader was {code(others[-1][0])}."
    elif len(sizes.leaders) > 1:
        text += " It led at every smaller size too."
    if not size.last:
        text = f"The ladder has got only to size {size.name}, so there is no verdict. {text}"
    details, counts = [], {name: len(sizes.at(name)) for name in sizes.leaders}
    if not results.design.runs and len(sizes.promote) < counts[last]:
        text += f"\nWorth running at the next size: {some(map(code, sizes.promote), MOST_PROMOTED)}."
        details.append("These are the better half, since an arm that trails now can lead at a larger size.")
    if len(set(counts.values())) > 1:
        details.append(f"Arms: {some((f'{arms} at size {name}' for name, arms in counts.items()), 12)}.")
    agreeing = [
        f"{round(each.pairs * pairs)} of {pairs} at size {each.size}"
        for each in reversed(sizes.agreement)
        if each.pairs is not None and (pairs := math.comb(each.arms, 2))
    ]
    if agreeing:
        details.append(f"Pairs of arms in the same order as at size {last}: {some(agreeing, 4)}.")
    if sizes.better is None:
        details.append("The eval does not say which way is better, so the highest score comes first.")
    lucky = f"size {last} has seeds that chose the arms, so the luck that promoted an arm may flatter it"
    caveats = (lucky,) if _chose_on_its_seeds(results) else ()
    scope = f"The best mean is not in itself a verdict. {_NO_LARGER}"
    return Statement(text, tuple(details), "sizes", chart=PLACES_CHART, scope=scope, caveats=caveats)


def _chose_on_its_seeds(results: Results) -> bool:
    """A ladder of forklab's own never does, but a table may come from one that did."""
    design, earlier = results.design, (each.design for each in results.smaller)
    return any(len(each.arms) > len(design.arms) and set(each.seeds) & set(design.seeds) for each in earlier)


def across_sizes(records: Records, results: Results) -> Section | None:
    caption = "Bars are 95% intervals, each size's on its own, and the small dots are single seeds."
    pooled = Gallery([_grid_chart(effect) for effect in results.grids[:MOST_CHARTS]], caption)
    if (found := results.sizes) is None:
        return section("Across sizes", pooled, *_grid_tables(results.grids))
    caption = "A line ends where its arm was dropped. The best arms of the largest size have colours."
    places = Gallery([_places_chart(found)] if len(found.leaders) > 1 else [], caption)
    tables = _places_table(found), _agreement_table(found), *_grid_tables(results.grids)
    return section("Across sizes", places, pooled, *tables)


def _arms_in_order(found: Sizes) -> list[str]:
    """Those of the largest size, best first, and then those that were dropped, the latest first."""
    return list(dict.fromkeys(place.arm for size in reversed(found.leaders) for place in found.at(size)))


def _places_chart(found: Sizes) -> Chart:
    names, lines = list(found.leaders), []
    for at, arm in enumerate(_arms_in_order(found)):
        ranks = {place.size: float(place.rank) for place in found.places if place.arm == arm}
        label, style = (arm, look(at)) if at < len(COLOURS) else ("the others", SeriesStyle(GREY, "o"))
        lines.append(Line(label, style, range(len(names)), [ranks.get(n) for n in names], at >= len(COLOURS)))
    data = Lines(lines, "size", "place", list(enumerate(names)), places=True)
    return data.chart(PLACES_CHART, f"Each arm's place in {code(found.eval)} {when(found.stages)}")


def _places_table(found: Sizes) -> Table:
    by_cell = {(place.arm, place.size): place for place in found.places}
    rows: list[Cells] = []
    for arm in _arms_in_order(found):
        for place in filter(None, (by_cell.get((arm, size)) for size in reversed(found.leaders))):
            rows.append(
                [arm, place.size, count(place.rank), quantity(place.estimate, found.rate), count(place.seeds)]
            )
    columns = ["arm", "size", "place", measure_name(found.stages, None), "seeds"]
    caption = "Rates are in points. In a ladder that drops arms, the last size is scored on other items."
    return Table("sizes", "Each arm at each size", columns, rows, caption)


def _agreement_table(found: Sizes) -> Table:
    rows: list[Cells] = [
        [each.size, found.leaders[each.size], each.against, share(each.pairs), count(each.arms)]
        for each in found.agreement
    ]
    columns = ["size", "leader", "against", "pairs in the same order", "arms at both"]
    caption = "Chance gives 50%. Arms that were promoted are close, so they agree less than all arms would."
    return Table("size_agreement", "How well each size agrees with the largest", columns, rows, caption)


def _grid_chart_name(row: ContrastResult) -> str:
    return f"sizes-{row.name}-{row.arm}-{row.eval}"


def _grid_chart(effect: GridEffect) -> Chart:
    pooled, entries = effect.pooled, []
    scale = 100 if pooled.rate else 1
    for label, row in [*effect.sizes.items(), ("on average", pooled)]:
        # Adjusted for all the sizes, the intervals of a few seeds would dwarf the effects.
        adjusted = row is pooled or row.withheld
        bounds = row.interval.bounds() if row.interval and not adjusted else (row.low, row.high)
        value, low, high = (x and scale * x for x in (row.estimate, *bounds))
        seeds = [scale * x for x in row.per_seed.values()]
        entries.append(
            Estimate(
                label,
                outcome_style(row.outcome if row is pooled else "undecided"),
                value,
                low,
                high,
                seeds,
                row is pooled,
            )
        )
    label = f"{measure_name(pooled.stages, pooled.against)} ({'points' if pooled.rate else pooled.metric})"
    data = Forest(
        entries, label, pooled.margin and scale * pooled.margin, better=direction_of(pooled.good_sign)
    )
    title = (
        f"{code(pooled.arm)} against {code(str(pooled.against))} in {code(pooled.eval)} {when(pooled.stages)}"
    )
    return data.chart(_grid_chart_name(pooled), title)


def _grid_tables(effects: Sequence[GridEffect]) -> tuple[Table, Table]:
    rows: list[Cells] = []
    multiples: list[Cells] = []
    for effect in effects:
        which: Cells = [effect.pooled.name, effect.pooled.arm, effect.pooled.eval]
        trends = ((f"trend {row.per}", row) for row in effect.trends)
        for label, row in [("on average", effect.pooled), *trends, *effect.sizes.items()]:
            figures = [
                *signed_cells(row.estimate, row.low, row.high, rate=row.rate),
                probability(row.p_adjusted),
            ]
            verdict = "withheld" if row.withheld else row.verdict
            rows.append([*which, label, verdict, *figures, "points" if row.rate else row.metric])
        multiples += [[*which, m.point, Number(m.times, f"{m.times:.2f}"), m.unit] for m in effect.multiples]
    columns = [
        "contrast",
        "arm",
        "eval",
        "size",
        "verdict",
        "estimate",
        "95% low",
        "95% high",
        "adjusted p",
        "unit",
    ]
    caption = (
        "Interpolated on the logarithm of the control's budget, where its curve reaches. It has no interval."
    )
    needs = ["contrast", "arm", "eval", "point", "multiple", "of its"]
    return (
        Table("across_sizes", "The effect on average, its trend, and at each size", columns, rows),
        Table("multiples", "What the control needs to score as the arm does", needs, multiples, caption),
    )
