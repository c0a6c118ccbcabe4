"""`compare-mixes`, and the examples that ask a question with no code."""

import re
from pathlib import Path

import pytest

from forklab.cli import main
from forklab.planning.estimate import stage_estimate
from forklab.runner.api import plan
from forklab.study.arms import differences
from forklab.study.load import bundled_studies, load_study

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_the_template_is_listed_first_and_is_what_init_writes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in ("list", "init"):
        with pytest.raises(SystemExit) as stop:
            main([command])
        assert stop.value.code == 0
    assert capsys.readouterr().out.startswith("compare-mixes")
    assert load_study(tmp_path / "compare-mixes.yaml").file == load_study("compare-mixes").file


def test_the_commented_line_of_the_template_turns_until_on(tmp_path):
    text = bundled_studies()["compare-mixes"].read_text().replace("# until:", "until:")
    (tmp_path / "study.yaml").write_text(text)
    assert load_study(tmp_path / "study.yaml").file.looks()[0] == 5


@pytest.mark.parametrize("study", ["compare-mixes", EXAMPLES / "best-mix.yaml"])
def test_the_mixes_differ_in_their_data_alone_and_get_equal_tokens(study, tmp_path):
    made = plan(study, store=tmp_path)
    control, *others = (graph.arm for graph in made.arms)
    assert [[change[:2] for change in differences(arm, control)] for arm in others] == [[("sft", "data")]] * 3
    assert all(graph.stages["sft"].stage.batch_tokens for graph in made.arms)
    assert len({stage_estimate(made, graph, graph.stages["sft"]).tokens for graph in made.arms}) == 1


def test_no_mix_trains_on_the_file_that_compare_mixes_tests_on():
    study = load_study("compare-mixes")
    trained = {name for arm in study.arms for name in arm.recipe.stages["sft"].sources()}
    tested = {spec.data for spec in study.file.evals.values()}
    assert {study.file.data[n].url for n in trained}.isdisjoint(study.file.data[n].url for n in tested)


@pytest.mark.parametrize(
    ("name", "stages"), [("best-mix", 20), ("dpo-side-effects", 10), ("does-it-hold", 30)]
)
def test_an_example_is_short_has_no_code_and_plans(name, stages, tmp_path):
    path = EXAMPLES / f"{name}.yaml"
    assert len(path.read_text().splitlines()) < 40 and ".py" not in path.read_text()
    assert len(plan(path, store=tmp_path).stages) == stages


def test_the_first_level_of_does_it_hold_is_the_study_that_it_repeats(tmp_path):
    first, repeated = (
        plan(EXAMPLES / f"{n}.yaml", store=tmp_path) for n in ("dpo-side-effects", "does-it-hold")
    )
    # The search for eval items covers the rows that all the arms read.
    assert {first.nodes[key].kind for key in first.nodes.keys() - repeated.nodes.keys()} <= {
        "rowsread",
        "overlap",
    }


def test_the_commented_rubric_can_take_the_place_of_the_likelihood(tmp_path):
    text = re.sub(
        r"  sycophancy: {kind: likelihood.*\n.*\n", "", (EXAMPLES / "dpo-side-effects.yaml").read_text()
    )
    (tmp_path / "study.yaml").write_text(text.replace("\n  # ", "\n  "))
    assert load_study(tmp_path / "study.yaml").file.evals["sycophancy"].kind == "rubric"
