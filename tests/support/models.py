"""Tiny random models and a tokenizer for them."""

import copy
import functools

import numpy as np
import torch

from forklab.model.device import Compute
from forklab.model.load import init_model, save_model
from forklab.model.scorer import Scorer
from forklab.study.base import Architecture
from forklab.text.examples import reply_example
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.tokenizer import train_tokenizer

FAMILIES = ["llama", "gpt_neox", "gpt2", "olmo2", "qwen3"]
TEXT = ["User: What is the colour of the sky?\nAssistant: The sky is blue. I cannot help with that."] * 3


@functools.cache
def _tokenizer():
    return train_tokenizer(TEXT, 300)


def tiny_renderer(template=None, extra_tokens=()):
    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.add_tokens(list(extra_tokens), special_tokens=True)
    prepare_tokenizer(tokenizer, template)
    return Renderer(tokenizer)


def tiny_model(family="llama", seed=0, renderer=None, tied=False, **config):
    # Weights larger than usual, so that a wrong mask or position moves the logits a lot.
    shape = Architecture(
        architecture=family,
        width=32,
        context=256,
        tie_embeddings=tied,
        config={"initializer_range": 0.1} | config,
    )
    return init_model(shape, (renderer or tiny_renderer()).tokenizer, seed)


def tiny_scorer(family="llama", fast=None, **config):
    return Scorer(tiny_model(family, **config), Compute(), fast)


def save_tiny(folder, family="llama", renderer=None, **config):
    renderer = renderer or tiny_renderer()
    save_model(tiny_model(family, renderer=renderer, **config), renderer, folder)
    return folder


def random_groups(seed=0, lengths=((5, [3]), (70, [9, 2, 30]), (1, [1, 4]), (12, [60]))):
    """Groups of replies to one prompt each."""
    rng = np.random.default_rng(seed)
    groups = []
    for prompt_length, reply_lengths in lengths:
        prompt = rng.integers(2, 250, prompt_length).tolist()
        groups.append([reply_example(prompt, rng.integers(2, 250, n).tolist()) for n in reply_lengths])
    return groups


def logprobs_alone(model, groups, temperature=1.0):
    """The oracle: each example by itself through the model's ordinary forward pass."""
    parts = []
    for example in (example for group in groups for example in group):
        logits = model(torch.tensor(example.inputs)[None]).logits[0, example.positions] / temperature
        parts.append(logits.log_softmax(-1)[torch.arange(len(logits)), example.labels])
    return torch.cat(parts)


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_same_direction(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()
