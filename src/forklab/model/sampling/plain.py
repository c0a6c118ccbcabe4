"""Decoding with `generate` and the architecture's own cache, for models that cannot be packed."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from forklab.errors import NonFiniteLoss
from forklab.model.packing import to_device
from forklab.model.sampling.draws import NOT_FINITE, Request, pick_tokens, uniform_draws
from forklab.model.scorer import Scorer


def decode_plain(
    scorer: Scorer, batch: Sequence[Request], stop_ids: Collection[int], temperature: float
) -> list[tuple[Request, list[int]]]:
    """The requests are alike in length and steps. Each token is forced to be our draw."""
    device, steps, start = scorer.compute.device, batch[0].steps, len(batch[0].text)
    inputs = torch.tensor([request.text for request in batch], device=device)
    draws_BT = to_device(uniform_draws(batch, steps, temperature), device)

    def force_token(input_ids: Tensor, logits: Tensor) -> Tensor:
        tokens, broken = pick_tokens(logits, draws_BT[:, input_ids.shape[1] - start], temperature)
        if broken.any():
            raise NonFiniteLoss(NOT_FINITE)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    scorer.model.generation_config = GenerationConfig(
        max_new_tokens=steps, eos_token_id=list(stop_ids) or None, pad_token_id=0
    )
    with scorer.compute.autocast():
        output = scorer.model.generate(
            inputs, attention_mask=torch.ones_like(inputs), logits_processor=[force_token]
        )
    replies = (_up_to_a_stop(tokens, stop_ids) for tokens in output[:, start:].tolist())
    return list(zip(batch, replies, strict=True))


def _up_to_a_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stop_ids), tokens)
