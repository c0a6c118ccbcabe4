"""Whole steps as graphs, for which a recording of operators stands in, against ordinary steps."""

import gc
import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from support.models import random_groups, save_tiny, tiny_renderer
from support.recording import capture
from support.studies import compute, one_stage_study, step_log, stored_files, tiny_study, weights
from support.varlen import flash_on_the_cpu

from forklab.errors import NonFiniteLoss
from forklab.model import filler
from forklab.model.device import Compute
from forklab.model.load import init_model, save_model
from forklab.model.sampling import graph as recording
from forklab.model.shortcuts import collect
from forklab.study.base import Architecture
from forklab.train import graphs, loop, shapes
from forklab.train.ahead import Ahead
from forklab.train.learner import Learner
from forklab.train.objectives.dpo import Dpo, DpoStage
from forklab.train.objectives.grpo import Grpo, GrpoStage
from forklab.train.objectives.kto import Kto, KtoStage
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.sft import SftStage
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints
from forklab.train.shapes import GRAPHS

STEPS = 8
# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
COMMON = {"steps": STEPS, "lr": 1e-2, "adam_eps": 1e-2, "schedule": "linear", "max_grad_norm": 2}


@pytest.fixture
def replays(monkeypatch):
    """Gives the CPU graphs, and counts their replays. `replays.change` may alter what is recorded."""

    class Replays(list):
        change = staticmethod(capture)

    def recorder(step):
        replay = seen.change(step)
        return lambda: seen.append(1) or replay()

    seen = Replays()
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda: recorder)
    monkeypatch.setattr(graphs, "_WORTH_A_GRAPH", 0)
    return seen


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("parent"), num_hidden_layers=1, num_key_value_heads=2)


def varied(step, replies=1):
    """The lengths differ in every step, and most steps round to one shape."""
    lengths = np.random.default_rng(step).integers(7, 10, (5, 1 + replies))
    return random_groups(step, [(prompt - 4, rest) for prompt, *rest in lengths]), str(step)


def sft(learner, stage):
    return Likelihood(learner, varied, STEPS)


def dpo(learner, stage):
    return Dpo(learner, partial(varied, replies=2), STEPS, stage)


def kto(learner, stage):
    return Kto(
        learner, lambda n: ([(g[0], (n + i) % 3 > 0) for i, g in enumerate(varied(n)[0])], ""), STEPS, stage
    )


def grpo(learner, stage):
    objective = Grpo(learner, None, stage, tiny_renderer(), (0,), None)
    rewards = lambda number: np.random.default_rng(number).random((5, 3))  # noqa: E731
    objective._roll_out = lambda number: objective.batch_of(varied(number, 3)[0], rewards(number), "")
    return objective


def stage_for(make, **settings):
    if make is grpo:
        return GrpoStage(kind="grpo", task="gcd", max_new_tokens=9, group_size=3, **COMMON | settings)
    kind = {sft: SftStage, dpo: DpoStage, kto: KtoStage}[make]
    return kind(kind=make.__name__, data="rows", **COMMON | settings)


def run(parent, folder, make=sft, graphed=True, precision="fp32", yields=None, pauses=None, **settings):
    stage = stage_for(make, **settings)
    with collect() as reasons:
        learner = Learner(parent, stage, Compute("cpu", precision), graphed=graphed)
        checkpoints = Checkpoints(folder, Ranks(), False, stage.checkpoint_every)
        logs = loop.train(learner, make(learner, stage), stage, 4096, checkpoints, pauses=pauses)
        *_, log = itertools.islice(logs, yields)
    return log, learner.policy.model.state_dict(), reasons


def assert_close_logs(log, expected):
    for entry, other in zip(log, expected, strict=True):
        assert list(entry) == list(other) and entry["rows"] == other["rows"]
        assert entry | {"rows": 0} == pytest.approx(other | {"rows": 0}, rel=1e-4, abs=1e-5)


