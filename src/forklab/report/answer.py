"""The answer in plain sentences, for the top of the report and the end of a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from forklab.report.decision import decision, still_matched
from forklab.report.sections import erosion, fates, rankings, sweeps
from forklab.stats.comparisons import costs_of
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.sentences import Statement, estimate_text, score_name, sentence, subject, when
from forklab.stats.levels import mean_level
from forklab.stats.records import OVERALL
from forklab.stats.results import Results
from forklab.stats.verdicts import ContrastResult, Verdict
from forklab.wording import amount, counted, level, some, with_interval

MOST_SENTENCES = 6  # per contrast; more rows than this are counted instead
# What is said before and after the contrasts. Each says nothing of a study that it does not concern.
OPENINGS = (decision, fates.world_statements, sweeps.explanations, still_matched)
CLOSINGS = (fates.concept_statements,)


def answer(results: Results) -> list[Statement]:
    statements = [statement for opening in OPENINGS for statement in opening(results)]
    primary = {row.name for row in results.contrasts if row.primary}
    declared = {name for name, contrast in results.design.contrasts.items() if contrast.primary}
    primary |= declared  # A ranking has no rows among the contrasts.
    for name in sorted(results.design.contrasts, key=lambda name: name not in primary):
        rows = [row for row in results.contrasts if row.name == name and row.headline]
        statements += rankings.statements(results, name)[:MOST_SENTENCES] or _about(results, name, rows)
    if not results.design.contrasts:
        statements += _without_contrasts(results)
    statements = _each_cost_once(statements) + [each for closing in CLOSINGS for each in closing(results)]
    return [*statements, Statement(results.next_step)] if results.next_step else statements


def _each_cost_once(statements: Sequence[Statement]) -> list[Statement]:
    shown: set[str] = set()
    shortened = []
    for statement in statements:
        shortened.append(replace(statement, details=tuple(d for d in statement.details if d not in shown)))
        shown |= {text for text in statement.details if text.startswith("Cost:") and "interval" in text}
    return shortened


def _about(results: Results, name: str, rows: Sequence[ContrastResult]) -> list[Statement]:
    if not rows:
        return [Statement("There is no second arm to compare with.", (), name, "inconclusive")]
    # Several side questions with no answer would push the alarms off the first screens.
    unsettled = all(row.verdict == "inconclusive" and row.estimate is not None for row in rows)
    quiet = len(rows) > 2 and unsettled and not any(row.primary for row in rows)
    if len(rows) <= MOST_SENTENCES and not quiet:
        return [_statement(results, row) for row in rows]
    by_verdict: dict[str, list[ContrastResult]] = {}
    for row in sorted(rows, key=lambda row: get_args(Verdict).index(row.verdict)):
        by_verdict.setdefault(row.verdict, []).append(row)
    one_eval = len({row.eval for row in rows}) == 1
    tally = some(f"{len(found)} {'is' if len(found) == 1 else 'are'} {v}" for v, found in by_verdict.items())
    details = [
        f"{verdict.capitalize()}: {some(r.arm if one_eval else f'{r.arm} on {r.eval}' for r in found)}."
        for verdict, found in by_verdict.items()
        if verdict != "inconclusive"
    ]
    if measured := [row for row in rows if row.estimate is not None and not row.withheld]:
        top = max(measured, key=lambda row: abs(row.estimate or 0))
        largest = f"{estimate_text(top)} for {top.arm} on {top.eval}"
        details.append(f"The largest, and so probably overstated, is {largest}.")
        details += _cost_sentences(results, top)
    for outcome in ("better", "worse"):
        if named := [
            row.arm if one_eval else f"{row.arm} on {row.eval}" for row in rows if row.outcome == outcome
        ]:
            details.append(f"{outcome.capitalize()}: {some(named)}.")
    if withheld := [row for row in rows if row.withheld]:
        named = [row.arm if one_eval else f"{row.arm} on {row.eval}" for row in withheld]
        details.insert(0, f"Withheld: {some(named)}. {withheld[0].withheld[0]}")
    remarks = (text for row in rows for text in (*(f"But {caveat}." for caveat in row.caveats), *row.notes))
    details += list(dict.fromkeys(remarks))[:3]
    details += dict.fromkeys(row.scope for row in rows if row.verdict != "inconclusive")
    what = contrasts_of(results.design)[name].quantity(rows[0])
    text = f"Of {len(rows)} estimates of {what} {when(rows[0].stages)}, {tally}."
    return [Statement(text, tuple(details), name, provisional=any(row.provisional for row in measured))]


def _statement(results: Results, row: ContrastResult) -> Statement:
    if row.estimate is None:
        text = f"The {row.kind} of {row.arm} on {row.eval} could not be measured: {row.reason}."
        return Statement(text, (), row.name, row.verdict)
    contrast = contrasts_of(results.design)[row.name]
    if row.withheld:
        question = f"the {contrast.quantity(row)} of {row.arm} on {row.eval} {when(row.stages)}"
        return Statement(
            f"There is no verdict on {question}. {' '.join(row.withheld)}", (), row.name, "withheld"
        )
    unit = "item cluster" if row.clustered else "item"
    basis = counted(row.seeds, "seed") + (f" and {counted(row.items, unit)}" if "items" in row.covers else "")
    details = [f"The {contrast.quantity(row)} is {estimate_text(row)}, from {basis}: {row.reason}."]
    if row.arm_value is not None and row.against_value is not None:
        values, score = (row.arm_value, row.against_value), "rate" if row.rate else "score"
        if len(row.stages) == 2:
            own, other = (amount(-value, row.rate, signed=True) for value in values)
            details.append(f"The {score} changes by {own} in {row.arm} and by {other} in {row.against}.")
        elif row.against is None:
            details.append(f"The {score} itself is {level(row.arm_value, row.rate)}.")
        else:
            own, other = (level(value, row.rate) for value in values)
            details.append(f"The {score} is {own} in {row.arm} and {other} in {row.against}.")
    for variant in row.variants:
        figure = with_interval(variant.estimate, variant.low, variant.high, row.rate)
        figure = "no item is left" if variant.estimate is None else f"it is {figure}"
        details.insert(1, sentence(f"{variant.label}, {figure}."))
    details += erosion.direction(contrast.quantity(row), row.estimate)
    details += [*_clear_benchmarks(results, row), *_cost_sentences(results, row), *row.notes]
    details.append(row.scope)
    provisional = row.provisional and row.verdict != "inconclusive"
    outcome = row.outcome if row.outcome in ("better", "worse") else ""
    sentences = [contrast.claim(row), *([f"That is {outcome}."] if outcome else [])]
    sentences += [f"But {caveat}." for caveat in row.caveats]
    return Statement(" ".join(sentences), tuple(details), row.name, row.verdict, provisional, outcome)


def _clear_benchmarks(results: Results, row: ContrastResult) -> list[str]:
    """A mean over benchmarks can hide a clear effect on one of them."""
    benchmarks = {info.name for info in results.design.evals if info.role == "benchmark"}
    clear = [
        f"on {part.eval} it is {estimate_text(part)}, which is {part.verdict}"
        for part in results.contrasts
        if (part.name, part.arm) == (row.name, row.arm) and part.eval in benchmarks
        if row.eval == OVERALL and part.verdict in ("higher", "lower")
    ]
    return [sentence(f"{some(clear, 3, '; ')}.")] if clear else []


def _cost_sentences(results: Results, row: ContrastResult) -> list[str]:
    if not results.design.contrasts[row.name].has_costs:
        return []
    return [*map(_cost_sentence, costs_of(results.unplanned, row)), *erosion.caveats(results.design, row)]


def _cost_sentence(cost: ContrastResult) -> str:
    if cost.estimate is None or cost.faults:
        reason = cost.faults[0].reason if cost.faults else cost.reason
        return f"Cost: {subject(cost)} could not be compared, since {reason}."
    if cost.interval and cost.interval.all_zero:
        return f"Cost: {when(cost.stages)}, no difference in {subject(cost)} was observed."
    adjusted = " after Holm's adjustment" if cost.tests > 1 else ""
    size = f"{subject(cost)} differs by {estimate_text(cost)}"
    return f"Cost: {when(cost.stages)}, {size}, which is {cost.verdict}{adjusted}."


def _without_contrasts(results: Results) -> list[Statement]:
    design, tables = results.design, results.scores.main_tables()
    if not tables and (emptied := design.why_emptied()):
        return [Statement(f"There are no scores, since {emptied}.", ())]
    if not tables:
        trained = len({run.key for run in design.runs if run.training})
        text = f"This study has {counted(trained, 'trained checkpoint')} and no measurements."
        return [Statement(text, ("Add `evals` to measure them; finished training is reused.",))]
    details = []
    for table in tables[:MOST_SENTENCES]:
        stage = (table.whole_stages() or table.stages())[-1]
        means = [f"{level(mean_level(table, (a.name, stage)), table.rate)} in {a.name}" for a in design.arms]
        score = score_name(table.info.name, table.metric)
        details.append(sentence(f"{when([stage])}, {score} is {some(means)}."))
    clear = [row for row in results.unplanned if row.verdict in ("higher", "lower")]
    details += [
        f"Unplanned: {subject(row)} is {row.verdict} in {row.arm} than in {row.against} {when(row.stages)}, "
        f"by {amount(abs(row.estimate or 0), row.rate)}."
        for row in clear[:MOST_SENTENCES]
    ]
    return [Statement("This study declares no contrast, so it describes and does not test.", tuple(details))]
