"""What all parts of the schema share: strictness, counts like `64k`, and safe names."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from forklab.errors import InputError, suggest
from forklab.kinds import Family

_POWERS = {"": 0, "k": 3, "K": 3, "M": 6, "B": 9, "T": 12}
_COUNT = r"(\d+(?:\.\d+)?)\s*([kKMBT]?)"


class Spec(BaseModel):
    """A frozen part of a study file, in which an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        populate_by_name=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )
    # A kind raises this when the same settings would give another result, so that its keys change.
    key_version: ClassVar[int] = 1

    def nested(self) -> Iterator["Spec"]:
        """This spec and all those within it."""
        yield self
        for _, value in self:
            for part in as_list(list(value.values()) if isinstance(value, dict) else value):
                if isinstance(part, Spec):
                    yield from part.nested()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """A misspelt key is reported alone, since it often causes a missing one."""
        keys = {name: field.alias or name for name, field in cls.model_fields.items()}
        unknown = given.keys() - {*keys, *keys.values()} if isinstance(given, dict) else ()
        errors: list[Any] = [
            {
                "type": "value_error",
                "loc": (str(key),),
                "ctx": {"error": f"unknown key. {suggest(str(key), keys.values())}"},
                "input": given[key],
            }
            for key in sorted(unknown, key=str)
        ]
        if errors:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return given


class ModelSpec(Spec):
    """Settings that name a model. The model's contents take the place of its name in keys."""

    model: str
    """A Hub id, or a folder relative to the study file."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""

    def loads_model(self) -> bool:
        return True


def parse_kind(family: Family, value: Any, kind: str | None = None) -> Any:
    """Validates settings with the class of their kind, which their `kind` key names unless it is given."""
    if not isinstance(value, dict):
        return value
    if not (kind or "kind" in value):
        raise ValueError(f"'kind' is missing. Add it. {suggest('', family.names())}")
    try:
        return family.load(kind or str(value["kind"])).model_validate(value)
    except InputError as error:
        raise ValueError(str(error)) from None


def expand_kind(value: Any) -> Any:
    """Lets a bare word such as `gcd` stand for `{kind: gcd}`."""
    return {"kind": value} if isinstance(value, str) else value


def parse_count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_COUNT, value.strip())
    amount = Decimal(match[1]).scaleb(_POWERS[match[2]]) if match else None
    if amount is None or amount != int(amount):
        raise ValueError(f"'{value}' is not a whole count; write it like 500, 64k, 1.5M, 49B or 4T")
    return int(amount)


def format_count(count: float) -> str:
    for suffix in "TBMk":
        if count >= 0.9995 * 10 ** _POWERS[suffix]:
            return f"{count / 10 ** _POWERS[suffix]:.{3 if count < 1e15 else 6}g}{suffix}"
    return f"{count:.0f}"


def format_bytes(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _check_name(name: str) -> str:
    # Names become parts of file names and of dotted `--set` keys.
    if not re.fullmatch(r"\w[\w+-]{0,63}", name):
        raise ValueError(f"'{name}' cannot be a name; use up to 64 letters, digits, '_', '+' and '-'")
    return name


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def as_list(value: Any) -> Any:
    """Lets one value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


_COUNT_SCHEMA = WithJsonSchema({"type": ["number", "string"], "minimum": 0, "pattern": f"^{_COUNT}$"})
_ONE_OR_MORE = WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}})

Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count), _COUNT_SCHEMA]
Whole = Annotated[int, Field(ge=0), BeforeValidator(parse_count), _COUNT_SCHEMA]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Name = Annotated[str, AfterValidator(_check_name)]
Label = Annotated[str, Field(max_length=80), AfterValidator(lambda text: " ".join(text.split()))]
Strings = Annotated[tuple[str, ...], BeforeValidator(as_list), _ONE_OR_MORE]
# One name, a list of names, or names with their weights.
WeightedNames = Annotated[
    Annotated[Strings, Tag("<list>")] | Annotated[dict[str, Positive], Tag("<weights>")],
    Discriminator(lambda given: "<weights>" if isinstance(given, dict) else "<list>"),
]
