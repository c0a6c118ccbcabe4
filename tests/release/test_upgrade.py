"""The stores of both releases open whole, and only the sound nodes in them are reused."""

import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import pytest
from release.node_keys import HERE, unpack
from release.write_fixtures import streaming
from support.studies import stored_files

import forklab
from forklab.store.store import Store
from forklab.store.upkeep import verify_nodes

RELEASES = ("244468a", "9b8152a")


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release")) / "studies"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def old_store(release, folder):
    zipfile.ZipFile(HERE / release / "store.zip").extractall(folder)
    return folder / "store"


def run(study, store, **options):
    with streaming():
        results = forklab.run(study, store=store, out=store.parent / "new", jobs=1, quiet=True, **options)
    assert results.failures == ()
    return results


def assert_opens_whole(folder, files):
    """`report`, `export` and `store verify` work on the release's output folder, and no file has changed."""
    store, items = folder / "store", (folder / "out/items.csv").read_text()
    assert verify_nodes(Store(store)) == []
    assert files.items() <= stored_files(store).items()
    forklab.rebuild_report(folder / "out")
    assert (folder / "out/items.csv").read_text() == items
    exported = forklab.export(folder / "out", folder / "model", arm="main", stage="dpo", store=store)
    (key,) = (node.key for node in forklab.load_results(folder / "out").nodes if node.stage == "dpo")
    weights = (store / "nodes" / key / "model.safetensors").read_bytes()
    assert (exported / "model.safetensors").read_bytes() == weights


def test_a_study_of_9b8152a_trains_nothing_again(studies, tmp_path, caplog):
    store = old_store("9b8152a", tmp_path)
    files = stored_files(store)
    manifests = [json.loads(path.read_text()) for path in store.glob("nodes/*/node.json")]
    corrected = {node["identity"]["kind"] for node in manifests if "corrections" in node["identity"]}
    assert corrected >= {"tokenizer", "filter", "data", "stage", "items", "eval"}
    pending = forklab.plan(studies / "stored.yaml", store=store).pending.values()
    assert {node.kind for node in pending} <= {"items", "check", "eval", "judge", "overlap", "holdout"}
    run(studies / "stored.yaml", store)
    assert (tmp_path / "new/items.csv").read_text() == (tmp_path / "out/items.csv").read_text()
    assert files.items() <= stored_files(store).items() and "first release" not in caplog.text
    assert json.loads((store / "store.json").read_text()) == {"format": 2}
    assert_opens_whole(tmp_path, files)


def test_a_study_of_244468a_is_computed_again_beside_its_old_nodes(studies, tmp_path, caplog):
    store = old_store("244468a", tmp_path)
    files, old = stored_files(store), {path.name for path in store.glob("nodes/*")}
    assert old.isdisjoint(forklab.plan(studies / "stored.yaml", store=store).nodes)
    assert not any(node.cached for node in run(studies / "stored.yaml", store).nodes)
    assert not forklab.plan(studies / "stored.yaml", store=store).pending
    assert caplog.text.count("first release") == caplog.text.count(f"holds {len(old)} nodes from") == 1
    assert_opens_whole(tmp_path, files)


def test_what_9b8152a_built_on_nodes_of_244468a_is_not_reused(studies, tmp_path, caplog):
    store = old_store("244468a", tmp_path)
    before = len(list(store.glob("nodes/*")))
    zipfile.ZipFile(HERE / "9b8152a/added-to-244468a.zip").extractall(tmp_path)
    stored = {path.name for path in store.glob("nodes/*")}
    made = forklab.plan(studies / "half-finished.yaml", set={"dpo.lr": 0.5}, store=store)
    assert len(stored) > before and stored.isdisjoint(made.nodes)
    assert f"holds {len(stored)} nodes" in caplog.text


@pytest.mark.parametrize(("release", "steps_left"), [("244468a", 3 + 6), ("9b8152a", 2)])
def test_only_a_sound_stage_resumes_where_it_stopped(release, steps_left, studies, tmp_path, monkeypatch):
    from forklab.train import loop

    steps, accumulate = [], loop.accumulate
    monkeypatch.setattr(loop, "accumulate", lambda *arguments: steps.append(1) or accumulate(*arguments))
    run(studies / "half-finished.yaml", old_store(release, tmp_path))
    assert len(steps) == steps_left


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("renames", [0, 1])
def test_a_migration_that_is_killed_starts_again(release, renames, studies, tmp_path):
    """A file takes effect when it is renamed, and the migration renames two."""
    store = old_store(release, tmp_path)
    files, whole = stored_files(store), shutil.copytree(store, tmp_path / "whole")
    if (child := os.fork()) == 0:
        left, replace = iter(range(renames)), Path.replace

        def replace_or_die(*paths):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(*paths)

        try:
            Path.replace = replace_or_die
            Store(store)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert json.loads((store / "store.json").read_text()) == {"format": 1}
    assert (store / "keys.json").exists() == bool(renames)
    assert_opens_whole(tmp_path, files)
    killed, spared = (forklab.plan(studies / "stored.yaml", store=each) for each in (store, whole))
    assert list(killed.nodes) == list(spared.nodes) and list(killed.pending) == list(spared.pending)


@pytest.mark.parametrize("release", RELEASES)
def test_a_read_only_store_is_upgraded_in_memory(release, studies, tmp_path, monkeypatch):
    store, study = old_store(release, tmp_path), studies / "stored.yaml"
    expected = forklab.plan(study, store=shutil.copytree(store, tmp_path / "writable"))

    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert list(forklab.plan(study, store=store).nodes) == list(expected.nodes)
    assert json.loads((store / "store.json").read_text()) == {"format": 1}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["keys.json", "store.json"])
def test_a_damaged_table_is_built_again(release, name, studies, tmp_path):
    store, study = old_store(release, tmp_path), studies / "half-finished.yaml"
    run(study, store)
    table = (store / "keys.json").read_text()
    (store / name).write_text(table[:5])
    assert not forklab.plan(study, store=store).pending
    assert json.loads((store / "keys.json").read_text()) == json.loads(table)
