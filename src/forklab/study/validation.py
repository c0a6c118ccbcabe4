"""Turning pydantic's errors into messages that name the line, the key and the fix."""

import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from forklab.errors import InputError, suggest
from forklab.study.document import Place
from forklab.study.sources import SOURCE_KINDS

Model = TypeVar("Model", bound=BaseModel)
Blame = Callable[[Place, str], InputError]

_MOST_SHOWN = 5


def validate(model: type[Model], content: Any, blame: Blame) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as failure:
        # A misspelt key comes first, since it often causes a missing one.
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        problems: dict[Place, str] = {}
        for error in errors:
            place = _place(error["loc"], content, error["type"] == "missing")
            if not any(known[: len(place)] == place and error["type"] == "too_short" for known in problems):
                problems.setdefault(place, _explain(model, error))
        messages = [str(blame(place, problem)) for place, problem in list(problems.items())[:_MOST_SHOWN]]
        raise InputError("\n".join(messages)) from None


def _place(location: Place, content: Any, missing: bool) -> Place:
    """Pydantic's location, without the union tags and shorthand levels that the file does not have."""
    place: list[str | int] = []
    for index, part in enumerate(location):
        last = index == len(location) - 1
        children = dict(enumerate(content)) if isinstance(content, list) else content
        if isinstance(children, dict) and part in children and (last or children.get("kind") != part):
            content = children[part]
        elif not (last and missing):
            continue
        place.append(part)
    return tuple(place)


def _explain(model: type[BaseModel], error: Any) -> str:
    kind, value, context = error["type"], error.get("input"), error.get("ctx", {})
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(error['loc'][-1]), _keys_at(model, error['loc'][:-1]))}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "union_tag_invalid":
        kinds = [tag.strip(" '") for tag in context["expected_tags"].split(",")]
        return f"unknown kind '{context['tag']}'. {suggest(context['tag'], kinds)}"
    if kind == "union_tag_not_found":
        return "'kind' is missing. Add it, as in {kind: sft, ...} or {kind: refusal, ...}."
    if kind == "source_origin":
        found = ", ".join(value) if isinstance(value, dict) else repr(value)
        return f"found {found}, but a source needs one of {', '.join(SOURCE_KINDS)}, as in {{path: FILE}}."
    if kind == "value_error":
        return f"{str(context['error']).rstrip('.')}{'' if str(context['error']).endswith('?') else '.'}"
    expected = {
        "tuple_type": "expected a list, such as [0, 1, 2]",
        "dict_type": "expected keys and values",
        "model_type": "expected keys and values",
        "model_attributes_type": "expected keys and values",
        "string_type": "expected text (quote it)",
    }.get(kind, error["msg"].replace("Input should be", "expected"))
    return f"{expected}, but found {repr(value)[:60]}."


def _keys_at(model: type[BaseModel], location: Place) -> list[str]:
    models = [model]
    for part in location:
        fields = [f for m in models for name, f in m.model_fields.items() if part in (name, f.alias)]
        tagged = [m for m in models if _has_tag(m, str(part))]
        models = tagged or [m for field in fields for m in _models_in(field.annotation)] or models
    return list(dict.fromkeys(field.alias or name for m in models for name, field in m.model_fields.items()))


def _has_tag(model: type[BaseModel], tag: str) -> bool:
    kind = model.model_fields.get("kind")
    origin = tag.startswith("<") and SOURCE_KINDS.get(tag.strip("<>")) is model
    return origin or (kind is not None and tag in typing.get_args(kind.annotation))


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
