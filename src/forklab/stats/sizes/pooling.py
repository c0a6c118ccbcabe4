"""One answer across a grid of sizes or budgets: the mean effect, its sign at each size, and its trend."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import special

from forklab.stats.comparisons import measure_term, primary_contrasts
from forklab.stats.contrasts.base import BaseContrast, Comparison, contrasts_of
from forklab.stats.contrasts.kinds import DifferenceContrast
from forklab.stats.contrasts.ranking import RankingContrast
from forklab.stats.contrasts.targets import scored_part, targets_of
from forklab.stats.contrasts.unpaired import are_unpaired
from forklab.stats.faults import Fault
from forklab.stats.indexing import index_scores
from forklab.stats.lineage import arm_named
from forklab.stats.records import ArmInfo, Design, Records
from forklab.stats.replicates import nodes_of, places_to
from forklab.stats.replies import ReplyCounts
from forklab.stats.scores import Scores
from forklab.stats.sizes.axes import SizeAxis, as_sweep, lines_along, size_axes
from forklab.stats.terms import Axis, Term, add_up, by_family, cell_weights, slope_weights
from forklab.stats.verdicts import ContrastResult, decide

# Smaller grids are won outright too often by luck that follows the seed. benchmarks/ladder.py has the rates.
_LEAST_SEEDS, _LEAST_RUNS = 3, 18
_SEED_EFFECT = 0.01  # The level of the F test for an effect that a seed has at all points.
_Measure = Callable[[Term], ContrastResult]


@dataclass(frozen=True)
class Multiple:
    """How many times its own budget the control needs to score as the arm does at one point."""

    point: str
    unit: str
    times: float


@dataclass(frozen=True)
class GridEffect:
    """One family of arms against another, on one eval. The rows' `arm` and `against` are the families."""

    pooled: ContrastResult  # The mean over all points of the sweep.
    sizes: dict[str, ContrastResult]  # By size, smallest first: the mean over the other factors.
    trends: tuple[ContrastResult, ...]
    multiples: tuple[Multiple, ...]
    points: int
    runs: int  # Pairs of runs of the arm and its opponent, over all points. 0 if they are unpaired.
    agreeing: int  # The pairs of runs that have the pooled effect's sign.
    contrast: Comparison = field(repr=False, metadata={"json": False})
    by_runs: ContrastResult = field(repr=False, metadata={"json": False})  # See `_counting_runs`.

    @property
    def reversed_at(self) -> list[str]:
        """The sizes whose estimate does not have the pooled effect's sign."""
        pooled = self.pooled.estimate or 0
        return [size for size, row in self.sizes.items() if (row.estimate or 0) * pooled <= 0]


def grid_effects(
    records: Records, design: Design, scores: Scores, replies: Sequence[ReplyCounts]
) -> list[GridEffect]:
    """`design` is the records' after tuning. A ladder has no such effect, since only its last size counts."""
    if records.smaller and (swept := as_sweep(records)):
        design, scores = swept.design, index_scores(swept)
    elif design.size:
        return []
    primary, effects = primary_contrasts(design), dict[tuple[object, ...], GridEffect]()
    for name, declared in sorted(contrasts_of(design).items(), key=lambda entry: entry[0] not in primary):
        for contrast, members in _questions(design, declared):
            scoring = scored_part(design, scores, declared)
            axes = list(size_axes(design, [against for _, against in members], contrast.stages()[-1]))
            targets = [target for target in targets_of(*scoring, contrast) if target.headline and axes]
            for target in targets:
                asked = (*(arm.family for arm in members[0]), target.eval, target.metric, contrast.stages())
                if asked not in effects:
                    measure = partial(
                        measure_term, *scoring, replies, name, contrast, target, name in primary
                    )
                    effects[asked] = _effect(*scoring, contrast, members, axes, measure)
    return _decided([effect for effect in effects.values() if effect.pooled.estimate is not None])


