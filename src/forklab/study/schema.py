"""The study file as a whole."""

import logging
import pkgutil
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic.json_schema import models_json_schema

from forklab import kinds
from forklab.errors import InputError
from forklab.study.base import BaseField
from forklab.study.contrasts import Contrast
from forklab.study.evals import Eval
from forklab.study.sources import Source
from forklab.study.spec import Name, Spec, Whole
from forklab.study.stages import Resources, Stage

MAX_SEEDS = 1000
_FAMILIES = (kinds.STAGES, kinds.SOURCES, kinds.TASKS, kinds.EVALS, kinds.JUDGES, kinds.CONTRASTS)


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("a seed is listed twice, which would count one run as two; remove the repeat")
    return seeds


class Recipe(Spec):
    """The part of a study that an arm can change."""

    base: BaseField
    """The starting model. A Hub id or folder stands for `{model: NAME}`."""
    data: dict[Name, Source] = Field(default_factory=dict)
    stages: dict[Name, Stage]


class StudyFile(Recipe):
    name: Name
    """Also the name of its folder under `runs/`."""
    description: str = ""
    """Shown at the top of the report."""
    seeds: Annotated[
        tuple[Whole, ...], Field(min_length=1, max_length=MAX_SEEDS), AfterValidator(_distinct)
    ] = (0,)
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` trains in bf16 where that is fast and passes a check against fp32, and measures in fp32."""
    arms: dict[Name, dict[str, Any] | None] = Field(default_factory=dict)
    """Each arm's changes, by stage name, `base` or `data`."""
    control: str | None = None
    """The first arm unless given."""
    sweep: dict[str, list[Any] | dict[str, dict[str, Any] | None]] = Field(default_factory=dict)
    """A setting and its values, or a factor and the changes for each of its levels."""
    evals: dict[Name, Eval] = Field(default_factory=dict)
    contrasts: dict[Name, Contrast] = Field(default_factory=dict)
    decontaminate: bool = False
    """Look for the evals' items in all training data, and report with and without those found."""
    keep: Literal["all", "final"] = "all"
    """`final` deletes a checkpoint's weights once the stages and evals that read it are done."""
    tensorboard: bool = False
    """Copy the step logs to `tensorboard/` in the output folder."""
    resources: Resources = Resources()
    """The default for every node on a Slurm cluster."""


def json_schema() -> dict[str, Any]:
    """The JSON Schema of study files, with every kind that is installed."""
    classes: dict[kinds.Family, list[Any]] = {family: [] for family in _FAMILIES}
    for family in _FAMILIES:
        for name in family.names():
            try:
                classes[family].append(family.load(name))
            except InputError as error:
                logging.getLogger(__name__).warning("The schema leaves out a kind: %s", error)
    models = [StudyFile, *(kind for found in classes.values() for kind in found)]
    references, schema = models_json_schema([(model, "validation") for model in models])
    # The fields are declared with a family's base class, which stands for any of its kinds.
    for family, found in classes.items():
        any_kind = {"anyOf": [references[kind, "validation"] for kind in found]}
        schema["$defs"][pkgutil.resolve_name(family.base).__name__] = any_kind
    return schema["$defs"].pop("StudyFile") | schema
