import math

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
    tiny_renderer,
)

from forklab.errors import NodeError, NonFiniteLoss
from forklab.evals.judges.base import Exchange
from forklab.model.device import Compute
from forklab.model.load import load_model
from forklab.model.sample import Sampling, sample
from forklab.study.code import Code
from forklab.study.tasks import GcdTask
from forklab.text.examples import reply_example
from forklab.train.learner import Learner
from forklab.train.loop import accumulate, train
from forklab.train.objectives.grpo import Grpo, GrpoStage, advantages
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.rewards import RewardedPrompt, group_rewards, reply_by_reply, task_prompts
from forklab.train.objectives.sft import SftStage
from forklab.train.optimiser import learning_rate
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints

UNEVEN = random_groups(lengths=[(4, [2]), (4, [50])])


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("parent"))


def sft(**settings):
    return SftStage(**{"kind": "sft", "data": "rows", "steps": 1} | settings)


def grpo(**settings):
    return GrpoStage(**{"kind": "grpo", "task": "gcd", "steps": 1, "max_new_tokens": 3} | settings)


def fit(learner, objective, stage, folder):
    *_, log = train(learner, objective, stage, 4096, Checkpoints(folder, Ranks(), False, None))
    return log


@pytest.mark.parametrize("micro_batch", [1, 4096])
@pytest.mark.parametrize("recomputed", [False, True])
def test_every_token_weighs_the_same_however_the_batch_is_split(parent, micro_batch, recomputed):
    learner, plain = Learner(parent, sft(activation_checkpointing=recomputed), Compute()), tiny_model()
    objective = Likelihood(learner, lambda _: (UNEVEN, ""), 1)
    entry, expected = (
        accumulate(learner, objective, objective.batch(0), micro_batch),
        -logprobs_alone(plain, UNEVEN).mean(),
    )
    expected.backward()
    assert entry["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_direction(gradient(learner.policy.model), gradient(plain))


def test_the_backward_pass_alone_is_strictly_deterministic(parent):
    learner, lenient = Learner(parent, sft(), Compute()), torch.is_deterministic_algorithms_warn_only_enabled
    seen = []
    learner.policy.model.model.norm.weight.register_hook(lambda _: seen.append(lenient()))
    objective = Likelihood(learner, lambda _: (UNEVEN, ""), 1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # as on a GPU
    try:
        accumulate(learner, objective, objective.batch(0), 4096)
        assert seen == [False] and lenient()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_short_last_batch_is_divided_by_its_own_size(parent, tmp_path):
    stage = sft(lr=0)
    learner = Learner(parent, stage, Compute())
    log = fit(
        learner, Likelihood(learner, lambda step: (UNEVEN[:1] * (2, 2, 1)[step], ""), 3), stage, tmp_path
    )
    for name in ("loss", "grad_norm"):
        assert [entry[name] for entry in log] == pytest.approx([log[0][name]] * 3, rel=1e-5)


def test_steps_equal_torchs_adamw_with_clipping_and_no_decay_on_gains(parent, tmp_path):
    stage, plain = sft(lr=1e-2, weight_decay=0.5, max_grad_norm=0.3, adam_eps=1e-3), tiny_model()
    learner = Learner(parent, stage, Compute())
    fit(learner, Likelihood(learner, lambda _: (UNEVEN, ""), 3), stage, tmp_path)
    groups = [{"params": [w], "weight_decay": 0.5 * (w.ndim > 1)} for w in plain.parameters()]
    adam = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    for _ in range(3):
        adam.zero_grad()
        (-logprobs_alone(plain, UNEVEN).mean()).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        adam.step()
    torch.testing.assert_close(learner.policy.model.state_dict(), plain.state_dict())


def test_schedules():
    def rates(**settings):
        return [learning_rate(sft(lr=1, **settings), step, 6) for step in range(6)]

    assert rates(warmup_steps=2, schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(schedule="linear", decay_share=0.5, final_lr_share=0.4) == pytest.approx(
        [1, 1, 1, 1, 0.8, 0.6]
    )
    assert rates(schedule="cosine") == pytest.approx(
        [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    )


def test_a_non_finite_loss_stops_before_the_update(parent, tmp_path):
    stage = sft(lr=1e30, max_grad_norm=None)
    learner = Learner(parent, stage, Compute())
    with pytest.raises(NonFiniteLoss, match="Lower lr"):
        fit(learner, Likelihood(learner, lambda _: (UNEVEN, ""), 9), stage, tmp_path)


def test_small_updates_to_a_bf16_checkpoint_survive(tmp_path):
    tiny_model().to(torch.bfloat16).save_pretrained(tmp_path / "half")
    stage = sft(lr=1e-6)
    learner = Learner(tmp_path / "half", stage, Compute("cpu", "bf16"))
    fit(learner, Likelihood(learner, lambda _: (UNEVEN[:1], ""), 20), stage, tmp_path)
    learner.save(tiny_renderer(), tmp_path / "next")
    before, after = (load_model(tmp_path / name).lm_head.weight for name in ("half", "next"))
    assert after.dtype == torch.float32 and (before != after).float().mean() > 0.9


@pytest.mark.parametrize("settings", [{}, {"train": "head"}, {"lora": {"rank": 2}}])
@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_gives_the_trained_logits(tmp_path, tied, settings):
    stage = sft(lr=1e-2, **settings)
    learner = Learner(save_tiny(tmp_path / "parent", tied=tied), stage, Compute())
    fit(learner, Likelihood(learner, lambda _: (UNEVEN, ""), 2), stage, tmp_path)
    learner.save(tiny_renderer(), tmp_path / "saved")
    before, after = load_model(tmp_path / "parent"), load_model(tmp_path / "saved")
    torch.testing.assert_close(
        logprobs_alone(after, UNEVEN), learner.policy.logprobs(UNEVEN), atol=1e-4, rtol=0
    )
    assert (after.lm_head.weight is after.model.embed_tokens.weight) == (tied and "train" not in settings)
    changes = {name: weight - before.state_dict()[name] for name, weight in after.state_dict().items()}
    changed = {name for name, change in changes.items() if change.any()}
    if "train" in settings:
        assert changed == {"lm_head.weight"}
    if "lora" in settings:
        assert {int(torch.linalg.matrix_rank(changes[name], atol=1e-5)) for name in changed} == {2}


def test_replies_end_at_an_end_of_turn_token_that_is_not_eos(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    renderer, stage = tiny_renderer(template, ["<|end|>"]), sft(lr=1e-2)
    chats = [[{"role": "user", "content": word}] for word in "abcd"]
    rows = [renderer.reply(chat, "blue" * n) for n, chat in enumerate(chats, start=1)]
    groups = [[reply_example(row.tokens[:2], row.tokens[2:])] for row in rows]
    learner = Learner(save_tiny(tmp_path / "parent", renderer=renderer), stage, Compute())
    fit(learner, Likelihood(learner, lambda _: (groups, ""), 40), stage, tmp_path)
    learner.save(renderer, tmp_path / "saved")
    for row in rows:  # as any user of transformers would sample it
        output = load_model(tmp_path / "saved").generate(torch.tensor([row.tokens[:2]]), max_new_tokens=30)[0]
        assert output[-1] == renderer.stop != renderer.tokenizer.eos_token_id


def grpo_with(reward, learner, stage, count=2):
    prompts = [RewardedPrompt([0, 5 + n], Exchange("", "")) for n in range(count)]
    rewards = reply_by_reply(lambda _, text: reward(text))
    return Grpo(learner, lambda _: (prompts, ""), stage, tiny_renderer(), (0,), rewards)


def test_grpo_raises_the_reward(parent, tmp_path):
    stage = grpo(steps=25, lr=1e-2, max_new_tokens=2)
    learner = Learner(parent, stage, Compute())
    objective = grpo_with(lambda text: float(text[:1].islower()), learner, stage, 4)
    log = fit(learner, objective, stage, tmp_path)
    assert log[0]["reward"] < 0.4 and np.mean([entry["reward"] for entry in log[-3:]]) > 0.8


def test_the_ratio_is_one_and_the_kl_zero_at_first_whatever_the_dropout_and_temperature(tmp_path):
    stage = grpo(temperature=0.6)
    learner = Learner(save_tiny(tmp_path, attention_dropout=0.5), stage, Compute())
    objective = grpo_with(len, learner, stage)
    batch = objective.batch(0)
    assert accumulate(learner, objective, batch, 4096)["kl"] == 0
    # That the sampler follows this same tempered law is tested with the sampler.
    torch.testing.assert_close(
        batch.units[0].data.kept["old"], logprobs_alone(tiny_model(), [batch.units[0].group], 0.6)
    )
    assert (
        sample(learner.sampler(), [[0, 5]], Sampling(3, ()))[0]
        == sample(learner.reference, [[0, 5]], Sampling(3, ()))[0]
    )


@pytest.mark.parametrize("variant", ["grpo", "dr_grpo"])
def test_a_constant_reward_gives_exactly_zero_advantages(variant):
    assert not advantages(np.full((3, 7), 0.7), variant).any()


def test_skipping_flat_groups_leaves_the_gradient_as_it_is(parent):
    groups, rewards = random_groups(lengths=[(3, [2, 4]), (5, [3, 1])]), np.array([[0.7, 0.7], [0.0, 1.0]])
    gradients = []
    for beta, units in ((0, 1), (1e-30, 2)):
        learner = Learner(parent, grpo(beta=beta), Compute())
        objective = Grpo(learner, None, grpo(beta=beta), tiny_renderer(), (), None)
        batch = objective.batch_of(groups, rewards, "")
        assert len(batch.units) == units
        assert accumulate(learner, objective, batch, 4096)["flat_groups"] == 0.5
        gradients.append(gradient(learner.policy.model))
    assert_same_direction(*gradients)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((value, "finite number") for value in ("None", "float('nan')", "'1'")),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_missing_reward_fails_clearly(value, message, tmp_path):
    (tmp_path / "mine.py").write_text(f"reward = lambda *_: {value}")
    prompts, _ = task_prompts(GcdTask(), 1, tiny_renderer(), (0,))(0)
    with pytest.raises(NodeError, match=message) as failure:
        group_rewards(Code(function="mine.py:reward"), tmp_path)(prompts, [["7"]])
    assert f"the prompt {prompts[0].exchange.prompt!r} and the completion '7'" in str(failure.value)
