"""From an interval to one of four verdicts, and its reason."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from forklab.stats.classical import holm
from forklab.stats.faults import Fault
from forklab.stats.interval import Covers, Interval
from forklab.stats.replicates import About
from forklab.stats.worst_case import Doubt, undoing
from forklab.wording import amount, p_equals, some, span

ALPHA = 0.05
ENOUGH_SEEDS = 5
UNFINISHED = "the run has not finished"  # The caveat of every result in an interim report.
Verdict = Literal["higher", "lower", "equivalent", "inconclusive"]
Standing = Literal["better", "worse", "same", "different", "undecided"]


@dataclass(frozen=True)
class Variant:
    """The same contrast on other items, benchmarks or judges."""

    kind: Literal["without_overlap", "without_saturated", "other_judge"]
    label: str
    estimate: float | None
    low: float | None
    high: float | None
    items: int


@dataclass(frozen=True)
class ContrastResult:
    """One contrast, for one arm and one eval. Rates are fractions.

    `comparisons` measures a row. `decide`, which needs all the rows, then sets its interval, its verdict
    and what follows from them, and `advice` its `next_step`. The fields are in the order of results.json.
    """

    name: str
    kind: str
    eval: str
    metric: str
    arm: str
    against: str | None
    stages: tuple[str, ...]  # one, or the two around an update
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    p_adjusted: float | None = None
    verdict: Verdict = "inconclusive"
    outcome: Standing = "undecided"  # The verdict in the direction that the user cares about.
    reason: str = ""
    withheld: tuple[str, ...] = ()  # Why there is no verdict, each with what to do about it.
    about: About | None = None
    scope: str = ""  # `about` as a sentence.
    headline: bool = True  # `overall` where there is one, and otherwise each benchmark
    primary: bool = False  # a headline of the study's primary contrast
    provisional: bool = True
    tests: int = 1  # how many p values were adjusted together
    rate: bool = False
    per: str = ""  # a slope's unit
    covers: Covers = "nothing"
    per_seed: dict[int, float] = field(default_factory=dict)
    replicates: int = 0  # Seeds that share a pretraining are one.
    items: int = 0  # after related items are averaged
    clustered: bool = False  # whether any items were averaged
    margin: float | None = None
    within_margin: bool | None = None  # Whether the effect was shown to be smaller than the margin.
    arm_value: float | None = None  # the arm's own score or erosion, on the same seeds and items
    against_value: float | None = None  # the other arm's, or the value of a `level`
    welch_p: float | None = None
    item_share: float | None = None  # The items' share of the variance. The rest comes from the seeds.
    pairing_removed: float | None = None  # As a share of the seeds' variance. Chance can make it negative.
    variants: tuple[Variant, ...] = ()
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # Faults that make a verdict provisional, each as a clause.
    next_step: str = ""  # For an undecided row, the cheapest way to decide it.
    faults: tuple[Fault, ...] = field(default=(), metadata={"json": False})
    doubts: tuple[Doubt, ...] = field(default=(), metadata={"json": False})  # The interval allows for these.
    arms: tuple[str, ...] = field(default=(), metadata={"json": False})  # All the arms that it reads.
    one_replicate: bool = field(default=False, metadata={"json": False})  # All seeds share its checkpoints.
    # The arm's mean score at each stage, and then the other arm's, on the contrast's seeds and items.
    levels: tuple[tuple[float, ...], ...] = field(default=(), metadata={"json": False})
    eval_label: str = field(default="", metadata={"json": False})
    arm_label: str = field(default="", metadata={"json": False})
    against_control: bool = field(default=False, metadata={"json": False})
    good_sign: int = field(default=0, metadata={"json": False})  # The better sign; 0 if unknown.
    interval: Interval | None = field(default=None, repr=False, metadata={"json": False})

    @property
    def seeds(self) -> int:
        return len(self.per_seed)

    @property
    def shown_verdict(self) -> str:
        """The verdict as tables and figures give it."""
        return "withheld" if self.withheld else self.verdict

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def holm_steps(intervals: Sequence[Interval]) -> list[tuple[float, float]]:
    """Each interval's adjusted p, and the level at which it excludes zero exactly if that p is below ALPHA.

    The level is that of the step of Holm's method that rejects it, or else of the step that ends the method.
    """
    repeated = [1.0 if found.p is None else found.look.repeated_p(found.p) for found in intervals]
    adjusted = holm(repeated)
    rejected = sum(p < ALPHA for p in adjusted)
    steps = (min(sum(other < p for other in repeated), rejected) for p in repeated)
    return [(p, 1 - ALPHA / (len(repeated) - step)) for p, step in zip(adjusted, steps, strict=True)]


def _equivalent(rows: dict[int, ContrastResult]) -> dict[int, tuple[float, float]]:
    """Holm's method on the two one-sided tests. Returns the interval that fits within each row's margin."""
    shown: dict[int, tuple[float, float]] = {}
    while left := {at: row for at, row in rows.items() if at not in shown}:
        for at, row in left.items():
            assert row.interval and row.margin is not None
            # A sample that lacks the rare seeds looks tight, so equivalence allows for skew sooner.
            low, high = row.interval.allowing_for_skew(ENOUGH_SEEDS).bounds(1 - 2 * ALPHA / len(left))
            if low is not None and high is not None and max(-low, high) < row.margin:
                shown[at] = low, high
        if shown.keys().isdisjoint(left):
            break
    return shown


def decide(rows: Sequence[ContrastResult]) -> list[ContrastResult]:
    """Adjusts the primary rows as one family and the rest as another, then gives each its verdict.

    Rows that can have no verdict, for a fault or for having one replicate, do not count against the others.
    """
    decided, within = list(rows), dict[int, tuple[float, float]]()
    for primary in (True, False):
        family = {
            at: row.interval
            for at, row in enumerate(rows)
            if row.primary == primary and row.replicates > 1 and not row.faults
            if row.interval and row.interval.p is not None
        }
        within |= _equivalent({at: rows[at] for at in family if rows[at].margin is not None})
        for (at, interval), (p, level) in zip(family.items(), holm_steps([*family.values()]), strict=True):
            # An interval with no width says more than the sign test, unless that agrees.
            low, high = interval.bounds(level)
            if low is not None and low == high and p >= ALPHA:
                low = high = None
            fits = None if rows[at].margin is None else at in within
            decided[at] = replace(
                rows[at], low=low, high=high, p_adjusted=p, tests=len(family), within_margin=fits
            )
    return [_with_verdict(row, within.get(at)) for at, row in enumerate(decided)]


def _with_verdict(row: ContrastResult, within: tuple[float, float] | None) -> ContrastResult:
    verdict, reason = _verdict(row, within)
    faults = row.faults
    if verdict == "inconclusive" and row.interval:
        faults += undoing(row.doubts, row.interval, row.rate)
    if faults:
        return replace(
            row,
            low=None,
            high=None,
            p=None,
            p_adjusted=None,
            welch_p=None,
            within_margin=None,
            variants=(),
            faults=faults,
            withheld=tuple(dict.fromkeys(fault.message for fault in faults)),
            reason=f"the verdict is withheld, since {some((fault.reason for fault in faults), 3, '; ')}",
        )
    unit = "seeds" if row.replicates == row.seeds else "replicates"
    doubts = [f"with only {row.replicates} {unit}"] if row.replicates < ENOUGH_SEEDS else []
    doubts += [f"since {caveat}" for caveat in row.caveats]
    if doubts and verdict != "inconclusive":
        reason += f"; provisional, {', and '.join(doubts)}"
    return replace(
        row, verdict=verdict, outcome=_outcome(row, verdict), reason=reason, provisional=bool(doubts)
    )


def _outcome(row: ContrastResult, verdict: Verdict) -> Standing:
    if verdict in ("equivalent", "inconclusive"):
        return "same" if verdict == "equivalent" else "undecided"
    if not row.good_sign:
        return "different"
    return "better" if (verdict == "higher") == (row.good_sign > 0) else "worse"


def _verdict(row: ContrastResult, within: tuple[float, float] | None) -> tuple[Verdict, str]:
    interval = row.interval
    if interval is None:
        return "inconclusive", row.reason
    if interval.all_zero:
        return "inconclusive", "no difference was observed on any item, so there is no interval"
    if row.replicates == 1:
        covers = "the interval covers items only" if row.low is not None else "there is no interval"
        return "inconclusive", f"{row.reason or 'there is one seed'}, so {covers}"
    if within:
        fits = f"both one-sided bounds ({span(*within, row.rate)}) lie within ±{amount(row.margin, row.rate)}"
        return "equivalent", f"it is real, and too small to matter: {fits}" if row.excludes_zero else fits
    evidence = p_equals(row.p_adjusted)
    looks = len(interval.look.planned)
    adjustments = [f"allowing for {looks} looks"] if looks > 1 else []
    if row.tests > 1:
        adjustments.append(f"Holm's adjustment for {row.tests} tests")
    if adjustments:
        evidence += f" after {' and '.join(adjustments)}"
    if not interval.error:
        evidence = f"every difference is the same, and {interval.exact_test} gives {evidence}"
    if row.p_adjusted is not None and row.p_adjusted < ALPHA:
        return "higher" if interval.estimate > 0 else "lower", evidence
    if row.margin is not None:
        evidence += f", and the effect may be beyond ±{amount(row.margin, row.rate)}"
    return "inconclusive", evidence
