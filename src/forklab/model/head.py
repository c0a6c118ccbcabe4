"""The output head and its softmax, computed in chunks so that the full logits are never held in memory."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from forklab.model.compiled import FixedRow

_CHUNK_LOGITS = {"cuda": 2**28}
_DEFAULT_CHUNK_LOGITS = 2**24
# Up to this many chunks are kept for the backward pass; the others are computed again.
_KEPT_CHUNKS = 2


def cross_entropy(
    hidden: Tensor,
    head: torch.nn.Linear,
    labels: Tensor,
    dtype: torch.dtype,
    row: "FixedRow | None" = None,
    real: Tensor | None = None,
) -> Tensor:
    """The loss, summed over the `real` positions. All weigh the same, so the gradient is taken at once."""
    return _CrossEntropy.apply(hidden.to(dtype), head.weight, head.bias, labels, row, real)


def label_logprobs(
    hidden: Tensor,
    head: torch.nn.Linear,
    labels: Tensor,
    temperature: float,
    dtype: torch.dtype,
    row: "FixedRow | None" = None,
) -> Tensor:
    keep = _KEPT_CHUNKS if torch.is_grad_enabled() else 0
    return _LabelLogprobs.apply(hidden.to(dtype), head.weight, head.bias, labels, temperature, keep, row)


class _Head:
    """One use of the head: its weights in the compute type, and the gradients gathered so far."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        row: "FixedRow | None",
    ) -> None:
        self.hidden, self.labels, self.temperature = hidden, labels[:, None], temperature
        self.weight = weight.to(hidden.dtype)
        self.bias = None if bias is None else bias.to(hidden.dtype)
        logits = _CHUNK_LOGITS.get(hidden.device.type, _DEFAULT_CHUNK_LOGITS)
        self.row, self.chunk_size = row, max(256, logits // len(weight))
        if row:  # A full row is cut into equal chunks, so that the last one is not mostly filler.
            self.chunk_size = math.ceil(row.length / math.ceil(row.length / self.chunk_size) / 8) * 8
        self.grad_hidden: list[Tensor] = []
        self.grad_weight: Tensor | None = None
        self.grad_bias: Tensor | None = None

    def chunks(self) -> Iterator[slice]:
        size = self.chunk_size
        return (slice(start, start + size) for start in range(0, len(self.hidden), size))

    def softmax(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """All probabilities less the one-hot labels, and the labels' log-probabilities."""
        if self.row:
            return self._compiled_softmax(self.row, chunk)
        logits = torch.nn.functional.linear(self.hidden[chunk], self.weight, self.bias).float()
        if self.temperature != 1:
            logits /= self.temperature
        # A label's probability can underflow, so its log is measured from that of the likeliest token.
        below_top = logits.gather(1, self.labels[chunk])[:, 0] - logits.amax(1)
        probs = torch.softmax(logits, -1, out=logits)
        logprobs = below_top + probs.amax(1).log()
        # A GPU's deterministic scatter may copy from the host, which a graph cannot do.
        places = torch.arange(0, probs.numel(), probs.shape[1], device=probs.device) + self.labels[chunk, 0]
        probs.view(-1).index_add_(0, places, probs.new_full(places.shape, -1.0))
        return probs, logprobs

    def _compiled_softmax(self, row: "FixedRow", chunk: slice) -> tuple[Tensor, Tensor]:
        # Only the softmax needs the fixed shape. Rows are independent, so spare ones may hold anything.
        hidden = self.hidden[chunk]
        logits, count = hidden.new_empty(self.chunk_size, len(self.weight)), len(hidden)
        labels = self.labels.new_zeros(self.chunk_size, 1)
        labels[:count] = self.labels[chunk]
        if self.bias is None:
            torch.mm(hidden, self.weight.T, out=logits[:count])
        else:
            torch.addmm(self.bias, hidden, self.weight.T, out=logits[:count])
        error, logprobs = row.softmax_error(logits, labels, self.temperature)
        return error[:count], logprobs[:count]

    def add_gradient(self, chunk: slice, error: Tensor, scale: Tensor | None, needs: Sequence[bool]) -> None:
        """Adds the gradient of sum(-scale * logprob of label)."""
        hidden, (needs_weight, needs_bias) = self.hidden[chunk], needs[1:3]
        if needs_bias:
            grad = error.float().sum(0) if scale is None else scale[:, 0] @ error.float()
            self.grad_bias = grad if self.grad_bias is None else self.grad_bias + grad
        error = error.to(hidden.dtype)
        # The scale multiplies the hidden side of each product, which is much smaller than the vocabulary.
        grad_hidden = error @ self.weight
        self.grad_hidden.append(grad_hidden if scale is None else grad_hidden * scale)
        if not needs_weight:
            return
        if scale is not None:
            hidden = (hidden * scale).to(hidden.dtype)
        if self.grad_weight is None:
            self.grad_weight = (error.T @ hidden).float()
        elif error.dtype == torch.float32:
            self.grad_weight.addmm_(error.T, hidden)
        else:
            self.grad_weight += error.T @ hidden

    def gradients(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return torch.cat(self.grad_hidden), self.grad_weight, self.grad_bias


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        row: "FixedRow | None",
        real: Tensor | None,
    ) -> Tensor:
        head, loss = _Head(hidden, weight, bias, labels, 1.0, row), hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                error, logprobs = head.softmax(chunk)
                loss -= (logprobs if real is None else logprobs.where(real[chunk], 0)).sum()
                scale = None if real is None else real[chunk, None].float()
                head.add_gradient(chunk, error, scale, ctx.needs_input_grad)
        ctx.gradients = head.gradients()
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None, None, None


class _LabelLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        keep: int,
        row: "FixedRow | None",
    ) -> Tensor:
        head, picked, kept = _Head(hidden, weight, bias, labels, temperature, row), [], list[Tensor]()
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                error, logprobs = head.softmax(chunk)
                picked.append(logprobs)
                if len(kept) < keep:
                    kept.append(error)
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.kept, ctx.temperature, ctx.row = kept, temperature, row
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        head = _Head(hidden, weight, bias, labels, ctx.temperature, ctx.row)
        scale = grad[:, None] / -ctx.temperature
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                error = ctx.kept.pop(0) if ctx.kept else head.softmax(chunk)[0]
                head.add_gradient(chunk, error, scale[chunk], ctx.needs_input_grad)
        return *head.gradients(), None, None, None, None
