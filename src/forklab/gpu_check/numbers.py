"""The device's gradients and samples against the plain forward pass in fp32 on the CPU."""

from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch

from forklab.gpu_check.generated import SMALL, random_model
from forklab.model import shortcuts
from forklab.model.device import Compute, repeatable_backward
from forklab.model.sample import Sampling, sample
from forklab.model.sampling.series import Series
from forklab.model.scorer import Scorer
from forklab.text.examples import reply_example

# How far below the best logit a greedy token may be, in standard deviations of the logits. A token that
# is chosen at random is about 3 below the best.
_MOST_SHORTFALL = {"fp32": 1e-3, "bf16": 0.3}
_ON_CUDA = ("variable-length attention", "CUDA graphs", "compiled decoding", "decoding by each row's length")


def check_numbers(device: str) -> dict[str, Any]:
    reasons: dict[str, str] = {}
    result = _gradients(device, reasons) | _samples(device, reasons)
    close = result["fp32_gradient_error"] < 1e-3 and result["bf16_gradient_error"] < 0.05
    result["passed"] = close and result["repeats"] and result["decoding_agrees"]
    for path in _ON_CUDA if device != "cuda" else ():
        reasons.setdefault(path, "the device is not a CUDA GPU")
    paths = ("packing", "chunked head", "fixed-shape decoding", *_ON_CUDA)
    fast_paths = dict.fromkeys(paths, "taken") | {path: f"not taken: {why}" for path, why in reasons.items()}
    return result | {"fast_paths": fast_paths}


def _gradients(device: str, reasons: dict[str, str]) -> dict[str, Any]:
    """Compares the gradient of packed batches with shared prompts to the gradient of each example alone."""
    rng, plain = np.random.default_rng(0), random_model(SMALL)
    prompts = [rng.integers(1, SMALL.vocab, size).tolist() for size in (3, 90, 20)]
    groups = [[reply_example(p, rng.integers(1, SMALL.vocab, n).tolist()) for n in (5, 40)] for p in prompts]
    for example in (example for group in groups for example in group):
        logits = plain(torch.tensor(example.inputs)[None]).logits[0, example.positions]
        torch.nn.functional.cross_entropy(logits, torch.tensor(example.labels), reduction="sum").backward()

    def trained(precision: str) -> Scorer:
        scorer = Scorer(random_model(SMALL), Compute(device, precision))
        loss = (scorer.cross_entropy(groups) - scorer.logprobs(groups).sum()) / 2
        with repeatable_backward():
            loss.backward()
        return scorer

    def error(scorer: Scorer) -> float:
        return float((_gradient(scorer.model) - _gradient(plain)).norm() / _gradient(plain).norm())

    # Only the passes in bf16 say which fast paths run, since some are never taken in fp32.
    with shortcuts.collect() as not_taken:
        bf16 = trained("bf16")
    reasons |= not_taken
    return {
        "fp32_gradient_error": error(trained("fp32")),
        "bf16_gradient_error": error(bf16),
        "repeats": torch.equal(_gradient(bf16.model), _gradient(trained("bf16").model)),
        "packing": bf16.fast.packing,
        "variable_length_attention": bf16.ragged,
    }


def _gradient(model: Any) -> torch.Tensor:
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


@torch.no_grad()
def _samples(device: str, reasons: dict[str, str]) -> dict[str, Any]:
    """Checks decoding. Prompts outnumber the sampler's rows and replies end early, so rows are refilled."""
    rng, plain = np.random.default_rng(1), random_model(SMALL)
    prompts = [rng.integers(1, SMALL.vocab, size).tolist() for size in rng.integers(1, 90, 24)]
    stops, seeds = set(range(0, SMALL.vocab, 32)), list(range(len(prompts)))

    def replies(device: str, precision: str, temperature: float) -> list[list[int]]:
        scorer = Scorer(random_model(SMALL), Compute(device, precision))
        return [each.tokens for each in sample(scorer, prompts, Sampling(40, stops, temperature, 8), seeds)]

    def shortfall(prompt: list[int], reply: list[int]) -> float:
        logits = plain(torch.tensor([[*prompt, *reply[:-1]]])).logits[0, len(prompt) - 1 :]
        return float((logits.amax(1) - logits[torch.arange(len(reply)), reply]).max() / logits.std())

    with shortcuts.collect() as not_taken:
        kept, new = _after_an_update(device, prompts, Sampling(40, stops, 0.0, 8))
    reasons |= not_taken
    greedy = {"bf16": kept + replies(device, "bf16", 0.0), "fp32": replies(device, "fp32", 0.0)}
    worst = {name: max(map(shortfall, cycle(prompts), each)) for name, each in greedy.items()}
    # Rounding can move a draw across the border between two tokens, so a few samples may differ.
    equal = np.mean(
        [a == b for a, b in zip(replies(device, "fp32", 1), replies("cpu", "fp32", 1), strict=True)]
    )
    return {
        **{f"{name}_greedy_shortfall": value for name, value in worst.items()},
        "samples_equal_to_the_cpus": float(equal),
        "kept_graphs_agree": kept == new,
        "decoding_agrees": bool(equal >= 0.8 and kept == new)
        and all(worst[name] < _MOST_SHORTFALL[name] for name in worst),
    }


def _after_an_update(device: str, prompts: list[list[int]], sampling: Sampling) -> list[list[list[int]]]:
    """Compiled replies from graphs that were recorded on other weights, and from new graphs."""
    scorer, used = Scorer(random_model(SMALL), Compute(device, "bf16")), Series(compile=True)
    for _ in range(2):  # The second pass turns the weights back.
        sample(scorer, prompts, replace(sampling, series=used))
        for weight in scorer.model.parameters():
            weight.neg_()
    both = (replace(sampling, series=series) for series in (used, Series(compile=True)))
    return [[each.tokens for each in sample(scorer, prompts, settings)] for settings in both]
