import numpy as np
import pytest
import torch

from forklab.model.device import Compute
from forklab.model.load import init_model, load_model, save_model
from forklab.model.sample import Sampling, sample
from forklab.study.base import Architecture
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.symbols import symbol_tokenizer
from forklab.train.learner import Learner
from forklab.train.loop import accumulate
from forklab.train.stage import StageInputs
from forklab.worlds.catalog import world_definition
from forklab.worlds.game import Game
from forklab.worlds.source import WorldSource
from forklab.worlds.stage import WorldStage


@pytest.fixture(scope="module", params=["llama", "gru"])
def start(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    game = Game(WorldSource(world=world_definition("separable", folder), decisions=2, spacing=2))
    tokenizer = symbol_tokenizer(game.alphabet)
    prepare_tokenizer(tokenizer)
    model = init_model(Architecture(architecture=request.param, layers=2, width=8, heads=2), tokenizer, 0)
    save_model(model, Renderer(tokenizer), folder)
    torch.testing.assert_close(load_model(folder).state_dict(), model.state_dict())
    return folder, game, Renderer(tokenizer)


def step(start, batch_size=6, micro_batch=10_000, told=False, **settings):
    """One step's log, gradient and batch, from a policy that has moved away from its reference."""
    folder, game, renderer = start
    stage = WorldStage(kind="world", data="w", steps=1, batch_size=batch_size, **settings)
    learner = Learner(folder, stage, Compute())
    learner.policy.head.weight.data *= 8
    objective = stage.setup(StageInputs(learner, renderer, {}, (0, "post", 0), folder, game.source)).objective
    batch = objective.batch(0)
    for hidden, rewards, _ in (unit.data for unit in batch.units if told):
        rewards[:] = game.action_classes == hidden[:, None]  # all that a sampled reward can show
    log = accumulate(learner, objective, batch, micro_batch)
    return log, learner.policy.head.weight.grad.flatten(), batch


def by_hand(start, batch):
    """The policy, the reference and the exact rewards at positions 3 and 6, by the plain forward pass."""
    inputs, model = np.stack([unit.group[0].inputs for unit in batch.units]), load_model(start[0])
    with torch.no_grad():
        logits = model(torch.tensor(inputs)).logits[:, [3, 6], :6]
    beliefs = start[1].world.filter(inputs[:, [1, 2, 4, 5]])[:, [2, 4]]
    rewards = torch.tensor(beliefs.reshape(-1, 2, 3, 3).sum(3).repeat(2, axis=2))
    return (8 * logits).log_softmax(-1), logits.log_softmax(-1), rewards


def test_exact_rl_and_sft_are_their_formulas_on_the_same_sequences(start):
    exact, _, batch = step(start, objective="exact", beta=0.7)
    policy, reference, rewards = by_hand(start, batch)
    expected = (policy.exp() * (0.7 * (policy - reference) - rewards)).sum(-1).mean()
    assert exact["loss"] == pytest.approx(float(expected), abs=1e-5)
    sft, _, batch = step(start, objective="sft")
    labels = torch.tensor(2 * np.stack([unit.data[0] for unit in batch.units]))
    assert sft["loss"] == pytest.approx(float(-policy.gather(2, labels[..., None]).mean()), abs=1e-5)
    assert sft["rows"] == exact["rows"]


@pytest.mark.parametrize(
    ("objective", "beta"),
    [("sft", 0), ("dpo", 0.7), ("exact", 0.7), ("grpo", 0.7), ("dr_grpo", 0), ("reinforce", 0)],
)
def test_a_next_token_loss_adds_the_plain_cross_entropy_between_decisions(start, objective, beta):
    folder, game, renderer = start

    def whole_step(weight, micro_batch):
        settings = {"objective": objective, "beta": beta, "next_token_weight": weight}
        stage = WorldStage(kind="world", data="w", steps=1, batch_size=5, **settings)
        learner, passes = Learner(folder, stage, Compute()), []
        learner.policy.head.weight.data *= 8
        learner.policy.blocks[0].register_forward_hook(lambda *_: passes.append(1))
        made = stage.setup(StageInputs(learner, renderer, {}, (0, "post", 0), folder, game.source)).objective
        batch = made.batch(0)
        log = accumulate(learner, made, batch, micro_batch)
        return log, {name: w.grad for name, w in learner.policy.model.named_parameters()}, batch, len(passes)

    without, gradients, batch, _ = whole_step(0, 10_000)
    # The input is `start x x ? x x ?`, so positions 0, 1 and 4 are followed by a token and decide nothing.
    model, inputs = load_model(folder), torch.tensor(np.stack([u.group[0].inputs for u in batch.units]))
    model.get_output_embeddings().weight.data *= 8
    logits = model.eval()(inputs).logits[:, [0, 1, 4]]
    plain = torch.nn.functional.cross_entropy(logits.flatten(0, 1), inputs[:, [1, 2, 5]].flatten())
    plain.backward()
    expected = {name: gradients[name] + 0.3 * weight.grad for name, weight in model.named_parameters()}
    added = {
        "loss": without["loss"] + 0.3 * plain.item(),
        "next_token_loss": plain.item(),
        "scored_tokens": 25,
    }
    for micro_batch, passes in ((10_000, 1), (16, 3)):
        log, found, _, counted = whole_step(0.3, micro_batch)
        assert log == pytest.approx(without | added, abs=1e-5) and counted == passes
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert "next_token_loss" not in without


def test_pretraining_scores_every_world_token_and_no_query(start):
    example = step(start, objective="pretrain")[2].units[0].group[0]
    assert example.inputs[[0, 3, 6]].tolist() == [7, 6, 6]
    assert example.labels[:-1].tolist() == example.inputs[example.positions[:-1] + 1].tolist()
    assert len(example.labels) == 5 and example.labels.max() < 6


def test_sampled_objectives_estimate_the_exact_gradient(start):
    exact = step(start, 40, told=True, objective="exact")[1]
    for objective in ("reinforce", "dr_grpo"):
        sampled = step(start, 40, objective=objective, group_size=4000)[1]
        assert (sampled - exact).norm() < 0.05 * exact.norm()


def test_grpo_with_large_groups_climbs_the_arcsine_of_the_chance_of_success(start):
    # Dividing the advantage by √(p(1 - p)) turns the gradient of p into that of 2 arcsin √p.
    _, sampled, batch = step(start, 40, objective="grpo", group_size=4000)
    model, inputs = load_model(start[0]), np.stack([unit.group[0].inputs for unit in batch.units])
    head = model.get_output_embeddings().weight
    head.data *= 8
    by_class = model(torch.tensor(inputs)).logits[:, [3, 6], :6].softmax(-1).unflatten(2, (3, 2)).sum(3)
    success = by_class.gather(2, torch.tensor(np.stack([unit.data[0] for unit in batch.units]))[..., None])
    (-2 * success.sqrt().arcsin()).mean().backward()
    assert (sampled - head.grad.flatten()).norm() < 0.05 * head.grad.norm()


def test_dpo_prefers_an_action_of_the_hidden_class_to_another(start):
    log, _, batch = step(start, objective="dpo", beta=0.7)
    policy, reference, _ = by_hand(start, batch)
    margins = []
    for unit, gains in zip(batch.units, policy - reference, strict=True):
        for hidden, draws, gain in zip(unit.data[0], unit.data[2], gains, strict=True):
            others = [action for action in range(6) if action // 2 != hidden]
            margins.append(gain[2 * hidden + int(2 * draws[0])] - gain[others[int(4 * draws[1])]])
    expected = -torch.nn.functional.logsigmoid(0.7 * torch.stack(margins)).mean()
    assert log["loss"] == pytest.approx(float(expected), abs=1e-5)


def test_the_hidden_class_is_the_one_that_the_belief_at_the_decision_is_about(start):
    hidden, rewards, _ = map(
        np.concatenate, zip(*(u.data for u in step(start, 600, objective="sft")[2].units), strict=True)
    )
    marginal = rewards[:, ::2]
    believed = np.take_along_axis(marginal, hidden[:, None], 1).mean()
    assert believed == pytest.approx(np.square(marginal).sum(1).mean(), abs=0.025)


@pytest.mark.parametrize("objective", ["grpo", "dpo"])
def test_micro_batches_do_not_change_the_draws(start, objective):
    whole, split = (step(start, 6, size, objective=objective, beta=1)[1] for size in (10_000, 7))
    torch.testing.assert_close(whole, split)


def test_logits_follow_from_the_last_blocks_states_and_sampling_agrees(start):
    stage = WorldStage(kind="world", data="w", steps=1, objective="sft")
    scorer = Learner(start[0], stage, Compute()).policy
    groups = [unit.group for unit in step(start, objective="sft")[2].units]
    with torch.no_grad():
        states, logits = scorer.read(groups)
        torch.testing.assert_close(scorer.logits_from(states[-1], np.array([4, 1])), logits[:, [4, 1]])
    (reply,) = sample(scorer, [groups[0][0].inputs.tolist()], Sampling(2, frozenset(), 0), [0])
    assert reply.tokens[0] == logits[1].argmax()
