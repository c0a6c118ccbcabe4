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
from forklab.model.sampling import schedule, slots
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


@pytest.mark.parametrize(("fast", "memory"), [(None, 2**29), (None, 2**17), (PLAIN, 2**17)])
def test_with_no_limit_a_reply_runs_to_its_stop_or_to_the_end_of_the_context(fast, memory, monkeypatch):
    """The oracle draws each reply in one go. With little memory, the sampler takes several rounds."""
    scorer, prompts, stops = tiny_scorer("gpt2", max_position_embeddings=100), PROMPTS[3:], {7, 8, 9}
    alone = [
        sample(scorer, [prompt], Sampling(101 - len(prompt), stops, 1.0), [seed])[0]
        for seed, prompt in enumerate(prompts)
    ]
    assert {s.finished for s in alone} == {True, False} and max(len(s.tokens) for s in alone) > 64
    monkeypatch.setattr(schedule, "_CACHE_BYTES", memory)
    scorer = tiny_scorer("gpt2", fast, max_position_embeddings=100)
    assert sample(scorer, prompts, Sampling(None, stops, 1.0), range(4)) == alone


def test_a_reply_that_never_stops_ends_at_the_cap_or_once_it_is_enough():
    def lengths(**settings):
        return [len(s.tokens) for s in sample(tiny_scorer(), PROMPTS[:2], Sampling(None, (), **settings))]

    assert lengths(cap=70) == [70, 70]
    assert lengths(is_enough=lambda _, reply: len(reply) > 5) == [64, 64]


def test_short_replies_get_the_slots_and_cache_of_a_small_limit(monkeypatch):
    scorer, step, shapes = tiny_scorer(max_position_embeddings=2**17), slots.Slots.step, []
    monkeypatch.setattr(schedule, "_CACHE_BYTES", 2**21)
    monkeypatch.setattr(
        slots.Slots, "step", lambda self: shapes.append((*self.draws.shape, self.cache.length)) or step(self)
    )

    def work(limit):
        shapes.clear()
        return sample(scorer, PROMPTS[:4] * 40, Sampling(limit, range(150), 1.0)), list(shapes)

    assert work(None) == work(64)
