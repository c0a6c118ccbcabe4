"""Listing, checking and clearing a store."""

import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from forklab.store.claims import UPKEEP, Claim, claims
from forklab.store.store import WEIGHTS, Store

_CHECKPOINTS = ("stage-", "snapshot-", "optimiser-")  # A later run trains these again if it needs them.


@dataclass(frozen=True)
class Entry:
    key: str
    label: str
    bytes: int
    note: str = ""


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
    """Removes the nodes and unfinished work that no run claims, and the weights that no run keeps."""
    with store.lock(UPKEEP):
        runs = claims(store)
        needed = {key for run in runs for key in run.keys}
        # A run that has not finished may still read the weights that it will not keep.
        kept = {key for run in runs for key in (run.weights if run.results else run.keys)}
        removed = _prune(store, sorted(key for key in needed - kept if key.startswith(_CHECKPOINTS)), dry_run)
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


def prune_weights(store: Store, keys: Collection[str], own_run: str = "") -> None:
    """Deletes checkpoints' weights, unless another live run may read them or a kept run keeps them."""
    if keys:
        with store.lock(UPKEEP):
            wanted = [run.weights for run in claims(store) if run.name != own_run]
            _prune(store, [key for key in keys if not any(key in weights for weights in wanted)])


def claimed_bytes(store: Store, claim: Claim) -> int:
    return sum(_size(store.path(key)) + _size(store.work(key)) for key in claim.keys)


def _prune(store: Store, keys: Iterable[str], dry_run: bool = False) -> list[Entry]:
    pruned = []
    for key in keys:
        with store.try_lock(key) as free:
            manifest = store.manifest(key)
            if free and manifest and not manifest.pruned:
                size = sum(file["size"] for name, file in manifest.files.items() if name.endswith(WEIGHTS))
                pruned.append(Entry(key, manifest.label, size, "its weights only"))
                if not dry_run:
                    store.prune(manifest)
    return pruned


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
