import math

import numpy as np
import pytest
from support.models import random_groups, save_tiny, tiny_renderer
from support.studies import compute, one_stage_study, step_log, weights

import forklab
from forklab.errors import InputError
from forklab.evals.judges.base import Exchange
from forklab.model.device import Compute
from forklab.planning.plan_view import idle_warnings
from forklab.text.examples import reply_example
from forklab.train.learner import Learner
from forklab.train.loop import train
from forklab.train.objectives.dpo import Dpo, DpoStage
from forklab.train.objectives.grpo import Grpo, GrpoStage
from forklab.train.objectives.kto import Kto, KtoStage
from forklab.train.objectives.rewards import RewardedPrompt, reply_by_reply
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints

PAIRS = random_groups(lengths=[(4, [2, 5]), (3, [4, 3])])


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("parent"))


def fit(learner, objective, stage, folder):
    *_, log = train(learner, objective, stage, 4096, Checkpoints(folder, Ranks(), False, None))
    return log


@pytest.mark.parametrize(
    "settings",
    [{"loss_type": "ipo"}, {"loss_type": "simpo"}, {"loss_type": "sigmoid_norm"}, {"sft_weight": 1}],
)
def test_each_preference_loss_teaches_the_preference(parent, tmp_path, settings):
    stage = DpoStage(kind="dpo", data="rows", steps=6, lr=3e-3, **settings)
    learner = Learner(parent, stage, Compute())
    before = learner.policy.example_logprobs(PAIRS)
    log = fit(learner, Dpo(learner, lambda _: (PAIRS, ""), 6, stage), stage, tmp_path)
    gain = learner.policy.example_logprobs(PAIRS) - before
    assert (gain[0::2] > 1).all() and (gain[1::2] < -1).all() and log[-1]["loss"] < log[0]["loss"]


def test_kto_raises_desirable_replies_and_lowers_the_others(parent, tmp_path):
    stage = KtoStage(kind="kto", data="rows", steps=6, lr=3e-3)
    learner, replies = Learner(parent, stage, Compute()), [(pair[n], not n) for pair in PAIRS for n in (0, 1)]
    before = learner.policy.example_logprobs(PAIRS)
    log = fit(learner, Kto(learner, lambda _: (replies, ""), 6, stage), stage, tmp_path)
    gain = learner.policy.example_logprobs(PAIRS) - before
    assert (gain[0::2] > 1).all() and (gain[1::2] < -1).all()
    assert (log[0]["loss"], log[0]["kl"], log[0]["desirable"]) == (0.5, 0, 0.5)


def test_kto_cuts_an_exchanged_reply_to_the_context_and_never_gives_a_lone_row_its_own(parent, monkeypatch):
    stage = KtoStage(kind="kto", data="rows", steps=2)
    learner, read = Learner(parent, stage, Compute()), []
    long_reply, long_prompt = reply_example([5], [6] * 100), reply_example([7] * 250, [8])
    steps = [[(long_prompt, True), (long_reply, False)], [(long_prompt, True)]]
    score = learner.reference.example_logprobs
    monkeypatch.setattr(learner.reference, "example_logprobs", lambda part: read.extend(part) or score(part))
    Kto(learner, lambda step: (steps[step], ""), 2, stage).batch(1)
    assert [example.labels.tolist() for (example,) in read] == [[6] * 6]


@pytest.mark.parametrize(
    "settings",
    [
        {"variant": "rloo"},
        {"variant": "gspo", "updates_per_rollout": 2},
        {"epsilon_high": 0.28, "updates_per_rollout": 2},
    ],
)
def test_each_policy_gradient_raises_the_reward(parent, tmp_path, settings):
    stage = GrpoStage(kind="grpo", task="gcd", steps=26, lr=1e-2, max_new_tokens=2, **settings)
    learner = Learner(parent, stage, Compute())
    prompts = [RewardedPrompt([0, 5 + n], Exchange("", "")) for n in range(4)]
    rewards = reply_by_reply(lambda _, text: float(text[:1].islower()))
    log = fit(
        learner,
        Grpo(learner, lambda _: (prompts, ""), stage, tiny_renderer(), (0,), rewards),
        stage,
        tmp_path,
    )
    assert log[0]["reward"] < 0.4 and np.mean([entry["reward"] for entry in log[-4:]]) > 0.8
    clipped = [entry["clipped"] for entry in log]
    assert not any(clipped[:: stage.updates_per_rollout]) and any(clipped) == (stage.updates_per_rollout > 1)


def test_an_arm_switches_the_loss_or_the_optimiser_with_one_line(tmp_path):
    stage = {"kind": "dpo", "data": "pairs", "steps": 2, "batch_size": 2, "lr": 1e-2}
    lines = [{}, {"loss_type": "ipo"}, {"loss_type": "simpo"}, {"optim": "muon"}, stage | {"kind": "kto"}]
    made = compute(one_stage_study(tmp_path, stage, arms={f"a{n}": {"only": x} for n, x in enumerate(lines)}))
    assert len({weights(made, "only", arm) for arm in range(5)}) == 5
    first = [step_log(made, "only", arm)[0] for arm in range(5)]
    assert [first[arm]["loss"] for arm in (0, 1, 3, 4)] == pytest.approx([math.log(2), 25, math.log(2), 0.5])
    assert len({entry["rows"] for entry in first[:4]}) == 1
    assert [arm.stages["only"].stage.flops_per_token(1) for arm in made.arms] == [8, 8, 6, 8, 12]


RL, DPO = {"kind": "grpo", "task": "gcd", "steps": 4}, {"kind": "dpo", "data": "pairs", "steps": 1}


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        (RL | {"epsilon_high": 0.3}, "`epsilon_high` can have no effect"),
        (RL | {"clip": 0.1, "updates_per_rollout": 2, "steps": 1}, "`clip` can have no effect"),
        (RL | {"variant": "gspo"}, "updates_per_rollout"),
        (
            RL | {"variant": "rloo", "importance_sampling_level": "token", "updates_per_rollout": 2},
            "own ratio",
        ),
        (RL | {"variant": "gspo", "epsilon_high": 0.3, "updates_per_rollout": 2}, None),
        (RL | {"variant": "rloo"}, None),
        (DPO | {"simpo_gamma": 1}, "`simpo_gamma`"),
        (DPO | {"loss_type": "ipo", "length_normalised": False}, "always per token"),
        (DPO | {"muon_momentum": 0.9}, "`muon_momentum`"),
        (DPO | {"optim": "muon", "train": "head"}, "AdamW trains the head"),
        (DPO | {"loss_type": "simpo", "simpo_gamma": 1, "optim": "muon", "muon_momentum": 0.9}, None),
    ],
)
def test_the_plan_says_when_a_setting_can_have_no_effect(tmp_path, stage, words):
    warnings = idle_warnings(forklab.plan(one_stage_study(tmp_path, stage), store=tmp_path / "store"))
    assert [words in warning.plain for warning in warnings] == [True] * bool(words)


def test_trls_epsilon_is_not_mistaken_for_the_upper_limit(tmp_path):
    with pytest.raises(InputError, match="'epsilon' is called 'clip'"):
        forklab.plan(one_stage_study(tmp_path, RL | {"epsilon": 0.1}), store=tmp_path / "store")