def _questions(
    design: Design, contrast: BaseContrast
) -> Iterator[tuple[Comparison, list[tuple[ArmInfo, ArmInfo]]]]:
    """For each family that the contrast compares along a sweep: its arm and its opponent at each point."""
    pairs = contrast.pairs(design) if any(arm.factors for arm in design.arms) else []
    if isinstance(contrast, RankingContrast):  # A ranking of all points would only say that larger is better.
        asked: BaseContrast = DifferenceContrast(**contrast.model_dump(exclude={"kind", "tune"}))
        pairs = [(arm, arm.control) for arm, _ in pairs]
    else:
        asked = contrast
    if not isinstance(asked, Comparison) or asked.factors() or asked.tests_equivalence:
        return
    candidates = {arm.name: arm for arm in contrast.candidates(design)}
    for family in by_family([pair for pair in pairs if pair[1] in candidates]).values():
        members = [(arm, candidates[str(against)]) for arm, against in family]
        if len({against.name for _, against in members}) == len(members) > 1:
            yield asked, members


def _effect(
    design: Design,
    scores: Scores,
    contrast: Comparison,
    members: Sequence[tuple[ArmInfo, ArmInfo]],
    axes: Sequence[SizeAxis],
    measure: _Measure,
) -> GridEffect:
    family, opponent = (arm.family for arm in members[0])
    opponents = [against for _, against in members]
    parts = [cell_weights(arm.name, against.name, contrast.stages()) for arm, against in members]
    points = [measure(Term(a.name, b.name, part)) for (a, b), part in zip(members, parts, strict=True)]

    def mean_of(places: Sequence[int]) -> ContrastResult:
        weights = add_up([parts[at] for at in places], [1 / len(places)] * len(places))
        row = measure(Term(family, None, weights)) if len(places) > 1 else points[places[0]]
        return _as_mean(replace(row, arm=family, against=opponent), [points[at] for at in places])

    pooled, by_size = mean_of(range(len(points))), dict[str, list[int]]()
    for at in sorted(range(len(points)), key=lambda at: [axis.values[opponents[at].name] for axis in axes]):
        by_size.setdefault(_point_name(opponents[at], [axis.factor for axis in axes]), []).append(at)
    trends, multiples = [], list[Multiple]()
    for axis in axes:
        per = f"per tenfold {axis.unit}"
        per += f" (along {axis.factor})" if sum(each.unit == axis.unit for each in axes) > 1 else ""
        positions = Axis(np.log10([axis.values[arm.name] for arm in opponents]), per, ())
        row = measure(
            Term(family, None, add_up(parts, slope_weights(opponents, [axis.factor], [positions])), per)
        )
        trends.append(replace(row, against=opponent, faults=(*pooled.faults, *row.faults), margin=None))
        # A model's size is no budget that more training could stand in for.
        if len(contrast.stages()) == 1 and axis.unit != "parameters" and not trends[-1].faults:
            multiples += _multiples(
                dict(zip((arm.name for arm in opponents), points, strict=True)), opponents, axis
            )
    paired = not any(are_unpaired(scores, arm.name, against.name) for arm, against in members)
    runs = [mean for row in points if row.interval and paired for mean in row.interval.seed_means]
    agreeing = sum(mean * (pooled.estimate or 0) > 0 for mean in runs)
    outright = agreeing == len(runs) > 0 and _trained_apart(design, scores, members, contrast.stages()[-1])
    by_runs = _counting_runs(pooled, points) if outright else pooled
    sizes = {size: mean_of(places) for size, places in by_size.items()}
    return GridEffect(
        pooled, sizes, tuple(trends), tuple(multiples), len(points), len(runs), agreeing, contrast, by_runs
    )


def _point_name(arm: ArmInfo, factors: Sequence[str]) -> str:
    return ", ".join(f"{factor} {arm.factors[factor]}" for factor in factors)


def _as_mean(row: ContrastResult, points: Sequence[ContrastResult]) -> ContrastResult:
    """A mean of comparisons has their faults and their scope. That two sizes differ is no fault in it."""
    if row.estimate is None:
        return row
    least = next((point for point in points if point.about == "checkpoints"), points[0])
    return replace(
        row,
        faults=tuple(dict.fromkeys(fault for point in points for fault in _withholding(point))),
        about=least.about,
        scope=least.scope,
        good_sign=points[0].good_sign,
        arm_label=points[0].arm_label,
        against_control=False,  # The opponent goes by its family's name.
        arm_value=fmean(point.arm_value or 0 for point in points),
        against_value=fmean(point.against_value or 0 for point in points),
    )


