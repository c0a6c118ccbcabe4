"""The selected and filtered rows of a source, one piece at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from forklab.data.layouts.fields import without_fields
from forklab.data.layouts.views import view_rows
from forklab.data.random_drops import RandomDrops
from forklab.data.rows import Row, bad_row_handler
from forklab.data.schedule import RngKey
from forklab.data.selection import check_head, content_digest, select, select_piece
from forklab.data.shards.pieces import DrawnPieces, OrderedPieces
from forklab.data.sources.pinned import PinnedSource
from forklab.nodes.data.rows import filtered_text, passing_rows, reading, source_filter, source_rows
from forklab.nodes.node import Workspace
from forklab.randomness import stream
from forklab.stats.records import FilterCounts
from forklab.store.store import Store

if TYPE_CHECKING:
    from forklab.curate.filter import Filter

# So many pieces of a corpus are compared with its filter's labels, since each one's counts are stored.
_PROFILED_PIECES = 256


@dataclass(frozen=True)
class Lane:
    """The pieces that one node works on."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    def among(self, pieces: int) -> range:
        return range(pieces)[self.start : self.stop : self.step]


class PieceReader:
    """With a `draw`, the pieces are random. Without one, they hold all the rows in their stored order."""

    def __init__(self, source: PinnedSource, draw: RngKey | None, store: Store) -> None:
        self._source, self._draw, self._store = source, draw, store
        shards = source.settings.shards(source.files)
        self._pieces = OrderedPieces(shards) if draw is None else DrawnPieces(shards, draw)
        self.files: dict[str, None] = {}  # Those that its node has read from.
        check_head(source.settings.read(source.files, lambda _: None), source.settings)

    def __len__(self) -> int:
        return len(self._pieces)

    def files_of(self, number: int) -> list[str]:
        return [shard.path for shard in self._pieces.shards(number) if shard.path]

    def rows(
        self, number: int, dropped: Counter[str], filtered: FilterCounts, profile: Counter[str] | None = None
    ) -> Iterator[Row]:
        settings, pinned = self._source.settings, self._source.filter
        self.files |= dict.fromkeys(self.files_of(number))
        everything = self._pieces.rows(number, bad_row_handler(settings.skip_bad_rows, dropped))
        rows = select_piece(everything, settings, self._held_out, dropped)
        if settings.ignore:
            rows = (without_fields(row, settings.ignore) for row in rows)
        if not pinned:
            return rows
        with_texts = view_rows(rows, filtered_text, settings.skip_bad_rows, dropped, whole=False)
        rng = stream("let through", *(self._draw or ()), number)
        profile = profile if self._is_profiled(number) else None
        return passing_rows(with_texts, self._filter, pinned.let_through, rng, filtered, profile)

    def _is_profiled(self, number: int) -> bool:
        """The first pieces of a draw are a fair sample. Of ordered pieces, they must be spread out."""
        if self._draw is not None:
            return number < _PROFILED_PIECES
        return number % math.ceil(len(self) / _PROFILED_PIECES) == 0

    @cached_property
    def _filter(self) -> "Filter | RandomDrops":
        source = self._source
        if not (source.filter and source.filter.at_random):
            return source_filter(source)
        # The shares take a pass over the whole corpus, which every part would repeat.
        topic = ("random drops", source.id, source.filter.folder, source.filter.digest)
        if (known := self._store.recall(topic)) is not None:
            return RandomDrops(*map(np.array, known))
        drops = source_filter(source)
        if isinstance(drops, RandomDrops):
            source.check_unchanged(self._store)
            self._store.remember(topic, [drops.edges.tolist(), drops.shares.tolist()])
        return drops

    @cached_property
    def _held_out(self) -> frozenset[bytes]:
        """Every part needs these, and for a sample they lie all over the corpus."""
        source, topic = self._source, ("held out", self._source.id)
        if not source.settings.holdout:
            return frozenset()
        if (digests := self._store.recall(topic)) is None:
            rows = source_rows(source, bad_row_handler(source.settings.skip_bad_rows, Counter()))
            held = islice(select(rows, source.settings, "eval", Counter()), source.settings.holdout)
            digests = [content_digest(row).hex() for row in held]
            source.check_unchanged(self._store)
            self._store.remember(topic, digests)
        return frozenset(map(bytes.fromhex, digests))


@contextmanager
def reading_pieces(source: PinnedSource, draw: RngKey | None, space: Workspace) -> Iterator[PieceReader]:
    """Only the files that were read are checked for changes, so that the cost does not follow the corpus."""
    with reading(source, space, check=False):
        yield (reader := PieceReader(source, draw, space.store))
    replace(source, files={path: source.files[path] for path in reader.files}).check_unchanged(space.store)
