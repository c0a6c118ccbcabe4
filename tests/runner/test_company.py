"""Several runs in one process. A recording of operators stands in for their graphs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.recording import capture
from support.studies import compute, one_stage_study, run_tiny, stored_files, tiny_study, wait_for

import forklab
from forklab import turns
from forklab.executors import company, local
from forklab.executors.machine import Allocation
from forklab.executors.scheduler import Scheduler
from forklab.model.device import fit_batch, set_halvings
from forklab.model.shortcuts import collect, not_taken
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Outcome
from forklab.train import graphs

SFT = {"kind": "sft", "data": "chats", "steps": 14, "batch_size": 10, "lr": 1e-2, "checkpoint_every": 4}


@pytest.fixture(autouse=True)
def with_graphs(monkeypatch):
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda: capture)


def stage_jobs(study, store):
    """Computes what the stages need, and returns their jobs."""
    made = forklab.plan(study, store=store)
    made.store.create()
    scheduler, jobs = Scheduler(made.pending), []
    while node := scheduler.take():
        job = Job(node, str(store), str(study.parent))
        if node.kind == "stage":
            jobs.append(job)
        else:
            scheduler.finish(node.key, execute(job))
    return jobs


def in_threads(function, arguments):
    def with_turn(argument):
        with turns.taking_turns():
            return function(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(with_turn, arguments))


def test_runs_that_take_turns_give_their_own_bytes_whatever_befalls_their_neighbours(tmp_path, monkeypatch):
    arms = {
        "a": {},
        "b": {"only": {"lr": 2e-2}},
        "wild": {"only": {"lr": 1e30}},
        "muon": {"only": {"optim": "muon"}},
    }
    study = one_stage_study(tmp_path, SFT, arms=arms, seeds=[0])
    order, take = [], graphs.GraphedSteps.take
    monkeypatch.setattr(graphs.GraphedSteps, "take", lambda self, *a: order.append(self) or take(self, *a))
    outcomes = in_threads(execute, stage_jobs(study, tmp_path / "together"))
    assert [outcome.status for outcome in outcomes] == ["done", "done", "non_finite", "error"]
    assert "would hold up the other runs" in outcomes[3].message
    assert sum(one is not other for one, other in pairwise(order)) > SFT["steps"]
    alone = [execute(job) for job in stage_jobs(study, tmp_path / "alone")[:3]]
    assert alone == outcomes[:3] and stored_files(tmp_path / "together") == stored_files(tmp_path / "alone")


def test_a_run_keeps_its_own_reasons_and_halvings():
    both = threading.Barrier(2)

    def node(number):
        with collect() as reasons:
            set_halvings(number)
            with turns.giving_way():
                both.wait(60)
            not_taken(f"path {number}", "")
            return list(reasons), fit_batch(8)

    assert in_threads(node, [1, 2]) == [(["path 1"], 4), (["path 2"], 2)]


def test_a_run_that_waits_for_a_lock_lets_the_others_go_on(tmp_path):
    first, second = stage_jobs(
        one_stage_study(tmp_path, SFT | {"steps": 2}, seeds=[0, 1]), tmp_path / "store"
    )
    with (
        ThreadPoolExecutor() as pool,
        forklab.plan(tmp_path / "study.json", store=first.store).store.lock(first.node.key),
    ):
        waiting = pool.submit(in_threads, execute, [first])
        assert pool.submit(in_threads, execute, [second]).result(120) == [Outcome("done")]
        assert not waiting.done()
    assert waiting.result() == [Outcome("done")]


@pytest.mark.slow
def test_a_shared_process_answers_each_job_and_its_death_loses_no_byte(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "from forklab.train import graphs\nfrom support.recording import capture\n"
        "graphs.RECORDERS['cpu'], graphs._WORTH_A_HELPER = lambda: capture, 1\n"
    )
    paths = tmp_path / "site", Path(__file__).parents[1], Path(forklab.__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    study = one_stage_study(tmp_path, SFT | {"steps": 100}, seeds=[0, 1, 2])
    jobs, shared = stage_jobs(study, tmp_path / "shared"), company.Company(1, [])
    with ThreadPoolExecutor(3) as pool:
        try:
            outcomes = pool.map(shared.run, jobs)
            wait_for(
                lambda: any(tmp_path.glob("shared/work/*/checkpoints/*/*.json")),
                SimpleNamespace(poll=lambda: None),
            )
            shared._workers[0].kill()
            assert {outcome.status for outcome in outcomes} == {"error"}
            assert list(pool.map(shared.run, jobs)) == [Outcome("done")] * 3
        finally:
            shared.stop()
    assert stored_files(tmp_path / "shared") == stored_files(compute(study).store.root)


def test_long_stages_share_a_process_and_one_that_fails_there_resumes_in_its_own(tmp_path, monkeypatch):
    places, turn = [], threading.Lock()

    def worker(place):
        def run(job):
            with turn:
                places.append((place, job.node.spec.heading()))
                return Outcome("error", "CUDA error") if places[-1] == ("shared", "dpo") else execute(job)

        return lambda *_: SimpleNamespace(run=run, stop=lambda: None, place=place, serial=object())

    monkeypatch.setattr("forklab.executors.worker.WorkerGroup", worker("own"))
    monkeypatch.setattr(local, "Company", worker("shared"))
    monkeypatch.setattr(local, "allocate", lambda *_: Allocation(2, 1, 1, ("0",)))
    monkeypatch.setattr(company, "_FEWEST_STEPS", 4)
    study = tiny_study(
        tmp_path,
        {"evals": {}, "contrasts": {}},
        seeds=[0, 1],
        stages={"sft": {"steps": 4}, "dpo": {"steps": 4}},
    )
    assert not run_tiny(study, jobs=2).failures
    assert {heading for place, heading in places if place == "shared"} == {"sft", "dpo"}
    assert ("own", "sft") not in places and places.count(("own", "dpo")) == 4 > places.count(
        ("shared", "dpo")
    )
