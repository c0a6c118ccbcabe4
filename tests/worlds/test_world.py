import itertools
import json

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import binom

from forklab.cli import main
from forklab.errors import InputError
from forklab.worlds.catalog import BUNDLED, parse_world
from forklab.worlds.game import Game
from forklab.worlds.kernel import anchored_optimum, coordinates, kernel, nuisance_factor, twins
from forklab.worlds.source import WorldSource
from forklab.worlds.world import World, product

EXACT = {"rtol": 0, "atol": 1e-12}


def random_transitions(rng, tokens, states):
    weights = rng.random((tokens, states, states)) ** 3
    return weights / weights.sum((0, 2))[:, None]


def random_world(seed, tokens=2, states=5):
    rng = np.random.default_rng(seed)
    return World(random_transitions(rng, tokens, states), rng.permutation(np.arange(states) % 2))


def by_every_path(world, history):
    """P(history, last state), with the stationary law taken from a long run of the chain."""
    size = len(world.classes)
    start, joint = np.linalg.matrix_power(world.transitions.sum(0), 512)[0], np.zeros(size)
    for path in itertools.product(range(size), repeat=len(history) + 1):
        steps = [world.transitions[x, s, r] for x, s, r in zip(history, path, path[1:], strict=False)]
        joint[path[-1]] += start[path[0]] * np.prod(steps)
    return joint


def game_of(name, **settings):
    world = BUNDLED[name]()
    return Game(
        WorldSource(world={"T": world.transitions.tolist(), "classes": world.classes.tolist()}, **settings)
    )


@pytest.mark.parametrize("seed", range(4))
def test_filter_and_loss_equal_a_sum_over_every_hidden_path(seed):
    world, words = random_world(seed), list(itertools.product(range(2), repeat=3))
    joints = np.array([by_every_path(world, word) for word in words])
    chances = joints.sum(1)
    np.testing.assert_allclose(world.filter(np.array(words))[:, -1], joints / chances[:, None], **EXACT)
    assert sum(world.bayes_losses(3)) == pytest.approx(-(chances * np.log(chances)).sum(), abs=1e-12)


def test_the_sampler_draws_words_and_states_at_their_exact_rates():
    world = random_world(0)
    tokens, states = world.sample(np.random.default_rng(0), 100_000, 2)
    for word in itertools.product(range(2), repeat=2):
        counts = np.bincount(states[(tokens == word).all(1), -1], minlength=5)
        np.testing.assert_allclose(counts / 100_000, by_every_path(world, word), atol=0.004)


@pytest.mark.parametrize("seed", range(4))
def test_projectors_are_those_of_the_null_spaces(seed):
    world = random_world(seed, tokens=3, states=7)
    whole = null_space(world.membership.T)
    unseen = null_space(np.hstack([world.membership, world.transitions.sum(2).T]).T)
    found = kernel(world)
    assert found.dimensions() == {"dim": 5, "dim_visible": 2, "dim_invisible": 3}
    np.testing.assert_allclose(found.invisible @ found.invisible.T, unseen @ unseen.T, **EXACT)
    np.testing.assert_allclose(found.visible @ found.visible.T, whole @ whole.T - unseen @ unseen.T, **EXACT)


def test_the_anchored_optimum_is_what_a_numerical_search_finds():
    reference, rewards = np.log([0.1, 0.2, 0.3, 0.4]), np.array([0.9, 0.9, 0.1, 0.1])

    def cost(logits):
        policy = softmax(logits)
        return 0.5 * policy @ (np.log(policy) - reference) - policy @ rewards

    found = softmax(minimize(cost, np.zeros(4), tol=1e-10).x)
    np.testing.assert_allclose(np.exp(anchored_optimum(reference, rewards, 0.5)), found, atol=1e-6)


def test_the_separable_world_matches_values_computed_in_rational_arithmetic(shared_data):
    file = shared_data.parent / "science" / "fates-golden.json"
    if not file.is_file():
        pytest.skip("the file of exact values is absent")
    golden, game = json.loads(file.read_text()), game_of("separable")
    world, found, exact = game.world, kernel(game.world), golden["separable"]
    np.testing.assert_allclose(world.transitions, exact["T"], **EXACT)
    for part in ("visible", "invisible"):
        basis = getattr(found, part)
        np.testing.assert_allclose(basis @ basis.T, exact["kernel"][f"projector_{part}"], **EXACT)
    beliefs = np.array([world.belief(case["history"]) for case in exact["histories"]])
    for part in ("vis", "inv"):
        expected = np.abs([case[f"k_{part}"] for case in exact["histories"]])
        np.testing.assert_allclose(abs(coordinates(world, beliefs)[part][:, 0]), expected, **EXACT)
    for belief, case in zip(beliefs, exact["histories"], strict=True):
        np.testing.assert_allclose(belief, case["belief"], **EXACT)
        for beta in (1, 0.1):
            optimum = anchored_optimum(np.log(belief @ world.emissions), game.rewards(belief), beta)
            np.testing.assert_allclose(np.exp(optimum), case["kl_optimum"][f"beta={beta}"], **EXACT)
    for name in ("mess3_x0.05_a0.85", "mess3_x0.15_a0.6"):
        mess = parse_world({"T": golden[name]["T"], "classes": [0, 1, 1]})
        np.testing.assert_allclose(mess.bayes_losses(6), golden[name]["conditional_entropies"][:6], **EXACT)
        for case in golden[name]["histories"]:
            np.testing.assert_allclose(mess.belief(case["history"]), case["belief"], **EXACT)


