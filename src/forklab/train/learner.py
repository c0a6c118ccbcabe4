"""A stage's models: the policy being trained, its frozen parent, and their distribution over ranks."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from forklab.model.compiled import FixedRow, compile_blocks, use_own_code_cache
from forklab.model.device import Compute, repeatable_backward, return_freed_memory
from forklab.model.fast_paths import check_fast_paths, promises_same_bytes
from forklab.model.load import load_model, save_model
from forklab.model.packing import map_arrays, packed_size, split_by_size, to_device
from forklab.model.parts import freeze_other_modalities, record_tie
from forklab.model.precision import HUGE_SCORE, largest_attention_score
from forklab.model.scorer import Scored, Scorer
from forklab.model.shortcuts import describe, not_taken, unrecorded
from forklab.model.working import WorkingCopy, round_for_good
from forklab.study.training import LoopSettings
from forklab.text.examples import count_tokens
from forklab.text.render import Renderer
from forklab.train.compilation import (
    Extent,
    Loss,
    choose_attention,
    choose_row_length,
    compiled_code_fault,
    extent,
    fill_rows,
    filler_fault,
    trial_groups,
)
from forklab.train.lora import add_lora, untrained_tokens
from forklab.train.memory import needs_sharding
from forklab.train.objective import Objective, Unit, device_loss
from forklab.train.ranks import Ranks
from forklab.train.shapes import GRAPHS, SMALL_MODEL, Filling, why_not_graphs

if TYPE_CHECKING:
    from forklab.train.sharding import Sharding

# The length of a compiled row is chosen from so many steps, spread over the stage.
_SAMPLED_STEPS = 32
# A trial compares only this many values of each weight's gradient, so that it needs little memory.
_TRIAL_VALUES, _TRIAL_TOKENS = 2**18, 128
# A row or group of more than so many micro-batches is trained with activation checkpointing.
_LONG_UNIT = 2


class _ForwardWrapper(torch.nn.Module):
    """Makes any computation on the model one forward call, which is what DDP and FSDP hook into."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return compute()


