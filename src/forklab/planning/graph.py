"""The nodes that train a study: tokenizers, bases, tokenised data, stages and snapshots."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from forklab.data.schedule import MixtureSchedule
from forklab.data.tokenize import View
from forklab.model.size import config_of, context_length, estimate_parameters
from forklab.nodes.filters import filters_read_by
from forklab.nodes.node import Node, make_node
from forklab.nodes.sources import PinnedSource
from forklab.planning.resolver import Resolver
from forklab.planning.worlds import pin_world, world_alphabet
from forklab.study.arms import BASE, Arm
from forklab.study.base import NewTokenizer
from forklab.study.load import Study
from forklab.study.sources import HubSource
from forklab.study.spec import Spec
from forklab.study.stages import AnyStage, ChatStage, GrpoStage, PretrainStage, TrainedStage, WorldStage

# The parent's key and the seed stand for these.
_LINEAGE = ("from_", "at_step", "shared", "seed", "skip", "data")


@dataclass(frozen=True)
class PlannedBase:
    """An arm's base, which all its seeds have in common."""

    tokenizer: str
    identity: dict[str, Any]
    spec: dict[str, Any]
    parameters: int | None
    context: int | None
    config: dict[str, Any]


@dataclass(frozen=True)
class PlannedStage:
    """One stage of one arm, which all its seeds have in common."""

    stage: AnyStage  # with a pretraining budget turned into tokens
    steps: int | None  # None when it depends on the size of the data
    tokens_after: int | None  # of all training so far, where that is known exactly
    identity: dict[str, Any]
    spec: dict[str, Any]
    data: dict[str, str]  # source name -> key of its tokenised rows


@dataclass(frozen=True)
class ArmGraph:
    arm: Arm
    origin: PlannedBase
    steps: dict[str, PlannedStage]
    checkpoints: dict[int, dict[str, str]]  # seed -> stage or `base` -> key
    parents: dict[int, dict[str, str]]  # seed -> stage -> key of what it starts from


