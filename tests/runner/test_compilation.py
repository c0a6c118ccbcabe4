"""Which nodes are compiled, and what a run records of the fast paths that it did not take."""

import json
from dataclasses import replace

import pytest
from support.studies import compute, one_stage_study, run_tiny, tiny_study
from torch._inductor.runtime.cache_dir_utils import cache_dir

from forklab import plan
from forklab.nodes import compilation, placement
from forklab.nodes.compilation import why_not_compile
from forklab.nodes.dispatch import Job
from forklab.planning.looks import largest_plan
from forklab.store.store import Store
from forklab.train.objectives.sft import SftStage

SFT = {"kind": "sft", "data": "chats", "steps": 1}
PRETRAIN = {"kind": "pretrain", "data": "web", "seq_len": 16}
GPU = "NVIDIA H100"


def reasons(made, device=GPU, precision="bf16"):
    return {
        why_not_compile(spec.stage.compile, spec.workload, device, precision, made.store)
        for spec in made.stages.values()
    }


def two_arms(folder, tokens, other_tokens, **changes):
    arms = {"control": {}, "other": {"only": {"tokens": other_tokens}}}
    sections = {"stages": {"only": PRETRAIN | {"tokens": tokens}}, "arms": arms, "evals": {}, "contrasts": {}}
    return tiny_study(folder, sections, **changes)


def test_all_arms_are_compiled_if_the_longest_gains_and_only_in_bf16_on_a_gpu(tmp_path):
    long = plan(two_arms(tmp_path, 100, 10**13), store=tmp_path / "store")
    assert len(long.stages) > 1 and reasons(long) == {None}
    assert reasons(long, "cpu") == reasons(long, precision="fp32") == {"it is chosen only for bf16 on a GPU"}
    (reason,) = reasons(plan(two_arms(tmp_path, 100, 200), store=tmp_path / "store"))
    assert reason.startswith("it would save about 0 s")


@pytest.mark.parametrize(("setting", "expected"), [(True, None), (False, "the stage sets compile: false")])
def test_the_setting_wins_and_changes_no_key(tmp_path, setting, expected):
    auto = plan(one_stage_study(tmp_path, SFT), store=tmp_path / "store")
    made = plan(one_stage_study(tmp_path, SFT | {"compile": setting}), store=tmp_path / "store")
    assert reasons(made, "cpu") == reasons(made) == {expected}
    assert made.nodes.keys() == auto.nodes.keys()


def test_every_look_has_the_same_workload_and_a_job_carries_it(tmp_path):
    first = plan(tiny_study(tmp_path, until={"max_seeds": 12}), store=tmp_path / "store")
    last = largest_plan(first)
    workloads = {spec.name: spec.workload for spec in first.stages.values()}
    assert len(last.stages) > len(first.stages)
    assert all(spec.workload == workloads[spec.name] for spec in last.stages.values())
    for key, spec in first.stages.items():
        sent = json.dumps(Job(first.nodes[key], "store", "folder").to_json())
        assert Job.from_json(json.loads(sent)).node.spec.workload == spec.workload


def test_a_budget_in_epochs_is_sized_by_the_rows_that_were_stored_after_planning(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_SECONDS_SAVED_PER_FLOP", 1.0)
    study = one_stage_study(tmp_path, {"kind": "sft", "data": "chats", "epochs": 1})
    cold = plan(study, store=tmp_path / "store")
    assert reasons(cold) == {"the stage's size is not known"}
    compute(study)
    assert reasons(cold) == {None}


def test_an_added_arm_follows_the_stored_node_that_it_is_paired_with(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "device_name", lambda _: GPU)
    compute(one_stage_study(tmp_path, PRETRAIN | {"tokens": 100}))
    grown = plan(two_arms(tmp_path, 100, 10**13), store=tmp_path / "store")
    assert reasons(grown) == {"a stored node that it is compared with was not compiled"}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_resumed_stage_is_compiled_as_its_first_attempt_was(compiled):
    attempt = placement.Placement(GPU, "bf16", 1, 1, 512, sharded=False, compiled=compiled)
    assert placement._repeat(attempt, replace(attempt, compiled=not compiled), SftStage(**SFT)) == attempt


def test_a_failed_trial_reaches_the_placement_the_alarms_and_the_report(tmp_path, monkeypatch):
    # The first node passes its trial with code that is not compiled at all, and the others fail theirs.
    faults = iter([None])
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("forklab.model.compiled._compiled", lambda function: function)
    monkeypatch.setattr("forklab.train.learner.compiled_code_fault", lambda *_: next(faults, "<no cc>"))
    arms = {"control": {}, "other": {"only": {"lr": 0.1}}}
    stages = {"only": SFT | {"compile": True}}
    study = tiny_study(tmp_path, {"stages": stages, "arms": arms, "evals": {}, "contrasts": {}}, seeds=[0])
    results = run_tiny(study)
    assert [run.training.placement["compiled"] for run in results.design.runs] == [True, False]
    # A store may come from someone else, so the code that torch runs is not looked for there.
    assert cache_dir() == str(tmp_path / "cache" / "forklab" / "inductor")
    assert "different_placement" in {alarm.kind for alarm in results.alarms}
    (path,) = (path for path in results.design.paths_not_taken if path.name == "compiled training")
    assert (path.reason, path.nodes) == ("<no cc>", ("other/seed 0/only",))
    assert "&lt;no cc&gt;" in (tmp_path / "out" / "report.html").read_text()
    first = Store(tmp_path / "store").manifest(results.design.runs[0].key)
    assert list(first.not_taken) == ["variable-length attention"]
