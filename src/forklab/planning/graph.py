"""The nodes that train a study: tokenizers, bases, tokenized data, stages and snapshots."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from forklab.data.schedule import RngKey
from forklab.data.sources.base import BaseSource
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import InputError
from forklab.model.quantised import check_dequantisable
from forklab.model.size import active_parameters, config_of, context_length, estimate_parameters
from forklab.nodes.base_model import BaseModelSpec, TokenizerSpec
from forklab.nodes.data.tokens import DataSpec
from forklab.nodes.node import result_of
from forklab.nodes.stage import END, OptimiserSpec, Snapshot, SnapshotSpec, StageResult, StageSpec
from forklab.planning.carry import carrying
from forklab.planning.data_graph import add_data, draw_of
from forklab.planning.models import PinnedModel
from forklab.planning.resolver import NodeTable, Resolver
from forklab.planning.same_weights import check_distinct_weights
from forklab.planning.saved import add_missing, add_runs
from forklab.study.arms import BASE, Arm
from forklab.study.base import NewTokenizer
from forklab.study.checkpoints import TRAIN, CheckpointsStage
from forklab.study.keying import Mark
from forklab.study.load import Study
from forklab.study.stages import BaseStage, View
from forklab.train.stage import TrainedStage

MOST_SNAPSHOTS = 20_000  # For one setting, over all arms and the seeds of the last look.


@dataclass(frozen=True)
class PlannedBase:
    """An arm's base, which all its seeds have in common."""

    tokenizer: str
    identity: dict[str, Any]
    spec: BaseModelSpec
    parameters: int | None
    context: int | None
    config: dict[str, Any]
    tokenizer_files: str | None  # A digest of the tokenizer's files, unless the study trains the tokenizer.

    @property
    def active_parameters(self) -> int:
        """The parameters that work on each token, or 0 if the model's size is not known."""
        return active_parameters(self.config, self.parameters or 0)


@dataclass(frozen=True)
class PlannedStage:
    """One stage of one arm, which all its seeds have in common."""

    stage: BaseStage
    tokens_before: int | None  # The tokens of all earlier training, if they are known exactly.
    spec: StageSpec | None = None  # None for a stage that is skipped.
    identity: dict[str, Any] = field(default_factory=dict)
    # The key of each source's tokenized rows, for the first seed.
    data: dict[str, str] = field(default_factory=dict)

    @property
    def steps(self) -> int | None:
        return self.stage.num_steps() if self.spec else None


@dataclass(frozen=True)
class ArmGraph:
    arm: Arm
    base: PlannedBase
    stages: dict[str, PlannedStage]
    checkpoints: dict[int, dict[str, str]]  # For each seed, the key of `base` and of each stage.
    parents: dict[int, dict[str, str]]  # For each seed, the key of what each stage starts from.
    # If each seed has its own base: a graph for each seed. `base` and `stages` are then the first seed's.
    variants: dict[int, "ArmGraph"] = field(default_factory=dict)
    # By seed and stage, the key of each step that another trainer is known to have saved.
    saved: dict[tuple[int, str], dict[int, str]] = field(default_factory=dict)

    def source(self, planned: PlannedStage, name: str) -> BaseSource:
        """A world is returned as it was pinned, since its name does not say how long its sequences are."""
        source = self.arm.recipe.data[name]
        assert isinstance(source, BaseSource)
        return source if source.has_rows or not planned.spec else planned.spec.world or source

    def of_seed(self, seed: int) -> "ArmGraph":
        return self.variants.get(seed, self)

    def by_base(self) -> list["ArmGraph"]:
        """One graph for each pretrained model, with the seeds that start from it."""
        return list(self.variants.values()) or [self]


