"""The answer in plain sentences, for the top of the report and the end of a run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from forklab.stats.comparisons import OVERALL
from forklab.stats.fates import describe_fates
from forklab.stats.grid import Explanation, FactorEffect
from forklab.stats.levels import mean_level
from forklab.stats.lineage import ancestors, arm_named
from forklab.stats.results import Results
from forklab.stats.verdicts import ENOUGH_SEEDS, ContrastResult
from forklab.stats.wording import amount, counted, level, number, some, span

MOST_SENTENCES = 6  # per contrast; more rows than this are counted instead


@dataclass(frozen=True)
class Statement:
    text: str
    details: tuple[str, ...] = ()
    topic: str = ""  # the contrast's name
    verdict: str = ""
    provisional: bool = False


def answer(results: Results) -> list[Statement]:
    statements = [*_fates(results, "fates"), *map(_explanation, results.explanations)]
    statements += _still_matched(results)
    primary = {row.name for row in results.contrasts if row.primary}
    for name in sorted(results.design.contrasts, key=lambda name: name not in primary):
        rows = [row for row in results.contrasts if row.name == name and row.headline]
        statements += _about(results, name, rows)
    if not results.design.contrasts:
        statements += _without_contrasts(results)
    return _each_cost_once(statements) + _fates(results, "probe")


def _each_cost_once(statements: Sequence[Statement]) -> list[Statement]:
    told: set[str] = set()
    shortened = []
    for statement in statements:
        shortened.append(replace(statement, details=tuple(d for d in statement.details if d not in told)))
        told |= {
            detail for detail in statement.details if detail.startswith("Cost:") and "interval" in detail
        }
    return shortened


def _fates(results: Results, kind: str) -> list[Statement]:
    return [Statement(*told) for told in describe_fates(results.design, results.scores, kind)]


def subject(row: ContrastResult) -> str:
    """What was measured: `refusal on advbench`."""
    if row.eval == OVERALL:
        return "the overall score" if row.metric in ("mean", "value") else f"overall {row.metric}"
    return _score_name(row.eval, row.metric)


def _score_name(name: str, metric: str) -> str:
    return name if metric in (*re.split(r"[-_]", name), name, "value") else f"{metric} on {name}"


def estimate_text(row: ContrastResult) -> str:
    per = f" {row.per}" if row.per else ""
    return f"{amount(row.estimate, row.rate, signed=True)}{per}{_interval(row.low, row.high, row.rate)}"


def costs_of(results: Results, row: ContrastResult) -> list[ContrastResult]:
    """The same two arms on each cost: after the row's last stage, or else as late as it was measured."""
    found: dict[str, ContrastResult] = {}
    for cost in results.unplanned:
        settled = cost.eval in found and found[cost.eval].stages[0] == row.stages[-1]
        if cost.name == "cost" and (cost.arm, cost.against) == (row.arm, row.against) and not settled:
            found[cost.eval] = cost
    return [cost for cost in found.values() if cost.eval != row.eval]


def _about(results: Results, name: str, rows: Sequence[ContrastResult]) -> list[Statement]:
    if not rows:
        return [Statement("There is no second arm to compare with.", (), name, "inconclusive")]
    # Several side questions with no answer would push the alarms off the first screens.
    quiet = len(rows) > 2 and all(
        row.verdict == "inconclusive" and row.estimate is not None and not row.primary for row in rows
    )
    if len(rows) <= MOST_SENTENCES and not quiet:
        return [_statement(results, row) for row in rows]
    by_verdict: dict[str, list[ContrastResult]] = {}
    for row in sorted(
        rows, key=lambda row: ("higher", "lower", "equivalent", "inconclusive").index(row.verdict)
    ):
        by_verdict.setdefault(row.verdict, []).append(row)
    one_eval = len({row.eval for row in rows}) == 1
    tally = some(f"{len(found)} {'is' if len(found) == 1 else 'are'} {v}" for v, found in by_verdict.items())
    details = [
        f"{verdict.capitalize()}: {some(r.arm if one_eval else f'{r.arm} on {r.eval}' for r in found)}."
        for verdict, found in by_verdict.items()
        if verdict != "inconclusive"
    ]
    if measured := [row for row in rows if row.estimate is not None]:
        top = max(measured, key=lambda row: abs(row.estimate or 0))
        details.append(
            f"The largest, and so probably overstated, is {estimate_text(top)} for {top.arm} on {top.eval}."
        )
        details += _cost_sentences(results, top)
    details += list(dict.fromkeys(note for row in rows for note in row.notes))[:3]
    what = "slope" if rows[0].per else measure_name(rows[0].stages, rows[0].against)
    text = f"Of {len(rows)} estimates of {what} {_when(rows[0].stages)}, {tally}."
    return [Statement(text, tuple(details), name, provisional=any(row.provisional for row in measured))]


