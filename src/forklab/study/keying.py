"""How a setting enters its node's key. It is hashed as it stands unless its field has one of these marks."""

from enum import Enum, auto
from typing import Annotated, TypeVar

from forklab.study.spec import Spec, Strings

T = TypeVar("T")


class Mark(Enum):
    UNKEYED = auto()
    INDIRECT = auto()
    ITEMS_ONLY = auto()
    MEASUREMENT_ONLY = auto()
    FILES = auto()
    URL = auto()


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


def marked(spec: Spec, *marks: Mark) -> set[str]:
    """The names of the fields that have any of these marks."""
    return {
        name for name, field in type(spec).model_fields.items() if any(m in field.metadata for m in marks)
    }
