"""The fast paths with their real kernels and compiler. The cases for CUDA run where there is a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.models import (
    assert_same_direction,
    gradient,
    logprobs_alone,
    random_groups,
    save_tiny,
    tiny_model,
)

from forklab.gpu_check.steps import check_steps
from forklab.model.device import Compute, configure_process, repeatable_backward
from forklab.model.load import load_model
from forklab.model.sample import Sampling, sample
from forklab.model.sampling import schedule
from forklab.model.scorer import Scorer
from forklab.model.shortcuts import collect
from forklab.train.learner import Learner
from forklab.train.loop import accumulate
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.sft import SftStage

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
# The relative error of a gradient against fp32 on the CPU, as in `forklab gpu-check`.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """The process is configured as a worker's is."""
    configure_process(torch.get_num_threads())
    yield request.param
    torch.use_deterministic_algorithms(False)


@needs_gpu
def test_training_steps_are_graphs_on_a_gpu(tmp_path, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    configure_process(torch.get_num_threads())
    result = check_steps(tmp_path, "cuda", print)
    assert result["passed"] and not any(case["not_taken"] for case in result["cases"].values()), result


def test_compiled_training_is_taken_and_gives_the_plain_gradient(device, tmp_path, request):
    request.addfinalizer(torch.compiler.reset)
    precision, groups = "bf16" if device == "cuda" else "fp32", random_groups()
    parent, stage = save_tiny(tmp_path), SftStage(kind="sft", data="rows", steps=1, compile=True)
    with collect() as reasons:
        learner = Learner(parent, stage, Compute(device, precision))
        objective = Likelihood(learner, lambda _: (groups, ""), 1)
        learner.compile_for(objective, 4096)
        accumulate(learner, objective, objective.batch(0), 4096)
    assert reasons.get("compiled training") is None and learner.compiled and learner.policy.fixed_row
    plain = load_model(parent)
    (-logprobs_alone(plain, groups).mean()).backward()
    assert_same_direction(gradient(learner.policy.model).cpu(), gradient(plain), TOLERANCE[precision])


@pytest.mark.parametrize(
    ("family", "config"), [("gpt_neox", {}), ("mistral", {"sliding_window": 7, "num_key_value_heads": 2})]
)
def test_variable_length_attention_is_taken_on_a_gpu_and_equals_each_example_alone(device, family, config):
    groups, plain = random_groups(), tiny_model(family, **config)
    with collect() as reasons:
        scorer = Scorer(tiny_model(family, **config), Compute(device, "bf16"))
    assert scorer.ragged == (device == "cuda"), reasons
    loss = scorer.logprobs(groups).sum()
    with repeatable_backward():
        loss.backward()
    logprobs_alone(plain, groups).sum().backward()
    assert_same_direction(gradient(scorer.model).cpu(), gradient(plain), TOLERANCE["bf16"])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cuda_graphs_are_replayed_on_a_gpu_and_change_no_reply(device, precision, monkeypatch):
    rng, replays, replay = np.random.default_rng(0), [], torch.cuda.CUDAGraph.replay
    prompts = [rng.integers(20, 250, length).tolist() for length in rng.integers(1, 30, 11)]
    scorer = Scorer(tiny_model(), Compute(device, precision))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))

    def replies():
        return [each.tokens for each in sample(scorer, prompts, Sampling(48, range(3), 0.9))]

    with collect() as reasons:
        graphed = replies()
    assert bool(replays) == (device == "cuda"), reasons
    monkeypatch.setitem(schedule.PACES, device, replace(schedule.PACES[device], recorder=None))
    assert graphed == replies()