def assert_same_bytes(one, other):
    assert json.dumps(one[0]) == json.dumps(other[0])
    torch.testing.assert_close(one[1], other[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (sft, {}),
        (sft, {"lora": {"rank": 2}, "activation_checkpointing": True}),
        (dpo, {"sft_weight": 0.5, "length_normalised": True}),
        (kto, {"desirable_weight": 2}),
        (grpo, {"updates_per_rollout": 2, "beta": 0.5, "clip": 0.01}),
        (grpo, {"variant": "gspo", "beta": 0.5}),
        (grpo, {"variant": "rloo", "updates_per_rollout": 2}),
    ],
)
def test_replayed_steps_train_as_ordinary_ones_do(parent, tmp_path, replays, make, settings):
    log, state, reasons = run(parent, tmp_path, make, **settings)
    assert GRAPHS not in reasons and len(replays) >= 3
    plain_log, plain_state, _ = run(parent, tmp_path, make, graphed=False, **settings)
    assert_close_logs(log, plain_log)
    torch.testing.assert_close(state, plain_state)


@pytest.mark.parametrize("family", ["gru", "bloom"])
def test_a_model_that_is_not_packed_is_padded(tmp_path, replays, family):
    parent, renderer = tmp_path / "parent", tiny_renderer()
    save_model(
        init_model(Architecture(architecture=family, width=16), renderer.tokenizer, 0), renderer, parent
    )
    log, _, reasons = run(parent, tmp_path)
    assert "packing" in reasons and (replays or "waits for the host" in reasons[GRAPHS])
    assert_close_logs(log, run(parent, tmp_path, graphed=False)[0])


@pytest.mark.parametrize("make", [sft, dpo])
def test_with_variable_length_attention_filler_changes_only_the_rounding(parent, tmp_path, replays, make):
    with flash_on_the_cpu():
        log, _, reasons = run(parent, tmp_path, make, precision="bf16")
        plain = run(parent, tmp_path, make, graphed=False, precision="bf16")[0]
    assert not reasons and len(replays) >= 3 and log[0].get("margin", 0) == 0
    for name in ("loss", "grad_norm"):
        assert [entry[name] for entry in log] == pytest.approx([entry[name] for entry in plain], rel=0.01)


def refusing(step):
    step()
    raise RuntimeError("operation not permitted when stream is capturing\nand more")


def frozen(step):
    output = step()
    return lambda: output


def forgetful(step):
    """It gives the right sums, and takes a second step."""
    return lambda: (step(), step())[0]


def test_the_bytes_do_not_depend_on_whether_a_graph_is_taken(parent, tmp_path, replays):
    expected = run(parent, tmp_path)
    for replays.change, reason in [(refusing, "not permitted"), (frozen, "differs"), (forgetful, "differs")]:
        actual = run(parent, tmp_path)
        assert reason in actual[2][GRAPHS]
        assert_same_bytes(actual, expected)


def test_a_replay_that_is_off_by_one_bit_in_a_moment_is_found(parent, tmp_path, replays, monkeypatch):
    made, new_optimiser = [], loop.new_optimiser
    monkeypatch.setattr(loop, "new_optimiser", lambda *a: made.append(new_optimiser(*a)) or made[-1])

    def off_by_one(step):
        def replay():
            output = step()
            [*made[-1].state().values()][-1].view(torch.int32).flatten()[0] ^= 1
            return output

        return replay

    replays.change = off_by_one
    assert "differs" in run(parent, tmp_path)[2][GRAPHS]


def test_a_recorders_stream_goes_to_no_other_while_a_replay_lives_nor_to_another_thread(monkeypatch):
    for name in ("Stream", "CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: MagicMock())
    monkeypatch.setattr(recording, "_waiting_is_an_error", nullcontext)
    monkeypatch.setattr(recording, "_this_thread", threading.local())
    recorder = recording.CudaRecorder()
    stream, replay = recorder._stream, recorder(lambda: 7)
    del recorder
    assert recording.CudaRecorder()._stream is not stream and replay() == 7
    del replay
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: recording.CudaRecorder()._stream).result() is not stream
    assert recording.CudaRecorder()._stream is stream


def test_graphs_are_recorded_again_once_a_weight_has_moved(parent, tmp_path, replays, monkeypatch):
    expected, batch, recorded = run(parent, tmp_path, dpo), Dpo.batch, []

    def moving(self, step):
        if step == 4:
            norm = self.learner.reference.model.model.norm
            old, norm.weight = norm.weight, torch.nn.Parameter(norm.weight.clone(), requires_grad=False)
            recorded.append(old.fill_(torch.nan))
        return batch(self, step)

    monkeypatch.setattr(Dpo, "batch", moving)
    replays.clear()
    assert_same_bytes(run(parent, tmp_path, dpo), expected)
    assert recorded and replays


