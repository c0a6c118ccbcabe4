"""Compiled training. Graphs are traced as on a GPU, and run by a backend that counts them."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.models import (
    assert_same_direction,
    gradient,
    logprobs_alone,
    random_groups,
    save_tiny,
    tiny_renderer,
)
from support.recording import capture
from support.varlen import flash_on_the_cpu

from forklab.model import compiled, head
from forklab.model.attention import RaggedRows
from forklab.model.device import Compute
from forklab.model.load import load_model
from forklab.model.sample import Sampling, sample
from forklab.model.shortcuts import collect
from forklab.train import graphs as step_graphs
from forklab.train.compilation import choose_row_length, fill_rows
from forklab.train.learner import Learner
from forklab.train.loop import accumulate, train
from forklab.train.memory import choose_micro_batch
from forklab.train.objectives.dpo import Dpo, DpoStage
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.sft import SftStage
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints

SETTINGS = {"data": "rows", "steps": 6, "compile": True, "lr": 1e-2}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs compiled so far. `graphs.change` may alter what they compute."""

    class Graphs(list):
        change = staticmethod(lambda outputs: outputs)

    def backend(graph, _inputs):
        seen.append(graph)
        return lambda *inputs: seen.change(graph(*inputs))

    seen = Graphs()
    monkeypatch.setattr(compiled, "_compile", partial(torch.compile, dynamic=False, backend=backend))
    compiled._compiled.cache_clear()
    yield seen
    compiled._compiled.cache_clear()
    torch.compiler.reset()


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("parent"), num_key_value_heads=2)


def varied(step, replies=1):
    rng = np.random.default_rng(step)
    lengths = np.clip(rng.lognormal(2.5, 0.8, (rng.integers(1, 7), 1 + replies)), 1, 40).astype(int)
    return random_groups(step, [(prompt, rest) for prompt, *rest in lengths]), ""


def steps(learner, objective, stage, folder, every=None):
    return train(learner, objective, stage, 128, Checkpoints(folder, Ranks(), False, every))


@pytest.mark.parametrize("family", ["olmo2", pytest.param("gpt_neox", marks=pytest.mark.slow)])
def test_all_blocks_and_steps_share_one_compilation_and_give_the_plain_gradient(family, graphs, tmp_path):
    counts = []
    for layers in (1, 3):
        folder = save_tiny(tmp_path / str(layers), family, num_hidden_layers=layers)
        learner, plain = Learner(folder, SftStage(kind="sft", **SETTINGS), Compute()), load_model(folder)
        objective = Likelihood(learner, varied, 6)
        learner.compile_for(objective, 128)
        counts.append(len(graphs))
        for step in range(6):
            accumulate(learner, objective, objective.batch(step), 128)
            (-logprobs_alone(plain, varied(step)[0]).mean()).backward()
        assert_same_direction(gradient(learner.policy.model), gradient(plain))
        learner.policy.logprobs(random_groups(lengths=[(learner.policy.fixed_row.length, [1])]))  # no filler
        assert learner.compiled and len(graphs) == counts[-1]
        torch.compiler.reset()
    assert counts[1] == 2 * counts[0] > 0
    calls = [str(node.target) for graph in graphs for node in graph.graph.nodes]
    assert sum("linear" in call for call in calls) == 2 * {"olmo2": 7, "gpt_neox": 4}[family]
    assert calls.count("log_softmax") == 2


OTHER_WAYS = [{"lora": {}}, {"train": "head"}, {"activation_checkpointing": True}]


@pytest.mark.parametrize("settings", [{}, *(pytest.param(way, marks=pytest.mark.slow) for way in OTHER_WAYS)])
def test_the_reference_runs_the_policys_code_so_dpo_starts_at_ln_2(parent, settings, graphs, tmp_path):
    stage = DpoStage(kind="dpo", **SETTINGS | settings)
    learner = Learner(parent, stage, Compute("cpu", "bf16"))
    objective = Dpo(learner, partial(varied, replies=2), 2, stage)
    torch.use_deterministic_algorithms(True, warn_only=True)  # as on a GPU
    try:
        learner.compile_for(objective, 128)
        before = len(graphs)
        *_, log = steps(learner, objective, stage, tmp_path)
    finally:
        torch.use_deterministic_algorithms(False)
    assert learner.compiled and len(graphs) == before and learner.reference.fixed_row
    assert log[0]["margin"] == 0 != log[1]["margin"] and log[0]["loss"] == pytest.approx(math.log(2))
    assert not any(w.requires_grad or w.grad is not None for w in learner.reference.model.parameters())


@pytest.fixture
def flash():
    with flash_on_the_cpu():
        yield


BF16 = Compute("cpu", "bf16")


