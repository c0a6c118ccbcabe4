"""Rows from files that are downloaded once into the store."""

from pathlib import Path

from pydantic import Field

from forklab.data.readers import download
from forklab.data.sources.file import FileBackedSource
from forklab.store.store import Store
from forklab.study.keying import Indirect
from forklab.study.sources import Pin
from forklab.study.spec import Strings


class UrlSource(FileBackedSource):
    url: Indirect[Strings] = Field(min_length=1)
    """The addresses of the files."""
    sha256: Indirect[Strings] = ()
    """Every downloaded file must have one of these digests."""

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        get = download.fetch if fetch else download.cached
        paths = [path for url in self.url if (path := get(url, self.sha256, store.downloads))]
        # An address may hold a secret, and a node's spec may be written to the store.
        public = self.model_copy(update={"url": tuple(map(download.public_url, self.url))})
        if len(paths) < len(self.url):
            return Pin(public, {}, missing=str(list(public.url)))
        return public.pin_files(paths, store)
