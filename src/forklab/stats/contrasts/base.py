"""The base classes of contrasts: which arms they compare, and at which stages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

from pydantic import Field, PrivateAttr, model_validator

from forklab.stats.contrasts.sentences import (
    against_of,
    arm_of,
    effect_name,
    estimate_text,
    measure_name,
    sentence,
    size_text,
    subject,
    when,
)
from forklab.stats.lineage import arm_named
from forklab.stats.records import ArmInfo, Design
from forklab.stats.terms import Scale, Term, add_up, axis_of, by_family, cell_weights, slope_weights
from forklab.stats.verdicts import ContrastResult
from forklab.study.contrasts import ContrastSettings
from forklab.wording import amount, code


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
        """What a measured row shows, with its size and its interval."""
        if row.verdict == "equivalent" and row.excludes_zero:
            effect = self.shown(replace(row, verdict="higher" if (row.estimate or 0) > 0 else "lower"))
            margin = amount(row.margin, row.rate)
            return sentence(f"{effect}, which is real, and too small to matter (under {margin}).")
        return sentence(f"{self.shown(row)}.")

    def shown(self, row: ContrastResult) -> str:
        """The finding with its stages and its size, as a clause."""
        if row.interval and row.interval.all_zero:
            pair = f"between {arm_of(row)} and {against_of(row)}" if row.against else f"in {arm_of(row)}"
            return f"no difference in {subject(row)} was observed {pair} {when(row.stages)}"
        finding = f"{self.finding(row)} {when(row.stages)}"
        if row.verdict in ("higher", "lower"):
            return f"{finding}, by {size_text(row)}"
        # An erosion of +4 would otherwise read as a rise.
        size = f"{'it falls by ' if self.quantity(row) == 'erosion' else ''}{estimate_text(row)}"
        return f"{'the data cannot tell whether ' if row.verdict == 'inconclusive' else ''}{finding}: {size}"

    def finding(self, row: ContrastResult) -> str:
        """The clause that the verdict supports or, if there is none, the one that stays open."""
        steady = f"holds steady, to within {amount(row.margin, row.rate)},"
        change = {"higher": "falls", "lower": "rises", "equivalent": steady, "inconclusive": "changes"}
        return f"{subject(row)} {change[row.verdict]} in {arm_of(row)}"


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
        arm, what, against = arm_of(row), subject(row), against_of(row)
        within = f"to within {amount(row.margin, row.rate)},"
        if len(row.stages) == 1:
            return {
                "higher": f"{arm} has higher {what} than {against}",
                "lower": f"{arm} has lower {what} than {against}",
                "equivalent": f"{arm} has the same {what} as {against}, {within}",
                "inconclusive": f"{arm} differs from {against} in {what}",
            }[row.verdict]
        # Only a welcome score that falls in the other arm is there to be kept.
        if (row.against_value or 0) > 0 and row.good_sign >= 0:
            return {
                "higher": f"{arm} keeps more {what} than {against}",
                "lower": f"{arm} keeps less {what} than {against}",
                "equivalent": f"{arm} keeps as much {what} as {against}, {within}",
                "inconclusive": f"{arm} keeps more or less {what} than {against}",
            }[row.verdict]
        if row.verdict == "equivalent":
            return f"{what} changes alike in {arm} and {against}, {within}"
        return f"{what} {_change(row)} in {arm} than in {against}"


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

    def shown(self, row: ContrastResult) -> str:
        factor, size = code(self.factors()[-1]), estimate_text(row)
        if row.verdict == "inconclusive":
            return f"the data cannot tell whether {self.finding(row)} changes with {factor}: {size}"
        flat = f"is flat, to within {amount(row.margin, row.rate)}, along"
        change = {"higher": "rises with", "lower": "falls with", "equivalent": flat}[row.verdict]
        return f"{self.finding(row)} {change} {factor}: {size}"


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


def _change(row: ContrastResult) -> str:
    if row.verdict == "inconclusive":
        return "changes differently"
    if row.verdict == "higher":
        return "falls less" if (row.against_value or 0) > 0 else "rises more"
    return "falls more" if (row.arm_value or 0) > 0 else "rises less"
