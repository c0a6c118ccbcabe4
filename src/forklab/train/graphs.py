"""A whole training step as a CUDA graph: forward, backward, clipping and AdamW, with no read from the device.

A step that the host would hold up is filled to a fixed shape. It gives the same bytes whether it is then
run plainly or replayed, so nothing that happens to a graph can change a result.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forklab.errors import NodeError
from forklab.model.filler import extended
from forklab.model.packing import Batch, map_arrays, pinned, to_device
from forklab.model.sampling.graph import CudaRecorder
from forklab.model.shortcuts import describe, not_taken
from forklab.train.ahead import Ahead
from forklab.train.learner import Learner
from forklab.train.objective import DeviceLoss, Objective, StepBatch, device_loss
from forklab.train.optimiser import Optimiser
from forklab.train.shapes import GRAPHS, Filling
from forklab.turns import giving_way, in_company

Step = Callable[[], Tensor]
# For each device that has graphs, what makes a recorder. A recorder takes a step and returns its replay.
RECORDERS: dict[str, Callable[[], Callable[[Step], Step]]] = {"cuda": CudaRecorder}

# Recording and checking a graph takes four steps, so it is done only if more than so many are left.
_WORTH_A_GRAPH, _MOST_GRAPHS = 8, 16
_WORTH_A_HELPER = 500  # steps
# A run gives way once the device has so many of its steps to do. A full queue would block all runs.
_MOST_QUEUED = 4
# A run leaves a shared process once so many steps, and a tenth of all so far, were not replayed.
_MOST_UNREPLAYED = 32


@dataclass(frozen=True)
class FixedStep:
    """A step whose arrays have fixed shapes. They are on the host."""

    batch: StepBatch
    scored: Batch
    given: dict[str, Any]


@dataclass(frozen=True)
class Unread:
    """What a step has left on the device: its sums, and last the gradient's norm."""

    batch: StepBatch
    lr: float
    names: Sequence[str]
    values: Tensor


@dataclass
class _Shape:
    """All that a step reads, at addresses that last."""

    inputs: dict[str, Any]
    tensors: list[Tensor]
    replay: Step | None = None
    sizes: dict[str, int | None] = field(default_factory=dict)  # Of each output. A sum has None.


