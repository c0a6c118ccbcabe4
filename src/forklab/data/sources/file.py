"""Rows from files: on this machine, or downloaded once into the store."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, field_validator

from forklab.data.readers.download import (
    check_addresses,
    check_digest,
    is_remote,
    is_web,
    object_copies,
    parse_digests,
    public_url,
    web_copy,
)
from forklab.data.readers.files import format_of, read_rows
from forklab.data.readers.folders import FORMATS, expand
from forklab.data.readers.splits import one_split
from forklab.data.rows import OnBadRow, Row
from forklab.data.shards import FileShard
from forklab.data.sources.base import BaseSource, Pin
from forklab.errors import InputError
from forklab.store.store import Store
from forklab.study.keying import Indirect
from forklab.study.sources import Format
from forklab.study.spec import Strings

Locations = Annotated[Strings, AfterValidator(check_addresses)]


def locate(
    patterns: Sequence[str],
    folder: Path,
    store: Store,
    fetch: bool,
    endings: Collection[str] = FORMATS,
    companion: Callable[[str], str] = lambda path: "",
) -> list[Path] | None:
    """The files in the patterns' order. None if objects would have to be downloaded, and not `fetch`."""
    patterns = [pattern.removeprefix("file://") for pattern in patterns]
    local = partial(expand, base=folder, endings=endings, choose=one_split)
    if not any(map(is_remote, patterns)):
        return local(patterns)
    found = [
        object_copies(pattern, store, fetch, endings, companion) if is_remote(pattern) else local(pattern)
        for pattern in patterns
    ]
    if None in found:
        return None
    return list({path.resolve(): path for paths in found for path in paths or ()}.values())


class FileBackedSource(BaseSource):
    has_shards: ClassVar[bool] = True

    format: Format | None = None
    """Taken from the file's ending unless given."""
    encoding: str | None = None
    """Such as `utf-16` or `windows-1252`. Detected unless given."""

    def pin_files(self, paths: list[Path], store: Store) -> Pin:
        files = {str(path.absolute()): store.digest(path) for path in paths}
        contents = [[digest, format_of(Path(path), self.format)] for path, digest in files.items()]
        return Pin(self, {"files": contents}, files)

    def read(self, files: Collection[str], on_bad_row: OnBadRow) -> Iterator[Row]:
        rows = (row for path in files for row in read_rows(path, self.format, self.encoding, on_bad_row))
        if (first := next(rows, None)) is None:
            raise InputError(f"{next(iter(files))} has no rows that can be read. Is it empty?")
        yield first
        yield from rows

    def shards(self, files: Collection[str]) -> list[FileShard]:
        return [FileShard(path, self.format, self.encoding) for path in files]


class FileSource(FileBackedSource):
    path: Indirect[Locations] = Field(min_length=1)
    """Files, folders or globs, relative to the study file, or fsspec addresses such as `s3://bucket/web/`."""

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        paths = locate(self.path, folder, store, fetch)
        return Pin(self, {}, missing=str(list(self.path))) if paths is None else self.pin_files(paths, store)


class UrlSource(FileBackedSource):
    url: Indirect[Strings] = Field(min_length=1)
    """The addresses of the files: `https://`, or fsspec's such as `s3://`."""
    sha256: Indirect[Strings] = ()
    """Every downloaded file must have one of these digests."""

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        found = [self._files(url, folder, store, fetch) for url in self.url]
        # An address may hold a secret, and a node's spec may be written to the store.
        shown = tuple(url if _uses_fsspec(url) else public_url(url) for url in self.url)
        public = self.model_copy(update={"url": shown})
        if not all(found):
            return Pin(public, {}, missing=str(list(public.url)))
        return public.pin_files([path for paths in found for path in paths], store)

    def _files(self, url: str, folder: Path, store: Store, fetch: bool) -> list[Path]:
        if not _uses_fsspec(url):
            path = web_copy(url, self.sha256, store.downloads, fetch)
            return [path] if path else []
        paths = locate([url], folder, store, fetch) or []
        for path in paths:
            check_digest(path, parse_digests(url, self.sha256), f"{url} ({path.name})")
        return paths

    @field_validator("url")
    @classmethod
    def _no_secret_for_fsspec(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        check_addresses(tuple(filter(_uses_fsspec, urls)))
        return urls


def _uses_fsspec(url: str) -> bool:
    return is_remote(url) and not is_web(url) and not url.startswith("file:")
