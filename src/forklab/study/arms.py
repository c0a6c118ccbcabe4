"""Expanding `arms` and `sweep` into one recipe per arm, and finding where the arms differ."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from forklab.errors import InputError, SettingError, suggest
from forklab.redaction import redact_value, redact_words
from forklab.study.checkpoints import SavedRun
from forklab.study.document import Blame, Document, Model, Place, validate
from forklab.study.keying import Mark, marked
from forklab.study.overrides import merge, nest
from forklab.study.schema import Recipe, StudyFile
from forklab.study.sources import SourceFilter
from forklab.study.spec import Label, Spec, parse_count
from forklab.study.training import LoopSettings

MAX_ARMS = 2000  # after the sweep
MAX_RUNS = 100_000  # arms × seeds × stages
BASE = "base"
NULL_ARM = "reshuffled"


@dataclass(frozen=True)
class Arm:
    name: str
    family: str  # its name under `arms:`
    control: str | None  # the control at the same point of the sweep
    factors: dict[str, str]
    recipe: Recipe
    inherited: dict[str, set[str]] = field(default_factory=dict)  # By stage, the settings from its parent.
    label: str = ""
    runs: dict[int, SavedRun] = field(default_factory=dict)  # By seed, in a study of `checkpoints`.

    def parent(self, stage: str) -> str:
        names = [BASE, *self.recipe.stages]
        return self.recipe.stages[stage].from_ or names[names.index(stage) - 1]

    def parents(self, stage: str) -> tuple[str, ...]:
        """The stages whose weights a stage reads. A skipped stage reads only its parent's."""
        settings = self.recipe.stages[stage]
        return tuple(dict.fromkeys([self.parent(stage), *(() if settings.skip else settings.named_stages())]))

    def trained_parent(self, stage: str) -> str:
        """The stage that made its starting point, or `base`."""
        parent = self.parent(stage)
        return self.trained_parent(parent) if parent != BASE and self.recipe.stages[parent].skip else parent

    def factor_values(self) -> dict[str, float]:
        numbers = {factor: _number(level) for factor, level in self.factors.items()}
        return {factor: number for factor, number in numbers.items() if number is not None}


@dataclass(frozen=True)
class _Change:
    place: Place  # where the file states it
    values: dict[str, Any]  # by stage name, `base` or `data`
    dotted: int = 0  # The length of its dotted key, counted from `stages`, if it has one.


def expand_arms(study: StudyFile, document: Document) -> list[tuple[Arm, Blame]]:
    """Each arm, with the function that points an error in its recipe to the line that caused it."""
    written = {name: dict(values or {}) for name, values in study.arms.items()}
    labels = {name: _take_label(name, values, study, document) for name, values in written.items()}
    families = {name: _arm_changes(name, values) for name, values in written.items()} or {"main": []}
    control = study.control or next(iter(families))
    if control not in families:
        raise document.error(("control",), f"there is no arm '{control}'. {suggest(control, families)}")
    factors = _factors(study, document)
    count = len(families) * math.prod(map(len, factors.values()))
    if count > MAX_ARMS or count * max((len(study.seeds), *study.looks())) * len(study.stages) > MAX_RUNS:
        raise document.error(
            ("sweep",) if factors else ("arms",),
            f"this makes {count:,} arms; the limits are {MAX_ARMS:,} arms, and {MAX_RUNS:,} for "
            "arms × seeds × stages. Split the study; its parts can share a store.",
        )
    arms = []
    for levels in itertools.product(*factors.values()):
        point = dict(zip(factors, levels, strict=True))
        suffix = f"[{','.join(f'{factor}={level}' for factor, level in point.items())}]" if point else ""
        for family, own in families.items():
            # The arm comes last, so that what defines it holds at every point of the sweep.
            changes = [*(factors[factor][level] for factor, level in point.items()), *own]
            blame = _blame(document, changes)
            recipe = validate(Recipe, _apply(document, changes), blame)
            against = None if family == control else control + suffix
            arm = Arm(family + suffix, family, against, point, recipe, label=labels.get(family, ""))
            arms.append((arm, blame))
    return arms


def _arm_changes(arm: str, values: dict[str, Any]) -> list[_Change]:
    """A dotted key, as in `window.data.web: 0` or `window: {data.web: 0}`, changes that one value."""
    place, whole, dotted = ("arms", arm), dict[str, Any](), dict[str, Any]()
    for key, value in values.items():
        if "." in key:
            dotted[key.removeprefix("stages.")] = value
        elif isinstance(value, dict):
            whole[key] = {inner: part for inner, part in value.items() if "." not in inner}
            dotted |= {f"{key}.{inner}": part for inner, part in value.items() if "." in inner}
        else:
            whole[key] = value
    singles = (
        _Change(place, nest(key.split("."), value), key.count(".") + 2) for key, value in dotted.items()
    )
    return [_Change(place, whole), *singles]


class _Labelled(Spec):
    label: Label


def _take_label(arm: str, values: dict[str, Any], study: StudyFile, document: Document) -> str:
    """Removes an arm's `label` from its changes, unless those are the changes to a stage of that name."""
    if "label" not in values or ("label" in study.stages and not isinstance(values["label"], str)):
        return ""
    given = {"label": values.pop("label")}
    return validate(_Labelled, given, lambda place, text: document.error(("arms", arm, *place), text)).label


