"""Which nodes are in use: by runs that are alive, and by results that the user has not released.

A renamed folder looks like a deleted one, so a claim outlasts its folder.
"""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from forklab.errors import InputError
from forklab.store.atomic import read_json, write_json
from forklab.store.keys import digest_of
from forklab.store.outputs import EARLIER, read_listing
from forklab.store.store import Store

# This lock is held while a claim is written, and while anything is deleted for being unclaimed.
UPKEEP = "upkeep"
_LIVE, _OUT = "live-", "out-"


@dataclass(frozen=True)
class Claim:
    """A file in the store's `runs/`."""

    name: str
    keys: frozenset[str]
    weights: frozenset[str]  # The checkpoints whose weights it keeps.
    folders: tuple[Path, ...]  # Where its output folder was, or is if that moved with the store.
    results: str  # The name in the folder's listing, if the run has written results and they have one.
    finished: bool

    def stages(self) -> set[str]:
        return {key for key in self.keys if key.startswith("stage-")}

    def location(self) -> Path | None:
        """The folder that holds its results now. None if they were moved or deleted."""
        # In a copy of a whole project, the folder beside the store is the second.
        places = (place for folder in self.folders[::-1] for place in (folder, *folder.glob(f"{EARLIER}/*")))
        if self.results:
            return next((place for place in places if read_listing(place).results == self.results), None)
        unnamed = filter(_holds_unnamed, places) if self.finished else ()
        return next(chain(unnamed, filter(Path.is_dir, self.folders)), None)


@contextmanager
def live_run(store: Store, keys: Iterable[str]) -> Iterator[str]:
    """Protects the keys for as long as this process is inside the block. Yields the run's name."""
    name = f"{_LIVE}{uuid.uuid4().hex}"
    with store.lock(name):
        with store.lock(UPKEEP):
            write_json(_file(store, name), {"keys": list(keys)})
        try:
            yield name
        finally:
            _file(store, name).unlink(missing_ok=True)
    (store.root / "locks" / f"{name}.lock").unlink(missing_ok=True)


def keep_for(
    store: Store, out: Path, keys: Collection[str], weights: Collection[str], finished: bool = True
) -> None:
    """Claims the keys and these weights for the results in `out`, or for the run that will write them.

    A run that has all the stages of the folder's earlier run continues it, and decides on their weights.
    """
    keys, present = frozenset(keys), read_listing(out).results
    results = present if finished else ""
    # Both paths are kept, so that the folder is found again whether the store moves with it or alone.
    paths = [str(out.absolute()), os.path.relpath(out.resolve(), store.root.resolve())]
    name = _OUT + digest_of([paths[0], results, sorted(keys)])
    record = {"out": paths, "results": results, "finished": finished}
    record |= {"keys": sorted(keys), "weights": sorted(weights)}
    with store.lock(UPKEEP):
        earlier = [claim for claim in kept_runs(store) if claim.name != name and claim.stages() <= keys]
        write_json(_file(store, name), record)
        for claim in earlier:
            if not _belongs_to(claim, out, present):
                continue
            file = _file(store, claim.name)
            if (claim.results and finished) or (not claim.results and claim.keys <= keys):
                file.unlink()
            else:
                write_json(file, read_json(file) | {"weights": sorted(claim.weights - (keys - {*weights}))})


def _belongs_to(claim: Claim, out: Path, present: str) -> bool:
    if claim.results:
        return claim.results == present
    # Results without a name may have been moved away, unless the folder still holds such results.
    return out.resolve() in claim.folders and (_holds_unnamed(out) or not claim.finished)


def _holds_unnamed(folder: Path) -> bool:
    return (folder / "records.zip").exists() and not read_listing(folder).results


def release(store: Store, run: str) -> list[Claim]:
    """Gives up the claims of a run, named by its folder or by the name that `kept_runs` gives it."""
    folder = Path(run).resolve()
    results = read_listing(folder).results
    with store.lock(UPKEEP):
        kept = kept_runs(store)
        named = [claim for claim in kept if claim.name == run]
        here = [claim for claim in kept if claim.location() == folder]
        moved_here = [c for c in kept if results and c.results == results and c.location() is None]
        gone = [c for c in kept if folder in c.folders and not folder.exists() and c.location() is None]
        finished = [claim for claim in here + moved_here if claim.results]
        if not (released := named or finished or here or gone):
            raise InputError(f"{store.root} keeps nothing for {run}. `forklab store runs` lists its runs.")
        for claim in released:
            _file(store, claim.name).unlink()
    return released


def kept_runs(store: Store) -> list[Claim]:
    return [claim for claim in _read(store, _OUT) if claim.folders]


def claims(store: Store) -> list[Claim]:
    """The claims of kept runs, and of the runs that are alive."""
    found = kept_runs(store)
    for claim in _read(store, _LIVE):
        with store.try_lock(claim.name) as free:
            if not free:
                found.append(claim)
    return found


def _read(store: Store, prefix: str) -> Iterator[Claim]:
    for path in sorted(store.root.glob(f"runs/{prefix}*.json")):
        if run := read_json(path):
            keys, weights = frozenset(run["keys"]), frozenset(run.get("weights", run["keys"]))
            folders = tuple((store.root / folder).resolve() for folder in run.get("out", ()))
            yield Claim(path.stem, keys, weights, folders, run.get("results", ""), run.get("finished", True))


def _file(store: Store, name: str) -> Path:
    return store.root / "runs" / f"{name}.json"
