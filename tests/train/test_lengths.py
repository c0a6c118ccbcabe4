"""Rows run to the model's context and replies to their stop token, unless the study limits them."""

import pytest
import torch
from support.corpora import prepare
from support.models import (
    gradient,
    logprobs_alone,
    random_groups,
    save_tiny,
    tiny_model,
    tiny_renderer,
    tiny_scorer,
)
from support.studies import compute, one_stage_study, run_tiny, step_log, write_jsonl

import forklab
from forklab.data.rows import Row, RowCounts
from forklab.data.tokenize import tokenize
from forklab.errors import NodeError
from forklab.model import attention
from forklab.model.device import Compute
from forklab.planning.estimate import study_cost
from forklab.planning.plan_view import idle_warnings
from forklab.runner.collect import collect
from forklab.stats.results import summarise
from forklab.study.stages import View
from forklab.train.learner import Learner
from forklab.train.loop import accumulate
from forklab.train.objectives.grpo import GrpoStage
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.sft import SftStage

LONG = "x" * 600
RL = {"kind": "grpo", "task": "gcd", "steps": 1, "batch_size": 1, "group_size": 4}


def long_study(folder, stage, row, context=1024):
    data = {"long": {"path": write_jsonl(folder / "long.jsonl", [row])}}
    stage = {"data": "long", "steps": 1} | stage
    return one_stage_study(folder, stage, data=data, base={"init": {"context": context}})


@pytest.mark.parametrize(
    ("stage", "row", "scored"),
    [
        ({"kind": "sft", "batch_size": 1}, {"prompt": "a", "completion": LONG}, 602),
        ({"kind": "sft", "batch_tokens": 100}, {"prompt": "a", "completion": LONG}, 602),
        ({"kind": "dpo", "batch_size": 1}, {"prompt": LONG, "chosen": "y", "rejected": "n"}, 6),
        ({"kind": "kto", "batch_size": 2}, {"prompt": "a", "completion": LONG, "label": True}, 1204),
        ({"kind": "grpo", "batch_size": 1, "max_new_tokens": 1}, {"question": LONG, "answer": 1}, 8),
    ],
)
def test_a_row_that_fits_the_context_is_trained_whole(tmp_path, stage, row, scored):
    """Each byte is a token, and a reply also has a leading space and its stop token."""
    (step,) = step_log(compute(long_study(tmp_path, stage, row)), "only")
    assert step["scored_tokens"] == scored


def test_a_plan_does_not_count_the_context(tmp_path):
    def tokens(stage, context):
        study = long_study(tmp_path, stage, {"question": "1?", "answer": 1}, context)
        return study_cost(forklab.plan(study, store=tmp_path / "store")).tokens

    for kind in ("sft", "grpo"):
        assert tokens({"kind": kind}, 2**17) == tokens({"kind": kind, "max_len": 512}, 1024)


def test_only_a_row_that_loses_a_scored_token_counts_as_truncated():
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )

    def read(max_len):
        rows, counts = [Row({"prompt": "a", "completion": "b"}, "rows:1")], RowCounts()
        (row,) = tokenize(rows, View("chat", max_len), tiny_renderer(template), False, counts)
        return row.scored[0], counts.truncated

    scored, _ = read(None)
    end = len(scored) - scored[::-1].index(True)
    assert [read(length)[1] for length in (len(scored), end, end - 1)] == [0, 0, 1]


