"""Rotary embeddings that depend on the length of the sequence."""

import numpy as np
import pytest
import torch
from support.models import assert_same_direction, gradient, logprobs_alone, random_groups, tiny_model

from forklab.errors import NodeError
from forklab.model.device import Compute
from forklab.model.fast_paths import PLAIN
from forklab.model.sample import Sampling, sample
from forklab.model.scorer import Scorer
from forklab.model.size import rope_switches

SWITCH = {"original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4} | FACTORS | SWITCH
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
MODELS = {
    "phi3": ("phi3", {"rope_parameters": LONGROPE} | SWITCH),
    "llama": ("llama", {"rope_parameters": LONGROPE}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 48}),
}
EVERY_PATH = pytest.mark.parametrize("fast", [None, PLAIN], ids=["fast", "plain"])


def scorer_and_model(name, fast):
    family, config = MODELS[name]
    config = config | {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
    config |= {"head_dim": 8} if family == "llama" else {}
    return Scorer(tiny_model(family, **config), Compute(), fast), tiny_model(family, **config)


@EVERY_PATH
@pytest.mark.parametrize("name", MODELS)
def test_an_example_scores_and_trains_as_it_would_alone(name, fast):
    scorer, model = scorer_and_model(name, fast)
    # Replies to one prompt end before, at and after the switch.
    groups = random_groups(lengths=((30, [19]), (10, [8, 7, 2, 30]), (4, [3]), (17, [1])))
    expected = logprobs_alone(model, groups)
    torch.testing.assert_close(scorer.logprobs(groups), expected, atol=1e-4, rtol=0)
    scorer.cross_entropy(groups).backward()
    (-expected.sum()).backward()
    assert_same_direction(gradient(scorer.model), gradient(model))
    with torch.no_grad():
        states, logits = scorer.read(groups)
        alone = [scorer.read([[example]]) for group in groups for example in group]
        torch.testing.assert_close(states, torch.cat([one[0] for one in alone], 1), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(logits, torch.cat([one[1] for one in alone]), atol=1e-4, rtol=0)
        torch.testing.assert_close(scorer.logits(groups), logits)


@EVERY_PATH
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("name", MODELS)
def test_a_sample_is_what_whole_forward_passes_give(name, temperature, fast):
    scorer, model = scorer_and_model(name, fast)
    rng, stops = np.random.default_rng(0), range(20)
    prompts = [rng.integers(20, 250, length).tolist() for length in (3, 9, 10, 13, 13, 16, 17, 41)]
    samples = sample(scorer, prompts, Sampling(8, stops, temperature))
    for seed, (prompt, drawn) in enumerate(zip(prompts, samples, strict=True)):
        expected = []
        for draw in np.random.default_rng(seed).random(8, dtype=np.float32):
            with torch.no_grad():
                probs = model(torch.tensor([prompt + expected])).logits[0, -1].softmax(-1)
            expected.append(int((probs.cumsum(0) <= draw).sum() if temperature else probs.argmax()))
            if expected[-1] in stops:
                break
        assert (drawn.tokens, drawn.finished) == (expected, expected[-1] in stops)


def test_no_sequence_is_long_enough_for_dynamic_scaling_to_start():
    scorer, _ = scorer_and_model("dynamic", None)
    with pytest.raises(NodeError, match="context of 48"):
        scorer.logprobs(random_groups(lengths=((30, [20]),)))
    with pytest.raises(NodeError, match="context of 48"):
        sample(scorer, [[5] * 42], Sampling(8, ()))


@pytest.mark.parametrize(
    ("config", "first_affected"),
    [
        ({"rope_parameters": LONGROPE}, 17),
        ({"rope_scaling": {"type": "su"} | FACTORS} | SWITCH, 17),
        ({"rope_scaling": {"type": "longrope"} | FACTORS, "model_type": "phi3"}, 4097),
        ({"text_config": {"rope_parameters": {"full_attention": LONGROPE, "sliding_attention": None}}}, 17),
        ({"rope_parameters": LONGROPE, "max_position_embeddings": 16}, None),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SWITCH}, None),
        ({"rope_parameters": DYNAMIC, "max_position_embeddings": 48}, None),
        ({"rope_scaling": None} | SWITCH, None),
    ],
)
def test_a_config_tells_from_which_length_batches_can_mix(config, first_affected):
    assert rope_switches(config) == ((first_affected - 1,) if first_affected else ())