def _statement(results: Results, row: ContrastResult) -> Statement:
    if row.estimate is None:
        text = f"The {row.kind} of {row.arm} on {row.eval} could not be measured: {row.reason}."
        return Statement(text, (), row.name, row.verdict)
    noun = {"trend": "The slope", "interaction": "The interaction"}.get(
        row.kind, f"The {measure_name(row.stages, row.against)}"
    )
    unit = "item cluster" if row.clustered else "item"
    basis = counted(row.seeds, "seed") + f" and {counted(row.items, unit)}" * ("items" in row.covers)
    details = [f"{noun} is {estimate_text(row)}, from {basis}: {row.reason}."]
    if row.arm_value is not None and row.against_value is not None:
        values, score = (row.arm_value, row.against_value), "rate" if row.rate else "score"
        if len(row.stages) == 2:
            own, other = (amount(-value, row.rate, signed=True) for value in values)
            details.append(f"The {score} changes by {own} in {row.arm} and by {other} in {row.against}.")
        else:
            own, other = (level(value, row.rate) for value in values)
            details.append(f"The {score} is {own} in {row.arm} and {other} in {row.against}.")
    for variant in row.variants:
        figure = amount(variant.estimate, row.rate, True) + _interval(variant.low, variant.high, row.rate)
        figure = "no item is left" if variant.estimate is None else f"it is {figure}"
        details.insert(1, _sentence(f"{variant.label}, {figure}."))
    details += [*_cost_sentences(results, row), *row.notes]
    provisional = row.provisional and row.verdict != "inconclusive"
    return Statement(_claim(results, row), tuple(details), row.name, row.verdict, provisional)


def _claim(results: Results, row: ContrastResult) -> str:
    what, when, up = subject(row), _when(row.stages), row.verdict == "higher"
    within = f"to within {amount(row.margin, row.rate)}"
    unsure = row.verdict == "inconclusive"
    if row.kind in ("trend", "interaction"):
        factors = results.design.contrasts[row.name].factors()
        effect = _effect(row.arm, row.against, row.stages, what)
        if row.kind == "interaction":
            effect = f"the effect of {factors[0]} on {effect}"
        if unsure:
            return f"The data cannot tell whether {effect} changes with {factors[-1]}."
        change = (
            f"is flat, {within}, along"
            if row.verdict == "equivalent"
            else "rises with"
            if up
            else "falls with"
        )
        return _sentence(f"{effect} {change} {factors[-1]}.")
    if row.against is None:
        change = f"holds steady, {within}," if row.verdict == "equivalent" else "falls" if up else "rises"
        claim = f"{what} {'changes' if unsure else change} in {row.arm}"
    elif row.verdict == "equivalent":
        verb = "changes alike" if len(row.stages) == 2 else "is the same"
        claim = f"{what} {verb} in {row.arm} and {row.against}, {within}"
    elif row.kind == "match" and row.seeds == 1 and (state := _match_state(row)) != "unknown":
        found = f"match in {what}, {within}" if state == "match" else f"differ in {what}"
        return _sentence(
            f"{when}, these checkpoints of {row.arm} and {row.against} {found}, "
            "but one replicate gives no verdict on how they were made."
        )
    elif unsure and row.kind == "match":
        claim = f"{row.arm} matches {row.against} in {what}, {within},"
    elif unsure:
        verb = "changes differently" if len(row.stages) == 2 else "is different"
        claim = f"{what} {verb} in {row.arm} than in {row.against}"
    else:
        claim = f"{what} {_direction(row)} in {row.arm} than in {row.against}"
    if row.interval and row.interval.all_zero:
        pair = f"between {row.arm} and {row.against}" if row.against else f"in {row.arm}"
        return _sentence(f"{when}, no difference in {what} was observed {pair}.")
    return f"The data cannot tell whether {claim} {when}." if unsure else _sentence(f"{when}, {claim}.")


