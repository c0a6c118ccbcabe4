"""What every entry under `contrasts:` has. `stats.contrasts.base` adds what a kind of contrast estimates."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, PositiveInt, SerializeAsAny, model_validator

from forklab.kinds import CONTRASTS
from forklab.study.spec import Positive, Spec, Strings, WeightedNames, parse_kind

LOGGED = "train/"  # Starts the name of a quantity in a stage's training log.
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_POINT = re.compile(rf"([^@]+)@(?:(0|[1-9][0-9]*)|last([1-9][0-9]*)|([^=\s]+)=(?:auto|({_NUMBER})))")


@dataclass(frozen=True)
class StagePoint:
    """Where a contrast reads its scores: `dpo`, `dpo@20`, `dpo@last3`, `dpo@kl=0.2` or `dpo@kl=auto`."""

    stage: str
    step: int | None = None
    last: int | None = None  # So many of the last measured checkpoints are averaged.
    progress: str = ""  # What the runs are matched on: EVAL, EVAL.METRIC or train/NAME.
    level: float | None = None  # None stands for the furthest that every run reaches.

    @property
    def logged(self) -> str:
        """The name in the training log, if that is where progress is read."""
        return self.progress.removeprefix(LOGGED) if self.progress.startswith(LOGGED) else ""

    def eval_and_metric(self) -> tuple[str, str]:
        name, _, metric = self.progress.partition(".")
        return name, metric


def parse_point(name: str) -> StagePoint:
    """A name of any other form is taken whole for a stage's, as an imported one may be."""
    if not (found := _POINT.fullmatch(name)):
        return StagePoint(name)
    step, last = (None if count is None else int(count) for count in found.group(2, 3))
    return StagePoint(found[1], step, last, found[4] or "", None if found[5] is None else float(found[5]))


class Tuning(Spec):
    """Compares each arm at its own best level of a swept factor."""

    over: str
    """The swept factor, such as `lr`."""
    seeds: PositiveInt = 2
    """So many of the first seeds choose the levels. The contrast uses only the others."""
    by: str | None = None
    """The eval that chooses. Otherwise a third of the contrast's own items do, and are not scored."""


class ContrastSettings(Spec):
    has_costs: ClassVar[bool] = False  # Whether the two arms' differences on costs are shown beside it.
    has_anova: ClassVar[bool] = False  # Whether the report adds an ANOVA over the arms.
    tests_equivalence: ClassVar[bool] = False  # Whether its aim is to show that the arms do not differ.
    compares_arms: ClassVar[bool] = True  # Whether it sets one arm's scores against another's.
    drops_arms: ClassVar[bool] = False  # Whether `until` stops giving seeds to the arms that have lost.
    needs_named_arms: ClassVar[bool] = False  # If so, a null study has no place for it.
    tests_each_side: ClassVar[bool] = True  # Whether the two evals of a `minus` also get a row each.

    kind: str
    eval: WeightedNames
    """One eval, a list, or weights like `{novel: 2, maths: 1}`. Several also give their mean, `overall`."""
    minus: str | None = None
    """An eval on other items, whose effect is subtracted: is the effect larger on `eval` than on this one?"""
    metric: str | None = None
    """The eval's main metric unless given. A `fates` eval also takes a gap, such as `R_inv - R_vis`."""
    arm: Strings = ()
    """The arms to test, named as under `arms:` or, in a sweep, like `rule[lr=0.01]`. All unless given."""
    margin: Positive | None = None
    """The largest difference that does not matter, as a fraction for rates (0.02 is 2 points)."""
    primary: bool = False
    """The question that the study was designed for. The first contrast unless one says so."""
    tune: Tuning | None = None
    """Takes each arm at its own best level of a swept factor."""

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        if not self.eval:
            raise ValueError("`eval` is empty; name an eval")
        for key, names in (("eval", self.eval), ("arm", self.arm)):
            if len(set(names)) < len(names):
                raise ValueError(f"`{key}` names the same one twice; remove the repeat")
        if self.minus and (len(self.eval) > 1 or self.minus in self.eval):
            raise ValueError("`minus` is subtracted from one other eval; name that one under `eval`")
        return self

    def evals(self) -> tuple[str, ...]:
        return (*self.eval, self.minus) if self.minus else tuple(self.eval)

    def weights(self) -> dict[str, float]:
        """Each eval's weight in `overall`, if weights were given."""
        return self.eval if isinstance(self.eval, dict) else {}

    def keys_with_units(self) -> list[str]:
        """The keys that were given a number in the metric's unit."""
        return [] if self.margin is None else ["margin"]

    def with_control(self) -> bool:
        """Whether each arm is compared with its control."""
        return False

    def problem_with_rates(self) -> tuple[str, str] | None:
        """A key whose value makes no sense if the metric is a rate, and why."""
        return None

    @abstractmethod
    def stages(self) -> tuple[str, ...]:
        """The stage that is measured, or the stages before and after the update."""

    def arms(self) -> tuple[str, ...]:
        return self.arm

    def factors(self) -> tuple[str, ...]:
        return ()


Contrast = Annotated[ContrastSettings, SerializeAsAny(), BeforeValidator(partial(parse_kind, CONTRASTS))]
