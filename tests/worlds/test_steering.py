import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import null_space

from forklab.cli import main
from forklab.worlds.catalog import BUNDLED, parse_steered, world_definition
from forklab.worlds.episodes import SteeredGame
from forklab.worlds.source import WorldSource


def random_definition(seed, states=14, tokens=2, actions=2):
    rng = np.random.default_rng(seed)
    emits, moves = rng.random((tokens, states, states)) ** 12, rng.random((actions, states, states)) ** 12
    return {
        "T": (emits / emits.sum((0, 2))[:, None]).tolist(),
        "moves": (moves / moves.sum(2)[..., None]).tolist(),
        "rewards": rng.random(states).tolist(),
    }


def runs_of(world, length):
    return list(itertools.product(range(world.process.tokens), repeat=length))


def earned(world, spacing, horizon, choose):
    """By first state: the sum over every run of tokens of its probability times the reward at its end."""
    total = 0
    for run in runs_of(world, spacing * (horizon - 1)):
        joint = np.eye(len(world.rewards))
        for decision in range(horizon):
            joint = joint @ world.moves[choose(run[: spacing * decision])]
            for token in run[spacing * decision : spacing * (decision + 1)]:
                joint = joint @ world.process.transitions[token]
        total = total + joint @ world.rewards
    return total


