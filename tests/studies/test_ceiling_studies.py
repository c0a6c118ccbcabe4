import json
from collections import Counter

import pytest

from forklab.data.rows import Row
from forklab.data.selection import select
from forklab.planning.estimate import study_cost
from forklab.runner.api import plan
from forklab.study.differences import differences
from forklab.study.load import load_study


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(
    ("name", "point"),
    [("ceiling-size", "[width=64]"), ("ceiling-budget", "[budget=10]"), ("ceiling-leak", "[leak=0%]")],
)
def test_one_point_of_each_sweep_is_the_ceiling_study(name, point, tmp_path):
    known, sweep = plan("ceiling", store=tmp_path).nodes, plan(name, store=tmp_path)
    reused = {cell.arm for cell in sweep.evals.cells} - {
        c.arm for c in sweep.evals.cells if c.key not in known
    }
    assert {arm for arm in reused if arm.startswith("filtered")} == {f"filtered{point}"}
    assert f"unfiltered{point}" in reused


@pytest.mark.parametrize(
    "name", ["ceiling", "ceiling-size", "ceiling-budget", "ceiling-leak", "ceiling-paper"]
)
def test_the_filter_is_the_only_difference_from_the_twin(name):
    arms = {arm.name: arm for arm in load_study(name).arms}
    for arm in (arm for arm in arms.values() if arm.control):
        ((place, setting, twins, _),) = differences(arm, arms[arm.control])
        assert (arm.family, place, setting.split(".")[-1], twins) == (
            "filtered",
            "pretrain",
            "filter",
            "none",
        )


def test_the_paper_study_is_costed_offline_with_no_filter(tmp_path):
    made = plan("ceiling-paper", store=tmp_path)
    sizes = sorted({graph.base.parameters for graph in made.arms})
    assert sizes == pytest.approx([0.6e9, 1.3e9, 5e9], rel=0.02)
    cost = study_cost(made)
    assert cost.flops == pytest.approx(2 * 6 * 88e9 * sum(sizes), rel=0.05)
    assert cost.disk > 2 * 88e9
    assert not cost.unknown


def test_the_paper_study_splits_mathcamps_at_grade_five(shared_data):
    rows, data = (
        json.loads((shared_data / "mathcamps.json").read_text()),
        load_study("ceiling-paper").file.data,
    )
    for name, grades in (("camps-within", "K12345"), ("camps-beyond", "678")):
        chosen = select((Row(row, "here") for row in rows), data[name], "eval", Counter())
        assert [row.fields for row in chosen] == [row for row in rows if row["standard"][0] in grades]
