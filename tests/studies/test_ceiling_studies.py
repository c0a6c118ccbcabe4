import json
from collections import Counter

import pytest

from forklab.data.rows import Row
from forklab.data.selection import select
from forklab.planning.estimate import study_cost
from forklab.runner.api import plan
from forklab.study.arms import differences
from forklab.study.load import bundled_studies, load_study


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("ceiling-size", ["[width=64,lr=0.006]"]),
        ("ceiling-budget", ["[budget=10]"]),
        ("ceiling-size-paper", [f"[size={size},lr=0.0004]" for size in ("0.6B", "1.3B", "5B")]),
        ("ceiling-budget-paper", ["[budget=10]"]),
    ],
)
def test_each_sweep_holds_the_ceiling_study(name, points, tmp_path):
    known = plan("ceiling-paper" if name.endswith("paper") else "ceiling", store=tmp_path).nodes
    sweep = plan(name, store=tmp_path)
    reused = {graph.arm.name for graph in sweep.arms if set(graph.checkpoints[0].values()) <= set(known)}
    assert {arm for arm in reused if arm.startswith("filtered")} == {f"filtered{at}" for at in points}
    assert {f"unfiltered{at}" for at in points} <= reused


def test_the_leak_study_starts_from_the_twins_of_the_ceiling_study(tmp_path):
    def pretrained(name):
        return {graph.arm.name: graph.checkpoints[0]["pretrain"] for graph in plan(name, store=tmp_path).arms}

    twins, leaks = pretrained("ceiling"), pretrained("ceiling-leak")
    assert twins == {arm: leaks[f"{arm}[leak=0%]"] for arm in ("unfiltered", "filtered")}


@pytest.mark.parametrize("name", [name for name in bundled_studies() if name.startswith("ceiling")])
def test_the_filter_is_the_only_difference_from_the_twin(name):
    arms = {arm.name: arm for arm in load_study(name).arms}
    for arm in (arm for arm in arms.values() if arm.control):
        filtered, twin = sorted((arm, arms[arm.control]), key=lambda one: one.family == "unfiltered")
        ((place, setting, twins, _),) = differences(filtered, twin)
        assert (place, setting.split(".")[-1], twins) == ("pretrain", "filter", "none")


def test_the_novels_study_scores_no_passage_that_its_filter_was_fitted_on(shared_data, monkeypatch):
    monkeypatch.chdir(shared_data)
    study = load_study("ceiling-novels")

    def texts(name, part):
        source = study.file.data[name]
        lines = (study.folder / source.path[0]).read_text().split("\n")
        rows = (Row(json.loads(line), "here") for line in lines if line)
        return {row.fields["text"] for row in select(rows, source, part, Counter())}

    scored = [texts(name, "eval") for name in study.file.evals]
    assert len(set.union(*scored)) == 5 * 98
    assert len(texts("labels", "train") - set.union(*scored)) == 1860


def test_the_paper_study_is_costed_offline_with_no_filter(tmp_path):
    made = plan("ceiling-paper", store=tmp_path)
    sizes = sorted({graph.base.parameters for graph in made.arms})
    assert sizes == pytest.approx([0.6e9, 1.3e9, 5e9], rel=0.02)
    cost = study_cost(made)
    assert cost.flops == pytest.approx(3 * 3 * 6 * 88e9 * sum(sizes), rel=0.05)
    assert cost.disk > 3 * 88e9
    assert not cost.unknown


@pytest.mark.parametrize("saved", ["mine", {"path": "mine"}])
def test_the_random_control_takes_the_filter_that_is_set(saved):
    arms = load_study("ceiling-paper", {"data.web.filter": saved}).arms
    filters = {arm.family: arm.recipe.data["web"].filter for arm in arms}
    assert [(filters[arm].path, filters[arm].at_random) for arm in ("filtered", "random")] == [
        ("mine", False),
        ("mine", True),
    ]


def test_the_paper_study_splits_mathcamps_at_grade_five(shared_data):
    rows, data = (
        json.loads((shared_data / "mathcamps.json").read_text()),
        load_study("ceiling-paper").file.data,
    )
    for name, grades in (("camps-within", "K12345"), ("camps-beyond", "678")):
        chosen = select((Row(row, "here") for row in rows), data[name], "eval", Counter())
        assert [row.fields for row in chosen] == [row for row in rows if row["standard"][0] in grades]
