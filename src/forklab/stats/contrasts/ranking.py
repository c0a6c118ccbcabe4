"""Which arm is best? Multiple comparisons with the best, after Edwards and Hsu."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from itertools import combinations
from typing import Literal

import numpy as np

from forklab.stats.comparisons import measure_at_look, primary_contrasts, scope_notes
from forklab.stats.contrasts.base import AtStage
from forklab.stats.contrasts.targets import Target, targets_of
from forklab.stats.contrasts.unpaired import UnpairedEstimate, seeds_due
from forklab.stats.interval import Interval, fill_blanks
from forklab.stats.lineage import stages_run_once
from forklab.stats.records import Design
from forklab.stats.replies import MANY_CUT, ReplyCounts
from forklab.stats.scores import PairedEstimate, Scores, later_seeds, measure
from forklab.stats.terms import Term
from forklab.stats.verdicts import ALPHA, ENOUGH_SEEDS, Settling, next_step, settling
from forklab.study.evals import Direction
from forklab.wording import percent, some


class RankingContrast(AtStage):
    """The arms in order after one stage: which of them could be best, and how far each may trail."""

    kind: Literal["ranking"] = "ranking"

    def terms(self, design: Design) -> list[Term]:
        """A ranking is no weighted sum of scores, so `rankings` measures it."""
        return []


@dataclass(frozen=True)
class RankedArm:
    """One arm in one ranking, on one eval. Rates are fractions."""

    name: str
    eval: str
    metric: str
    stage: str
    arm: str
    rank: int | None  # Equal estimates share a rank. An arm with no results has none.
    estimate: float | None
    could_be_best: bool
    trails_at_most: float | None  # None if the data set no bound.
    seeds: int
    # The remaining fields are the same for all the arms of a ranking.
    better: Direction | None  # If this is unknown, the highest score comes first.
    rate: bool
    alpha: float
    margin: float | None
    decided: bool  # Whether one arm alone could be best, or some arm is within the margin of the best.
    primary: bool  # Whether it is a headline of the study's primary contrast.
    provisional: bool
    caveats: tuple[str, ...]  # Faults that make it provisional, each as a clause.
    notes: tuple[str, ...]
    next_step: str  # If it is not decided, the cheapest way to decide it.
    # The first contender against each other one.
    leads: tuple[Interval | None, ...] = field(repr=False, metadata={"json": False})


def rankings(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts] = (), alpha: float = ALPHA
) -> list[RankedArm]:
    """Every declared ranking, best arm first. All that one says of an eval holds with chance 1 - alpha."""
    return [
        row
        for name, contrast in design.contrasts.items()
        if isinstance(contrast, RankingContrast)
        for scoring in [later_seeds(design, scores, contrast.tuning_seeds())]
        for target in targets_of(*scoring, contrast)
        for row in _rank(*scoring, replies, name, contrast, target, alpha)
    ]


def compare_with_best(
    gaps: dict[tuple[int, int], Interval | None], arms: int, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each arm could be best, and the most by which it trails the best.

    `gaps[i, j]` is how much better arm i is than arm j, given once for each pair. Everything follows from
    the one-sided bounds of the true best arm against the others, so only those share alpha. They share it
    equally, since Dunnett's constant assumes one variance, and pairs differ in their noise and their seeds.
    """
    # Either of two equal arms could win by luck, so two arms get the level of a two-sided test.
    each = alpha / max(arms - 1, 2)
    most_AA = np.zeros((arms, arms))  # The most by which the row's arm may lead the column's.
    for (i, j), gap in gaps.items():
        estimate, below, above = (gap.estimate, *_allowances(gap, each)) if gap else (0, math.inf, math.inf)
        limit = gap.limit if gap and math.isfinite(above) else math.inf
        most_AA[i, j], most_AA[j, i] = min(estimate + above, limit), min(below - estimate, limit)
    could_be_best_A = most_AA.min(axis=1) >= 0
    if not could_be_best_A.any():
        # Pairs on different seeds can beat each other in a circle, which shows that some bound is wrong.
        return np.ones(arms, bool), np.full(arms, math.inf)
    return could_be_best_A, most_AA[could_be_best_A].max(axis=0).clip(0)


def _allowances(gap: Interval, alpha: float) -> tuple[float, float]:
    """How far the one-sided bounds lie from the estimate. One seed sets none, as it gives no verdict."""
    alpha = gap.look.level(2 * alpha) / 2
    if gap.error is None or gap.df is None or gap.p is None or len(gap.seed_means) < 2:
        return math.inf, math.inf
    if gap.error == 0:  # Every difference is the same, and the p is that of a sign test.
        return (0.0, 0.0) if gap.p / 2 < alpha else (math.inf, math.inf)
    return gap.allowing_for_skew().allowances(alpha)


