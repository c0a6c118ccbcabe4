"""Statements that span contrasts: the decision, why a study stopped, and whether a match lasted."""

from collections.abc import Iterator, Sequence
from itertools import product
from operator import attrgetter

from forklab.stats.contrasts.kinds import match_state
from forklab.stats.contrasts.sentences import Statement, estimate_text, sentence, subject, when
from forklab.stats.lineage import ancestors, arm_named
from forklab.stats.results import Results
from forklab.stats.verdicts import ContrastResult
from forklab.wording import amount, counted, some

_MOST_PAIRS = 12
_STOPPING_REASONS = {
    "decided": "Decided with {seeds}.",
    "withheld": "Stopped at {seeds}, since a verdict is withheld for a fault that more seeds cannot mend.",
    "max_seeds": "Stopped at {seeds}, the most allowed, with a question still open.",
    "minutes": "Stopped at {seeds} with a question still open, since the next look would exceed the budget.",
    "items": "Stopped at {seeds} with a question still open, since more seeds cannot help. More items may.",
}


def decision(results: Results) -> list[Statement]:
    """The decision in one sentence or, if the claims that follow say as much, only why the study stopped."""
    stopping, rows = stopping_statements(results), [row for row in results.contrasts if row.primary]
    if len(rows) < 2 or results.interim:
        return stopping
    if len({row.name for row in rows}) > 1:
        text = _tally(rows)
    elif len({(row.eval, row.against) for row in rows}) == 1 and rows[0].against and not rows[0].per:
        text = _by_arm(rows)
    else:
        return stopping
    details = [line for statement in stopping for line in (statement.text, *statement.details)]
    provisional = any(row.provisional and row.verdict != "inconclusive" for row in rows)
    if provisional:
        text += " This is provisional, for the reasons below."
    return [Statement(text, tuple(details), provisional=provisional)]


def _by_arm(rows: Sequence[ContrastResult]) -> str:
    first, groups = rows[0], dict[str, list[str]]()
    for row in sorted(
        rows, key=lambda row: ("better", "worse", "different", "same", "undecided").index(row.outcome)
    ):
        groups.setdefault(_standing(row), []).append(row.arm)
    clauses = [f"{some(arms)} {'is' if len(arms) == 1 else 'are'} {words}" for words, arms in groups.items()]
    verb = "keeping" if len(first.stages) == 2 and (first.against_value or 0) > 0 else ""
    topic = f"{verb} {subject(first)} {when(first.stages)}".strip()
    return f"Against {first.against}, in {topic}: {'; '.join(clauses)}."


def _standing(row: ContrastResult) -> str:
    if row.withheld:
        return "without a verdict, for a fault"
    if row.outcome == "same" and row.excludes_zero:
        return f"different by less than {amount(row.margin, row.rate)}, which is too small to matter"
    if row.outcome == "same":
        return f"the same to within {amount(row.margin, row.rate)}"
    return row.verdict if row.outcome == "different" else row.outcome


def _tally(rows: Sequence[ContrastResult]) -> str:
    effects = [row for row in rows if row.verdict in ("higher", "lower")]
    same, still_open = (
        sum(row.verdict == verdict for row in rows) for verdict in ("equivalent", "inconclusive")
    )
    if same == len(rows):
        return f"No effect is as large as its margin: all {len(rows)} comparisons are equivalent."
    if still_open == len(rows):
        return f"None of the {len(rows)} comparisons is decided."
    clauses = (f"{row.name} is {_standing(row)} for {row.arm} on {row.eval}" for row in effects)
    named = some(clauses, 3)
    tallies = [
        (len(effects), f"{'shows' if len(effects) == 1 else 'show'} an effect ({named})"),
        (same, f"{'is' if same == 1 else 'are'} within the margin"),
        (still_open, f"{'is' if still_open == 1 else 'are'} undecided"),
    ]
    return sentence(f"of {len(rows)} comparisons, {some(f'{n} {words}' for n, words in tallies if n)}.")


def still_matched(results: Results) -> Iterator[Statement]:
    """For `match` contrasts on both sides of an update: do the checkpoints match, and do they still?"""
    matches = [row for row in results.contrasts if row.kind == "match" and row.headline]
    alike = attrgetter("arm", "against", "eval", "metric")
    pairs = [
        (first, later)
        for first, later in product(matches, matches)
        if alike(first) == alike(later)
        and first.stages[0] in ancestors(arm_named(results.design, first.arm), later.stages[0])
    ]
    for first, later in pairs if len(pairs) <= _MOST_PAIRS else ():
        now, then = match_state(first), match_state(later)
        before = {"match": "match", "differ": "already differ", "unknown": "may or may not match"}[now]
        still = "still " if now == "match" else ""
        differ = {"match": "but they no longer do", "differ": "and they still differ"}
        after = {
            "match": f"and they {still}match",
            "differ": differ.get(now, "and they differ"),
            "unknown": f"and the data cannot tell whether they {still}match",
        }[then]
        rows = (first, later)
        details = [f"{sentence(when(row.stages))}, the difference is {estimate_text(row)}." for row in rows]
        if first.replicates == 1 or later.replicates == 1:
            details.append(
                "Where there is one checkpoint per arm, the interval covers items only: it speaks of these "
                "checkpoints, and gives no verdict on the recipes that made them."
            )
        text = (
            f"In {subject(first)}, {first.arm} and {first.against} {before} {when(first.stages)}, "
            f"{after} {when(later.stages)} (margin {amount(later.margin, later.rate)})."
        )
        yield Statement(text, tuple(details), f"{first.name}, {later.name}", provisional=later.provisional)


def stopping_statements(results: Results) -> list[Statement]:
    """What a report says first about a study that stopped by itself, or has not finished."""
    design = results.design
    seeds = counted(len(design.seeds), "seed")
    if design.interim:
        warning = "Do not stop a study because of what it shows here: that makes false findings more likely."
        return [Statement(f"Interim report, of the first {seeds}.", (warning,))]
    if not design.looks:
        return []
    details = [
        f"The contrasts' intervals hold at all the planned looks together: {some(design.looks, 20)} seeds."
    ]
    if design.stopping and design.stopping.reason == "decided" and results.next_step:
        details.append("Seeds were added for the primary contrast alone, and another is still open.")
    if fewer := [f"{arm} with {count}" for arm, count in design.seed_counts.items()]:
        details.append(f"Some arms got no more seeds: {some(fewer, 8)}.")
    text = _STOPPING_REASONS[design.stopping.reason] if design.stopping else "This look has {seeds}."
    return [Statement(text.format(seeds=seeds), tuple(details))]
