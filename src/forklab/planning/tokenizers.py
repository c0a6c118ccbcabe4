"""Keeping measures per token out of comparisons between models that split text differently."""

from collections.abc import Iterable, Mapping

from forklab.planning.graph import ArmGraph, Graph
from forklab.planning.models import PinnedModel
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.study.arms import BASE
from forklab.study.checkpoints import TRAIN
from forklab.study.contrasts import ContrastSettings, StagePoint, parse_point
from forklab.study.evals import EvalSettings
from forklab.study.references import measured_stages

# For each arm and stage, a digest of each vocabulary that its seeds have.
Vocabularies = Mapping[tuple[str, str], frozenset[str]]


def vocabularies(graph: Graph, arms: list[ArmGraph]) -> Vocabularies:
    """A model that could not be pinned is left out, since a run plans again once it has been fetched."""
    found: dict[tuple[str, str], frozenset[str]] = {}
    for own in (own for arm in arms for own in arm.by_base()):
        by_stage = {BASE: _of_base(graph, own)} if graph.study.file.has_base() else {}
        for name, stage in own.arm.recipe.stages.items():
            if own.arm.runs and name == TRAIN:
                by_stage[name] = own.base.tokenizer_files or UNRESOLVED
                continue
            model = graph.resolver.loaded_model(stage) if stage.own_tokenizer and not stage.skip else None
            by_stage[name] = _of_model(model) if model else by_stage[own.arm.parent(name)]
        for name, digest in by_stage.items():
            known = found.get((own.arm.name, name), frozenset())
            found[own.arm.name, name] = known if digest.startswith(UNRESOLVED) else known | {digest}
    return found


def _of_base(graph: Graph, arm: ArmGraph) -> str:
    base = arm.arm.recipe.base
    if isinstance(base.tokenizer, str):
        return _of_model(graph.resolver.model(base.tokenizer, None))
    if isinstance(base.model, str):
        return _of_model(graph.resolver.model(base.model, base.revision, bool(base.parameters)))
    return digest_of(graph.nodes[arm.base.tokenizer].identity | {"template": None})


def _of_model(model: PinnedModel) -> str:
    return model.vocabulary or model.tokenizer_files or model.tokenizer_id


def differ(found: Vocabularies, arms: Iterable[str], stages: Iterable[str]) -> bool:
    stages = list(stages)
    return len({digest for arm in arms for stage in stages for digest in found[arm, stage]}) > 1


def main_metrics(graph: Graph, found: Vocabularies) -> dict[str, str]:
    """Each eval's main metric. If any loss is measured with two tokenizers, all losses are per byte."""
    file = graph.study.file
    losses = [name for name, spec in file.evals.items() if spec.per_byte]
    stages = {stage for name in losses for stage in measured_stages(file, name)}
    mixed = differ(found, (arm.name for arm in graph.study.arms), stages)
    return {
        name: spec.per_byte if mixed and spec.per_byte else spec.metric for name, spec in file.evals.items()
    }


def check_contrasts(graph: Graph, found: Vocabularies, metrics: Mapping[str, str]) -> None:
    """Refuses a measure per token across tokenizers, and a number that could be meant in either unit."""
    file = graph.study.file
    for name, contrast in file.contrasts.items():
        points = [parse_point(stage) for stage in contrast.stages()]
        mixed = any(differ(found, arms, (p.stage for p in points)) for arms in _compared(graph, contrast))
        problems = [
            _problem(contrast, each, file.evals[each], metrics[each], mixed) for each in contrast.evals()
        ]
        problems += [_point_problem(point, file.evals, metrics, mixed) for point in points if point.progress]
        if problem := next(filter(None, problems), None):
            raise graph.resolver.error(("contrasts", name), problem)


def _compared(graph: Graph, contrast: ContrastSettings) -> list[list[str]]:
    """The sets of arms whose scores a contrast sets against each other."""
    arms = graph.study.arms
    named = [a for a in arms if not contrast.arm or {a.name, a.family} & set(contrast.arms())]
    sets = [
        [arm.name, arm.control] if arm.control and contrast.with_control() else [arm.name] for arm in named
    ]
    in_pairs = contrast.with_control() or not contrast.compares_arms
    if in_pairs and not contrast.factors() and not contrast.tune:
        return sets
    return [[name for names in sets for name in names]]


def _problem(contrast: ContrastSettings, name: str, spec: EvalSettings, main: str, mixed: bool) -> str:
    metric = contrast.metric or main
    if mixed and metric in spec.per_token:
        fix = f"Write `metric: {spec.per_byte}`" if spec.per_byte else "Compare models with one tokenizer"
        return (
            f"it compares models with different tokenizers, and '{metric}' of '{name}' is per token. {fix}."
        )
    if metric != spec.metric and not contrast.metric and (keys := contrast.keys_with_units()):
        return (
            f"the study's models have different tokenizers, so '{name}' is measured in {main} and not per "
            f"token. Write `metric: {main}`, and give `{keys[0]}` in that unit."
        )
    return ""


def _point_problem(
    point: StagePoint, evals: Mapping[str, EvalSettings], metrics: Mapping[str, str], mixed: bool
) -> str:
    name, metric = point.eval_and_metric()
    per_token = point.logged == "loss" if point.logged else (metric or metrics[name]) in evals[name].per_token
    if mixed and per_token:
        return (
            f"'{point.progress}' is per token, so it cannot match models with different tokenizers. "
            "Match them on a rate, or on the bits_per_byte of a `loss` eval."
        )
    if not point.logged and not metric and point.level is not None and metrics[name] != evals[name].metric:
        return (
            f"the study's models have different tokenizers, so '{name}' is measured in {metrics[name]}. "
            f"Write {name}.{metrics[name]}, and give its level in that unit."
        )
    return ""
