"""A model's outputs at the scored positions of examples, by the fastest path that is exact for it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from forklab.errors import NodeError
from forklab.model import head
from forklab.model.attention import IMPLEMENTATION
from forklab.model.device import Compute, fit_batch
from forklab.model.fast_paths import FastPaths, check_fast_paths, ragged_kernel_fault
from forklab.model.packing import Batch, pack, pad, split_by_size, to_device
from forklab.model.parts import blocks_of
from forklab.model.shortcuts import not_taken
from forklab.model.size import rope_switches
from forklab.text.examples import Group, count_tokens, prompt_example

if TYPE_CHECKING:
    from forklab.model.compiled import FixedRow

# What a loss scores: groups of examples, or a batch of a fixed shape that is on the device.
Scored = Sequence[Group] | Batch


class Scorer:
    """Wraps a model. Every method returns one row per scored position, example after example."""

    def __init__(self, model: Any, compute: Compute, fast: FastPaths | None = None) -> None:
        # The model stays in eval mode, since dropout would make it differ from its reference and samples.
        self.model = model.to(compute.device).eval()
        self.compute = compute
        self.fast = fast or check_fast_paths(model)
        self.dtype = torch.bfloat16 if compute.precision == "bf16" else torch.float32
        self.config = model.config.get_text_config()
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        self.rope_switches = rope_switches(self.config.to_dict())
        if self.fast.packing:
            model.config._attn_implementation = IMPLEMENTATION
        else:
            not_taken("packing", self.fast.reason)
        if not self.fast.head:
            not_taken("chunked head", self.fast.reason)
        if fault := self._ragged_fault():
            not_taken("variable-length attention", fault)
        self.ragged = not fault
        self.fixed_row: FixedRow | None = None  # A learner sets it once it has compiled the blocks.

    def logits(self, groups: Scored, among: np.ndarray | Tensor | None = None) -> Tensor:
        """The logits of the whole vocabulary, or only of the token ids in `among`."""
        return self._in_passes(groups, lambda batch: [self._logits(batch, among)])[0]

    def logprobs(self, groups: Scored, temperature: float = 1.0) -> Tensor:
        """The log-probability of each label, and 0 for filler."""
        return self._in_passes(groups, lambda batch: [self._logprobs(batch, temperature)])[0]

    def cross_entropy(self, groups: Scored) -> Tensor:
        """The negative log-probability of all labels together."""
        in_one_pass = isinstance(groups, Batch) or len(self._passes(groups)) == 1
        if not (self.fast.head and in_one_pass and torch.is_grad_enabled()):
            return -self.logprobs(groups).sum()
        batch = groups if isinstance(groups, Batch) else self.batch(groups)
        row = self._row_for(batch)
        hidden = self._hidden(batch, row)
        return head.cross_entropy(hidden, self.head, batch.labels, self.dtype, row, batch.real)

    def example_logprobs(self, groups: Scored) -> Tensor:
        """The log-probability of each example's labels together: one value per example."""
        return self.example_sums(self.logprobs(groups), groups)

    def example_sums(self, values: Tensor, groups: Scored) -> Tensor:
        """Adds up a value for each scored position to one for each example."""
        # Sums over a table repeat exactly on every device; scattered additions do not.
        if isinstance(groups, Batch):
            assert groups.owners is not None
            examples = torch.arange(groups.examples, device=values.device)
            return values.where(groups.owners == examples[:, None], 0).sum(1)
        parts = values.split([len(example.labels) for group in groups for example in group])
        return torch.nn.utils.rnn.pad_sequence(list(parts), batch_first=True).sum(1)

    def activations(self, groups: Sequence[Group]) -> Tensor:
        """Each block's output, before the final norm: [block, position, width]."""
        return self.read(groups, np.array([0]))[0]

    def read(self, groups: Sequence[Group], among: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """The activations and the logits, from one pass."""
        *states, logits = self._in_passes(groups, lambda batch: self._read(batch, among))
        return torch.stack(states), logits

    def logits_from(self, states: Tensor, among: np.ndarray | None = None) -> Tensor:
        """The logits that the model would give if its last block put out these states, one per row."""

        def substitute(_block: object, _inputs: object, output: Any) -> Any:
            own = output[0] if isinstance(output, tuple) else output
            given = states.to(own).reshape(own.shape)
            return (given, *output[1:]) if isinstance(output, tuple) else given

        with self.blocks[-1].register_forward_hook(substitute):
            return self.logits([[prompt_example([0])]] * len(states), among)

    @property
    def head(self) -> torch.nn.Linear:
        return self.model.get_output_embeddings()

    @property
    def blocks(self) -> torch.nn.ModuleList:
        return blocks_of(self.model)

    def micro_batches(self, groups: Sequence[Group], tokens: int = 2048) -> Iterator[list[Group]]:
        """Splits groups into batches of about `tokens` tokens, for scoring without gradients."""
        return split_by_size(groups, map(count_tokens, groups), fit_batch(tokens))

    def batch(self, groups: Sequence[Group]) -> Batch:
        self.check_length(max(len(example.inputs) for group in groups for example in group))
        device = self.compute.device
        return pack(groups, device, ragged=self.ragged) if self.fast.packing else pad(groups, device)

    def check_length(self, tokens: int) -> None:
        if self.context and tokens > self.context:
            raise NodeError(
                f"A sequence of {tokens} tokens does not fit the model's context of {self.context}. "
                "Lower seq_len, max_len or max_new_tokens."
            )

    def tensor(self, values: Sequence[float] | np.ndarray) -> Tensor:
        return to_device(np.asarray(values, dtype=np.float32), self.compute.device)

    def rope_range(self, tokens: int) -> int:
        """Sequences may share a pass only if this is equal: the longest picks the embeddings of all."""
        return bisect_left(self.rope_switches, tokens)

    def _passes(self, groups: Sequence[Group]) -> list[int]:
        if not self.rope_switches:
            return [0]
        if hasattr(self.blocks[0], "unshard"):  # Under FSDP, all ranks must make equally many passes.
            return list(range(len(self.rope_switches) + 1))
        return sorted({self.rope_range(len(example.inputs)) for group in groups for example in group})

    def _in_passes(self, groups: Scored, run: Callable[[Batch], list[Tensor]]) -> list[Tensor]:
        """Runs the examples of each RoPE range apart, and puts the rows of each output back in order."""
        if isinstance(groups, Batch):
            return run(groups)
        passes = self._passes(groups)
        if len(passes) == 1:
            return run(self.batch(groups))
        examples = [example for group in groups for example in group]
        ranges = np.repeat(
            [self.rope_range(len(each.inputs)) for each in examples], [len(each.labels) for each in examples]
        )
        outputs = []
        for number in passes:
            part = [[e for e in group if self.rope_range(len(e.inputs)) == number] for group in groups]
            batch = self.batch([group for group in part if group] or [[prompt_example([0])]])
            outputs.append([output[: (ranges == number).sum()] for output in run(batch)])
        order = to_device(np.argsort(np.argsort(ranges, kind="stable")), self.compute.device)
        return [torch.cat(parts).index_select(0, order) for parts in zip(*outputs, strict=True)]

    def _logprobs(self, batch: Batch, temperature: float) -> Tensor:
        if self.fast.head:
            row = self._row_for(batch)
            hidden = self._hidden(batch, row)
            logprobs = head.label_logprobs(hidden, self.head, batch.labels, temperature, self.dtype, row)
            return logprobs if batch.real is None else logprobs.where(batch.real, 0)
        return (self._logits(batch) / temperature).log_softmax(-1).gather(1, batch.labels[:, None])[:, 0]

    def _read(self, batch: Batch, among: np.ndarray | None) -> list[Tensor]:
        """Each block's output, and then the logits."""
        outputs = []

        def record(_block: object, _inputs: object, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            outputs.append(states.flatten(0, 1)[batch.scored].float())

        hooks = [block.register_forward_hook(record) for block in self.blocks]
        try:
            logits = self._logits(batch, among)
        finally:
            for hook in hooks:
                hook.remove()
        return [*outputs, logits]

    def _ragged_fault(self) -> str | None:
        if not self.fast.packing:
            return "the model is not packed"
        if self.compute.precision != "bf16":
            return "the kernel needs bf16"
        if not self.fast.shapes:
            return "the model's attention was not tried"
        faults = (ragged_kernel_fault(self.compute.device, shape) for shape in self.fast.shapes)
        return next(filter(None, faults), None)

    def _row_for(self, batch: Batch) -> "FixedRow | None":
        if self.fixed_row and batch.inputs["input_ids"].shape[1] > self.fixed_row.length:
            not_taken("compiled training of long rows", "some were longer than any in the sampled steps")
            return None
        return self.fixed_row

    def _hidden(self, batch: Batch, row: "FixedRow | None" = None) -> Tensor:
        inputs = row.fill(batch) if row and not batch.fixed else batch.inputs
        with self.compute.autocast(cached=not (row or batch.fixed)):
            hidden = self.model.base_model(**inputs, use_cache=False)[0]
        return hidden.flatten(0, 1).index_select(0, batch.scored)

    def _logits(self, batch: Batch, among: np.ndarray | Tensor | None = None) -> Tensor:
        assert batch.real is None, "The logits of filler would pass for real ones."
        tokens = slice(None) if among is None else to_device(among, self.compute.device)
        with self.compute.autocast(cached=not batch.fixed):
            if self.fast.head:
                weight, bias = self.head.weight[tokens], self.head.bias
                hidden = self._hidden(batch, self._row_for(batch))
                return F.linear(hidden, weight, None if bias is None else bias[tokens]).float()
            logits = self.model(**batch.inputs, use_cache=False).logits
            return logits.flatten(0, 1)[batch.scored][:, tokens].float()
