"""The keys `ablate` and `search`, which ask about the mix of one stage, and how far a search has come."""

from dataclasses import dataclass, field
from typing import Annotated, Self

from pydantic import Discriminator, Field, Tag, model_validator

from forklab.study.spec import Count, NonNegative, Positive, Spec, Strings, WeightedNames

CONTROL, BEST = "control", "best"  # The arms that meet at the end of a search.
CONFIRMATION, ABLATION = "confirmation", "ablation"  # The contrasts that the two keys add.
USUAL_SEEDS = 5
MOST_SOURCES = 256

Shares = tuple[float, ...]
_Candidates = Annotated[
    Annotated[Strings, Tag("<list>")]
    | Annotated[dict[str, Annotated[Positive, Field(le=1)]], Tag("<shares>")],
    Discriminator(lambda given: "<shares>" if isinstance(given, dict) else "<list>"),
]
_Margins = Annotated[
    Annotated[Positive, Tag("<number>")] | Annotated[dict[str, Positive], Tag("<by eval>")],
    Discriminator(lambda given: "<by eval>" if isinstance(given, dict) else "<number>"),
]


def _check_measure(at: str | None, before: str | None, after: str | None) -> None:
    if (before is None) != (after is None) or (at and after):
        raise ValueError("give either `at` (a score) or both `from` and `to` (the erosion in an update)")
    if after and after == before:
        raise ValueError(f"`from` and `to` are both '{after}'; name the stages around the update")


class Ablate(Spec):
    """Leaves out each source of a stage's mix in turn, and adds each candidate, at the same budget."""

    stage: str
    add: _Candidates = ()
    """Candidates. Each gets the mean weight of the mix's sources, or a share, as in `{code: 0.1}`."""
    at: str | None = None
    """The stage after which the arms are compared, or a point within it. By default each eval's last."""
    from_: str | None = Field(default=None, alias="from")
    """The stage before an update, to ask which sources protect the evals from it."""
    to: str | None = None
    """The stage after the update, or a point within it, such as `dpo@train/margin=0.5`."""
    margin: _Margins | None = None
    """The largest effect that does not matter, as a fraction for rates (0.02 is 2 points). With one for
    each eval, as in `{maths: 0.02, prose: 0.1}`, those evals are separate questions and have no mean."""

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        _check_measure(self.at, self.from_, self.to)
        return self


class SearchGoal(Spec):
    """The best score after a stage (given `at`), or the least erosion (given `from` and `to`)."""

    eval: WeightedNames
    """One eval, a list, or weights like `{novel: 2, maths: 1}`. They must be on one scale."""
    at: str | None = None
    """A stage, or a point within one. By default the last stage after which all the goal's evals run."""
    from_: str | None = Field(default=None, alias="from")
    """The stage before the update."""
    to: str | None = None
    """The stage after the update, or a point within it, such as `dpo@train/margin=0.5`."""
    margin: Positive | None = None
    """The largest gain that does not matter, so that the confirmation can be `equivalent`."""

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        if not self.eval or len(set(self.eval)) < len(self.eval):
            raise ValueError("`eval` must name at least one eval, and each only once")
        _check_measure(self.at, self.from_, self.to)
        return self

    def weights(self) -> dict[str, float]:
        return self.eval if isinstance(self.eval, dict) else dict.fromkeys(self.eval, 1.0)


class Search(Spec):
    """Searches the weights of one stage's mix with the first seed, and tests the best on fresh seeds."""

    stage: str
    """Its written mix is the control. A source with a weight of 0 is a candidate."""
    goal: SearchGoal
    hold: dict[str, NonNegative] = Field(default_factory=dict)
    """Evals that may be worse than the control by at most this, as a fraction for rates."""
    runs: Annotated[Count, Field(ge=8, le=1000)] = 32
    """How many mixes are tried."""
    add: Strings = ()
    """Further candidates, which the control lacks."""
    max_passes: Positive = 4.0
    """No proposed mix reads a source more often than this."""
    confirm: Annotated[Count, Field(ge=2, lt=1000)] | None = None
    """How many fresh seeds test the best mix. By default those after the first in `seeds`, and at least 5."""


@dataclass(frozen=True)
class SearchState:
    """What a search has decided so far. Every run derives it anew from the store."""

    sources: tuple[str, ...]
    control: Shares
    upper: Shares = ()  # The largest share of each source. Empty until the sources have been read.
    rounds: tuple[tuple[Shares, ...], ...] = ()
    seen: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By eval, the items that choose.
    best: Shares | None = None
    ended: bool = False  # Whether no further mix will be proposed.


def hold_contrast(eval_name: str) -> str:
    return f"hold-{eval_name}"[:64]


def ablation_arm(source: str, added: bool) -> str:
    return f"{'with' if added else 'without'}-{source}"[:64]
