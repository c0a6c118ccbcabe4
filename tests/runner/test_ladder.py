"""A study with `ladder`."""

import io
import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console
from support.studies import run_tiny, tiny_study, write_jsonl

import forklab
from forklab.errors import InputError
from forklab.planning.ladder import with_best
from forklab.planning.plan_view import describe_plan
from forklab.report.answer import answer
from forklab.report.archive import read_records
from forklab.runner.collect import collect
from forklab.runner.ladder import next_size
from forklab.runner.looks import current_plan
from forklab.stats.contrasts.targets import set_aside
from forklab.stats.indexing import index_scores
from forklab.stats.records import Failure, Records, Size
from forklab.stats.results import summarise
from forklab.stats.sizes.places import places_at
from forklab.store.claims import kept_runs
from forklab.store.store import Store
from forklab.study.load import load_study

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/ladder.py"))
SMALL, LARGE = {"set": {"window.steps": 3}}, {"set": {"window.steps": 6, "base.init.width": 32}, "arms": 2}
RANKING = {"kind": "ranking", "eval": "loss", "at": "window"}


def ladder_study(folder, **sections):
    """The arms differ in their rate, and the control's is too low to learn."""
    folder.mkdir(exist_ok=True)
    write_jsonl(folder / "test.jsonl", [{"text": f"It is about rain, {n}."} for n in range(12)])
    sections = {
        "seeds": [0, 1],
        "stages": {"window": {"kind": "pretrain", "data": "web", "seq_len": 32, "batch_size": 2, "lr": 1e-5}},
        "arms": {"still": {}, "slow": {"window": {"lr": 1e-3}}, "fast": {"window": {"lr": 1e-2}}},
        "evals": {"loss": {"kind": "loss", "data": "test"}},
        "contrasts": {"best": RANKING},
        "ladder": [SMALL, LARGE],
    } | sections
    return tiny_study(folder, sections, data={"test": {"path": "test.jsonl"}})


def plan_text(study):
    text = io.StringIO()
    Console(file=text, width=400).print(describe_plan(forklab.plan(study, store=study.parent / "store")))
    return text.getvalue()


def test_a_ladder_promotes_the_best_arms_and_is_cached_and_rebuilt(tmp_path):
    study = ladder_study(tmp_path)
    assert "size 1: 3 arms × 2 seeds" in (text := plan_text(study)) and "size 2: 2 arms × 2 seeds" in text
    results = run_tiny(study)
    ran = {(node.arm, node.seed) for node in results.nodes}
    small = {(f"{arm}[size=1]", seed) for arm in ("still", "slow", "fast") for seed in (1000, 1001)}
    assert ran == small | {(arm, seed) for arm in ("slow", "fast") for seed in (0, 1)}
    assert results.sizes.leaders == {"1": "fast", "2": "fast"} and results.sizes.agreement[0].pairs == 1
    assert [row.arm for row in results.rankings] == ["fast", "slow"]
    assert results.sizes.at("2")[0].estimate == results.rankings[0].estimate
    assert forklab.load_results(tmp_path / "out").sizes == results.sizes
    claimed = {
        key for claim in kept_runs(Store(tmp_path / "store")) if claim.results for key in claim.weights
    }
    assert {node.key for node in results.nodes} <= claimed

    again = forklab.plan(tmp_path / "out", store=tmp_path / "store")
    assert not again.pending and [size.rung.arms for size in again.study.larger] == [2]
    assert "schedule:" in (tmp_path / "out/study.yaml").read_text()

    first = forklab.plan(study, store=tmp_path / "store")
    last = current_plan(first)
    assert (
        last.study.rung.name == "2" and not last.pending and plan_text(study).count("parameters, cached") == 2
    )

    # A crash at the first size promotes nothing, and gives no verdict.
    records = collect(first, {})
    crashed = replace(
        records, design=replace(records.design, failures=(Failure("fast/seed 1000", "killed"),))
    )
    assert next_size(first, crashed) is None
    assert [s.verdict for s in answer(summarise(crashed)) if s.topic == "best"] == ["withheld"]

    # An arm that diverged once goes behind those that never did.
    (small,) = read_records(tmp_path / "out").smaller
    diverged = replace(small, design=replace(small.design, diverged=(("fast", 1000, "window"),)))
    assert [place.arm for place in places_at(diverged)] == ["slow", "still", "fast"]


