"""The base classes of contrasts: which arms they compare, and at which stages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

from pydantic import Field, PrivateAttr, model_validator

from forklab.stats.contrasts.sentences import effect_name, measure_name, sentence, subject, when
from forklab.stats.lineage import arm_named
from forklab.stats.records import ArmInfo, Design
from forklab.stats.terms import Scale, Term, add_up, axis_of, by_family, cell_weights, slope_weights
from forklab.stats.verdicts import ContrastResult
from forklab.study.contrasts import ContrastSettings
from forklab.wording import amount


@dataclass(frozen=True)
class Choice:
    """The arm that tuning chose, and a sentence on how."""

    arm: str
    note: str


class BaseContrast(ContrastSettings):
    """One estimate for each arm: its score at one stage, or what it loses between two."""

    _choices: dict[str, Choice] = PrivateAttr(default_factory=dict)

    def choosing(self, choices: dict[str, Choice]) -> Self:
        """A copy that knows, for each arm of the sweep, the one that stands for it."""
        chosen = self.model_copy()
        chosen._choices = choices
        return chosen

    def tuning_seeds(self) -> int:
        return self.tune.seeds if self.tune else 0

    def tuning_notes(self, arms: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._choices[arm].note for arm in arms if arm in self._choices))

    def candidates(self, design: Design) -> list[ArmInfo]:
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

    def pairs(self, design: Design) -> list[tuple[ArmInfo, str | None]]:
        """Each tested arm, and the arm that it is compared with, if any."""
        arms = self.candidates(design)
        return [(arm, None) for arm in arms if not self.arm or {arm.name, arm.family} & set(self.arm)]

    def terms(self, design: Design) -> list[Term]:
        """The weighted sums of scores that it estimates."""
        pairs = self.pairs(design)
        return [Term(arm.name, other, cell_weights(arm.name, other, self.stages())) for arm, other in pairs]

    def quantity(self, row: ContrastResult) -> str:
        """What a row's estimate is called, such as `difference` or `slope`."""
        return measure_name(row.stages, row.against)

    def claim(self, row: ContrastResult) -> str:
        """What a measured row shows, in one sentence."""
        if row.interval and row.interval.all_zero:
            pair = f"between {row.arm} and {row.against}" if row.against else f"in {row.arm}"
            return sentence(f"{when(row.stages)}, no difference in {subject(row)} was observed {pair}.")
        if row.verdict == "inconclusive":
            return f"The data cannot tell whether {self.finding(row)} {when(row.stages)}."
        return sentence(f"{when(row.stages)}, {self.finding(row)}.")

    def finding(self, row: ContrastResult) -> str:
        """The clause that the verdict supports or, if there is none, the one that stays open."""
        steady = f"holds steady, to within {amount(row.margin, row.rate)},"
        change = {"higher": "falls", "lower": "rises", "equivalent": steady, "inconclusive": "changes"}
        return f"{subject(row)} {change[row.verdict]} in {row.arm}"


class Comparison(BaseContrast):
    """Each arm against another."""

    against: str | None = None
    """The arm to compare with. The study's control unless given."""

    @model_validator(mode="after")
    def _two_arms(self) -> Self:
        if self.against in self.arm:
            raise ValueError(f"'{self.against}' is under both `arm` and `against`; name two different arms")
        return self

    def arms(self) -> tuple[str, ...]:
        return self.arm if self.against is None else (*self.arm, self.against)

    def with_control(self) -> bool:
        return self.against is None

    def pairs(self, design: Design) -> list[tuple[ArmInfo, str | None]]:
        arms = self.candidates(design)
        pairs = [(arm, _opponent(arms, arm, self.against)) for arm, _ in super().pairs(design)]
        compared = [pair for pair in pairs if pair[1] not in (None, pair[0].name)]
        # A sweep of one arm has no control, and its own score or erosion can still have a trend.
        return compared or (super().pairs(design) if self.factors() else [])

    def finding(self, row: ContrastResult) -> str:
        across = len(row.stages) == 2
        if row.verdict == "equivalent" and row.excludes_zero:
            clause = f"{subject(row)} {_direction(row)} in {row.arm} than in {row.against}"
            return f"{clause}, but by less than {amount(row.margin, row.rate)}: real, and too small to matter"
        if row.verdict == "equivalent":
            verb, within = "changes alike" if across else "is the same", amount(row.margin, row.rate)
            return f"{subject(row)} {verb} in {row.arm} and {row.against}, to within {within}"
        if row.verdict == "inconclusive":
            verb = "changes differently" if across else "is different"
        else:
            verb = _direction(row)
        return f"{subject(row)} {verb} in {row.arm} than in {row.against}"


