"""What the records hold of an ablation or a search, beside the arms that the contrasts compare."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ablation:
    stage: str
    left_out: dict[str, str]  # By the arm's family, the source.
    added: dict[str, str]
    shares: dict[str, float]  # Each source's share of the mix that has it.
    contrasts: tuple[str, ...]


@dataclass(frozen=True)
class SearchColumn:
    """One score that a search fits."""

    eval: str
    stages: tuple[str, ...]  # With two, the score is the change from the first to the second.
    sign: int  # 1 if higher is better, -1 if lower is, and 0 if that is unknown.
    weight: float = 0.0  # In the goal.
    hold: float | None = None

    @property
    def chooses(self) -> bool:
        return bool(self.weight) or self.hold is not None

    @property
    def name(self) -> str:
        return self.eval if len(self.stages) == 1 else f"{self.eval}, change in {self.stages[1]}"


@dataclass(frozen=True)
class Trial:
    """One run with the search's seed."""

    arm: str
    round: int | None  # None for the best mix, whose run is never fitted.
    shares: tuple[float, ...]
    scores: tuple[float | None, ...]  # By column, on the items that choose.


@dataclass(frozen=True)
class SearchRecord:
    stage: str
    seed: int
    sources: tuple[str, ...]
    control: tuple[float, ...]
    upper: tuple[float, ...]  # The largest share of each source that `max_passes` allows.
    max_passes: float
    columns: tuple[SearchColumn, ...]
    trials: tuple[Trial, ...]
    seen: dict[str, tuple[str, ...]]  # By eval, the items that choose. An eval that cannot be split has none.
    best: tuple[float, ...] | None
    ended: bool
