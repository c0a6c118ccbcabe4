import math
from dataclasses import replace

import numpy as np
import pytest
from statsmodels.stats.power import TTestPower
from support.records import erosion_study, with_design, with_training

from forklab.errors import InputError
from forklab.stats.advice import cost_per_seed
from forklab.stats.interval import crossed_interval
from forklab.stats.power import Goal, detectable_effect, seeds_needed
from forklab.stats.results import summarise
from forklab.stats.sample_size import plan_power

UNIT_SPREAD = crossed_interval([np.array([[-1.0], [0.0], [1.0]])])


def draw(rng, seeds, items, effect=0.0):
    noise = rng.normal(0, 0.15, (seeds, 1)) + rng.normal(0, 0.4, items) + rng.normal(size=(seeds, items))
    return crossed_interval([effect + noise])


@pytest.mark.parametrize("effect", [0.6, 1.0, 2.0])
def test_seeds_agree_with_statsmodels_when_only_seeds_vary(effect):
    assert seeds_needed(UNIT_SPREAD, Goal(effect)) == math.ceil(
        TTestPower().solve_power(effect, None, 0.05, 0.8)
    )


def test_the_detectable_effect_agrees_with_statsmodels():
    for seeds in (3, 5, 10):
        assert TTestPower().power(detectable_effect(UNIT_SPREAD, seeds), seeds, 0.05) == pytest.approx(0.8)


@pytest.mark.parametrize("goal", [Goal(0.2), Goal(0.0, margin=0.2)])
def test_a_study_of_the_planned_size_has_about_the_planned_power(goal):
    rng = np.random.default_rng(0)
    seeds = seeds_needed(draw(rng, 400, 50), goal, more_items=2)
    studies = [draw(rng, seeds, 100, goal.effect) for _ in range(500)]
    wins = [max(map(abs, s.bounds(0.9))) < goal.margin if goal.margin else s.p < 0.05 for s in studies]
    assert 0.7 < np.mean(wins) < 0.92


def test_no_number_of_seeds_makes_up_for_too_few_items():
    pilot = draw(np.random.default_rng(0), 50, 30)
    assert seeds_needed(pilot, Goal(0.1)) is None
    assert seeds_needed(pilot, Goal(0.1), more_items=20) is not None


def test_only_reseeded_nodes_cost_more():
    records = erosion_study()
    runs = tuple(replace(run, key=run.arm) if run.stage == "window" else run for run in records.design.runs)
    assert cost_per_seed(with_design(records, runs=runs).design) == (40, 4e12)
    assert cost_per_seed(with_training(records, "web", "sft", flops=None).design) == (60, None)
    option = plan_power(summarise(records), effect=0.03)[0].options[-1]
    assert option.cautious_seeds >= option.seeds > 5
    assert option.extra_seconds == 60 * (option.seeds - 5)


@pytest.mark.parametrize(
    ("seeds", "options", "complaint"),
    [
        (1, {}, "two or more seeds"),
        (3, {"effect": 5}, "give 0.05"),
        (3, {"effect": float("nan")}, "other than zero"),
        (3, {"power": 80}, "such as 0.8"),
        (3, {"contrast": "protecton"}, "Did you mean 'protection'"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(seeds, options, complaint):
    with pytest.raises(InputError, match=complaint):
        plan_power(summarise(erosion_study(seeds=seeds)), **options)
