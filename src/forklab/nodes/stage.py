"""The node that computes a stage, and the one that holds a snapshot of it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, TypedDict

from forklab.data.sources.base import Source
from forklab.nodes.compilation import Workload
from forklab.nodes.node import NodeSpec, Workspace
from forklab.study.stages import BaseStage, Stage

END = -1  # Stands for a stage's last step, which a plan may not know.


class SavedStep(TypedDict):
    """A checkpoint that a command saved on its way."""

    step: int
    tokens: int | None
    weights_digest: str
    is_end: bool  # Whether it holds the stage's final weights, which are then stored once.


class StageResult(TypedDict, total=False):
    """`stats.records.Training` explains these. A stage leaves out what it does not know."""

    steps: int
    tokens: int
    scored_tokens: int
    rows_digest: str
    sources: list[dict[str, Any]]  # In the stage's order, since another study may give them other names.
    update_norm: float | None
    flat_groups: float | None
    constant_baseline: float | None
    seconds: float
    flops: float
    placement: dict[str, Any]
    saved: list[SavedStep]


@dataclass(frozen=True)
class Snapshot:
    key: str
    label: str
    identity: dict[str, Any]


@dataclass(frozen=True)
class Earlier:
    """A stage from which a later one carries something."""

    name: str
    stage: Stage
    seed: int
    source_ids: dict[str, str]
    data: dict[str, str]  # The key of each source's tokenized rows.
    stop: int | None  # The step at which the next stage forks, unless that is its end.


@dataclass(frozen=True)
class StageSpec(NodeSpec):
    kind = "stage"

    name: str
    stage: Stage
    precision: str
    source_ids: dict[str, str]
    trust_remote_code: bool
    seed: int = 0
    world: Source | None = None  # The stage's source, if the source has no rows.
    location: str = ""  # With `revision`, the model that the stage names, if any.
    revision: str | None = None
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # What it stores on its way, by step.
    stop_at: int | None = None
    states: dict[int, Snapshot] = field(default_factory=dict)  # The optimiser states that it stores, by step.
    earlier: tuple[Earlier, ...] = ()  # The stages that it continues, first to last.
    workload: Workload | None = None

    def stored_on_the_way(self) -> list[str]:
        return [each.key for each in (*self.snapshots.values(), *self.states.values())]

    def uses_ranks(self) -> bool:
        return self.stage.trained

    def reads_weight_files(self) -> bool:
        return True

    def heading(self) -> str:
        return super().heading() if self.stop_at else self.name

    def compute(self, space: Workspace) -> StageResult:
        assert isinstance(self.stage, UntrainedStage)  # `dispatch` hands the other stages to the loop.
        return self.stage.compute(self, space)


class UntrainedStage(BaseStage):
    """A stage that makes its checkpoint without forklab's loop, and on one rank."""

    @abstractmethod
    def compute(self, spec: StageSpec, space: Workspace) -> StageResult:
        """Writes a model folder to `space.out`."""


@dataclass(frozen=True)
class SnapshotSpec(StageSpec):
    """A stage's checkpoint at `stop_at`. It is computed by itself only if the stage was cached."""

    kind, on_demand = "snapshot", True


@dataclass(frozen=True)
class OptimiserSpec(SnapshotSpec):
    """A stage's optimiser state at `stop_at` or at its end.

    It is a node of its own, so that a stage has one key whether or not a later one carries its moments.
    """

    kind = "optimiser"

    def heading(self) -> str:
        return "(optimiser states)"
