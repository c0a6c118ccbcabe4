"""A source that is pinned to its exact contents."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from forklab.data.row_groups import GROUP_DRAW_VERSION
from forklab.data.selection import compares_text
from forklab.data.sources.base import BaseSource, Source
from forklab.errors import InputError
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Store
from forklab.study.keying import Identity, Mark, identity_of

BYTES_PER_TOKEN = 4  # An assumption, for sizing work.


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

    def tokens(self) -> int | None:
        """About how many tokens the selection holds, if that can be told without reading it."""
        stored = None if self.settings.limit else self.stored_bytes()
        return self.settings.declared_size("tokens") or (stored and max(1, stored // BYTES_PER_TOKEN))

    def check_unchanged(self, store: Store, paths: Iterable[str] | None = None) -> None:
        """Rows read from other bytes than the planned ones must not be stored under the planned key."""
        for path in self.files if paths is None else paths:
            if store.digest(Path(path)) != self.files[path]:
                raise InputError(f"{path} changed while it was being read. Run the study again.")


def pin_source(name: str, source: BaseSource, folder: Path, store: Store, fetch: bool) -> PinnedSource:
    """Unless `fetch`, nothing is downloaded, and a file that is not here yet is unresolved."""
    pin = source.pin(folder, store, fetch)
    identity = _settings_identity(source) | pin.contents
    prefix = f"{UNRESOLVED} {pin.missing} " if pin.missing else ""
    return PinnedSource(name, prefix + digest_of(identity), pin.source, pin.files)


def _settings_identity(source: BaseSource) -> Identity:
    """`sample` counts only where it changes the rows. A stage's own draw is in the key of its data node."""
    identity = identity_of(source, Mark.INDIRECT)
    if source.sample == "head":
        del identity["sample"]
    elif source.picks_rows():
        identity["sample"] = "default"
    if source.streams and "sample" in identity:
        identity["draw version"] = GROUP_DRAW_VERSION
    if compares_text(source):
        identity["text compares numbers"] = True
    return identity
