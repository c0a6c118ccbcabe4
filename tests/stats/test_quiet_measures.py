import numpy as np
import pytest
from support.records import from_tables, rate_eval

from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

SOURCE = ("asks",)
OPENER = EvalInfo("opener", "likelihood", "p", rates=("p",), sources=SOURCE)
JUDGED = rate_eval(sources=SOURCE)
CHOICE = EvalInfo("quiz", "choice", "acc", rates=("acc", "p_correct"))
REPLIES = (("opener", "p"), ("bench", "refusal"))


def alarms(quiet, behaviour, seed_sd=0.002, evals=(OPENER, JUDGED), names=REPLIES, flipped=False):
    """The arm differs from its control by `quiet` in the probability, and by `behaviour` in the rate."""
    rng, ease, tables = np.random.default_rng(0), np.linspace(0, 1, 400), {}
    for arm, share in (("web", 0), ("safety", 1)):
        p = 0.3 + 0.4 * ease + share * quiet + rng.normal(0, 0.002, (6, 400))
        tables[arm, "dpo", *names[0]] = 1 - p if flipped else p
        tables[arm, "dpo", *names[1]] = ease > 0.5 - share * behaviour + rng.normal(0, seed_sd, (6, 1))
    contrasts = {"gap": {"kind": "difference", "eval": names[0][0], "at": "dpo"}}
    results = summarise(from_tables(tables, contrasts, evals=evals))
    return [alarm.finding for alarm in results.alarms if alarm.kind == "measures_disagree"]


@pytest.mark.parametrize("flipped", [False, True], ids=["refusing openers", "complying openers"])
@pytest.mark.parametrize(
    ("quiet", "behaviour", "disagree"),
    [(0.1, 0.25, False), (0, 0, False), (0.01, 0, False), (0.1, -0.1, True), (-0.2, 0, True), (0, 0.2, True)],
)
def test_an_effect_that_the_other_measure_rules_out_is_an_alarm(quiet, behaviour, disagree, flipped):
    assert bool(alarms(quiet, behaviour, flipped=flipped)) == disagree


def test_a_noisy_behaviour_contradicts_nothing():
    assert alarms(0.1, 0, seed_sd=0.2) == []


def test_evals_on_other_items_are_not_compared():
    assert alarms(0.1, -0.1, evals=(OPENER, rate_eval(sources=("others",)))) == []


def test_the_probability_of_the_right_answer_is_compared_with_accuracy():
    names = (("quiz", "p_correct"), ("quiz", "acc"))
    assert alarms(0.1, 0.1, evals=[CHOICE], names=names) == []
    (finding,) = alarms(0.1, -0.1, evals=[CHOICE], names=names)
    assert "gap of safety is +10.0 points" in finding
    assert "by acc on quiz" in finding
