"""A search that trains tiny models."""

import json

import pytest
from rich.console import Console
from support.studies import run_tiny, tiny_study, write_jsonl

import forklab
from forklab.errors import InputError
from forklab.nodes import training
from forklab.planning.looks import largest_plan
from forklab.planning.plan_view import describe_plan
from forklab.report import output

WINDOW = {"kind": "pretrain", "data": {"web": 3, "safety": 1}, "tokens": 256, "seq_len": 32, "lr": 3e-2}


def search_study(folder, **search):
    """The test text is like the candidate `digits`, which has too few tokens to fill the window."""
    folder.mkdir(exist_ok=True)
    files = {"digits": range(2), "test": range(100, 112)}
    sections = {
        "stages": {
            "first": WINDOW | {"lr": 1e-4, "shared": True},
            "window": WINDOW | {"batch_size": 16, "seq_len": 4},
        },
        "arms": {},
        "evals": {"loss": {"kind": "loss", "data": "test", "after": "window"}},
        "contrasts": {},
        "keep": "final",
        "search": {"stage": "window", "goal": {"eval": "loss"}, "add": "digits", "runs": 10, "confirm": 2}
        | search,
    }
    data = {
        name: {
            "path": write_jsonl(folder / f"{name}.jsonl", [{"text": f"{n:03}" + "07" * 10} for n in numbers])
        }
        for name, numbers in files.items()
    }
    return tiny_study(folder, sections, data=data, decontaminate=False)


def shown(plan):
    console = Console(width=400, record=True)
    console.print(describe_plan(plan))
    return console.export_text()


def test_a_search_that_is_stopped_in_each_round_ends_as_if_it_had_not_been(tmp_path, monkeypatch):
    trained, stops = [], set()

    def train_stage(spec, space, train_stage=training.train_stage):
        if space.node.label in stops:
            stops.remove(space.node.label)
            raise KeyboardInterrupt
        trained.append(space.node.label)
        return train_stage(spec, space)

    monkeypatch.setattr(training, "train_stage", train_stage)
    monkeypatch.setattr(output, "SECTIONS", [])
    study = search_study(tmp_path / "whole", max_passes=2)
    assert "To compute: 19 of 19 stages" in shown(forklab.plan(study, store=study.parent / "store"))
    whole = run_tiny(study)
    assert len(trained) == len(set(trained)) == 19
    assert not forklab.plan(study, store=study.parent / "store").pending
    runs = (*whole.design.runs, *whole.design.search_runs)
    passes = [use.passes for run in runs for use in run.training.sources if use.name == "digits"]
    assert 1.9 < max(passes) <= 2.02
    stored = json.loads((tmp_path / "whole/out/results.json").read_text())
    assert stored["mixture"]["confirmed"] == "confirmation" and stored["mixture"]["weights"]["digits"] > 0.2
    assert [(row["items"], list(row["per_seed"])) for row in stored["contrasts"]] == [(8, ["1", "2"])]

    in_order, study = list(trained), search_study(tmp_path / "stopped", max_passes=2)
    trained.clear()
    stops |= {"mix-03/seed 0/window", "mix-10/seed 0/window", "control/seed 1/window", "best/seed 2/window"}
    while stops:
        with pytest.raises(KeyboardInterrupt):
            run_tiny(study)
    resumed = run_tiny(study)
    assert trained == in_order
    assert (resumed.mixture, resumed.contrasts) == (whole.mixture, whole.contrasts)


def test_the_best_mix_is_confirmed_on_other_pretrainings_than_the_one_that_found_it(tmp_path):
    plan = forklab.plan(search_study(tmp_path, confirm=4), store=tmp_path / "store", set={"first.shared": 2})
    finding, *confirming = (keys["first"] for keys in largest_plan(plan).arms[0].checkpoints.values())
    assert len(set(confirming)) == 2 and finding not in confirming


def test_sources_that_are_too_small_are_refused_before_any_training(tmp_path):
    with pytest.raises(InputError, match=r"search.max_passes: at 0.1 passes, the sources can fill only"):
        run_tiny(search_study(tmp_path, max_passes=0.1))
    assert not list(tmp_path.glob("store/nodes/stage*"))
