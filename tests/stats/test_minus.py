"""A contrast on one eval minus the same contrast on another."""

from itertools import product

import numpy as np
import pytest
from scipy import stats
from support.records import from_tables, rate_eval
from support.studies import run_tiny, tiny_study

import forklab
from forklab.errors import InputError
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

MINUS = {"kind": "difference", "eval": "hard", "minus": "easy", "at": "dpo"}


def results(hard, easy, contrast=MINUS):
    """Each is the arm's lead over a control at zero, as seeds × items."""
    tables = {}
    for name, lead in (("hard", hard), ("easy", easy)):
        tables |= {("web", "dpo", name): 0 * lead, ("safety", "dpo", name): lead}
        tables |= {(arm, "sft", name): 0 * lead for arm in ("web", "safety")}
    evals = [rate_eval(name, rates=(), better={"refusal": "lower"}) for name in ("hard", "easy")]
    return summarise(from_tables(tables, {"c": contrast}, evals=evals))


@pytest.mark.parametrize(
    "contrast", [MINUS, {"kind": "protection", "eval": "hard", "minus": "easy", "from": "sft", "to": "dpo"}]
)
def test_over_seeds_it_is_a_paired_t_test(contrast):
    rng = np.random.default_rng(0)
    easy = rng.normal(1, 1, (5, 1))
    hard = easy + rng.normal(0.5, 0.1, (5, 1))
    row, *singles = results(hard, easy, contrast).contrasts
    test = stats.ttest_rel(hard[:, 0], easy[:, 0])
    assert (row.low, row.high, row.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
    assert (row.eval, row.verdict, row.outcome, row.primary) == (
        "hard minus easy",
        "higher",
        "different",
        True,
    )
    assert [(one.estimate, one.primary) for one in singles] == [
        (pytest.approx(hard.mean()), False),
        (pytest.approx(easy.mean()), False),
    ]


def test_the_items_of_both_evals_widen_it():
    rng = np.random.default_rng(1)
    hard, easy = rng.normal(1, 2, 30), rng.normal(0, 1, 50)
    row = results(np.tile(hard, (5, 1)), np.tile(easy, (5, 1))).contrasts[0]
    welch = stats.ttest_ind(hard, easy, equal_var=False)
    assert (row.low, row.high) == pytest.approx(tuple(welch.confidence_interval()))


def test_a_ranking_keeps_gaps_of_rates_below_zero():
    rng = np.random.default_rng(2)
    shares = {("web", "hard"): 0.2, ("web", "easy"): 0.9, ("safety", "hard"): 0.6, ("safety", "easy"): 0.9}
    tables = {(arm, "dpo", name): 1.0 * (rng.random((5, 50)) < p) for (arm, name), p in shares.items()}
    contrasts, evals = {"c": MINUS | {"kind": "ranking"}}, [rate_eval("hard"), rate_eval("easy")]
    ranked = summarise(from_tables(tables, contrasts, evals=evals)).rankings[:2]
    gaps = [
        tables[arm, "dpo", "hard"].mean() - tables[arm, "dpo", "easy"].mean() for arm in ("safety", "web")
    ]
    assert [(row.arm, row.rank) for row in ranked] == [("safety", 1), ("web", 2)]
    assert [row.estimate for row in ranked] == pytest.approx(gaps)


def test_another_judge_subtracts_too():
    rng, judges = np.random.default_rng(3), {"refusal": "wording", "refusal_b": "patterns"}
    cells = product(("web", "safety"), ["dpo"], ("hard", "easy"), judges)
    tables = {cell: rng.random((5, 20)) for cell in cells}
    evals = [rate_eval(name, rates=tuple(judges), judges=judges) for name in ("hard", "easy")]
    (variant,) = summarise(from_tables(tables, {"c": MINUS}, evals=evals)).contrasts[0].variants
    hard, easy = (
        (tables["safety", "dpo", name, "refusal_b"] - tables["web", "dpo", name, "refusal_b"]).mean()
        for name in ("hard", "easy")
    )
    assert (variant.label, variant.estimate) == ("as judged by patterns", pytest.approx(hard - easy))


def test_a_study_reports_it_and_refuses_what_cannot_be_subtracted(tmp_path):
    evals = {
        "hard": {"kind": "loss", "data": "chats", "view": "chat"},
        "easy": {"kind": "loss", "data": "chats"},
        "moved": {"kind": "update_norm"},
    }

    def study(**changes):
        contrasts = {"c": MINUS | {"at": "sft"} | changes}
        return tiny_study(tmp_path, replace={"evals": evals, "contrasts": contrasts})

    for changes, message in [
        ({"minus": "moved"}, "contrasts.c.minus.*cannot be subtracted"),
        ({"minus": "esay"}, "contrasts.c.minus.*'easy'"),
        ({"minus": "hard"}, "one other eval"),
    ]:
        with pytest.raises(InputError, match=message):
            forklab.plan(study(**changes), store=tmp_path / "store")
    row, hard, easy = run_tiny(study()).contrasts
    assert row.estimate == pytest.approx(hard.estimate - easy.estimate)
    assert "hard minus easy" in (tmp_path / "out" / "report.html").read_text()


def test_a_gap_between_two_metrics_of_one_model_is_paired_by_seed():
    rng = np.random.default_rng(0)
    drawn = {key: rng.normal(size=(5, 1)) for key in product(("web", "safety"), ("R_inv", "R_vis"))}
    tables = {(arm, "dpo", "f", metric): values for (arm, metric), values in drawn.items()}
    gap = {"eval": "f", "metric": "R_inv - R_vis", "at": "dpo"}
    own, control = ((drawn[arm, "R_inv"] - drawn[arm, "R_vis"])[:, 0] for arm in ("safety", "web"))
    for contrast, test in (
        ({"kind": "difference"}, stats.ttest_rel(own, control)),
        ({"kind": "level", "arm": "safety", "value": 0}, stats.ttest_1samp(own, 0)),
    ):
        records = from_tables(tables, {"c": gap | contrast}, evals=[EvalInfo("f", "fates", "R_inv")])
        (row,) = summarise(records).contrasts
        assert (row.low, row.high, row.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
