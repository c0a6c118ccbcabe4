import pytest

from forklab.stats.fates import Fate, name_fate

HEALTHY = {"reward_gain": 0.1, "r2_class": 0.99, "R_vis": 1.0, "R_inv": 1.0, "U": 1.0, "A": 1.0}


@pytest.mark.parametrize(
    ("changes", "visible", "invisible"),
    [
        ({}, "preserved", "kept"),
        ({"A": 0.6}, "rescaled", "kept"),
        ({"U": 0.05, "A": 0.02}, "rerouted", "kept"),
        ({"U": 2.0, "A": 0.02}, "amplified", "kept"),
        ({"U": None, "A": 0.02}, "kept", "kept"),
        ({"R_vis": 0.4, "R_inv": 0.15, "U": 0.01}, "partly erased", "erased"),
        ({"R_vis": 0.0, "R_inv": 0.0, "reward_gain": -0.3}, *["not named (the reward fell)"] * 2),
        ({"R_vis": 0.0, "R_inv": 0.0, "r2_class": 0.5}, *["not named (the class is poorly decoded)"] * 2),
        ({"R_inv": None}, "preserved", "not named (the reference hardly held it)"),
    ],
)
def test_the_first_matching_rule_names_the_fate(changes, visible, invisible):
    assert [name_fate(HEALTHY | changes, metric) for metric in ("R_vis", "R_inv")] == [visible, invisible]


def test_seeds_that_disagree_are_counted_and_not_averaged():
    fate = Fate("fates", "fates", "rl", "post", tuple(HEALTHY | {"U": used} for used in (0.1, 1.0, 1.0)))
    assert fate.name("R_vis") == "preserved in 2 of 3 seeds, rerouted in 1 of 3 seeds"
    assert fate.spread("U") == "0.70 (0.10 to 1.00)"
