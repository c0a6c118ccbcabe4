"""The nodes that measure a study: items, evals, judges and overlap scans."""

from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import product
from typing import Any

from forklab.evals.base import BaseEval, evals_of, names_in
from forklab.evals.judges.base import BaseJudge
from forklab.nodes.evals import CheckSpec, ColumnsSpec, EvalSpec, ItemsSpec, JudgeSpec
from forklab.nodes.stage import StageSpec
from forklab.planning.graph import ArmGraph, Graph
from forklab.planning.scan_graph import add_scans, evals_of_training_data
from forklab.planning.tokenizers import Vocabularies, check_contrasts, main_metrics, vocabularies
from forklab.study.arms import BASE
from forklab.study.contrasts import parse_point
from forklab.study.keying import Mark, marked
from forklab.study.references import PARENT, check_steps, during_stages, measured_stages
from forklab.study.schema import Recipe


@dataclass(frozen=True)
class EvalCell:
    arm: str
    seed: int
    stage: str  # a stage's name, `base`, or STAGE@STEP
    eval: str
    key: str
    judges: dict[str, str] = field(default_factory=dict)  # Keys, by the ending of the judge's metrics.


@dataclass(frozen=True)
class EvalGraph:
    items: dict[str, str]  # eval name -> key
    cells: list[EvalCell]
    overlaps: list[str]
    of_training_data: frozenset[str]  # The evals that measure a trained source on purpose.
    metrics: dict[str, str]  # Each eval's main metric.
    vocabularies: Vocabularies


@dataclass(frozen=True)
class _PlannedEval:
    """One eval, which all seeds and stages have in common."""

    name: str
    settings: BaseEval
    items: str  # The key of its items.
    prompts: str  # What stands for its items in the keys of its replies. A scorer's labels are left out.
    identity: dict[str, Any]
    judges: dict[str, tuple[dict[str, Any], JudgeSpec]]  # Each judge's identity and spec, by ending.


