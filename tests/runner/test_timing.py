"""The time that a plan expects. Earlier nodes are given made-up times, so nothing here depends on a clock."""

import platform
from dataclasses import replace

import pytest
from support.studies import tiny_study

import forklab
from forklab.planning.estimate import GPU_FLOPS, StageWork, study_cost
from forklab.planning.timing import Machine, forecast
from forklab.store.store import Store

SECONDS = {"stage": 100, "eval": 20, "judge": 1}
STEP_SECONDS = 10


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timing")
    forklab.run(tiny_study(folder, seeds=[0]), store=folder / "store", out=folder / "out", jobs=1, quiet=True)
    return folder


@pytest.fixture
def slow_history(monkeypatch):
    """Each stage took 10 s a step, and 100 s more to load and save."""
    manifest, recall = Store.manifest, Store.recall

    def slowed(store, key):
        found = manifest(store, key)
        if found and key.startswith("stage"):
            return replace(found, result=found.result | {"seconds": STEP_SECONDS * found.result["steps"]})
        return found

    def ran(store, topic):
        if topic[0] != "ran" or not (real := recall(store, topic)):
            return recall(store, topic)
        stepping = store.manifest(topic[1]).result.get("seconds", 0)
        return [0, stepping + SECONDS.get(topic[1].partition("-")[0], 0), real[2]]

    monkeypatch.setattr(Store, "manifest", slowed)
    monkeypatch.setattr(Store, "recall", ran)


def expect(folder, machine=Machine(), **changes):  # noqa: B008
    plan = forklab.plan(tiny_study(folder, **{"seeds": [0, 1]} | changes), store=folder / "store")
    cost = study_cost(plan)
    exact = sum(SECONDS.get(node.kind, 0) for node in plan.pending.values())
    return forecast(plan, cost, machine), exact + STEP_SECONDS * sum(w.steps for w in cost.stages.values())


@pytest.mark.parametrize("steps", [3, 300])
def test_earlier_nodes_give_the_time_of_another_seed_and_of_a_longer_stage(folder, slow_history, steps):
    found, exact = expect(folder, stages={"sft": {"steps": steps}})
    assert found.seconds == pytest.approx(exact, rel=0.03)
    assert found.timed > 0.99 and not found.untimed_evals


def test_jobs_shorten_a_study_only_down_to_its_longest_chain(folder, slow_history):
    one, many = (expect(folder, Machine(jobs))[0].seconds for jobs in (1, 64))
    assert many == pytest.approx(one / 2, rel=0.05)  # The two arms are alike, and share no stage.


def test_another_machine_device_or_size_of_model_does_not_count(folder, slow_history, monkeypatch):
    assert expect(folder, Machine(gpus=1))[0].timed < 0.95 and expect(folder, Machine(gpus=1))[0].seconds < 30
    larger = expect(folder, base={"init": {"width": 256}})[0]
    assert larger.untimed_evals and larger.seconds < 30
    monkeypatch.setattr(platform, "node", lambda: "elsewhere")
    assert expect(folder)[0].timed == 0


@pytest.mark.parametrize(("settings", "minutes"), [({"compile": False}, 9), ({}, 1.2)])
def test_a_small_model_pays_for_its_steps_and_not_its_flops(tmp_path, settings, minutes):
    """On an H100, 90,000 plain steps of one cell of fates-paper took 9 minutes. Graphs take 0.75 ms each."""
    study = tiny_study(tmp_path, seeds=[0], stages={"sft": {"steps": 45_000} | settings})
    plan = forklab.plan(study, store=tmp_path / "s")
    cost = study_cost(plan)
    assert 60 * cost.gpu_hours == pytest.approx(minutes, rel=0.1) and cost.flops / GPU_FLOPS < 1
    assert forecast(plan, cost, Machine(16, 1, 1)).seconds > 60 * 0.9 * minutes


def test_graphs_shorten_only_small_steps():
    small, large = (StageWork(1, 6 * size, graphs=True) for size in (14e6 * 1536, 1.5e9 * 65536))
    assert small.gpu_seconds(0.025) == pytest.approx(0.0036, rel=0.02)  # As measured on an H100.
    assert large.gpu_seconds(0.025) == replace(large, graphs=False).gpu_seconds(0.025)
