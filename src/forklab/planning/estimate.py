"""What a study will cost, from its settings and whatever is already in the store."""

import shutil
from dataclasses import dataclass

from forklab.planning.graph import ArmGraph, PlannedStage
from forklab.planning.plan import Plan
from forklab.study.mixes import source_shares
from forklab.study.sources import GeneratedSource, HubSource, WorldSource
from forklab.study.stages import (
    ChatStage,
    DpoStage,
    GrpoStage,
    PretrainStage,
    TrainedStage,
    WorldStage,
    flops_per_token,
)

# An H100's dense bf16 peak, at 40% utilisation. An assumption, not a measurement.
GPU_FLOPS = 0.4 * 989e12


@dataclass(frozen=True)
class StageEstimate:
    tokens: int | None
    exact: bool  # otherwise an upper bound, or an average of the rows' lengths
    flops: float | None
    passes: dict[str, float | None]  # over each source


@dataclass(frozen=True)
class StudyCost:
    """Of what is not cached yet."""

    tokens: int
    flops: float
    disk: int
    free_disk: int
    unknown: tuple[str, ...]  # stages left out of the sums

    @property
    def gpu_hours(self) -> float:
        return self.flops / GPU_FLOPS / 3600


def stage_cost(plan: Plan, graph: ArmGraph, step: PlannedStage) -> StageEstimate:
    stage = step.stage
    if stage.skip or not isinstance(stage, TrainedStage):
        return StageEstimate(0 if stage.skip else None, stage.skip, 0 if stage.skip else None, {})
    if isinstance(stage, WorldStage):
        world, parameters = graph.arm.recipe.data[stage.data], graph.origin.parameters
        assert isinstance(world, WorldSource)
        read = (stage.steps or 0) * stage.batch_size * (1 + world.decisions * (world.spacing + world.query))
        return StageEstimate(
            read, True, read * flops_per_token(stage, parameters) if parameters else None, {}
        )
    shares = source_shares(getattr(stage, "data", None) or ())
    unit = "tokens" if isinstance(stage, PretrainStage) else "rows"
    sizes = {name: _size(plan, graph, step, name, unit) for name in shares}
    budget = (
        stage.tokens if isinstance(stage, PretrainStage) else stage.steps and stage.steps * stage.batch_size
    )
    if budget is None and all(sizes.values()):
        budget = round(getattr(stage, "epochs", 0) * sum(size or 0 for size in sizes.values()))
    rollouts = stage.updates_per_rollout if isinstance(stage, GrpoStage) else 1
    passes = {
        name: budget * shares[name] / size / rollouts if budget and size else None
        for name, size in sizes.items()
    }
    tokens = budget and round(budget * _tokens_per_unit(plan, step, shares))
    flops = (
        tokens * flops_per_token(stage, graph.origin.parameters)
        if tokens and graph.origin.parameters
        else None
    )
    return StageEstimate(tokens, isinstance(stage, PretrainStage), flops, passes)


def study_cost(plan: Plan) -> StudyCost:
    tokens, flops, weights, unknown = 0, 0.0, dict[str, int](), dict[str, None]()
    data_tokens: dict[str, int] = {}
    for graph in plan.arms:
        size = 4 * (graph.origin.parameters or 0)
        for name, step in graph.steps.items():
            cost = stage_cost(plan, graph, step)
            for key in {keys[name] for keys in graph.checkpoints.values() if not step.stage.skip}:
                if key in plan.pending and key not in weights:
                    tokens, flops, weights[key] = tokens + (cost.tokens or 0), flops + (cost.flops or 0), size
                    weights |= {
                        snapshot["key"]: size
                        for snapshot in plan.nodes[key].spec.get("snapshots", {}).values()
                    }
                    unknown |= {name: None} if cost.flops is None else {}
            for source, key in step.data.items():
                if key in plan.pending:
                    taken = plan.nodes[key].spec["view"].get("take_tokens")
                    data_tokens[key] = taken or _size(plan, graph, step, source, "tokens") or 0
        weights |= {keys["base"]: size for keys in graph.checkpoints.values() if keys["base"] in plan.pending}
    kept = sum(size for key, size in weights.items() if key not in plan.disposable)
    # A running stage keeps two resume states of weights and moments at most, beside its parent and output.
    trained = [
        size for key, size in weights.items() if key in plan.pending and plan.nodes[key].kind == "stage"
    ]
    disk = kept + 8 * max(trained, default=0) + 5 * sum(data_tokens.values())
    existing = next(path for path in (plan.store.root, *plan.store.root.parents) if path.exists())
    return StudyCost(tokens, flops, disk, shutil.disk_usage(existing).free, tuple(unknown))


def _size(plan: Plan, graph: ArmGraph, step: PlannedStage, name: str, unit: str) -> int | None:
    source, stored = graph.arm.recipe.data[name], plan.stored.get(step.data[name])
    declared = getattr(source, unit, None) if isinstance(source, HubSource | GeneratedSource) else None
    if stored and not (declared and isinstance(source, HubSource)):
        return stored.result[unit]
    if unit == "rows" and (limits := [size for size in (declared, source.limit) if size]):
        return min(limits) - source.holdout
    return declared


def _tokens_per_unit(plan: Plan, step: PlannedStage, shares: dict[str, float]) -> float:
    stage = step.stage
    if isinstance(stage, GrpoStage):
        # A generated prompt is about 32 tokens long.
        return stage.group_size * (stage.max_new_tokens + 32 if stage.task else stage.max_len)
    if not isinstance(stage, ChatStage):
        return 1
    longest = stage.max_len * (2 if isinstance(stage, DpoStage) else 1)
    stored = {name: plan.stored.get(key) for name, key in step.data.items()}
    return sum(
        shares[name] * (data.result["tokens"] / data.result["rows"] if data else longest)
        for name, data in stored.items()
    )
