"""How much to put through a model at once, and whether to shard it."""

from typing import Any

import torch

# This covers fp32 weights, gradients, Adam's two moments and a frozen reference.
_BYTES_PER_PARAMETER = 20
# What a block keeps for the backward pass, in multiples of its width per token.
_WIDTHS_PER_BLOCK = 32
# On a CPU, larger passes are no faster, and their activations fall out of the cache.
_CPU_ACTIVATION_BYTES = 2**30


def needs_sharding(parameters: int, device: str) -> bool:
    return device == "cuda" and parameters * _BYTES_PER_PARAMETER > 0.6 * _gpu_bytes()


def choose_micro_batch(
    config: Any, parameters_here: int, device: str, precision: str, recomputed: bool
) -> int:
    """Tokens per pass, as a power of two. Free memory is ignored, so that paired nodes get the same size."""
    blocks = 1 + config.num_hidden_layers / _WIDTHS_PER_BLOCK if recomputed else config.num_hidden_layers
    per_token = blocks * _WIDTHS_PER_BLOCK * config.hidden_size * (3 if precision == "bf16" else 4)
    if device == "cuda":
        budget, limit = 0.7 * (_gpu_bytes() - parameters_here * _BYTES_PER_PARAMETER), 2**15
    else:
        budget, limit = _CPU_ACTIVATION_BYTES, 2**12
    return 1 << (max(512, min(limit, int(budget / per_token))).bit_length() - 1)


def _gpu_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
