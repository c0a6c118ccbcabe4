"""Are two arms alike, and are they still alike after an update?"""

from collections.abc import Iterator
from itertools import product
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar, Literal

from forklab.stats.contrasts.base import AtStage, Comparison
from forklab.stats.contrasts.sentences import Statement, estimate_text, sentence, subject, when
from forklab.stats.lineage import ancestors, arm_named
from forklab.stats.verdicts import ALPHA, ContrastResult
from forklab.study.spec import Positive
from forklab.wording import amount

if TYPE_CHECKING:
    from forklab.stats.results import Results

_MOST_PAIRS = 12


class MatchContrast(AtStage, Comparison):
    """Whether arm and control lie within `margin` of each other, by two one-sided tests."""

    tests_equivalence: ClassVar[bool] = True

    kind: Literal["match"] = "match"
    margin: Positive
    """The largest difference that does not matter, as a fraction for rates (0.02 is 2 points)."""

    def claim(self, row: ContrastResult) -> str:
        if row.seeds > 1 or (state := _match_state(row)) == "unknown":
            return super().claim(row)
        within = f", to within {amount(row.margin, row.rate)}" if state == "match" else ""
        return sentence(
            f"{when(row.stages)}, these checkpoints of {row.arm} and {row.against} {state} in "
            f"{subject(row)}{within}, but one replicate gives no verdict on how they were made."
        )

    def finding(self, row: ContrastResult) -> str:
        if row.verdict != "inconclusive":
            return super().finding(row)
        return f"{row.arm} matches {row.against} in {subject(row)}, to within {amount(row.margin, row.rate)},"


def still_matched(results: "Results") -> Iterator[Statement]:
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
        now, then = _match_state(first), _match_state(later)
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
        if first.seeds == 1 or later.seeds == 1:
            details.append(
                "Where there is one checkpoint per arm, the interval covers items only: it speaks of these "
                "checkpoints, and gives no verdict on the recipes that made them."
            )
        text = (
            f"In {subject(first)}, {first.arm} and {first.against} {before} {when(first.stages)}, "
            f"{after} {when(later.stages)} (margin {amount(later.margin, later.rate)})."
        )
        yield Statement(text, tuple(details), f"{first.name}, {later.name}", provisional=later.provisional)


def _match_state(row: ContrastResult) -> str:
    # Given checkpoints have no seeds to vary, so the items alone decide whether those two match.
    if row.seeds == 1 and row.interval:
        if row.within_margin or row.interval.all_zero:
            return "match"
        return "differ" if row.p is not None and row.p < ALPHA else "unknown"
    return {"equivalent": "match", "inconclusive": "unknown"}.get(row.verdict, "differ")