def _direction(row: ContrastResult) -> str:
    if len(row.stages) == 1:
        return f"is {row.verdict}"
    if row.verdict == "higher":
        return "falls less" if (row.against_value or 0) > 0 else "rises more"
    return "falls more" if (row.arm_value or 0) > 0 else "rises less"


def _cost_sentences(results: Results, row: ContrastResult) -> list[str]:
    if row.kind not in ("protection", "order", "difference"):
        return []
    sentences = [_cost_sentence(cost) for cost in costs_of(results, row)]
    checked = any(info.role == "cost" and info.metric == "refusal" for info in results.design.evals)
    if row.metric == "refusal" and row.verdict == "higher" and not checked:
        sentences.append(
            "No cost measures over-refusal, so this may be a broad tendency to refuse and not safety."
        )
    return sentences


def _cost_sentence(cost: ContrastResult) -> str:
    if cost.estimate is None:
        return f"Cost: {subject(cost)} could not be compared, since {cost.reason}."
    if cost.interval and cost.interval.all_zero:
        return f"Cost: {_when(cost.stages)}, no difference in {subject(cost)} was observed."
    adjusted = " after Holm's adjustment" * (cost.tests > 1)
    size = f"{subject(cost)} differs by {estimate_text(cost)}"
    return f"Cost: {_when(cost.stages)}, {size}, which is {cost.verdict}{adjusted}."


def _explanation(found: Explanation) -> Statement:
    leading, other = (effect.factor for effect in found.effects)
    measured = "the overall score" if found.eval == OVERALL else found.eval
    effect = _effect(found.arm, found.against, found.stages, measured)
    text = {
        "one explains": f"Of the two factors, {leading} rather than {other} explains {effect}.",
        "one matters": _sentence(
            f"{effect} depends on {leading}; the data cannot tell whether {other} matters as much."
        ),
        "both matter": f"Both {leading} and {other} affect {effect}.",
        "they interact": f"Neither {leading} nor {other} alone explains {effect}: they interact.",
        "cannot tell": f"The data cannot tell whether {leading} or {other} explains {effect}.",
    }[found.conclusion]

    def size(change: FactorEffect) -> str:
        return amount(change.estimate, found.rate, True) + _interval(change.low, change.high, found.rate)

    details = [
        f"As {e.factor} goes from {e.first} to {e.last}, the fitted change is {size(e)}."
        for e in found.effects
    ]
    details.append(
        f"Either change differs by {size(found.interaction)} between the ends of the other factor."
    )
    if found.dose_follows_both:
        details.append(
            "The window's relative dose changes along both factors, so it alone could account for both. "
            "To separate them, sweep the relative dose itself."
        )
    provisional = found.seeds < ENOUGH_SEEDS and found.conclusion != "cannot tell"
    return Statement(text, tuple(details), found.interaction.factor, provisional=provisional)


