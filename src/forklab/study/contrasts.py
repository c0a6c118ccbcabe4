"""What every entry under `contrasts:` has, and what a kind of contrast must be able to do."""

from abc import abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from forklab.kinds import CONTRASTS
from forklab.study.spec import Positive, Spec, Strings, parse_kind

if TYPE_CHECKING:
    from forklab.stats.records import ArmInfo, Design
    from forklab.stats.terms import Term
    from forklab.stats.verdicts import ContrastResult


class BaseContrast(Spec):
    has_costs: ClassVar[bool] = False  # Whether the two arms' differences on costs are shown beside it.
    has_anova: ClassVar[bool] = False  # Whether the report adds an ANOVA over the arms.
    tests_equivalence: ClassVar[bool] = False  # Whether its aim is to show that the arms do not differ.
    needs_named_arms: ClassVar[bool] = False  # If so, a null study has no place for it.

    kind: str
    eval: Strings = Field(min_length=1)
    """One eval, or a list. A list of two or more benchmarks also gives their mean, `overall`."""
    metric: str | None = None
    """The eval's main metric unless given."""
    arm: Strings = ()
    """The arms to test, by their names under `arms:`. All of them unless given."""
    margin: Positive | None = None
    """The largest difference that does not matter, as a fraction for rates (0.02 is 2 points)."""
    primary: bool = False
    """The question that the study was designed for. The first contrast unless one says so."""

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        for key, names in (("eval", self.eval), ("arm", self.arm)):
            if len(set(names)) < len(names):
                raise ValueError(f"`{key}` names the same one twice; remove the repeat")
        return self

    def evals(self) -> tuple[str, ...]:
        return self.eval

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