@pytest.mark.parametrize("replies", [1, 2])
def test_a_block_is_compiled_whole_once_and_its_working_copy_follows_the_updates(
    parent, graphs, flash, replies, tmp_path
):
    stage = DpoStage(kind="dpo", **SETTINGS) if replies == 2 else SftStage(kind="sft", **SETTINGS)
    with collect() as reasons:
        learner = Learner(parent, stage, BF16)
        objective = stage.objective(learner, partial(varied, replies=replies), 3)
        *_, log = steps(learner, objective, stage, tmp_path)
    assert not reasons and len(graphs) == 2 and log[0].get("margin", 0) == 0  # A block, and the softmax.
    calls = [str(node.target) for node in graphs[0].graph.nodes]
    assert sum("linear" in call for call in calls) == 7 and sum("varlen" in call for call in calls) == 1
    assert {weight.dtype for weight in learner.policy.model.parameters()} == {torch.float32}

    learner.save(tiny_renderer(), tmp_path / "trained")
    plain, groups = load_model(tmp_path / "trained"), random_groups(lengths=[(9, [30] * replies)] * 5)
    likelihood = Likelihood(learner, lambda _: (groups, ""), 1)
    assert len(learner.split(likelihood.batch(0).units, 128)) > 1
    accumulate(learner, likelihood, likelihood.batch(0), 128)
    (-logprobs_alone(plain, groups).mean()).backward()
    assert_same_direction(gradient(learner.policy.model), gradient(plain), 0.05)


def test_a_row_with_more_sequences_or_sharing_than_was_sampled_is_still_right(parent, graphs, flash):
    learner, plain = Learner(parent, SftStage(kind="sft", **SETTINGS), BF16), load_model(parent)
    learner.compile_for(Likelihood(learner, varied, 2), 128)
    groups = random_groups(lengths=[(9, [1] * 20), *[(1, [1])] * 20])
    with learner.working_weights():
        learner.backward(lambda: {"loss": learner.policy.logprobs(groups).sum()}, 1, True)
    logprobs_alone(plain, groups).sum().backward()
    assert len(graphs) == 3
    assert_same_direction(gradient(learner.policy.model), gradient(plain), 0.05)


def test_attention_stays_outside_if_the_whole_block_fails(parent, graphs, flash, monkeypatch):
    def leaky(self, layer, query, key, value, scale, window):
        return RaggedRows.attend(self, layer, query, key.flip(2), value.flip(2), scale, window)

    monkeypatch.setattr(compiled.CompiledRows, "attend", leaky)
    with collect() as reasons:
        learner = Learner(parent, SftStage(kind="sft", **SETTINGS), BF16)
        learner.compile_for(Likelihood(learner, varied, 2), 128)
    assert list(reasons) == ["blocks compiled whole"] and learner.compiled
    assert learner.policy.fixed_row.attention is None


@pytest.mark.parametrize("needs_fp32", [False, True])
def test_the_working_copy_gives_the_bytes_of_autocast_or_is_left_out(
    parent, flash, needs_fp32, tmp_path, monkeypatch
):
    def run(small_model):
        monkeypatch.setattr("forklab.train.learner.SMALL_MODEL", small_model)
        stage = DpoStage(kind="dpo", **SETTINGS | {"compile": False, "activation_checkpointing": True})
        learner = Learner(parent, stage, BF16)
        if needs_fp32:  # As the router of some mixtures of experts does.
            layer = learner.policy.blocks[0].mlp.up_proj
            layer.forward = torch.autocast("cpu", enabled=False)(lambda x: x.float() @ layer.weight.float().T)
        with collect() as reasons:
            list(steps(learner, Dpo(learner, partial(varied, replies=2), 3, stage), stage, tmp_path))
        rounded = learner.reference.blocks[0].mlp.up_proj.weight.dtype == torch.bfloat16
        assert ("bf16 working copy" in reasons, rounded) == (
            not small_model and needs_fp32,
            not (small_model or needs_fp32),
        )
        return learner.policy.model.state_dict()

    torch.testing.assert_close(run(small_model=0), run(small_model=10**9), rtol=0, atol=0)


def test_compiled_blocks_are_replayed_within_the_graph_of_a_step(
    parent, graphs, flash, tmp_path, monkeypatch
):
    stage, recorded, states = SftStage(kind="sft", **SETTINGS), [], []
    monkeypatch.setattr(step_graphs, "_WORTH_A_GRAPH", 0)
    monkeypatch.setitem(
        step_graphs.RECORDERS, "cpu", lambda: lambda step: recorded.append(1) or capture(step)
    )
    for graphed in (True, False):
        with collect() as reasons:
            learner = Learner(parent, stage, BF16, graphed=graphed)
            batches = lambda step: (random_groups(step, [(3 + step, [20]), (4, [9 - step])]), "")  # noqa: E731
            *_, log = steps(learner, Likelihood(learner, batches, 4), stage, tmp_path)
        assert not reasons
        states.append([entry[name] for entry in log for name in ("loss", "grad_norm")])
    assert recorded == [1] and len(graphs) == 2 and states[0] == pytest.approx(states[1], rel=0.01)


def test_a_compiled_model_of_one_and_a_half_billion_gets_passes_of_16k_tokens_on_an_h100(monkeypatch):
    monkeypatch.setattr("forklab.train.memory._gpu_bytes", lambda: 81559 * 2**20)
    model = SimpleNamespace(num_hidden_layers=16, hidden_size=2048), 1_480_000_000, "cuda", "bf16", False
    assert [choose_micro_batch(*model, is_compiled) for is_compiled in (False, True)] == [8192, 16384]


