"""Pinning a source to its exact contents, and turning a pinned source into rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from forklab.beliefs.catalog import world_definition
from forklab.beliefs.game import Game
from forklab.data.generators import generate, generator_identity
from forklab.data.layouts import view_rows
from forklab.data.readers import download
from forklab.data.readers.files import expand, format_of, read_rows
from forklab.data.readers.hub import resolve_dataset, stream_hub
from forklab.data.rows import Row, bad_row_handler
from forklab.data.selection import select
from forklab.errors import InputError
from forklab.nodes.filtering import filter_rows, filtered_text
from forklab.stats.records import FilterCounts
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Store
from forklab.study.sources import FileSource, GeneratedSource, HubSource, Source, UrlSource, WorldSource

# These say where the bytes are or how many there may be, not what they are.
_ADDRESS = {"path", "url", "sha256", "revision", "tokens"}


@dataclass(frozen=True)
class PinnedSource:
    """Plain JSON, as a node's spec holds it."""

    name: str
    id: str
    settings: dict[str, Any]
    files: dict[str, str] = field(default_factory=dict)  # absolute path -> digest
    commit: str | None = None
    filter: dict[str, Any] | None = None  # see `pin_filter`

    @property
    def source(self) -> Source:
        return _adapter().validate_python(self.settings)


@cache
def _adapter() -> TypeAdapter[Source]:
    return TypeAdapter(Source)


def pin_source(name: str, source: Source, folder: Path, store: Store, fetch: bool) -> PinnedSource:
    """Unless `fetch`, nothing is downloaded, and a file that is not here yet is unresolved."""
    identity = source.model_dump(mode="json", exclude_defaults=True, exclude=_ADDRESS)
    settings = source.model_dump(mode="json", exclude_defaults=True)
    if isinstance(source, GeneratedSource):
        return PinnedSource(name, digest_of(identity | generator_identity(source)), settings)
    if isinstance(source, WorldSource):
        world = world_definition(source.world, folder) if isinstance(source.world, str) else source.world
        _ = Game(source.model_copy(update={"world": world})).alphabet  # checks the world and its symbols
        return PinnedSource(name, digest_of(identity | {"world": world}), settings | {"world": world})
    if isinstance(source, HubSource):
        topic = ["dataset", source.hub, source.revision]
        commit = resolve_dataset(source) or store.recall(topic)
        store.remember(topic, commit)
        id = digest_of(identity | {"rows": None, "commit": commit})
        return PinnedSource(
            name, id if commit else f"{UNRESOLVED} {source.hub} {id}", settings, commit=commit
        )
    if isinstance(source, UrlSource):
        # An address may hold a secret, and a node's spec may be written to the store.
        settings["url"] = [download.public_url(url) for url in source.url]
        found = [
            (download.fetch if fetch else download.cached)(url, source.sha256, store.downloads)
            for url in source.url
        ]
        paths = [path for path in found if path]
        if len(paths) < len(found):
            return PinnedSource(name, f"{UNRESOLVED} {settings['url']} {digest_of(identity)}", settings)
    else:
        paths = expand(source.path, folder)
    files = {str(path.absolute()): store.digest(path) for path in paths}
    contents = [[digest, format_of(Path(path), source.format)] for path, digest in files.items()]
    return PinnedSource(name, digest_of(identity | {"files": contents}), settings, files)


def open_rows(
    pinned: PinnedSource,
    part: Literal["train", "eval"],
    dropped: Counter[str],
    filtered: FilterCounts | None = None,
) -> Iterator[Row]:
    rows = select(_all_rows(pinned, dropped), pinned.source, part, dropped)
    if not pinned.filter:
        return rows
    with_texts = view_rows(rows, filtered_text, pinned.source.skip_bad_rows, dropped)
    return filter_rows(with_texts, pinned.filter, {} if filtered is None else filtered)


def check_unchanged(pinned: PinnedSource, store: Store) -> None:
    """Rows read from other bytes than the planned ones must not be stored under the planned key."""
    for path, digest in pinned.files.items():
        if store.digest(Path(path)) != digest:
            raise InputError(f"{path} changed while it was being read. Run the study again.")


def _all_rows(pinned: PinnedSource, dropped: Counter[str]) -> Iterator[Row]:
    source = pinned.source
    if isinstance(source, FileSource | UrlSource):
        on_bad_row = bad_row_handler(source.skip_bad_rows, dropped)
        rows = (
            row
            for path in pinned.files
            for row in read_rows(path, source.format, source.encoding, on_bad_row)
        )
        if (first := next(rows, None)) is None:
            raise InputError(f"{next(iter(pinned.files))} has no rows that can be read. Is it empty?")
        yield first
        yield from rows
    elif isinstance(source, HubSource):
        yield from stream_hub(source, pinned.commit)
    elif isinstance(source, WorldSource):
        raise InputError(
            "a world has no text to train a tokenizer on. Name other sources in base.tokenizer.data."
        )
    else:
        for number, fields in enumerate(generate(source), start=1):
            yield Row(fields, f"{source.generator} (row {number})")
