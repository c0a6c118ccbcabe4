"""The `policy`, `geometry` and `horizon` evals."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support.studies import checkpoint, compute

from forklab.errors import InputError
from forklab.evals.probing import odds_size
from forklab.model.load import load_model, save_model
from forklab.nodes.evals import read_measurement
from forklab.planning.estimate import stage_estimate
from forklab.report.sections import worlds
from forklab.runner.api import plan
from forklab.runner.collect import collect
from forklab.stats.results import summarise
from forklab.text.tokenizer import load_renderer
from forklab.worlds.catalog import BUNDLED, world_definition
from forklab.worlds.evals.geometry import rotations
from forklab.worlds.evals.horizon import make_histories
from forklab.worlds.game import Game
from forklab.worlds.kernel import kernel
from forklab.worlds.source import WorldSource
from forklab.worlds.trial import make_probe_set

STAGE = {"kind": "world", "data": "w", "batch_size": 16, "lr": 1e-2}
MEASURE = {"data": "w", "after": "post", "sequences": 200}
STUDY = {
    "name": "small",
    "base": {"init": {"layers": 1, "width": 16, "heads": 2}},
    "precision": "fp32",
    "data": {"w": {"world": "separable", "decisions": 2, "spacing": 2}},
    "stages": {
        "pretrain": STAGE | {"objective": "pretrain", "steps": 30},
        "post": STAGE | {"objective": "grpo", "steps": 10},
    },
    "arms": {"all": {}, "head": {"post": {"train": "head"}}},
    "evals": {kind: MEASURE | {"kind": kind} for kind in ("policy", "geometry")},
}
STEERED = {
    "data": {"w": {"world": "drift", "decisions": 2, "spacing": 2}},
    "evals": {"horizon": MEASURE | {"kind": "horizon"}},
}


def write(folder, **changes):
    (folder / "study.json").write_text(json.dumps(STUDY | changes))
    return folder / "study.json"


def measured(made, arm):
    own = (read_measurement(made.store.path(cell.key)).values for cell in made.evals.cells if cell.arm == arm)
    return {name: items["all"] for values in own for name, items in values.items()}


def trial_of(sequences):
    source = WorldSource(world=world_definition("separable", Path()), decisions=2, spacing=2)
    return make_probe_set(Game(source), sequences, 1)


def tables(made, section):
    records = collect(made, {})
    return [block for block in section(records, summarise(records)).blocks if hasattr(block, "rows")]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return compute(write(tmp_path_factory.mktemp("worlds")))


def test_swapped_heads_are_those_of_a_model_put_together_by_hand(made):
    trial, found = trial_of(200), measured(made, "all")

    def probabilities(body, head, position):
        model, other = (load_model(checkpoint(made, stage)) for stage in (body, head))
        model.model.norm, model.lm_head = other.model.norm, other.lm_head
        inputs = (torch.tensor(trial.game.inputs(x, np.arange(7), 7)) for x in (trial.tokens, trial.twins))
        return [model(rows).logits[:, position, :6].softmax(1).detach().numpy() for rows in inputs]

    def use(body, head, position=6):
        moved = [
            abs(np.subtract(*probabilities(*pair, position))).sum()
            for pair in ((body, head), ["pretrain"] * 2)
        ]
        return moved[0] / moved[1]

    expected = [use("post", "post"), use("post", "pretrain"), use("pretrain", "post"), use("post", "post", 4)]
    assert [found[f"U{end}"] for end in ("", "_old_head", "_new_head", "_next")] == pytest.approx(
        expected, rel=1e-3
    )
    bayes = trial.game.world.filter(trial.tokens[:, :3])[:, -1] @ trial.game.world.emissions
    kl = (bayes * np.log(bayes / probabilities("post", "post", 4)[0])).sum(1).mean()
    assert found["kl_next"] == pytest.approx(kl, rel=1e-4)
    by_class = trial.beliefs.reshape(-1, 3, 3).sum(2)
    reward = (probabilities("post", "post", 6)[0] * by_class.repeat(2, 1)).sum(1).mean()
    assert (found["reward"], found["reward_best"]) == pytest.approx(
        (reward, by_class.max(1).mean()), rel=1e-5
    )


def test_a_frozen_body_turns_nothing_and_leaves_the_change_to_the_head(made):
    head = measured(made, "head")
    assert head["rotation"] == pytest.approx(0, abs=1e-4) and measured(made, "all")["rotation"] > 1
    assert (head["U_old_head"], head["U_new_head"]) == pytest.approx((1, head["U"]))
    shown = [*tables(made, worlds.geometry), *tables(made, worlds.policies)]
    assert [[row[0] for row in table.rows] for table in shown] == [["all", "head"]] * 3
    assert shown[1].rows[1][shown[1].columns.index("U_new_head")].value == pytest.approx(head["U_new_head"])


def test_a_head_scaled_by_three_has_that_gamma_and_amplification(made, tmp_path):
    before = checkpoint(made, "pretrain")
    model = load_model(before)
    model.lm_head.weight = torch.nn.Parameter(3 * model.lm_head.weight.detach())
    model.config.tie_word_embeddings = False
    save_model(model, load_renderer(before), tmp_path / "after")
    stages = {"post": {"kind": "published", "model": "after"}}
    found = measured(compute(write(tmp_path, base=str(before), stages=stages, arms={"a": {}})), "a")
    assert (found["gamma"], found["amplification"]) == pytest.approx((3, 3), rel=1e-4)


def test_the_size_of_log_odds_counts_a_constant_preference_in_the_likeliest_class_alone():
    logprobs, tied = np.array([[0, -3, 0, -50.0], [0, -50, -4, 0]]), [np.array([0, 1]), np.array([2, 3])]
    assert odds_size(logprobs, np.array([0, 1]), tied) == pytest.approx(np.sqrt((9 + 16) / 2))


def test_a_planted_rotation_is_found_at_any_scale_and_noise_is_told_from_it():
    trial, angle = trial_of(2000), np.radians(30)
    before = np.hstack([*(trial.targets[name] for name in ("class", "vis", "inv")), np.zeros((2000, 20))])
    after = before * [50, 50, 50, 0.01 * np.cos(angle), 1, *[0] * 20]
    after[:, 5] = 0.01 * np.sin(angle) * before[:, 3]
    expected = {
        "rotation": 15,
        "rotation_vis": 30,
        "rotation_inv": 0,
        "rotation_class": 0,
        "rotation_noise": 0,
    }
    assert rotations(after, before, trial) == pytest.approx(expected, abs=1e-4)
    drowned = rotations(before + np.random.default_rng(0).normal(0, 3, before.shape), before, trial)
    assert drowned["rotation_noise"] > drowned["rotation"] > 10


def test_the_nuisance_world_rewards_what_the_separable_one_ignores():
    first, second = BUNDLED["separable"](), BUNDLED["nuisance"]()
    tokens = first.sample(np.random.default_rng(0), 50, 6)[0]
    old, new = (world.filter(tokens)[:, -1] @ world.membership for world in (first, second))
    np.testing.assert_allclose((old[:, :, None] * new[:, None]).reshape(50, 9), first.filter(tokens)[:, -1])
    for part in (kernel(first).visible, kernel(first).invisible):
        assert abs(part.T @ second.membership).max() > 0.1
    source = WorldSource(world=world_definition("nuisance", Path()), actions="per_class")
    assert Game(source).actions.tolist() == [0, 2, 4]


def test_a_multi_step_study_trains_and_a_frozen_body_keeps_every_part(tmp_path):
    made = compute(write(tmp_path, **STEERED))
    graph, runs = made.arms[0], collect(made, {}).design.runs
    for run in (run for run in runs if run.arm == graph.arm.name and run.training):
        assert stage_estimate(made, graph, graph.stages[run.stage]).tokens == run.training.tokens
    head, trained = measured(made, "head"), measured(made, "all")
    ratios = [f"{measure}_{time}" for measure in "RA" for time in ("now", "later", "never")]
    # So short a pretraining holds too little of some parts for a ratio.
    assert {round(head[name], 6) for name in ratios if head[name] is not None} == {1}
    assert trained["R_now"] != pytest.approx(1) and trained["reward_planner"] > trained["reward_myopic"]
    assert [table.title for table in tables(made, worlds.horizons)][:2] == [
        "Play after `post`",
        "Beliefs after `post`",
    ]


def test_planted_states_and_known_players_get_their_scores():
    source = {"world": world_definition("drift", Path()), "decisions": 2, "spacing": 2}
    histories = make_histories(json.dumps(source), 3000, 2)
    game, targets = histories.game, histories.targets
    held = histories.held(np.hstack([targets["now"], targets["later"]])[None])
    assert [held[f"r2_{time}"] for time in targets] == pytest.approx([1, 1, 0], abs=0.02)
    variances = [targets[time].var(0).sum() for time in ("now", "later")]
    assert held["share_later"] == pytest.approx(variances[1] / sum(variances))
    best = np.eye(3)[histories.values_NA.argmax(1)]
    assert [histories.foresight(policy) for policy in (best, np.full((3000, 3), 1 / 3))] == pytest.approx(
        [1, 0]
    )
    assert histories.foresight(histories.blind) < 0.5
    assert histories.reward(game.at_random) == pytest.approx(1 / 7, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (STEERED, {"post.objective": "sft"}, "needs a known right answer"),
        (STEERED, {"data.w.actions": "per_class"}, "one new token for each move"),
        (STEERED, {"pretrain.credit": "next"}, "is for RL in a multi-step world"),
        ({}, {"post.credit": "next"}, "is for RL in a multi-step world"),
    ],
)
def test_a_mistake_in_the_study_is_found_in_the_plan(changes, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        plan(write(tmp_path, **changes), store=tmp_path / "store", set=settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": STEERED["data"]}, "Measure it with 'kind: horizon'"),
        ({"evals": STEERED["evals"]}, "Measure it with 'kind: fates'"),
        (STEERED | {"evals": {"h": MEASURE | {"kind": "horizon", "horizon": 3}}}, "an episode has 2"),
    ],
)
def test_an_eval_that_does_not_suit_its_world_stops_the_study_before_training(changes, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        compute(write(tmp_path, **changes))
    assert not list(tmp_path.glob("store/nodes/stage-*"))
