import itertools

import numpy as np
import pytest
import torch

from forklab.model.device import Compute
from forklab.model.load import init_model, load_model, save_model
from forklab.study.base import Architecture
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.symbols import symbol_tokenizer
from forklab.train.learner import Learner
from forklab.train.loop import accumulate
from forklab.train.stage import StageInputs
from forklab.worlds.episodes import SteeredGame
from forklab.worlds.source import WorldSource
from forklab.worlds.stage import WorldStage

# Tokens 0 and 1 hint at the state. Action 3 keeps it, and action 4 mostly takes it to state 1, which pays.
WORLD = {
    "T": [[[0.8, 0.02], [0.1, 0.15]], [[0.1, 0.08], [0.05, 0.7]]],
    "moves": [[[1, 0], [0, 1]], [[0.4, 0.6], [0.1, 0.9]]],
    "rewards": [0, 1],
}
START, ACTIONS = 5, [3, 4]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    source = WorldSource(world=WORLD, decisions=2, spacing=1, query=False)
    tokenizer = symbol_tokenizer(SteeredGame(source).alphabet)
    prepare_tokenizer(tokenizer)
    save_model(
        init_model(Architecture(layers=1, width=8, heads=2), tokenizer, 0), Renderer(tokenizer), folder
    )
    return folder, source, Renderer(tokenizer)


def step(start, batch_size, **settings):
    """One step's log, gradient and batch, from a policy that has moved away from its reference."""
    folder, source, renderer = start
    stage = WorldStage(kind="world", data="w", steps=1, batch_size=batch_size, **settings)
    learner = Learner(folder, stage, Compute())
    learner.policy.head.weight.data *= 8
    objective = stage.setup(StageInputs(learner, renderer, {}, (0, "post", 0), folder, source)).objective
    batch = objective.batch(0)
    return accumulate(learner, objective, batch, 10**6), learner.policy.head.weight.grad.flatten(), batch


def by_every_episode(start, credit):
    """The expected reward, and the gradient of the objective per decision, by the plain forward pass."""
    model, emits, moves = load_model(start[0]), np.array(WORLD["T"]), np.array(WORLD["moves"])
    head = model.get_output_embeddings().weight
    head.data *= 8
    law, reward, objective = np.linalg.matrix_power(emits.sum(0), 512)[0], 0, 0
    for first, action, second, last in itertools.product(range(2), repeat=4):
        logits = model(torch.tensor([[START, first, ACTIONS[action], second]])).logits[0, [1, 3]]
        early, late = logits[:, ACTIONS].softmax(-1)[[0, 1], [action, last]]
        halfway = law @ emits[first] @ moves[action]
        final = (halfway @ emits[second] @ moves[last])[1]
        reward = reward + early * late * final
        # Each decision's term comes up once for every way in which the episode can go on.
        objective = objective + early * halfway[1] / 4 + early.detach() * late * final
    (-(reward if credit == "end" else objective) / 2).backward()
    return reward.item(), head.grad.flatten()


def test_each_credit_estimates_the_exact_gradient_of_its_own_objective(start):
    exact = {credit: by_every_episode(start, credit) for credit in ("end", "next")}
    apart = (exact["end"][1] - exact["next"][1]).norm()
    for credit, (reward, gradient) in exact.items():
        log, sampled, _ = step(start, 1500, objective="dr_grpo", group_size=8, credit=credit)
        assert log["reward"] == pytest.approx(reward, abs=0.02)
        # A baseline that includes the episode itself shrinks the gradient by an eighth.
        assert (sampled * 8 / 7 - gradient).norm() < min(0.15 * gradient.norm(), apart / 2)


def test_the_anchor_adds_the_exact_kl_at_the_decisions_that_were_reached(start):
    plain, _, _ = step(start, 5, objective="grpo")
    anchored, _, batch = step(start, 5, objective="grpo", beta=0.7)
    inputs = np.stack([example.inputs for unit in batch.units for example in unit.group])
    logits = load_model(start[0])(torch.tensor(inputs)).logits[:, [1, 3]][..., ACTIONS].detach()
    policy, reference = (8 * logits).log_softmax(-1), logits.log_softmax(-1)
    kl = float((policy.exp() * (policy - reference)).sum(-1).mean())
    assert anchored["loss"] - plain["loss"] == pytest.approx(0.7 * kl, abs=1e-5) and kl > 0.01
    assert anchored["rows"] == plain["rows"]


def test_pretraining_scores_every_position_on_the_next_world_token(start):
    examples = [unit.group[0] for unit in step(start, 20, objective="pretrain")[2].units]
    for example in examples:
        assert example.inputs[0] == START and example.positions.tolist() == [0, 1, 2, 3]
        assert example.labels[:3].tolist() == example.inputs[[1, 3, 3]].tolist() and example.labels[3] < 2
    assert {example.inputs[2] for example in examples} == set(ACTIONS)
