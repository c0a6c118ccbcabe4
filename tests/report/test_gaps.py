from dataclasses import replace

import numpy as np
import pytest
from support.records import arm, from_tables, grid

from forklab.report.blocks import Gallery, Table
from forklab.report.sections.attempts import attempts
from forklab.report.sections.gaps import gaps
from forklab.stats.records import Detail, EvalInfo
from forklab.stats.results import summarise

GRADES = {"beyond": "777666", "within": "22KK22"}
METRICS = ("pass@1", "pass@2", "confidence", "abstention", "explained_pass@1", "changed")
GUESSES = {"K": 0.1, "2": 0.2, "6": 0.3, "7": 0.4}


def report(section, arms):
    """The random tables behind a section, and its charts and tables by name."""
    rng = np.random.default_rng(0)
    tables = {
        (each.name, stage, name, metric): rng.random((3, 6))
        for each in arms
        for stage in ("sft", "dpo")
        for name in GRADES
        for metric in METRICS
    }
    evals = [
        EvalInfo(name, "task", "pass@1", rates=METRICS, groups={f"q{n}": g for n, g in enumerate(grades)})
        for name, grades in GRADES.items()
    ]
    records = from_tables(tables, {}, arms, evals)
    guessing = {"guessing": {grade: {"pass@1": chance} for grade, chance in GUESSES.items()}}
    details = tuple(Detail(arms[0].name, 0, "sft", name, guessing) for name in GRADES)
    records = replace(records, design=replace(records.design, details=details))
    blocks = section(records, summarise(records)).blocks
    charts = {
        chart.name: chart.data for block in blocks if isinstance(block, Gallery) for chart in block.charts
    }
    rows = {
        block.name: [
            dict(zip(block.columns, (getattr(c, "value", c) for c in row), strict=True)) for row in block.rows
        ]
        for block in blocks
        if isinstance(block, Table)
    }
    return tables, charts, rows


def by_grade(tables, name, stage, metric="pass@1"):
    columns = [("within", [2, 3]), ("within", [0, 1, 4, 5]), ("beyond", [3, 4, 5]), ("beyond", [0, 1, 2])]
    return np.array([100 * tables[name, stage, eval_name, metric][:, at].mean() for eval_name, at in columns])


def gap(tables, stage, point=""):
    return (
        100
        * (
            tables[f"safety{point}", stage, "beyond", "pass@1"]
            - tables[f"web{point}", stage, "beyond", "pass@1"]
        ).mean()
    )


def test_the_gap_by_grade_joins_two_evals_and_follows_the_stages():
    tables, charts, rows = report(gaps, [arm("web"), arm("safety")])
    chart = charts["gaps-safety minus web"]
    assert [label for _, label in chart.ticks] == ["K", "2", "6", "7"]
    for line, stage in zip(chart.lines, ("sft", "dpo"), strict=True):
        assert line.y == pytest.approx(by_grade(tables, "safety", stage) - by_grade(tables, "web", stage))
        assert all(low < y < high for y, (_, low, high) in zip(line.y, line.bars, strict=True))
    assert charts["grades-dpo"].lines[-1].y == pytest.approx([10, 20, 30, 40])
    before, after = (row for row in rows["gaps"] if row["eval"] == "beyond")
    assert (before["gap"], before["change"]) == (pytest.approx(gap(tables, "sft")), "")
    assert after["change"] == pytest.approx(gap(tables, "dpo") - gap(tables, "sft"))


def test_a_sweep_shows_the_gap_at_each_level_against_its_own_control():
    tables, charts, rows = report(gaps, grid(budget=[1, 10, 100]))
    expected = np.array([gap(tables, "dpo", f"[budget={level}]") for level in (1, 10, 100)])
    assert charts["gaps-budget-safety-beyond"].lines[-1].y == pytest.approx(expected)
    changes = [row["change"] for row in rows["gaps-swept"] if row["eval"] == "beyond"]
    assert changes[1:] == pytest.approx(expected[1:] - expected[0])


def test_one_model_gets_confidence_and_explanations_by_grade():
    tables, charts, rows = report(attempts, [arm("web")])
    for line in charts["confidence-web-dpo"].lines:
        assert line.y == pytest.approx(by_grade(tables, "web", "dpo", line.label))
    gains = {row["group"]: row["gain"] for row in rows["explanations"] if row["stage"] == "dpo"}
    expected = by_grade(tables, "web", "dpo", "explained_pass@1") - by_grade(tables, "web", "dpo")
    assert [gains[grade] for grade in "K267"] == pytest.approx(expected)
    assert {row["group"]: row["guess@1"] for row in rows["attempts"]}["6"] == pytest.approx(30)
