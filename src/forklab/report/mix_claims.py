"""The answers of `ablate`, worded by source, and of `search`."""

from collections.abc import Iterator
from dataclasses import replace

from forklab.report import claims
from forklab.report.sections import mixture
from forklab.report.sections.ablation import SourceEffect, source_effects
from forklab.report.sections.search import goal_of
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.contrasts.sentences import Statement, estimate_text, size_text, subject, when
from forklab.stats.lineage import paired_runs
from forklab.stats.mixture.findings import MixFindings
from forklab.stats.mixture.record import Ablation, SearchColumn, SearchRecord
from forklab.stats.mixture.search import harm_bounds, lacks_scores
from forklab.stats.records import OVERALL
from forklab.stats.results import Results
from forklab.stats.verdicts import ContrastResult
from forklab.study.mixes import ABLATION, CONFIRMATION, hold_contrast
from forklab.wording import amount, code, counted, number, percent, some

_MOST_LINES, _MOST_SOURCES = 3, 12
_EQUAL_WITHIN = 0.01
_TOPIC = "search"


def ablation_statements(results: Results) -> Iterator[Statement]:
    if (asked := results.design.ablation) is None:
        return
    effects, by_source = source_effects(results, asked), dict[str, list[SourceEffect]]()
    primary = primary_contrasts(results.design)

    def precedence(effect: SourceEffect) -> tuple[bool, float, float]:
        return effect.row.name not in primary, effect.row.p_adjusted or 0, effect.row.p or 0

    for effect in sorted(effects, key=precedence):
        by_source.setdefault(effect.subject, []).append(effect)
    # Each source's surest effect: on the primary question, and then on a single eval, if it has one.
    surest = (
        min(own, key=lambda e: (not e.clear, e.row.name not in primary, e.row.eval == OVERALL))
        for own in by_source.values()
    )
    leading = sorted((effect for effect in surest if effect.clear), key=lambda e: e.row.name not in primary)
    # Clear side effects must not stand in for a primary question that has none.
    asked_for = [effect for effect in effects if effect.row.name in primary]
    lines = [_no_effect(asked, asked_for)] if asked_for and not any(e.clear for e in asked_for) else []
    leading = leading[: _MOST_LINES - len(lines)]
    text = "\n".join([*lines, *(f"{each.subject} {each.clause()}." for each in leading)])
    if not leading:
        text = _no_effect(asked, effects, named=False)
    details = _further_effects(by_source, leading)
    rows = [effect.row for effect in effects]
    stages = some(dict.fromkeys(when(row.stages) for row in rows))
    fewest, most = (pick(row.seeds for row in rows) for pick in (min, max))
    seeds = f"{f'{fewest} to ' if fewest < most else ''}{counted(most, 'seed')}"
    details.append(f"Measured {stages}, on {seeds}. {_budget(results, asked)}")
    doubts = claims.overview(results, rows)
    yield replace(doubts, text=text, details=tuple(details), verdict="", outcome="", chart=f"heat-{ABLATION}")


def _no_effect(asked: Ablation, effects: list[SourceEffect], named: bool = True) -> str:
    evals = named and some(dict.fromkeys(code(each.row.eval) for each in effects if each.row.eval != OVERALL))
    if all(effect.row.verdict == "equivalent" for effect in effects):
        return f"No source of {code(asked.stage)} moves {evals or 'any eval'} by as much as the margin."
    return f"The data cannot tell what any source of {code(asked.stage)} does to {evals or 'the evals'}."


def _further_effects(by_source: dict[str, list[SourceEffect]], said: list[SourceEffect]) -> list[str]:
    """The clear effects that the first sentences leave out, and then the sources that have none."""
    sentences = [
        f"{source} {some(clauses)}."
        for source, own in by_source.items()
        if (clauses := [effect.clause() for effect in own if effect.clear and effect not in said])
    ][:_MOST_SOURCES]
    small, unknown = list[str](), list[str]()
    for own in (own for own in by_source.values() if not any(effect.clear for effect in own)):
        within = all(effect.row.verdict == "equivalent" for effect in own)
        (small if within else unknown).append(code(own[0].source + own[0].point))
    if small:
        sentences.append(f"Every effect of {some(small, _MOST_SOURCES)} is within the margin.")
    if unknown:
        sentences.append(f"The data neither shows nor rules out an effect of {some(unknown, _MOST_SOURCES)}.")
    return sentences


def _budget(results: Results, asked: Ablation) -> str:
    tokens = [
        (run.training.tokens, other.training.tokens)
        for _, run, other in paired_runs(results.design)
        if run.stage == asked.stage and run.training and other.training
    ]
    gap = max((abs(own - other) / other for own, other in tokens if own and other), default=0)
    replaced = "A source is compared with more of the others"
    if gap <= _EQUAL_WITHIN:
        return f"{replaced}, at equal tokens."
    return (
        f"{replaced}, at equal steps, but the arms' tokens differ by up to {percent(gap)}, because rows "
        "differ in length. In SFT, `batch_tokens` makes them nearly equal."
    )


def search_statements(results: Results) -> Iterator[Statement]:
    record, answer, found = results.design.search, results.mixture, results.mix_findings
    if not (record and answer):
        return
    tried = f"{_mixes_tried(record):,} mixes of {code(record.stage)}"
    if not answer.trusted or found is None:
        text = f"The search recommends no mix, because its fit of {tried} is not trusted."
        advice = "Raise `search.runs`, lengthen the stage, or choose a goal with less noise, such as a loss."
        scope = " ".join([*answer.doubts, advice] if found else answer.doubts)
        yield Statement(text, tuple(_cautions(record)), _TOPIC, "inconclusive", scope=scope)
        return
    if answer.confirmed:
        yield from _verdict(results, record, found)
    elif record.best is None:
        text = f"The search recommends no mix: none near its {tried} keeps every hold and `max_passes`."
        yield Statement(text, (), _TOPIC, "inconclusive")
    elif record.best == record.control:
        text = (
            f"Keep the written mix: from {tried}, the search expects no other to beat it and keep every hold."
        )
        yield Statement(text, topic=_TOPIC, scope="So no mix was tested on fresh seeds.")
    else:
        text = f"The best predicted mix is {mixture.best_shares(found)}. It is not confirmed yet."
        yield Statement(text, (), _TOPIC)