def with_inherited(arm: Arm, blame: Blame) -> Arm:
    """Gives each stage the settings that it takes from its parent. The arm's names must be checked."""
    stages, inherited = dict(arm.recipe.stages), dict[str, set[str]]()
    for name, stage in arm.recipe.stages.items():
        if stage.skip or not isinstance(stage, LoopSettings):
            continue
        parent = arm.trained_parent(name)
        given = {key: getattr(stage, key) for key in stage.model_fields_set}
        taken = stage.inherited(stages.get(parent))
        if inherited.setdefault(name, taken.keys() - given.keys()):
            stages[name] = stage = _validate_stage(type(stage), taken | given, name, blame)
        try:
            stage.check_parent(stages.get(parent), parent)
        except SettingError as error:
            raise blame(("stages", name, error.key), str(error)) from None
    return replace(arm, recipe=arm.recipe.model_copy(update={"stages": stages}), inherited=inherited)


def _validate_stage(kind: type[Model], settings: dict[str, Any], name: str, blame: Blame) -> Model:
    return validate(kind, settings, lambda place, problem: blame(("stages", name, *place), problem))


def _factors(study: StudyFile, document: Document) -> dict[str, dict[str, _Change]]:
    last_words = Counter(key.rsplit(".", 1)[-1] for key in study.sweep)
    factors = {}
    for key, given in study.sweep.items():
        if isinstance(given, dict):
            levels = {level: _Change(("sweep", key, level), values or {}) for level, values in given.items()}
        else:
            path = key.removeprefix("stages.").split(".")
            levels = {
                label: _Change(("sweep", key), nest(path, value), len(path) + 1)
                for label, value in _labelled(given).items()
            }
        if not levels or len(levels) < len(given):
            raise document.error(("sweep", key), "list each value once, and at least one.")
        word = key.rsplit(".", 1)[-1]
        factors[word if last_words[word] == 1 else key] = levels
    return factors


def _labelled(values: Iterable[Any]) -> dict[str, Any]:
    """Labels go into arms' names, so secrets are hidden. Labels that end up alike are numbered."""
    distinct = {_label(value): value for value in values}.values()
    labels = [_label(redact_value(value)) for value in distinct]
    counts = Counter(labels)
    return {
        label if counts[label] == 1 else f"{label} ({number})": value
        for number, (label, value) in enumerate(zip(labels, distinct, strict=True), start=1)
    }


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _number(level: str) -> float | None:
    for read in (float, parse_count):
        try:
            number = float(read(level))
        except ValueError:
            continue
        return number if math.isfinite(number) else None
    return None


def _apply(document: Document, changes: list[_Change]) -> dict[str, Any]:
    content = {key: value for key, value in document.content.items() if key in Recipe.model_fields}
    for change in changes:
        for name, values in change.values.items():
            place, known = (*change.place, name), [*content["stages"], BASE, "data"]
            if name not in known:
                raise document.error(place, f"there is no stage '{name}'. {suggest(name, known)}")
            if values is None:
                raise document.error(place, "say what changes; {skip: true} leaves a stage out.")
            new = {name: values} if name in (BASE, "data") else {"stages": {name: values}}
            content = merge(content, new, dotted=change.dotted)
    return content


def _blame(document: Document, changes: list[_Change]) -> Blame:
    def blame(place: Place, problem: str) -> InputError:
        inner = place[1:] if place[:1] == ("stages",) else place
        for change in reversed(changes):
            values = change.values.get(str(inner[0])) if inner else None
            if values is not None and (len(inner) == 1 or not isinstance(values, dict) or inner[1] in values):
                swept_setting = change.place[0] == "sweep" and len(change.place) == 2
                return document.error(change.place if swept_setting else (*change.place, *inner), problem)
        return document.error(place, problem)

    return blame


def differences(arm: Arm, control: Arm) -> Iterator[tuple[str, str, str, str]]:
    """Where an arm differs: the stage or `base`, the setting, the control's value and the arm's."""
    for place in (BASE, *arm.recipe.stages):
        theirs, ours = _settings(control, place), _settings(arm, place)
        changed = [key for key in theirs | ours if theirs.get(key) != ours.get(key)]
        # A stage of another kind, or a source of another name, differs in every setting, which adds nothing.
        if "kind" in changed:
            changed = [key for key in changed if key in theirs and key in ours]
        for key in (key for key in changed if not (key.startswith("data.") and "data" in changed)):
            yield place, key, _show(theirs.get(key)), _show(ours.get(key))


def _settings(arm: Arm, place: str) -> dict[str, Any]:
    if place == BASE:
        return _flatten(arm.recipe.base)
    stage = arm.recipe.stages[place]
    settings = _flatten(stage) | {"from": arm.parent(place), "data": stage.describe_data()}
    for name in stage.sources():
        settings |= _flatten(arm.recipe.data[name], f"data.{name}.")
    return settings


def _flatten(spec: Spec, prefix: str = "") -> dict[str, Any]:
    flat, unkeyed = dict[str, Any](), marked(spec, Mark.UNKEYED)
    for name, info in type(spec).model_fields.items():
        value = getattr(spec, name)
        value = value.describe() if isinstance(value, SourceFilter) else value
        if name == "params" and isinstance(value, dict):
            flat |= {f"{prefix}params.{key}": each for key, each in value.items()}
        elif name not in unkeyed:
            key = prefix + (info.alias or name)
            flat |= _flatten(value, f"{key}.") if isinstance(value, Spec) else {key: value}
    return flat


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(redact_words([_show(part) for part in value])) or "none"
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
