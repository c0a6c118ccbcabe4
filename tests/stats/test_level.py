import numpy as np
import pytest
from scipy import stats
from support.records import from_tables, rate_eval
from support.studies import tiny_study

import forklab
from forklab.errors import InputError
from forklab.report.answer import answer
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

SCORES = np.array([0.95, 0.97, 0.96, 0.98, 0.93])


def summary(value):
    contrast = {"kind": "level", "eval": "f", "at": "sft", "value": value, "margin": 0.1}
    tables = {("web", "sft", "f", "R"): SCORES[:, None]}
    return summarise(from_tables(tables, {"level": contrast}, evals=[EvalInfo("f", "custom", "R")]))


@pytest.mark.parametrize(
    ("value", "verdict"), [(0, "higher"), (0.64, "higher"), (1, "equivalent"), (2, "lower")]
)
def test_it_is_the_one_sample_t_test(value, verdict):
    (row,), test = summary(value).contrasts, stats.ttest_1samp(SCORES, value)
    assert (row.verdict, row.against, row.against_value) == (verdict, None, value)
    assert (row.p, row.arm_value) == pytest.approx((test.pvalue, SCORES.mean()))
    assert (row.low + value, row.high + value) == pytest.approx(test.confidence_interval())


def test_the_answer_gives_the_value_and_the_score():
    (statement,) = (found for found in answer(summary(0.64)) if found.topic == "level")
    assert "R on `f` in `web` is above 0.64" in statement.text
    assert statement.text.endswith("The score is 0.958.")


def of_rates(tables, **contrast):
    contrast = {"kind": "level", "eval": "a", "at": "sft"} | contrast
    cells = {("web", "sft", name): table for name, table in tables.items()}
    return summarise(from_tables(cells, {"level": contrast}, evals=list(map(rate_eval, tables)))).contrasts


@pytest.mark.parametrize(
    ("score", "items", "value", "verdict"),
    [
        (1, 10, 0.9, "inconclusive"),
        (1, 60, 0.9, "higher"),
        (1, 10, 1, "inconclusive"),
        (1, 300, 1, "equivalent"),
        (0, 10, 0.01, "inconclusive"),
        (0, 60, 0.1, "lower"),
        (0, 300, 0, "equivalent"),
    ],
)
def test_a_rate_at_an_end_gets_the_exact_binomial_interval(score, items, value, verdict):
    (row,) = of_rates({"a": np.full((5, items), float(score))}, value=value, margin=0.02)
    exact = stats.binomtest(score * items, items, value, "greater" if score else "less")
    assert row.verdict == verdict
    assert row.p == pytest.approx(min(1, 2 * exact.pvalue))
    assert (row.low + value, row.high + value) == pytest.approx(
        stats.binomtest(score * items, items).proportion_ci(), abs=1e-9
    )
    assert ("more items" in row.next_step) == (verdict == "inconclusive")


@pytest.mark.parametrize("value", [0, 0.5, 1])
def test_the_bounds_of_a_rate_stay_between_0_and_1(value):
    table = np.ones((3, 8))
    table[0, -1] = 0
    (high,), (low,) = (of_rates({"a": scores}, value=value) for scores in (table, 1 - table))
    assert (low.low + value, high.high + value) == pytest.approx((0, 1))


def test_with_minus_the_value_is_that_of_the_gap_alone():
    (row,) = of_rates({"a": np.ones((5, 10)), "b": np.ones((5, 10))}, minus="b", value=0, margin=0.05)
    unseen = 1 - stats.binomtest(10, 10).proportion_ci().low
    assert (row.eval, row.verdict) == ("a minus b", "inconclusive")
    assert (row.low, row.high) == pytest.approx((-unseen, unseen))


def test_a_score_that_is_exactly_the_value_is_called_so():
    contrast = {"kind": "level", "eval": "f", "at": "sft", "value": 1}
    tables, evals = {("web", "sft", "f", "R"): np.ones((5, 1))}, [EvalInfo("f", "custom", "R")]
    found = answer(summarise(from_tables(tables, {"level": contrast}, evals=evals)))
    assert any("in `web` was exactly 1 wherever" in statement.text for statement in found)


def test_a_percentage_for_a_rate_is_refused(tmp_path):
    contrasts = {"c": {"kind": "level", "eval": "refusal", "at": "sft", "value": 90}}
    with pytest.raises(InputError, match=r"contrasts\.c\.value.*give 0\.9"):
        forklab.plan(tiny_study(tmp_path, replace={"contrasts": contrasts}), store=tmp_path / "store")
