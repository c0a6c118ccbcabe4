"""What the loop asks of an objective: a step's batch, and the loss of a part of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from forklab.text.examples import Group, count_scored, count_tokens

if TYPE_CHECKING:
    from torch import Tensor

    from forklab.model.scorer import Scored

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


class DeviceLoss:
    """A loss in two parts, of which the second can be replayed as a graph.

    `given` gathers on the host all that differs between steps. `loss_of` sees only that, as tensors.
    """

    learner: Any  # A `Learner`, whose module imports this one.
    by_position: ClassVar[tuple[str, ...]] = ()  # The arrays of `given` with a row for each scored position.
    by_example = False  # Whether the loss adds up the positions of each example.
    exact_shape = False  # Whether all steps have one shape, so that no scored position is filler.
    keeps = False  # Whether `loss_of` may also return values for each scored position, for `keep`.

    def given(self, units: Sequence[Unit]) -> dict[str, Any]:
        return {}

    def loss_of(self, scored: "Scored", given: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Filler has a log-probability of 0 and zeros in `given`, and must add nothing to any sum."""
        raise NotImplementedError

    def keep(self, units: Sequence[Unit], values: dict[str, "Tensor"]) -> None:
        raise NotImplementedError

    def loss(self, units: Sequence[Unit]) -> dict[str, "Tensor"]:
        from forklab.model.packing import to_device

        device = self.learner.policy.compute.device
        given = {name: to_device(array, device) for name, array in self.given(units).items()}
        outputs = self.loss_of([unit.group for unit in units], given)
        if kept := {name: value for name, value in outputs.items() if value.ndim}:
            self.keep(units, kept)
        return {name: value for name, value in outputs.items() if name not in kept}


def device_loss(objective: Objective) -> DeviceLoss | None:
    """None if the objective has a `loss` of its own, as a plugin's subclass of `Likelihood` does."""
    method: Any = objective.loss
    return method.__self__ if getattr(method, "__func__", None) is DeviceLoss.loss else None


def token_totals(groups: Sequence[Group]) -> dict[str, int]:
    return {"tokens": sum(map(count_tokens, groups)), "scored_tokens": sum(map(count_scored, groups))}