def test_a_control_that_a_contrast_needs_takes_one_of_the_places(tmp_path):
    study = load_study(ladder_study(tmp_path, contrasts={"gain": RANKING | {"kind": "difference"}}))
    chosen = with_best(study.larger[0], ["fast", "slow", "still"])
    assert [(arm.name, arm.control) for arm in chosen.arms] == [("still", None), ("fast", "still")]


def test_smaller_sizes_share_no_seed_and_no_replicate_with_the_last(tmp_path):
    study = load_study(ladder_study(tmp_path, until={"max_seeds": 1000}), {"window.shared": 2})
    (last,) = study.larger
    assert study.file.until is None and set(study.seeds()).isdisjoint(last.file.all_seeds())
    own_seeds = [
        {size.arms[0].recipe.stages["window"].own_seed(seed, size.seat(seed)) for seed in size.seeds()}
        for size in (study, last)
    ]
    assert len(own_seeds[0] | own_seeds[1]) == 4


def test_the_items_that_choose_are_not_scored():
    """Two arms differ on one item. It must move either the choice or the verdict, and never both."""
    moved = []
    for item in range(9):
        values = {"a": np.zeros((2, 9)), "b": np.eye(9)[[item, item]]}
        small, large = (
            BENCHMARK["records_of"](values, Size("1", last, ("bench",))) for last in (False, True)
        )
        moved.append((places_at(small)[0].estimate > 0, summarise(large).rankings[0].estimate > 0))
    assert sorted(moved) == [(False, True)] * 6 + [(True, False)] * 3


def test_the_choosing_items_stay_the_same_when_a_size_loses_items():
    records = BENCHMARK["records_of"]({"a": np.zeros((2, 9)), "b": np.ones((2, 9))}, None)
    for lost in "012345678":
        design = replace(records.design, evals=(replace(records.design.evals[0], choosing=("1", "4", "7")),))
        scores = index_scores(Records(design, records.items[records.items["item"] != lost]))
        assert set(set_aside(scores, ["bench"], False).tables["bench", "score"].items) == {*"023568"} - {lost}


def test_a_null_study_is_of_the_last_size(tmp_path):
    study = load_study(ladder_study(tmp_path), null=True)
    assert not study.larger and {arm.recipe.base.init.width for arm in study.arms} == {32}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"ladder": [SMALL]}, "it has one size"),
        ({"ladder": [SMALL, SMALL]}, "sets the same"),
        ({"ladder": [SMALL | {"arms": 2}, LARGE]}, "all arms run at the first size"),
        ({"ladder": [SMALL, LARGE | {"arms": 4}]}, "only 3 arms can go on"),
        ({"ladder": [SMALL | {"seeds": [1, 5]}, LARGE]}, "has seed 1 too"),
        ({"ladder": [SMALL, {"set": {"seeds": [3]}}]}, "'seeds' is none of them"),
        (
            {"ladder": [SMALL, {"set": {"window.stepz": 6}}]},
            r"study.json:\d+: stages.window.stepz: unknown key",
        ),
        ({"ladder": [SMALL, {"set": {"window.steps": 6, "arms.new": {}}}]}, "differ in new"),
        ({"ladder": [SMALL, {"set": {"window.steps": 6, "data.web.path": "gone.jsonl"}}]}, "gone.jsonl"),
        ({"contrasts": {}}, "Add a `ranking`"),
        ({"contrasts": {"best": RANKING | {"kind": "match", "margin": 0.1}}}, "cannot follow it"),
        ({"contrasts": {"gain": RANKING | {"kind": "difference", "arm": "slow"}}}, "Raise `arms` above 2"),
    ],
)
def test_a_bad_ladder_is_refused_before_any_training(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        run_tiny(ladder_study(tmp_path, **sections))
    assert not list(tmp_path.glob("store/nodes/stage*"))


def test_a_setting_that_the_ladder_would_override_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"--set window.steps.*of the ladder sets this too"):
        load_study(ladder_study(tmp_path), {"window.steps": 9})
    given = json.loads(ladder_study(tmp_path).read_text())
    assert load_study(given, {"window.seq_len": 16}).larger[0].arms[0].recipe.stages["window"].seq_len == 16