def test_a_resumed_stage_gives_the_same_bytes_with_variable_length_attention(parent, graphs, flash, tmp_path):
    stage = SftStage(kind="sft", **SETTINGS)

    def run(folder, yields=None):
        learner = Learner(parent, stage, Compute("cpu", "bf16"))
        logs = steps(learner, Likelihood(learner, varied, 6), stage, folder, every=2)
        lengths = [len(log) for log in itertools.islice(logs, yields)]
        assert learner.compiled and learner.policy.ragged
        return lengths[0], learner.policy.model.state_dict()

    _, whole = run(tmp_path / "whole")
    run(tmp_path / "cut", 4)
    start, resumed = run(tmp_path / "cut")
    assert start == 2
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def no_compiler(outputs):
    raise RuntimeError("No working compiler\nand many more lines")


def wrong(outputs):
    return tuple(1.5 * part if part.is_floating_point() else part for part in outputs)


def unsteady(outputs):
    return tuple(part * (1 + 1e-5 * torch.rand(())) for part in outputs)


@pytest.mark.parametrize(
    ("change", "reason"),
    [(no_compiler, "RuntimeError: No working compiler"), (wrong, "differed"), (unsteady, "did not repeat")],
)
def test_faulty_code_is_left_out_with_a_reason_and_no_trace(parent, graphs, change, reason, tmp_path):
    graphs.change, weights = change, []
    for setting in (False, True):
        stage = SftStage(kind="sft", **SETTINGS | {"compile": setting})
        with collect() as reasons:
            learner = Learner(parent, stage, Compute())
            list(steps(learner, Likelihood(learner, varied, 2), stage, tmp_path))
        weights.append(learner.policy.model.state_dict())
    assert reason in reasons["compiled training"] and "\n" not in reasons["compiled training"]
    assert not learner.compiled
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_long_rows_and_decoding_run_plainly_without_compiling_again(parent, graphs):
    learner, plain = Learner(parent, SftStage(kind="sft", **SETTINGS), Compute()), load_model(parent)
    learner.compile_for(Likelihood(learner, varied, 2), 128)
    before, long = len(graphs), random_groups(lengths=[(100, [120])])
    with collect() as reasons:
        torch.testing.assert_close(learner.policy.logprobs(long), logprobs_alone(plain, long))
    assert len(sample(learner.sampler(), [[3, 4], [5]], Sampling(3, (), 1.0), [0, 1])) == 2
    assert "compiled training of long rows" in reasons and len(graphs) == before


def test_the_compiled_head_with_a_bias_and_many_chunks(graphs, monkeypatch):
    monkeypatch.setattr(head, "_DEFAULT_CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(8, 11), torch.randn(900, 8, requires_grad=True)
    labels, weights, leaves = torch.randint(11, (900,)), torch.randn(900), [hidden, *linear.parameters()]
    actual = head.label_logprobs(hidden, linear, labels, 0.6, torch.float32, compiled.FixedRow(1024))
    expected = -torch.nn.functional.cross_entropy(linear(hidden) / 0.6, labels, reduction="none")
    torch.testing.assert_close(actual, expected)
    for own, plain in zip(
        *(torch.autograd.grad(v @ weights, leaves) for v in (actual, expected)), strict=True
    ):
        assert_same_direction(own, plain)
    assert len(graphs) == 1


def test_a_model_that_is_not_packed_is_compiled_only_on_request(tmp_path):
    stage = SftStage(kind="sft", **SETTINGS | {"compile": "auto"})
    with collect() as reasons:
        assert not Learner(save_tiny(tmp_path, "bloom"), stage, Compute(), compiled=True).compiled
    assert reasons["compiled training"] == "the model is not packed"
    assert "AttentionInterface" in reasons["packing"] or "raised" in reasons["packing"]


@pytest.mark.parametrize("seed", range(5))
def test_rows_hold_every_unit_once_at_the_cheapest_length(seed):
    rng = np.random.default_rng(seed)
    sampled = [rng.integers(1, 200, rng.integers(1, 30)).tolist() for _ in range(4)]
    length = choose_row_length(sampled, 512)

    def cost(length):
        return sum(len(fill_rows(sizes, length)) for sizes in sampled) * (length + 512)

    assert cost(length) == min(cost(n) for n in range(16, 513, 16) if n >= max(map(max, sampled)))
    for sizes in sampled:
        rows = fill_rows(sizes, length)
        assert sorted(itertools.chain(*rows)) == list(range(len(sizes)))
        assert max(sum(sizes[index] for index in row) for row in rows) <= length


def test_a_unit_beyond_the_limit_or_no_unit_at_all_still_gets_a_row():
    assert choose_row_length([[700, 3]], 512) == 704 and choose_row_length([[]], 512) == 512
    assert fill_rows([3, 700, 4], 512) == [[1], [2, 0]]