class Graph(NodeTable):
    """Adds the nodes of a study's arms, and links the stages to their snapshots."""

    def __init__(self, study: Study, resolver: Resolver) -> None:
        super().__init__(resolver)
        self.study = study
        self._snapshots: dict[str, dict[int, str]] = {}
        self._states: dict[str, dict[int, str]] = {}

    def add_arms(self) -> list[ArmGraph]:
        graphs = []
        for arm in self.study.arms:
            if arm.runs:
                graphs.append(self._plan_saved(arm))
            else:
                graphs.append(self._plan_per_seed(arm) if arm.recipe.base.per_seed else self._plan_arm(arm))
        seeds = {arm.name: set(self.study.seeds(arm.name)) for arm in self.study.arms}
        # Nodes run in this order, so a run that is cut short has compared all arms on its first seeds.
        for seed in self.study.seeds():
            for graph in graphs:
                if seed in seeds[graph.arm.name]:
                    self._add_seed(own := graph.of_seed(seed), seed)
                    graph.checkpoints[seed], graph.parents[seed] = own.checkpoints[seed], own.parents[seed]
        if not self.study.file.checkpoints:
            check_distinct_weights(self.study, self.resolver)
        return graphs

    def snapshot(self, stage_key: str, step: int, steps: int | None) -> str:
        """The checkpoint after so many steps of a stage."""
        stage = self.nodes[stage_key]
        if step in (0, steps):
            return stage_key if step else stage.inputs["parent"]
        spec = replace(SnapshotSpec(**vars(stage.spec)), stop_at=step)
        key = self.add(f"{stage.label}@{step}", {"stage": stage_key, "step": step}, spec, stage.inputs)
        self._snapshots.setdefault(stage_key, {})[step] = key
        return key

    def _at_step(self, graph: ArmGraph, seed: int, stage: str, step: int) -> str:
        if not (graph.arm.runs and stage == TRAIN):
            return self.snapshot(graph.checkpoints[seed][stage], step, graph.stages[stage].steps)
        return graph.saved[seed, TRAIN].get(step) or add_missing(self, graph.arm.runs[seed].name, step)

    def optimiser_state(self, checkpoint: str) -> str:
        """Adds the node that holds the optimiser's state at a stage's end or at a snapshot."""
        node = self.nodes[checkpoint]
        spec, stage_key = OptimiserSpec(**vars(node.spec)), node.identity.get("stage", checkpoint)
        identity = {"stage": stage_key, "checkpoint": checkpoint}
        key = self.add(f"optimiser state of {node.label}", identity, spec, node.inputs)
        self._states.setdefault(stage_key, {})[spec.stop_at or END] = key
        return key

    def allow_snapshots(self, per_seed: int, place: tuple[str, ...]) -> None:
        """Refuses a setting that asks for too many snapshots, before any of them is planned."""
        seeds = max(self.study.file.looks(), default=len(self.study.seeds()))
        if (total := per_seed * seeds) > MOST_SNAPSHOTS:
            raise self.resolver.error(
                place,
                f"this asks for {total:,} snapshots over all arms and seeds, and the limit is "
                f"{MOST_SNAPSHOTS:,}. Each is a whole checkpoint. Take them further apart, or take fewer.",
            )

    def link_snapshots(self) -> None:
        """Tells each stage which snapshots and optimiser states to write as it trains."""
        for key in self._snapshots | self._states:
            spec = self.nodes[key].spec
            assert isinstance(spec, StageSpec)
            snapshots, states = (
                self._described(keys.get(key, {})) for keys in (self._snapshots, self._states)
            )
            self.nodes[key] = replace(self.nodes[key], spec=replace(spec, snapshots=snapshots, states=states))

    def _described(self, keys: Mapping[int, str]) -> dict[int, Snapshot]:
        return {step: Snapshot(k, self.nodes[k].label, self.nodes[k].identity) for step, k in keys.items()}

    def _plan_arm(self, arm: Arm, seed: int | None = None, base: PlannedBase | None = None) -> ArmGraph:
        seed = self.study.seeds(arm.name)[0] if seed is None else seed
        graph = ArmGraph(arm, base or self._plan_base(arm), {}, {}, {})
        for name in arm.recipe.stages:
            graph.stages[name] = self._plan_stage(graph, name, seed)
        return graph

    def _plan_per_seed(self, arm: Arm) -> ArmGraph:
        """Each seed is planned as a study of its base alone would be, with that base's tokenizer and keys."""
        self._pin_all_bases(arm)
        variants = {}
        for place, seed in enumerate(self.study.seeds(arm.name)):
            recipe = arm.recipe.model_copy(update={"base": arm.recipe.base.of_seed(seed, place)})
            variants[seed] = self._plan_arm(replace(arm, recipe=recipe), seed)
        first = next(iter(variants.values()))
        return ArmGraph(arm, first.base, first.stages, {}, {}, variants)

    def _plan_saved(self, arm: Arm) -> ArmGraph:
        """Each run of `checkpoints` is planned as a base of its own, with its tokenizer and size."""
        variants, settings = {}, arm.recipe.base
        start = self._plan_base(arm) if self.study.file.has_base() else None
        for seed, steps in add_runs(self, arm, self.study).items():
            run, last, keys = arm.runs[seed], steps[max(steps)], {n: each.key for n, each in steps.items()}
            config, spec = last.model.config, BaseModelSpec(settings)
            sizes = settings.parameters or estimate_parameters(config), context_length(config)
            base = PlannedBase(last.tokenizer, {}, spec, *sizes, config, last.vocabulary)
            graph = variants[seed] = self._plan_arm(arm, seed, base)
            graph.saved[seed, TRAIN] = keys
            # Without a base, the run's first checkpoint is what bf16 is checked on.
            first = self._add_base(start, seed) if start else keys[min(keys)]
            end = add_missing(self, run.name, None) if run.end is None else keys[run.end]
            graph.checkpoints[seed], graph.parents[seed] = {BASE: first, TRAIN: end}, {TRAIN: first}
        leading = next(iter(variants.values()))
        return ArmGraph(arm, leading.base, leading.stages, {}, {}, variants)

    def _pin_all_bases(self, arm: Arm) -> None:
        """Pins the bases of later looks' seeds too, so that no run finds after hours that one is missing."""
        file, seeds = self.study.file, dict[str, int]()
        for place, seed in enumerate(file.all_seeds()):
            base = arm.recipe.base.of_seed(seed, place)
            assert isinstance(base.model, str)
            with self.resolver.blaming(BASE):
                try:
                    pinned = self.resolver.model(base.model, base.revision, bool(base.parameters))
                except InputError as error:
                    advice = f"If there are no more, change `{'until.max_seeds' if file.until else 'seeds'}`."
                    raise InputError(f"for seed {seed}, {error} {advice}") from None
            if (first := seeds.setdefault(pinned.weights or pinned.id, seed)) != seed:
                raise self.resolver.error(
                    (BASE,),
                    f"seeds {first} and {seed} get the same model ({base.describe()}), which "
                    "would count one pretraining run as two. Give each seed its own.",
                )

    def _add_seed(self, graph: ArmGraph, seed: int) -> None:
        arm = graph.arm
        keys, parents = graph.checkpoints.setdefault(seed, {}), graph.parents.setdefault(seed, {})
        first, seat = next(iter(arm.recipe.stages.values()), None), self.study.seat(seed)
        if not arm.runs:
            keys[BASE] = self._add_base(graph.base, first.own_seed(seed, seat) if first else seed)
        for name, planned in graph.stages.items():
            if arm.runs and name == TRAIN:
                continue
            if any(arm.recipe.data[source].sample == "per_seed" for source in planned.data):
                planned = self._plan_stage(graph, name, seed)
            stage, parent_name = planned.stage, arm.parent(name)
            own_seed = stage.own_seed(seed, seat)
            parent = self._add_base(graph.base, own_seed) if parent_name == BASE else keys[parent_name]
            if stage.at_step:
                parent = self._at_step(graph, seed, parent_name, stage.at_step)
            keys[name] = parents[name] = parent
            if planned.spec:
                label = (
                    name if stage.shared == 1 and not arm.control else f"{arm.name}/seed {own_seed}/{name}"
                )
                # A stage that draws nothing is one node for all seeds, which must not pass for replicates.
                own_seed = own_seed if stage.seeded else 0
                identity = planned.identity | {"parent": parent, "seed": own_seed}
                inputs = {"parent": parent} | {f"data:{source}": key for source, key in planned.data.items()}
                if read := self._checkpoints(graph, name, seed):
                    identity["checkpoints"] = read
                    inputs |= {f"checkpoint:{number}": key for number, key in enumerate(read)}
                spec = replace(planned.spec, seed=own_seed)
                if stage.carried():
                    with self.resolver.blaming("stages", name):
                        spec, inputs = carrying(spec, inputs, self.nodes)
                if "moments" in stage.carried():
                    inputs["optimiser"] = self.optimiser_state(parent)
                keys[name] = self.add(label, identity, spec, inputs)
                if stage.own_snapshots:
                    graph.saved[seed, name] = self._saved_by(keys[name])

    def _saved_by(self, key: str) -> dict[int, str]:
        """The snapshots of a command, which are known only once it has run."""
        result = result_of(self.resolver.stored(key), StageResult) or StageResult()
        steps = (saved["step"] for saved in result.get("saved", ()) if not saved["is_end"])
        return {step: self.snapshot(key, step, None) for step in steps}

    def _checkpoints(self, graph: ArmGraph, name: str, seed: int) -> list[str]:
        """The keys of the checkpoints that a stage such as `average` combines."""
        keys, steps = graph.checkpoints[seed], {n: planned.steps for n, planned in graph.stages.items()}
        steps |= {n: END for n, each in graph.stages.items() if each.spec and each.stage.own_snapshots}
        if run := graph.arm.runs.get(seed):
            steps[TRAIN] = run.end or max(step for each in graph.arm.runs.values() for step in each.steps)
        with self.resolver.blaming("stages", name):
            points = graph.stages[name].stage.checkpoints(graph.arm.parent(name), steps)
        self.allow_snapshots(len(points) * len(self.study.arms), ("stages", name))
        read = [self._at_step(graph, seed, at, step) if step else keys[at] for at, step in points]
        if not run and len(set(map(self._base_of, read))) > 1:
            raise self.resolver.error(
                ("stages", name),
                "these checkpoints come from different random initialisations, so their weights do not "
                "correspond. Let them all descend from one stage.",
            )
        return read

    def _base_of(self, key: str) -> str:
        return self._base_of(parent) if (parent := self.nodes[key].inputs.get("parent")) else key

    def _add_base(self, base: PlannedBase, seed: int) -> str:
        spec, inputs = base.spec, {"tokenizer": base.tokenizer}
        if spec.base.init:
            return self.add(
                f"base/seed {seed}", base.identity | {"seed": seed}, replace(spec, seed=seed), inputs
            )
        return self.add(f"base {spec.base.model}", base.identity, spec, inputs)

    def _plan_base(self, arm: Arm) -> PlannedBase:
        base, resolver = arm.recipe.base, self.resolver
        with resolver.blaming(BASE):
            assert not isinstance(base.model, tuple)
            model = resolver.model(base.model, base.revision, bool(base.parameters)) if base.model else None
            if model:
                check_dequantisable(model.location, model.config)
            named = resolver.model(base.tokenizer, None) if isinstance(base.tokenizer, str) else model
        identity, tokenizer_spec, vocab_size = self._plan_tokenizer(arm, named)
        tokenizer = self.add("tokenizer", identity | {"template": base.chat_template}, tokenizer_spec)
        if model:
            identity, config = {"model": model.id}, model.config
            spec = BaseModelSpec(base, model.location, model.revision)
        else:
            assert base.init
            identity, config = {"init": resolver.identity(base.init)}, config_of(base.init, vocab_size)
            spec = BaseModelSpec(base)
        identity["tokenizer"], parameters = tokenizer, base.parameters or estimate_parameters(config)
        tokenizer_files = named.tokenizer_files if named else None
        return PlannedBase(
            tokenizer, identity, spec, parameters, context_length(config), config, tokenizer_files
        )

    def _plan_tokenizer(
        self, arm: Arm, named: PinnedModel | None
    ) -> tuple[dict[str, Any], TokenizerSpec, int]:
        """The tokenizer's identity, its spec and the size of its vocabulary."""
        base, recipe, resolver = arm.recipe.base, arm.recipe, self.resolver
        if named:
            spec = TokenizerSpec(base, location=named.location, revision=named.revision)
            return {"from": named.tokenizer_id}, spec, named.config.get("vocab_size", 0)
        # A new model that never reads text needs only the symbols of its sources.
        if not base.tokenizer and all(stage.source_kind for stage in recipe.stages.values()):
            sources = [
                resolver.source(name, source) for name, source in recipe.data.items() if not source.has_rows
            ]
            if alphabet := tuple(dict.fromkeys(s for source in sources for s in source.settings.alphabet())):
                return {"alphabet": list(alphabet)}, TokenizerSpec(base, alphabet=alphabet), len(alphabet) + 1
        new = base.tokenizer if isinstance(base.tokenizer, NewTokenizer) else NewTokenizer()
        # These are the study's own sources and never an arm's, because all arms must share one tokenizer.
        file = self.study.file
        names = new.data or dict.fromkeys(name for stage in file.stages.values() for name in stage.sources())
        sources = [resolver.source(name, file.data[name]) for name in names if name in file.data]
        identity = resolver.identity(new) | {"data": [source.id for source in sources]}
        return identity, TokenizerSpec(base, new, tuple(sources)), new.vocab_size

    def _plan_stage(self, graph: ArmGraph, name: str, seed: int) -> PlannedStage:
        recipe, resolver, context = graph.arm.recipe, self.resolver, graph.base.context
        stage, before = recipe.stages[name], self._tokens_before(graph, name)
        if stage.skip or isinstance(stage, CheckpointsStage):
            return PlannedStage(stage, before)
        sources = {source: resolver.source(source, recipe.data[source]) for source in stage.sources()}
        with_rows = {n: source for n, source in sources.items() if source.settings.has_rows}
        with resolver.blaming("stages", name):
            views = {}
            if isinstance(stage, TrainedStage):
                stage = stage.planned(before, context)
                for n, pinned in with_rows.items():
                    streamed = pinned.settings.streams or pinned.settings.is_drawn()
                    views[n] = stage.data_view(n, streamed, context)
            identity: dict[str, Any] = {"name": name, "settings": resolver.identity(stage, Mark.INDIRECT)}
            stage = resolver.with_models(stage)
        seed = stage.own_seed(seed, self.study.seat(seed))
        draws = {n: draw_of(sources[n].settings, view, name, stage, seed) for n, view in views.items()}
        data = {n: self._add_data(sources[n], view, graph.base, draws[n]) for n, view in views.items()}
        precision, ids = self.study.file.precision, {n: source.id for n, source in with_rows.items()}
        spec = StageSpec(name, stage, precision, ids, recipe.base.trust_remote_code)
        if stage.trained:
            total = sum(phase.share for phase in stage.mix())
            identity["data"] = [
                [p.share / total, [[data[n], w] for n, w in p.weights.items()]] for p in stage.mix()
            ]
            identity["precision"] = precision
        for source in sources.keys() - with_rows.keys():
            assert isinstance(stage, TrainedStage)
            with resolver.blaming("data", source):
                world = stage.environment(sources[source].settings, context)
            identity["world"], spec = resolver.identity(world), replace(spec, world=world)
        if model := resolver.loaded_model(stage):
            with resolver.blaming("stages", name):
                check_dequantisable(model.location, model.config)
            spec = replace(spec, location=model.location, revision=model.revision)
        return PlannedStage(stage, before, spec, identity, data)

    def _tokens_before(self, graph: ArmGraph, name: str) -> int | None:
        recipe, parent_name = graph.arm.recipe, graph.arm.parent(name)
        if parent_name == BASE:
            return 0 if recipe.base.init else recipe.base.tokens_seen
        parent, at_step = graph.stages[parent_name], recipe.stages[name].at_step
        if parent.stage.own_snapshots and not parent.stage.skip:
            return None
        if at_step and at_step > (parent.steps or 0):
            length = (
                f"has {parent.steps} steps"
                if parent.steps
                else "needs its length in steps or tokens for that"
            )
            problem = f"cannot fork at step {at_step}: '{parent_name}' {length}."
            raise self.resolver.error(("stages", name, "at_step"), problem)
        read = parent.stage.exact_tokens(None if at_step == parent.steps else at_step) if parent.spec else 0
        return None if read is None or parent.tokens_before is None else parent.tokens_before + read

    def _add_data(self, source: PinnedSource, view: View, base: PlannedBase, draw: RngKey | None) -> str:
        settings = {name: value for name, value in asdict(view).items() if value is not None}
        identity: dict[str, Any] = {"source": source.id, "view": settings, "tokenizer": base.tokenizer}
        spec = DataSpec(source, view, base.spec.base.trust_remote_code, draw)
        return add_data(self, identity, spec, base.tokenizer)
