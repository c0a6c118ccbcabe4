"""A study that adds seeds by itself."""

import json
import os
import subprocess
import sys

import pytest
from rich.console import Console
from support.studies import command, run_tiny, tiny_study, wait_for

import forklab
from forklab.errors import NonFiniteLoss
from forklab.executors.worker import WorkerGroup
from forklab.nodes import training
from forklab.planning.looks import finished_seeds
from forklab.planning.plan_view import describe_plan
from forklab.runner.looks import current_plan
from forklab.stats.records import Stopping
from forklab.store.store import Store

STAGE = {"kind": "pretrain", "data": "web", "steps": 2, "seq_len": 16, "batch_size": 2, "lr": 1e-2}


def until_study(folder, **changes):
    """`slow` learns far less than the control, and `again` is the control with its data reshuffled."""
    sections = {
        "stages": {"first": STAGE | {"steps": 1, "lr": 1e-9, "shared": True}, "only": STAGE},
        "arms": {"web": {}, "slow": {"only": {"lr": 1e-9}}, "again": {"only": {"reshuffle": 1}}},
        "evals": {"loss": {"kind": "loss", "data": "web", "after": "only"}},
        "contrasts": {"gap": {"kind": "difference", "eval": "loss", "at": "only"}},
        "seeds": [7, 2, 4, 1, 3],
        "until": {"max_seeds": 7},
        "keep": "final",
    }
    return tiny_study(folder, sections, **changes)


def figures(results):
    return results.design.stopping, results.contrasts, results.items.to_dict()


@pytest.fixture
def trainings(monkeypatch):
    """The labels of the stages that are trained. Putting one in `stop_at` presses Ctrl-C there."""

    class Trainings(list):
        stop_at = diverge_at = None

    def train_stage(spec, space, train_stage=training.train_stage):
        if space.node.label == seen.stop_at:
            raise KeyboardInterrupt
        seen.append(space.node.label)
        if space.node.label == seen.diverge_at:
            raise NonFiniteLoss("The loss is nan.")
        return train_stage(spec, space)

    seen = Trainings()
    monkeypatch.setattr(training, "train_stage", train_stage)
    return seen


def test_an_interrupted_study_reports_what_is_done_and_ends_as_if_it_had_not_been(tmp_path, trainings):
    whole = run_tiny(until_study(tmp_path / "whole"))
    first = [f"{arm}/seed {seed}/only" for seed in (7, 2, 4, 1, 3) for arm in ("web", "slow", "again")]
    later = [f"{arm}/seed {seed}/only" for seed in (8, 9) for arm in ("web", "again")]
    assert trainings[1:] == first + later
    assert [(row.verdict, row.seeds) for row in whole.contrasts] == [("higher", 5), ("inconclusive", 7)]
    stored = json.loads((tmp_path / "whole/out/results.json").read_text())
    assert stored["stopping"] == {"reason": "max_seeds", "seeds": 7}

    study, interim = until_study(tmp_path / "cut"), tmp_path / "cut/out/interim"
    trainings.stop_at = "again/seed 9/only"
    with pytest.raises(KeyboardInterrupt):
        run_tiny(study)
    partial = forklab.rebuild_report(interim)
    assert [(row.seeds, row.provisional) for row in partial.contrasts] == [(5, True), (6, True)]
    assert "Interim" in (interim / "report.html").read_text()
    waiting = current_plan(forklab.plan(study, store=study.parent / "store")).pending.values()
    assert [node.label for node in waiting if node.kind == "stage"] == [trainings.stop_at]
    trainings.stop_at = None
    assert figures(run_tiny(study)) == figures(whole) and not interim.exists()


def test_a_run_that_diverges_is_a_lost_seed_and_is_not_tried_at_every_look(tmp_path, trainings):
    trainings.diverge_at, study = "again/seed 2/only", until_study(tmp_path)
    results = run_tiny(study)
    assert trainings.count(trainings.diverge_at) == 1
    assert (results.stopping.seeds, results.contrasts[1].seeds, results.contrasts[1].provisional) == (
        7,
        6,
        True,
    )
    latest = current_plan(forklab.plan(study, store=tmp_path / "store"))
    assert finished_seeds(latest) == {"web": 7, "slow": 5, "again": 7}


