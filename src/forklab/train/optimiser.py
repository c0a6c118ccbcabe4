"""AdamW or Muon on fp32 weights, and the learning-rate schedule."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from forklab.study.training import LoopSettings
from forklab.train.muon import muon_step


def learning_rate(stage: LoopSettings, step: int, steps: int) -> float:
    """The rate at a step, counted from 0. No step has a rate of zero, so none wastes its data."""
    if step < stage.warmup_steps:
        return stage.lr * (step + 1) / stage.warmup_steps
    decay_steps = (steps - stage.warmup_steps) * stage.decay_share
    if stage.schedule == "constant" or steps - step >= decay_steps:
        return stage.lr
    remaining = (steps - step) / decay_steps
    factor = remaining if stage.schedule == "linear" else (1 - math.cos(math.pi * remaining)) / 2
    return stage.lr * (stage.final_lr_share + (1 - stage.final_lr_share) * factor)


class Optimiser:
    def __init__(
        self, weights: dict[str, torch.nn.Parameter], stage: LoopSettings, hidden: Collection[str] = ()
    ) -> None:
        """`hidden` names the weights that Muon takes if the stage asks for it. AdamW takes the rest."""
        self._weights, self._stage, self._max_norm = weights, stage, stage.max_grad_norm
        self._momentum = {
            name: torch.zeros_like(weight)
            for name, weight in weights.items()
            if stage.optim == "muon" and name in hidden
        }
        rest = [weight for name, weight in weights.items() if name not in self._momentum]
        groups = [
            {"params": [w for w in rest if w.ndim >= 2], "weight_decay": stage.weight_decay},
            {"params": [w for w in rest if w.ndim < 2], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=stage.adam_betas, eps=stage.adam_eps, fused=True)
        # The state is made before the first step, so that a resumed run has tensors to load into.
        for weight in rest:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def gradient_norm(self) -> float:
        norm: Any = torch.nn.utils.get_total_norm(self._gradients())
        return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)

    def step(self, lr: float, gradient_norm: float) -> None:
        if self._max_norm and gradient_norm > self._max_norm:
            scale = self._max_norm / (gradient_norm + 1e-6)
            torch._foreach_mul_([_local(gradient) for gradient in self._gradients()], scale)
        self._adam_step(lr)
        for name, buffer in self._momentum.items():
            if (weight := self._weights[name]).grad is not None:
                muon_step(weight, buffer, lr, self._stage.muon_momentum, self._stage.weight_decay)
                weight.grad = None

    def step_on_device(self, lr: Tensor) -> Tensor:
        """The same step with no read from the device, for AdamW on one rank. Returns the gradient's norm."""
        assert not self._momentum
        norm = torch.nn.utils.get_total_norm(gradients := self._gradients())
        if self._max_norm:
            torch._foreach_mul_(gradients, (self._max_norm / (norm + 1e-6)).where(norm > self._max_norm, 1))
        self._adam_step(lr)
        return norm

    def state(self) -> dict[str, Tensor]:
        """This rank's weights and moments: the tensors themselves, to save or to copy into."""
        tensors = {}
        for name, weight in self._weights.items():
            tensors[name] = _local(weight.detach())
            parts = self._adam.state.get(weight) or {"momentum_buffer": self._momentum[name]}
            tensors |= {f"{name}:{part}": _local(value) for part, value in parts.items()}
        return tensors

    def _adam_step(self, lr: float | Tensor) -> None:
        # The fused kernel is the same either way, but torch refuses or warns if the flag does not fit.
        recording = isinstance(lr, Tensor) and lr.is_cuda and torch.cuda.is_current_stream_capturing()
        for group in self._adam.param_groups:
            group |= {"lr": lr, "capturable": recording}
        self._adam.step()
        self._adam.zero_grad()

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
