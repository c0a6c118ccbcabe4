"""Which arm is best? Multiple comparisons with the best, after Edwards and Hsu."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations, compress
from typing import ClassVar, Literal

import numpy as np

from forklab.stats.advice import NextStep, OpenQuestion, step_for
from forklab.stats.classical import dunnett_tail
from forklab.stats.comparisons import measure_at_look, opposed_judges, primary_contrasts
from forklab.stats.contrasts.base import AtStage
from forklab.stats.contrasts.sentences import measure_words
from forklab.stats.contrasts.targets import Target, scored_part, targets_of
from forklab.stats.contrasts.unpaired import UnpairedEstimate, seeds_due
from forklab.stats.faults import Fault, Question, faults_of, few_items_caveats, measured_cell
from forklab.stats.interval import Interval, fill_blanks
from forklab.stats.records import Design
from forklab.stats.replicates import About, scope
from forklab.stats.replies import MANY_CUT, ReplyCounts
from forklab.stats.scores import PairedEstimate, Scores, measure
from forklab.stats.shrinkage import moderation
from forklab.stats.terms import Term
from forklab.stats.verdicts import ALPHA, ENOUGH_SEEDS, UNFINISHED
from forklab.stats.worst_case import allowing_for, doubts_of, undoing
from forklab.study.evals import Direction
from forklab.wording import percent, some

MOST_FAULTS = 4
_Pair = tuple[int, int]


class RankingContrast(AtStage):
    """The arms in order after one stage: which of them could be best, and how far each may trail."""

    drops_arms: ClassVar[bool] = True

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
    withheld: tuple[str, ...]  # Why the arms that could be best cannot be told apart, and what to do.
    about: About
    scope: str  # `about` as a sentence.
    primary: bool  # Whether it is a headline of the study's primary contrast.
    provisional: bool
    caveats: tuple[str, ...]  # Faults that make it provisional, each as a clause.
    notes: tuple[str, ...]
    next_step: str  # If it is not decided, the cheapest way to decide it.
    replicates: int = field(metadata={"json": False})  # The fewest of any arm that could be best.
    faults: tuple[Fault, ...] = field(repr=False, metadata={"json": False})
    step: NextStep | None = field(repr=False, metadata={"json": False})
    # The first contender against each other one.
    leads: tuple[Interval | None, ...] = field(repr=False, metadata={"json": False})
    # The bound that rules this arm out, or 0. It holds for each arm alone, and not for all arms together.
    trails_at_least: float = field(default=0.0, metadata={"json": False})


def rankings(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts] = (), alpha: float = ALPHA
) -> list[RankedArm]:
    """Every declared ranking, best arm first. All that one says of an eval holds with chance 1 - alpha."""
    return [
        row
        for name, contrast in design.contrasts.items()
        if isinstance(contrast, RankingContrast)
        for scoring in [scored_part(design, scores, contrast)]
        for target in targets_of(*scoring, contrast)
        for row in _rank(*scoring, replies, name, contrast, target, alpha)
    ]


def compare_with_best(
    gaps: dict[tuple[int, int], Interval | None], arms: int, alpha: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether each arm could be best, and the most and the least by which it trails the best.

    `gaps[i, j]` is how much better arm i is than arm j, given at most once for each pair. Everything follows
    from the one-sided bounds of the true best arm against the others, so only those share alpha. They share
    it equally, since pairs differ in their noise and their seeds. Dunnett's constant assumes one variance,
    so it serves only in screening, for pairs whose variance is that of all the arms.
    """
    # Either of two equal arms could win by luck, so two arms get the level of a two-sided test.
    each = alpha / max(arms - 1, 2)
    # The most by which the row's arm may lead the column's.
    most_AA = np.where(np.eye(arms, dtype=bool), 0.0, math.inf)
    for (i, j), gap in gaps.items():
        screened = gap and len(gap.look.planned) > 1 and gap.seed_df >= 3 * (len(gap.seed_means) - 1)
        tail = dunnett_tail(alpha, arms - 1) if screened else each
        estimate, below, above = (gap.estimate, *_allowances(gap, tail)) if gap else (0, math.inf, math.inf)
        limit = gap.limit if gap and math.isfinite(above) else math.inf
        most_AA[i, j], most_AA[j, i] = min(estimate + above, limit), min(below - estimate, limit)
    could_be_best_A = most_AA.min(axis=1) >= 0
    # Among many equal arms, one often trails far enough by luck. So first some pair must differ beyond doubt.
    strict = alpha / (arms * (arms - 1))
    if not any(
        abs(gap.estimate) > _allowances(gap, strict)[gap.estimate < 0] for gap in gaps.values() if gap
    ):
        could_be_best_A[:] = True
    if not could_be_best_A.any():
        # Pairs on different seeds can beat each other in a circle, which shows that some bound is wrong.
        return np.ones(arms, bool), np.full(arms, math.inf), np.zeros(arms)
    at_least_A = np.where(could_be_best_A, 0.0, -most_AA.min(axis=1))
    return could_be_best_A, most_AA[could_be_best_A].max(axis=0).clip(0), at_least_A


