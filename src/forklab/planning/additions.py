"""What a finished graph gains that changes no key: bf16 checks and workloads."""

from dataclasses import replace

from forklab.evals.base import evals_of
from forklab.nodes.compilation import Workload, on_gpu
from forklab.nodes.data.tokens import source_size
from forklab.nodes.precision import PrecisionSpec
from forklab.nodes.stage import StageSpec
from forklab.planning.eval_graph import EvalGraph
from forklab.planning.graph import ArmGraph, Graph
from forklab.store.store import Store
from forklab.study.arms import BASE


def add_precision_checks(graph: Graph, arms: list[ArmGraph], evals: EvalGraph, store: Store) -> None:
    """Adds one check of bf16 for each base. Every stage reads all the checks, so all choose one precision.

    The checks are inputs of the stages but not in their keys, since the outcome of `auto` is placement.
    """
    if graph.study.file.precision == "fp32":
        return
    checks: dict[str, str] = {}
    for arm in (own for each in arms for own in each.by_base()):
        base, model = next(iter(arm.checkpoints.values()))[BASE], arm.arm.recipe.base
        if base not in checks:
            data = [key for planned in arm.stages.values() for key in planned.data.values()]
            inputs = {"base": base} | ({"data": data[0]} if data else {})
            spec = PrecisionSpec(model.describe(), model.trust_remote_code)
            checks[base] = graph.add(f"bf16 check of {model.describe()}", inputs, spec, inputs)
    inputs = {f"precision:{key}": key for key in checks.values()}
    readers = {
        key
        for key, node in graph.nodes.items()
        if isinstance(node.spec, StageSpec) and node.spec.stage.trained
    }
    # The check takes a gradient, which a study that only measures may have no room for.
    if readers and graph.study.file.precision == "auto":
        readers |= _evals_that_may_use_bf16(graph, evals, store)
    for key in readers:
        graph.nodes[key] = replace(graph.nodes[key], inputs=graph.nodes[key].inputs | inputs)


def _evals_that_may_use_bf16(graph: Graph, evals: EvalGraph, store: Store) -> set[str]:
    """An eval that has results in fp32 stays in it, so that later seeds and arms compare with them."""

    def ran_in_fp32(key: str) -> bool:
        manifest = store.manifest(key)
        return manifest is not None and manifest.result.get("placement", {}).get("precision") == "fp32"

    allowed, kept = set[str](), set[str]()
    for name, settings in evals_of(graph.study.file).items():
        keys = {cell.key for cell in evals.cells if cell.eval == name}
        (allowed if settings.allows_bf16() and not any(map(ran_in_fp32, keys)) else kept).update(keys)
    return allowed - kept


def add_workloads(graph: Graph, arms: list[ArmGraph], store: Store) -> None:
    """Gives all nodes of a stage the same workload, so that all of them are compiled or none is."""
    specs = {
        key: node.spec
        for key, node in graph.nodes.items()
        if isinstance(node.spec, StageSpec) and node.spec.stage.trained
    }
    workloads = {name: _largest(graph, arms, name) for name in {spec.name for spec in specs.values()}}
    # An arm that is added to a finished study follows its control, though the workload has grown.
    paired: dict[tuple[str, int], bool] = {}
    for key, spec in specs.items():
        placement = manifest.result.get("placement") if (manifest := store.manifest(key)) else None
        if placement and on_gpu(placement["device"]):
            paired.setdefault((spec.name, spec.seed), placement["compiled"])
    for key, spec in specs.items():
        workload = replace(workloads[spec.name], paired=paired.get((spec.name, spec.seed)))
        graph.nodes[key] = replace(graph.nodes[key], spec=replace(spec, workload=workload))


def _largest(graph: Graph, arms: list[ArmGraph], name: str) -> Workload:
    """The stage's largest workload among the arms. Neither a look nor the state of the store changes it."""
    file = graph.study.file
    arms = [arm for arm in arms if (one := arm.stages.get(name)) and one.spec and one.stage.trained]
    seeds = max(file.looks() or (len(file.seeds),))
    firsts = {next(iter(arm.checkpoints.values()))[name]: arm.stages[name].stage.shared for arm in arms}
    nodes = sum(min(shared or seeds, seeds) for shared in firsts.values())

    def workload(arm: ArmGraph) -> Workload:
        planned = arm.stages[name]
        sources = {source: arm.source(planned, source) for source in planned.stage.sources()}
        return Workload(planned.stage, arm.base.active_parameters, nodes, sources, planned.data)

    def declared_size(each: Workload) -> int:
        sizes = {source: source_size(settings, None) for source, settings in each.sources.items()}
        return each.parameters * (each.stage.estimate(sizes).tokens or 1)

    return max(map(workload, arms), key=declared_size)
