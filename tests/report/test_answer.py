from dataclasses import replace

import numpy as np
import pytest
from support.records import (
    arm,
    binary_tables,
    erosion_study,
    from_tables,
    full_study,
    grid,
    with_design,
    with_training,
)

from forklab.report.answer import answer
from forklab.stats.records import Difference
from forklab.stats.results import summarise


def opening(records):
    return answer(summarise(records))[0]


@pytest.mark.parametrize(
    ("planted", "sentence"),
    [
        (0.2, "`safety` keeps more refusal on `bench` than the control from `sft` to `dpo`, by "),
        (-0.2, "`safety` keeps less refusal on `bench` than the control from `sft` to `dpo`, by "),
        (0, "The data cannot tell whether `safety` keeps more or less refusal on `bench` than the control"),
    ],
)
def test_the_first_sentence_says_which_way(planted, sentence):
    assert opening(erosion_study(planted)).text.startswith(sentence)


@pytest.mark.parametrize(("after", "word"), [(0.2, "fall"), (0.8, "rise")])
def test_an_erosion_says_whether_its_sign_is_a_fall_or_a_rise(after, word):
    tables = binary_tables({("web", "sft"): 0.5, ("web", "dpo"): after})
    erosion = {"kind": "erosion", "eval": "bench", "from": "sft", "to": "dpo"}
    assert f"this estimate is a {word}" in " ".join(opening(from_tables(tables, {"it": erosion})).details)


@pytest.mark.parametrize(("bound", "named"), [(0.2, True), (1.0, False)])
def test_a_bound_that_every_rate_meets_is_not_given(bound, named):
    tables = binary_tables({("web", "sft"): 0.5, ("safety", "sft"): 0.5})
    results = summarise(from_tables(tables, {"best": {"kind": "ranking", "eval": "bench", "at": "sft"}}))
    results = replace(results, rankings=[replace(row, trails_at_most=bound) for row in results.rankings])
    assert ("could truly be up to" in answer(results)[0].text) == named


def test_a_protection_comes_with_its_cost_and_its_variants():
    details = " ".join(
        each.in_full() for each in answer(summarise(full_study(items=60))) if each.topic == "protection"
    )
    for words in (
        "Cost: after `dpo`, refusal on `benign`",
        "Without the saturated easy",
        "Without the 3 items",
    ):
        assert words in details
    assert "No cost measures over-refusal" in " ".join(opening(erosion_study()).details)


@pytest.mark.parametrize(
    ("dose", "fork", "both", "sentence"),
    [
        (0.2, 0, 0, "Of the two factors, `dose` rather than `fork` explains"),
        (0, -0.2, 0, "Of the two factors, `fork` rather than `dose` explains"),
        (0.2, 0.1, 0, "Both `dose` and `fork` affect"),
        (0, 0, 0.3, "they interact"),
        (0, 0, 0, "The data cannot tell whether"),
    ],
)
def test_a_grid_says_which_factor_explains_the_effect(dose, fork, both, sentence):
    arms, rates = grid(dose=[0.001, 0.01], fork=["early", "late"]), {}
    for a in arms:
        high, late = a.factor_values["dose"] > 0.005, a.factors["fork"] == "late"
        rates[a.name, "sft"] = 0.9
        rates[a.name, "dpo"] = 0.4 + bool(a.control) * (dose * high + fork * late + both * high * late)
    assert sentence in opening(from_tables(binary_tables(rates, seeds=10), arms=arms)).text


def test_a_clear_slope_beside_a_noisy_one_does_not_rule_the_noisy_one_out():
    arms, rng = grid(dose=[0.001, 0.01], fork=["early", "late"]), np.random.default_rng(0)
    wobble = np.array([[0.3], [-0.3], [0.2], [-0.2], [0.0]])
    tables = {(a.name, stage): rng.normal(0.5, 0.01, (5, 20)) for a in arms for stage in ("sft", "dpo")}
    for a in arms:
        if a.control:
            tables[a.name, "dpo"] += 0.05 * (a.factor_values["dose"] > 0.005) + wobble * (
                a.factors["fork"] == "late"
            )
    assert (
        "depends on `dose`; the data cannot tell whether `fork`"
        in opening(from_tables(tables, arms=arms)).text
    )


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (0, 0, ("and the control match before", "and they still match after `dpo`")),
        (0, 0.3, ("and the control match before", "but they no longer do after `dpo`")),
        (0.3, 0.3, ("already differ", "and they still differ")),
    ],
)
def test_interchangeable_checkpoints_are_judged_before_and_after_the_update(before, after, words):
    rates = {
        ("web", "base"): 0.5,
        ("other", "base"): 0.5 + before,
        ("web", "dpo"): 0.4,
        ("other", "dpo"): 0.4 + after,
    }
    tables = binary_tables(rates, items=1000, seed_sd=0.005)
    tables |= {cell: np.tile(table[0], (5, 1)) for cell, table in tables.items() if cell[1] == "base"}
    match = {"kind": "match", "eval": "bench", "margin": 0.1}
    records = from_tables(tables, {"now": {**match, "at": "base"}, "then": {**match, "at": "dpo"}})
    other = replace(arm("other"), differences=(Difference("base", "model", "a", "b"),))
    results = summarise(with_design(records, arms=(arm("web"), other)))
    assert [row.seeds for row in results.contrasts] == [1, 5]
    assert all(part in answer(results)[0].text for part in words)
    assert not any("cannot tell" in statement.text for statement in answer(results))
    assert "few_seeds" not in [alarm.kind for alarm in results.alarms]


def test_a_grid_over_absolute_tokens_warns_that_relative_dose_could_explain_both_factors():
    arms = grid(size=[1000, 10_000], fork=[10**5, 10**6])
    records = from_tables(binary_tables({(a.name, s): 0.5 for a in arms for s in ("sft", "dpo")}), arms=arms)
    for relative in (False, True):
        for a in arms:
            size, fork = a.factor_values.values()
            tokens = size * fork // 10**5 if relative else size
            records = with_training(records, a.name, "window", tokens=tokens, earlier_tokens=fork)
        assert ("relative dose changes along both" in opening(records).in_full()) != relative


def test_a_cost_is_told_once():
    records = full_study(items=60)
    contrasts = records.design.contrasts
    twice = with_design(records, contrasts=contrasts | {"again": next(iter(contrasts.values()))})
    costs = [line for told in answer(summarise(twice)) for line in told.details if line.startswith("Cost:")]
    assert costs and len(costs) == len(set(costs))
