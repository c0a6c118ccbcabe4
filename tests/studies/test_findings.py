"""The tables of findings, and the script that makes them."""

import runpy
from pathlib import Path

import pytest

from forklab.stats.verdicts import ContrastResult
from forklab.study.load import load_study

FOLDER = Path(__file__).parents[2] / "benchmarks" / "findings"
SCRIPT = runpy.run_path(str(FOLDER / "run.py"))


@pytest.mark.parametrize("paper", sorted(path.stem for path in FOLDER.glob("*.yaml")))
def test_each_finding_is_a_contrast_with_a_margin_and_stands_on_the_results_page(paper):
    findings, page = SCRIPT["read_findings"](paper), (FOLDER.parents[1] / "docs" / "results.md").read_text()
    studies = {name: load_study(name).file for name in {finding.study for finding in findings}}
    for finding in findings:
        assert studies[finding.study].contrasts[finding.contrast].margin, finding
        assert f"| {finding.finding} |" in page


@pytest.mark.parametrize(
    ("expect", "verdicts", "outcome"),
    [
        ("higher", ["higher"], "**reproduced**: `higher`"),
        ("higher", ["equivalent"], "**not reproduced**: `equivalent`"),
        ("equivalent", ["equivalent", "inconclusive"], "*undecided*. 5 more seeds (2 min of training)."),
        (
            "equivalent",
            ["lower", "inconclusive"],
            "*undecided*. It is `lower`, but perhaps by less than the margin.",
        ),
        (None, ["lower"], "**decided**: `lower`"),
        (None, ["inconclusive"], "*undecided*. 5 more seeds (2 min of training)."),
    ],
)
def test_the_outcome_follows_from_the_verdicts(expect, verdicts, outcome):
    finding = SCRIPT["Finding"](finding="f", study="s", contrast="c", expect=expect)
    figures = {
        "estimate": -0.02,
        "low": -0.05,
        "high": 0.01,
        "rate": True,
        "provisional": False,
        "margin": 0.03,
    }
    rows = [
        ContrastResult(
            name,
            "difference",
            "e",
            "m",
            "a",
            "b",
            ("sft",),
            verdict=verdict,
            next_step="Next step: 5 more seeds of a[lr=0.1] and b (2 min of training). Raise it.",
            **figures,
        )
        for name, verdict in [("other", "higher"), *(("c", verdict) for verdict in verdicts)]
    ]
    cells = SCRIPT["cells"](finding, rows)
    assert cells[-1] == outcome
    assert cells[3].startswith("−2.0") and cells[3].endswith("−5.0 to 1.0)")


def test_an_equivalence_is_refuted_by_an_interval_beyond_its_margin():
    finding = SCRIPT["Finding"](finding="f", study="s", contrast="c", expect="equivalent")
    figures = {"low": 0.04, "high": 0.2, "margin": 0.03, "provisional": False}
    row = ContrastResult("c", "difference", "e", "m", "a", "b", ("sft",), verdict="higher", **figures)
    assert SCRIPT["outcome"](finding, [row]) == "**not reproduced**: `higher`"
