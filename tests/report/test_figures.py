"""The figures and folds that go with a decision, checked on the data that they draw."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.records import PROTECTION, binary_tables, from_tables, full_study, rate_eval, with_design

from forklab.report.answer import answer
from forklab.report.sections import completions, contrasts, curves, rankings, scores
from forklab.stats.results import summarise


def charts(make, records):
    return {
        c.name: c.data
        for block in make(records, summarise(records)).blocks
        for c in getattr(block, "charts", ())
    }


def arms_at(means, seeds=10, contrast=None):
    rng = np.random.default_rng(0)
    tables = {(arm, "dpo"): rng.normal(mean, 0.01, (seeds, 1)) for arm, mean in means.items()}
    contrast = contrast or {"kind": "difference", "eval": "bench", "at": "dpo", "margin": 0.05}
    return tables, from_tables(tables, {"c": contrast}, evals=[rate_eval(better={"refusal": "lower"})])


def test_the_first_sentence_holds_the_whole_decision_in_the_users_direction():
    _, records = arms_at({"web": 0.5, "up": 0.7, "same": 0.5, "down": 0.3})
    assert answer(summarise(records))[0].text.startswith(
        "`down` is better than the control in refusal on `bench` after `dpo`; `up` is worse; "
        "and `same` is the same, to within 5.0 points.\nThe largest gain"
    )
    _, few = arms_at({"web": 0.5, "up": 0.7, "down": 0.3}, seeds=3)
    assert answer(summarise(few))[0].provisional


def test_a_score_has_its_own_interval_and_twenty_arms_get_a_row_each():
    for count in (2, 20):
        tables, records = arms_at({"web": 0.5} | {f"arm {n}": n / 40 for n in range(2, count + 1)})
        data = charts(scores.scores, records)["scores-bench"]
        drawn = [(row.low, row.high) for row in data.rows]
        expected = [
            stats.ttest_1samp(100 * table[:, 0], 0).confidence_interval() for table in tables.values()
        ]
        expected.sort(key=sum)  # Lower is better, and the best arm comes first.
        assert np.array(drawn) == pytest.approx(np.array(expected))


def test_each_look_is_drawn_as_it_was_reported_then():
    tables, records = arms_at({"web": 0.5, "safety": 0.5})
    early = from_tables({cell: table[:5] for cell, table in tables.items()}, records.design.contrasts)
    studies = [with_design(each, looks=(5, 10, 20)) for each in (early, records)]
    (line,) = charts(contrasts.looks, studies[1])["looks-c-bench"].lines
    rows = [summarise(study).contrasts[0] for study in studies]
    assert np.array(line.bars)[:, 1:] == pytest.approx(100 * np.array([(row.low, row.high) for row in rows]))


def test_a_ranking_is_drawn_as_the_distance_behind_the_best():
    ranking = {"kind": "ranking", "eval": "bench", "at": "dpo"}
    _, records = arms_at({"web": 0.5, "up": 0.7, "down": 0.3}, contrast=ranking)
    rows = charts(rankings.rankings, records)["ranking-c-bench"].rows
    assert [(row.label, round(row.value, -1), row.bold) for row in rows] == [
        ("down", 0, True),
        ("web (control)", 20, False),
        ("up", 40, False),
    ]


def test_dpo_shows_its_margin_and_a_matched_contrast_its_scores_against_that():
    rates = {
        (arm, at): rate
        for arm in ("web", "safety")
        for at, rate in (("sft", 0.9), ("dpo@10", 0.7), ("dpo", 0.5))
    }
    records = from_tables(binary_tables(rates, seed_sd=0), {"c": PROTECTION | {"to": "dpo@train/margin=0.7"}})

    def log(speed):
        return tuple({"step": n + 1.0, "loss": 1.0, "margin": speed * n} for n in range(20))

    runs = (replace(run, log=log(0.1 if run.arm == "web" else 0.05)) for run in records.design.runs)
    records = with_design(records, runs=tuple(runs))
    assert max(
        y for line in charts(curves.training, records)["training-dpo-margin"].lines for y in line.y
    ) == pytest.approx(1.9)
    (data,) = charts(curves.against_progress, records).values()
    means = {line.label: (line.x[0], line.y[0]) for line in data.lines if not line.faint}
    assert means == {"web (control)": pytest.approx((1, 70)), "safety": pytest.approx((0.5, 70))}
    assert data.marks[0][0] == 0.7


def test_replies_to_one_prompt_stand_side_by_side():
    records = full_study(items=40)
    folds = completions.side_by_side(records, summarise(records)).blocks[1:]
    _, differing, _ = next(fold for fold in folds if fold.title == "`bench` after `dpo`").examples
    assert [heading.split(":")[0] for heading, _ in differing.replies] == ["web", "safety", "maths"]
    assert {("100.0%" in heading, "can't" in text) for heading, text in differing.replies} == {
        (True, True),
        (False, False),
    }
