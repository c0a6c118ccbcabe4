"""Which nodes are in use, and the listing, checking and clearing of a store."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forklab.store.atomic import read_json, write_json
from forklab.store.keys import digest_of
from forklab.store.store import Store

# This lock is held while a run registers its keys, and while anything is deleted for being unused.
_UPKEEP = "upkeep"


@dataclass(frozen=True)
class Entry:
    key: str
    label: str
    bytes: int
    note: str = ""


@contextmanager
def live_run(store: Store, keys: Iterable[str]) -> Iterator[str]:
    """Protects the keys for as long as this process is inside the block. Yields the run's name."""
    name = f"live-{uuid.uuid4().hex}"
    with store.lock(name):
        with store.lock(_UPKEEP):
            write_json(store.root / "runs" / f"{name}.json", {"keys": list(keys)})
        try:
            yield name
        finally:
            (store.root / "runs" / f"{name}.json").unlink(missing_ok=True)
    (store.root / "locks" / f"{name}.lock").unlink(missing_ok=True)


def keep_for(
    store: Store, out: Path, keys: Iterable[str], name: str = "", weights: Iterable[str] | None = None
) -> None:
    """Protects the keys while the output folder exists, and the weights of `weights` or else of them all."""
    kept = {} if weights is None else {"weights": sorted(weights)}
    # Both paths are kept, so that the folder is found again whether the store moves with it or alone.
    paths = [str(out.absolute()), os.path.relpath(out.absolute(), store.root)]
    record = store.root / "runs" / f"out-{digest_of([paths[0], name])}.json"
    with store.lock(_UPKEEP):
        write_json(record, {"out": paths, "keys": list(keys)} | kept)


def list_nodes(store: Store) -> list[Entry]:
    entries = []
    for key in store.stored_keys():
        manifest = store.manifest(key)
        note = "damaged" if manifest is None else "weights deleted" if manifest.pruned else ""
        entries.append(Entry(key, manifest.label if manifest else "", _size(store.path(key)), note))
    return entries


def verify_nodes(store: Store) -> list[Entry]:
    """Hashes every file. A damaged node is removed, so that the next run computes it again."""
    damaged = []
    for entry in list_nodes(store):
        with store.try_lock(entry.key) as free:
            manifest = store.manifest(entry.key)
            damage = store.damage(manifest) if manifest else "node.json is missing or altered"
            if free and damage:
                store.discard(entry.key)
                damaged.append(Entry(entry.key, entry.label, entry.bytes, damage))
    return damaged


def collect_garbage(store: Store, dry_run: bool = False) -> list[Entry]:
    """Removes the nodes and unfinished work that no live run and no existing output folder refers to."""
    removed = []
    with store.lock(_UPKEEP):
        needed = {key for _, run in _runs(store) for key in run["keys"]}
        entries = list_nodes(store)
        entries += [Entry(key, "", _size(store.work(key)), "unfinished") for key in store.stored_keys("work")]
        for entry in (entry for entry in entries if entry.key not in needed):
            with store.try_lock(entry.key) as free:
                if free:
                    removed.append(entry)
                if free and not dry_run:
                    store.discard(entry.key)
                    shutil.rmtree(store.work(entry.key), ignore_errors=True)
    return removed


def prune_weights(store: Store, key: str, own_run: str, own_out: Path | None = None) -> None:
    """Deletes a checkpoint's weights, unless another live run may read them or another output keeps them."""
    with store.lock(_UPKEEP), store.try_lock(key) as free:
        others = (
            run for name, run in _runs(store) if name != own_run and not _writes_to(store, run, own_out)
        )
        manifest = store.manifest(key)
        wanted = any(key in run.get("weights", run["keys"]) for run in others)
        if free and manifest and not manifest.pruned and not wanted:
            store.prune(manifest)


def _writes_to(store: Store, run: dict[str, Any], out: Path | None) -> bool:
    folders = {(store.root / folder).resolve() for folder in run.get("out", ())}
    return out is not None and {folder for folder in folders if folder.is_dir()} == {out.resolve()}


def _runs(store: Store) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(store.root.glob("runs/*.json")):
        run = read_json(path)
        if run and "out" in run:
            alive = any((store.root / folder).is_dir() for folder in run["out"])
        else:
            with store.try_lock(path.stem) as free:
                alive = not free
        if run and alive:
            yield path.stem, run


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
