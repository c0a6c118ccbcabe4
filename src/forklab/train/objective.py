"""What the loop asks of an objective: a step's batch, and the loss of a part of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from forklab.text.examples import Group, count_scored, count_tokens

if TYPE_CHECKING:
    from torch import Tensor

# Gives a step's groups of examples, and a digest of which they are.
Batches = Callable[[int], tuple[list[Group], str]]


@dataclass(frozen=True)
class Unit:
    """Examples that stay in one micro-batch, with whatever their loss needs besides."""

    group: Group
    data: Any = None


@dataclass(frozen=True)
class StepBatch:
    """One rank's part of a step."""

    units: Sequence[Unit]
    weight: float  # added up over the ranks, it divides the loss
    rows: str  # a digest of the whole step's data, the same on every rank
    totals: dict[str, int]  # logged as sums; `tokens` and `scored_tokens` at least
    averages: dict[str, list[float]] = field(default_factory=dict)  # logged as means


class Objective(Protocol):
    steps: int
    stride: int  # a resumable state exists only after a multiple of this many steps

    def batch(self, step: int) -> StepBatch: ...

    def loss(self, units: Sequence[Unit]) -> dict[str, "Tensor"]:
        """Sums over the units: `loss`, and anything else to log. The loop divides them by the weight."""


def token_totals(groups: Sequence[Group]) -> dict[str, int]:
    return {"tokens": sum(map(count_tokens, groups)), "scored_tokens": sum(map(count_scored, groups))}