def every_plan(world, spacing, horizon):
    plans = itertools.product(range(len(world.moves)), repeat=horizon)
    return np.array(
        [earned(world, spacing, horizon, lambda seen, p=p: p[len(seen) // spacing]) for p in plans]
    )


def every_policy(world, spacing, horizon):
    histories = [run for decision in range(horizon) for run in runs_of(world, spacing * decision)]
    tables = itertools.product(range(len(world.moves)), repeat=len(histories))
    return np.array(
        [earned(world, spacing, horizon, dict(zip(histories, t, strict=True)).get) for t in tables]
    )


@pytest.mark.parametrize(("spacing", "horizon"), [(1, 1), (1, 2), (2, 2), (1, 3)])
@pytest.mark.parametrize("seed", range(2))
def test_each_kernel_is_the_null_space_of_every_value_there_is(seed, spacing, horizon):
    world = parse_steered(random_definition(seed, states=26))
    for span, everything in ((world.plan_span, every_plan), (world.policy_span, every_policy)):
        null = null_space(np.vstack([everything(world, spacing, horizon), np.ones(26)]), rcond=1e-11)
        basis = span(spacing, horizon)
        assert null.size
        np.testing.assert_allclose(np.eye(26) - basis @ basis.T, null @ null.T, atol=1e-8)


def test_a_world_in_which_no_action_matters_keeps_only_the_reward_out_of_its_kernel():
    world = parse_steered(random_definition(0, states=5) | {"moves": [np.eye(5).tolist()] * 2})
    assert world.kernel_dimensions(2, 3) == {"plans": 3, "policies": 3}


def test_plan_values_and_parts_agree_with_every_plan():
    world, beliefs = parse_steered(random_definition(0)), np.random.default_rng(0).dirichlet(np.ones(14), 5)
    values = every_plan(world, 2, 3)
    np.testing.assert_allclose(world.plan_values(beliefs, 2, 3), (beliefs @ values.T).reshape(5, 2, 4).max(2))
    now, later, never = world.parts(2, 3).values()
    together = np.hstack([now, later, never])
    np.testing.assert_allclose(together.T @ together, np.eye(14), atol=1e-9)
    np.testing.assert_allclose(every_plan(world, 2, 1) @ np.hstack([later, never]), 0, atol=1e-9)
    np.testing.assert_allclose(values @ never, 0, atol=1e-9)
    assert np.linalg.matrix_rank(values @ later, 1e-9) == later.shape[1] > 0


def best_by_search(world, joint, spacing, horizon):
    """For each first action, what the best policy earns, by a search over all that can follow."""
    moved = [joint @ move for move in world.moves]
    if horizon == 1:
        return np.array(moved) @ world.rewards
    for _ in range(spacing):
        moved = [(rows @ world.process.transitions).reshape(-1, len(joint)) for rows in moved]
    return np.array(
        [sum(best_by_search(world, r, spacing, horizon - 1).max() for r in rows) for rows in moved]
    )


def test_in_drift_the_best_policy_needs_the_wind_later_and_the_cycle_never():
    world = BUNDLED["drift"]()
    assert world.factor_times(2, 1) == ["now", "never", "never"]
    assert world.factor_times(2, 2) == ["now", "later", "never"]

    def best(wind, cycle, horizon):
        belief = np.kron(np.kron([0.7, 0.2, 0, 0, 0, 0.1, 0], [wind, 1 - wind]), [cycle, 1 - cycle])
        return best_by_search(world, belief, 2, horizon)

    np.testing.assert_allclose(best(0.95, 0.9, 1), best(0.05, 0.2, 1))
    np.testing.assert_allclose(best(0.95, 0.9, 2), best(0.95, 0.2, 2))
    assert best(0.95, 0.9, 2).argmax() != best(0.05, 0.9, 2).argmax()


def test_episodes_occur_at_their_exact_rates_with_their_exact_beliefs():
    game = SteeredGame(WorldSource(world=random_definition(1, states=4), spacing=1, decisions=2))
    world, rng, episodes = game.world, np.random.default_rng(0), 60_000
    emits = world.process.transitions
    start = np.linalg.matrix_power(emits.sum(0), 4096)[0]
    played = game.play(game.at_random, game.draws(rng, episodes, 2), rng.random((episodes, 2)))
    assert game.positions.tolist() == [2, 5]
    for first, action, second, last in itertools.product(range(2), repeat=4):
        joint = np.einsum("a,ab,bc,cd->d", start, emits[first], world.moves[action], emits[second])
        rows = (played.symbols == [first, 2, 3 + action, second, 2]).all(1) & (played.actions[:, 1] == last)
        reward = joint @ world.moves[last] @ world.rewards / joint.sum()
        assert rows.mean() == pytest.approx(joint.sum() / 4, abs=0.005)
        np.testing.assert_allclose(played.beliefs[rows, 1][0], joint / joint.sum())
        np.testing.assert_allclose(played.expected[rows], reward)
        assert played.rewards[rows, 1].mean() == pytest.approx(reward, abs=2 / np.sqrt(rows.sum()))


def test_the_command_gives_the_kernel_at_each_horizon(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["world", "drift", "--spacing", "2", "--horizon", "2", "--json"])
    told = json.loads(capsys.readouterr().out)
    world = parse_steered(told["definition"])
    assert told["definition"] == world_definition("drift", Path())
    for horizon, row in enumerate(told["horizons"], start=1):
        rank = np.linalg.matrix_rank(np.vstack([every_plan(world, 2, horizon), np.ones(28)]), 1e-9)
        assert row["kernel"]["plans"] == 28 - rank


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"moves": [[[1, 0], [0, 1]]]}, "two or more matrices of 2 by 2"),
        ({"moves": [[[1]], [[1]]]}, "two or more matrices of 2 by 2"),
        ({"moves": [[[1, 0], [0, 1]], [[0.5, 0.4], [0, 1]]]}, "moves[1][0] sums to 0.9"),
        ({"moves": [[[1, 0], [0, 1]], [[2, -1], [0, 1]]]}, "moves[1][0][0] is 2"),
        ({"rewards": [1, 1]}, "not all equal"),
        ({"rewards": [1, "x"]}, "must list 2 numbers"),
        ({"factors": [3]}, "whose product is the 2 states"),
        ({"classes": [0, 1]}, "unknown key 'classes'"),
    ],
)
def test_the_command_explains_a_bad_file(changes, message, tmp_path, capsys):
    (tmp_path / "w.json").write_text(json.dumps(random_definition(0, states=2) | changes))
    with pytest.raises(SystemExit, match="2"):
        main(["world", str(tmp_path / "w.json")])
    assert message in capsys.readouterr().err