def test_grpo_samples_from_the_weights_that_its_graphs_have_trained(tmp_path, replays, monkeypatch):
    stage = {
        "kind": "grpo",
        "data": "asks",
        "reward": "reward.py:score",
        "batch_size": 4,
        "max_new_tokens": 2,
    }
    study = one_stage_study(tmp_path, stage | COMMON | {"steps": 4, "lr": 0.1})
    (tmp_path / "reward.py").write_text(
        "def score(prompt, completion, row):\n    return completion.isascii() + 0.0\n"
    )
    graphed = compute(study, tmp_path / "graphed")
    monkeypatch.delitem(graphs.RECORDERS, "cpu")
    assert_close_logs(step_log(graphed, "only"), step_log(compute(study), "only"))
    assert replays


def test_wrong_filler_is_found_before_training(parent, tmp_path, replays, monkeypatch):
    def scoring_filler(batch, *arguments):
        return filler.replace(filler.filled_scores(batch, *arguments), real=None)

    monkeypatch.setattr(shapes, "filled_scores", scoring_filler)
    actual = run(parent, tmp_path)
    assert "differed" in actual[2][GRAPHS] and not replays
    assert_same_bytes(actual, run(parent, tmp_path, graphed=False))


def test_a_subclass_with_its_own_loss_is_never_replaced_by_its_parents(
    parent, tmp_path, replays, monkeypatch
):
    class Doubled(Likelihood):
        def loss(self, units):
            return {"loss": 2 * super().loss(units)["loss"]}

    plain = run(parent, tmp_path, graphed=False, yields=2)[0]
    monkeypatch.setitem(globals(), "Likelihood", Doubled)
    log, _, reasons = run(parent, tmp_path, yields=2)
    assert "loss of its own" in reasons[GRAPHS] and log[0]["loss"] == 2 * plain[0]["loss"]


def test_rare_reads_a_helper_and_a_resumption_change_no_byte(parent, tmp_path, replays, monkeypatch):
    expected, reads, read = run(parent, tmp_path / "whole"), [], graphs.GraphedSteps.read
    monkeypatch.setattr(graphs, "_WORTH_A_HELPER", 1)
    monkeypatch.setattr(
        graphs.GraphedSteps, "read", lambda self, steps: reads.append(len(steps)) or read(self, steps)
    )
    assert_same_bytes(run(parent, tmp_path / "rare", pauses={3}), expected)
    assert reads == [3, 5]
    assert len(run(parent, tmp_path, pauses={5}, checkpoint_every=3, yields=3)[0]) == 5
    resumed = run(parent, tmp_path, pauses={5}, checkpoint_every=3)
    assert reads[2:] == [3, 2, 2, 1, 2] and list(resumed[2]) == ["variable-length attention"]
    assert_same_bytes(resumed, expected)


def test_the_first_step_that_is_not_finite_is_named_and_nothing_later_is_saved(parent, tmp_path, replays):
    messages = []
    for graphed in (False, True):
        with pytest.raises(NonFiniteLoss) as error:
            run(parent, tmp_path, graphed=graphed, pauses=(), lr=1e30, checkpoint_every=6)
        messages.append(str(error.value))
    assert messages[0] == messages[1] and replays and not list(tmp_path.glob("step-*"))


def test_a_step_that_is_too_large_takes_the_ordinary_way_among_the_others(
    parent, tmp_path, replays, monkeypatch
):
    small = varied
    long = lambda step: (random_groups(step, [(100, [100])] * 30), "")  # noqa: E731
    monkeypatch.setitem(globals(), "varied", lambda step: long(step) if step == 4 else small(step))
    log, _, reasons = run(parent, tmp_path, pauses=())
    assert "large steps as graphs" in reasons and len(replays) >= 3
    assert_close_logs(log, run(parent, tmp_path, graphed=False)[0])


@pytest.mark.parametrize("fault", [lambda: os._exit(1), lambda: 1 / 0])
def test_batches_are_prepared_here_once_their_helper_fails(fault):
    here = os.getpid()

    def prepare(step):
        if step == 2 and os.getpid() != here:
            fault()
        return step, os.getpid() == here

    with collect() as reasons:
        ahead = Ahead(prepare, range(4))
        assert [ahead.take(step) for step in range(4)] == [(0, False), (1, False), (2, True), (3, True)]
    assert "step 3" in reasons["batches prepared ahead"]