def _allowances(gap: Interval, alpha: float) -> tuple[float, float]:
    """How far the one-sided bounds lie from the estimate. One seed sets none, as it gives no verdict."""
    alpha = gap.look.level(2 * alpha) / 2
    if gap.error is None or gap.df is None or gap.p is None or len(gap.seed_means) < 2:
        return math.inf, math.inf
    if gap.error == 0:  # Every difference is the same, and the p is that of a sign test.
        return gap.slack if gap.p / 2 < alpha else (math.inf, math.inf)
    below, above = gap.allowing_for_skew(ENOUGH_SEEDS).allowances(alpha)
    return below + gap.slack[0], above + gap.slack[1]


@dataclass(frozen=True)
class _Gap:
    """How much better one arm is than another."""

    found: PairedEstimate
    faults: tuple[Fault, ...] = ()
    undoing: tuple[Fault, ...] = ()  # These withhold the ranking only if both arms stay in it.


def _gap_between(
    design: Design,
    scores: Scores,
    replies: Sequence[ReplyCounts],
    target: Target,
    arms: list[str],
    stage: str,
) -> Callable[[int, int], _Gap]:
    sign = -1.0 if target.better == "lower" else 1.0
    moderate = moderation(design, scores, target.tables, [stage], arms)

    @cache
    def gap(i: int, j: int) -> _Gap:
        weights = {(arms[i], stage): sign, (arms[j], stage): -sign}
        found = measure_at_look(design, scores, target.tables, weights, moderate=moderate)
        if found.interval is None:
            return _Gap(found)
        interval = replace(found.interval, look=replace(found.interval.look, early=True))
        question = Question(design, scores, replies, target.tables, weights, (stage,), found)
        doubts = doubts_of(question)
        interval = allowing_for(doubts, interval)
        faults = (*faults_of(question), *opposed_judges(question, target, interval))
        return _Gap(replace(found, interval=interval), faults, undoing(doubts, interval, target.rate))

    return gap