class Graph:
    """Nodes by key, each after those that it reads. Equal keys are one node."""

    def __init__(self, study: Study, resolver: Resolver) -> None:
        self.study, self.resolver = study, resolver
        self.nodes: dict[str, Node] = {}
        self.data_sources: dict[str, PinnedSource] = {}  # by key of the tokenised rows
        self._snapshots: dict[str, dict[int, str]] = {}

    def add(self, node: Node) -> str:
        if fits := {f"filter:{fit.key}": self.add(fit) for fit in filters_read_by(node)}:
            node = replace(node, inputs=node.inputs | fits)
        return self.nodes.setdefault(node.key, node).key

    def add_arm(self, arm: Arm) -> ArmGraph:
        origin, steps = self._origin(arm), dict[str, PlannedStage]()
        for name in arm.recipe.stages:
            steps[name] = self._step(arm, name, origin, steps)
        graph = ArmGraph(arm, origin, steps, {}, {})
        for seed in self.study.file.seeds:
            self._add_seed(graph, seed)
        return graph

    def snapshot(self, stage_key: str, step: int, steps: int | None) -> str:
        """The checkpoint after so many steps of a stage."""
        stage = self.nodes[stage_key]
        if step in (0, steps):
            return stage_key if step else stage.inputs["parent"]
        identity, spec = {"stage": stage_key, "step": step}, stage.spec | {"stop_at": step}
        key = self.add(make_node("snapshot", f"{stage.label}@{step}", identity, spec, stage.inputs))
        self._snapshots.setdefault(stage_key, {})[step] = key
        return key

    def link_snapshots(self) -> None:
        """A stage writes its snapshots as it passes them. If it was cached, the latest one replays it."""
        for stage_key, by_step in self._snapshots.items():
            later: tuple[str, ...] = ()
            described = {
                step: {"key": key, "label": self.nodes[key].label, "identity": self.nodes[key].identity}
                for step, key in by_step.items()
            }
            for step, key in [(math.inf, stage_key), *sorted(by_step.items(), reverse=True)]:
                node, earlier = self.nodes[key], {str(s): d for s, d in described.items() if s < step}
                self.nodes[key] = replace(node, spec=node.spec | {"snapshots": earlier}, after=later)
                later = (*later, key)

    def _add_seed(self, graph: ArmGraph, seed: int) -> None:
        arm, origin = graph.arm, graph.origin
        keys, parents = graph.checkpoints.setdefault(seed, {}), graph.parents.setdefault(seed, {})
        first = next(iter(arm.recipe.stages.values()), None)
        keys[BASE] = self._base(origin, first.seed if first and first.shared else seed)
        for name, step in graph.steps.items():
            stage, parent_name = step.stage, arm.parent(name)
            own_seed = stage.seed if stage.shared else seed
            parent = self._base(origin, own_seed) if parent_name == BASE else keys[parent_name]
            if stage.at_step:
                parent = self.snapshot(parent, stage.at_step, graph.steps[parent_name].steps)
            keys[name] = parents[name] = parent
            if not stage.skip:
                label = name if stage.shared and not arm.control else f"{arm.name}/seed {own_seed}/{name}"
                identity = step.identity | {"parent": parent, "seed": own_seed}
                inputs = {"parent": parent} | {f"data:{source}": key for source, key in step.data.items()}
                keys[name] = self.add(
                    make_node("stage", label, identity, step.spec | {"seed": own_seed}, inputs)
                )

    def _base(self, origin: PlannedBase, seed: int) -> str:
        seeded = {"seed": seed} if "init" in origin.identity else {}
        label = f"base/seed {seed}" if seeded else f"base {origin.spec['base']['model']}"
        return self.add(
            make_node(
                "base", label, origin.identity | seeded, origin.spec | seeded, {"tokenizer": origin.tokenizer}
            )
        )

    def _origin(self, arm: Arm) -> PlannedBase:
        base, resolver = arm.recipe.base, self.resolver
        with resolver.blaming(BASE):
            model = resolver.model(base.model, base.revision, bool(base.parameters)) if base.model else None
            named = resolver.model(base.tokenizer, None) if isinstance(base.tokenizer, str) else model
        spec: dict[str, Any] = {"base": dump(base)}
        if named:
            identity: dict[str, Any] = {"from": named.tokenizer_id}
            where: dict[str, Any] = {"location": named.location, "revision": named.revision}
            vocab_size = named.config.get("vocab_size", 0)
        elif alphabet := world_alphabet(arm, resolver):
            identity, where, vocab_size = {"alphabet": alphabet}, {"alphabet": alphabet}, len(alphabet) + 1
        else:
            new = base.tokenizer if isinstance(base.tokenizer, NewTokenizer) else NewTokenizer()
            # The study's own sources, never an arm's: all arms must share one tokenizer.
            declared = self.study.file
            names = new.data or dict.fromkeys(
                n for stage in declared.stages.values() for n in stage.sources()
            )
            sources = [resolver.source(name, declared.data[name]) for name in names if name in declared.data]
            identity = resolver.identity(new) | {"data": [source.id for source in sources]}
            where, vocab_size = (
                {"new": dump(new), "sources": [asdict(source) for source in sources]},
                new.vocab_size,
            )
        tokenizer = self.add(
            make_node("tokenizer", "tokenizer", identity | {"template": base.chat_template}, spec | where)
        )
        if model:
            identity, config = {"model": model.id}, model.config
            spec |= {"location": model.location, "revision": model.revision}
        else:
            assert base.init
            identity, config = {"init": resolver.identity(base.init)}, config_of(base.init, vocab_size)
        parameters = base.parameters or estimate_parameters(config)
        return PlannedBase(
            tokenizer, identity | {"tokenizer": tokenizer}, spec, parameters, context_length(config), config
        )

    def _step(
        self, arm: Arm, name: str, origin: PlannedBase, earlier: dict[str, PlannedStage]
    ) -> PlannedStage:
        stage = arm.recipe.stages[name]
        before = self._tokens_before(arm, name, earlier)
        if stage.skip:
            return PlannedStage(stage, None, before, {}, {}, {})
        steps, after = getattr(stage, "steps", None), None
        if isinstance(stage, PretrainStage):
            stage = self._in_tokens(stage, name, before)
            steps = stage.tokens and math.ceil(stage.tokens / (stage.batch_size * stage.seq_len))
            after = None if before is None or stage.tokens is None else before + stage.tokens
        with_rows = () if isinstance(stage, WorldStage) else stage.sources()
        sources = {source: self.resolver.source(source, arm.recipe.data[source]) for source in with_rows}
        data = {
            n: self._data(source, self._view(stage, name, source, origin), origin)
            for n, source in sources.items()
        }
        if isinstance(stage, GrpoStage):
            self._fit(name, "max_new_tokens", stage, origin)
        with self.resolver.blaming("stages", name):
            identity: dict[str, Any] = {"name": name, "settings": self.resolver.identity(stage, _LINEAGE)}
        if isinstance(stage, TrainedStage):
            mix = getattr(stage, "data", ()) if with_rows else ()
            total = sum(phase.share for phase in mix)
            identity["data"] = [[p.share / total, [[data[n], w] for n, w in p.weights.items()]] for p in mix]
            identity["precision"] = self.study.file.precision
        spec = {
            "name": name,
            "stage": dump(stage),
            "precision": self.study.file.precision,
            "source_ids": {n: source.id for n, source in sources.items()},
            "trust_remote_code": arm.recipe.base.trust_remote_code,
        }
        if isinstance(stage, WorldStage):
            for_key, for_spec = pin_world(arm, name, origin.context, self.resolver)
            identity, spec = identity | for_key, spec | for_spec
        if published := self.resolver.local_model(stage):
            spec |= {"location": published.location, "revision": published.revision}
        return PlannedStage(stage, steps, after, identity, spec, data)

    def _tokens_before(self, arm: Arm, name: str, earlier: dict[str, PlannedStage]) -> int | None:
        base, parent, at_step = arm.recipe.base, arm.parent(name), arm.recipe.stages[name].at_step
        if parent == BASE:
            return 0 if base.init else base.tokens_seen
        step = earlier[parent]
        if not at_step or at_step == step.steps:
            return step.tokens_after
        if step.steps is None or at_step > step.steps:
            length = (
                f"has {step.steps} steps" if step.steps else "needs its length in steps or tokens for that"
            )
            raise self.resolver.error(
                ("stages", name, "at_step"), f"cannot fork at step {at_step}: '{parent}' {length}."
            )
        stage = step.stage
        if not isinstance(stage, PretrainStage) or step.tokens_after is None or stage.tokens is None:
            return None
        return step.tokens_after - stage.tokens + at_step * stage.batch_size * stage.seq_len

    def _in_tokens(self, stage: PretrainStage, name: str, before: int | None) -> PretrainStage:
        tokens = stage.steps * stage.batch_size * stage.seq_len if stage.steps else stage.tokens
        if stage.dose:
            if not before:
                problem = "the earlier tokens are not known. Set base.tokens_seen, or use 'tokens'."
                raise self.resolver.error(("stages", name, "dose"), problem)
            tokens = max(1, round(stage.dose * before))
        return stage.model_copy(update={"tokens": tokens, "steps": None, "dose": None})

    def _view(self, stage: AnyStage, name: str, source: PinnedSource, origin: PlannedBase) -> View:
        if isinstance(stage, PretrainStage):
            self._fit(name, "seq_len", stage, origin)
            streamed = isinstance(source.source, HubSource) and stage.tokens
            needed = (
                MixtureSchedule(stage.data, stage.tokens or 0, stage.tokens or 1).totals if streamed else {}
            )
            return View(stage.view, take_tokens=max(1, needed[source.name]) if streamed else None)
        if isinstance(stage, ChatStage):
            return View(stage.view, self._fit(name, "max_len", stage, origin), stage.max_reply_len)
        assert isinstance(stage, GrpoStage)
        room = max(1, self._fit(name, "max_len", stage, origin) - stage.max_new_tokens)
        return View("prompt" if stage.reward else stage.view, room)

    def _fit(self, name: str, setting: str, stage: AnyStage, origin: PlannedBase) -> int:
        length: int = getattr(stage, setting)
        if not origin.context or length <= origin.context:
            return length
        if setting == "max_len" and length == type(stage).model_fields[setting].default:
            return origin.context
        problem = f"{length} is more than the model's context of {origin.context} tokens. Lower it."
        raise self.resolver.error(("stages", name, setting), problem)

    def _data(self, source: PinnedSource, view: View, origin: PlannedBase) -> str:
        settings = {name: value for name, value in asdict(view).items() if value is not None}
        identity = {"source": source.id, "view": settings, "tokenizer": origin.tokenizer}
        spec = {
            "source": asdict(source),
            "view": settings,
            "trust_remote_code": origin.spec["base"]["trust_remote_code"],
        }
        key = self.add(
            make_node("data", f"data {source.name}", identity, spec, {"tokenizer": origin.tokenizer})
        )
        self.data_sources.setdefault(key, source)
        return key


def dump(spec: Spec) -> dict[str, Any]:
    return spec.model_dump(mode="json", by_alias=True)
