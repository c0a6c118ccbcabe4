"""The decision in one sentence, for a study that asks several questions at once."""

from collections.abc import Sequence

from forklab.stats.contrasts.sentences import Statement, sentence, subject, when
from forklab.stats.results import Results
from forklab.stats.sequential.sentences import stopping_statements
from forklab.stats.verdicts import ContrastResult
from forklab.wording import amount, some


def decision(results: Results) -> list[Statement]:
    """Where no summary would say more than the claims that come next, this is only why the study stopped."""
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
    text += " This is provisional, for the reasons below." * provisional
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
    parts = [
        f"{len(effects)} {'shows' if len(effects) == 1 else 'show'} an effect ({named})" * bool(effects),
        f"{same} {'is' if same == 1 else 'are'} within the margin" * bool(same),
        f"{still_open} {'is' if still_open == 1 else 'are'} undecided" * bool(still_open),
    ]
    return sentence(f"of {len(rows)} comparisons, {some(filter(None, parts))}.")
