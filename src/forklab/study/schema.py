"""The study file as a whole."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from forklab.study.base import BaseField
from forklab.study.contrasts import Contrast
from forklab.study.evals import Eval
from forklab.study.sources import Source
from forklab.study.spec import Name, Spec, Whole
from forklab.study.stages import Resources, Stage

MAX_SEEDS = 1000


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
    """`auto` trains in bf16 where that is fast, and measures in fp32. Weights are always fp32."""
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
