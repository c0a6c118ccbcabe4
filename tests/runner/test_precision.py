"""bf16 is used only where it is sound, and fused attention only where its gradient is right."""

from dataclasses import replace

import pytest
from support.models import (
    assert_same_direction,
    gradient,
    logprobs_alone,
    random_groups,
    tiny_model,
    tiny_renderer,
)
from support.studies import compute, one_stage_study, run_tiny, step_log, tiny_study

from forklab.model.device import Compute
from forklab.model.load import load_model, save_model
from forklab.nodes import placement
from forklab.train.learner import Learner
from forklab.train.objectives.sft import SftStage

SFT = {"kind": "sft", "data": "chats", "steps": 1}


@pytest.fixture(autouse=True)
def fast_bf16(monkeypatch):
    monkeypatch.setattr("forklab.model.device.has_fast_bf16", lambda device: True)


def save_base(folder, key_bias=0.0):
    """A large bias on the keys cancels in the softmax, but not its rounding. The small Pythias have one."""
    model = tiny_model(
        "llama", attention_bias=True, rope_parameters={"rope_type": "default", "rope_theta": 1e30}
    )
    for block in model.model.layers:
        block.self_attn.k_proj.bias.data.view(4, 2, 4)[:, :, 2:] = key_bias  # The parts that do not rotate.
    save_model(model, tiny_renderer(), folder)
    return str(folder)


def precisions(results):
    return {run.training.placement["precision"] for run in results.design.runs}


def kinds(results):
    return [alarm.kind for alarm in results.alarms]


def test_auto_uses_bf16_for_a_sound_model_and_says_so(tmp_path):
    results = run_tiny(one_stage_study(tmp_path, SFT, base=save_base(tmp_path / "m"), precision="auto"))
    assert precisions(results) == {"bf16"}
    assert "unsound_precision" not in kinds(results)
    assert "bf16, which agrees with fp32" in (tmp_path / "out/report.html").read_text()


def test_one_unsound_base_puts_every_arm_and_seed_in_fp32(tmp_path):
    arms = {"sound": {}, "unsound": {"base": save_base(tmp_path / "bad", 1e4)}}
    sections = {"stages": {"only": SFT}, "arms": arms, "evals": {}, "contrasts": {}}
    study = tiny_study(tmp_path, sections, base=save_base(tmp_path / "m"), precision="auto", seeds=[0, 1])
    results = run_tiny(study)
    assert precisions(results) == {"fp32"}
    assert [check.sound for check in results.design.precision_checks] == [True, False]
    assert "unsound_precision" not in kinds(results)


def test_an_explicit_bf16_that_fails_the_check_raises_an_alarm(tmp_path):
    results = run_tiny(one_stage_study(tmp_path, SFT, base=save_base(tmp_path / "m", 1e4), precision="bf16"))
    assert precisions(results) == {"bf16"}
    assert "unsound_precision" in kinds(results)


def test_a_stored_node_that_was_trained_in_unsound_bf16_raises_an_alarm(tmp_path, monkeypatch):
    study = one_stage_study(tmp_path, SFT, base=save_base(tmp_path / "m", 1e4), precision="auto")
    with monkeypatch.context() as unchecked:
        unchecked.setattr("forklab.planning.plan.add_precision_checks", lambda *_: None)
        compute(study)
    results = run_tiny(study)
    assert [node.cached for node in results.nodes] == [True]
    assert "unsound_precision" in kinds(results)


def test_a_study_with_no_rows_is_checked_on_the_models_own_text(tmp_path):
    stage = {"kind": "grpo", "task": "gcd", "steps": 1, "batch_size": 1, "max_new_tokens": 2}
    results = run_tiny(
        one_stage_study(tmp_path, stage, base=save_base(tmp_path / "m", 1e4), precision="auto")
    )
    assert precisions(results) == {"fp32"}


@pytest.mark.parametrize("key_bias", [0, 1e4])
def test_the_gradient_is_that_of_float64_however_large_the_attention_scores(tmp_path, key_bias):
    folder, groups = save_base(tmp_path, key_bias), random_groups()
    exact = load_model(folder).double()
    logprobs_alone(exact, groups).sum().backward()
    learner = Learner(folder, SftStage(**SFT), Compute())
    learner.backward(lambda: {"loss": learner.policy.logprobs(groups).sum()}, 1, True)
    assert learner.plain_attention == bool(key_bias)
    assert_same_direction(gradient(learner.policy.model).double(), gradient(exact), tolerance=0.02)


def test_a_setting_that_the_user_changed_wins_over_a_failed_attempt():
    attempt = placement.Placement("cpu", "bf16", 4, 2, 512, sharded=False, compiled=False)
    now = replace(attempt, threads=1, micro_batch=1024, sharded=True)
    assert placement._repeat(attempt, now, SftStage(**SFT)) == attempt
    assert placement._repeat(attempt, now, SftStage(**SFT, parallel="fsdp")) == now
    changed = placement._repeat(attempt, now, SftStage(**SFT, micro_batch_tokens=64, compile=True))
    assert changed == replace(attempt, micro_batch=64, compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"), [("EleutherAI/pythia-14m", "fp32"), ("HuggingFaceTB/SmolLM2-135M", "bf16")]
)
def test_real_models_under_auto(tmp_path, shared_data, model, expected):
    def first_step(precision):
        stage = {"kind": "pretrain", "data": "web", "steps": 1, "seq_len": 128, "batch_size": 2}
        data = {"web": {"path": str(shared_data / "c4_demo.jsonl")}}
        made = compute(one_stage_study(tmp_path, stage, base=model, precision=precision, data=data))
        (key,) = made.stages
        return step_log(made, "only")[0], made.store.find(key).result["placement"]["precision"]

    (auto, used), (exact, _) = first_step("auto"), first_step("fp32")
    assert used == expected
    for name in ("loss", "grad_norm"):
        assert auto[name] == pytest.approx(exact[name], rel=0.02)