def _withholding(row: ContrastResult) -> tuple[Fault, ...]:
    return decide([row])[0].faults


def _trained_apart(
    design: Design, scores: Scores, members: Sequence[tuple[ArmInfo, ArmInfo]], stage: str
) -> bool:
    """Whether no two points have in common a run that sets their arm apart from its opponent."""

    def runs(arm: ArmInfo) -> set[str]:
        places = places_to(arm_named(design, arm.name), stage)
        return {key for place in places for key in nodes_of(scores, arm.name, place).values()}

    own = [runs(arm) ^ runs(against) for arm, against in members]
    return all(first.isdisjoint(second) for first, second in combinations(own, 2))


def _counting_runs(pooled: ContrastResult, points: Sequence[ContrastResult]) -> ContrastResult:
    """For an arm that wins every pair of runs: the interval with the degrees of freedom of all the runs.

    The points of one seed read the same rows, so a seed is otherwise one replicate, however many points it
    has. It stays one if the runs show any effect that a seed has at all its points.
    """
    interval, seeds = pooled.interval, pooled.replicates
    whole = [row.interval.seed_means for row in points if row.interval and row.replicates == seeds]
    if not (interval and interval.error) or len(whole) < len(points) or interval.look.planned:
        return pooled
    if seeds < _LEAST_SEEDS or seeds * len(points) < _LEAST_RUNS:
        return pooled
    runs_PS = np.array(whole) - np.mean(whole, axis=1, keepdims=True)
    residual_df = (seeds - 1) * (len(points) - 1)
    if_independent = float(((runs_PS - runs_PS.mean(axis=0)) ** 2).sum()) / residual_df / runs_PS.size
    if interval.seed_variance >= if_independent * special.fdtri(seeds - 1, residual_df, 1 - _SEED_EFFECT):
        return pooled
    counted = interval.with_seed_variance(
        max(interval.seed_variance, if_independent), residual_df + seeds - 1
    )
    note = (
        "Every pair of runs agrees and the seeds show no effect of their own, so each pair counts as a run."
    )
    return replace(pooled, interval=counted, p=counted.p, notes=(*pooled.notes, note))


def _multiples(
    rows: dict[str, ContrastResult], opponents: Sequence[ArmInfo], axis: SizeAxis
) -> Iterator[Multiple]:
    """Reads the arm's scores off the control's curve, if that improves at every step and reaches them."""
    for line in lines_along(opponents, axis.factor):
        line.sort(key=lambda arm: axis.values[arm.name])
        own = [rows[arm.name] for arm in line]
        if any(row.against_value is None for row in own):
            continue
        logs = np.log([axis.values[arm.name] for arm in line])
        curve = np.array([row.good_sign * (row.against_value or 0) for row in own])
        for arm, row, log in zip(line, own, logs, strict=True) if (np.diff(curve) > 0).all() else ():
            if curve[0] <= (score := row.good_sign * (row.arm_value or 0)) <= curve[-1]:
                times = float(np.exp(np.interp(score, curve, logs) - log))
                yield Multiple(_point_name(arm, list(arm.factors)), axis.unit, times)


def _decided(effects: Sequence[GridEffect]) -> list[GridEffect]:
    """The pooled effects, the effects at each size and the trends are adjusted as three sets of tests."""
    by_seeds = zip(effects, decide([effect.pooled for effect in effects]), strict=True)
    # The interval over seeds holds whatever they share, so it stays wherever it gives a verdict.
    pooled = decide(
        [each.by_runs if row.verdict == "inconclusive" else each.pooled for each, row in by_seeds]
    )
    sizes = iter(decide([row for effect in effects for row in effect.sizes.values()]))
    trends = iter(decide([row for effect in effects for row in effect.trends]))
    return [
        replace(
            effect,
            pooled=row,
            sizes={size: next(sizes) for size in effect.sizes},
            trends=tuple(next(trends) for _ in effect.trends),
            multiples=effect.multiples if row.verdict in ("higher", "lower") else (),
        )
        for effect, row in zip(effects, pooled, strict=True)
    ]
