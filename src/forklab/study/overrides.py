"""Changing a study's values: the one merge behind arms, sweeps and `--set`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from forklab.errors import InputError
from forklab.kinds import SOURCES, STAGES
from forklab.study.base import as_base
from forklab.study.document import Document, Place, parse_document
from forklab.study.schema import StudyFile

_PATH_KEYS = {"path", "base", "model", "tokenizer", "world", "filter"}


def merge(old: Any, new: Any, place: Place = (), dotted: int = 0) -> Any:
    """Mappings merge by key. Lists, a stage's `data` and a different base model replace what was there.

    `dotted` is the length of the dotted key that `new` was nested from. One that ends within a mix names
    a single weight, so the other sources stay.
    """
    if place == ("base",):
        old, new = as_base(old), as_base(new)
    if isinstance(old, str) and _adds_to_a_filter(new, place):
        old = {"path": old}
    if isinstance(old, str) and _changes_weights(new, place, dotted):
        old = {old: 1}
    if not (isinstance(old, dict) and isinstance(new, dict)) or _replaces(old, new, place, dotted):
        return new
    given = {key for key, value in new.items() if value is not None}
    unset = _contradicted(old, given, place[0]) if len(place) == 2 else set()
    merged = {key: value for key, value in old.items() if key not in unset}
    return merged | {key: merge(merged.get(key), value, (*place, key), dotted) for key, value in new.items()}


def _adds_to_a_filter(new: Any, place: Place) -> bool:
    """Whether these are settings, such as `at_random`, for a saved filter that is named by its folder."""
    is_filter = len(place) == 3 and (place[0], place[2]) == ("data", "filter")
    return is_filter and isinstance(new, dict) and not new.keys() & {"path", "labelled"}


def _contradicted(old: dict[str, Any], given: set[str], section: str | int) -> set[str]:
    """The settings of a stage or a source that cannot stay beside the newly given ones."""
    if section == "stages" and old.get("kind") in STAGES.names():
        groups = STAGES.load(old["kind"]).alternatives
        return {key for group in groups if group & given for key in group - given}
    if section == "data" and (kinds := [kind for kind in SOURCES.names() if kind in given - set(old)]):
        # Another kind of source keeps the selection, but not the settings of the old kind.
        return set(old) - set(SOURCES.load(kinds[0]).model_fields)
    return set()


def _replaces(old: dict[str, Any], new: dict[str, Any], place: Place, dotted: int) -> bool:
    if place == ("base",):
        return new.get("model", old.get("model")) != old.get("model") or ("init" in new and "init" not in old)
    if _is_mix(place):
        return not _changes_weights(new, place, dotted)
    return "kind" in old and new.get("kind", old["kind"]) != old["kind"]


def _is_mix(place: Place) -> bool:
    in_stage = (len(place) == 3 and place[0] == "stages") or (len(place) == 4 and place[0] == "arms")
    return in_stage and place[-1] == "data" and place[-2] != "data"


def _changes_weights(new: Any, place: Place, dotted: int) -> bool:
    """Whether these are single weights of a mix, as after a dotted key, or only zeros, which are no mix."""
    if not (_is_mix(place) and isinstance(new, dict) and new):
        return False
    return len(place) < dotted or all(weight == 0 for weight in new.values())


def nest(path: list[str], value: Any) -> Any:
    for key in reversed(path):
        value = {key: value}
    return value


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {setting}: write KEY=VALUE, such as --set stages.dpo.lr=1e-5")
    return key.strip(), parse_document(text, f"--set {key}").content


def apply_settings(document: Document, settings: Mapping[str, Any], folder: Path) -> Document:
    """Each key is a dotted path from the top of the file, where `stages.` may be left out."""
    content, changed = document.content, dict[Place, str]()
    for key, value in settings.items():
        path = key.split(".", 1) if key.startswith("sweep.") and _is_swept(content, key) else key.split(".")
        if path[0] not in StudyFile.model_fields and path[0] in (content.get("stages") or ()):
            path.insert(0, "stages")
        # Someone at a terminal means the file in front of them, unless the study has one of that name.
        if path[-1] in _PATH_KEYS and isinstance(value, str) and not (folder / value).exists():
            value = str(Path(value).absolute()) if Path(value).exists() else value
        # A whole section that is set, such as `arms={a: {}}`, is meant to replace the file's.
        if len(path) == 1 and path != ["base"]:
            content = content | {path[0]: value}
        else:
            content = merge(content, nest(path, value), dotted=len(path))
        changed[tuple(path)] = key
        parents = (tuple(path[:size]) for size in range(1, len(path)))
        changed |= {parent: key for parent in parents if parent not in document.lines}
    return replace(document, content=content, settings=changed)


def _is_swept(content: dict[str, Any], key: str) -> bool:
    """Whether what follows `sweep.` is one dotted setting, and not a path into a factor's levels."""
    sweep = content.get("sweep")
    return not (isinstance(sweep, dict) and isinstance(sweep.get(key.split(".")[1]), dict))