@pytest.mark.parametrize(
    ("name", "visible", "invisible", "separable"),
    [
        ("separable", 3, 3, True),
        ("clock", 3, 3, True),
        ("all-visible", 3, 0, True),
        ("entangled", 3, 3, False),
        ("mess3", 1, 0, False),
    ],
)
def test_bundled_worlds_have_their_kernels_and_twins(name, visible, invisible, separable):
    world, rng = game_of(name).world, np.random.default_rng(0)
    assert list(kernel(world).dimensions().values()) == [visible + invisible, visible, invisible]
    assert (nuisance_factor(world) is not None) == separable
    tokens = world.sample(rng, 300, 8)[0]
    own, other = (world.filter(rows)[:, -1] for rows in (tokens, twins(world, tokens, np.array([8]), rng)))
    assert abs((own - other) @ world.membership).mean() < (1e-14 if separable else 0.005)
    assert abs(own - other).sum(1).mean() > 0.1
    targets = coordinates(world, own)
    assert ("inv" in targets) == bool(invisible)
    if not separable:
        np.testing.assert_allclose(targets["class"].T @ targets["vis"], 0, atol=1e-10)


def parts_after(name, length):
    world = BUNDLED[name]()
    tokens = world.sample(np.random.default_rng(0), 100_000, length)[0]
    targets = coordinates(world, world.filter(tokens)[:, -1])
    return tokens % 2, targets["vis"][:, 0], targets["inv"][:, 0]


def explained(keys, values, weights=None):
    """The R² of the best function of the keys, which is a table of means."""
    weights, cells = (
        np.ones(len(keys)) if weights is None else weights,
        np.unique(keys, return_inverse=True)[1],
    )
    means = np.bincount(cells, weights * values) / np.bincount(cells, weights)
    return np.cov(means[cells], aweights=weights, ddof=0) / np.cov(values, aweights=weights, ddof=0)


def clock_parts(ones_N3):
    """From the 1s at each place of a turn, the first being that of the next token. A 1 is worth odds of 9."""
    now, later, last = softmax(np.log(9) * ones_N3, axis=1).T
    return (2 * now - later - last) / 6**0.5, (later - last) / 2**0.5


def test_the_clocks_belief_counts_the_ones_at_each_place_of_a_turn():
    bits, *found = parts_after("clock", 24)
    for part, expected in zip(found, clock_parts(bits.reshape(-1, 8, 3).sum(1)), strict=True):
        np.testing.assert_allclose(part * np.sign(part @ expected), expected, **EXACT)


def test_no_function_of_the_clocks_visible_part_predicts_its_invisible_part():
    counts = np.array(list(itertools.product(range(9), repeat=3)))
    chances = sum(binom.pmf(counts, 8, np.roll([0.5, 0.1, 0.1], at)).prod(1) for at in range(3)) / 3
    visible, invisible = clock_parts(counts)
    assert explained(np.log(visible + 6**-0.5).round(6), invisible, chances) < 1e-12
    # The visible part does say how large the invisible one can be.
    assert explained(visible.round(9), invisible**2, chances) > 0.9


@pytest.mark.parametrize(
    ("name", "length", "by_visible", "by_line", "by_table"),
    [("separable", 16, 0.62, 0.96, 1.0), ("clock", 24, 0, 0.59, 0.65), ("clock", 16, 0.66, 0.67, 0.74)],
)
def test_what_predicts_the_invisible_part(name, length, by_visible, by_line, by_table):
    bits, visible, invisible = parts_after(name, length)
    bins = np.searchsorted(np.quantile(visible.round(9), np.arange(1, 20) / 20), visible.round(9))
    assert explained(bins, invisible) == pytest.approx(by_visible, abs=0.01)
    assert explained(bits[:, -8:] @ 2 ** np.arange(8), invisible) == pytest.approx(by_table, abs=0.01)
    residual = np.linalg.lstsq(np.c_[bits[:, -8:], np.ones(len(bits))], invisible)[1][0]
    assert 1 - residual / len(bits) / invisible.var() == pytest.approx(by_line, abs=0.01)


