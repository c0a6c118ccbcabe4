"""The fixed-shape step, its schedule and its graphs. A recording of operators stands in for CUDA."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support.models import FAMILIES, save_tiny, tiny_model, tiny_renderer, tiny_scorer
from support.recording import Recording, capture
from torch.utils._pytree import tree_map_only

from forklab.errors import NodeError
from forklab.evals.judges.base import Exchange
from forklab.model import shortcuts
from forklab.model.device import Compute
from forklab.model.fast_paths import PLAIN
from forklab.model.sample import Sampling, sample
from forklab.model.sampling import cache, compiled, schedule, slots, weights
from forklab.model.sampling.draws import Request
from forklab.model.sampling.series import Series
from forklab.model.sampling.slots import Slots
from forklab.model.scorer import Scorer
from forklab.train.learner import Learner
from forklab.train.loop import train
from forklab.train.objectives.grpo import Grpo, GrpoStage
from forklab.train.objectives.rewards import RewardedPrompt, reply_by_reply
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(20, 250, length).tolist() for length in RNG.integers(1, 30, 11)]
STOPS = range(15)
SAMPLING = Sampling(24, STOPS, 0.9, batch_size=4)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Takes CUDA's pace, scaled down so that the slots are resized, and counts the captures."""
    captures = []

    def start(capture=capture):
        counted = lambda step: captures.append(step.__self__.shape()) or capture(step)  # noqa: E731
        pace = replace(
            schedule.PACES["cuda"], poll_every=4, headroom=12, fewest_slots=2, recorder=lambda: counted
        )
        monkeypatch.setitem(schedule.PACES, "cpu", pace)
        monkeypatch.setattr(schedule, "coarse", lambda size: size + -size % 16)
        return captures

    return start


def flash(query, key, value, query_starts, key_starts, *_, scale, seqused_k, off_by=0, **window):
    """What the kernel documents, a row and a head at a time."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert query_starts.dtype == key_starts.dtype == seqused_k.dtype == torch.int32
    assert query_starts.tolist() == list(range(len(query) + 1)) and key_starts[-1] == len(key)
    rows, left = [], window["window_size_left"]
    for q, start, used in zip(query.float(), key_starts.tolist(), seqused_k.tolist(), strict=False):
        seen = slice(start + (max(0, used - 1 - left) if left >= 0 else 0), start + max(1, used - off_by))
        k, v = (part[seen].float().repeat_interleave(len(q) // key.shape[1], 1) for part in (key, value))
        rows.append((((k * q).sum(2, keepdim=True) * scale).softmax(0) * v).sum(0))
    return torch.stack(rows).bfloat16(), *(torch.empty(0) for _ in range(4))


@pytest.fixture
def with_flash():
    """Gives the CPU a kernel for torch's own operator, so that its signature is the installed one."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        cache.by_length_fault.cache_clear()
        yield lambda **fault: library.impl("_flash_attention_forward", partial(flash, **fault), "CPU")
    cache.by_length_fault.cache_clear()


