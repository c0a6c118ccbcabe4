"""The kernel exists on GPUs alone, so here its documented behaviour stands in for it."""

import inspect
from itertools import pairwise

import pytest
import torch
from support.models import assert_same_direction, gradient, logprobs_alone, random_groups, tiny_model
from torch.nn.attention import varlen

from forklab.model.attention import RaggedRows
from forklab.model.device import Compute
from forklab.model.fast_paths import ragged_kernel_agrees
from forklab.model.scorer import Scorer

SIGNATURE = inspect.signature(varlen.varlen_attn)


def as_documented(*args, **kwargs):
    call = SIGNATURE.bind(*args, **kwargs).arguments
    query, key, value, ends = (call[name] for name in ("query", "key", "value", "cu_seq_q"))
    assert ends.dtype == torch.int32 and call["max_q"] == ends.diff().max()
    assert {query.dtype, key.dtype, value.dtype} == {torch.bfloat16}
    (left, right), outputs = call["window_size"], []
    for start, end in pairwise(ends.tolist()):
        seen = torch.ones(end - start, end - start, dtype=torch.bool).tril(right)
        output = torch.nn.functional.scaled_dot_product_attention(
            *(part[start:end].transpose(0, 1) for part in (query, key, value)),
            attn_mask=seen if left < 0 else seen.triu(-left),
            scale=call["scale"],
            enable_gqa=call["enable_gqa"],
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture(autouse=True)
def forget_trials():
    ragged_kernel_agrees.cache_clear()
    yield
    ragged_kernel_agrees.cache_clear()


@pytest.mark.parametrize("lengths", [[(4, [2]), (9, [30])], [(12, [3, 20]), (2, [5, 5])]])
@pytest.mark.parametrize(
    ("family", "config"), [("gpt_neox", {}), ("mistral", {"sliding_window": 7, "num_key_value_heads": 2})]
)
def test_ragged_rows_equal_each_example_alone(family, config, lengths, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", as_documented)
    groups, plain = random_groups(lengths=lengths), tiny_model(family, **config)
    scorer = Scorer(tiny_model(family, **config), Compute("cpu", "bf16"))
    assert isinstance(scorer.batch(groups).inputs["layout"], RaggedRows)
    scorer.logprobs(groups).sum().backward()
    logprobs_alone(plain, groups).sum().backward()
    assert_same_direction(gradient(scorer.model), gradient(plain), 0.05)


def test_a_missing_kernel_is_not_used():
    assert not Scorer(tiny_model(), Compute("cpu", "bf16")).ragged


@pytest.mark.parametrize("fault", [{"window_size": (-1, 99)}, {"window_size": (4, 0)}, {"scale": None}])
def test_a_kernel_that_disagrees_is_not_used(fault, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", lambda *args, **kwargs: as_documented(*args, **kwargs | fault))
    assert not Scorer(tiny_model("mistral", sliding_window=7), Compute("cpu", "bf16")).ragged