def test_the_clocks_invisible_part_matters_for_the_token_after_the_next():
    world = BUNDLED["clock"]()
    # These histories differ in the place of one 1, which makes its state 9 times as likely as each other.
    beliefs = np.array([world.belief(history) for history in ([0, 1, 0], [0, 0, 1])])
    ones = world.emissions[:, 1::2].sum(1)
    np.testing.assert_allclose(beliefs @ ones, [0.1 + 0.4 / 11] * 2, **EXACT)
    np.testing.assert_allclose(beliefs @ world.transitions.sum(0) @ ones, 0.1 + np.array([9, 1]) * 0.4 / 11)


def test_any_product_is_recognised_and_gives_back_its_nuisance():
    rng = np.random.default_rng(1)
    task, nuisance = random_transitions(rng, 2, 3), random_transitions(rng, 3, 4)
    found = nuisance_factor(World(product(task, nuisance), np.repeat(np.arange(3), 4)))
    np.testing.assert_allclose(found.transitions, nuisance, **EXACT)


def test_a_chain_with_several_stationary_laws_starts_where_a_uniform_start_settles():
    moves = np.array([[1, 0, 0], [0, 1, 0], [0.5, 0, 0.5]])
    np.testing.assert_allclose(World(moves[None], np.arange(3)).start, [2 / 3, 1 / 3, 0], **EXACT)


def test_the_layout_and_the_action_designs():
    game = game_of("separable", decisions=2, spacing=2)
    assert game.inputs(np.array([[0, 1, 2, 3, 4]]), np.arange(7), 7).tolist() == [[7, 0, 1, 6, 2, 3, 6]]
    assert game.positions.tolist() == [0, 1, 3, 4, 6]
    plain = game_of("separable", decisions=2, spacing=2, query=False)
    assert plain.inputs(np.array([[0, 1, 2, 3, 4]]), np.arange(7), 7).tolist() == [[7, 0, 1, 2, 3]]
    assert game.action_classes.tolist() == [0, 0, 1, 1, 2, 2]
    assert game_of("separable", actions="per_class").actions.tolist() == [0, 2, 4]
    assert game_of("separable", actions="fresh").actions.tolist() == [7, 8, 9]


def test_the_command_describes_a_file(tmp_path, capsys):
    world = BUNDLED["separable"]()
    file = tmp_path / "w.json"
    file.write_text(json.dumps({"T": world.transitions.tolist(), "classes": list("aaabbbccc")}))
    with pytest.raises(SystemExit, match="0"):
        main(["world", str(file), "--history", "1,0,2", "--json"])
    told = json.loads(capsys.readouterr().out)
    assert told["kernel"] == {"dim": 6, "dim_visible": 3, "dim_invisible": 3}
    joint = by_every_path(world, [1, 0, 2])
    np.testing.assert_allclose(told["belief"], joint / joint.sum(), **EXACT)
    low, high = told["entropy_rate"]
    assert high - 0.02 < low < 1.324852 < high


ALTERNATING = {"T": [[[0, 1], [0, 0]], [[0, 0], [1, 0]]], "classes": [0, 1]}


@pytest.mark.parametrize(
    ("changes", "history", "message"),
    [
        ({}, "0,0", "token 0 at place 2 has probability 0"),
        ({}, "2", "there is no token 2"),
        ({}, "-1", "token numbers"),
        ({"T": [[[0.5, 0.4], [0, 1]]]}, "", "from state 0 the probabilities sum to 0.9"),
        ({"T": [[[1.5, -0.5], [0, 1]]]}, "", "T[0][0][0] is 1.5"),
        ({"T": [[[1, "x"], [0, 1]]]}, "", "T[0][0][1] is 'x'"),
        ({"T": [[[1, 0], [1]]]}, "", "square matrix"),
        ({"T": []}, "", "square matrix"),
        ({"classes": [0]}, "", "'T' has 2 states"),
        ({"token_classes": [0, 7]}, "", "no state has"),
        ({"clases": [0, 1]}, "", "Did you mean 'classes'"),
    ],
)
def test_the_command_explains_bad_input(changes, history, message, tmp_path, capsys):
    (tmp_path / "w.json").write_text(json.dumps(ALTERNATING | changes))
    with pytest.raises(SystemExit, match="2"):
        main(["world", str(tmp_path / "w.json"), f"--history={history}"])
    assert message in capsys.readouterr().err


def test_tied_actions_need_a_token_for_every_class():
    mute = {"T": [[[0.5, 0.5], [0.5, 0.5]]], "classes": [0, 1]}
    with pytest.raises(InputError, match="actions: fresh"):
        _ = Game(WorldSource(world=mute)).actions


def test_classes_may_be_saved_as_whole_floats():
    transitions = [[[0.5, 0.5], [0.5, 0.5]]]
    assert parse_world({"T": transitions, "classes": [0.0, 1.0]}).classes.tolist() == [0, 1]
    with pytest.raises(InputError, match="whole number"):
        parse_world({"T": transitions, "classes": [0.0, 0.5]})