@pytest.fixture
def compilations(monkeypatch):
    """Traces blocks as the real compiler does, and runs the traced operators."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    block = torch.compile(compiled._block, fullgraph=True, dynamic=False, backend=backend)
    monkeypatch.setattr(compiled, "_compiled", lambda: block)
    monkeypatch.setattr(compiled, "use_own_code_cache", lambda: None)
    return traced


def draw(scorer, sampling=SAMPLING, prompts=PROMPTS):
    with shortcuts.collect() as reasons:
        return [each.tokens for each in sample(scorer, prompts, sampling)], reasons


@torch.no_grad()
def by_whole_passes(model, prompts=PROMPTS, steps=24):
    """Token n inverts the distribution at draw n of `default_rng(seed)`."""
    replies = [[] for _ in prompts]
    for seed, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        for uniform in np.random.default_rng(seed).random(steps, dtype=np.float32):
            probs = (model(torch.tensor([prompt + reply])).logits[0, -1] / 0.9).softmax(-1)
            reply.append(int((probs.cumsum(0) <= uniform).sum()))
            if reply[-1] in STOPS:
                break
    return replies


@pytest.fixture(scope="module")
def expected():
    replies = by_whole_passes(tiny_model())
    assert len(set(map(len, replies))) > 5
    return replies


def filled_slots(scorer, temperature=1.0):
    slots = Slots(scorer, 3, 48, 6, STOPS, temperature)
    slots.admit([Request(row, tuple(PROMPTS[row]), 2 + 4 * row, row, 0) for row in range(2)], [2, 0])
    return slots


@pytest.mark.parametrize(("precision", "temperature"), [("fp32", 0.0), ("bf16", 1.0)])
@pytest.mark.parametrize(
    ("family", "config"), [*((f, {}) for f in FAMILIES), ("mistral", {"sliding_window": 5})]
)
def test_every_step_runs_the_same_operators_and_reads_nothing(
    family, config, precision, temperature, monkeypatch
):
    scorer, steps = Scorer(tiny_model(family, **config), Compute("cpu", precision)), []
    with torch.no_grad(), weights.decoding_weights(scorer, 6):
        slots = filled_slots(scorer, temperature)
        for reader in ("tolist", "numpy"):  # These bypass the dispatcher on a CPU.
            monkeypatch.setattr(torch.Tensor, reader, None)
        for _ in range(3):
            with Recording() as recording:
                slots.step()
            steps.append([tree_map_only(torch.Tensor, lambda t: t.shape, call) for call in recording.calls])
    assert steps[0] == steps[1] == steps[2] != []


@pytest.mark.parametrize("size", [1, 4, 64])
def test_a_reply_does_not_depend_on_when_it_is_admitted(expected, size):
    assert draw(tiny_scorer(), replace(SAMPLING, batch_size=size))[0] == expected


def test_prompts_enter_while_other_rows_are_still_running(monkeypatch):
    admit, busy = Slots.admit, []
    monkeypatch.setattr(Slots, "admit", lambda self, *a: busy.append(self.poll()[1].any()) or admit(self, *a))
    progress = []
    sample(tiny_scorer(), PROMPTS, SAMPLING, on_progress=lambda *counts: progress.append(counts))
    assert sum(busy) >= 2
    assert progress == sorted(set(progress)) and progress[-1] == (11, 11)


def test_graphs_give_the_same_replies_and_follow_the_weights(expected, as_on_a_gpu):
    captures, scorer = as_on_a_gpu(), tiny_scorer()
    replies, reasons = draw(scorer)
    assert replies == expected
    assert "CUDA graphs" not in reasons and len(captures) > 1
    scorer.model.load_state_dict(tiny_model(seed=1).state_dict())
    assert draw(scorer, prompts=PROMPTS[:3])[0] == by_whole_passes(tiny_model(seed=1), PROMPTS[:3])


def nudge(model):
    """An update in place, as an optimiser makes it."""
    for weight, other in zip(model.parameters(), tiny_model(seed=1).parameters(), strict=True):
        weight.data.add_(other.data)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kept_graphs_follow_an_update_and_give_the_bytes_of_new_ones(precision, as_on_a_gpu, with_flash):
    with_flash()
    captures, scorer = as_on_a_gpu(), Scorer(tiny_model(), Compute("cpu", precision))
    sampling = replace(SAMPLING, series=Series())
    draw(scorer, replace(sampling, temperature=0.5), PROMPTS[:5])
    before = draw(scorer, sampling)[0]
    assert draw(scorer, sampling)[0] == before
    captures.clear()
    replies, reasons = draw(scorer, sampling)
    assert replies == before and not captures, reasons
    kept = set(sampling.series.buffers.graphs)
    nudge(scorer.model)
    after, reasons = draw(scorer, sampling)
    assert sampling.series.buffers.checked & kept and "CUDA graphs" not in reasons
    assert before != after == draw(scorer)[0]


def test_grpo_trains_to_the_same_bytes_whether_or_not_it_keeps_its_graphs(as_on_a_gpu, tmp_path):
    captures, parent, results = as_on_a_gpu(), save_tiny(tmp_path / "parent"), []
    stage = GrpoStage(kind="grpo", task="gcd", steps=3, lr=1e-2, max_new_tokens=12, group_size=2)
    prompts, rewards = [RewardedPrompt([0, 5], Exchange("", ""))], reply_by_reply(lambda _, text: len(text))
    for share in (0, 0.1):
        captures.clear()
        learner = Learner(parent, stage, Compute("cpu", "bf16"))
        objective = Grpo(learner, lambda _: (prompts, ""), stage, tiny_renderer(), (0,), rewards)
        objective.series.kept_share = share
        *_, log = train(learner, objective, stage, 4096, Checkpoints(tmp_path / "work", Ranks(), False, None))
        results.append((len(captures), log))
    (anew, expected), (kept, actual) = results
    assert (anew, kept) == (3, 1) and actual == expected and actual[0]["grad_norm"] > 0


def test_graphs_are_recorded_again_for_weights_that_have_moved(as_on_a_gpu):
    as_on_a_gpu()
    scorer, sampling = tiny_scorer(), replace(SAMPLING, series=Series())
    draw(scorer, sampling, PROMPTS[:3])
    scorer.model.load_state_dict(tiny_model(seed=1).state_dict(), assign=True)
    replies, reasons = draw(scorer, sampling, PROMPTS[:3])
    assert replies == by_whole_passes(tiny_model(seed=1), PROMPTS[:3]) and "CUDA graphs" not in reasons


def test_a_kept_graph_that_has_gone_stale_is_caught(as_on_a_gpu):
    as_on_a_gpu()
    scorer, sampling = tiny_scorer(), replace(SAMPLING, series=Series())
    for _ in range(2):
        draw(scorer, sampling, PROMPTS[:3])
    scorer.blocks[0].self_attn.scaling *= 2
    replies, reasons = draw(scorer, sampling, PROMPTS[:3])
    assert replies == draw(scorer, prompts=PROMPTS[:3])[0] and "differs" in reasons["CUDA graphs"]


@pytest.mark.parametrize(("share", "kept"), [(0.5, True), (0.01, False)])
def test_buffers_are_kept_only_within_their_share_of_the_card(as_on_a_gpu, monkeypatch, share, kept):
    as_on_a_gpu()
    monkeypatch.setattr("forklab.model.sampling.series.device_bytes", lambda scorer: 1e6)
    series = Series(kept_share=share)
    draw(tiny_scorer(), replace(SAMPLING, series=series), PROMPTS[:3])
    assert bool(series.buffers.size()) == bool(series.buffers.graphs) == kept


def shortfall(model, prompts, replies):
    """How far greedy tokens fall below the best of a plain pass, in standard deviations of the logits."""
    gaps = []
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :].detach()
        gaps.append((logits.amax(1) - logits[range(len(reply)), reply]).max() / logits.std())
    return max(gaps)


@pytest.mark.parametrize(
    ("family", "config"), [("gpt2", {}), ("mistral", {"sliding_window": 5, "num_key_value_heads": 1})]
)
@pytest.mark.parametrize("off_by", [0, 1])
def test_attention_by_length_is_used_only_if_it_reads_the_right_keys(
    family, config, off_by, as_on_a_gpu, with_flash
):
    as_on_a_gpu()
    with_flash(off_by=off_by)
    scorer = Scorer(tiny_model(family, **config), Compute("cpu", "bf16"))
    replies, reasons = draw(scorer, replace(SAMPLING, temperature=0))
    assert ("differed" in reasons.get("decoding by each row's length", "")) == bool(off_by)
    assert shortfall(tiny_model(family, **config), PROMPTS, replies) < 0.3 and "CUDA graphs" not in reasons


def test_one_compilation_serves_all_blocks_lengths_and_updates(as_on_a_gpu, with_flash, compilations):
    as_on_a_gpu()
    with_flash()
    scorer, plain = Scorer(tiny_model(), Compute("cpu", "bf16")), tiny_model()
    sampling = replace(SAMPLING, temperature=0, series=Series(compile=True))
    for _ in range(2):
        replies, reasons = draw(scorer, sampling, PROMPTS[:6])
        assert not reasons and shortfall(plain, PROMPTS[:6], replies) < 0.3
        nudge(scorer.model), nudge(plain)
    assert len(compilations) == 1
    assert not any("forward" in vars(module) for module in scorer.model.modules())


def test_compiled_code_reads_long_rows_of_prompts_too(expected, as_on_a_gpu, compilations, monkeypatch):
    as_on_a_gpu()
    for module in (slots, schedule):
        monkeypatch.setattr(module, "COMPILED_PROMPT_TOKENS", 50)
    series = Series(compile=True)
    assert draw(tiny_scorer(), replace(SAMPLING, series=series))[0] == expected
    assert series.compile_faults == {(1, 50): None, (32, 1): None} and len(compilations) == 2


@pytest.mark.parametrize(
    ("block", "reason"), [(lambda _, hidden, **kwargs: hidden, "differed"), (lambda: None, "TypeError")]
)
def test_bad_compiled_code_is_recorded_and_changes_no_reply(
    expected, as_on_a_gpu, monkeypatch, block, reason
):
    as_on_a_gpu()
    monkeypatch.setattr(compiled, "_compiled", lambda: block)
    monkeypatch.setattr(compiled, "use_own_code_cache", lambda: None)
    replies, reasons = draw(tiny_scorer(), replace(SAMPLING, series=Series(compile=True)))
    assert replies == expected and reason in reasons["compiled decoding"]


def test_only_a_long_series_is_compiled(as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    monkeypatch.setattr(compiled.Pass, "_fault", lambda *_: "it was tried")
    scorer = Scorer(tiny_model(), Compute("cpu", "bf16"))
    for series, reason in (
        (Series(), "too little"),
        (Series(10**5), "tried"),
        (Series(10**5, False), "false"),
    ):
        assert reason in draw(scorer, replace(SAMPLING, series=series), PROMPTS[:2])[1]["compiled decoding"]


def test_the_host_reads_once_in_several_steps(as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    poll, polls = Slots.poll, []
    monkeypatch.setattr(Slots, "poll", lambda self: polls.append(1) or poll(self))
    draw(tiny_scorer(), Sampling(41, ()), PROMPTS[:2])
    assert len(polls) == 2 + 40 // 4


def refuses(step):
    step().sum().item()
    raise RuntimeError("operation not permitted when stream is capturing")


def freezes_the_positions(step):
    slots, replay = step.__self__, capture(step)
    frozen = slots.counters[:, 1].clone()
    return lambda: (slots.counters[:, 1].copy_(frozen), replay())[1]


@pytest.mark.parametrize(("bad", "reason"), [(refuses, "not permitted"), (freezes_the_positions, "differs")])
def test_a_bad_graph_is_recorded_and_changes_no_reply(expected, as_on_a_gpu, bad, reason):
    captures = as_on_a_gpu(bad)
    replies, reasons = draw(tiny_scorer())
    assert replies == expected
    assert reason in reasons["CUDA graphs"] and len(captures) == 1


def test_a_model_that_reads_from_the_device_goes_without_graphs(as_on_a_gpu):
    config = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}}
    as_on_a_gpu()
    replies, reasons = draw(tiny_scorer(**config), prompts=PROMPTS[:3])
    assert replies == by_whole_passes(tiny_model(**config), PROMPTS[:3])
    assert "waits for the host" in reasons["CUDA graphs"]


def test_a_finished_row_does_not_run_past_the_context(as_on_a_gpu):
    as_on_a_gpu()
    prompts = [[30] * 254, [40] * 250]  # GPT-2 has no embedding for a position past 255.
    replies, _ = draw(tiny_scorer("gpt2"), Sampling(3, STOPS, 0.9), prompts)
    assert replies == by_whole_passes(tiny_model("gpt2"), prompts, 3)


@pytest.mark.parametrize("fast", [None, PLAIN])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_are_an_error(fast, temperature):
    scorer = tiny_scorer("gpt2", fast)
    scorer.model.transformer.wpe.weight.data[6] = torch.nan
    with pytest.raises(NodeError, match="not finite"):
        sample(scorer, [[30] * 3], Sampling(8, (), temperature))


@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_copies_of_the_weights_are_current_and_are_removed(family, precision, reorder, monkeypatch):
    monkeypatch.setattr(weights, "_FEWEST_WEIGHTS", 0 if reorder else 2**30)
    scorer = Scorer(tiny_model(family), Compute("cpu", precision))

    def logits(context):
        with torch.no_grad(), context:
            return scorer.head(filled_slots(scorer).step()[[0, 2]]).float()

    # An enclosing autocast would keep the casts of the weights before the update.
    with scorer.compute.autocast():
        before = logits(weights.decoding_weights(scorer, 8))
        for weight in scorer.model.parameters():
            weight.data.add_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
        after = logits(weights.decoding_weights(scorer, 8))
    assert not any("forward" in vars(module) for module in scorer.model.modules())
    plain = logits(scorer.compute.autocast())
    assert (after - plain).norm() <= (1e-5 if precision == "fp32" else 0.01) * plain.norm()
    assert (before - plain).norm() > 0.1 * plain.norm()


def test_a_wrong_reordered_product_is_recorded_and_not_used(expected, monkeypatch):
    monkeypatch.setattr(weights, "_FEWEST_WEIGHTS", 0)
    reorder = torch.ops.mkldnn._reorder_linear_weight
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", lambda w, rows: reorder(-w, rows))
    replies, reasons = draw(tiny_scorer())
    assert replies == expected and "reordered weights" in reasons


def test_deterministic_mode_is_as_it_was_after_sampling(expected):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert draw(tiny_scorer())[0] == expected
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
