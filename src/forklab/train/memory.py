"""How much to put through a model at once, and whether to shard it."""

from typing import Any

# This covers fp32 weights, gradients, Adam's two moments and a frozen reference.
_BYTES_PER_PARAMETER = 20
# What a block keeps for the backward pass, in multiples of its width per token.
_WIDTHS_PER_BLOCK = 32
# On a CPU, larger passes are no faster, and their activations fall out of the cache.
_CPU_ACTIVATION_BYTES = 2**30
_GPU_PASS_TOKENS = 2**15
# Compiled blocks keep this share as much. On an H100 it was under a half.
_COMPILED_SHARE = 0.6


def needs_sharding(parameters: int, device: str) -> bool:
    return device == "cuda" and parameters * _BYTES_PER_PARAMETER > 0.6 * _gpu_bytes()


def choose_micro_batch(
    config: Any, parameters_here: int, device: str, precision: str, recomputed: bool, compiled: bool = False
) -> int:
    """Tokens per pass, as a power of two.

    Free memory and the jobs on the card are ignored, so that paired nodes get the same size.
    """
    per_token = _bytes_per_token(config.num_hidden_layers, config.hidden_size, precision, recomputed)
    if device == "cuda":
        per_token *= _COMPILED_SHARE if compiled and precision == "bf16" else 1
        budget, limit = 0.7 * (_gpu_bytes() - parameters_here * _BYTES_PER_PARAMETER), _GPU_PASS_TOKENS
    else:
        budget, limit = _CPU_ACTIVATION_BYTES, 2**12
    return 1 << (max(512, min(limit, int(budget / per_token))).bit_length() - 1)


def training_bytes(config: dict[str, Any], parameters: int, step_tokens: int | None) -> float | None:
    """About the most that a stage needs on a GPU, from the plan's knowledge. None is unknown."""
    config = config.get("text_config", config)
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    width = config.get("hidden_size") or config.get("n_embd")
    if not (layers and width):
        return None
    tokens = min(step_tokens or _GPU_PASS_TOKENS, _GPU_PASS_TOKENS)
    return parameters * _BYTES_PER_PARAMETER + tokens * _bytes_per_token(layers, width, "fp32", False)


def _bytes_per_token(layers: int, width: int, precision: str, recomputed: bool) -> float:
    blocks = 1 + layers / _WIDTHS_PER_BLOCK if recomputed else layers
    return blocks * _WIDTHS_PER_BLOCK * width * (3 if precision == "bf16" else 4)


def _gpu_bytes() -> int:
    import torch

    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
