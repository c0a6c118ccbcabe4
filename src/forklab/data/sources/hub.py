"""Rows streamed from a data set on the Hugging Face Hub. A sample fetches only its row groups."""

from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal

from forklab.data.readers.hub import (
    hub_rows,
    is_commit,
    opening_hub,
    reading_hub,
    resolve_dataset,
    stream_hub,
)
from forklab.data.rows import OnBadRow, Row
from forklab.data.shards import CorpusShard
from forklab.data.sources.base import BaseSource, Pin
from forklab.errors import InputError
from forklab.store.store import Store
from forklab.study.keying import Indirect
from forklab.study.spec import Count


class HubShard(CorpusShard):
    def __init__(self, stream: Any, number: int, name: str, size: int) -> None:
        self._stream, self._number, self._name, self.size = stream, number, name, size

    def num_groups(self) -> int:
        return self._groups.num_shards

    def group(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        rows = self._groups.shard(self.num_groups(), number)
        return hub_rows(
            rows, f"{self._name}, row group {number + 1}" if self.num_groups() > 1 else self._name
        )

    @cached_property
    def _groups(self) -> Any:
        with reading_hub(self._name):
            return self._stream.shard(self._stream.num_shards, self._number).reshard()


@lru_cache(maxsize=8)  # Listing a large data set takes many requests, and a worker computes many parts.
def hub_shards(dataset: str, subset: str | None, split: str, revision: str | None) -> list[CorpusShard]:
    import datasets
    import fsspec

    name = "/".join(filter(None, [dataset, subset, split]))
    with opening_hub(name):
        builder = datasets.load_dataset_builder(dataset, subset, revision=revision)
        stream, urls = builder.as_streaming_dataset(split), (builder.config.data_files or {}).get(split, ())
        sizes = [system.size(path) for system, path in map(fsspec.url_to_fs, urls)]
    if len(urls) != stream.num_shards:
        raise InputError(f"{name} cannot be read file by file. Name one whole `split`, or remove `sample`.")
    return [
        HubShard(stream, number, f"{name}, {url.rpartition('/')[2]}", size)
        for number, (url, size) in enumerate(zip(urls, sizes, strict=True))
    ]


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
