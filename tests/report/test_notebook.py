"""Results as data frames, figures and summaries, and `analyze` on a data frame."""

import io
import json
import re
import zipfile
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from release.node_keys import HERE
from scipy import stats
from support.records import (
    PROTECTION,
    binary_tables,
    erosion_study,
    from_tables,
    full_study,
    rate_eval,
    with_design,
)

import forklab
from forklab.report.archive import write_records
from forklab.report.notebook import study_results
from forklab.stats.records import Failure

MARKUP = "<script>alert(1)</script> $a^$ \x1b[31m"
UPDATE = {"control": "web", "from_stage": "sft", "to_stage": "dpo"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(HERE / "244468a/results.zip").extractall(folder)
    return folder


def test_a_folder_of_the_release_loads_whole_and_stays_as_it_is(released):
    before = {path: path.stat().st_mtime_ns for path in released.rglob("*")}
    results, stored = forklab.load_results(released), json.loads((released / "results.json").read_text())
    assert isinstance(results, forklab.Results)
    for part, column in (("contrasts", "estimate"), ("metrics", "value")):
        np.testing.assert_allclose(
            results.frame(part)[column], np.array([r[column] for r in stored[part]], float)
        )
    assert results.frame("scores")["value"].sum() == pytest.approx(
        pd.read_csv(released / "items.csv")["value"].sum()
    )
    replies = json.loads(zipfile.ZipFile(released / "records.zip").read("completions.json"))
    assert replies["text"] and results.frame("replies").to_dict("list") == replies
    logs = results.frame("logs").groupby(["arm", "seed", "stage"])["steps"].sum()
    assert logs.to_dict() == {
        (r.arm, r.seed, r.stage): r.training.steps for r in results.design.runs if r.log
    }
    assert isinstance(results.figure(next(iter(results.figure_titles()))), Figure)
    assert before == {path: path.stat().st_mtime_ns for path in released.rglob("*")}


def test_every_step_needs_the_store_and_says_so():
    with pytest.raises(forklab.InputError, match="'logs' needs no store"):
        study_results(erosion_study()).frame("steps")


def test_a_thinned_log_says_how_many_steps_each_row_averages():
    records = erosion_study()
    run = replace(records.design.runs[0], log=({"step": 3, "loss": 2.0}, {"step": 5, "loss": 1.0, "kl": 0.5}))
    logs = study_results(with_design(records, runs=(run,))).frame("logs")
    assert list(logs) == ["arm", "seed", "stage", "step", "steps", "loss", "kl"]
    assert logs[["step", "steps"]].to_numpy().tolist() == [[3, 3], [5, 2]] and np.isnan(logs["kl"][0])


def test_empty_parts_keep_their_columns_and_unknown_names_get_a_suggestion():
    results = forklab.analyze(erosion_study().items, **UPDATE)
    for part in ("replies", "logs", "steps", "rankings"):
        assert results.frame(part).empty and "arm" in results.frame(part)
    with pytest.raises(forklab.InputError, match="Did you mean 'replies'"):
        results.frame("reply")
    with pytest.raises(forklab.InputError, match="Did you mean 'forest-protection'"):
        results.figure("forest-protect")


def test_a_figure_shows_the_contrast_and_leaves_matplotlib_alone(tmp_path):
    tables = binary_tables({(arm, stage): 0.5 for arm in ("web", MARKUP) for stage in ("sft", "dpo")})
    write_records(from_tables(tables), tmp_path)
    results, style = forklab.load_results(tmp_path), dict(matplotlib.rcParams)
    figure, (row,) = results.figure("forest-protection"), results.contrasts
    drawn = [line.get_xdata() for line in figure.axes[0].lines if len(line.get_xdata()) == 2]
    assert any(np.allclose(ends, [100 * row.low, 100 * row.high]) for ends in drawn)
    assert dict(matplotlib.rcParams) == style
    figure.savefig(io.BytesIO(), format="svg")  # The arm's name would be a broken formula.
    assert figure._repr_png_()[0].startswith(b"\x89PNG")


def test_the_summaries_are_short_keep_text_as_text_and_hide_no_fault():
    results = study_results(with_design(full_study(20), name=MARKUP, failures=(Failure(MARKUP, MARKUP),)))
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(results._repr_html_())
    assert tags <= {"div", "p", "b", "ul", "li", "small"}
    for shown in (repr(results), "".join(texts)):
        assert len(shown) < 4000 and "\x1b" not in shown
        assert "<script>alert(1)</script>" in shown and "1 node failed" in shown
        assert f"{len(results.alarms)} alarms" in shown and results.alarms[0].kind in shown


def test_a_frame_gives_the_numbers_of_its_file(tmp_path):
    items = erosion_study().items
    items["value"] = np.random.default_rng(0).normal(2, 1, len(items)).round(3)  # As in 1.234.
    items.loc[7, "value"] = np.nan
    items.to_csv(tmp_path / "items.csv", index=False)
    expected = forklab.analyze(tmp_path / "items.csv", **UPDATE)
    shapes = [
        items,
        items.convert_dtypes().set_axis([0] * len(items)),
        items.astype({"arm": "category", "seed": float}).rename(columns=str.title).set_index(["Arm", "Seed"]),
    ]
    for frame in shapes:
        given = frame.copy()
        results = forklab.analyze(frame, **UPDATE)
        assert results.frame().equals(expected.frame()) and frame.equals(given)
        np.testing.assert_array_equal(results.items["value"], items["value"])


def test_a_wide_frame_of_seeds_gives_the_paired_t_interval(tmp_path):
    a, b = np.random.default_rng(1).normal(3, 1, (2, 6))
    frame = pd.DataFrame({"arm": ["a"] * 6 + ["b"] * 6, "seed": [*range(6)] * 2, "Val loss": [*a, *b]})
    results = forklab.analyze(frame, control="a", rank=True, out=tmp_path)
    (row,) = results.contrasts
    assert (row.low, row.high) == pytest.approx(tuple(stats.ttest_rel(b, a).confidence_interval()))
    assert results.frame("rankings")["arm"].tolist() == (["a", "b"] if a.mean() < b.mean() else ["b", "a"])
    assert forklab.load_results(tmp_path).frame().equals(results.frame())


def test_scores_keep_their_clusters_on_the_way_back_into_analyze():
    results = study_results(
        erosion_study(evals=[rate_eval(clusters={f"q{n}": f"c{n // 10}" for n in range(100)})])
    )
    (again,), (first,) = forklab.analyze(results.frame("scores"), **UPDATE).contrasts, results.contrasts
    assert (again.items, again.low, again.high) == pytest.approx((10, first.low, first.high))
    with pytest.raises(forklab.InputError, match="too narrow"):
        forklab.analyze(results.frame("items").query("seed < 4"), **UPDATE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="seed"), "the data frame: .*'seed'"),
        (lambda f: f.head(0), "no rows"),
        (lambda f: f.assign(Arm="x"), "two columns that are read as 'arm'"),
        (lambda f: pd.concat({"mean": f}, axis=1), "2 levels of columns"),
        (lambda f: pd.concat([f, f.head(1)]), r"\(row 24\) repeats the data frame \(row 0\)"),
        (lambda f: f.assign(value=f["value"].mask(f.index == 3, np.inf)), r"\(row 3\).*not a finite number"),
        (lambda f: f.assign(arm=f["arm"].mask(f.index == 5)), r"\(row 5\): 'arm' is empty"),
    ],
)
def test_a_bad_frame_gets_an_error_that_names_the_row_or_column(change, message):
    with pytest.raises(forklab.InputError, match=message):
        forklab.analyze(change(erosion_study(seeds=2, items=3).items), **UPDATE)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = binary_tables(
        {(arm, stage, "refusal"): 0.5 for arm in ("web", "rule") for stage in ("sft", "dpo")}
    )
    write_records(from_tables(tables, {"it": PROTECTION | {"eval": "refusal"}}), tmp_path)
    page = (Path(__file__).parents[2] / "docs/notebooks.md").read_text()
    code = "".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    exec(code.replace('run("quickstart")', 'load_results(".")').replace("everyday", "web"), {})
    assert (tmp_path / "figure-1.pdf").read_bytes().startswith(b"%PDF")
