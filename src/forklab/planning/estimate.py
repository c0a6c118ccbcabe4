"""What a study will cost, from its settings and whatever is already in the store."""

import shutil
from dataclasses import dataclass

from forklab.nodes.data.tokens import DataResult, DataSpec, source_size
from forklab.nodes.node import result_of
from forklab.nodes.stage import StageSpec
from forklab.planning.data_cost import data_cost
from forklab.planning.graph import ArmGraph, PlannedStage
from forklab.planning.plan import Plan
from forklab.study.stages import SourceSize, TokenEstimate
from forklab.train.stage import TrainedStage

# This assumes 40% of an H100's dense bf16 peak. It is not a measurement.
GPU_FLOPS = 0.4 * 989e12


@dataclass(frozen=True)
class StudyCost:
    """The cost of the nodes that are not cached yet."""

    tokens: int
    flops: float
    disk: int
    free_disk: int
    unknown: tuple[str, ...]  # stages left out of the sums

    @property
    def gpu_hours(self) -> float:
        return self.flops / GPU_FLOPS / 3600


def stage_estimate(plan: Plan, graph: ArmGraph, planned: PlannedStage) -> TokenEstimate:
    if planned.stage.skip:
        return TokenEstimate(0, exact=True)
    sizes = {name: _size(plan, graph, planned, name) for name in planned.stage.sources()}
    return planned.stage.estimate(sizes)


def study_cost(plan: Plan) -> StudyCost:
    tokens, flops, unknown, running = 0, 0.0, dict[str, None](), 0
    weights = dict[str, int]()  # Bytes, by key.
    # The node that trains each stage: the stage itself, or the one that replays it.
    trains = {plan.nodes[key].identity["stage"]: key for key in plan.replays}
    trains |= {key: key for key in plan.stages.keys() & plan.pending.keys()}
    for graph in plan.by_base:
        parameters = graph.base.parameters or 0
        for name, planned in graph.stages.items():
            whole = stage_estimate(plan, graph, planned).tokens
            keys = {keys[name] for keys in graph.checkpoints.values() if planned.spec}
            for node in [plan.pending[trains.pop(key)] for key in keys & trains.keys()]:
                spec = node.spec
                assert isinstance(spec, StageSpec)
                read = round(
                    (whole or 0) * (spec.stop_at / planned.steps if spec.stop_at and planned.steps else 1)
                )
                tokens += read
                if isinstance(spec.stage, TrainedStage):
                    flops += read * spec.stage.flops_per_token(graph.base.active_parameters)
                for key in (node.key, *spec.stored_on_the_way()):
                    if key not in plan.stored or plan.stored[key].pruned:
                        # Two moments for each weight are the most that an optimiser keeps.
                        weights[key] = (8 if plan.nodes[key].kind == "optimiser" else 4) * parameters
                # A running stage keeps at most two resume states of weights and moments, beside its parent
                # and output, and the optimiser states that it takes over and hands on.
                states = ("optimiser" in node.inputs) + len(spec.states) + (node.kind == "optimiser")
                running = max(running, (32 + 8 * states * (plan.study.file.keep == "final")) * parameters)
                if whole is None or not parameters:
                    unknown[name] = None
        bases = {key for keys in graph.checkpoints.values() if plan.nodes[key := keys["base"]].kind == "base"}
        weights |= dict.fromkeys(bases & plan.pending.keys(), 4 * parameters)
    kept = sum(size for key, size in weights.items() if key not in plan.disposable)
    existing = next(path for path in (plan.store.root, *plan.store.root.parents) if path.exists())
    disk = kept + running + data_cost(plan).disk
    return StudyCost(tokens, flops, disk, shutil.disk_usage(existing).free, tuple(unknown))


def _size(plan: Plan, graph: ArmGraph, planned: PlannedStage, name: str) -> SourceSize:
    source = graph.source(planned, name)
    if (
        (node := plan.nodes.get(planned.data.get(name, "")))
        and isinstance(node.spec, DataSpec)
        and source.tokenized
    ):
        source = node.spec.source.settings  # Pinning it has counted its tokens.
    stored = result_of(plan.stored.get(planned.data.get(name, "")), DataResult)
    return source_size(source, stored)
