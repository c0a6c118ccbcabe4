"""What the release computed, stored and documented goes on working. See write_fixtures.py."""

import importlib
import json
import pickle
import zipfile

import numpy as np
import pytest
from release.node_keys import HERE, node_keys, unpack

import forklab

KEYS = json.loads((HERE / "keys.json").read_text())
RATES = ("refusal", "acc", "pass@1")
DOCUMENTED = {
    "forklab": "InputError NodeError Results analyze apply_filter audit_filter export fit_filter "
    "label_corpus load_filter plan power rebuild_report run",
    "forklab.curate.apply": "apply_filter",
    "forklab.curate.audit": "audit_filter",
    "forklab.curate.filter": "load_filter",
    "forklab.curate.fit": "fit_filter",
    "forklab.curate.inputs": "read_labelled read_norms",
    "forklab.curate.label": "label_corpus",
    "forklab.curate.labelled": "Labelled",
    "forklab.curate.pipeline": "CascadeFilter",
    "forklab.model.gru": "GruForCausalLM",
    "forklab.randomness": "stream",
    "forklab.report.blocks": "section",
    "forklab.report.sections": "SECTIONS",
    "forklab.stats.records": "Records",
    "forklab.study.assistant": "Assistant",
    "forklab.study.tasks": "CountdownTask GcdTask GradedTask GRADES STANDARDS grade_of",
    "forklab.tasks.catalog": "constant_baseline draw_problem guessing_pass_at_k problem_set reward",
    "forklab.tasks.problems": "Problem problem_from_fields",
}


def corrected(study):
    """The kinds of node whose released results could be wrong, and whose keys must therefore differ."""
    # The default judge missed some refusals. The answer checker misread formulas, which only a model that
    # has read more than generated text can write.
    checked = study in ("ceiling-paper", "final-window-paper", "every-kind", "every-setting")
    return {"judge", *("stage", "eval") * checked} & KEYS[study].keys()


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture
def store(tmp_path):
    zipfile.ZipFile(HERE / "store.zip").extractall(tmp_path / "store")
    return tmp_path / "store"


@pytest.mark.parametrize("name", KEYS)
def test_every_node_keeps_its_key(name, copy, tmp_path):
    keys = node_keys(copy / "studies" / f"{name}.yaml", tmp_path)
    changed = {kind for kind in KEYS[name] if keys[kind] != KEYS[name][kind]}
    assert changed == corrected(name)


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_can_be_imported(module):
    imported = importlib.import_module(module)
    assert [name for name in DOCUMENTED[module].split() if not hasattr(imported, name)] == []


def test_a_half_finished_stage_resumes_where_it_stopped(copy, store, tmp_path, monkeypatch):
    from forklab.train import loop

    steps, accumulate = [], loop.accumulate
    monkeypatch.setattr(loop, "accumulate", lambda *arguments: steps.append(1) or accumulate(*arguments))
    study = copy / "studies/half-finished.yaml"
    results = forklab.run(study, store=store, out=tmp_path / "out", jobs=1, quiet=True)
    assert results.failures == ()
    assert {node.stage: node.cached for node in results.nodes} == {"sft": True, "dpo": False}
    assert len(steps) == 2  # the release had saved four of the six


def test_a_queued_slurm_job_still_runs(copy, store, monkeypatch):
    study = copy / "studies/half-finished.yaml"
    assert {node.kind for node in forklab.plan(study, store=store).pending.values()} == {
        *("stage", "snapshot", "eval", "judge")
    }
    monkeypatch.chdir(store.parent)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (store / "locks").mkdir()
    pickle.loads((store / "job.pkl").read_bytes())(str(store / "jobs.json"))
    # The judge's key has changed since, so its verdicts are stored but no longer used.
    assert {node.kind for node in forklab.plan(study, store=store).pending.values()} == {"judge"}


def test_a_results_folder_rebuilds_to_the_same_numbers(tmp_path):
    zipfile.ZipFile(HERE / "results.zip").extractall(tmp_path)
    released, items = (
        json.loads((tmp_path / "results.json").read_text()),
        (tmp_path / "items.csv").read_text(),
    )
    forklab.rebuild_report(tmp_path)
    assert (tmp_path / "items.csv").read_text() == items
    rebuilt = json.loads((tmp_path / "results.json").read_text())
    assert {alarm["kind"] for alarm in released.pop("alarms")} <= {
        alarm["kind"] for alarm in rebuilt["alarms"]
    }
    for row in (row for row in [*released["contrasts"], *released["groups"]] if row["metric"] in RATES):
        limit = 2 if row.get("kind") == "protection" else 1  # The release let bounds pass what rates can be.
        row.update({end: np.clip(row[end], -limit, limit) for end in ("low", "high") if row[end] is not None})
    assert_holds(rebuilt, released)


def assert_holds(now, then, place="results"):
    """Every key and number is still there. Keys may be added, and sentences reworded."""
    if isinstance(then, dict):
        for key in then.keys() - {"answer", "reason", "notes"}:
            assert_holds(now[key], then[key], f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=1e-9) if isinstance(then, float) else then), place


def test_a_saved_filter_decides_as_it_did(copy):
    released = json.loads((HERE / "filter-reasons.json").read_text())
    assert len(set(released.values())) > 1
    assert forklab.load_filter(copy / "filter").reasons(list(released)) == list(released.values())
