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
from support.studies import one_stage_study, stored_files

import forklab
from forklab.nodes.data.fitting import FilterSpec
from forklab.store.keys import digest_of
from forklab.store.store import Store
from forklab.store.upkeep import verify_nodes

RELEASES = ("244468a", "9b8152a")
# The defaults of 9b8152a that the two studies relied on.
HALF_AS_IT_WAS = {"sft.max_len": 512, "dpo.max_len": 512}
STORED_AS_IT_WAS = HALF_AS_IT_WAS | {"grpo.max_len": 512}


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release")) / "studies"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def filter_as_it_was(monkeypatch):
    """The stored study pretrains on filtered text. Fitting its filter again would leave nothing to reuse."""
    monkeypatch.setattr(FilterSpec, "version", 1)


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


def test_a_filter_of_9b8152a_is_fitted_again_with_all_that_reads_it(studies, tmp_path):
    store = old_store("9b8152a", tmp_path)
    pending = forklab.plan(studies / "stored.yaml", set=STORED_AS_IT_WAS, store=store).pending.values()
    assert {"filter", "data", "stage"} <= {node.kind for node in pending}
    assert "pretrain" in {node.identity["name"] for node in pending if node.kind == "stage"}


@pytest.mark.usefixtures("filter_as_it_was")
def test_a_study_of_9b8152a_that_spells_out_its_defaults_trains_nothing_again(studies, tmp_path, caplog):
    store = old_store("9b8152a", tmp_path)
    files = stored_files(store)
    manifests = [json.loads(path.read_text()) for path in store.glob("nodes/*/node.json")]
    corrected = {node["identity"]["kind"] for node in manifests if "corrections" in node["identity"]}
    assert corrected >= {"tokenizer", "filter", "data", "stage", "items", "eval"}
    pending = forklab.plan(studies / "stored.yaml", set=STORED_AS_IT_WAS, store=store).pending.values()
    assert {node.kind for node in pending} <= {"items", "check", "eval", "judge", "overlap", "holdout"}
    # Replies were cut at default limits, and the upgrade has no entries for those.
    old_evals = {node["key"] for node in manifests if node["identity"]["kind"] in ("eval", "judge")}
    assert old_evals.isdisjoint(
        forklab.plan(studies / "stored.yaml", set=STORED_AS_IT_WAS, store=store).nodes
    )
    run(studies / "stored.yaml", store, set=STORED_AS_IT_WAS)
    now, then = ((tmp_path / out / "items.csv").read_text().splitlines() for out in ("new", "out"))
    assert [row for row in now if ":weight," not in row] == then
    assert files.items() <= stored_files(store).items() and "first release" not in caplog.text
    assert json.loads((store / "store.json").read_text()) == {"format": 2}
    assert_opens_whole(tmp_path, files)


@pytest.mark.usefixtures("filter_as_it_was")
def test_a_stage_that_had_a_default_limit_is_not_served_to_a_study_without_one(studies, tmp_path):
    store = old_store("9b8152a", tmp_path)

    def pending_stages(**options):
        pending = forklab.plan(studies / "stored.yaml", store=store, **options).pending.values()
        return {node.identity["name"] for node in pending if node.kind == "stage"}

    assert pending_stages() == {"sft", "grpo", "dpo"}
    assert pending_stages(set=HALF_AS_IT_WAS) == {"grpo"}
    table, opened = json.loads((store / "keys.json").read_text()), Store(store)
    for key in opened.stored_keys():
        opened.prune(opened.manifest(key))
    (store / "keys.json").write_text("{")
    Store(store).key_for({"kind": "base"})
    rebuilt = json.loads((store / "keys.json").read_text())
    assert rebuilt == {planned: key for planned, key in table.items() if "unfinished" not in planned}


def rewarded_study(folder, kind, left_out):
    """A stage and its reward with the old defaults spelled out, other than in the places `left_out`."""

    def limit(place, **setting):
        return {} if place in left_out else setting

    model = {"model": "judge", "endpoint": "http://127.0.0.1:9/v1", **limit("reward", max_new_tokens=32)}
    reward = {"kind": kind} | ({"rubric": "Is it kind?", "judge": model} if kind == "rubric" else model)
    stage = {"kind": "grpo", "task": "gcd", "steps": 2, "reward": reward}
    stage |= limit("rows", max_len=512) | limit("replies", max_new_tokens=32)
    return one_stage_study(
        folder, stage, evals={"task": {"kind": "task", "task": "gcd", "every": {"only": 1}}}
    )


@pytest.mark.parametrize("kind", ["rubric", "generative"])
@pytest.mark.parametrize("area", ["nodes", "work"])
def test_a_stage_is_reached_only_with_every_old_limit_spelled_out(tmp_path, kind, area):
    store, places = tmp_path / "store", ("rows", "replies", "reward")

    def trained(left_out, store):
        nodes = forklab.plan(rewarded_study(tmp_path, kind, left_out), store=store).nodes
        return {key: node for key, node in nodes.items() if node.kind in ("stage", "snapshot")}

    # Format 1 left its defaults out, so its identities are those of today's study with no limits.
    old = trained(places, tmp_path / "new")
    for key, node in old.items():
        (folder := store / (area if node.kind == "stage" else "nodes") / key).mkdir(parents=True)
        manifest = {"format": 1, "key": key, "label": "", "identity": node.identity}
        manifest |= {"result": {"placement": {}}, "files": {}, "not_taken": {}}
        (folder / "node.json").write_text(json.dumps(manifest | {"checksum": digest_of(manifest)}))
    (store / "store.json").write_text('{"format": 1}')

    assert len(old) == 2 and trained((), store).keys() == old.keys()
    for left_out in (places, *zip(places)):
        assert trained(left_out, store).keys().isdisjoint(old)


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
    run(studies / "half-finished.yaml", old_store(release, tmp_path), set=HALF_AS_IT_WAS)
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
    run(study, store, set=HALF_AS_IT_WAS)
    run(study, store)

    def plans():
        asked = [(study, HALF_AS_IT_WAS), (study, {}), (studies / "stored.yaml", STORED_AS_IT_WAS)]
        return [forklab.plan(each, set=settings, store=store) for each, settings in asked]

    before = plans()
    assert before[0].stages.keys().isdisjoint(before[1].stages)
    (store / name).write_text((store / "keys.json").read_text()[:5])
    after = plans()
    assert [list(made.nodes) for made in after] == [list(made.nodes) for made in before]
    assert not after[0].pending and not after[1].pending
    assert json.loads((store / "keys.json").read_text())