def add_evals(graph: Graph, arms: list[ArmGraph]) -> EvalGraph:
    file, cells = graph.study.file, []
    found = vocabularies(graph, arms)
    metrics = main_metrics(graph, found)
    check_contrasts(graph, found, metrics)
    evals = [_plan_eval(graph, name, file) for name in file.evals]
    for name, settings in file.evals.items():
        lengths = ((arm.stages[stage].steps or 0, n) for arm in arms for stage, n in settings.every.items())
        graph.allow_snapshots(sum(steps // every for steps, every in lengths), ("evals", name, "every"))
    for common in evals:
        measured = []
        for arm in arms:
            planned = (
                _plan_eval(graph, common.name, arm.arm.recipe) if common.settings.follows_arms else common
            )
            for own in arm.by_base():
                check = _add_check(graph, planned, own)
                for seed in own.checkpoints:
                    points = _points(graph, planned, own, seed)
                    measured += [(planned, _cell(graph, planned, own, seed, check, *at)) for at in points]
        replies = {(cell.arm, cell.seed, cell.stage): cell.key for _, cell in measured}
        cells += [_judged(graph, planned, cell, replies) for planned, cell in measured]
    for arm in arms:
        _add_reward_checks(graph, arm)
        check_steps(file, arm.arm, {name: s.steps for name, s in arm.stages.items()}, graph.resolver.error)
    items = {planned.name: planned.items for planned in evals}
    trained = evals_of_training_data(graph.study)
    searched = sorted({key for name, key in items.items() if name not in trained})
    return EvalGraph(items, cells, add_scans(graph, searched) if searched else [], trained, metrics, found)


def _plan_eval(graph: Graph, name: str, recipe: Recipe) -> _PlannedEval:
    resolver, settings = graph.resolver, evals_of(graph.study.file)[name]
    sampler = settings.sampler()
    sources = tuple(resolver.source(source, recipe.data[source]) for source in settings.sources())
    with resolver.blaming("evals", name):
        for_items = {
            "settings": resolver.identity(sampler, Mark.INDIRECT, Mark.MEASUREMENT_ONLY),
            "data": [source.id for source in sources],
            **{f"version of {library}": _version(library) for library in settings.libraries},
        }
        for_measurement, judges = resolver.identity(sampler, Mark.INDIRECT, Mark.ITEMS_ONLY), {}
        for ending, judge in settings.judges().items():
            model = resolver.loaded_model(judge)
            located = {"model": model.location, "revision": model.revision} if model else {}
            identity = resolver.identity(judge)
            judges[ending] = identity, JudgeSpec(resolver.with_models(judge).model_copy(update=located))
    label, items_spec = f"items of {name}", ItemsSpec(name, settings, sources, _named(graph, settings))
    prompts = resolver.node(label, for_items, items_spec).key
    if sampler is not settings:
        labels = {key: getattr(settings, key) for key in sorted(marked(settings, Mark.ITEMS_ONLY))}
        for_items = {"rows of": prompts, **labels}
    items = graph.add(label, for_items, items_spec)
    for of_judge, spec in judges.values():
        if spec.judge.reads_row():
            check = ColumnsSpec(f"evals.{name}", spec.judge)
            graph.add(f"columns of {name}", {"items": items, "judge": of_judge}, check, {"items": items})
    identity = {"settings": for_measurement, "items": prompts, "bf16": graph.study.file.precision == "bf16"}
    return _PlannedEval(name, settings, items, prompts, identity, judges)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # A plan needs no extra, and a run says how to install it.
        return None


def _points(graph: Graph, planned: _PlannedEval, arm: ArmGraph, seed: int) -> list[tuple[str, str, str]]:
    """Where an eval runs: the name in the results, the checkpoint, and the checkpoint before its stage."""
    points, every = [], during_stages(graph.study.file, planned.name)
    for stage in measured_stages(graph.study.file, planned.name):
        key = arm.checkpoints[seed][stage]
        parent = key if stage == BASE else arm.parents[seed][stage]
        if (seed, stage) in arm.saved and stage in every:
            saved = arm.saved[seed, stage]
            saved = ({0: parent} if arm.stages[stage].spec else {}) | saved
            points += [
                (f"{stage}@{step}", at, parent) for step, at in saved.items() if step % every[stage] == 0
            ]
        elif stage in every and not arm.stages[stage].stage.skip:
            steps = arm.stages[stage].steps
            if steps is None:
                place = ("evals", planned.name, "every")
                raise graph.resolver.error(place, f"'{stage}' needs its length in steps or tokens for this.")
            during = range(0, steps, every[stage])
            points += [(f"{stage}@{step}", graph.snapshot(key, step, steps), parent) for step in during]
        points.append((stage, key, parent))
    return points


def _cell(
    graph: Graph,
    planned: _PlannedEval,
    arm: ArmGraph,
    seed: int,
    check: str | None,
    stage: str,
    model: str,
    parent: str,
) -> EvalCell:
    settings, label = planned.settings, f"{arm.arm.name}/seed {seed}/{stage}: {planned.name}"
    references = {n: parent if n == PARENT else arm.checkpoints[seed][n] for n in settings.references()}
    own_seed, node = seed if settings.is_random() else 0, graph.nodes[model]
    identity = planned.identity | {"model": model, "references": list(references.values()), "seed": own_seed}
    vllm = graph.study.file.vllm if settings.reply_tokens() else None
    identity |= {"vllm": graph.resolver.identity(vllm)} if vllm else {}
    spec = EvalSpec(
        vllm=vllm,
        eval=settings,
        made_by=node.spec.stage if isinstance(node.spec, StageSpec) else None,
        parent=node.inputs.get("parent"),
        seed=own_seed,
        precision="bf16" if identity["bf16"] else "fp32",
        trust_remote_code=arm.arm.recipe.base.trust_remote_code,
    )
    inputs = {"model": model, "items": planned.items} | {f"reference:{n}": k for n, k in references.items()}
    inputs |= {"check": check} if check else {}
    return EvalCell(arm.arm.name, seed, stage, planned.name, graph.add(label, identity, spec, inputs))


def _judged(
    graph: Graph, planned: _PlannedEval, cell: EvalCell, replies: dict[tuple[str, int, str], str]
) -> EvalCell:
    """Adds the cell's judges. Their keys leave out the items, so a new `group` judges nothing again."""
    judges = {}
    for ending, (judge, spec) in planned.judges.items():
        read = {"replies": cell.key}
        if spec.judge.compares:
            if not (others := _replies_of_control(graph, cell, replies)):
                continue
            read["others"] = others
        label = f"{cell.arm}/seed {cell.seed}/{cell.stage}: {cell.eval}, judged by {spec.judge.kind}"
        judges[ending] = graph.add(label, read | {"judge": judge}, spec, read | {"items": planned.items})
    return replace(cell, judges=judges)


def _replies_of_control(graph: Graph, cell: EvalCell, replies: dict[tuple[str, int, str], str]) -> str | None:
    """The key of the control's replies at the same point. A control is compared with its own replies."""
    controls, place = {arm.name: arm.control for arm in graph.study.arms}, ("evals", cell.eval)
    if not any(controls.values()):
        raise graph.resolver.error(place, "it compares each arm with the control. Add a second arm.")
    control = controls[cell.arm] or cell.arm
    if cell.seed not in graph.study.seeds(control):
        return None  # An interim report has only the seeds that each arm has finished.
    if (control, cell.seed, cell.stage) not in replies:
        if graph.study.file.stages[parse_point(cell.stage).stage].own_snapshots:
            return None
        problem = f"it compares {cell.arm} with {control}, which has no checkpoint {cell.stage}."
        raise graph.resolver.error(place, f"{problem} Give them equal steps, or remove `every`.")
    return replies[control, cell.seed, cell.stage]


def _named(graph: Graph, settings: BaseEval) -> tuple[str, ...]:
    """What the evals and the rewards that read this eval's sources name, such as the column of a check."""
    own, study = set(settings.sources()), graph.study
    evals = [spec for spec in evals_of(study.file).values() if own.intersection(spec.sources())]
    stages = (s for arm in study.arms for s in arm.recipe.stages.values() if own.intersection(s.sources()))
    rewards = [part for stage in stages for part in stage.nested() if isinstance(part, BaseJudge)]
    return tuple(sorted({name for spec in (*evals, *rewards) for name in names_in(spec)}))


def _add_reward_checks(graph: Graph, arm: ArmGraph) -> None:
    """Adds a check that each training row has the columns that the stage's reward reads."""
    for name, planned in arm.stages.items():
        judges = [part for part in planned.stage.nested() if isinstance(part, BaseJudge) and part.reads_row()]
        for judge, (source, data) in product(judges, planned.data.items()):
            identity = {"data": data, "judge": graph.resolver.identity(judge)}
            graph.add(f"columns of {source}", identity, ColumnsSpec(f"stages.{name}", judge), {"data": data})


def _add_check(graph: Graph, planned: _PlannedEval, arm: ArmGraph) -> str | None:
    """Adds the node that renders the eval's prompts before any training, if it has prompts."""
    reply_tokens, openers = planned.settings.reply_tokens() or 0, planned.settings.openers()
    # An eval that samples nothing needs no room for a reply, but the template may still refuse its chats.
    replies = reply_tokens or openers
    if not replies and not planned.settings.renders_chats():
        return None
    context = arm.base.context if replies else None
    if context and reply_tokens and graph.study.file.vllm:
        context -= 1  # vLLM also counts a reply's last token, which the model never reads.
    inputs = {"items": planned.items, "tokenizer": arm.base.tokenizer}
    identity: dict[str, Any] = {
        **inputs,
        "items": planned.prompts,
        "context": context,
        "max_new_tokens": reply_tokens,
    }
    identity |= {"openers": list(openers)} if openers else {}
    spec = CheckSpec(planned.name, context, reply_tokens, arm.arm.recipe.base.trust_remote_code, openers)
    return graph.add(f"prompts of {planned.name}", identity, spec, inputs)
