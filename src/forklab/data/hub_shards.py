"""The files of a data set on the Hub as shards. A Parquet row group takes one request for its own bytes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from forklab.data.readers.hub import hub_rows, open_hub, reading_hub
from forklab.data.rows import OnBadRow, Row
from forklab.data.shards import CorpusShard

_ROWS_AT_ONCE = 256
_TAIL_BYTES = 8  # A Parquet file ends with the length of its footer, and a mark.


class StreamedShard(CorpusShard):
    """Rows that the datasets library can read only from their start."""

    def __init__(self, stream: Any, number: int | None, name: str, size: int) -> None:
        self._stream, self._number, self._name, self.size = stream, number, name, size

    def may_divide(self) -> bool:
        return False

    def num_groups(self) -> int:
        return 1

    def group(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        stream = self._stream
        return hub_rows(
            stream if self._number is None else stream.shard(stream.num_shards, self._number), self._name
        )


@dataclass(eq=False)
class _ParquetSet:
    """What the Parquet files of one data set have in common."""

    system: Any
    features: Any
    longest_footer: int = 0

    def open(self, path: str) -> Any:
        return self.system.open(path, "rb", cache_type="none")  # Reading ahead would fetch unused groups.


class ParquetShard(CorpusShard):
    """The datasets library would open the file and fetch its footer again for each row group."""

    def __init__(self, files: _ParquetSet, path: str, name: str, size: int) -> None:
        self.files, self.address, self.name, self.size = files, path, name, size

    def num_groups(self) -> int:
        return self._num_groups

    def footer_bytes(self) -> int:
        return _footer(self).serialized_size

    def group(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        return hub_rows(self._fields(number), f"{self.name}, row group {number + 1}")

    @cached_property
    def _num_groups(self) -> int:
        return _footer(self).num_row_groups

    def _fields(self, number: int) -> Iterator[dict[str, Any]]:
        import pyarrow.parquet
        from datasets.table import table_cast

        with self.files.open(self.address) as file:
            # `pre_buffer` joins the reads of all columns into one.
            reader = pyarrow.parquet.ParquetFile(file, metadata=_footer(self), pre_buffer=True)
            table = reader.read_row_group(number, use_threads=False)
        features = self.files.features
        for batch in table_cast(table, features.arrow_schema).to_batches(_ROWS_AT_ONCE):
            yield from map(features.decode_example, batch.to_pylist())


@lru_cache(maxsize=64)  # A footer can take megabytes, and a data set can have thousands.
def _footer(shard: ParquetShard) -> Any:
    """Footers of one data set have about one length, so the first request usually brings all of it."""
    import pyarrow.parquet

    files = shard.files
    with reading_hub(shard.name), files.open(shard.address) as file:
        file.seek(max(0, shard.size - _TAIL_BYTES - round(1.1 * files.longest_footer)))
        tail = file.read()
        length = int.from_bytes(tail[-_TAIL_BYTES:-4], "little")
        if (missing := length + _TAIL_BYTES - len(tail)) > 0:
            file.seek(shard.size - length - _TAIL_BYTES)
            tail = file.read(missing) + tail
        metadata = pyarrow.parquet.read_metadata(io.BytesIO(tail))
    files.longest_footer = max(files.longest_footer, length)
    return metadata


@lru_cache(maxsize=8)  # Listing a large data set takes many requests, and a worker computes many parts.
def hub_shards(dataset: str, subset: str | None, split: str, revision: str | None) -> list[CorpusShard]:
    import datasets

    def listed() -> list[CorpusShard]:
        builder = datasets.load_dataset_builder(dataset, subset, revision=revision)
        known = list(map(str, builder.config.data_files or ()))
        splits = known if split == "all" and split not in known else map(str.strip, split.split("+"))
        return [shard for each in splits for shard in _shards(builder, each, f"{name}/{each}")]

    name = "/".join(filter(None, [dataset, subset]))
    return open_hub(f"{name}/{split}", listed)


def _shards(builder: Any, split: str, name: str) -> list[CorpusShard]:
    import fsspec

    stream, config = builder.as_streaming_dataset(split), builder.config
    urls = config.data_files[split]
    system = fsspec.url_to_fs(urls[0])[0]
    sizes = _sizes(system, urls)
    if len(urls) != stream.num_shards:  # An archive, for example, holds many files.
        return [StreamedShard(stream, None, name, sum(sizes))]
    names = [f"{name}, {url.rpartition('/')[2]}" for url in urls]
    if builder.name != "parquet" or config.columns or config.filters:
        return [StreamedShard(stream, number, names[number], size) for number, size in enumerate(sizes)]
    files = _ParquetSet(system, stream.features)
    return [ParquetShard(files, *place) for place in zip(urls, names, sizes, strict=True)]


def _sizes(system: Any, urls: list[str]) -> list[int]:
    """Each folder is listed first, or else each file's size would take a request."""
    for folder in dict.fromkeys(url.rpartition("/")[0] for url in urls):
        system.ls(folder)
    return [system.size(url) for url in urls]
