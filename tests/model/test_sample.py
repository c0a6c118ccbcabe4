import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support.models import FAMILIES, save_tiny, tiny_model, tiny_scorer
from transformers import GenerationConfig

from forklab.model.device import Compute
from forklab.model.fast_paths import PLAIN
from forklab.model.load import load_model
from forklab.model.sample import Sampling, sample
from forklab.model.scorer import Scorer

PROMPTS = [[0, *np.random.default_rng(n).integers(2, 250, n).tolist()] for n in (1, 3, 3, 9, 20, 60, 2)]
STOPS = set(range(1, 30))  # many, so that rows finish at different times


def greedy_without_a_cache(model, prompt, steps):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + steps and (len(tokens) == len(prompt) or tokens[-1] not in STOPS):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((f, {}) for f in FAMILIES),
        ("mistral", {"sliding_window": 5, "num_key_value_heads": 2}),
        ("bloom", {}),
    ],
)
def test_greedy_batches_equal_each_prompt_alone(family, config):
    model = tiny_model(family, **config)
    samples = sample(tiny_scorer(family, **config), PROMPTS, Sampling(10, STOPS))
    assert [s.tokens for s in samples] == [greedy_without_a_cache(model, prompt, 10) for prompt in PROMPTS]
    assert [s.finished for s in samples] == [s.tokens[-1] in STOPS for s in samples]


def test_samples_do_not_depend_on_batch_size_order_or_path():
    scorer, seeds = tiny_scorer("gpt2"), list(range(100, 107))
    expected = sample(scorer, PROMPTS, Sampling(12, STOPS, 0.8, batch_size=1), seeds)
    assert expected[1] != expected[2]  # one prompt, two seeds
    assert len({len(s.tokens) for s in expected}) > 2
    for size in (3, 16):
        assert sample(scorer, PROMPTS[::-1], Sampling(12, STOPS, 0.8, size), seeds[::-1]) == expected[::-1]
    assert sample(tiny_scorer("gpt2", fast=PLAIN), PROMPTS, Sampling(12, STOPS, 0.8), seeds) == expected


def test_samples_follow_the_tempered_distribution():
    law = (tiny_model()(torch.tensor([PROMPTS[3]])).logits[0, -1].double() / 0.6).softmax(-1).detach().numpy()
    drawn = sample(tiny_scorer(), [PROMPTS[3]] * 20_000, Sampling(1, (), 0.6), range(20_000))
    counts = np.bincount([s.tokens[0] for s in drawn], minlength=len(law))
    assert chisquare(counts, law * 20_000).pvalue > 0.001


@pytest.mark.parametrize("fast", [None, PLAIN])
def test_the_checkpoints_generation_config_is_ignored(tmp_path, fast):
    def draw():
        return sample(
            Scorer(load_model(tmp_path), Compute(), fast), PROMPTS, Sampling(8, STOPS, 1.0), range(7)
        )

    save_tiny(tmp_path)
    before = draw()
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0).save_pretrained(tmp_path)
    assert draw() == before