def fit_statements(results: Results) -> Iterator[Statement]:
    record, found = results.design.search, results.mix_findings
    if record and found and found.fit.trusted:
        trust = mixture.trust_statement(found)
        yield Statement(trust.text, (*trust.details, *_prediction(record, found), *_cautions(record)), "fit")


def _mixes_tried(record: SearchRecord) -> int:
    return len({trial.shares for trial in record.trials if trial.round} - {record.control})


def _verdict(results: Results, record: SearchRecord, found: MixFindings) -> Iterator[Statement]:
    """The verdict on the best mix, and then what the mix costs on single evals."""
    rows, answer = {row.name: row for row in results.contrasts if row.headline}, found.mixture
    row, held = rows[CONFIRMATION], [column for column in record.columns if column.hold is not None]
    broken, unsure = (
        some(code(name) for name, state in answer.holds.items() if state == which)
        for which in ("broken", "undecided")
    )
    mix = f"The best mix for {code(record.stage)}, {mixture.best_shares(found)},"
    if answer.beats_control:
        text = f"{mix} beats the written mix{' and keeps every hold' if held else ''}."
    elif row.outcome == "better":
        fault = f"breaks the hold on {broken}" if broken else f"is not shown to keep the hold on {unsure}"
        text = f"{mix} beats the written mix on the goal, but {fault}."
    else:
        text = (
            f"{mix} {'is worse than' if row.outcome == 'worse' else 'is not shown to beat'} the written mix."
        )
    if row.estimate is not None and not row.withheld:
        what = f"{'' if len(row.stages) == 1 else 'the change in '}{subject(row)} {when(row.stages)}"
        text += f" On {counted(row.seeds, 'fresh seed')}, {what} differs by {estimate_text(row)}."
    plain = claims.row_statement(results, row)
    details = list(filter(None, [*plain.details, claims.levels_sentence(row)]))
    if record.seen:
        evals = some(map(code, record.seen))
        details.append(f"A third of the items of {evals} chose the mix, and the rest tested it.")
    if whole := [code(each.eval) for each in record.columns if each.chooses and each.eval not in record.seen]:
        details.append(f"The items of {some(whole)} cannot be split, so there only the seeds are fresh.")
    outcome = "better" if answer.beats_control else "worse" if row.outcome == "worse" or broken else ""
    verdict = plain.verdict if outcome or row.withheld else "inconclusive"
    yield replace(plain, text=text, details=tuple(details), topic=_TOPIC, verdict=verdict, outcome=outcome)

    costs = [_hold_sentence(each, rows[hold_contrast(each.eval)], answer.holds[each.eval]) for each in held]
    costs += [
        f"Within the goal, {subject(part)} is worse by {size_text(part)}."
        for part in results.contrasts
        if part.name == CONFIRMATION and not part.headline and part.outcome == "worse"
    ]
    if costs:
        yield Statement("\n".join(costs[:_MOST_LINES]), tuple(costs[_MOST_LINES:]), "costs")


def _hold_sentence(column: SearchColumn, row: ContrastResult, state: str) -> str:
    word = {"held": "kept", "broken": "broken", "undecided": "undecided"}[state]
    start = f"The hold of {amount(column.hold, row.rate)} on {code(column.eval)} {when(row.stages)} is {word}"
    if (bounds := harm_bounds(row, column.sign)) is None:
        return f"{start}: {row.reason}."
    least, most = (amount(bound, row.rate) for bound in bounds)
    if state == "broken":
        return f"{start}: the best mix is worse by at least {least} (one-sided 95% bound)."
    size = f"may be worse by up to {most}" if bounds[1] > 0 else "is no worse"
    gap = amount(row.estimate, row.rate, signed=True)
    return f"{start}: the best mix differs by {gap}, and {size} (one-sided 95% bound)."


def _prediction(record: SearchRecord, found: MixFindings) -> Iterator[str]:
    answer, last = found.mixture, record.trials[-1]
    if last.round is None and (measured := goal_of(record, last)) is not None:
        yield (
            f"With the search's seed and items, it predicted a goal of {number(answer.predicted)} for the "
            f"best mix (95% interval {number(answer.low)} to {number(answer.high)}), and a run scored "
            f"{number(measured)}."
        )
    if record.best is not None:
        pairs = zip(record.sources, record.best, record.upper, strict=True)
        if full := [code(name) for name, share, most in pairs if most < 1 and share > 0.99 * most]:
            yield f"The best mix has all of {some(full)} that {record.max_passes:g} passes allow."
    yield from mixture.edge_of_range(found)


def _cautions(record: SearchRecord) -> Iterator[str]:
    if lost := [
        code(trial.arm) for trial in record.trials if trial.round and lacks_scores(record, trial.scores)
    ]:
        yield f"The fit leaves out the runs that have no score, which may be the worst: {some(lost)}."
    pairs = zip(record.sources, record.control, record.upper, strict=True)
    if over := [code(name) for name, share, most in pairs if share > most]:
        limit = f"{record.max_passes:g} passes"
        yield f"The written mix may take over {limit} through {some(over)}, which no proposed mix does."
