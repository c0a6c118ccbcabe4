"""What a study will cost, from its settings and whatever is already in the store."""

import shutil
from dataclasses import dataclass, replace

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
# An H100 that is full of jobs with small models takes one step of one of them in this time.
_GPU_STEP_SECONDS = 0.006
# In a prototype on an H100, a graph of a step took 0.74 ms with 6e8 FLOPs and 3.6 ms with 1.3e11, in fp32.
_GRAPH_SECONDS, _GRAPH_FLOPS = 0.00075, 45e12


@dataclass(frozen=True)
class StageWork:
    steps: int
    flops: float
    decoding_steps: int = 0
    guessed: bool = False  # Its rows are not tokenized yet, and count at a length that most will not reach.
    graphs: bool = False  # On a GPU, its steps are replayed as graphs if they are small.

    def gpu_seconds(self, plain_step: float) -> float:
        """`plain_step` is the least time of a step that is not a graph."""
        least = self.steps * plain_step
        if self.graphs:
            least = min(least, self.steps * _GRAPH_SECONDS + self.flops / _GRAPH_FLOPS)
        return max(least, self.flops / GPU_FLOPS)


@dataclass(frozen=True)
class StudyCost:
    """The cost of the nodes that are not cached yet."""

    tokens: int
    stages: dict[str, StageWork]  # by the key of the node that does the training
    disk: int
    free_disk: int
    unknown: tuple[str, ...]  # stages left out of the sums

    @property
    def flops(self) -> float:
        return sum(work.flops for work in self.stages.values())

    @property
    def gpu_hours(self) -> float:
        return sum(work.gpu_seconds(_GPU_STEP_SECONDS) for work in self.stages.values()) / 3600


def stage_estimate(plan: Plan, graph: ArmGraph, planned: PlannedStage) -> TokenEstimate:
    if planned.stage.skip:
        return TokenEstimate(0, exact=True)
    sizes = {name: _size(plan, graph, planned, name) for name in planned.stage.sources()}
    return planned.stage.estimate(sizes)


def study_cost(plan: Plan) -> StudyCost:
    tokens, stages, unknown, running = 0, dict[str, StageWork](), dict[str, None](), 0
    weights = dict[str, int]()  # Bytes, by key.
    # The node that trains each stage: the stage itself, or the one that replays it.
    trains = {plan.nodes[key].identity["stage"]: key for key in plan.replays}
    trains |= {key: key for key in plan.stages.keys() & plan.pending.keys()}
    for graph in plan.by_base:
        parameters = graph.base.parameters or 0
        for name, planned in graph.stages.items():
            estimate = stage_estimate(plan, graph, planned)
            whole = estimate.tokens
            guessed = not estimate.exact and any(key not in plan.stored for key in planned.data.values())
            keys = {keys[name] for keys in graph.checkpoints.values() if planned.spec}
            for node in [plan.pending[trains.pop(key)] for key in keys & trains.keys()]:
                spec = node.spec
                assert isinstance(spec, StageSpec)
                read = round(
                    (whole or 0) * (spec.stop_at / planned.steps if spec.stop_at and planned.steps else 1)
                )
                tokens += read
                if isinstance(spec.stage, TrainedStage):
                    flops = read * spec.stage.flops_per_token(graph.base.active_parameters)
                    steps = spec.stop_at or planned.steps or 0
                    decoding = round(steps * spec.stage.decoding_per_step())
                    graphs = bool(flops) and spec.stage.suits_graphs(spec.world)
                    stages[node.key] = StageWork(steps, flops, decoding, guessed, graphs)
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
    return StudyCost(tokens, stages, disk, shutil.disk_usage(existing).free, tuple(unknown))


def _size(plan: Plan, graph: ArmGraph, planned: PlannedStage, name: str) -> SourceSize:
    source = graph.source(planned, name)
    if (
        (node := plan.nodes.get(planned.data.get(name, "")))
        and isinstance(node.spec, DataSpec)
        and source.tokenized
    ):
        source = node.spec.source.settings  # Pinning it has counted its tokens.
    stored = result_of(plan.stored.get(planned.data.get(name, "")), DataResult)
    return replace(source_size(source, stored), context=graph.base.context)
