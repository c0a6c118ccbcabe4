import json
import os
import shutil

import pytest

from forklab.errors import InputError
from forklab.store.claims import keep_for, live_run, release
from forklab.store.store import Store
from forklab.store.upkeep import collect_garbage, prune_weights, verify_nodes

A, B, C = (f"stage-{digit * 24}" for digit in "abc")


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store")
    store.create()
    for key in (A, B, C):
        store.work(key).mkdir()
        (store.work(key) / "model.safetensors").write_bytes(b"weights")
        (store.work(key) / "log.jsonl").write_text("{}")
        store.publish(store.work(key), key, key, {}, {"steps": 3})
    return store


@pytest.mark.parametrize("content", [b"weigh", b"wEights", None])
def test_a_cut_altered_or_missing_file_is_not_a_cached_node(store, content):
    file = store.path(A) / "model.safetensors"
    file.unlink()
    if content:
        file.write_bytes(content)
        os.utime(file, (1, 1))
    assert store.find(A) is None and store.find(B)


def test_an_altered_result_is_not_trusted(store):
    manifest = store.path(A) / "node.json"
    manifest.write_text(manifest.read_text().replace('"steps": 3', '"steps": 4'))
    assert store.find(A) is None


def test_verify_finds_damage_that_kept_size_and_time(store):
    file = store.path(A) / "model.safetensors"
    status = file.stat()
    file.write_bytes(b"wEights")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [(entry.key, entry.note) for entry in verify_nodes(store)] == [
        (A, "model.safetensors was altered")
    ]
    assert store.stored_keys() == [B, C] and verify_nodes(store) == []


def test_a_copied_store_is_still_cached(store, tmp_path):
    assert Store(shutil.copytree(store.root, tmp_path / "copy", copy_function=shutil.copyfile)).find(A)


def test_a_newer_store_is_refused(store):
    (store.root / "store.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer forklab"):
        Store(store.root)


def test_gc_spares_live_runs_and_kept_results(store, tmp_path):
    (tmp_path / "out").mkdir()
    keep_for(store, tmp_path / "out", [A], [A])
    with live_run(store, [B]):
        assert [entry.key for entry in collect_garbage(store, dry_run=True)] == [C]
        assert store.find(C)
        collect_garbage(store)
        assert store.stored_keys() == [A, B]
    (tmp_path / "out").rmdir()
    release(store, str(tmp_path / "out"))
    with store.lock(B):  # as a job on a cluster holds it
        collect_garbage(store)
    assert store.stored_keys() == [B]


def test_results_that_moved_with_their_store_are_still_kept(store, tmp_path_factory, tmp_path):
    (tmp_path / "out").mkdir()
    keep_for(store, tmp_path / "out", [A], [A])
    moved = Store(shutil.move(tmp_path, tmp_path_factory.mktemp("new") / "project") / "store")
    collect_garbage(moved)
    assert moved.stored_keys() == [A]


@pytest.mark.parametrize("moved", [False, True])
def test_a_run_decides_on_the_weights_of_unnamed_results_only_while_its_folder_holds_them(
    store, tmp_path, moved
):
    out = tmp_path / "out"
    out.mkdir()
    (store.root / "runs/out-1.json").write_text(json.dumps({"out": [str(out)], "keys": [A]}))
    if not moved:
        (out / "records.zip").touch()
    keep_for(store, out, [A], [], finished=False)
    prune_weights(store, [A])
    assert store.find(A).pruned != moved


def test_weights_are_not_deleted_under_another_run(store):
    with live_run(store, [A, B]) as mine, live_run(store, [B]):
        prune_weights(store, [A], mine)
        prune_weights(store, [B], mine)
    assert store.find(A).pruned and not store.find(B).pruned
    assert sorted(path.name for path in store.path(A).iterdir()) == ["log.jsonl", "node.json"]


def test_upkeep_leaves_other_things_in_the_stores_folder_alone(store):
    notes = [store.root / area / "mine" / "notes.txt" for area in ("work", "nodes")]
    for path in notes:
        path.parent.mkdir()
        path.write_text("mine")
    assert verify_nodes(store) == [] and len(collect_garbage(store)) == 3
    assert all(path.exists() for path in notes)


def test_results_without_a_name_are_released_where_they_were_set_aside(tmp_path):
    store, out = Store(tmp_path / "store"), tmp_path / "out"
    store.create()
    keep_for(store, out, ["stage-old"], [])
    (out / "earlier/1").mkdir(parents=True)
    (out / "earlier/1/records.zip").touch()
    with pytest.raises(InputError, match="keeps nothing"):
        release(store, str(out))
    assert [claim.keys for claim in release(store, str(out / "earlier/1"))] == [{"stage-old"}]
