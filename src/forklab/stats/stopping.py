"""What a look concludes: which questions are open, which arms they need, and whether seeds can help."""

from collections.abc import Sequence
from dataclasses import replace

from forklab.stats.contrasts.ranking import RankedArm
from forklab.stats.interval import Interval
from forklab.stats.power import expected_error
from forklab.stats.records import Design, Stopping
from forklab.stats.verdicts import ALPHA, ENOUGH_SEEDS, ContrastResult

# If a hundred times the seeds would leave this share of the standard error, the items are the limit.
_ITEM_LIMIT = 0.85
# Pretrainings cost more than seeds, so they are added only if they leave this share of the interval's width.
_WORTH_PRETRAINING = 0.8


def next_look(
    design: Design, contrasts: Sequence[ContrastResult], ranked: Sequence[RankedArm] = ()
) -> dict[str, int] | Stopping | None:
    """Each arm's number of seeds at the next look, or why there is none. None if nothing can be measured."""
    seeds = len(design.seeds)
    primary = [row for rows in (contrasts, ranked) for row in rows if row.primary]
    if not primary:
        return None
    questions = _open_questions(design, contrasts)
    contenders = [
        row for row in ranked if row.primary and row.could_be_best and not (row.decided or row.withheld)
    ]
    if not questions and not contenders:
        return Stopping("withheld" if any(row.withheld for row in primary) else "decided", seeds)
    if seeds == design.looks[-1]:
        return Stopping("max_seeds", seeds)
    needed = {
        row.arm
        for row in contenders
        if any(
            lead and len(lead.seed_means) > 1 and _seeds_can_help(lead, row.margin, row.alpha)
            for lead in row.leads
        )
    }
    for row in questions:
        if not row.one_replicate and _seeds_can_help(row.interval, row.margin, ALPHA / row.tests):
            needed.update(row.arms)
    if not needed:
        measured = any(row.interval for row in questions) or any(row.seeds for row in contenders)
        return Stopping("items", seeds) if measured else None
    counts = {arm.name: design.seed_counts.get(arm.name, seeds) for arm in design.arms}
    return counts | dict.fromkeys(needed, design.looks[design.looks.index(seeds) + 1])


def _open_questions(design: Design, contrasts: Sequence[ContrastResult]) -> list[ContrastResult]:
    """A verdict from too few seeds is provisional, so it stays open if a later look can make it firm."""
    asked = [row for row in contrasts if row.primary and not row.withheld]
    to_come = design.looks[-1] - len(design.seeds)
    return [
        row
        for row in asked
        if row.verdict == "inconclusive" or row.seeds < ENOUGH_SEEDS <= row.seeds + to_come
    ]


def pretrainings_limit(
    design: Design, contrasts: Sequence[ContrastResult], ranked: Sequence[RankedArm]
) -> bool:
    """Whether an open question gains clearly more from further pretrainings than from seeds on these."""
    intervals = [row.interval for row in _open_questions(design, contrasts)]
    intervals += [
        lead for row in ranked if row.primary and row.rank == 1 and not row.decided for lead in row.leads
    ]
    growth = design.looks[design.looks.index(len(design.seeds)) + 1] / len(design.seeds)
    for interval in (each for each in intervals if each and each.error):
        # With one seed on each pretraining, nothing shows yet which of the two levels varies.
        within = interval.seed_variance if interval.within_variance is None else interval.within_variance
        variance, df = interval.seed_variance, interval.seed_df
        more_seeds = interval.with_seed_variance(variance - min(within, variance) * (1 - 1 / growth), df)
        more_runs = interval.with_seed_variance(variance / growth, 2 * df + 1)
        tail = interval.look.last().level(ALPHA) / 2
        if sum(more_runs.allowances(tail)) < _WORTH_PRETRAINING * sum(more_seeds.allowances(tail)):
            return True
    return False


def _seeds_can_help(interval: Interval | None, margin: float | None, alpha: float) -> bool:
    """A wrong no can only lose a finding, and cannot make a false one."""
    if interval is None:
        return False
    seeds = len(interval.seed_means)
    if not interval.error or seeds < ENOUGH_SEEDS:
        return True
    if expected_error(interval, 100 * seeds)[0] < _ITEM_LIMIT * interval.error:
        return True
    error, df = expected_error(interval, interval.look.planned[-1])
    # The last look has the widest level, which may be enough for an estimate that is nearly decided.
    last = replace(interval, error=error, df=df, look=interval.look.last(), skew=0.0)
    (low, high), (inner_low, inner_high) = last.bounds(1 - alpha), last.bounds(0.9)
    assert low is not None and high is not None and inner_low is not None and inner_high is not None
    return low > 0 or high < 0 or max(-inner_low, inner_high) < (margin or 0)
