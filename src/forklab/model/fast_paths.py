"""Tests which optimisations give a model the same logits as its plain forward pass."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from forklab.model.attention import IMPLEMENTATION
from forklab.model.packing import pack
from forklab.text.examples import Example, prompt_example


@dataclass(frozen=True)
class FastPaths:
    packing: bool  # sequences share a row, and decoding uses forklab's cache
    head: bool  # the logits are the last hidden state times the head, with nothing after


PLAIN = FastPaths(packing=False, head=False)
_CHECKED: dict[str, FastPaths] = {}


def check_fast_paths(model: Any) -> FastPaths:
    architecture = f"{type(model)} {model.device} {model.config.to_json_string()}"
    if architecture not in _CHECKED:
        with torch.no_grad():
            head = _head_is_linear(model)
            _CHECKED[architecture] = FastPaths(packing=head and _packs_cleanly(model), head=head)
    return _CHECKED[architecture]


@cache
def ragged_kernel_agrees(device: str, heads: int, key_heads: int, dim: int, sliding: bool) -> bool:
    """Whether the variable-length kernel runs here, and gives the buckets' values and gradients."""
    rows = [[[1] * 9], [[2] * 5 + [3] * 30, [2] * 5 + [4] * 2]]
    groups = [[prompt_example(row) for row in group] for group in rows]

    def results(ragged: bool) -> torch.Tensor:
        batch, rng = pack(groups, device, ragged=ragged), torch.Generator().manual_seed(0)
        size = batch.inputs["input_ids"].shape[1]
        parts = [
            torch.randn(1, count, size, dim, generator=rng).to(device).requires_grad_()
            for count in (heads, key_heads, key_heads)
        ]
        output = batch.inputs["layout"].attend(None, *parts, 0.7 * dim**-0.5, 4 if sliding else None).float()
        gradients = torch.autograd.grad(output.square().sum(), parts)
        return torch.cat([part.detach().flatten() for part in (output, *gradients)])

    with torch.enable_grad():
        try:
            actual = results(ragged=True)
        except Exception:  # There is no such kernel for this device, shape or version of torch.
            return False
        expected = results(ragged=False)
    return bool((actual - expected).norm() <= 0.03 * expected.norm())


def _tokens(model: Any, *ids: int) -> np.ndarray:
    return np.array(ids) % model.get_input_embeddings().weight.shape[0]


def _forward(model: Any, tokens: np.ndarray) -> torch.Tensor:
    return model(input_ids=torch.tensor(tokens, device=model.device)[None], use_cache=False)[0][0]


def _head_is_linear(model: Any) -> bool:
    head, tokens = model.get_output_embeddings(), _tokens(model, 3, 1, 4, 5)
    if type(head) is not torch.nn.Linear or model.base_model is model:
        return False
    if getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        return False  # The cap barely changes small logits, so the comparison below would miss it.
    hidden = _forward(model.base_model, tokens)
    return hidden.shape[-1] == head.in_features and _close(head(hidden), _forward(model, tokens))


def _packs_cleanly(model: Any) -> bool:
    config = model.config.get_text_config()
    # What a mask or a recurrent layer does beyond a few tokens cannot be seen in a short trial.
    layers = set(getattr(config, "layer_types", None) or ())
    if layers - {"full_attention", "sliding_attention"} or getattr(config, "attention_chunk_size", None):
        return False
    groups: list[list[tuple[int, ...]]] = [[(7, 2, 9)], [(3, 1, 4, 5, 6), (3, 1, 8, 2)]]
    examples = [
        [Example(_tokens(model, *row), np.arange(len(row)), np.array(row)) for row in g] for g in groups
    ]
    expected = torch.cat([_forward(model.base_model, each.inputs) for group in examples for each in group])
    batch = pack(examples, model.device.type)
    plain = model.config._attn_implementation
    try:
        model.config._attn_implementation = IMPLEMENTATION
        packed = model.base_model(**batch.inputs, use_cache=False)[0][0, batch.scored]
    except Exception:  # Architectures fail here in many ways, and all of them mean that padding is needed.
        return False
    finally:
        model.config._attn_implementation = plain
    windows = batch.inputs["layout"].windows
    sliding = "sliding_attention" in layers if layers else bool(getattr(config, "sliding_window", None))
    return bool(windows) and (any(windows) or not sliding) and _close(packed, expected)


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    tolerance = 1e-4 * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)
