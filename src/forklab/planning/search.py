"""The plans of a search: of its rounds, of all that it may cost, and of reading its sources first."""

from dataclasses import replace

from forklab.nodes.data.tokens import DataResult
from forklab.nodes.node import result_of
from forklab.planning.plan import Plan, make_plan
from forklab.store.store import Store
from forklab.study.load import Study
from forklab.study.mix_arms import mix_arm, search_arms
from forklab.study.mixes import SearchState, Shares
from forklab.study.stages import Phase, SourceSize
from forklab.wording import percent, some

_TRACE = 1e-9  # A share that leaves a budget as it is.


def at_state(study: Study, state: SearchState, outline: bool = False) -> Study:
    arms, counts = search_arms(study.file, study.arms[0], state, outline)
    return replace(study, arms=arms, seed_counts=counts, search=state)


def sizing_plan(study: Study, store: Store, fetch: bool = False) -> Plan:
    """It only tokenizes each source, as far as a stage that read nothing else would."""
    assert study.file.search and study.search
    stage, control = study.file.search.stage, study.arms[0]
    arms = (control, *(mix_arm(control, f"only-{name}", stage, {name: 1}) for name in study.search.sources))
    plan = make_plan(replace(study, arms=arms, seed_counts={arm.name: 1 for arm in arms}), store, fetch)
    return replace(
        plan, only=frozenset(key for arm in plan.arms[1:] for key in arm.stages[stage].data.values())
    )


def upper_shares(sizing: Plan) -> Shares | None:
    """The largest share at which each source stays within `max_passes`. None if a source is still unread."""
    search, sizes = sizing.study.file.search, {}
    assert search and sizing.study.search
    for graph in sizing.arms[1:]:
        planned = graph.stages[search.stage]
        for name in planned.stage.sources():
            source = graph.source(planned, name)
            sizes[name] = SourceSize(source, None, None, None)
            if name in planned.data:
                if (read := result_of(sizing.store.find(planned.data[name]), DataResult)) is None:
                    return None
                sizes[name] = SourceSize(source, read["rows"], read["tokens"], read["tokens"] / read["rows"])
    # A budget in tokens takes the most rows when all are from the source with the shortest ones.
    stage, most = sizing.arms[0].stages[search.stage].stage, dict.fromkeys(sizes, 0.0)
    for only in sizes:
        mix = Phase(data=dict.fromkeys(sizes, _TRACE) | {only: 1})
        for name, passes in stage.model_copy(update={"data": (mix,)}).estimate(sizes).passes.items():
            most[name] = max(most[name], passes / mix.weights[name])
    upper = {name: round(search.max_passes / max(most[name], search.max_passes), 7) for name in sizes}
    if sum(upper.values()) <= 1.01:
        limits = some(f"{name} {percent(share)}" for name, share in upper.items())
        raise sizing.study.document.error(
            ("search", "max_passes"),
            f"at {search.max_passes:g} passes, the sources can fill only {percent(sum(upper.values()))} of "
            f"'{search.stage}' ({limits}), which leaves no mix to choose. Raise this, or shorten the stage.",
        )
    return tuple(upper[name] for name in sizing.study.search.sources)
