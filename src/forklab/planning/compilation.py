"""Giving all nodes of a stage one workload to choose their compilation by. It is no part of their keys."""

from dataclasses import replace

from forklab.nodes.compilation import Workload, on_gpu
from forklab.nodes.data import source_size
from forklab.nodes.stage import StageSpec
from forklab.planning.graph import ArmGraph, Graph
from forklab.store.store import Store


def add_workloads(graph: Graph, arms: list[ArmGraph], store: Store) -> None:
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
    """It depends on the study file alone, so neither a look nor the state of the store changes it."""
    file = graph.study.file
    arms = [arm for arm in arms if (one := arm.stages.get(name)) and one.spec and one.stage.trained]
    seeds = max(file.looks() or (len(file.seeds),))
    firsts = {arm.checkpoints[file.seeds[0]][name]: arm.stages[name].stage.shared for arm in arms}
    nodes = sum(1 if shared else seeds for shared in firsts.values())

    def workload(arm: ArmGraph) -> Workload:
        planned = arm.stages[name]
        sources = {source: arm.source(planned, source) for source in planned.stage.sources()}
        return Workload(planned.stage, arm.base.active_parameters, nodes, sources, planned.data)

    def declared_size(each: Workload) -> int:
        sizes = {source: source_size(settings, None) for source, settings in each.sources.items()}
        return each.parameters * (each.stage.estimate(sizes).tokens or 1)

    return max(map(workload, arms), key=declared_size)