class GraphedSteps:
    def __init__(
        self, learner: Learner, objective: Objective, optimiser: Optimiser, steps: range, ahead: bool
    ) -> None:
        """With `ahead`, the objective's batches do not depend on the model."""
        self._learner, self._objective, self._optimiser, self._steps = learner, objective, optimiser, steps
        self._loss = device_loss(objective) if learner.graphed else None
        self._filling = Filling.of(learner.policy)
        self._device = learner.policy.compute.device
        self._shapes: dict[Hashable, _Shape] = {}
        self._recorder = RECORDERS[self._device]() if self._loss and self._device in RECORDERS else None
        self._wants_helper = bool(self._loss) and ahead and len(steps) >= _WORTH_A_HELPER
        self._helper: Ahead[StepBatch | FixedStep] | None = None
        self._helpers_limit, self._taken, self._replayed = 0, 0, 0
        self._addresses, self._was_read = list[int](), False
        self._queued: deque[torch.cuda.Event] = deque()

    def batch(self, step: int, micro_batch_tokens: int) -> StepBatch | FixedStep:
        """The step's batch, filled if it is to go to `take`."""
        slow = self._taken - self._replayed > _MOST_UNREPLAYED + self._taken // 10
        if in_company() and (slow or not self._recorder):
            raise NodeError("Its steps are not graphs, so it would hold up the other runs of its process.")
        self._taken += 1
        if not self._loss:
            return self._objective.batch(step)
        self._learner.refit_rows(micro_batch_tokens)
        prepare = partial(self._prepare, self._loss, micro_batch_tokens)
        if self._wants_helper and micro_batch_tokens != self._helpers_limit:
            self._stop_helper()
            self._helper = Ahead(prepare, range(step, self._steps.stop))
            self._helpers_limit = micro_batch_tokens
        batch = self._helper.take(step) if self._helper else prepare(step)
        if isinstance(batch, StepBatch) and batch.units:
            not_taken(
                "large steps as graphs", "they take several passes, or keep the device busy as they are"
            )
        return batch

    def take(self, step: FixedStep, lr: float) -> Unread:
        """Trains on the step, and reads nothing."""
        # After a read other code has run, such as a sampler, and a graph would not notice a moved weight.
        if self._was_read and self._recorder and self._addresses not in ([], self._learner.addresses()):
            self._drop_graphs()
            self._recorder = RECORDERS[self._device]()
        self._was_read = False
        scalars = {"lr": np.array(lr, np.float32), "scale": np.array(1 / step.batch.weight, np.float32)}
        inputs, arrays = {"scored": step.scored, "given": step.given, **scalars}, list[Any]()

        def outline(array: Any) -> tuple[Any, ...]:
            arrays.append(array)
            return array.shape, array.dtype

        # The key holds every value that is not in an array, so a graph cannot freeze one that changes.
        key = repr(map_arrays(inputs, outline))
        if not (shape := self._shapes.get(key)):
            shape = self._new_shape(inputs)
            if self._recorder and len(self._shapes) < _MOST_GRAPHS:
                self._shapes[key] = shape
            output = self._run(shape)
        elif shape.replay:
            self._load(shape, arrays)
            output = shape.replay().clone()  # Graphs share their memory, so the next may overwrite this.
            self._replayed += 1
        elif len(self._steps) - self._taken > _WORTH_A_GRAPH:
            output = self._record(shape, arrays)
        else:
            self._load(shape, arrays)
            output = self._run(shape)
        self._wait_for_room()
        return self._unread(step.batch, lr, shape, output)

    def close(self) -> None:
        self._stop_helper()
        self._drop_graphs()

    def _prepare(self, loss: DeviceLoss, micro_batch_tokens: int, step: int) -> StepBatch | FixedStep:
        batch = self._objective.batch(step)
        groups = [unit.group for unit in batch.units]
        scored = self._filling.small_batch(groups, micro_batch_tokens, loss.exact_shape, loss.by_example)
        if not scored:
            return batch
        given = loss.given(batch.units)
        given |= {
            name: extended(given[name], len(scored.labels)) for name in loss.by_position if name in given
        }
        return FixedStep(batch if loss.keeps else replace(batch, units=()), scored, given)

    def _new_shape(self, inputs: dict[str, Any]) -> _Shape:
        tensors: list[Tensor] = []

        def own_copy(array: Any) -> Tensor:
            tensors.append(to_device(array, self._device).clone())
            return tensors[-1]

        return _Shape(map_arrays(inputs, own_copy), tensors)

    def _load(self, shape: _Shape, arrays: list[Any]) -> None:
        for tensor, array in zip(shape.tensors, arrays, strict=True):
            tensor.copy_(pinned(array, self._device), non_blocking=True)

    def _run(self, shape: _Shape) -> Tensor:
        assert self._loss
        inputs, learner = shape.inputs, self._learner
        with learner.working_weights():
            compute = partial(self._loss.loss_of, inputs["scored"], inputs["given"])
            outputs = learner.backward(compute, inputs["scale"], last=True)
        sums = {name: value for name, value in outputs.items() if not value.ndim}
        kept = {name: value for name, value in outputs.items() if value.ndim}
        shape.sizes = dict.fromkeys(sums) | {name: len(value) for name, value in kept.items()}
        norm = self._optimiser.step_on_device(inputs["lr"])
        return torch.cat([value.double().reshape(-1) for value in (*sums.values(), norm, *kept.values())])

    def _record(self, shape: _Shape, arrays: list[Any]) -> Tensor:
        """Records on the shape's last batch, and checks on this one, which shows up a frozen value."""
        assert self._recorder
        state, self._addresses = list(self._optimiser.state().values()), self._learner.addresses()
        try:
            with self._undone(state):
                shape.replay = self._recorder(partial(self._run, shape))
            self._load(shape, arrays)
            with self._undone(state):
                replayed = _checksums(shape.replay(), *state)
        except Exception as error:  # A model or a driver can refuse in many ways, and memory can run out.
            self._give_up(describe(error))
        self._load(shape, arrays)
        output = self._run(shape)
        if shape.replay and not torch.equal(replayed, _checksums(output, *state)):
            self._give_up("a replayed step differs from the plain step")
        return output

    @contextmanager
    def _undone(self, state: list[Tensor]) -> Iterator[None]:
        before = [tensor.clone() for tensor in state]
        try:
            yield
        finally:
            self._learner.policy.model.zero_grad()
            for tensor, saved in zip(state, before, strict=True):
                tensor.copy_(saved)

    def _unread(self, batch: StepBatch, lr: float, shape: _Shape, output: Tensor) -> Unread:
        assert self._loss
        names = [name for name, size in shape.sizes.items() if size is None]
        sizes = {name: size for name, size in shape.sizes.items() if size is not None}
        if sizes:
            output, *kept = output.split([len(names) + 1, *sizes.values()])
            self._loss.keep(batch.units, {name: part.float() for name, part in zip(sizes, kept, strict=True)})
        return Unread(batch, lr, names, output)

    def read(self, steps: Sequence[Unread]) -> list[list[float]]:
        """The values of each step, in one read."""
        self._was_read = True
        if not steps:
            return []
        self._wait_for_room(0)
        values = iter(torch.cat([step.values for step in steps]).tolist())
        return [[next(values) for _ in range(len(step.values))] for step in steps]

    def _wait_for_room(self, queued: int = _MOST_QUEUED) -> None:
        if not in_company():
            return
        if self._device == "cuda":
            self._queued.append(torch.cuda.Event(blocking=True))
            self._queued[-1].record()
        # The events outlive the block, so that CUDA is only waited for while another run has the turn.
        due = [self._queued.popleft() for _ in range(len(self._queued) - queued)]
        with giving_way():
            if due:
                due[-1].synchronize()

    def _give_up(self, reason: str) -> None:
        not_taken(GRAPHS, reason)
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        """All go together, because destroying a graph frees the cuBLAS workspace that the others use."""
        for shape in self._shapes.values():
            shape.replay = None
        self._shapes, self._recorder, self._addresses = {}, None, []

    def _stop_helper(self) -> None:
        if self._helper:
            self._helper.close()


def _checksums(output: Tensor, *state: Tensor) -> Tensor:
    """The output's bits, and the sum of the bits of each tensor of the state.

    Copies of the state could make the plain step run out of memory. As bits, NaN equals NaN: a step that is
    not finite is for the loop to report.
    """
    sums = [tensor.view(torch.int32).sum(dtype=torch.int32) for tensor in state]
    return torch.cat([output.view(torch.int32), torch.stack(sums)])