def _rank(
    design: Design,
    scores: Scores,
    replies: Sequence[ReplyCounts],
    name: str,
    contrast: RankingContrast,
    target: Target,
    alpha: float,
) -> Iterator[RankedArm]:
    arms, stage = [arm.name for arm, _ in contrast.pairs(design)], contrast.at
    if len(arms) < 2:
        return
    sign = -1.0 if target.better == "lower" else 1.0
    own = [measure(scores, target.tables, {(arm, stage): 1.0}) for arm in arms]
    pairs = {
        (i, j): measure_at_look(
            design, scores, target.tables, {(arms[i], stage): sign, (arms[j], stage): -sign}
        )
        for i, j in combinations(range(len(arms)), 2)
    }
    gaps = {pair: found.interval for pair, found in pairs.items()}
    could_be_best, at_most = compare_with_best(gaps, len(arms), alpha)
    estimates = _on_equal_seeds(scores, own)
    estimates = estimates.clip(-1 if target.subtracts else 0, 1) if target.rate else estimates
    # Rounding must not order arms whose scores are equal.
    merits = np.array([float(f"{sign * estimate:.12g}") for estimate in estimates])

    lacking = [
        arm
        for arm, found, kept in zip(arms, own, could_be_best, strict=True)
        if kept and seeds_due(scores, arm, arms)[np.isin(scores.seeds, _lost(design, arm, found))].any()
    ]
    caveats = (
        [f"some seeds of {some(lacking)} have no results, and may have been the worst"] if lacking else []
    )
    caveats += _cut_replies(replies, target, arms, stage) + ["the run has not finished"] * design.interim
    few = any(0 < len(found.seeds) < ENOUGH_SEEDS for found in pairs.values())
    decided = could_be_best.sum() == 1 or (contrast.margin is not None and at_most.min() <= contrast.margin)
    everyone = Term(arms[0], arms[1], {(arm, stage): 1.0 for arm in arms})
    notes = (*contrast.tuning_notes(arms), *_notes(own, list(pairs.values())))
    notes += tuple(scope_notes(design, everyone, stages_run_once(design)))
    order = np.argsort(-merits, kind="stable").tolist()
    left = [at for at in order if could_be_best[at]]
    leads = [gaps[min(left[0], at), max(left[0], at)] for at in left[1:]]
    each = 2 * alpha / max(len(arms) - 1, 2)
    contenders = [arms[at] for at in left]
    step = "" if decided else _next_step(design, target.eval, contenders, leads, contrast.margin, each)
    for at in order:
        measured = own[at].interval is not None
        yield RankedArm(
            name=name,
            eval=target.eval,
            metric=target.metric,
            stage=stage,
            arm=arms[at],
            rank=1 + int((merits > merits[at]).sum()) if measured else None,
            estimate=float(estimates[at]) if measured else None,
            could_be_best=bool(could_be_best[at]),
            trails_at_most=float(at_most[at]) if math.isfinite(at_most[at]) else None,
            seeds=len(own[at].seeds),
            better=target.better,
            rate=target.rate,
            alpha=alpha,
            margin=contrast.margin,
            decided=bool(decided),
            primary=target.headline and name in primary_contrasts(design),
            provisional=few or bool(caveats),
            caveats=tuple(caveats),
            notes=notes,
            next_step=step,
            leads=tuple(leads),
        )


def _next_step(
    design: Design,
    name: str,
    contenders: list[str],
    leads: list[Interval | None],
    margin: float | None,
    alpha: float,
) -> str:
    """The first arm must be told apart from each other contender, or shown to be within the margin."""
    measured = [lead for lead in leads if lead and not lead.all_zero]
    if len(measured) < len(leads):
        return ""
    seeds = min(len(lead.seed_means) for lead in measured)
    if seeds < 2:
        return next_step(design, name, contenders, seeds, None, margin is not None)
    needs = [astuple(settling(lead, margin, alpha)) for lead in measured]
    most = (None if None in counts else max(counts) for counts in zip(*needs, strict=True))
    return next_step(design, name, contenders, seeds, Settling(*most), margin is not None)


def _lost(design: Design, arm: str, found: PairedEstimate) -> list[int]:
    return [seed for seed in found.lost_seeds if seed not in design.unplanned_seeds(arm)]


def _on_equal_seeds(scores: Scores, own: Sequence[PairedEstimate]) -> np.ndarray:
    """Each arm's mean, in which a seed that it lacks is fitted, so that lucky seeds do not set the order."""
    means_SA = np.full((len(scores.seeds), len(own)), np.nan)
    for at, found in enumerate(own):
        if found.interval:
            # Seeds that share one checkpoint are one replicate, but each of them has its score.
            present = ~np.isin(scores.seeds, found.lost_seeds)
            fewer = len(found.seeds) < present.sum()
            means_SA[present, at] = found.interval.estimate if fewer else found.interval.seed_means
    measured, estimates = ~np.isnan(means_SA).all(axis=0), np.full(len(own), np.nan)
    if measured.any():
        means_SA = means_SA[~np.isnan(means_SA).all(axis=1)][:, measured]
        estimates[measured] = fill_blanks(means_SA[None], ~np.isnan(means_SA))[0].mean(axis=0)
    return estimates


def _cut_replies(replies: Sequence[ReplyCounts], target: Target, arms: list[str], stage: str) -> list[str]:
    whole = {table.info.name for table in target.tables if not table.info.kind_class.scores_opening}
    ranked = (cell for cell in replies if cell.eval in whole and cell.stage == stage and cell.arm in arms)
    worst = max(ranked, key=lambda cell: cell.cut_share, default=None)
    if worst is None or worst.cut_share < MANY_CUT:
        return []
    return [f"the token limit cut {percent(worst.cut_share)} of the replies of {worst.arm} on {worst.eval}"]


def _notes(own: Sequence[PairedEstimate], pairs: Sequence[PairedEstimate]) -> Iterator[str]:
    if any(isinstance(found, UnpairedEstimate) for found in pairs):
        yield "Arms that have different seeds are compared unpaired."
    elif len({found.lost_seeds for found in own if found.interval}) > 1:
        yield (
            "Not all arms have every seed. Each pair is compared on the seeds that it shares, and an arm's "
            "estimate allows for how the other arms did on the seeds that it lacks."
        )
    if any(len(found.seeds) == 1 for found in pairs):
        yield "Where two arms have only one replicate, neither can rule the other out."
    if any(found.lost_items for found in pairs):
        yield "The arms do not all have the same items, and each pair is compared on those that it shares."