class AtStage(BaseContrast):
    at: str
    """The stage after which the arms are measured, or a point within one, such as `dpo@20`."""

    def stages(self) -> tuple[str, ...]:
        return (self.at,)


class AcrossUpdate(BaseContrast):
    from_: str = Field(alias="from")
    """The stage before the update."""
    to: str
    """The stage after the update, or a point within it, such as `dpo@last3` or `dpo@kl=auto`."""

    @model_validator(mode="after")
    def _two_stages(self) -> Self:
        _check_update(self.from_, self.to)
        return self

    def stages(self) -> tuple[str, ...]:
        return (self.from_, self.to)


class OfEither(Comparison):
    """A difference (given `at`) or a protection (given `from` and `to`)."""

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


class Slope(OfEither):
    """The least-squares slope of a difference or a protection along the factors that `factors` names."""

    scale: Scale = "auto"
    """`auto` is `log` for positive levels that span a factor of ten or more."""

    def terms(self, design: Design) -> list[Term]:
        terms = []
        for family, members in by_family(self.pairs(design)).items():
            arms, opponent = [arm for arm, _ in members], members[0][1]
            against = arm_named(design, opponent).family if opponent else None
            try:
                axes = [axis_of(arms, factor, self.scale) for factor in self.factors()]
                slope = slope_weights(arms, self.factors(), axes)
            except ValueError as problem:
                terms.append(Term(family, against, {}, problem=str(problem)))
                continue
            weights = add_up([cell_weights(arm.name, other, self.stages()) for arm, other in members], slope)
            terms.append(Term(family, against, weights, per=", ".join(axis.per for axis in axes)))
        return terms

    def finding(self, row: ContrastResult) -> str:
        """The effect whose slope is estimated."""
        return effect_name(row.arm, row.against, row.stages, subject(row))

    def claim(self, row: ContrastResult) -> str:
        if row.verdict == "inconclusive":
            return f"The data cannot tell whether {self.finding(row)} changes with {self.factors()[-1]}."
        flat = f"is flat, to within {amount(row.margin, row.rate)}, along"
        change = {"higher": "rises with", "lower": "falls with", "equivalent": flat}[row.verdict]
        return sentence(f"{self.finding(row)} {change} {self.factors()[-1]}.")


def contrasts_of(design: Design) -> Mapping[str, BaseContrast]:
    """The study's contrasts by name. `kinds.CONTRASTS` loads only subclasses of `BaseContrast`."""
    return cast(Mapping[str, BaseContrast], design.contrasts)


def _check_update(before: str | None, after: str | None) -> None:
    if before is not None and before == after:
        raise ValueError(f"`from` and `to` are both '{before}'; name the stages before and after the update")


def _opponent(arms: list[ArmInfo], arm: ArmInfo, name: str | None) -> str | None:
    if name is None:
        return arm.control
    for other in arms:
        if other.name == name or (other.family == name and other.factors.items() <= arm.factors.items()):
            return other.name
    return None


def _direction(row: ContrastResult) -> str:
    higher = (row.estimate or 0) > 0
    if len(row.stages) == 1:
        return "is higher" if higher else "is lower"
    if higher:
        return "falls less" if (row.against_value or 0) > 0 else "rises more"
    return "falls more" if (row.arm_value or 0) > 0 else "rises less"
