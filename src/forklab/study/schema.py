"""The study file as a whole."""

import logging
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from forklab import kinds
from forklab.errors import InputError
from forklab.study.base import BaseField
from forklab.study.checkpoints import CheckpointsField
from forklab.study.code import VllmField
from forklab.study.contrasts import Contrast
from forklab.study.evals import EvalSettings
from forklab.study.mixes import Ablate, Search
from forklab.study.sources import SourceSettings, parse_source
from forklab.study.spec import Count, Label, Name, Positive, Spec, Whole, parse_kind
from forklab.study.stages import Resources, Stage, StudyResources

MAX_SEEDS, MAX_LOOKS, MAX_SIZES = 1000, 20, 12
_FIRST_LOOK = 5  # For a study with one seed, which can decide nothing.
# A ranking of many arms looks often at first, so that it can drop an arm as soon as it has lost.
_MANY_ARMS, _SCREENING_SEEDS = 5, 20
_FAMILIES = (kinds.STAGES, kinds.SOURCES, kinds.TASKS, kinds.EVALS, kinds.JUDGES, kinds.CONTRASTS)
# The schema calls each family after the class that its kinds extend.
_SCHEMA_NAMES = {
    "SourceSettings": "BaseSource",
    "EvalSettings": "BaseEval",
    "ContrastSettings": "BaseContrast",
}

_Source = Annotated[SourceSettings, SerializeAsAny(), BeforeValidator(parse_source)]
_Eval = Annotated[EvalSettings, SerializeAsAny(), BeforeValidator(partial(parse_kind, kinds.EVALS))]


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("a seed is listed twice, which would count one run as two; remove the repeat")
    return seeds


_Seeds = Annotated[tuple[Whole, ...], Field(min_length=1, max_length=MAX_SEEDS), AfterValidator(_distinct)]


class Rung(Spec):
    """One size of a ladder."""

    set: dict[str, Any] = Field(default_factory=dict)
    """What this size changes, by dotted keys as with `--set`. An arm's own changes still hold."""
    arms: Annotated[Count, Field(ge=2)] | None = None
    """How many arms go on to it. All that ran at the size before, unless given."""
    name: Annotated[Label, BeforeValidator(str)] = ""
    """For the report, such as `150M`. Its number in the ladder unless given."""
    seeds: _Seeds | None = None
    """For a size before the last. By default as many as the study has, and other ones."""


class Ladder(Spec):
    """The part of a study that is read first, since the rest may be whole only with a size's settings."""

    ladder: tuple[Rung, ...] = Field(default=(), max_length=MAX_SIZES)
    """The sizes, smallest first. The arms that are best in the primary contrast go on to the next."""


class Until(Spec):
    """Add seeds at planned looks until the primary contrasts are decided."""

    max_seeds: Annotated[Count, Field(ge=2, le=MAX_SEEDS)]
    minutes: Positive | None = None
    """A look that would probably end later than this is not started. The first look always is."""
    looks: tuple[Annotated[Count, Field(ge=2)], ...] = Field(default=(), max_length=MAX_LOOKS)
    """The number of seeds at each look. By default they double, or grow by a quarter to screen arms."""

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if list(self.looks) != sorted(set(self.looks)) or max(self.looks, default=0) > self.max_seeds:
            raise ValueError("`looks` must rise and stay within `max_seeds`, as in [5, 10, 20]")
        return self


class Recipe(Spec):
    """The part of a study that an arm can change."""

    base: BaseField
    """The starting model. A Hub id or folder stands for `{model: NAME}`."""
    data: dict[Name, _Source] = Field(default_factory=dict)
    stages: dict[Name, Stage]
    """It and `base` are required, unless the study has `checkpoints`."""


