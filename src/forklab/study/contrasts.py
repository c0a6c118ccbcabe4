"""What every entry under `contrasts:` has, and what a kind of contrast must be able to do."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveInt, PrivateAttr, SerializeAsAny, model_validator

from forklab.kinds import CONTRASTS
from forklab.study.spec import Positive, Spec, Strings, parse_kind

if TYPE_CHECKING:
    from forklab.stats.records import ArmInfo, Design
    from forklab.stats.terms import Term
    from forklab.stats.verdicts import ContrastResult

LOGGED = "train/"  # It starts the name of a quantity in a stage's training log.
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
    """The eval that chooses, best one with other items. The contrast's own unless given."""


@dataclass(frozen=True)
class Choice:
    """The arm that tuning chose, and a sentence on how."""

    arm: str
    note: str


class BaseContrast(Spec):
    has_costs: ClassVar[bool] = False  # Whether the two arms' differences on costs are shown beside it.
    has_anova: ClassVar[bool] = False  # Whether the report adds an ANOVA over the arms.
    tests_equivalence: ClassVar[bool] = False  # Whether its aim is to show that the arms do not differ.
    needs_named_arms: ClassVar[bool] = False  # If so, a null study has no place for it.
    tests_each_side: ClassVar[bool] = True  # Whether the two evals of a `minus` also get a row each.

    kind: str
    eval: Strings = Field(min_length=1)
    """One eval, or a list. A list of two or more benchmarks also gives their mean, `overall`."""
    minus: str | None = None
    """An eval on other items, whose effect is subtracted: is the effect larger on `eval` than on this one?"""
    metric: str | None = None
    """The eval's main metric unless given."""
    arm: Strings = ()
    """The arms to test, named as under `arms:` or, in a sweep, like `rule[lr=0.01]`. All unless given."""
    margin: Positive | None = None
    """The largest difference that does not matter, as a fraction for rates (0.02 is 2 points)."""
    primary: bool = False
    """The question that the study was designed for. The first contrast unless one says so."""
    tune: Tuning | None = None
    """Takes each arm at its own best level of a swept factor."""
    _choices: dict[str, Choice] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        for key, names in (("eval", self.eval), ("arm", self.arm)):
            if len(set(names)) < len(names):
                raise ValueError(f"`{key}` names the same one twice; remove the repeat")
        if self.minus and (len(self.eval) > 1 or self.minus in self.eval):
            raise ValueError("`minus` is subtracted from one other eval; name that one under `eval`")
        return self

    def choosing(self, choices: dict[str, Choice]) -> Self:
        """A copy that knows, for each arm of the sweep, the one that stands for it."""
        chosen = self.model_copy()
        chosen._choices = choices
        return chosen

    def tuning_seeds(self) -> int:
        return self.tune.seeds if self.tune else 0

    def tuning_notes(self, arms: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._choices[arm].note for arm in arms if arm in self._choices))

    def candidates(self, design: "Design") -> list["ArmInfo"]:
        """The study's arms or, once tuning has chosen, the chosen ones, as if that factor were not swept."""
        if not (self.tune and self._choices):
            return list(design.arms)
        return [
            replace(
                arm,
                control=arm.control and self._choices[arm.control].arm,
                factors={name: level for name, level in arm.factors.items() if name != self.tune.over},
            )
            for arm in design.arms
            if self._choices[arm.name].arm == arm.name
        ]

    def evals(self) -> tuple[str, ...]:
        return (*self.eval, self.minus) if self.minus else self.eval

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

    @abstractmethod
    def pairs(self, design: "Design") -> list[tuple["ArmInfo", str | None]]:
        """Each tested arm, and the arm that it is compared with, if any."""

    @abstractmethod
    def terms(self, design: "Design") -> list["Term"]:
        """The weighted sums of scores that it estimates."""

    @abstractmethod
    def claim(self, row: "ContrastResult") -> str:
        """What a measured row shows, in one sentence."""

    @abstractmethod
    def quantity(self, row: "ContrastResult") -> str:
        """What a row's estimate is called, such as `difference` or `slope`."""


Contrast = Annotated[BaseContrast, SerializeAsAny(), BeforeValidator(partial(parse_kind, CONTRASTS))]
