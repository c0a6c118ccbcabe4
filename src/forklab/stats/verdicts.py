"""From an interval to one of four verdicts, its reason, and the cheapest way to decide an open question."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from scipy import special

from forklab.stats.classical import holm
from forklab.stats.interval import Covers, Interval, Unanimous
from forklab.stats.power import Goal, expected_error, seeds_needed
from forklab.stats.records import OVERALL, Design
from forklab.wording import amount, counted, duration, p_equals, some, span

ALPHA = 0.05
ENOUGH_SEEDS = 5
Verdict = Literal["higher", "lower", "equivalent", "inconclusive"]
Standing = Literal["better", "worse", "same", "different", "undecided"]
Cost = tuple[float | None, float | None]  # seconds and FLOPs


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
class Settling:
    """The seeds that would probably decide a question if its estimate is right. None is too many."""

    seeds: int | None
    with_more_items: int | None = None  # The seeds that four times the items would need.


@dataclass(frozen=True)
class ContrastResult:
    """One contrast, for one arm and one eval. Rates are fractions.

    `comparisons` measures a row and builds it whole. `decide`, which needs all the rows, then sets
    `p_adjusted`, `tests`, `verdict`, `outcome`, `provisional`, `settling` and `next_step`, and completes
    `reason`. The fields are in the order of results.json.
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
    headline: bool = True  # `overall` where there is one, and otherwise each benchmark
    primary: bool = False  # a headline of the study's primary contrast
    provisional: bool = True
    tests: int = 1  # how many p values were adjusted together
    rate: bool = False
    per: str = ""  # a slope's unit
    covers: Covers = "nothing"
    per_seed: dict[int, float] = field(default_factory=dict)
    items: int = 0  # after related items are averaged
    clustered: bool = False  # whether any items were averaged
    margin: float | None = None
    within_margin: bool | None = None  # whether the 90% interval lies within the margin
    arm_value: float | None = None  # the arm's own score or erosion, on the same seeds and items
    against_value: float | None = None  # the other arm's, or the value of a `level`
    welch_p: float | None = None
    item_share: float | None = None  # The items' share of the variance. The rest comes from the seeds.
    pairing_removed: float | None = None  # As a share of the seeds' variance. Chance can make it negative.
    variants: tuple[Variant, ...] = ()
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # Faults that make a verdict provisional, each as a clause.
    next_step: str = ""  # For an undecided row, the cheapest way to decide it.
    settling: Settling | None = field(default=None, metadata={"json": False})
    arms: tuple[str, ...] = field(default=(), metadata={"json": False})  # All the arms that it reads.
    one_replicate: bool = field(default=False, metadata={"json": False})  # All seeds share its checkpoints.
    good_sign: int = field(default=0, metadata={"json": False})  # The better sign; 0 if unknown.
    interval: Interval | None = field(default=None, repr=False, metadata={"json": False})

    @property
    def seeds(self) -> int:
        return len(self.per_seed)


def decide(rows: Sequence[ContrastResult], design: Design | None = None) -> list[ContrastResult]:
    """Adjusts the primary rows as one family and the rest as another, then gives each its verdict.

    A study with one primary row so gets its raw p. Rows with one seed can have no verdict,
    so they do not count against the others. With a `design`, an undecided row gets its next step.
    """
    decided = list(rows)
    for primary in (True, False):
        tested = (at for at, row in enumerate(rows) if row.primary == primary and row.seeds > 1)
        intervals = {at: rows[at].interval for at in tested}
        family = {at: i.look.repeated_p(i.p) for at, i in intervals.items() if i and i.p is not None}
        for at, adjusted in zip(family, holm(list(family.values())), strict=True):
            decided[at] = replace(rows[at], p_adjusted=adjusted, tests=len(family))
    return [_with_verdict(row, design) for row in decided]


def _with_verdict(row: ContrastResult, design: Design | None) -> ContrastResult:
    verdict, reason = _verdict(row)
    doubts = [f"with only {row.seeds} seeds"] if row.seeds < ENOUGH_SEEDS else []
    doubts += [f"since {caveat}" for caveat in row.caveats]
    if verdict == "inconclusive":
        needs, advice, step = _way_to_decide(row, design)
    else:
        needs, advice, step = None, f"provisional, {', and '.join(doubts)}" if doubts else "", ""
    return replace(
        row,
        verdict=verdict,
        outcome=_outcome(row, verdict),
        reason=f"{reason}; {advice}" if advice else reason,
        provisional=bool(doubts),
        settling=needs,
        next_step=step if design else "",
    )


def _way_to_decide(row: ContrastResult, design: Design | None) -> tuple[Settling | None, str, str]:
    """For an undecided row: the seeds that it needs, a clause for its reason, and its next step."""
    if row.interval is None or row.interval.all_zero:
        return None, "", ""
    if row.one_replicate:
        return None, "", "Next step: train the arms again for each seed, in a stage not `shared`."
    if isinstance(row.interval, Unanimous) and row.seeds > 1:
        return None, "more items would settle it", "Next step: more items, since no seed differs on these."
    needs = settling(row.interval, row.margin, ALPHA / row.tests) if row.seeds > 1 else None
    step = next_step(design, row.eval, row.arms, row.seeds, needs, row.margin is not None) if design else ""
    return needs, _what_would_settle(row, row.interval, needs) if needs else "", step


def _outcome(row: ContrastResult, verdict: Verdict) -> Standing:
    if verdict in ("equivalent", "inconclusive"):
        return "same" if verdict == "equivalent" else "undecided"
    if not row.good_sign:
        return "different"
    return "better" if (verdict == "higher") == (row.good_sign > 0) else "worse"


