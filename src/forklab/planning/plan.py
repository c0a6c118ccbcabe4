"""A study's whole graph, and which of its nodes still have to be computed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from forklab.data.readers.hub import is_offline
from forklab.nodes.node import Node
from forklab.nodes.saved import SavedSpec
from forklab.nodes.stage import OptimiserSpec, SnapshotSpec, StageSpec
from forklab.planning.additions import add_precision_checks, add_workloads
from forklab.planning.eval_graph import EvalGraph, add_evals
from forklab.planning.graph import ArmGraph, Graph
from forklab.planning.pins import Commits
from forklab.planning.replays import with_replays
from forklab.planning.resolver import Resolver
from forklab.planning.saved import link_outside
from forklab.store.store import Manifest, Store
from forklab.study.load import Study
from forklab.wording import counted


@dataclass(frozen=True)
class Plan:
    study: Study
    store: Store
    nodes: dict[str, Node]
    arms: list[ArmGraph]
    evals: EvalGraph
    hashes: dict[str, str]  # of the data and models that it names
    unresolved: tuple[str, ...]  # what could not be pinned without the network
    files: dict[str, str]  # The digest of each of the user's files that it reads, by path.
    commits: Commits  # The pins that it uses.
    diverged: frozenset[str] = frozenset()  # Stages that are not to be tried again.
    only: frozenset[str] | None = None  # If given, just these nodes and their inputs are computed.

    @cached_property
    def by_base(self) -> list[ArmGraph]:
        """Each arm, and once for each seed if that has its own base."""
        return [own for graph in self.arms for own in graph.by_base()]

    @cached_property
    def smaller(self) -> list["Plan"]:
        """The plans of a ladder's sizes that are done."""
        return [replace(make_plan(study, self.store), diverged=self.diverged) for study in self.study.smaller]

    @cached_property
    def lost(self) -> frozenset[str]:
        """The stages that diverged, the checkpoints that a run lacks, and all that needs them."""
        specs = ((key, node.spec) for key, node in self.nodes.items())
        absent = (key for key, spec in specs if isinstance(spec, SavedSpec) and not spec.outside)
        return self.needing({*self.diverged, *absent})

    def needing(self, keys: Iterable[str]) -> frozenset[str]:
        """These nodes, and all that descend from them."""
        lost = set(keys)
        for key, node in self.nodes.items() if lost else ():
            if not lost.isdisjoint(node.inputs.values()):
                lost.add(key)
        return frozenset(lost)

    @cached_property
    def stored(self) -> dict[str, Manifest]:
        """The nodes that were finished and whole when first asked for."""
        found = {key: self.store.find(key) for key in self.nodes}
        return {key: manifest for key, manifest in found.items() if manifest}

    @cached_property
    def stages(self) -> dict[str, StageSpec]:
        """The specs of the stage nodes, without their snapshots."""
        return {key: node.spec for key, node in self.nodes.items() if type(node.spec) is StageSpec}

    @cached_property
    def pending(self) -> dict[str, Node]:
        """The nodes that the results lack, and those that computing them needs, in graph order."""
        queue = [
            key for key, node in self.nodes.items() if not node.spec.on_demand and key not in self.stored
        ]
        if self.ran_in_bf16():  # Then the report must say whether that was sound, even if nothing is trained.
            queue += [
                key for key, node in self.nodes.items() if node.kind == "precision" and key not in self.stored
            ]
        # Another study, or this one with other settings, may have deleted weights that this one keeps.
        queue += [
            key for key in self.stages.keys() & self.kept & self.stored.keys() if self.stored[key].pruned
        ]
        if self.only is not None:
            queue = [key for key in self.only if key not in self.stored]
        missing, queue = set(), [key for key in queue if key not in self.lost]
        while queue:
            key = queue.pop()
            if key not in missing:
                missing.add(key)
                inputs = self.nodes[key].inputs.values()
                queue += [key for key in inputs if key not in self.stored or self.stored[key].pruned]
        return with_replays({key: node for key, node in self.nodes.items() if key in missing}, self.stages)

    def ran_in_bf16(self) -> bool:
        placements = (manifest.result.get("placement", {}) for manifest in self.stored.values())
        return self.study.file.precision == "bf16" or any(p.get("precision") == "bf16" for p in placements)

    @cached_property
    def disposable(self) -> frozenset[str]:
        """The checkpoints whose weights may go once all that reads them is done."""
        only_final = self.study.file.keep == "final"
        snapshots = {snapshot.key for spec in self.stages.values() for snapshot in spec.snapshots.values()}
        kept, dropped = set[str](), snapshots if only_final else set()
        for graph in self.arms:
            continued = {parent for name in graph.stages for parent in graph.arm.parents(name)}
            for name, planned in graph.stages.items():
                keep = (
                    not (only_final and name in continued)
                    if planned.stage.keep is None
                    else planned.stage.keep
                )
                (kept if keep else dropped).update(keys[name] for keys in graph.checkpoints.values())
        if self.study.file.until:  # The seeds of a later look would have to train a shared stage again.
            specs = ((key, node.spec) for key, node in self.nodes.items())
            kept |= {key for key, spec in specs if isinstance(spec, StageSpec) and spec.stage.shared}
        if search := self.study.file.search:  # Every round starts from this checkpoint.
            kept.add(self.arms[0].parents[self.study.seeds()[0]][search.stage])
        weights = {key for key in dropped - kept if isinstance(self.nodes[key].spec, StageSpec)}
        # An optimiser state is of use for as long as its checkpoint is.
        states = (node for node in self.nodes.values() if isinstance(node.spec, OptimiserSpec))
        return frozenset(weights | {node.key for node in states if node.identity["checkpoint"] in weights})

    @cached_property
    def replays(self) -> dict[str, SnapshotSpec]:
        """The nodes that train a stored stage again, for a snapshot or an optimiser state that it lacks."""
        return {
            key: node.spec
            for key, node in self.pending.items()
            if isinstance(node.spec, SnapshotSpec) and self.pending.keys().isdisjoint(node.after)
        }

    @cached_property
    def kept(self) -> frozenset[str]:
        """The checkpoints whose weights stay in the store."""
        stages = (key for key, node in self.nodes.items() if isinstance(node.spec, StageSpec))
        return frozenset(stages) - self.disposable

    @property
    def parameters(self) -> int | None:
        """Of the largest model."""
        return max((graph.base.parameters or 0 for graph in self.by_base), default=0) or None

    def __repr__(self) -> str:
        sizes = f"{counted(len(self.arms), 'arm')}, {counted(len(self.study.seeds()), 'seed')}"
        work = f"{len(self.pending)} of {len(self.nodes)} nodes to compute"
        return f"Plan of {self.study.file.name}: {sizes}; {work}"


def make_plan(study: Study, store: Store, fetch: bool = False) -> Plan:
    resolver = Resolver(study, store, fetch)
    graph = Graph(study, resolver)
    arms = graph.add_arms()
    evals = add_evals(graph, arms)
    graph.link_snapshots()
    add_precision_checks(graph, arms, evals, store)
    add_workloads(graph, arms, store)
    link_outside(graph.nodes)
    nodes = {
        key: replace(node, files=resolver.files_of(settings) if (settings := node.spec.settings()) else {})
        for key, node in graph.nodes.items()
    }
    if fetch or not is_offline():  # An offline plan has only seen what this machine last used.
        resolver.pins.save()
    inputs = resolver.hashes, tuple(resolver.unresolved), resolver.files, resolver.pins.used
    return Plan(study, store, nodes, arms, evals, *inputs)