class Learner:
    def __init__(
        self,
        parent: Path,
        stage: LoopSettings,
        compute: Compute,
        *,
        seed: int = 0,
        ranks: Ranks = Ranks(),  # noqa: B008
        sharded: bool = False,
        trust_remote_code: bool = False,
        reference: Path | None = None,
        compiled: bool | None = None,
        graphed: bool = False,
        chats: Renderer | None = None,
    ) -> None:
        """`chats` renders the stage's rows, if they go through the chat template."""
        self.ranks, self.sharded, self._stage, self._seed = ranks, sharded, stage, seed
        self.compiled = stage.compile is True if compiled is None else compiled
        self.graphed = graphed  # Whether small steps are filled to fixed shapes, and replayed as graphs.
        self._sampled_steps, self._row_limit, self._tried = list[list[Extent]](), 0, False
        self._working: WorkingCopy | None = None
        self._load = partial(load_model, trust_remote_code=trust_remote_code)
        self._reference = reference or parent
        if sharded:
            return_freed_memory()
            self.policy, self.plain_attention = _try_on_host(self._load(parent), compute, ranks)
        else:
            self.policy = Scorer(self._load(parent), compute)
            self.plain_attention = _needs_plain_attention(self.policy, compute)
        if self.plain_attention:
            not_taken("fused attention", "the model's attention scores are too large for its gradient")
        model = self.policy.model
        tokens = untrained_tokens(model, chats) if stage.lora and chats else []
        self._adapters = add_lora(model, stage.lora, seed, tokens) if stage.lora else None
        freeze_other_modalities(model)
        if stage.train == "head":
            _train_head_only(self.policy)
        self._wrapper: Any = _ForwardWrapper(self.policy.model)
        self._sharding = self._shard(compute) if sharded else None
        if self.compiled:
            self._compile_blocks()
        if stage.activation_checkpointing:
            for block in self.policy.blocks:
                block.forward = partial(_checkpointed, block.forward)
        if ranks.world_size > 1 and not sharded:
            self._wrapper = DistributedDataParallel(self._wrapper, gradient_as_bucket_view=True)

    @cached_property
    def reference(self) -> Scorer:
        """The frozen parent. It is read from its folder, so that a resumed stage gets the same one."""
        model, row = self._load(self._reference), self.policy.fixed_row
        if row and self._stage.lora:  # New adapters add nothing, and let it run the policy's compiled code.
            add_lora(model, self._stage.lora, self._seed)
        model.requires_grad_(False)
        if self._sharding:
            self._sharding.shard_reference(model)
        reference = Scorer(model, self.policy.compute, self.policy.fast)
        if self._working:
            round_for_good(reference.blocks)
        if row:
            compile_blocks(reference.blocks, like=self.policy.blocks)
            reference.fixed_row = row
        return reference

    def compile_for(self, objective: Objective, micro_batch_tokens: int) -> None:
        """Chooses the rows' length and tries the fast paths, once. All ranks must call this together.

        Call it before a checkpoint is restored, so that a resumed stage chooses as its first attempt did.
        """
        if self._tried:
            return
        self._tried = True
        if self.policy.ragged and (self.compiled or self.policy.model.num_parameters() > SMALL_MODEL):
            self._try_working_copy(objective)
        if self._awaits_rows:
            # A stage that samples its own tokens could show later steps only by training up to them.
            count = min(objective.steps, _SAMPLED_STEPS if self._stage.dose_unit == "tokens" else 1)
            steps = (objective.batch(number * objective.steps // count) for number in range(count))
            self._fix_rows([_extents(batch.units) for batch in steps], micro_batch_tokens)
        if self.graphed and (fault := self._graphs_fault(objective)):
            not_taken(GRAPHS, fault)
            self.graphed = False

    def refit_rows(self, micro_batch_tokens: int) -> None:
        """Shortens compiled rows if the micro-batch was halved. All ranks must call this together."""
        if self.policy.fixed_row and micro_batch_tokens != self._row_limit:
            self._fix_rows(self._sampled_steps, micro_batch_tokens)

    def working_weights(self) -> contextlib.AbstractContextManager[None]:
        """Put it around all passes between two updates. Only within it is the bf16 copy used, if any."""
        return self._working.in_use() if self._working else contextlib.nullcontext()

    def split(self, units: Sequence[Unit], micro_batch_tokens: int) -> list[list[Unit]]:
        """A step's micro-batches. All ranks must call this together."""
        if self._awaits_rows:
            self._fix_rows([_extents(units)], micro_batch_tokens)
        self.refit_rows(micro_batch_tokens)
        if row := self.policy.fixed_row:
            return [[units[index] for index in part] for part in fill_rows(_sizes(units), row.length)]
        return list(split_by_size(units, (count_tokens(unit.group) for unit in units), micro_batch_tokens))

    @contextlib.contextmanager
    def fitting(self, units: Sequence[Unit], micro_batch_tokens: int) -> Iterator[None]:
        """No split can shorten one long row, so its pass recomputes activations. The gradient is the same."""
        too_long = len(units) == 1 and _sizes(units)[0] > _LONG_UNIT * micro_batch_tokens
        blocks = self.policy.blocks if too_long and not self._stage.activation_checkpointing else ()
        forwards = {block: vars(block).get("forward") for block in blocks}
        for block in blocks:
            block.forward = partial(_checkpointed, block.forward)
        try:
            yield
        finally:
            for block, forward in forwards.items():
                del block.forward
                if forward:
                    block.forward = forward

    @property
    def attention(self) -> str:
        return "plain" if self.plain_attention else "variable-length" if self.policy.ragged else "fused"

    def weights(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.policy.model.named_parameters() if weight.requires_grad}

    def addresses(self) -> list[int]:
        """Where the tensors of the policy lie, and those of the reference if it is loaded."""
        models = [scorer.model for scorer in (self.policy, vars(self).get("reference")) if scorer]
        return [tensor.data_ptr() for model in models for tensor in (*model.parameters(), *model.buffers())]

    def backward(
        self, compute: Callable[[], dict[str, Tensor]], scale: float | Tensor, last: bool
    ) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the loss. After the `last` one, it is summed over ranks."""
        if self.sharded:
            self._whole.empty()
        skip_sync = self.ranks.world_size > 1 and not self.sharded and not last
        with (
            self._wrapper.no_sync() if skip_sync else contextlib.nullcontext(),
            sdpa_kernel(SDPBackend.MATH) if self.plain_attention else contextlib.nullcontext(),
        ):
            sums = self._wrapper(compute)
            if self.sharded:
                self.ranks.barrier()  # Another rank may still need this one's shards of the reference.
            # DDP and FSDP both average over ranks.
            with repeatable_backward():
                (sums["loss"] * (scale * self.ranks.world_size)).backward()
        return {name: value.detach() for name, value in sums.items()}

    def sampler(self) -> Scorer:
        """The current policy, unsharded until the next backward pass. All ranks must call this together."""
        if not self.sharded:
            return self.policy
        self.ranks.barrier()
        self._whole.fill(self.policy.compute.device)
        return self._whole.scorer

    def save(self, renderer: Renderer, folder: Path) -> None:
        """Write an ordinary model folder, with any adapters merged. All ranks must call this together."""
        model, adapters = self.policy.model, self._adapters
        if self.sharded:
            self._whole.fill("cpu" if self.ranks.is_main else None)
            model, adapters = self._whole.model, self._whole.adapters
        if self.ranks.is_main:
            save_model(copy.deepcopy(adapters).merge_and_unload() if adapters else model, renderer, folder)
        if self.sharded:
            self._whole.empty()

    def _shard(self, compute: Compute) -> "Sharding":
        """Takes the policy from the host to the devices."""
        from forklab.train.sharding import Sharding, WholeCopy

        # A sharded model cannot be saved, or sampled at each rank's own pace, so a copy does both.
        self._whole = WholeCopy(self.policy, self._adapters, compute)
        sharding = Sharding(self.ranks, compute, lambda: self.reference)
        sharding.shard_policy(self._wrapper, self.policy.model)
        self.policy, self.ranks = Scorer(self.policy.model, compute, self.policy.fast), sharding.ranks
        return sharding

    def _compile_blocks(self) -> None:
        use_own_code_cache()
        if self.policy.fast.packing:
            compile_blocks(self.policy.blocks)
        elif self._stage.compile is True:
            not_taken("compiled rows of one length", "the model is not packed")
            for block in self.policy.blocks:
                block.forward = torch.compile(block.forward, dynamic=True)
        else:
            not_taken("compiled training", "the model is not packed")
            self.compiled = False

    @property
    def _awaits_rows(self) -> bool:
        return self.compiled and self.policy.fast.packing and not self.policy.fixed_row

    def _fix_rows(self, steps: list[list[Extent]], micro_batch_tokens: int) -> None:
        self._sampled_steps, self._row_limit = steps, micro_batch_tokens
        everyones = [step for each in self.ranks.gather(steps) for step in each]
        length = choose_row_length([[each.packed for each in step] for step in everyones], micro_batch_tokens)
        ways = {"compiled training": FixedRow(length)}
        if self.policy.ragged:
            ways = {"blocks compiled whole": FixedRow(length, choose_attention(everyones, length))} | ways
        self.policy.fixed_row = None
        for name, row in ways.items():
            faults = self.ranks.gather(compiled_code_fault(self.policy, row, self._trial))
            if not any(faults):
                self.policy.fixed_row = row
                break
            not_taken(name, next(filter(None, faults)))
        self.compiled = self.policy.fixed_row is not None
        vars(self).pop("reference", None)  # One that was loaded earlier would run other code.

    def _try_working_copy(self, objective: Objective) -> None:
        fault = None
        if self.ranks.world_size > 1:
            fault = "the gradients of several ranks are added up on the master weights"
        elif not device_loss(objective):
            fault = "the objective has a loss of its own, which may read the weights"
        elif needs_sharding(self.policy.model.num_parameters(), self.policy.compute.device):
            fault = "the model leaves too little memory for it"
        else:
            groups = trial_groups(self.policy, FixedRow(_TRIAL_TOKENS))
            expected = self._trial(None, Scorer.cross_entropy, groups)
            self._working = WorkingCopy(self.policy.blocks)
            try:
                actual = self._trial(None, Scorer.cross_entropy, groups)
                compared = 2 if promises_same_bytes(self.policy.compute.device) else 1
                if not all(map(torch.equal, actual[:compared], expected)):
                    fault = "in a trial it gave other bits than autocast, so some layer needs fp32"
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A layer that turns autocast off may refuse bf16 weights.
                fault = f"a trial raised {describe(error)}"
        if fault:
            not_taken("bf16 working copy", fault)
            self._working = None
        vars(self).pop("reference", None)

    def _graphs_fault(self, objective: Objective) -> str | None:
        policy, row = self.policy, self.policy.fixed_row
        if not device_loss(objective):
            return "the objective has a loss of its own, which may use values from the host"
        if fault := why_not_graphs(policy, self._stage, self.ranks.world_size, self.compiled):
            return fault
        groups = trial_groups(policy, row or FixedRow(_TRIAL_TOKENS))
        filled = map_arrays(
            Filling.of(policy).batch(groups), partial(to_device, device=policy.compute.device)
        )
        return filler_fault(policy, groups, filled, self._trial)

    def _trial(self, row: FixedRow | None, loss: Loss, scored: Scored) -> tuple[Tensor, Tensor]:
        scorer, usual_row = self.policy, self.policy.fixed_row
        scorer.fixed_row = row
        try:
            with self.working_weights():
                value = self.backward(lambda: {"loss": loss(scorer, scored)}, 1.0, last=True)["loss"]
            gradients: list[Any] = [
                weight.grad for weight in self.weights().values() if weight.grad is not None
            ]
            local = (grad.to_local() if self.sharded else grad for grad in gradients)
            return value, torch.cat([grad.flatten()[:: 1 + grad.numel() // _TRIAL_VALUES] for grad in local])
        finally:
            scorer.fixed_row = usual_row
            scorer.model.zero_grad()


def _try_on_host(model: Any, compute: Compute, ranks: Ranks) -> tuple[Scorer, bool]:
    """A scorer, and whether it needs plain attention. Trials read every weight, so one rank makes them."""
    fast = ranks.gather(check_fast_paths(model) if ranks.is_main else None)[0]
    with unrecorded():  # What the host cannot do says nothing about the device.
        scorer = Scorer(model, Compute(), fast)
    return scorer, ranks.gather(ranks.is_main and _needs_plain_attention(scorer, compute))[0]


def _needs_plain_attention(scorer: Scorer, compute: Compute) -> bool:
    return compute.precision == "fp32" and largest_attention_score(scorer) > HUGE_SCORE


def _sizes(units: Sequence[Unit]) -> list[int]:
    return [packed_size(unit.group) for unit in units]


def _extents(units: Sequence[Unit]) -> list[Extent]:
    return [extent(unit.group) for unit in units]


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _train_head_only(scorer: Scorer) -> None:
    model, head = scorer.model, scorer.head
    model.requires_grad_(False)
    # The head is untied first, or training it would change the input embeddings as well.
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    record_tie(model)
    head.requires_grad_(True)
