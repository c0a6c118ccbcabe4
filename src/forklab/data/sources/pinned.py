"""A source that is pinned to its exact contents."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from forklab.data.sources.base import BaseSource, Source
from forklab.errors import InputError
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Store
from forklab.study.keying import Mark, identity_of


@dataclass(frozen=True)
class PinnedFilter:
    folder: str
    let_through: float
    digest: str | None = None  # Set for a saved filter.
    key: str | None = None  # The node that fits the filter, if the study fits it.
    at_random: bool = False


@dataclass(frozen=True)
class PinnedSource:
    name: str
    id: str
    settings: Source
    files: dict[str, str] = field(default_factory=dict)  # The digest of each file, by its absolute path.
    filter: PinnedFilter | None = None

    def stored_bytes(self) -> int | None:
        """The size of the source's files, or None if it has no files on this machine."""
        if not (self.files and self.settings.has_shards):
            return None
        return sum(shard.size for shard in self.settings.shards(self.files))

    def check_unchanged(self, store: Store, paths: Iterable[str] | None = None) -> None:
        """Rows read from other bytes than the planned ones must not be stored under the planned key."""
        for path in self.files if paths is None else paths:
            if store.digest(Path(path)) != self.files[path]:
                raise InputError(f"{path} changed while it was being read. Run the study again.")


def pin_source(name: str, source: BaseSource, folder: Path, store: Store, fetch: bool) -> PinnedSource:
    """Unless `fetch`, nothing is downloaded, and a file that is not here yet is unresolved."""
    pin = source.pin(folder, store, fetch)
    identity = identity_of(source, Mark.INDIRECT) | pin.contents
    prefix = f"{UNRESOLVED} {pin.missing} " if pin.missing else ""
    return PinnedSource(name, prefix + digest_of(identity), pin.source, pin.files)
