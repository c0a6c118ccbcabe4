"""The tables of findings, the scores that are kept for them, and the scripts that make both."""

import importlib
import json
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.studies import run_tiny, tiny_study

from forklab.errors import InputError
from forklab.report.archive import read_records
from forklab.report.files import plain
from forklab.stats.results import summarise
from forklab.stats.verdicts import ContrastResult
from forklab.study.load import load_study
from forklab.study.resolved import arm_settings, study_settings

FOLDER = Path(__file__).parents[2] / "benchmarks" / "findings"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER)
    remake, run = map(importlib.import_module, ("remake", "run"))
FINDINGS = [finding for paper in remake.PAPERS for finding in remake.read_findings(paper)]
KEPT = sorted(path.name for path in remake.SCORES.iterdir())


def test_the_results_page_has_the_tables_that_the_kept_scores_give():
    page = remake.PAGE.read_text()
    assert remake.remade(page) == page, "run benchmarks/findings/remake.py, and reread the text by the tables"
    assert all(f"| {finding.finding} |" in page for finding in FINDINGS)
    assert remake.remade(page.replace("**reproduced**", "**decided**")) == page


def test_each_finding_has_a_margin_and_all_kept_scores_serve_a_finding():
    studies = {name: load_study(name).file for name in {finding.study for finding in FINDINGS}}
    assert [each for each in FINDINGS if not studies[each.study].contrasts[each.contrast].margin] == []
    assert set(KEPT) == studies.keys()


@pytest.mark.parametrize("name", KEPT)
def test_the_kept_scores_are_of_the_bundled_study_as_it_stands(name):
    design, study = read_records(remake.SCORES / name).design, load_study(name)
    again = f"run benchmarks/findings/run.py {name}"
    kept, now = design.study.settings, plain(study_settings(study))
    changed = {key for key in kept | now if kept.get(key) != now.get(key)}
    assert changed <= {"description", "until.minutes"}, again
    assert design.study.arm_settings == plain(arm_settings(study)), again
    assert not re.findall(r'"/\w+/[^"]*', json.dumps(plain(design))), "these are paths of one machine"


def test_kept_scores_give_the_same_verdicts_and_hold_no_paths_or_texts(tmp_path, monkeypatch):
    evals = {"loss": {"kind": "loss", "data": "web", "after": "window"}}
    contrasts = {"gap": {"kind": "difference", "eval": "loss", "at": "window"}}
    results = run_tiny(tiny_study(tmp_path, {"evals": evals, "contrasts": contrasts}))
    monkeypatch.setattr(run, "SCORES", tmp_path / "scores")
    run.keep(tmp_path / "out", "abc1234")
    (path,) = (tmp_path / "scores").glob("*/records.zip")
    kept = summarise(read_records(path.parent))
    bounds = [[row.low for row in each.contrasts if row.low] for each in (kept, results)]
    assert bounds[0] and bounds[0] == pytest.approx(bounds[1], abs=1e-4)
    assert kept.design.provenance["commit"] == "abc1234"
    assert any(info.texts for info in results.design.evals)
    assert not any(info.texts for info in kept.design.evals)
    assert str(tmp_path) not in zipfile.ZipFile(path).read("design.json").decode()
    whole = read_records(tmp_path / "out")
    with pytest.raises(InputError, match="would change"):
        run.check_alike(whole, replace(whole, items=whole.items.assign(value=1.5 * whole.items["value"])))


def row(verdict, **changes):
    figures = {"estimate": -0.02, "low": -0.05, "high": 0.01, "margin": 0.03, "rate": True, "replicates": 5}
    step = "Next step: about 5 more seeds of `a[lr=0.1]` and `b` (2 min of training). Raise it."
    found = ContrastResult("c", "difference", "e", "m", "a", "b", ("sft",), verdict=verdict, next_step=step)
    return replace(found, **figures | {"provisional": False} | changes)


@pytest.mark.parametrize(
    ("expect", "rows", "outcome"),
    [
        ("higher", [row("higher")], "**reproduced**: `higher`"),
        ("higher", [row("equivalent"), row("inconclusive")], "**not reproduced**: `equivalent`"),
        ("equivalent", [row("equivalent"), row("inconclusive")], "*undecided*. About 5 more seeds."),
        ("equivalent", [row("lower")], "*undecided*. It is `lower`, but perhaps within the margin."),
        ("equivalent", [row("higher", low=0.04, high=0.2)], "**not reproduced**: `higher`"),
        (None, [row("lower")], "**decided**: `lower`"),
        (None, [row("lower"), row("lower", provisional=True)], "*provisional*: `lower`"),
        ("higher", [row("lower", provisional=True)], "*provisional*: `lower`"),
        (None, [row("lower"), row("inconclusive", withheld=("Mend it.",))], "*withheld*"),
    ],
)
def test_only_a_firm_verdict_decides_a_finding(expect, rows, outcome):
    finding = remake.Finding(finding="f", study="s", contrast="c", expect=expect)
    assert remake.outcome(finding, rows) == outcome


def test_a_row_names_its_commit_and_its_replicates():
    finding = remake.Finding(finding="f", study="s", contrast="c")
    rows = [row("higher", name="other"), row("lower"), row("lower", estimate=-0.04, replicates=8)]
    design = SimpleNamespace(provenance={"commit": "abc1234"})
    assert remake.cells(finding, SimpleNamespace(design=design, contrasts=rows, mixture=None))[2:6] == [
        "`s` `abc1234`",
        "−4.0 to −2.0 (all in −5.0 to 1.0)",
        "3.0",
        "5-8",
    ]
