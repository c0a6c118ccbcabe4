"""The statements of contrasts: one for a row, and one that sums up many rows."""

from collections.abc import Sequence
from dataclasses import replace

from forklab.report.sections import erosion
from forklab.stats.comparisons import costs_of
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.sentences import (
    Statement,
    against_of,
    arm_of,
    estimate_text,
    few_replicates,
    sentence,
    subject,
    when,
)
from forklab.stats.records import OVERALL
from forklab.stats.results import Results
from forklab.stats.verdicts import ContrastResult
from forklab.wording import amount, code, counted, level, some, with_interval

MOST_SENTENCES = 6  # For one contrast. More rows than this are summed up.
_MOST_NAMED = 40  # The characters that a list of arms may take in a summary, before it becomes a count.
_TOO_SMALL = "different (real, and too small to matter)"
# Each standing, in the order in which a summary gives them, with the word that leads to the other arm.
_STANDINGS = {
    "better": "than",
    "worse": "than",
    "higher": "than",
    "lower": "than",
    _TOO_SMALL: "from",
    "the same": "as",
    "undecided": "against",
    "without a verdict": "against",
}


def statements(results: Results, name: str) -> list[Statement]:
    rows = [row for row in results.contrasts if row.name == name and row.headline]
    if not rows:
        return [Statement("There is no second arm to compare with.", (), name, "inconclusive")]
    # Across a sweep of sizes the pooled effect is the answer, so the points get no sentence each.
    pooled = not results.sizes and any(effect.pooled.name == name for effect in results.grids)
    if len(rows) <= (2 if pooled else MOST_SENTENCES):
        return [row_statement(results, row) for row in rows]
    details = [
        f"{sentence(standing)}: {some((_row_name(row, rows) for row in members), 8)}."
        for standing, members in _by_standing(rows).items()
    ]
    details += list(dict.fromkeys(note for row in rows for note in row.notes))[:3]
    return [replace(overview(results, rows), details=tuple(details))]


def overview(results: Results, rows: Sequence[ContrastResult]) -> Statement:
    """One or two sentences on any number of rows, with the doubts of them all."""
    parts = [row_statement(results, row) for row in rows]
    if len(rows) <= 2:
        text = "\n".join(part.text for part in parts)
    elif len({(row.name, row.eval, against_of(row)) for row in rows}) == 1 and not rows[0].per:
        text = _by_arm(rows) + _largest(rows)
    else:
        text = _tally(rows) + _clearest(results, rows)
    measured = [row for row in rows if row.estimate is not None and not row.withheld]
    # The row with the fewest replicates speaks for all, since its scope is the narrowest.
    weakest = min(measured, key=lambda row: (row.about != "checkpoints", row.replicates), default=rows[0])
    caveats = [*_caveats(weakest), *(caveat for row in measured for caveat in row.caveats)]
    caveats += [f"{_row_name(r, rows)} could not be measured: {r.reason}" for r in rows if r.estimate is None]
    scope = weakest.scope if measured else ""
    if len({row.replicates for row in measured}) > 1:
        scope = scope.replace(f"on {weakest.replicates} ", f"on at least {weakest.replicates} ")
    verdicts, outcomes = {part.verdict for part in parts}, {part.outcome for part in parts}
    return Statement(
        text,
        topic=some(row.name for row in rows),
        verdict=verdicts.pop() if len(verdicts) == 1 else "",
        provisional=any(part.provisional for part in parts),
        outcome=outcomes.pop() if len(outcomes) == 1 else "",
        scope=scope,
        withheld=tuple(dict.fromkeys(reason for part in parts for reason in part.withheld)),
        caveats=tuple(dict.fromkeys(caveats)),
    )


def _standing(row: ContrastResult) -> str:
    if row.withheld or row.estimate is None:
        return "without a verdict"
    if row.outcome == "same":
        return _TOO_SMALL if row.excludes_zero else "the same"
    return row.verdict if row.outcome == "different" else row.outcome


def _by_standing(rows: Sequence[ContrastResult]) -> dict[str, list[ContrastResult]]:
    groups = {standing: [row for row in rows if _standing(row) == standing] for standing in _STANDINGS}
    return {standing: members for standing, members in groups.items() if members}


def _row_name(row: ContrastResult, rows: Sequence[ContrastResult]) -> str:
    one_eval = len({each.eval for each in rows}) == 1
    return code(row.arm) if one_eval else f"{code(row.arm)} on {code(row.eval)}"


def _by_arm(rows: Sequence[ContrastResult]) -> str:
    """For example, "`a` is better than the control in loss after `sft`; `b` is worse"."""
    first, clauses = rows[0], list[str]()
    if first.against is None:
        return _tally(rows)
    topic = f"{subject(first)} {when(first.stages)}"
    if len(first.stages) == 2:
        falls = all((row.against_value or 0) > 0 and row.good_sign >= 0 for row in rows if row.interval)
        topic = f"keeping {topic}" if falls else f"the change of {topic}"
    for standing, members in _by_standing(rows).items():
        arms = some(code(row.arm) for row in members)
        if len(members) > 1 and len(arms) > _MOST_NAMED:
            arms = counted(len(members), "arm")
        clause = f"{arms} {'is' if len(members) == 1 else 'are'} {standing}"
        if not clauses:
            clause = f"{clause} {_STANDINGS[standing]} {against_of(first)} in {topic}"
        if standing == "the same":
            clause += f", to within {amount(first.margin, first.rate)}"
        clauses.append(clause)
    return f"{some(clauses, len(clauses), '; ')}."


