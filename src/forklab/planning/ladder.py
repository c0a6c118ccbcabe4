"""Which arms of a ladder must go on, and what each size costs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from forklab.evals.base import evals_of
from forklab.planning.estimate import stage_estimate, study_cost
from forklab.planning.graph import ArmGraph
from forklab.planning.plan import Plan, make_plan
from forklab.study.load import Study
from forklab.study.spec import format_count
from forklab.train.stage import TrainedStage
from forklab.wording import counted, percent, some


def needed_arms(study: Study) -> list[str]:
    """The arms that go on whatever they score: those that a contrast names, and controls that are used."""
    contrasts, evals = study.file.contrasts.values(), evals_of(study.file).values()
    named = {name for contrast in contrasts if not contrast.drops_arms for name in contrast.arms()}
    if any(contrast.with_control() for contrast in contrasts) or any(
        spec.role == "cost" or any(judge.compares for judge in spec.judges().values()) for spec in evals
    ):
        named |= {arm.control for arm in study.arms if arm.control}
    return [arm.name for arm in study.arms if {arm.name, arm.family} & named]


def with_best(study: Study, best_first: Sequence[str]) -> Study:
    """One size of a ladder, with only the arms that go on to it."""
    assert study.rung
    needed, count = needed_arms(study), study.rung.arms or len(best_first)
    if count <= len(needed) and count < len(best_first):
        raise study.document.error(
            ("ladder",),
            f"size {study.rung.name} has room for {counted(count, 'arm')}, and the study's contrasts "
            f"and costs need {some(needed)} there, whatever they score. Raise `arms` above {len(needed)}.",
        )
    names = list(dict.fromkeys([*needed, *best_first]))[:count]
    kept = (arm for arm in study.arms if arm.name in names)
    arms = tuple(arm if arm.control in names else replace(arm, control=None) for arm in kept)
    return replace(study, arms=arms, seed_counts={arm.name: study.seed_counts[arm.name] for arm in arms})


def larger_plans(plan: Plan, fetch: bool = False) -> Iterator[tuple[Plan, Plan]]:
    """For each size to come, its plan with every arm, and with as many arms as go on to it.

    Nobody knows yet which those are, so they are the arms that the store has, and then the dearest.
    """
    names = [arm.name for arm in plan.study.arms]
    for study in plan.study.larger:
        whole = make_plan(study, plan.store, fetch)
        graphs = [graph for graph in whole.arms if graph.arm.name in names]
        graphs.sort(key=lambda graph: (-_stored_stages(whole, graph), -_flops(whole, [graph])))
        chosen = with_best(study, [graph.arm.name for graph in graphs])
        names = [arm.name for arm in chosen.arms]
        yield whole, make_plan(chosen, plan.store)


def _stored_stages(plan: Plan, graph: ArmGraph) -> int:
    return sum(keys[name] in plan.stored for keys in graph.checkpoints.values() for name in graph.stages)


def _flops(plan: Plan, graphs: Sequence[ArmGraph]) -> float:
    """What training these arms costs, whether or not the store has them."""
    by_key = {
        keys[name]: (stage_estimate(plan, own, planned).tokens or 0)
        * planned.stage.flops_per_token(own.base.active_parameters)
        for graph in graphs
        for own in graph.by_base()
        for name, planned in own.stages.items()
        if planned.spec and isinstance(planned.stage, TrainedStage)
        for keys in own.checkpoints.values()
    }
    return sum(by_key.values())


def describe_ladder(plan: Plan, larger: Sequence[tuple[Plan, Plan]]) -> Iterator[str]:
    if not larger:
        return
    yield "\nThat is the first size of the ladder. The sizes cost, up to about:"
    sizes, (whole, last) = [plan, *(chosen for _, chosen in larger)], larger[-1]
    costs = [study_cost(each) for each in sizes]
    for each, cost in zip(sizes, costs, strict=True):
        assert each.study.rung
        facts = [f"{counted(len(each.arms), 'arm')} × {counted(len(each.study.seeds()), 'seed')}"]
        if each.parameters:
            facts.append(f"{format_count(each.parameters)} parameters")
        if each.pending:
            facts.append(f"{format_count(cost.tokens)} tokens and {cost.flops:.2g} FLOPs to train")
        else:
            facts.append("cached")
        if cost.unknown:
            facts.append(f"not counting {some(cost.unknown)}, whose cost is unknown")
        yield f"  size {each.study.rung.name}: {', '.join(facts)}"
    if (all_arms := _flops(whole, whole.arms)) and not any(cost.unknown for cost in costs):
        total = sum(_flops(each, each.arms) for each in sizes)
        share = percent(total / all_arms)
        yield f"The whole ladder takes {total:.2g} FLOPs, or {share} of running every arm at the last size."
    if len(last.arms) < len(whole.arms) and (needed := needed_arms(whole.study)):
        yield f"Always among the arms that go on, since the study compares with them: {some(needed)}."
    if until := last.study.file.until:
        yield f"`until` may take the last size to {until.max_seeds} seeds, which these figures leave out."
