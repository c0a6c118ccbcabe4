"""Rows streamed from a data set on the Hugging Face Hub. A sample fetches only its row groups."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar, Literal

from forklab.data.hub_shards import hub_shards
from forklab.data.readers.hub import is_commit, resolve_dataset, stream_hub
from forklab.data.rows import OnBadRow, Row
from forklab.data.shards import CorpusShard
from forklab.data.sources.base import BaseSource, Pin
from forklab.store.store import Store
from forklab.study.keying import Indirect
from forklab.study.spec import Count


class HubSource(BaseSource):
    streams: ClassVar[bool] = True
    has_shards: ClassVar[bool] = True

    hub: str
    """The data set's id, such as `allenai/c4`."""
    subset: str | None = None
    split: str = "train"
    revision: Indirect[str | None] = None
    """A branch, tag or commit."""
    rows: Indirect[Count | None] = None
    """About how many rows the selection holds. Only the plan reads it."""
    tokens: Indirect[Count | None] = None
    """About how many tokens the selection holds. Only the plan reads it."""

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        topic = ["dataset", self.hub, self.revision]
        commit = resolve_dataset(self.hub, self.revision) or store.recall(topic)
        commit = commit or (self.revision if is_commit(self.revision) else None)
        store.remember(topic, commit)
        pinned = self.model_copy(update={"revision": commit or self.revision})
        # The empty `rows` has no meaning, but stored keys hold it.
        return Pin(pinned, {"commit": commit, "rows": None}, missing="" if commit else self.hub)

    def on_hub(self) -> tuple[str, str | None]:
        return self.hub, self.revision

    def read(self, files: Collection[str], on_bad_row: OnBadRow) -> Iterator[Row]:
        return stream_hub(self.hub, self.subset, self.split, self.revision)

    def shards(self, files: Collection[str]) -> list[CorpusShard]:
        return hub_shards(self.hub, self.subset, self.split, self.revision)

    def declared_size(self, unit: Literal["rows", "tokens"]) -> int | None:
        return self.rows if unit == "rows" else self.tokens
