"""The `checkpoints:` of a study: runs that were trained elsewhere, which become its stage `train`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from forklab.errors import suggest
from forklab.study.keying import Unkeyed
from forklab.study.spec import Count, Spec, Whole, as_list
from forklab.study.stages import BaseStage

TRAIN = "train"
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_PLACEHOLDERS = ("{arm}", "{seed}", "{step}")


def _as_labels(value: Any) -> Any:
    return [str(label) if type(label) in (int, float) else label for label in as_list(value)]


_Labels = Annotated[
    tuple[str, ...],
    BeforeValidator(_as_labels),
    WithJsonSchema({"type": "array", "items": {"type": ["string", "number"]}}),
]


class CheckpointPattern(Spec):
    """Runs that were trained elsewhere. A string stands for `model`, or for `model@revision` on the Hub."""

    model: str = Field(min_length=1)
    """Folders relative to the study file, or a Hub id, with any of `{arm}`, `{seed}`, `{step}` and `*`."""
    revision: str | None = None
    """Branches or tags on the Hub, such as `step{step}`."""
    arms: _Labels = ()
    """The values of `{arm}` to take. All that are found unless given."""
    seeds: _Labels = ()
    """The values of `{seed}` to take, as numbers or words."""
    steps: Annotated[tuple[Whole, ...], BeforeValidator(as_list)] = ()
    """The values of `{step}` to take."""
    tokens_per_step: Count | None = None
    """For checkpoints whose `trainer_state.json` does not count tokens, or that have none."""

    def __str__(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model

    def has(self, placeholder: str) -> bool:
        return placeholder in PLACEHOLDER.findall(str(self))

    @model_validator(mode="after")
    def _known_placeholders(self) -> Self:
        for found in PLACEHOLDER.finditer(str(self)):
            if found[0] not in _PLACEHOLDERS:
                hint = suggest(found[0], _PLACEHOLDERS)
                raise ValueError(f"{found[0]} is unknown. {hint} `*` stands for any other part of a name")
        for name in ("arm", "seed", "step"):
            if getattr(self, f"{name}s") and not self.has(name):
                raise ValueError(f"`{name}s` lists values of {{{name}}}, which the pattern lacks. Add it")
        return self


def as_pattern(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    on_hub = re.fullmatch(r"([^/@]+(?:/[^/@]+)?)@([^/]+)", value)
    return {"model": on_hub[1], "revision": on_hub[2]} if on_hub else {"model": value}


CheckpointsField = Annotated[
    CheckpointPattern | None,
    BeforeValidator(as_pattern, json_schema_input_type=CheckpointPattern | str | None),
]


class CheckpointsStage(BaseStage):
    """The stage `train`, which the study's `checkpoints` adds. Do not write it yourself."""

    own_snapshots: ClassVar[bool] = True
    dose_unit: ClassVar[Literal["tokens", "steps"]] = "steps"

    kind: Literal["checkpoints"]
    runs: Unkeyed[str] = ""
    """The pattern, with the arm filled in."""

    def describe_data(self) -> str:
        return self.runs


@dataclass(frozen=True)
class SavedModel:
    model: str  # A Hub id, or a folder as the study names it.
    revision: str | None = None
    tokens: int | None = None

    def __str__(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model


@dataclass(frozen=True)
class SavedRun:
    """The whole checkpoints of one arm and seed."""

    arm: str  # As the folders spell it.
    name: str  # The pattern, with the arm and the seed filled in.
    steps: dict[int, SavedModel]  # In rising order. A pattern without `{step}` gives one.
    finished: bool  # Whether its trainer says that it has ended.
    log: tuple[dict[str, float], ...] = ()
    end: int | None = None  # The step that stands for `train`. None if the run has not come that far.
