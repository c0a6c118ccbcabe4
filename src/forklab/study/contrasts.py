"""The entries under `contrasts:`: the questions that a study asks of its records."""

from abc import abstractmethod
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from forklab.study.spec import Positive, Spec, Strings


class BaseContrast(Spec):
    """What every kind of contrast has."""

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


class Comparison(BaseContrast):
    """A question about one arm against another."""

    against: str | None = None
    """The arm to compare with. The study's control unless given."""

    @model_validator(mode="after")
    def _two_arms(self) -> Self:
        if self.against in self.arm:
            raise ValueError(f"'{self.against}' is under both `arm` and `against`; name two different arms")
        return self

    def arms(self) -> tuple[str, ...]:
        return self.arm if self.against is None else (*self.arm, self.against)


class AtStage(BaseContrast):
    at: str
    """The stage after which the arms are measured."""

    def stages(self) -> tuple[str, ...]:
        return (self.at,)


class AcrossUpdate(BaseContrast):
    from_: str = Field(alias="from")
    """The stage before the update."""
    to: str
    """The stage after the update."""

    @model_validator(mode="after")
    def _two_stages(self) -> Self:
        _check_update(self.from_, self.to)
        return self

    def stages(self) -> tuple[str, ...]:
        return (self.from_, self.to)


class OfEither(Comparison):
    """A question about a difference (given `at`) or about a protection (given `from` and `to`)."""

    at: str | None = None
    """The stage of a difference."""
    from_: str | None = Field(default=None, alias="from")
    """The stage before the update, for a protection."""
    to: str | None = None
    """The stage after the update, for a protection."""

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        given = (self.at is not None, self.from_ is not None, self.to is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either `at` (a difference) or both `from` and `to` (a protection)")
        _check_update(self.from_, self.to)
        return self

    def stages(self) -> tuple[str, ...]:
        return tuple(stage for stage in (self.at, self.from_, self.to) if stage is not None)


def _check_update(before: str | None, after: str | None) -> None:
    if before is not None and before == after:
        raise ValueError(f"`from` and `to` are both '{before}'; name the stages before and after the update")


class DifferenceContrast(AtStage, Comparison):
    """Arm minus control, after one stage."""

    kind: Literal["difference"] = "difference"


class MatchContrast(AtStage, Comparison):
    """Whether arm and control lie within `margin` of each other, by two one-sided tests."""

    kind: Literal["match"] = "match"
    margin: Positive
    """The largest difference that does not matter, as a fraction for rates (0.02 is 2 points)."""


class ErosionContrast(AcrossUpdate):
    """What each arm, the control too, loses in an update: `from` minus `to`."""

    kind: Literal["erosion"] = "erosion"


class ProtectionContrast(AcrossUpdate, Comparison):
    """The control's erosion minus the arm's. Positive means that the arm loses less."""

    kind: Literal["protection"] = "protection"


class OrderContrast(OfEither):
    """Two arms that see the same data in different orders: `arm` minus `against`."""

    kind: Literal["order"] = "order"
    arm: Strings = Field(min_length=1)
    """The arm with the order under test, such as the one that sees safety text last."""
    against: str
    """The arm with the other order."""


Scale = Literal["auto", "linear", "log"]


class TrendContrast(OfEither):
    """The slope of a difference or a protection along one swept factor, averaged over the others."""

    kind: Literal["trend"] = "trend"
    over: str
    """The swept factor. Levels that are not numbers count as equal steps in their order."""
    scale: Scale = "auto"
    """`auto` is `log` for positive levels that span a factor of ten or more."""

    def factors(self) -> tuple[str, ...]:
        return (self.over,)


class InteractionContrast(OfEither):
    """How the slope along one swept factor changes along another."""

    kind: Literal["interaction"] = "interaction"
    over: tuple[str, str]
    """The two swept factors."""
    scale: Scale = "auto"
    """`auto` is `log` for positive levels that span a factor of ten or more."""

    @model_validator(mode="after")
    def _two_factors(self) -> Self:
        if self.over[0] == self.over[1]:
            raise ValueError("`over` names one factor twice; an interaction needs two different factors")
        return self

    def factors(self) -> tuple[str, ...]:
        return self.over


Contrast = Annotated[
    DifferenceContrast
    | ErosionContrast
    | ProtectionContrast
    | MatchContrast
    | OrderContrast
    | TrendContrast
    | InteractionContrast,
    Field(discriminator="kind"),
]
