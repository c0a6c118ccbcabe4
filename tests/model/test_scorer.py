import pytest
import torch
from support.models import (
    FAMILIES,
    assert_same_direction,
    gradient,
    logprobs_alone,
    random_groups,
    tiny_model,
    tiny_scorer,
)

from forklab.errors import NodeError
from forklab.model import head
from forklab.model.device import Compute
from forklab.model.fast_paths import PLAIN, FastPaths
from forklab.model.scorer import Scorer
from forklab.text.examples import reply_example

FAST = FastPaths(packing=True, head=True)
CASES = [
    *((family, {}, FAST) for family in FAMILIES),
    ("llama", {"num_key_value_heads": 2}, FAST),
    ("mistral", {"sliding_window": 7, "num_key_value_heads": 2}, FAST),
    ("phi", {}, FAST),  # its head has a bias
    ("gemma2", {}, PLAIN),  # caps its logits
    ("cohere", {}, PLAIN),  # scales its logits
    ("bloom", {}, FastPaths(packing=False, head=True)),  # has attention of its own
]


@pytest.mark.parametrize(("family", "config", "paths"), CASES)
def test_packed_values_and_gradients_equal_each_example_alone(family, config, paths):
    groups, plain, scorer = random_groups(), tiny_model(family, **config), tiny_scorer(family, **config)
    assert scorer.fast == paths
    expected, actual = logprobs_alone(plain, groups, 0.7), scorer.logprobs(groups, 0.7)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(expected))
    (expected @ weights).backward()
    (actual @ weights).backward()
    assert_same_direction(gradient(scorer.model), gradient(plain))


@pytest.mark.parametrize("family", ["llama", "phi"])
@pytest.mark.parametrize("method", ["cross_entropy", "logprobs"])
def test_a_head_in_many_chunks_equals_the_whole_one(family, method, monkeypatch):
    monkeypatch.setattr(head, "_DEFAULT_CHUNK_LOGITS", 1)
    groups = random_groups(lengths=[(3, [220])] * 4)
    plain, scorer = tiny_model(family, tied=True), tiny_scorer(family, tied=True)
    expected = -logprobs_alone(plain, groups).sum()
    actual = scorer.cross_entropy(groups) if method == "cross_entropy" else -scorer.logprobs(groups).sum()
    (expected / 7).backward()
    (actual / 7).backward()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_direction(gradient(scorer.model), gradient(plain))


def test_a_packed_document_does_not_see_the_one_before_it():
    scorer, second = tiny_scorer(), [reply_example([5, 6], [7, 8, 9])]
    one = scorer.logits([[reply_example([10, 11, 12], [13])], second])
    other = scorer.logits([[reply_example([20, 21, 22], [23])], second])
    assert not torch.equal(one[0], other[0])
    assert torch.equal(one[1:], other[1:])


def test_a_shared_prompt_is_read_once():
    group = [reply_example(range(2, 42), [50 + n, 60, 61]) for n in range(4)]
    assert tiny_scorer().batch([group]).inputs["input_ids"].numel() == 40 + 4 * 2


def test_padding_with_the_end_token_does_not_hide_real_end_tokens():
    groups = [[reply_example([5, 6, 7, 8], [9, 0])], [reply_example([5], [0, 0])]]
    padded = tiny_scorer("gpt2", fast=PLAIN).logprobs(groups)
    torch.testing.assert_close(padded, logprobs_alone(tiny_model("gpt2"), groups))


def test_bf16_compute_stays_near_fp32_and_keeps_fp32_gradients():
    groups, plain = random_groups(), tiny_model(num_key_value_heads=2)
    scorer = Scorer(tiny_model(num_key_value_heads=2), Compute("cpu", "bf16"))
    (scorer.cross_entropy(groups) - scorer.logprobs(groups).sum()).backward()
    (-2 * logprobs_alone(plain, groups).sum()).backward()
    assert gradient(scorer.model).dtype == torch.float32
    assert not torch.equal(gradient(scorer.model), gradient(plain))
    assert_same_direction(gradient(scorer.model), gradient(plain), 0.05)


def test_activations_are_the_block_outputs():
    (group,) = random_groups(lengths=[(6, [3])])
    states = tiny_model()(torch.tensor(group[0].inputs)[None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(tiny_scorer().activations([group])[0], states[1][0, group[0].positions])


def test_a_sequence_beyond_the_context_is_refused():
    with pytest.raises(NodeError, match="context of 256"):
        tiny_scorer("gpt2").logprobs(random_groups(lengths=[(250, [10])]))