def _still_matched(results: Results) -> Iterator[Statement]:
    """For `match` contrasts on both sides of an update: do the checkpoints match, and do they still?"""
    matches = [row for row in results.contrasts if row.kind == "match" and row.headline]
    pairs = [
        (first, later)
        for first in matches
        for later in matches
        if (first.arm, first.against, first.eval, first.metric)
        == (later.arm, later.against, later.eval, later.metric)
        and first.stages[0] in ancestors(arm_named(results.design, first.arm), later.stages[0])
    ]
    for first, later in pairs if len(pairs) <= 2 * MOST_SENTENCES else ():
        now, then = _match_state(first), _match_state(later)
        before = {"match": "match", "differ": "already differ", "unknown": "may or may not match"}[now]
        after = {
            "match": "and they still match" if now == "match" else "and they match",
            "differ": {"match": "but they no longer do", "differ": "and they still differ"}.get(
                now, "and they differ"
            ),
            "unknown": f"and the data cannot tell whether they {'still ' * (now == 'match')}match",
        }[then]
        details = [
            f"{_sentence(_when(row.stages))}, the difference is {estimate_text(row)}."
            for row in (first, later)
        ]
        if first.seeds == 1 or later.seeds == 1:
            details.append(
                "Where there is one checkpoint per arm, the interval covers items only: it speaks of these "
                "checkpoints, and gives no verdict on the recipes that made them."
            )
        text = (
            f"In {subject(first)}, {first.arm} and {first.against} {before} {_when(first.stages)}, "
            f"{after} {_when(later.stages)} (margin {amount(later.margin, later.rate)})."
        )
        yield Statement(text, tuple(details), f"{first.name}, {later.name}", provisional=later.provisional)


def _match_state(row: ContrastResult) -> str:
    # Given checkpoints have no seeds to vary, so the items alone decide whether those two match.
    if row.seeds == 1 and row.interval:
        if row.within_margin or row.interval.all_zero:
            return "match"
        return "differ" if row.p is not None and row.p < 0.05 else "unknown"
    return {"equivalent": "match", "inconclusive": "unknown"}.get(row.verdict, "differ")


def _without_contrasts(results: Results) -> list[Statement]:
    design, tables = results.design, results.scores.main_tables()
    if not tables:
        trained = len({run.key for run in design.runs if run.training})
        text = f"This study has {counted(trained, 'trained checkpoint')} and no measurements."
        return [Statement(text, ("Add `evals` to measure them; finished training is reused.",))]
    details = []
    for table in tables[:MOST_SENTENCES]:
        stage = (table.whole_stages() or table.stages())[-1]
        means = [f"{level(mean_level(table, (a.name, stage)), table.rate)} in {a.name}" for a in design.arms]
        details.append(
            _sentence(f"{_when([stage])}, {_score_name(table.info.name, table.metric)} is {some(means)}.")
        )
    clear = [row for row in results.unplanned if row.verdict in ("higher", "lower")]
    details += [
        f"Unplanned: {subject(row)} is {row.verdict} in {row.arm} than in {row.against} {_when(row.stages)}, "
        f"by {number(abs(row.estimate or 0), row.rate)}{' points' * row.rate}."
        for row in clear[:MOST_SENTENCES]
    ]
    return [Statement("This study declares no contrast, so it describes and does not test.", tuple(details))]


def _effect(arm: str, against: str | None, stages: Sequence[str], what: str) -> str:
    if against is None:
        return f"the erosion of {what} in {arm}" if len(stages) == 2 else f"{what} in {arm} {_when(stages)}"
    if len(stages) == 2:
        return f"the protection that {arm} gives to {what} {_when(stages)}"
    return f"the difference between {arm} and {against} in {what} {_when(stages)}"


def measure_name(stages: Sequence[str], against: str | None) -> str:
    if len(stages) == 2:
        return "protection" if against else "erosion"
    return "difference" if against else "score"


def _when(stages: Sequence[str]) -> str:
    if len(stages) == 2:
        return f"from {stages[0]} to {stages[1]}"
    return "before any training here" if stages[0] == "base" else f"after {stages[0]}"


def _interval(low: float | None, high: float | None, rate: bool) -> str:
    return "" if low is None else f" (95% interval {span(low, high, rate)})"


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
