"""`shared: N`: several runs of a stage, over which the seeds are dealt."""

import re
from dataclasses import replace

import pytest
from rich.console import Console
from support.studies import run_tiny, tiny_study

import forklab
from forklab.errors import InputError
from forklab.planning.looks import largest_plan
from forklab.planning.plan import make_plan
from forklab.planning.plan_view import describe_plan
from forklab.runner.looks import current_plan

STAGE = {"kind": "pretrain", "data": "web", "steps": 2, "seq_len": 16, "batch_size": 2, "lr": 1e-2}


def dealt_study(folder, first=2, second=False, **changes):
    sections = {
        "stages": {"first": STAGE | {"shared": first}, "second": STAGE | {"shared": second}},
        "arms": {"web": {}, "again": {"second": {"reshuffle": 1}}},
        "evals": {"loss": {"kind": "loss", "data": "web", "after": "second"}},
        "contrasts": {"gap": {"kind": "difference", "eval": "loss", "at": "second"}},
        "seeds": [7, 2, 4, 5],
    }
    return tiny_study(folder, sections, **changes)


def dealing(plan, stage):
    keys = [keys[stage] for keys in plan.arms[0].checkpoints.values()]
    return [list(dict.fromkeys(keys)).index(key) for key in keys]


def test_seeds_are_dealt_in_turn_and_the_first_run_is_that_of_shared_true(tmp_path):
    once, twice = (forklab.plan(dealt_study(tmp_path, runs), store=tmp_path / "store") for runs in (True, 2))
    assert dealing(twice, "first") == [0, 1, 0, 1]
    assert twice.arms[0].checkpoints[7] == once.arms[0].checkpoints[7]


def test_new_runs_get_the_new_seeds_and_nested_stages_stay_nested(tmp_path):
    plan = forklab.plan(dealt_study(tmp_path, 2, 4, until={"max_seeds": 16}), store=tmp_path / "store")
    later = make_plan(replace(plan.study, seed_counts={"web": 16, "again": 16}, doublings=(4,)), plan.store)
    assert plan.nodes.keys() <= later.nodes.keys()
    assert len(set(dealing(largest_plan(plan), "first"))) == 8
    assert dealing(later, "first")[:8] == [0, 1, 0, 1, 2, 3, 2, 3]
    assert [dealing(later, "second").count(run) for run in range(8)] == [2] * 8


def test_a_later_stage_needs_a_multiple_of_the_runs(tmp_path):
    with pytest.raises(InputError, match="Give 2, or a multiple"):
        forklab.plan(dealt_study(tmp_path, 2, 3), store=tmp_path / "store")


def test_the_plan_says_that_single_runs_which_differ_give_no_verdict(tmp_path, capsys):
    study = dealt_study(tmp_path, True, arms={"web": {}, "again": {"first": {"seed": 1}}})
    Console(width=300).print(describe_plan(forklab.plan(study, store=tmp_path / "store")))
    assert "different runs of first, and only one each" in capsys.readouterr().out


@pytest.mark.parametrize(("runs", "left"), [(3, "1 replicate"), (6, "2 replicates"), (8, None)])
def test_the_plan_says_how_few_replicates_unequal_numbers_of_runs_leave(tmp_path, capsys, runs, left):
    study = dealt_study(tmp_path, 4, arms={"web": {}, "again": {"first": {"shared": runs}}})
    Console(width=300).print(describe_plan(forklab.plan(study, store=tmp_path / "store")))
    assert re.findall(r"which can leave (.*?)\.", capsys.readouterr().out) == [left] * bool(left)


def test_until_adds_pretrainings_and_the_table_carries_them(tmp_path):
    study = dealt_study(tmp_path, until={"max_seeds": 8})
    results = run_tiny(study)
    (row,) = results.contrasts
    assert (row.seeds, row.replicates, row.about) == (8, 4, "recipe")
    assert not current_plan(forklab.plan(study, store=study.parent / "store")).pending
    (again,) = forklab.analyze(results.frame("scores"), control="web").contrasts
    assert (again.replicates, again.low, again.high) == pytest.approx((4, row.low, row.high))