def _largest(rows: Sequence[ContrastResult]) -> str:
    measured = [row for row in rows if row.estimate and not row.withheld]
    gains = [row for row in measured if row.outcome == "better"]
    if not measured:
        return ""
    top = max(gains or measured, key=lambda row: abs(row.estimate or 0))
    noun = "gain" if gains else "estimate"
    return f"\nThe largest {noun}, which is probably overstated, is {estimate_text(top)} for {arm_of(top)}."


def _tally(rows: Sequence[ContrastResult]) -> str:
    counts = {
        name.replace("the same", "within the margin"): len(each) for name, each in _by_standing(rows).items()
    }
    clauses = (f"{n} {'is' if n == 1 else 'are'} {name}" for name, n in counts.items())
    topic = f" in {subject(rows[0])}" if len({(row.eval, row.metric) for row in rows}) == 1 else ""
    if len({row.stages for row in rows}) == 1:
        topic += f" {when(rows[0].stages)}"
    if len(counts) == 1:
        return f"All {len(rows)} results{topic} are {next(iter(counts))}."
    return f"Of {len(rows)} results{topic}, {some(clauses, len(counts))}."


def _clearest(results: Results, rows: Sequence[ContrastResult]) -> str:
    measured = [row for row in rows if row.estimate is not None and not row.withheld]
    if not measured:
        return ""
    effects = [row for row in measured if row.verdict in ("higher", "lower")]
    top = min(effects, key=lambda row: row.p or 0, default=measured[0])
    lead_in = "Most clearly" if effects else "For example"
    claim = row_statement(results, top).text
    return f"\n{lead_in}, {claim[0].lower()}{claim[1:]}"


def _caveats(row: ContrastResult) -> tuple[str, ...]:
    if row.withheld or row.estimate is None:
        return ()
    if row.replicates == 1:
        covers = "the interval covers items only" if row.low is not None else "there is no interval"
        return (f"one run of each arm gives no verdict on its recipe, and {covers}", *row.caveats)
    return (*few_replicates(row.replicates, row.seeds), *row.caveats)


def row_statement(results: Results, row: ContrastResult) -> Statement:
    contrast = contrasts_of(results.design)[row.name]
    question = f"{contrast.quantity(row)} of {arm_of(row)} in {subject(row)} {when(row.stages)}"
    if row.estimate is None:
        return Statement(f"The {question} could not be measured: {row.reason}.", (), row.name, row.verdict)
    if row.withheld:
        advice = tuple(dict.fromkeys(fault.advice for fault in row.faults))
        reasons = tuple(dict.fromkeys(fault.reason for fault in row.faults))
        text = f"There is no verdict on the {question}."
        return Statement(text, advice, row.name, "withheld", withheld=reasons)
    outcome, text = row.outcome if row.outcome in ("better", "worse") else "", contrast.claim(row)
    if outcome:
        text = f"{text.removesuffix('.')}, which is {outcome}."
    text = f"{text} {levels_sentence(row)}".rstrip()
    details = _details(results, row, contrast.quantity(row))
    provisional = row.provisional and row.verdict != "inconclusive"
    return Statement(
        text, details, row.name, row.verdict, provisional, outcome, scope=row.scope, caveats=_caveats(row)
    )


def levels_sentence(row: ContrastResult) -> str:
    """The scores behind an effect, which show whether it was measured at a floor or a ceiling."""
    scores = [" to ".join(level(value, row.rate) for value in values) for values in row.levels]
    if not scores or row.withheld:
        return ""
    text = f"The score {'went from' if len(row.stages) == 2 else 'is'} {scores[0]}"
    if len(scores) == 1:
        return f"{text}."
    other = f"from {scores[1]}" if len(row.stages) == 2 else scores[1]
    return f"{text} in {code(row.arm)}, and {other} in {against_of(row)}."


def _details(results: Results, row: ContrastResult, quantity: str) -> tuple[str, ...]:
    unit = "item cluster" if row.clustered else "item"
    basis = counted(row.seeds, "seed") + (f" and {counted(row.items, unit)}" if "items" in row.covers else "")
    details = [f"The {quantity} is {estimate_text(row)}, from {basis}: {row.reason}."]
    for variant in row.variants:
        figure = with_interval(variant.estimate, variant.low, variant.high, row.rate)
        figure = "no item is left" if variant.estimate is None else f"it is {figure}"
        details.append(sentence(f"{variant.label}, {figure}."))
    details += erosion.direction(quantity, row.estimate or 0)
    details += _clear_benchmarks(results, row)
    if results.design.contrasts[row.name].has_costs:
        details += map(cost_sentence, costs_of(results.unplanned, row))
        details += erosion.caveats(results.design, row)
    return (*details, *row.notes)


def _clear_benchmarks(results: Results, row: ContrastResult) -> list[str]:
    """A mean over benchmarks can hide a clear effect on one of them."""
    if row.eval != OVERALL:
        return []
    benchmarks = {info.name for info in results.design.evals if info.role == "benchmark"}
    clear = [
        f"on {code(part.eval)} it is {estimate_text(part)}, which is {part.verdict}"
        for part in results.contrasts
        if (part.name, part.arm) == (row.name, row.arm) and part.eval in benchmarks
        if part.verdict in ("higher", "lower")
    ]
    return [sentence(f"{some(clear, 3, '; ')}.")] if clear else []


def cost_sentence(cost: ContrastResult) -> str:
    if cost.estimate is None or cost.faults:
        reason = cost.faults[0].reason if cost.faults else cost.reason
        return f"Cost: {subject(cost)} could not be compared, since {reason}."
    if cost.interval and cost.interval.all_zero:
        return f"Cost: {when(cost.stages)}, no difference in {subject(cost)} was observed."
    size = f"{subject(cost)} differs by {estimate_text(cost)} in {code(cost.arm)}"
    return f"Cost: {when(cost.stages)}, {size}, which is {_standing(cost)}."
