import numpy as np
import pytest
from support.records import from_tables

from forklab.stats.alarms.measurement import ROW_ALPHA, carrying_seed
from forklab.stats.interval import crossed_interval
from forklab.stats.results import summarise


def alarms(differences):
    differences = np.array(differences, float).reshape(len(differences), -1)
    tables = {("web", "dpo"): 0 * differences + 0.2, ("safety", "dpo"): differences + 0.2}
    results = summarise(from_tables(tables, {"gap": {"kind": "difference", "eval": "bench", "at": "dpo"}}))
    return [alarm.finding for alarm in results.alarms if alarm.kind == "outlying_seed"]


def test_the_seed_that_carries_an_estimate_is_named():
    (finding,) = alarms([-0.04, 0.02, 0.49, -0.06, 0.01])
    assert "is +8.4 points, but seed 2 gives +49.0 points and the other 4 average -1.8 points" in finding
    assert alarms([0.1, 0.11, 0.1, 0.09, -0.2])  # This seed hides an effect.


def test_a_seed_that_changes_little_raises_no_alarm():
    assert not alarms([0.3, 0.301, 0.299, 0.3, 0.4])
    one_flip = np.zeros((5, 100))
    one_flip[3, 7] = 0.5
    assert not alarms(one_flip)
    assert not alarms([0.0] * 5)


@pytest.mark.parametrize("seeds", [3, 5, 20])
def test_normal_noise_seldom_raises_the_alarm(seeds):
    studies = np.random.default_rng(0).normal(size=(3000, seeds, 1))
    raised = np.mean([carrying_seed(crossed_interval([table]), ROW_ALPHA) is not None for table in studies])
    assert 0 < raised <= 0.025
