"""Checking that every name in a study refers to something."""

from collections.abc import Collection, Iterable

from forklab.errors import suggest
from forklab.kinds import SOURCES
from forklab.study.arms import BASE, Arm
from forklab.study.base import NewTokenizer
from forklab.study.document import Document, Place
from forklab.study.evals import BaseEval
from forklab.study.schema import Recipe, StudyFile
from forklab.study.stages import BaseStage
from forklab.study.validation import Blame

PARENT = "parent"
_RESERVED = {"stages": (BASE, PARENT, "data"), "evals": ("overall",), "data": ("data",)}


def check_names(study: StudyFile, document: Document) -> None:
    for section, reserved in _RESERVED.items():
        for name in set(reserved) & set(getattr(study, section)):
            raise document.error((section, name), f"the name '{name}' is reserved. Choose another.")


def check_arm(arm: Arm, study: StudyFile, blame: Blame) -> None:
    recipe, earlier, foreign = arm.recipe, [BASE], set[str]()
    if isinstance(recipe.base.tokenizer, NewTokenizer):
        _need(recipe.base.tokenizer.data, study.data, "source", (BASE, "tokenizer", "data"), blame)
    for name, stage in recipe.stages.items():
        _need(stage.sources(), recipe.data, "source", ("stages", name, "data"), blame)
        _check_source_kinds(stage, recipe, ("stages", name, "data"), blame)
        parent = arm.parent(name)
        _need([parent], earlier, "earlier stage", ("stages", name, "from"), blame)
        if stage.shared and parent != BASE and not recipe.stages[parent].shared:
            problem = f"it follows '{parent}', which is not shared. Share that too."
            raise blame(("stages", name, "shared"), problem)
        if stage.at_step and (parent == BASE or recipe.stages[parent].skip):
            problem = f"'{parent}' has no steps. For a Hub model, set base.revision."
            raise blame(("stages", name, "at_step"), problem)
        if (stage.own_tokenizer and not stage.skip) or parent in foreign:
            foreign.add(name)
        if parent in foreign and stage.trained and not stage.skip:
            problem = "a published checkpoint has its own tokenizer. To train it, make it a base."
            raise blame(("stages", name), problem)
        earlier.append(name)
    for name, spec in study.evals.items():
        _check_source_kinds(spec, recipe, ("evals", name, "data"), blame)
    fixed = {name for spec in study.evals.values() if not spec.follows_arms for name in spec.sources()}
    for name in fixed & set(study.data):
        if recipe.data[name] != study.data[name]:
            problem = "an eval reads this source, so it must be the same in all arms. Add a copy."
            raise blame(("data", name), problem)
    for name, source in recipe.data.items():
        if labelled := source.filter and source.filter.labelled:
            _need([labelled], study.data, "source", ("data", name, "filter", "labelled"), blame)
            if study.data[labelled].filter or recipe.data[labelled] != study.data[labelled]:
                problem = "a filter is fitted on it, so it must be unfiltered and the same in all arms."
                raise blame(("data", labelled), f"{problem} Add a copy.")


def check_measurements(study: StudyFile, arms: list[Arm], document: Document) -> None:
    blame, stages = document.error, [BASE, *study.stages]
    for name, spec in study.evals.items():
        _need(spec.sources(), study.data, "source", ("evals", name, "data"), blame)
        _need(spec.after, stages, "stage", ("evals", name, "after"), blame)
        _need(spec.every, study.stages, "stage", ("evals", name, "every"), blame)
        _need(spec.references(), [*stages, PARENT], "stage", ("evals", name), blame)
    for name, contrast in study.contrasts.items():
        place = ("contrasts", name)
        _need(contrast.evals(), study.evals, "eval", (*place, "eval"), blame)
        _need(contrast.stages(), stages, "stage", place, blame)
        _need(contrast.arms(), {arm.family for arm in arms}, "arm", place, blame)
        _need(contrast.factors(), arms[0].factors, "swept factor", (*place, "over"), blame)
        for eval_name in contrast.evals():
            spec = study.evals[eval_name]
            if contrast.metric and not spec.has_metric(contrast.metric):
                problem = f"'{eval_name}' has no such metric. Its main one is '{spec.metric}'."
                raise blame((*place, "metric"), problem)
            for stage in set(contrast.stages()) - set(measured_stages(study, eval_name)):
                problem = f"'{eval_name}' does not run after '{stage}'. Add it to evals.{eval_name}.after."
                raise blame(place, problem)


def measured_stages(study: StudyFile, eval_name: str) -> tuple[str, ...]:
    spec = study.evals[eval_name]
    return tuple(dict.fromkeys([*spec.after, *spec.every])) or tuple(study.stages) or (BASE,)


def _check_source_kinds(spec: BaseStage | BaseEval, recipe: Recipe, place: Place, blame: Blame) -> None:
    for name in (name for name in spec.sources() if name in recipe.data):
        source, needed = recipe.data[name], spec.source_kind
        if needed and not isinstance(source, SOURCES.load(needed)):
            raise blame(place, f"'{name}' is not a {needed}. Name a source that has the key '{needed}'.")
        if not needed and not source.has_rows:
            raise blame(place, f"'{name}' has no rows for '{spec.kind}' to read. Use {source.read_by}.")


def _need(names: Iterable[str], known: Collection[str], what: str, place: Place, blame: Blame) -> None:
    for name in names:
        if name not in known:
            raise blame(place, f"there is no {what} '{name}'. {suggest(name, known)}")