def _verdict(row: ContrastResult) -> tuple[Verdict, str]:
    interval = row.interval
    if interval is None:
        return "inconclusive", row.reason
    if interval.all_zero:
        return "inconclusive", "no difference was observed on any item, so there is no interval"
    if row.seeds == 1:
        covers = "the interval covers items only" if row.low is not None else "there is no interval"
        return "inconclusive", f"{row.reason or 'there is one seed'}, so {covers}"
    if row.within_margin:
        low, high = interval.bounds(0.9)
        inner = span(low, high, row.rate)
        return "equivalent", f"the 90% interval ({inner}) lies within ±{amount(row.margin, row.rate)}"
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
        evidence += f", and the 90% interval is not within ±{amount(row.margin, row.rate)}"
    return "inconclusive", evidence


def settling(interval: Interval, margin: float | None, alpha: float) -> Settling:
    """`alpha` is the level at which an effect counts, before any allowance for looks."""
    seeds, last = len(interval.seed_means), interval.look.last()
    if not interval.error:  # Every difference is the same, so a sign test decides.
        return Settling(max(seeds + 1, math.ceil(math.log2(2 / last.level(alpha)))))
    goals = [Goal(interval.estimate, alpha=last.level(alpha))]
    if margin is not None:
        goals.append(Goal(interval.estimate, margin, last.level(2 * ALPHA) / 2))

    def needed(more_items: int) -> int | None:
        counts = [count for goal in goals if (count := seeds_needed(interval, goal, more_items))]
        return max(min(counts), seeds + 1) if counts else None

    return Settling(needed(1), needed(4) if interval.covers == "seeds and items" else None)


def _what_would_settle(row: ContrastResult, interval: Interval, found: Settling) -> str:
    if not interval.error:
        return "more seeds would settle it"
    if needed := found.seeds or found.with_more_items:
        items = "" if found.seeds else " and four times the items"
        return f"about {counted(needed, 'seed')}{items} would probably settle it, if the estimate is right"
    last = interval.look.last()
    # An estimate near zero does not show that the effect is small, so the advice goes by the interval.
    error, df = expected_error(interval, 4 * row.seeds)
    half_width = float(special.stdtrit(df, 1 - last.level(ALPHA) / 2)) * error
    advice = (
        f"the effect could lie anywhere in its interval, which {counted(4 * row.seeds, 'seed')} would narrow "
        f"to about ±{amount(half_width, row.rate)}"
    )
    if error > 0.75 * interval.error:
        advice += ", so the items are the limit and more of them would help more"
    if row.margin is None:
        advice += "; a `margin` would test whether it is too small to matter"
    return advice


def cost_per_seed(design: Design, arms: Collection[str] = ()) -> Cost:
    """What one more seed adds in these arms, or in all. Shared nodes are already paid for."""
    arms = arms or [arm.name for arm in design.arms]
    seeds: dict[str, set[int]] = {}
    for run in design.runs:
        seeds.setdefault(run.key, set()).add(run.seed)
    partial = design.unplanned_seeds(*arms)  # Only some arms paid for these seeds.
    runs = (run for run in design.runs if run.seed not in partial and run.arm in arms)
    own = {run.key: run.training for run in runs if run.training and len(seeds[run.key]) == 1}
    paying = len({seed for key in own for seed in seeds[key]})

    def mean(costs: list[float | None]) -> float | None:
        return None if not costs or None in costs else sum(cost or 0 for cost in costs) / paying

    return mean([node.seconds for node in own.values()]), mean([node.flops for node in own.values()])


def next_step(
    design: Design, name: str, arms: Collection[str], seeds: int, settling: Settling | None, has_margin: bool
) -> str:
    """How to decide a question about the eval `name` and `arms` that `seeds` seeds left open."""
    if design.interim:
        return ""
    each = cost_per_seed(design, arms)[0]

    def more(total: int) -> str:
        cost = f" ({duration(each * (total - seeds))} of training)" if each else ""
        return f"{counted(total - seeds, 'more seed')} of {some(arms)}{cost}"

    if seeds < 2:
        return f"Next step: {more(ENOUGH_SEEDS)}, which shows how much seeds vary."
    if settling is None or not (settling.seeds or settling.with_more_items):
        if not has_margin:
            return "Next step: give this contrast a `margin`, or a small effect can never be decided."
        has_opener = any(
            name in (info.name, OVERALL) and info.kind_class.scores_opening for info in design.evals
        )
        example = ", such as a `likelihood` eval" if has_opener else " or a steadier recipe"
        return f"Next step: a quieter measure{example}, since seeds alone will not do."
    total, fewer = settling.seeds, settling.with_more_items
    if total is None:
        assert fewer is not None
        step, total = f"four times the items, and {more(fewer)}", fewer
    else:
        step = more(total)
        if fewer and fewer - seeds <= (total - seeds) / 2:
            step += f", or {fewer - seeds} more with four times the items"
    return f"Next step: about {step}. {_how(design, total)}".strip()


def _how(design: Design, total: int) -> str:
    """Adding seeds by hand, or moving the last look after seeing it, would spoil the error rate."""
    if not design.looks:
        return f"Use `until: {{max_seeds: {total}}}`, which allows for looking again." if design.runs else ""
    if total > design.looks[-1]:
        return "That is past the last planned look, so plan a fresh study with other first seeds."
    out_of_time = design.stopping and design.stopping.reason == "minutes"
    return "Raise `until.minutes` to go on." if out_of_time else ""
