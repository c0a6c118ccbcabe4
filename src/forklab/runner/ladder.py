"""Climbing a ladder: the arms that go on from one size to the next."""

from dataclasses import replace

from forklab.planning.ladder import with_best
from forklab.planning.plan import Plan
from forklab.stats.records import Records
from forklab.stats.sizes.places import places_at
from forklab.study.ladder import drops_arms
from forklab.study.load import Study
from forklab.wording import some


def next_size(plan: Plan, records: Records) -> Study | None:
    """The study at the next size. It depends on the store alone, so a killed run promotes the same arms.

    None if a node failed, since an arm must not be dropped for a crash, or if no arm has a score.
    """
    study, (following, *larger) = plan.study, plan.study.larger
    if any(failure.kind == "error" for failure in records.design.failures):
        return None
    order = [place.arm for place in places_at(records)]
    if not order and drops_arms(study.file):
        return None
    order = list(dict.fromkeys([*order, *(arm.name for arm in study.arms)]))
    done = replace(study, smaller=())
    return replace(with_best(following, order), smaller=(*study.smaller, done), larger=tuple(larger))


def promotion_notice(study: Study) -> str:
    assert study.rung
    return f"Going on to size {study.rung.name} with {some((arm.name for arm in study.arms), 12)}."
