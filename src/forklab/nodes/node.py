"""A node of a study's graph, as plain JSON, so that any process on any machine can compute it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forklab.store.keys import digest_of
from forklab.store.store import Store
from forklab.train.ranks import Ranks

# Raise a kind's version whenever the same settings would give another result, a changed default included.
VERSIONS = {
    "filter": 1,
    "tokenizer": 1,
    "base": 1,
    "data": 1,
    "items": 1,
    "check": 1,
    "overlap": 1,
    "stage": 1,
    "snapshot": 1,
    "eval": 1,
    "judge": 1,
}
# These read all of the user's input. They finish before any training starts.
PREPARATION = ("filter", "tokenizer", "base", "data", "items", "check", "overlap")


@dataclass(frozen=True)
class Node:
    kind: str
    key: str
    label: str  # for people; the first arm and seed that need it
    identity: dict[str, Any]  # all that defines the result, and nothing else
    spec: dict[str, Any]  # all that computing it takes, paths included
    inputs: dict[str, str] = field(default_factory=dict)  # role -> key of a node whose files it reads
    after: tuple[str, ...] = ()  # nodes that go first because they may produce this one on their way

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.inputs.values(), *self.after)

    @property
    def spreads(self) -> bool:
        """Whether several ranks compute it together."""
        return (
            self.kind in ("stage", "snapshot", "eval") and self.spec.get("stage", {}).get("kind") != "command"
        )


def make_node(
    kind: str,
    label: str,
    identity: dict[str, Any],
    spec: dict[str, Any],
    inputs: dict[str, str] | None = None,
) -> Node:
    identity = {"kind": kind, "version": VERSIONS[kind], **identity}
    return Node(kind, f"{kind}-{digest_of(identity)}", label, identity, spec, inputs or {})


@dataclass(frozen=True)
class Job:
    """A node, and where and how it runs."""

    node: Node
    store: str
    folder: str  # the study's
    threads: int = 1

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Job":
        node = Node(**content["node"] | {"after": tuple(content["node"]["after"])})
        return Job(node, content["store"], content["folder"], content["threads"])


@dataclass(frozen=True)
class Outcome:
    status: str  # done, cached, bad_input, error, non_finite, or blocked by a failed input
    message: str = ""

    @property
    def ok(self) -> bool:
        return self.status in ("done", "cached")


@dataclass(frozen=True)
class Workspace:
    """What the function that computes a node is given. It fills `out` and returns the node's result."""

    node: Node
    store: Store
    folder: Path  # the study's
    work: Path  # survives an interruption
    out: Path
    threads: int
    ranks: Ranks
    progress: Callable[..., None]  # done, total, and optionally a note

    def input(self, role: str) -> Path:
        return self.store.path(self.node.inputs[role])

    def input_result(self, role: str) -> dict[str, Any]:
        manifest = self.store.manifest(self.node.inputs[role])
        assert manifest  # inputs are checked before a node starts
        return manifest.result
