"""`forklab fit-mix`, from tables as people save them."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

import forklab
from forklab import InputError, cli
from forklab.report.sections.mixture import weights_yaml


def tables(runs=16):
    rng = np.random.default_rng(0)
    shares = rng.multinomial(100, rng.dirichlet(np.ones(3), runs)) / 100
    index = pd.Index([f"r{n}" for n in range(runs)], name="run")
    scores = rng.normal(-np.log(shares[:, :2] + 0.05), 0.02).round(3)
    return (
        pd.DataFrame(shares, index, ["Web", "code", "<b>maths"]),
        pd.DataFrame(scores, index, ["Web Loss", "=code"]),
    )


def command(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main([str(word) for word in words])
    return stop.value.code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for table, name in zip(tables(), ("mixes.csv", "scores.csv"), strict=True):
        table.to_csv(name)
    return tmp_path


def test_the_command_writes_a_folder_that_report_rebuilds_without_torch(folder, capsys):
    (folder / "new.csv").write_text("name,<b>maths,code,web\n007,10,30,60\n")
    words = ["--better", "lower", "--out", "out", "--goal", "web loss=3", "--goal", "=code=1"]
    assert command("fit-mix", "mixes.csv", "scores.csv", *words, "--predict", "new.csv") == 0
    mixture = json.loads((folder / "out/results.json").read_text())["mixture"]
    assert mixture["trusted"] and mixture["low"] < mixture["predicted"] < mixture["high"]
    assert mixture["weights"] == pytest.approx({"Web": 0.75, "code": 0.22, "<b>maths": 0}, abs=0.12)
    assert f"  Web: {mixture['weights']['Web']}\n" in capsys.readouterr().out
    found = pd.read_csv("out/predictions.csv", dtype={"id": str})
    assert list(found) == ["id", "target", "predicted", "low", "high"]
    assert (set(found["id"]), list(found["target"])) == ({"007"}, ["Web Loss", "'=code", "goal"])
    web, code = -np.log([0.65, 0.35])
    assert list(found["predicted"]) == pytest.approx([web, code, (3 * web + code) / 4], abs=0.05)
    page = (folder / "out/report.html").read_text()
    assert "&lt;b&gt;maths" in page and "<b>maths" not in page

    for name in ("out/report.html", "mixes.csv", "scores.csv"):
        (folder / name).unlink()
    code = "import sys, forklab.cli; forklab.cli.report(__import__('pathlib').Path('out')); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
    assert (folder / "out/report.html").read_text() == page
    assert not (folder / "out/earlier").exists()
    with pytest.raises(InputError, match="holds a fit of mixes"):
        forklab.load_results("out")


def test_shuffled_scores_recommend_nothing_and_earlier_results_are_kept(folder):
    mixes, scores = tables()
    scores = scores.iloc[::-1, :1].set_axis(scores.index)
    first = forklab.fit_mix(mixes, scores, better="higher", out="out", predict=mixes)
    assert [alarm.kind for alarm in first.alarms] == ["direction"]
    mixture = forklab.fit_mix(mixes, scores, better="lower", out="out").mixture
    assert (mixture.trusted, mixture.weights, mixture.predicted) == (False, None, None)
    assert "no mix is recommended" in (folder / "out/report.html").read_text()
    assert (folder / "out/earlier/1/predictions.csv").exists() and not (
        folder / "out/predictions.csv"
    ).exists()


def test_a_users_predictions_are_not_replaced(folder):
    (folder / "predictions.csv").write_text("mine")
    with pytest.raises(InputError, match=r"would replace predictions\.csv"):
        forklab.fit_mix("mixes.csv", "scores.csv", better="lower", out=".", predict="mixes.csv")


def test_units_order_and_other_columns_change_nothing(folder):
    mixes, scores = (table.iloc[:10] for table in tables())
    scores = scores.iloc[:, :1]
    clean = forklab.fit_mix(mixes, scores, better="lower", predict=mixes).predictions
    percent = mixes.map(lambda share: f"{100 * share:.0f}%" if share else "").assign(note="ok", size=150)
    percent.iloc[::-1].to_csv("percent.csv", sep=";", encoding="utf-8-sig")
    scores.assign(seed=range(10), loss_stderr=0.1, empty=np.nan).to_csv("scores.csv", sep=";", decimal=",")
    tokens = (mixes * 2e9).assign(Sum=2e9).reset_index()
    for table, passed_over in (("percent.csv", "'size'"), (tokens, "'Sum'")):
        found = forklab.fit_mix(table, "scores.csv", better="lower", predict=mixes)
        pd.testing.assert_frame_equal(found.predictions, clean, rtol=1e-4)
        assert all(name in str(found.alarms) for name in (passed_over, "'seed'", "'loss_stderr'", "'empty'"))


def test_what_is_odd_about_the_runs_is_said():
    mixes, scores = tables()
    scores = scores.assign(constant=0.5)
    scores.iloc[0, 0], scores.iloc[1, 1] = np.nan, 900
    mixes = mixes.assign(unused=0)
    mixes.iloc[2] *= 2
    asked = pd.DataFrame([["far", 0, 0, 0, 1]], columns=["id", *mixes])
    found = forklab.fit_mix(mixes.iloc[:-1], scores, better="lower", predict=asked)
    kinds = "input unequal_totals fixed_source missing_scores extreme_scores extrapolation"
    assert [alarm.kind for alarm in found.alarms] == kinds.split()
    assert found.predictions.iloc[2].tolist() == ["far", "constant", 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("mixes", "run,a,b\nr0,-1,2\n", {}, r"mixes.csv:2, column 'a'.*below zero"),
        ("mixes", "run,a,b\nr0,1,1\nr1,0,0\n", {}, r"mixes.csv:3: every share is 0"),
        ("mixes", "run,a,b\nr0,1,1\nr1,half,1\n", {}, r"mixes.csv:3, column 'a'.*not a finite number"),
        ("mixes", "run,a,b\nr0,1,1\nr1,NA,1\n", {}, r"mixes.csv:3.*Write 0"),
        ("mixes", "run,a,b\nr0,50%,0.5\n", {}, "no % sign"),
        ("mixes", "run,a,b\nr0,1,1\nr0,1,2\n", {}, r"mixes.csv:3.*already at .*mixes.csv:2"),
        ("mixes", "run,a,b\nx,1,1\n", {}, "must name the same runs"),
        ("mixes", "run,a\nr0,1\n", {}, "2 or more sources"),
        ("mixes", "run,a,b\nr0,1,1\nr1,1,2\n", {}, "fewer than 4 different mixes"),
        ("scores", "run,a\nr0,\n", {"goal": "a"}, "no run"),
        ("scores", "run,loss,accuracy\nr0,1,1\n", {}, "their mean is no goal"),
        ("scores", "run,Goal\nr0,1\n", {}, "Rename it"),
        ("new", "id,web,cod,<b>maths\n1,1,1,1\n", {"predict": "new.csv"}, "Did you mean 'code'"),
        ("new", "id,web,code\n1,1,1\n", {"predict": "new.csv"}, "no column for <b>maths"),
        ("new", "", {"goal": ["Web Los"]}, "Did you mean 'Web Loss'"),
        ("new", "", {"goal": {"Web Loss": 0}}, "weight of 0"),
        ("new", "", {"better": "less"}, "lower .* or higher"),
    ],
)
def test_bad_input_is_named(folder, name, text, options, message):
    (folder / f"{name}.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        forklab.fit_mix("mixes.csv", "scores.csv", out="out", **{"better": "lower", **options})
    assert not (folder / "out").exists()


def test_pasted_weights_read_back():
    weights = {"web": 0.5, "no": 0.25, "2024": 0.2, "a: b #c\n": 0.04999, "é": 1e-5}
    assert YAML().load(weights_yaml(weights | {"unused": 0})) == {"data": weights}
