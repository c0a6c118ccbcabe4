"""Statements that span contrasts: the decision, why a study stopped, and whether a match lasted."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from operator import attrgetter

from forklab.report import claims
from forklab.report.sections import contrasts, rankings
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.contrasts.kinds import match_state
from forklab.stats.contrasts.sentences import (
    Statement,
    against_of,
    arm_of,
    estimate_text,
    sentence,
    subject,
    when,
)
from forklab.stats.lineage import ancestors, arm_named
from forklab.stats.records import Design
from forklab.stats.results import Results
from forklab.wording import amount, code, counted, some

_MOST_PAIRS = 12
_STOPPING_REASONS = {
    "decided": "Decided with {seeds}.",
    "withheld": "Stopped at {seeds}, since a verdict is withheld for a fault that more seeds cannot mend.",
    "max_seeds": "Stopped at {seeds}, the most allowed, with a question still open.",
    "minutes": "Stopped at {seeds} with a question still open, since the next look would exceed the budget.",
    "items": "Stopped at {seeds} with a question still open, since more seeds cannot help. More items may.",
}


def decision(results: Results) -> list[Statement]:
    """The answer to the primary question, in one or two sentences."""
    names = [name for name in primary_contrasts(results.design) if name in results.design.plain_contrasts()]
    rows = [row for row in results.contrasts if row.primary and row.name in names]
    ranked = [statement for name in names for statement in rankings.statements(results, name, primary=True)]
    if len(rows) == 1 or (len(rows) > claims.MOST_SENTENCES and len({row.name for row in rows}) == 1):
        compared = claims.statements(results, rows[0].name)
    else:
        compared = [claims.overview(results, rows)] if rows else []
    return [*ranked, *compared] if ranked and ranked[0].topic == names[0] else [*compared, *ranked]


def still_matched(results: Results) -> Iterator[Statement]:
    """For `match` contrasts on both sides of an update: do the checkpoints match, and do they still?"""
    matches = [row for row in results.contrasts if row.kind == "match" and row.headline]
    alike = attrgetter("arm", "against", "eval", "metric")
    pairs = [
        (first, later)
        for first, later in product(matches, matches)
        if alike(first) == alike(later)
        and not (first.withheld or later.withheld)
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
            f"In {subject(first)}, {arm_of(first)} and {against_of(first)} {before} {when(first.stages)}, "
            f"{after} {when(later.stages)}. The difference there is {estimate_text(later)}, and the margin "
            f"{amount(later.margin, later.rate)}."
        )
        # A study whose one primary question is this match opens with it.
        asked = [row for row in results.contrasts if row.primary]
        leads = asked and all(row in rows for row in asked)
        chart = contrasts.chart_names(results, later.name)[0] if leads else ""
        doubts = claims.overview(results, rows)
        yield replace(doubts, text=text, details=tuple(details), verdict="", outcome="", chart=chart)


def _seeds_by_arm(design: Design) -> str:
    """For example, "32 seeds of `web` and `rule`, and 8 of `planted`"."""
    groups: dict[int, list[str]] = {}
    for arm in design.arms:
        groups.setdefault(design.seed_counts.get(arm.name, len(design.seeds)), []).append(code(arm.name))
    parts: list[str] = []
    for count, arms in sorted(groups.items(), reverse=True):
        named = some(arms) if len(arms) <= 2 else counted(len(arms), "arm")
        parts.append(f"{count if parts else counted(count, 'seed')} of {named}")
    return ", and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def stopping_statements(results: Results) -> list[Statement]:
    """What a report says about a study that stopped by itself, or has not finished."""
    design = results.design
    seeds = counted(len(design.seeds), "seed")
    if design.interim:
        warning = "Do not stop a study because of what it shows here: that makes false findings more likely."
        return [Statement(f"Interim report, of the first {seeds}.", (warning,), "seeds")]
    if not design.looks:
        return []
    details = [
        f"The contrasts' intervals hold at all the planned looks together: {some(design.looks, 20)} seeds."
    ]
    if design.stopping and design.stopping.reason == "decided" and results.next_step:
        details.append("Seeds were added for the primary contrast alone, and another is still open.")
    if design.stopping and design.stopping.reason == "decided" and design.seed_counts:
        seeds = _seeds_by_arm(design)
    if fewer := [f"{arm} with {count}" for arm, count in design.seed_counts.items()]:
        details.append(f"Some arms got no more seeds: {some(fewer, 8)}.")
    text = _STOPPING_REASONS[design.stopping.reason] if design.stopping else "This look has {seeds}."
    return [Statement(text.format(seeds=seeds), tuple(details), "seeds")]
