"""Finding out whether rounding would spoil a model's training: in bf16, or in fused attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from forklab.model.device import Compute, repeatable_backward
from forklab.model.scorer import Scorer
from forklab.randomness import stream
from forklab.text.examples import Group, document_example

# Fused attention computes its probabilities again in the backward pass, and with scores like the small
# Pythias' (1e4 and more, where most models stay below 100) the rounding of that spoils the gradient.
HUGE_SCORE = 1000
# Of a larger model only some weights get a gradient, so that the check fits wherever the model does.
_MOST_GRADIENTS = 500_000_000


def compare_with_fp32(model: Any, device: str, groups: Sequence[Group]) -> tuple[float, float]:
    """The root mean square error of bf16's log-probabilities in nats, and the cosine of the two gradients."""
    weights = list(model.requires_grad_(False).parameters())[
        :: math.ceil(model.num_parameters() / _MOST_GRADIENTS)
    ]
    for weight in weights:
        weight.requires_grad_(True)

    def measure(precision: str) -> tuple[torch.Tensor, torch.Tensor]:
        scorer, logprobs = Scorer(model, Compute(device, precision)), []
        model.zero_grad()
        for part in scorer.micro_batches(groups, 512):
            logprobs.append(scorer.logprobs(part))
            with repeatable_backward():
                logprobs[-1].sum().backward()
        gradient = torch.cat([weight.grad.flatten().cpu() for weight in weights if weight.grad is not None])
        return torch.cat(logprobs).detach().cpu(), gradient

    (exact, exact_gradient), (rough, rough_gradient) = measure("fp32"), measure("bf16")
    error = float((rough - exact).square().mean().sqrt())
    # `sum` adds pairwise, where a norm or a dot product of this many fp32 values would lose whole digits.
    pairs = (
        (exact_gradient, rough_gradient),
        (exact_gradient, exact_gradient),
        (rough_gradient, rough_gradient),
    )
    dot, exact_square, rough_square = (float((a * b).sum()) for a, b in pairs)
    cosine = dot / math.sqrt(exact_square * rough_square) if exact_square * rough_square > 0 else 0.0
    return error, cosine


def largest_attention_score(scorer: Scorer) -> float:
    """The size of the largest score that fused attention meets on a short input, or 0 if it is not used."""
    largest = [0.0]

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.nn.functional.scaled_dot_product_attention:
                query, key = args[:2]
                key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
                scale = (kwargs or {}).get("scale") or query.shape[-1] ** -0.5
                largest.append(scale * float((query @ key.mT).abs().max()))
            return function(*args, **(kwargs or {}))

    tokens = stream("attention scores").integers(0, scorer.config.vocab_size, min(16, scorer.context or 16))
    with torch.no_grad(), Watch():
        scorer.logprobs([[document_example(tokens)]])
    return max(largest)
