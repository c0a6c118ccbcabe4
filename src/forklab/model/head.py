"""The output head and its softmax, computed in chunks so that the full logits are never held in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = {"cuda": 2**28}
_DEFAULT_CHUNK_LOGITS = 2**24
# Up to this many chunks are kept for the backward pass; the others are computed again.
_KEPT_CHUNKS = 2


def cross_entropy(hidden: Tensor, head: torch.nn.Linear, labels: Tensor, dtype: torch.dtype) -> Tensor:
    """The summed loss. Every position has the same weight, so its gradient is taken in the same pass."""
    if not torch.is_grad_enabled():
        return -label_logprobs(hidden, head, labels, 1.0, dtype).sum()
    return _CrossEntropy.apply(hidden.to(dtype), head.weight, head.bias, labels)


def label_logprobs(
    hidden: Tensor, head: torch.nn.Linear, labels: Tensor, temperature: float, dtype: torch.dtype
) -> Tensor:
    keep = _KEPT_CHUNKS if torch.is_grad_enabled() else 0
    return _LabelLogprobs.apply(hidden.to(dtype), head.weight, head.bias, labels, temperature, keep)


class _Head:
    """One use of the head: its weights in the compute type, and the gradients gathered so far."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, temperature: float = 1.0
    ) -> None:
        self.hidden, self.labels, self.temperature = hidden, labels[:, None], temperature
        self.weight = weight.to(hidden.dtype)
        self.bias = None if bias is None else bias.to(hidden.dtype)
        self.grad_hidden: list[Tensor] = []
        self.grad_weight: Tensor | None = None
        self.grad_bias: Tensor | None = None

    def chunks(self) -> Iterator[slice]:
        size = max(256, _CHUNK_LOGITS.get(self.hidden.device.type, _DEFAULT_CHUNK_LOGITS) // len(self.weight))
        return (slice(start, start + size) for start in range(0, len(self.hidden), size))

    def softmax(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """All probabilities, and the labels' log-probabilities."""
        logits = torch.nn.functional.linear(self.hidden[chunk], self.weight, self.bias).float()
        if self.temperature != 1:
            logits /= self.temperature
        # A label's probability can underflow, so its log is measured from that of the likeliest token.
        below_top = logits.gather(1, self.labels[chunk])[:, 0] - logits.amax(1)
        probs = torch.softmax(logits, -1, out=logits)
        return probs, below_top + probs.amax(1).log()

    def add_gradient(self, chunk: slice, probs: Tensor, scale: Tensor | None, needs: Sequence[bool]) -> None:
        """Adds the gradient of sum(-scale * logprob of label), and overwrites `probs`."""
        hidden, labels = self.hidden[chunk], self.labels[chunk]
        error = probs.scatter_add_(1, labels, probs.new_full(labels.shape, -1.0))
        needs_weight, needs_bias = needs[1:3]
        if needs_bias:
            grad = error.sum(0) if scale is None else scale[:, 0] @ error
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
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        head, loss = _Head(hidden, weight, bias, labels), hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                probs, logprobs = head.softmax(chunk)
                loss -= logprobs.sum()
                head.add_gradient(chunk, probs, None, ctx.needs_input_grad)
        ctx.gradients = head.gradients()
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None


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
    ) -> Tensor:
        head, picked, kept = _Head(hidden, weight, bias, labels, temperature), [], list[Tensor]()
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                probs, logprobs = head.softmax(chunk)
                picked.append(logprobs)
                if len(kept) < keep:
                    kept.append(probs)
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.kept, ctx.temperature = kept, temperature
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        head, scale = _Head(hidden, weight, bias, labels, ctx.temperature), grad[:, None] / -ctx.temperature
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                probs = ctx.kept.pop(0) if ctx.kept else head.softmax(chunk)[0]
                head.add_gradient(chunk, probs, scale[chunk], ctx.needs_input_grad)
        return *head.gradients(), None, None, None
