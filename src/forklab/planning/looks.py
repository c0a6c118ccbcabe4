"""The plans of a study's looks, and the time that they took."""

from collections.abc import Iterable
from dataclasses import replace

from forklab.errors import InputError
from forklab.planning.plan import Plan, make_plan
from forklab.planning.search import at_state
from forklab.store.atomic import read_json
from forklab.store.store import Store
from forklab.study.load import Study
from forklab.wording import some


def with_seeds(plan: Plan, counts: dict[str, int]) -> Plan:
    return make_plan(replace(plan.study, seed_counts=counts), plan.store)


def without_diverged(plan: Plan) -> Plan:
    """For a look from outside a run, which knows of a divergence only from the store."""
    failures = {
        key: read_json(plan.store.work(key) / "failure.json") or {}
        for key in plan.nodes
        if key not in plan.stored
    }
    return replace(
        plan, diverged=frozenset(k for k, f in failures.items() if f.get("status") == "non_finite")
    )


def largest_plan(plan: Plan) -> Plan:
    """That of the last look, with every arm and all the shared runs it may get, or of a search."""
    if plan.study.search:
        return make_plan(at_state(plan.study, plan.study.search, outline=True), plan.store)
    study, looks = plan.study, plan.study.file.looks()
    if not looks:
        return plan
    for seeds in (seeds for seeds in looks[:-1] if seeds >= len(plan.study.seeds())):
        study = study.doubled_after(seeds)
    return make_plan(replace(study, seed_counts=dict.fromkeys(study.seed_counts, looks[-1])), plan.store)


def refuse_changed_inputs(earlier: Plan, plan: Plan) -> None:
    """A look holds all the work of the look before it, unless a file or a model has changed meanwhile."""
    measured = (key for cell in earlier.evals.cells for key in (cell.key, *cell.judges.values()))
    if len(plan.study.smaller) > len(earlier.study.smaller):  # The ladder has gone on to a larger size.
        plan = plan.smaller[-1]
    if {*earlier.stages, *measured} <= plan.nodes.keys():
        return
    files = {path for path, _ in earlier.files.items() ^ plan.files.items()}
    others = [name for name, digest in earlier.hashes.items() if plan.hashes.get(name, digest) != digest]
    raise InputError(
        f"The study's input changed while it ran: {some(sorted(files) or others or ['a file'])}. Its "
        "finished seeds read the earlier version, so no seed is added. Undo the change and run again to go "
        "on from them, or run again as it is to compute every seed with the change."
    )


def finished_seeds(plan: Plan) -> dict[str, int]:
    """For each arm, how many of its first seeds are trained and measured, or have diverged."""
    counts, lost = dict(plan.study.seed_counts), without_diverged(plan).lost
    needed = [(cell.arm, cell.seed, (cell.key, *cell.judges.values())) for cell in plan.evals.cells]
    needed += [
        (graph.arm.name, seed, tuple(keys[name] for name, planned in graph.stages.items() if planned.spec))
        for graph in plan.arms
        for seed, keys in graph.checkpoints.items()
    ]
    order = {arm: {seed: at for at, seed in enumerate(plan.study.seeds(arm))} for arm in counts}
    for arm, seed, keys in needed:
        if order[arm][seed] < counts[arm] and not all(key in lost or plan.store.find(key) for key in keys):
            counts[arm] = order[arm][seed]
    return counts


def minutes_until(plan: Plan, study: Study) -> float:
    """The time that the plan's nodes took, plus that of further seeds at the same pace.

    It comes from the store's records and not from a clock, so a warm store stops where a cold one did.
    """
    seeds_of: dict[str, set[int]] = {}
    for graph in plan.arms:
        for seed, keys in graph.checkpoints.items():
            for key in keys.values():
                seeds_of.setdefault(key, set()).add(seed)
    for cell in plan.evals.cells:
        for key in (cell.key, *cell.judges.values()):
            seeds_of.setdefault(key, set()).add(cell.seed)
    # A stage with several shared runs gets more of them only if they are doubled.
    most = len(plan.study.seeds()) - 1 if study.doublings != plan.study.doublings else 1
    repeated = _busy_seconds(plan.store, (key for key, seeds in seeds_of.items() if len(seeds) <= most))
    growth = sum(study.seed_counts.values()) / sum(plan.study.seed_counts.values()) - 1
    return (_busy_seconds(plan.store, plan.nodes) + growth * repeated) / 60


def _busy_seconds(store: Store, keys: Iterable[str]) -> float:
    """The time in which at least one of these nodes was running."""
    total, latest = 0.0, 0.0
    for began, ended, *_ in sorted(filter(None, (store.recall(("ran", key)) for key in keys))):
        total, latest = total + max(0.0, ended - max(began, latest)), max(latest, ended)
    return total
