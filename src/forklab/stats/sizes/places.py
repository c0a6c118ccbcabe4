"""Each arm's place at each size, how well the sizes agree, and which arms are worth a larger size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from forklab.stats.alarms.alarm import Alarm, Evidence, raise_alarms
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.ranking import on_equal_seeds
from forklab.stats.contrasts.targets import Target, set_aside, targets_of
from forklab.stats.faults import Question, faults_of
from forklab.stats.indexing import index_scores
from forklab.stats.records import Records
from forklab.stats.replies import reply_counts
from forklab.stats.scores import Scores, measure
from forklab.stats.terms import cell_weights
from forklab.study.contrasts import parse_point
from forklab.study.evals import Direction
from forklab.wording import amount, some


@dataclass(frozen=True)
class ArmPlace:
    size: str
    arm: str
    rank: int  # Equal estimates share a rank.
    estimate: float  # The arm's score or, across an update, its erosion.
    seeds: int


@dataclass(frozen=True)
class SizeAgreement:
    size: str
    against: str
    pairs: float | None  # The share of pairs of arms in the same order. None if the sizes share no pair.
    arms: int


@dataclass(frozen=True)
class Sizes:
    leaders: dict[str, str]  # By size, smallest first.
    agreement: tuple[SizeAgreement, ...]  # Each smaller size against the largest.
    promote: tuple[str, ...]  # Best first.
    places: tuple[ArmPlace, ...]
    eval: str
    metric: str
    stages: tuple[str, ...]
    rate: bool
    better: Direction | None  # If this is unknown, the highest score comes first.
    alarms: tuple[Alarm, ...] = field(default=(), metadata={"json": False})

    def at(self, size: str) -> list[ArmPlace]:
        return [place for place in self.places if place.size == size]


@dataclass(frozen=True)
class _Goal:
    """What the arms of one size are ordered by: the first headline of the primary contrast."""

    records: Records
    scores: Scores
    target: Target
    stages: tuple[str, ...]


def promoted(best_first: Sequence[str]) -> tuple[str, ...]:
    """The better half, as in successive halving. A test would drop too many, since sizes differ in truth."""
    return tuple(best_first[: max(2, len(best_first) // 2)])


def places_at(records: Records) -> list[ArmPlace]:
    """The arms that have a score at this size, best first."""
    goal = _goal(records, index_scores(records))
    return _places(goal) if goal else []


def _goal(records: Records, scores: Scores) -> _Goal | None:
    design, size = records.design, records.design.size
    if size is None or not design.contrasts:
        return None
    contrast = contrasts_of(design)[primary_contrasts(design)[0]]
    scores = set_aside(scores, size.split_evals, choosing=not size.last)
    target = next(target for target in targets_of(design, scores, contrast) if target.headline)
    return _Goal(records, scores, target, contrast.stages())


def _places(goal: _Goal) -> list[ArmPlace]:
    design, stages = goal.records.design, goal.stages
    assert design.size
    own = {
        arm.name: found
        for arm in design.arms
        if (found := measure(goal.scores, goal.target.tables, cell_weights(arm.name, None, stages))).interval
    }
    # An erosion is before minus after, so its better side is the opposite of the score's.
    sign = (-1 if goal.target.better == "lower" else 1) * (-1 if len(stages) == 2 else 1)
    diverged = [arm for arm, _, stage in design.diverged if stage == parse_point(stages[-1]).stage]
    # An arm with runs that diverged comes after every arm with fewer. Rounding must not order equal scores.
    merits = {
        arm: (-diverged.count(arm), float(f"{sign * estimate:.12g}"))
        for arm, estimate in zip(own, on_equal_seeds(goal.scores, list(own.values())), strict=True)
    }
    places = [
        ArmPlace(design.size.name, arm, rank, found.interval.estimate, len(found.seeds))
        for arm, found in own.items()
        if found.interval
        for rank in [1 + sum(other > merits[arm] for other in merits.values())]
    ]
    return sorted(places, key=lambda place: place.rank)


def sizes_of(records: Records, scores: Scores) -> Sizes | None:
    """None unless the records are those of a ladder, or of a table with sizes."""
    indexed = [*((each, index_scores(each)) for each in records.smaller), (records, scores)]
    goals = [goal for each in indexed if (goal := _goal(*each))]
    by_size = [places for goal in goals if (places := _places(goal))]
    if not by_size:
        return None
    last, target = by_size[-1], goals[-1].target
    alarms = [*_leader_changes(by_size, target.rate), *_faults_below(goals[:-1])]
    return Sizes(
        leaders={places[0].size: places[0].arm for places in by_size},
        agreement=tuple(_agreement(places, last) for places in by_size[:-1]),
        promote=promoted([place.arm for place in last]),
        places=tuple(place for places in by_size for place in places),
        eval=target.eval,
        metric=target.metric,
        stages=goals[-1].stages,
        rate=target.rate,
        better=target.better,
        alarms=tuple(alarms),
    )


def _agreement(places: Sequence[ArmPlace], last: Sequence[ArmPlace]) -> SizeAgreement:
    then, now = ({place.arm: place.rank for place in each} for each in (places, last))
    common = [arm for arm in now if arm in then]
    same = [np.sign(then[a] - then[b]) == np.sign(now[a] - now[b]) for a, b in combinations(common, 2)]
    return SizeAgreement(places[0].size, last[0].size, float(np.mean(same)) if same else None, len(common))


def _leader_changes(by_size: Sequence[Sequence[ArmPlace]], rate: bool) -> Iterator[Alarm]:
    leader, now = by_size[-1][0], {place.arm: place for place in by_size[-1]}
    others = [
        places[0]
        for places in by_size[:-1]
        if not any(place.rank == 1 and place.arm in now and now[place.arm].rank == 1 for place in places)
    ]
    if not others:
        return
    latest = others[-1]
    finding = f"The leader changes with size: {latest.arm} led at size {latest.size}"
    if fallen := now.get(latest.arm):
        gap = amount(abs(fallen.estimate - leader.estimate), rate)
        finding += f", but at size {leader.size} it is in place {fallen.rank} of {len(now)}"
        finding += f", {gap} behind {leader.arm}."
    else:
        finding += f", and {leader.arm} leads at size {leader.size}."
    if len(others) > 1:
        finding += f" Before that: {some(f'{place.arm} at size {place.size}' for place in others[-2::-1])}."
    advice = (
        "Noise alone can swap close arms. If these are not close, an arm that was dropped may be the best, "
        "and a larger size may have another leader. Promote more arms, or start at a larger size."
    )
    yield Alarm("leader_changes", finding, advice)


def _faults_below(goals: Sequence[_Goal]) -> Iterator[Alarm]:
    """The alarms of the smaller sizes, each kind once, for the largest size that has it."""
    alarms: dict[str, Alarm] = {}
    for goal in goals:
        design, replies, places = goal.records.design, reply_counts(goal.records), _places(goal)
        assert design.size
        found = raise_alarms(Evidence(design, goal.scores, (), replies))
        if len(places) > 1:
            weights = cell_weights(places[0].arm, places[1].arm, goal.stages)
            lead = measure(goal.scores, goal.target.tables, weights)
            finished = replace(design, size=None)  # Being a smaller size is no fault here.
            asked = Question(finished, goal.scores, replies, goal.target.tables, weights, goal.stages, lead)
            found += [
                Alarm("doubtful_places", f"The order of the arms is in doubt, since {f.reason}.", f.advice)
                for f in faults_of(asked)[:1]
            ]
        for alarm in (alarm for alarm in found if alarm.kind != "few_seeds"):  # It is about verdicts.
            alarms[alarm.kind] = replace(alarm, finding=f"Size {design.size.name}: {alarm.finding}")
    yield from alarms.values()
