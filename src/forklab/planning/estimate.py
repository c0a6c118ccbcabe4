"""What a study will cost, from its settings and whatever is already in the store."""

import shutil
from dataclasses import dataclass
from typing import Literal

from forklab.nodes.data import DataResult, DataSpec
from forklab.nodes.node import result_of
from forklab.planning.graph import ArmGraph, PlannedStage
from forklab.planning.plan import Plan
from forklab.study.stages import SourceSize, TokenEstimate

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
    tokens, flops, unknown = 0, 0.0, dict[str, None]()
    weights, data_tokens = dict[str, int](), dict[str, int]()  # Bytes and tokens, by key.
    for graph in plan.arms:
        parameters = graph.base.parameters or 0
        for name, planned in graph.stages.items():
            read = stage_estimate(plan, graph, planned).tokens or 0
            keys = {keys[name] for keys in graph.checkpoints.values() if planned.spec}
            for key in (keys & plan.pending.keys()) - weights.keys():
                tokens, flops = tokens + read, flops + read * planned.stage.flops_per_token(parameters)
                snapshots = [snapshot.key for snapshot in plan.stages[key].snapshots.values()]
                weights |= dict.fromkeys([key, *snapshots], 4 * parameters)
                if not (read and parameters):
                    unknown[name] = None
            for source, key in planned.data.items():
                if key in plan.pending and isinstance(spec := plan.nodes[key].spec, DataSpec):
                    size = spec.view.take_tokens or _size(plan, graph, planned, source).tokens
                    data_tokens[key] = size or 0
        bases = {keys["base"] for keys in graph.checkpoints.values()}
        weights |= dict.fromkeys(bases & plan.pending.keys(), 4 * parameters)
    kept = sum(size for key, size in weights.items() if key not in plan.disposable)
    # A running stage keeps at most two resume states of weights and moments, beside its parent and output.
    running = 8 * max((size for key, size in weights.items() if key in plan.stages), default=0)
    existing = next(path for path in (plan.store.root, *plan.store.root.parents) if path.exists())
    disk = kept + running + 5 * sum(data_tokens.values())
    return StudyCost(tokens, flops, disk, shutil.disk_usage(existing).free, tuple(unknown))


def _size(plan: Plan, graph: ArmGraph, planned: PlannedStage, name: str) -> SourceSize:
    source = graph.arm.recipe.data[name]
    stored = result_of(plan.stored.get(planned.data.get(name, "")), DataResult)

    def count(unit: Literal["rows", "tokens"]) -> int | None:
        declared = source.declared_size(unit)
        # Of a stream, the store holds only the part that was read.
        if stored and not (declared and source.streams):
            return stored[unit]
        if unit == "rows" and (limits := [size for size in (declared, source.limit) if size]):
            return min(limits) - source.holdout
        return declared

    tokens_per_row = stored["tokens"] / stored["rows"] if stored else None
    return SourceSize(source, count("rows"), count("tokens"), tokens_per_row)