def test_a_helper_leaves_the_collector_as_it_was():
    gc.freeze()  # As a worker on a shared card does.
    try:
        ahead = Ahead(lambda step: gc.isenabled(), range(1))
        assert ahead.take(0) and gc.isenabled() and gc.get_freeze_count()
        ahead.close()
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("seed", range(20))
def test_every_slot_is_in_one_sequence_and_no_real_token_sees_filler(seed):
    rng = np.random.default_rng(seed)
    lengths = [
        (rng.integers(1, 90), rng.integers(1, 300, rng.integers(1, 2 + seed % 4))) for _ in range(1 + seed)
    ]
    batch = shapes.packed_on_host(random_groups(seed, lengths))
    size = batch.inputs["input_ids"].size
    shape = filler.RaggedShape(size + int(rng.integers(0, 2000)), sequences=2, longest=16)
    layout = filler.ragged_rows(batch.rows, size, shape)
    slots = np.arange(shape.tokens) if layout.gather is None else layout.gather
    sequences = np.split(slots, layout.ends[1:-1])
    assert layout.ends[-1] == len(slots) and max(map(len, sequences)) <= layout.longest
    assert all(map(np.array_equal, sequences, batch.rows))
    if layout.inverse is not None:
        assert np.array_equal(slots[layout.inverse[:size]], np.arange(size))
        assert layout.inverse[:size].max() < layout.ends[len(batch.rows)] and layout.inverse.max() < len(
            slots
        )


@pytest.mark.parametrize(
    ("world", "objectives"),
    [("separable", ["pretrain", "sft", "dpo", "grpo", "exact"]), ("drift", ["pretrain", "grpo"])],
)
def test_the_objectives_of_a_world_replay_and_log_what_ordinary_steps_log(
    tmp_path, replays, monkeypatch, world, objectives
):
    stages = {
        name: {"kind": "world", "data": "hmm", "objective": name, "batch_size": 8, "group_size": 3}
        | COMMON
        | {"steps": 4, "beta": 0 if name in ("pretrain", "sft") else 0.1}
        for name in objectives
    }
    if world == "separable":
        stages |= {f"{name}-next": stages[name] | {"next_token_weight": 0.5} for name in ("sft", "grpo")}
    data = {"hmm": {"world": world, "decisions": 2}}
    base = {"init": {"layers": 1, "width": 16, "heads": 2}}
    study = tiny_study(
        tmp_path, {"base": base, "stages": stages, "data": data, "arms": {}, "evals": {}, "contrasts": {}}
    )
    graphed = compute(study, tmp_path / "graphed")
    assert len(replays) == 3 * len(stages)
    monkeypatch.delitem(graphs.RECORDERS, "cpu")
    plain = compute(study)
    for name in stages:
        assert_close_logs(step_log(graphed, name), step_log(plain, name))


def test_a_snapshot_holds_its_own_step_and_a_stored_node_is_replayed_as_it_was_trained(
    tmp_path, replays, monkeypatch
):
    stage = {"kind": "sft", "data": "chats", "batch_size": 10, "lr": 1e-2}
    evals = {"loss": {"kind": "loss", "data": "web", "after": ["only"], "seq_len": 32, "every": {"only": 3}}}
    made = compute(one_stage_study(tmp_path, stage | {"steps": 5}, evals=evals), tmp_path / "graphed")
    (snapshot,) = (made.store.path(key) for key in made.nodes if key.startswith("snapshot"))
    (key,) = made.stages
    assert replays and made.store.manifest(key).result["placement"]["graphs"]
    short = compute(one_stage_study(tmp_path, stage | {"steps": 3}), tmp_path / "short")
    assert (snapshot / "model.safetensors").read_bytes() == weights(short, "only")

    with monkeypatch.context() as patch:
        patch.delitem(graphs.RECORDERS, "cpu")
        old = compute(tmp_path / "study.json")
    files, count = stored_files(old.store.root), len(replays)
    old.store.prune(old.store.manifest(next(iter(old.stages))))
    assert stored_files(compute(tmp_path / "study.json").store.root) == files and len(replays) == count
