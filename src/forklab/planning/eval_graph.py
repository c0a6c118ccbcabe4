"""The nodes that measure a study: items, evals, judges and overlap scans."""

from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from forklab.nodes.node import make_node
from forklab.planning.graph import ArmGraph, Graph, dump
from forklab.study.arms import BASE
from forklab.study.evals import AnyEval, RefusalEval
from forklab.study.references import PARENT, measured_stages
from forklab.study.schema import Recipe

# These shape the items alone. The others shape the measurement, and the items too, to be safe.
_ITEMS_ONLY = ("data", "cluster", "group")
_MEASUREMENT_ONLY = ("judge", "max_new_tokens", "temperature", "seq_len")


@dataclass(frozen=True)
class EvalCell:
    arm: str
    seed: int
    stage: str  # a stage's name, `base`, or STAGE@STEP
    eval: str
    key: str
    judges: dict[str, str] = field(default_factory=dict)  # the ending of its metrics' names -> key


@dataclass(frozen=True)
class EvalGraph:
    items: dict[str, str]  # eval name -> key
    cells: list[EvalCell]
    checks: list[str]
    overlaps: list[str]


@dataclass(frozen=True)
class _Measure:
    """One eval, which all arms, seeds and stages have in common."""

    name: str
    spec: AnyEval
    items: str
    identity: dict[str, Any]
    dumped: dict[str, Any]
    judges: dict[str, tuple[dict[str, Any], dict[str, Any]]]  # ending -> identity, spec


def add_evals(graph: Graph, arms: list[ArmGraph]) -> EvalGraph:
    measures = [_measure(graph, name, spec) for name, spec in graph.study.file.evals.items()]
    cells, checks = [], dict[str, None]()
    for common in measures:
        for arm in arms:
            own = arm.arm.recipe if common.spec.follows_arms else None
            measure = _measure(graph, common.name, common.spec, own) if own else common
            if measure.spec.generates():
                checks[_check(graph, measure, arm)] = None
            for seed in graph.study.file.seeds:
                cells += [
                    _cell(graph, measure, arm, seed, *point) for point in _points(graph, measure, arm, seed)
                ]
    items = {measure.name: measure.items for measure in measures}
    scans = _overlaps(graph, items) if graph.study.file.decontaminate and items else []
    return EvalGraph(items, cells, list(checks), scans)


def _measure(graph: Graph, name: str, spec: AnyEval, recipe: Recipe | None = None) -> _Measure:
    resolver, file = graph.resolver, graph.study.file
    sources = [resolver.source(source, (recipe or file).data[source]) for source in spec.sources()]
    with resolver.blaming("evals", name):
        for_items: dict[str, Any] = {
            "settings": resolver.identity(spec, ("data", *_MEASUREMENT_ONLY)),
            "data": [s.id for s in sources],
        }
        for_items |= {f"version of {library}": _version(library) for library in spec.libraries}
        settings = resolver.identity(spec, (*_ITEMS_ONLY, "judge"))
        judges = {}
        for ending, judge in spec.judges().items() if isinstance(spec, RefusalEval) else ():
            pinned = resolver.local_model(judge)
            located = {"model": pinned.location, "revision": pinned.revision} if pinned else {}
            judges[ending] = resolver.identity(judge), dump(judge) | located
    dumped = {key: value for key, value in dump(spec).items() if key != "judge"}
    items_spec = {"name": name, "eval": dumped, "sources": [asdict(source) for source in sources]}
    items = graph.add(make_node("items", f"items of {name}", for_items, items_spec))
    identity = {"settings": settings, "items": items, "bf16": file.precision == "bf16"}
    return _Measure(name, spec, items, identity, dumped, judges)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # a plan needs no extra; the run says how to install it
        return None


def _points(graph: Graph, measure: _Measure, arm: ArmGraph, seed: int) -> list[tuple[str, str, str]]:
    """Where an eval runs: the name in the results, the checkpoint, and the checkpoint before its stage."""
    points = []
    for stage in measured_stages(graph.study.file, measure.name):
        key = arm.checkpoints[seed][stage]
        parent = key if stage == BASE else arm.parents[seed][stage]
        if stage in measure.spec.every and not arm.steps[stage].stage.skip:
            steps = arm.steps[stage].steps
            if steps is None:
                place = ("evals", measure.name, "every")
                raise graph.resolver.error(place, f"'{stage}' needs its length in steps or tokens for this.")
            during = range(0, steps, measure.spec.every[stage])
            points += [(f"{stage}@{step}", graph.snapshot(key, step, steps), parent) for step in during]
        points.append((stage, key, parent))
    return points


def _cell(
    graph: Graph, measure: _Measure, arm: ArmGraph, seed: int, stage: str, model: str, parent: str
) -> EvalCell:
    label = f"{arm.arm.name}/seed {seed}/{stage}: {measure.name}"
    references = {n: parent if n == PARENT else arm.checkpoints[seed][n] for n in measure.spec.references()}
    own_seed = seed if measure.spec.is_random() else 0
    identity = measure.identity | {"model": model, "references": list(references.values()), "seed": own_seed}
    spec = {
        "eval": measure.dumped,
        "made_by": graph.nodes[model].spec.get("stage"),
        "parent": graph.nodes[model].inputs.get("parent"),
        "seed": own_seed,
        "precision": "bf16" if identity["bf16"] else "fp32",
        "trust_remote_code": arm.arm.recipe.base.trust_remote_code,
    }
    inputs = {"model": model, "items": measure.items} | {
        f"reference:{n}": key for n, key in references.items()
    }
    key = graph.add(make_node("eval", label, identity, spec, inputs))
    judges = {
        ending: graph.add(
            make_node(
                "judge",
                f"{label}, judged by {judge['kind']}",
                {"replies": key, "judge": judge_identity},
                {"judge": judge},
                {"replies": key, "items": measure.items},
            )
        )
        for ending, (judge_identity, judge) in measure.judges.items()
    }
    return EvalCell(arm.arm.name, seed, stage, measure.name, key, judges)


def _check(graph: Graph, measure: _Measure, arm: ArmGraph) -> str:
    """That every prompt renders, and leaves room for its reply."""
    inputs = {"items": measure.items, "tokenizer": arm.origin.tokenizer}
    limits = {"context": arm.origin.context, "max_new_tokens": measure.dumped["max_new_tokens"]}
    spec = limits | {"name": measure.name, "trust_remote_code": arm.arm.recipe.base.trust_remote_code}
    return graph.add(make_node("check", f"prompts of {measure.name}", inputs | limits, spec, inputs))


def _overlaps(graph: Graph, items: dict[str, str]) -> list[str]:
    """One scan of each training source, for the items of all evals together."""
    keys, wanted = dict[str, None](), sorted(set(items.values()))
    for data_key, source in graph.data_sources.items():
        # A stream has no end of its own: scan as much of it as was taken for training.
        extent = {"data": data_key} if "take_tokens" in graph.nodes[data_key].spec["view"] else {}
        identity = {"source": source.id, "items": wanted} | extent
        inputs = {f"items:{key}": key for key in wanted} | extent
        keys[
            graph.add(
                make_node(
                    "overlap", f"overlap with {source.name}", identity, {"source": asdict(source)}, inputs
                )
            )
        ] = None
    return list(keys)