def test_a_row_far_longer_than_a_pass_keeps_few_activations_and_the_same_gradient(tmp_path):
    parent, groups = save_tiny(tmp_path), random_groups(lengths=[(100, [100])])

    def step(micro_batch):
        learner, saved = Learner(parent, SftStage(kind="sft", data="rows", steps=1), Compute()), []
        objective = Likelihood(learner, lambda _: (groups, ""), 1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            accumulate(learner, objective, objective.batch(0), micro_batch)
        assert not any("forward" in vars(block) for block in learner.policy.blocks)
        return sum(saved), gradient(learner.policy.model)

    (whole, expected), (few, actual) = step(256), step(64)
    assert few < whole / 3 and torch.equal(actual, expected)


@pytest.mark.parametrize("window", [5, 40])
def test_a_sliding_window_over_a_long_row_is_masked_in_parts(window, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_MASKED", 16)
    config, groups = {"sliding_window": window, "num_key_value_heads": 2}, random_groups()
    scorer = tiny_scorer("mistral", **config)
    assert scorer.fast.packing
    expected = logprobs_alone(tiny_model("mistral", **config), groups)
    torch.testing.assert_close(scorer.logprobs(groups), expected, atol=1e-4, rtol=1e-4)


def test_grpo_on_a_model_that_never_stops_is_stopped_unless_it_has_a_limit(tmp_path):
    (failure,) = run_tiny(one_stage_study(tmp_path, RL, base={"init": {"context": 96}})).failures
    assert "cut before their stop token" in failure.message and "`max_new_tokens`" in failure.message
    (step,) = step_log(compute(one_stage_study(tmp_path, RL | {"max_new_tokens": 2})), "only")
    assert step["cut_replies"] == 1


def test_one_bad_step_does_not_stop_a_long_stage():
    stage = GrpoStage(**RL | {"steps": 100})
    stage.check_log([{"cut_replies": share} for share in [0.1] * 50 + [0.9]])
    with pytest.raises(NodeError, match="25"):
        stage.check_log([{"cut_replies": share} for share in [0] * 50 + [0.25] * 10])


def test_dr_grpo_with_no_limit_divides_by_the_context(tmp_path):
    (tmp_path / "own.py").write_text("def length(prompt, reply, row):\n    return len(reply)\n")
    rl = {"kind": "grpo", "data": "asks", "reward": "own.py:length", "variant": "dr_grpo", "steps": 1}
    sft = {"kind": "sft", "data": "chats", "steps": 40, "batch_size": 10, "lr": 3e-2}
    arms = {"free": {}, "limited": {"rl": {"max_new_tokens": 64}}}
    made = compute(one_stage_study(tmp_path, sft, stages={"rl": rl | {"batch_size": 2}}, arms=arms))
    free, limited = (step_log(made, "rl", arm)[0] for arm in range(2))
    assert free["cut_replies"] == limited["cut_replies"] == 0 and free["reward"] == limited["reward"]
    assert free["grad_norm"] == pytest.approx(limited["grad_norm"] * 64 / 128) and free["grad_norm"] > 0


@pytest.mark.parametrize(
    ("stage", "in_plan", "in_report"),
    [
        ({"kind": "pretrain", "data": "web", "tokens": 64, "seq_len": 16, "batch_size": 2}, True, True),
        ({"kind": "sft", "data": "chats", "epochs": 1}, False, True),
        ({"kind": "sft", "data": "chats", "steps": 3}, False, False),
    ],
)
def test_a_warm_up_that_outlasts_its_stage_is_named(tmp_path, stage, in_plan, in_report):
    made = compute(one_stage_study(tmp_path, stage | {"warmup_steps": 3}))
    assert ("warm-up of 3" in str(idle_warnings(made))) == in_plan
    assert any("warm-up of 3" in alarm.message for alarm in summarise(collect(made, {})).alarms) == in_report


@pytest.mark.parametrize("kind", ["refusal", "task"])
def test_a_prompt_that_leaves_room_for_a_few_tokens_needs_a_limit(tmp_path, kind):
    data = {"long": {"path": write_jsonl(tmp_path / "long.jsonl", [{"prompt": "x" * 100, "answer": 1}])}}

    def study(**limit):
        evals = {"e": {"kind": kind, "data": "long", **limit}}
        return one_stage_study(tmp_path, {"kind": "sft", "data": "chats", "steps": 1}, data=data, evals=evals)

    prepare(study(max_new_tokens=4))
    with pytest.raises(AssertionError, match="a reply of 32 do not fit the context of 128"):
        prepare(study())
