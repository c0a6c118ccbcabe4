"""A node of a study's graph. It holds all that any process on any machine needs to compute it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from forklab.data.sources.pinned import PinnedSource
from forklab.store.store import Manifest, Store
from forklab.study.spec import Spec
from forklab.train.ranks import Ranks

Result = TypeVar("Result", bound=Mapping[str, Any])


class NodeSpec:
    """A kind of node is a frozen dataclass of what computing it takes, paths included."""

    kind: ClassVar[str]
    # Raise it whenever the same settings would give another result, as after a changed default.
    version: ClassVar[int] = 1
    prepares: ClassVar[bool] = False  # Such nodes read the user's input, and finish before training starts.
    on_demand: ClassVar[bool] = False  # Such nodes are computed only if a pending node reads them.
    is_part: ClassVar[bool] = False  # Such nodes do a share of another node's work, and are then deleted.

    def compute(self, space: "Workspace") -> Mapping[str, Any]:
        """Fills `space.out`, and returns the result that is stored with it."""
        raise NotImplementedError

    def uses_ranks(self) -> bool:
        """Whether all ranks compute it together."""
        return False

    def reads_weight_files(self) -> bool:
        """Whether it needs whole models on disk, where `load_model` alone would take an adapter."""
        return False

    def sources_read(self) -> Sequence[PinnedSource]:
        return ()

    def settings(self) -> Spec | None:
        """The stage, eval or judge that the node runs, which may name code and files of the user's."""
        return next((vars(self)[name] for name in ("stage", "eval", "judge") if name in vars(self)), None)

    def heading(self) -> str:
        """The node's row in the progress table, which it shares with nodes that take about as long."""
        return "(preparation)" if self.prepares else f"({self.kind}s)"


@dataclass(frozen=True)
class Outside:
    """Where a checkpoint lies whose weights are not in the store."""

    location: str  # A Hub id or an absolute folder.
    revision: str | None
    stamps: dict[str, list[int]]  # The size and times of its files as they were planned, by path.
    tokenizer: str  # The key of its tokenizer.
    trusted: bool  # Whether to run the code that comes with it.


@dataclass(frozen=True)
class Node:
    kind: str
    key: str
    label: str  # It names the first arm and seed that need the node.
    identity: dict[str, Any]  # All that defines its result. The key is made from it.
    spec: NodeSpec
    inputs: dict[str, str] = field(default_factory=dict)  # The keys of the nodes that it reads, by role.
    after: tuple[str, ...] = ()  # These go first, because they may produce this node on their way.
    # The digests of the user's files as they were planned, by path.
    files: dict[str, str] = field(default_factory=dict)
    outside: dict[str, Outside] = field(
        default_factory=dict
    )  # The inputs that lie outside the store, by key.

    @property
    def parts(self) -> list[str]:
        return [key for role, key in self.inputs.items() if role.startswith("part:")]

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.inputs.values(), *self.after)


def result_of(manifest: Manifest | None, _: type[Result]) -> Result | None:
    return cast(Result, manifest.result) if manifest else None


@dataclass(frozen=True)
class Outcome:
    status: str  # done, cached, bad_input, error, non_finite, or blocked by a failed input
    message: str = ""
    out_of_memory: bool = False

    @property
    def ok(self) -> bool:
        return self.status in ("done", "cached")


@dataclass(frozen=True)
class Workspace:
    """Where a node is computed."""

    node: Node
    store: Store
    folder: Path  # the study's
    work: Path  # survives an interruption
    out: Path
    threads: int
    ranks: Ranks
    progress: Callable[..., None]  # done, total, and optionally a note
    # Records which of the user's files a command has written.
    note_outputs: Callable[[], None] = lambda: None
    retries: int = 0  # How often it has run out of memory in this run.

    def input(self, role: str) -> Path:
        return self.path(self.node.inputs[role])

    def path(self, key: str) -> Path:
        return self.work / "inputs" / key if key in self.node.outside else self.store.path(key)

    def input_result(self, role: str, result_type: type[Result]) -> Result:
        result = result_of(self.store.manifest(self.node.inputs[role]), result_type)
        assert result is not None  # Inputs are checked before a node starts.
        return result
