"""A study with its defaults written in, as an output folder holds it, and as a list of settings."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from forklab.errors import InputError
from forklab.study.base import Base
from forklab.study.document import Place
from forklab.study.evals import EvalSettings
from forklab.study.keying import Mark, marked
from forklab.study.load import Study, load_document
from forklab.study.schema import Recipe
from forklab.study.spec import Spec

# These keys of a study say where it runs and what it leaves behind, and change no result.
_PLACEMENT = ("keep", "tensorboard", "wandb", "resources", "data_resources")
_EXPANDED = (*Recipe.model_fields, "arms", "sweep", "control")  # Each arm's recipe stands for these keys.

Settings = dict[str, Any]  # By dotted key.
_Default = tuple[Place, Any]


def written_content(study: Study) -> dict[str, Any]:
    """The study as it was given, after `--set` and `--null`, in plain values."""
    return to_jsonable_python(study.document.content, fallback=str)


def resolved_content(study: Study) -> dict[str, Any]:
    """The study with every default written in, so that a release with other defaults runs the same work.

    A default stays out if writing it would change an arm, as when the arm gives the stage another kind.
    """
    if study.rung:  # Loading a ladder gives its first size, with all the arms and the larger sizes.
        study = load_document(study.document, study.folder, study.pins)
    meaning = _meaning(study)
    # A stage that carries its parent's settings has no defaults of its own.
    heirs = {
        ("stages", name) for arm in study.arms for name, stage in arm.recipe.stages.items() if stage.carried()
    }

    def with_harmless(content: dict[str, Any], defaults: list[_Default]) -> dict[str, Any]:
        tried = content
        for place, value in defaults:
            tried = _with_value(tried, place, value)
        try:
            document = replace(study.document, content=tried)
            if _meaning(load_document(document, study.folder, study.pins)) == meaning:
                return tried
        except InputError:
            pass
        if len(defaults) < 2:
            return content
        half = len(defaults) // 2
        return with_harmless(with_harmless(content, defaults[:half]), defaults[half:])

    written = written_content(study)
    defaults = [found for found in _defaults(study.file, written, ()) if found[0][:2] not in heirs]
    return with_harmless(written, defaults)


def _meaning(study: Study) -> list[Any]:
    own = {name: value for name, value in study.file if name not in _EXPANDED}
    arms = [(arm.name, arm.control, arm.recipe.model_dump()) for arm in study.fixed_arms()]
    return [to_jsonable_python(own), arms, *map(_meaning, study.larger)]


def _defaults(value: Any, given: Any, place: Place) -> Iterator[_Default]:
    """The settings that `given` leaves out, unless they are empty. A shorthand is left as it is."""
    if not isinstance(given, dict):
        return
    if isinstance(value, dict):
        for key in (key for key in given if key in value):
            yield from _defaults(value[key], given[key], (*place, key))
    elif isinstance(value, Spec):
        for name, field in type(value).model_fields.items():
            key, part = name if name in given else field.alias or name, getattr(value, name)
            if key in given:
                yield from _defaults(part, given[key], (*place, key))
            elif not (name in value.model_fields_set or isinstance(part, Spec) or part in (None, "", (), {})):
                yield (*place, key), to_jsonable_python(part)


def _with_value(content: dict[Any, Any], place: Place, value: Any) -> dict[Any, Any]:
    key, *rest = place
    return content | {key: _with_value(content[key], tuple(rest), value) if rest else value}


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_decimal(self, number: float) -> Any:
        # Readers of YAML 1.1, such as PyYAML, take `1e-05` for text.
        text = repr(number) if "." in repr(number) else repr(number).replace("e", ".0e")
        return self.represent_scalar("tag:yaml.org,2002:float", text)

    def represent_text(self, text: str) -> Any:
        # Only double quotes keep every kind of line break as it is.
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(float, _Representer.represent_decimal)


def as_yaml(content: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 10**6
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(content, text)
    return text.getvalue()


def study_settings(study: Study) -> Settings:
    """The settings that all arms share, apart from placement."""
    own = {name: value for name, value in study.file if name not in (*_EXPANDED, *_PLACEMENT)}
    return flat_settings(own)


def arm_settings(study: Study) -> dict[str, Settings]:
    """Each arm's base, data and stages. The first arm has them all, and the others only what they change."""
    whole = {arm.name: flat_settings(arm.recipe) | {"control": arm.control} for arm in study.fixed_arms()}
    for arm in study.fixed_arms():  # The order of the stages says which one continues which.
        whole[arm.name] |= {f"stages.{name}.from": arm.parent(name) for name in arm.recipe.stages}
    name, first = next(iter(whole.items()))
    changes = {
        arm: {key: own.get(key) for key in first | own if own.get(key) != first.get(key)}
        for arm, own in whole.items()
    }
    return changes | {name: first}


def _plain(value: Any) -> Any:
    # pydantic 2.10 builds a spec's serializer only when the spec itself is asked to dump.
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    return (
        value.model_dump(mode="json", by_alias=True) if isinstance(value, Spec) else to_jsonable_python(value)
    )


def flat_settings(value: Any, key: str = "") -> Settings:
    """Settings by their dotted keys, in one spelling, without those that only say how a node runs."""
    if isinstance(value, Spec):
        # What a base or an eval leaves out of keys, such as `tokens_seen` or `role`, still shapes results.
        left_out = set() if isinstance(value, Base | EvalSettings) else marked(value, Mark.UNKEYED)
        fields = type(value).model_fields
        value = {fields[name].alias or name: part for name, part in value if name not in left_out}
    if not isinstance(value, dict):
        return {key: _plain(value)}
    flat: Settings = {}
    for name, part in value.items():
        flat |= flat_settings(part, f"{key}.{name}" if key else str(name))
    return flat
