"""How settings enter keys. A setting is hashed as it stands unless its field has one of these marks."""

from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic_core import to_jsonable_python

from forklab.kinds import plugin_identity
from forklab.study.spec import Spec, Strings

T = TypeVar("T")
Identity = dict[str, Any]


class Mark(Enum):
    UNKEYED = auto()
    INDIRECT = auto()
    ITEMS_ONLY = auto()
    MEASUREMENT_ONLY = auto()
    FILES = auto()
    URL = auto()
    KEYED_IF_SET = auto()


# The setting changes how a node runs or is shown, and never what it computes. Arms may differ in it freely.
Unkeyed = Annotated[T, Mark.UNKEYED]
# The key holds what the setting leads to, such as the parent's key or the data's digest, and not its text.
Indirect = Annotated[T, Mark.INDIRECT]
# An eval's setting that shapes only its items, or only the measurement. The others are in both keys.
ItemsOnly = Annotated[T, Mark.ITEMS_ONLY]
MeasurementOnly = Annotated[T, Mark.MEASUREMENT_ONLY]
# Files, folders or globs, whose bytes are hashed.
Files = Annotated[Strings, Mark.FILES]
# An address, which is hashed without its credentials and query.
Url = Annotated[T, Mark.URL]
# An option that is added to a generator or a task. It stays out of a generated source's key at its default.
KeyedIfSet = Annotated[T, Mark.KEYED_IF_SET]


def marked(spec: Spec, *marks: Mark) -> set[str]:
    """The names of the fields that have any of these marks."""
    return {
        name for name, field in type(spec).model_fields.items() if any(m in field.metadata for m in marks)
    }


def identity_of(
    spec: Spec, *without: Mark, contents: Callable[[Spec, Identity], Identity] | None = None
) -> Identity:
    """Every setting that is not at its default, so that a field which is added later changes no key.

    `contents` is given each spec and its settings. It returns what replaces their paths and model names.
    """
    left_out = marked(spec, Mark.UNKEYED, *without) | (_at_default(spec) - {"kind"})
    identity = _settings(spec, left_out, lambda part: identity_of(part, contents=contents))
    if contents:
        identity |= contents(spec, identity)
    if plugin := plugin_identity(type(spec)):
        identity["plugin"] = plugin
    return identity


def generator_identity(generator: Spec) -> Identity:
    """A generator's options make its rows, as a file's bytes do, so their defaults are hashed too."""

    def options(spec: Spec) -> Identity:
        return _settings(spec, marked(spec, Mark.KEYED_IF_SET) & _at_default(spec), options)

    identity = {"options": options(generator), "version": generator.key_version}
    plugins = [plugin for spec in generator.nested() if (plugin := plugin_identity(type(spec)))]
    return identity | {"plugins": plugins} if plugins else identity


def _settings(spec: Spec, left_out: Collection[str], of_part: Callable[[Spec], Identity]) -> Identity:
    def plain(value: Any) -> Any:
        if isinstance(value, Spec):
            return of_part(value)
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [*map(plain, value)] if isinstance(value, tuple | list) else to_jsonable_python(value)

    settings = {name: plain(value) for name, value in spec if name not in left_out}
    return settings | {"key version": spec.key_version} if spec.key_version > 1 else settings


def _at_default(spec: Spec) -> set[str]:
    fields = type(spec).model_fields
    return {name for name, value in spec if value == fields[name].get_default(call_default_factory=True)}