def _contest(
    pairs: dict[_Pair, _Gap], arms: list[str], alive: list[int], alpha: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`compare_with_best` among the arms in `alive`. A pair with a fault rules out neither of its arms.

    An arm whose own scores are faulty, as when its replies have collapsed, can still lose to another.
    """
    could_be_best, at_most = np.zeros(len(arms), bool), np.full(len(arms), math.inf)
    at_least = np.zeros(len(arms))
    if len(alive) == 1:
        could_be_best[alive], at_most[alive] = True, 0.0
        return could_be_best, at_most, at_least
    faulty = {fault.arm for gap in pairs.values() for fault in gap.faults}
    distrusted: set[str | None] = {None}  # A fault that names no arm is the pair's.
    place = {arm: at for at, arm in enumerate(alive)}
    while True:
        usable = {
            (place[i], place[j]): None if any(f.arm in distrusted for f in gap.faults) else gap.found.interval
            for (i, j), gap in pairs.items()
            if i in place and j in place
        }
        could_be_best[alive], at_most[alive], at_least[alive] = compare_with_best(usable, len(alive), alpha)
        stayed_in = faulty.intersection(compress(arms, could_be_best))
        if stayed_in <= distrusted:
            break
        distrusted |= stayed_in
    return could_be_best, at_most, at_least


def _never_scored(design: Design, scores: Scores, target: Target, arm: str, stage: str) -> bool:
    """Whether every run of the arm diverged, or gave no finite score. Such an arm cannot be chosen."""
    cell, seeds = measured_cell((arm, stage)), set(scores.seeds) - set(design.unplanned_seeds(arm))
    if all((arm, seed, cell[1]) in design.diverged for seed in seeds):
        return True
    if any(failure.kind == "error" and failure.label.startswith(f"{arm}/") for failure in design.failures):
        return False  # A run that crashed, or is still going, may yet be the best.
    measured = [table for table in target.tables if cell in table.cells]
    # A judge that fails leaves no score either, but a loss is lost only if it is not finite.
    return any(
        table.info.better.get(table.metric) == "lower"
        and not table.rate
        and np.isnan(table.cells[cell]).all()
        for table in measured
    )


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
    own = [measure(scores, target.tables, {(arm, stage): 1.0}) for arm in arms]
    failed = [arm for arm in arms if _never_scored(design, scores, target, arm, stage)]
    failed = failed if any(found.interval for found in own) else []
    alive = [at for at, arm in enumerate(arms) if arm not in failed]
    # Rounding must not order arms whose scores are equal.
    sign = -1.0 if target.better == "lower" else 1.0
    merits = np.array([float(f"{sign * estimate:.12g}") for estimate in on_equal_seeds(scores, own)])
    order = np.argsort(-merits, kind="stable").tolist()
    between, rivals = _gap_between(design, scores, replies, target, arms, stage), {order[0]}
    # Two arms that are both ruled out need not be compared. With many arms, most pairs are of that sort.
    while True:
        pairs = {pair: between(*pair) for pair in combinations(range(len(arms)), 2) if rivals & {*pair}}
        could_be_best, at_most, at_least = _contest(pairs, arms, alive, alpha)
        if rivals.issuperset(left := [at for at in order if could_be_best[at]]):
            break
        rivals.update(left)
    contenders = [arms[at] for at in left]

    decided = len(left) == 1 or (contrast.margin is not None and at_most.min() <= contrast.margin)
    close = [gap for (i, j), gap in pairs.items() if could_be_best[i] and could_be_best[j] and not decided]
    found_faults = dict.fromkeys(fault for gap in close for fault in (*gap.faults, *gap.undoing))
    faults = tuple(found_faults)[:MOST_FAULTS]
    caveats = _caveats(design, scores, replies, target, stage, dict(zip(arms, own, strict=True)), contenders)
    measured = [gap.found for gap in pairs.values() if gap.found.interval]
    # An arm that `until` dropped early was beaten clearly, however few its seeds.
    replicates = min((len(own[at].replicates) for at in left if own[at].interval), default=0)
    notes = (*contrast.tuning_notes(arms), *_notes(own, measured, failed))
    if design.size:
        notes += (design.size.note(),)
    about, scope_sentence = scope(design, scores, [(arm, stage) for arm in arms], replicates)
    leads = tuple(pairs[min(left[0], at), max(left[0], at)].found.interval for at in left[1:])
    primary = target.headline and name in primary_contrasts(design)
    step = None
    intervals = tuple(lead for lead in leads if lead and not lead.all_zero)
    to_mend = faults
    if unscored := [arms[at] for at in left if not own[at].interval]:
        reason = f"there is no score of {some(unscored)} on {target.eval}"
        to_mend += (Fault(reason, f"Add the missing results of {some(unscored)}, or rank the others alone."),)
    if not decided and (to_mend or len(intervals) == len(leads)):
        seeds, each = min(len(own[at].seeds) for at in left), 2 * alpha / max(len(alive) - 1, 2)
        what = measure_words(target.eval, target.metric, design.label_of(target.eval, target.metric))
        asked = name, f"(arms ranked by {what})", target.eval, tuple(contenders), primary, seeds, intervals
        one_run = any(own[at].one_node for at in left)
        step = step_for(design, OpenQuestion(*asked, contrast.margin, each, to_mend, one_run))
    for at in order:
        interval = own[at].interval
        yield RankedArm(
            name=name,
            eval=target.eval,
            metric=target.metric,
            stage=stage,
            arm=arms[at],
            rank=1 + int((merits > merits[at]).sum()) if interval else None,
            estimate=interval.estimate if interval else None,
            could_be_best=bool(could_be_best[at]),
            trails_at_most=float(at_most[at]) if math.isfinite(at_most[at]) else None,
            seeds=len(own[at].seeds),
            better=target.better,
            rate=target.rate,
            alpha=alpha,
            margin=contrast.margin,
            decided=bool(decided),
            withheld=tuple(fault.message for fault in faults),
            about=about,
            scope=scope_sentence,
            primary=primary,
            provisional=replicates < ENOUGH_SEEDS or bool(caveats),
            caveats=caveats,
            notes=notes,
            next_step=step.sentence if step else "",
            replicates=replicates,
            faults=faults,
            step=step if target.headline else None,
            leads=leads,
            trails_at_least=float(at_least[at]),
        )


def _caveats(
    design: Design,
    scores: Scores,
    replies: Sequence[ReplyCounts],
    target: Target,
    stage: str,
    own: dict[str, PairedEstimate],
    contenders: list[str],
) -> tuple[str, ...]:
    caveats, arms = [], list(own)
    lost = {arm: np.isin(scores.seeds, _lost(design, arm, own[arm])) for arm in contenders}
    if lacking := [a for a in contenders if lost[a].any() and seeds_due(scores, a, arms)[lost[a]].any()]:
        caveats.append(f"some seeds of {some(lacking)} have no results, and may have been the worst")
    caveats += _cut_replies(replies, target, arms, stage)
    caveats += few_items_caveats(own[contenders[0]].items, target.tables)
    if design.interim:
        caveats.append(UNFINISHED)
    return tuple(caveats)


def _lost(design: Design, arm: str, found: PairedEstimate) -> list[int]:
    return [seed for seed in found.lost_seeds if seed not in design.unplanned_seeds(arm)]


def on_equal_seeds(scores: Scores, own: Sequence[PairedEstimate]) -> np.ndarray:
    """Each arm's mean, in which a seed that it lacks is fitted, so that lucky seeds do not set the order."""
    means_SA = np.full((len(scores.seeds), len(own)), np.nan)
    for at, found in enumerate(own):
        if found.interval:
            # Seeds that share a checkpoint or a pretraining are one replicate, but each has its score.
            present = ~np.isin(scores.seeds, found.lost_seeds)
            fewer = len(found.replicates) < present.sum()
            means_SA[present, at] = found.interval.estimate if fewer else found.interval.seed_means
    measured, estimates = ~np.isnan(means_SA).all(axis=0), np.full(len(own), np.nan)
    if measured.any():
        means_SA = means_SA[~np.isnan(means_SA).all(axis=1)][:, measured]
        estimates[measured] = fill_blanks(means_SA[None], ~np.isnan(means_SA))[0].mean(axis=0)
    return estimates


def _cut_replies(replies: Sequence[ReplyCounts], target: Target, arms: list[str], stage: str) -> list[str]:
    whole = {table.info.name for table in target.tables if not table.info.kind_class.scores_opening}
    cells = {measured_cell((arm, stage)) for arm in arms}
    ranked = (cell for cell in replies if cell.eval in whole and (cell.arm, cell.stage) in cells)
    worst = max(ranked, key=lambda cell: cell.cut_share, default=None)
    if worst is None or worst.cut_share < MANY_CUT:
        return []
    return [f"the token limit cut {percent(worst.cut_share)} of the replies of {worst.arm} on {worst.eval}"]


def _notes(
    own: Sequence[PairedEstimate], pairs: Sequence[PairedEstimate], failed: list[str]
) -> Iterator[str]:
    if failed:
        yield f"Every run of {some(failed)} diverged, which rules {'it' if len(failed) == 1 else 'them'} out."
    if any(isinstance(found, UnpairedEstimate) for found in pairs):
        yield "Arms that have different seeds are compared unpaired."
    elif len({found.lost_seeds for found in own if found.interval}) > 1:
        yield (
            "Not all arms have every seed. Each pair is compared on the seeds that it shares, and an arm's "
            "rank allows for how the other arms did on the seeds that it lacks."
        )
    if any(len(found.replicates) == 1 for found in pairs):
        yield "Where two arms have only one replicate, neither can rule the other out."
    if any(found.lost_items for found in pairs):
        yield "The arms do not all have the same items, and each pair is compared on those that it shares."
