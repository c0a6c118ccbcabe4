"""Turning pydantic's errors into messages that name the line, the key and the fix."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from forklab.errors import InputError
from forklab.study.document import Place

Model = TypeVar("Model", bound=BaseModel)
Blame = Callable[[Place, str], InputError]

_MOST_SHOWN = 5


def validate(model: type[Model], content: Any, blame: Blame) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as failure:
        problems: dict[Place, str] = {}
        for error in failure.errors():
            place = _place(error["loc"], content, error["type"] == "missing")
            # A list is also called too short when its only entry is wrong.
            if not any(known[: len(place)] == place and error["type"] == "too_short" for known in problems):
                problems.setdefault(place, _explain(error))
        messages = [str(blame(place, problem)) for place, problem in list(problems.items())[:_MOST_SHOWN]]
        raise InputError("\n".join(messages)) from None


def _place(location: Place, content: Any, missing: bool) -> Place:
    """Pydantic's location, without the levels that a shorthand or a union adds and the file does not have."""
    place: list[str | int] = []
    for index, part in enumerate(location):
        children = dict(enumerate(content)) if isinstance(content, list) else content
        if isinstance(children, dict) and part in children:
            content = children[part]
        elif not (missing and index == len(location) - 1):
            continue
        place.append(part)
    return tuple(place)


def _explain(error: Any) -> str:
    if error["type"] == "missing":
        return "this key is required. Add it."
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
        return problem if problem.endswith((".", "?")) else f"{problem}."
    expected = {
        "tuple_type": "expected a list, such as [0, 1, 2]",
        "dict_type": "expected keys and values",
        "model_type": "expected keys and values",
        "string_type": "expected text (quote it)",
    }.get(error["type"], error["msg"].replace("Input should be", "expected"))
    return f"{expected}, but found {repr(error.get('input'))[:60]}."