class StudyFile(Ladder, Recipe):
    name: Name
    """Also the name of its folder under `runs/`."""
    description: str = ""
    """Shown at the top of the report."""
    checkpoints: CheckpointsField = None
    """Runs trained elsewhere, as in `runs/{arm}-s{seed}/checkpoint-{step}`. They are the stage `train`."""
    seeds: _Seeds = (0,)
    until: Until | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` uses bf16 where that is fast and passes a check: in training, and on a GPU in most evals."""
    arms: dict[Name, dict[str, Any] | None] = Field(default_factory=dict)
    """Each arm's changes, by stage name, `base` or `data`, and its `label` for the report."""
    control: str | None = None
    """The first arm unless given."""
    sweep: dict[str, list[Any] | dict[str, dict[str, Any] | None]] = Field(default_factory=dict)
    """A setting and its values, or a factor and the changes for each of its levels."""
    ablate: Ablate | None = None
    """Which sources of a stage's mix matter? It makes its own arms and contrasts."""
    search: Search | None = None
    """Which shares of a stage's sources are best? It makes its own arms and contrasts."""
    evals: dict[Name, _Eval] = Field(default_factory=dict)
    contrasts: dict[Name, Contrast] = Field(default_factory=dict)
    decontaminate: bool = True
    """Leave eval items that are found in training data out of all figures. If false, they are only named."""
    keep: Literal["all", "final"] = "all"
    """`final` deletes a checkpoint's weights once the stages and evals that read it are done."""
    tensorboard: bool = False
    """Copy the step logs and the evals' scores to `tensorboard/` in the output folder."""
    wandb: bool = False
    """Send the step logs and the evals' scores to Weights & Biases, as one run for each arm and seed."""
    vllm: VllmField = None
    """`true`, or its settings: evals sample through a vLLM server that is started for each checkpoint."""
    resources: StudyResources = StudyResources()
    """The default for every node on a Slurm cluster."""
    data_resources: Resources | Literal["local"] = Resources()
    """For the Slurm jobs that tokenize and scan large sources. `local` does that work on the login node."""

    def has_base(self) -> bool:
        """A study of `checkpoints` need not name the model that its runs started from."""
        return self.checkpoints is None or self.base.model != str(self.checkpoints)

    def all_seeds(self) -> tuple[int, ...]:
        """The seeds that the file lists, and then the numbers that `until` may add."""
        following = max(self.seeds) + 1
        more = self.until.max_seeds - len(self.seeds) if self.until else 0
        return (*self.seeds, *range(following, following + more))

    def looks(self) -> tuple[int, ...]:
        """The number of seeds at each planned look. A study without `until` has none."""
        if self.until is None:
            return ()
        most, first = self.until.max_seeds, len(self.seeds) if len(self.seeds) > 1 else _FIRST_LOOK
        primary = [each for each in self.contrasts.values() if each.primary] or [*self.contrasts.values()][:1]
        screens = all(each.drops_arms for each in primary) and (
            len(self.arms) >= _MANY_ARMS or bool(self.sweep)
        )
        earlier = list(self.until.looks or (first,))
        while not self.until.looks and (seeds := earlier[-1]) < most:
            earlier.append(seeds + max(1, seeds // 4) if screens and seeds < _SCREENING_SEEDS else 2 * seeds)
        return (*(count for count in earlier if count < most), most)


class _Renaming(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(_SCHEMA_NAMES.get(name, name))


def json_schema() -> dict[str, Any]:
    """The JSON Schema of study files, with every kind that is installed."""
    classes: dict[kinds.Family, list[Any]] = {family: [] for family in _FAMILIES}
    for family in _FAMILIES:
        # Nobody writes the stage that the key `checkpoints` adds.
        for name in (name for name in family.names() if (family, name) != (kinds.STAGES, "checkpoints")):
            try:
                classes[family].append(family.load(name))
            except InputError as error:
                logging.getLogger(__name__).warning("The schema leaves out a kind: %s", error)
    models = [StudyFile, *(kind for found in classes.values() for kind in found)]
    references, schema = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_Renaming
    )
    # The fields are declared with a family's base class, which stands for any of its kinds.
    for family, found in classes.items():
        any_kind = {"anyOf": [references[kind, "validation"] for kind in found]}
        schema["$defs"][family.base.partition(":")[2]] = any_kind
    # `checkpoints` can stand for `base` and `stages`.
    return schema["$defs"].pop("StudyFile") | schema | {"required": ["name"]}