def test_the_budget_counts_what_the_store_already_holds(tmp_path, monkeypatch):
    recall, clock = Store.recall, {}

    def a_minute_each(store, topic):
        if topic[0] != "ran" or not recall(store, topic) or not topic[1].startswith("stage"):
            return None if topic[0] == "ran" else recall(store, topic)
        return clock.setdefault(topic[1], [60 * len(clock), 60 * len(clock) + 60])

    monkeypatch.setattr(Store, "recall", a_minute_each)
    # The first look has sixteen stages, and the second four more.
    for minutes, stopping in ((20.1, Stopping("max_seeds", 7)), (19.9, Stopping("minutes", 5))):
        assert run_tiny(until_study(tmp_path, until={"minutes": minutes})).design.stopping == stopping


def test_a_plan_shows_the_least_and_the_most(tmp_path):
    console = Console(record=True, width=200)
    console.print(
        describe_plan(forklab.plan(until_study(tmp_path, until={"max_seeds": 20}), store=tmp_path / "s"))
    )
    text = console.export_text()
    assert text.index("16 of 16 stages") < text.index("5, 10, 20 seeds") < text.index("61 of 61 stages")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"until.max_seeds": 2}, "`seeds` already lists 5"),
        ({"until.looks": [6, 5]}, "must rise"),
        ({"until.looks": [5, 9]}, "within `max_seeds`"),
        ({"contrasts": {}}, "no question to decide"),
        ({"contrasts.gap.at": "only@train/loss=auto", "evals.loss.every": {"only": 1}}, "level as a number"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(tmp_path, change, problem):
    with pytest.raises(forklab.InputError, match=problem):
        forklab.plan(until_study(tmp_path), store=tmp_path / "store", set=change)


def test_workers_last_from_one_look_to_the_next_and_end_with_the_run(tmp_path, monkeypatch):
    started, start = [], WorkerGroup._start
    monkeypatch.setattr(WorkerGroup, "_start", lambda group: (start(group), started.extend(group._workers)))
    results = forklab.run(until_study(tmp_path), out=tmp_path / "out", store=tmp_path / "store", jobs=2)
    assert results.design.looks == (5, 7) and results.stopping.seeds == 7
    assert [process.poll() is not None for process in started] == [True, True]


def conclusions(folder):
    found = json.loads((folder / "out" / "results.json").read_text())
    return found["stopping"], found["contrasts"], found["metrics"]


@pytest.mark.slow
def test_kills_within_a_look_and_between_two_change_nothing(tmp_path):
    run_tiny(until_study(tmp_path / "whole"))
    study = until_study(tmp_path / "killed")
    # The first look has fifteen runs, so the moments are within it, just after it, and within the second.
    for evals in (4, 15, 16):
        run = subprocess.Popen(command(study, "--jobs", "1"), stdout=subprocess.DEVNULL)
        wait_for(lambda n=evals: len(list(study.parent.glob("store/nodes/eval-*"))) >= n, run)
        run.kill()
        assert run.wait() == -9 and not (study.parent / "out" / "results.json").exists()
    run_tiny(study)
    assert conclusions(study.parent) == conclusions(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["slurm", "torchrun"])
def test_other_executors_come_to_the_same_decision(tmp_path, way):
    if way == "slurm" and "SLURM_CONF" not in os.environ:
        pytest.skip("run it under scripts/slurm-loopback.sh")
    run_tiny(until_study(tmp_path / "local"))
    words = command(until_study(tmp_path / way))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    words = [*words, "--executor", "slurm"] if way == "slurm" else [*launcher, *words[1:]]
    subprocess.run(words, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    (stopping, rows, _), (expected, local, _) = conclusions(tmp_path / way), conclusions(tmp_path / "local")
    assert stopping == expected and stopping["seeds"] == 7
    assert [(row["verdict"], row["estimate"]) for row in rows] == [
        (row["verdict"], pytest.approx(row["estimate"], abs=1e-4)) for row in local
    ]
