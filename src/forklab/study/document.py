"""Reading YAML or JSON into plain values, and checking them with errors that name their lines."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from forklab.encoding import read_text
from forklab.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out
_MOST_ERRORS_SHOWN = 5

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)
Blame = Callable[[Place, str], InputError]


@dataclass(frozen=True)
class Document:
    name: str
    content: Any
    lines: dict[Place, int] = field(default_factory=dict)
    settings: dict[Place, str] = field(default_factory=dict)  # what `--set` changed

    def error(self, place: Place, problem: str) -> InputError:
        """An error that names the nearest enclosing line, or the `--set` that put the value there."""
        prefixes = [place[:size] for size in range(len(place), 0, -1)]
        setting = next((self.settings[p] for p in prefixes if p in self.settings), None)
        line = next((self.lines[p] for p in prefixes if p in self.lines), None)
        where = f"--set {setting}" if setting else f"{self.name}:{line}" if line else self.name
        return InputError(": ".join(filter(None, [where, ".".join(map(str, place)), problem])))


def read_document(path: Path, name: str) -> Document:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{name} is over {MAX_BYTES:,} bytes, too large for a study file. Is it a data file?"
        )
    return parse_document(read_text(path), name)


def parse_document(text: str, name: str) -> Document:
    if _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and has none inside strings
    yaml = YAML(typ="safe", pure=True)
    try:
        _check_depth(text, name)
        root = yaml.compose(text)
        builder = _Builder(name, yaml)
        return Document(name, None if root is None else builder.build(root, ()), builder.lines)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.split("\n")
        hint = "Check the brackets, quotes and indentation there."
        if mark.line < len(lines) and "\t" in lines[mark.line]:
            hint = "Indent with spaces, not tabs."
        elif "\xa0" in text:
            at = text.count("\n", 0, text.index("\xa0")) + 1
            hint = f"Line {at} has a no-break space, which YAML does not take for a space. Retype it."
        raise InputError(f"{name}:{mark.line + 1}: not valid YAML: {error.problem}. {hint}") from None
    except (YAMLError, AssertionError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {error}") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _check_depth(text: str, name: str) -> None:
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(
                f"{name}:{event.start_mark.line + 1}: nested more than {MAX_DEPTH} deep. Flatten it."
            )


class _Builder:
    def __init__(self, name: str, yaml: YAML) -> None:
        self.name, self.constructor = name, yaml.constructor
        self.lines: dict[Place, int] = {}
        self.values = 0

    def build(self, node: Any, place: Place, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            problem = f"aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use fewer"
            raise self._error(node, problem)
        self.lines.setdefault(place, node.start_mark.line + 1)
        tag = str(node.tag).removeprefix("tag:yaml.org,2002:")
        if tag == "map" and isinstance(node, nodes.MappingNode):
            return self._mapping(node, place, depth)
        if tag == "seq" and isinstance(node, nodes.SequenceNode):
            return [self.build(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        if tag in ("str", "timestamp", "value", "merge") and isinstance(node, nodes.ScalarNode):
            # JSON writes a character beyond the basic plane as two escapes.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if tag in ("int", "float", "bool", "null"):
            try:
                return self.constructor.construct_object(node)
            except (KeyError, IndexError, ValueError):
                problem = f"'{node.value}' is not a valid {tag}. Correct it, or quote it"
                raise self._error(node, problem) from None
        raise self._error(node, f"the tag '{tag}' is not allowed. Remove it, or quote the value")

    def _mapping(self, node: Any, place: Place, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise self._error(key, "a key must be a name. Quote text that starts with '{' or '['")
            if str(key.tag).endswith(":merge"):
                for parent in value.value if isinstance(value, nodes.SequenceNode) else [value]:
                    if not isinstance(parent, nodes.MappingNode):
                        raise self._error(key, "'<<' merges mappings. Give it an alias of one")
                    inherited = self.build(parent, place, depth + 1) | inherited
            elif key.value in own:
                raise self._error(key, f"the key '{key.value}' appears twice. Remove one")
            else:
                self.lines[(*place, key.value)] = key.start_mark.line + 1
                own[key.value] = self.build(value, (*place, key.value), depth + 1)
        return inherited | own

    def _error(self, node: Any, problem: str) -> InputError:
        return InputError(f"{self.name}:{node.start_mark.line + 1}: {problem}.")


def validate(model: type[Model], content: Any, blame: Blame) -> Model:
    """Turns pydantic's errors into messages that name the line, the key and the fix."""
    try:
        return model.model_validate(content)
    except ValidationError as failure:
        problems: dict[Place, str] = {}
        for error in failure.errors():
            place = _place_in_file(error["loc"], content, error["type"] == "missing")
            # A list is also called too short when its only entry is wrong.
            if not any(known[: len(place)] == place and error["type"] == "too_short" for known in problems):
                problems.setdefault(place, _explain(error))
        messages = [
            str(blame(place, problem)) for place, problem in list(problems.items())[:_MOST_ERRORS_SHOWN]
        ]
        raise InputError("\n".join(messages)) from None


def _place_in_file(location: Place, content: Any, missing: bool) -> Place:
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
