"""The selected and filtered rows of a pinned source, one piece at a time. A whole source is one piece."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from forklab.data.layouts.turns import without_fields
from forklab.data.layouts.views import view_rows
from forklab.data.row_groups import DrawnGroups, ThinnedPieces, stream_pieces
from forklab.data.rows import OnBadRow, Row, RowCounts, bad_row_handler
from forklab.data.schedule import RngKey
from forklab.data.selection import check_head, content_digest, select, select_piece
from forklab.data.shards import DrawnPieces, OrderedPieces, with_line_numbers
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import InputError
from forklab.nodes.data.filtering import (
    RandomDrops,
    check_filter_keeps,
    filtered_text,
    load_pinned_filter,
    matched_drops,
    passing_rows,
    random_texts,
)
from forklab.nodes.node import NodeSpec, Workspace
from forklab.randomness import stream
from forklab.store.store import Store

if TYPE_CHECKING:
    from forklab.curate.filter import Filter

# The sample that does not depend on a seed or a stage. Held-out rows, evals and new tokenizers come from it.
FIXED_DRAW = ("once",)

# At most so many pieces of a corpus are compared with its filter's labels, since their counts are stored.
_PROFILED_PIECES = 256
_MATCHED_ROWS = 30_000  # Random drops match what the filter does to a sample of this size.
# `limit` and `holdout` draw blocks from larger files that have so many, and otherwise go through all rows.
_ONE_PASS_BYTES, _FEWEST_UNITS = 1 << 26, 256

RandomPieces = DrawnPieces | DrawnGroups | ThinnedPieces
T = TypeVar("T")


@dataclass(frozen=True)
class SourceSpec(NodeSpec):
    """A node that reads one training source."""

    prepares = True

    source: PinnedSource

    def sources_read(self) -> Sequence[PinnedSource]:
        return (self.source,)


@dataclass(frozen=True)
class Lane:
    """The pieces that one node works on."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    def among(self, pieces: int) -> range:
        return range(pieces)[self.start : self.stop : self.step]


class SourceReader:
    """Reads a source whole or `in_pieces`: in random order with a `draw`, and in stored order without one.

    Only a whole source can apply settings that compare rows, such as `unique`, and only a whole source is
    refused when no row is left. `store` remembers what all the parts of a node need to know.
    """

    def __init__(
        self,
        source: PinnedSource,
        store: Store | None = None,
        in_pieces: bool = False,
        draw: RngKey | None = None,
    ) -> None:
        self._source, self._store, self._draw = source, store, draw
        self._pieces: OrderedPieces | RandomPieces | None = None
        self.files_read: dict[str, None] = {}
        if in_pieces:
            settings = source.settings
            self._pieces = OrderedPieces(settings.shards(source.files)) if draw is None else self._drawn(draw)
            if settings.where or settings.where_not:
                check_head(settings.read(source.files, lambda _: None), settings)

    def __len__(self) -> int:
        return 1 if self._pieces is None else len(self._pieces)

    def piece_bytes(self) -> int:
        """What a piece of a stream fetches, which may be a whole large file. 0 for other pieces."""
        return self._pieces.piece_bytes if isinstance(self._pieces, DrawnGroups | ThinnedPieces) else 0

    def files_of(self, number: int) -> list[str]:
        if self._pieces is None:
            return list(self._source.files)
        return [shard.path for shard in self._pieces.shards(number) if shard.path]

    def rows(
        self, number: int, counts: RowCounts, part: Literal["train", "eval"] = "train", profile: bool = False
    ) -> Iterator[Row]:
        """The rows of one piece. `profile` also fills `counts.profile`, which slows a filter."""
        settings, pinned, whole = self._source.settings, self._source.filter, self._pieces is None
        self.files_read |= dict.fromkeys(self.files_of(number))
        on_bad_row = bad_row_handler(settings.skip_bad_rows, counts.dropped)
        if self._pieces is None:
            rows = self._selected(part, on_bad_row, counts.dropped)
        else:
            rows = select_piece(
                self._pieces.rows(number, on_bad_row), settings, self._held_out, counts.dropped
            )
        if settings.ignore:
            rows = (without_fields(row, settings.ignore) for row in rows)
        if pinned:
            texts = view_rows(rows, filtered_text, settings.skip_bad_rows, counts.dropped, whole)
            rng = stream("let through") if whole else stream("let through", *(self._draw or ()), number)
            profile = profile and self._is_profiled(number)
            rows = passing_rows(texts, self._filter, pinned.let_through, rng, counts, profile)
        yield from rows
        check_filter_keeps(counts, finished=whole)

    def _selected(
        self, part: Literal["train", "eval"], on_bad_row: OnBadRow, dropped: Counter[str]
    ) -> Iterator[Row]:
        """The selection from the whole source. Only the fixed draw's order serves here."""
        settings, picks = self._source.settings, self._source.settings.picks_rows()
        stored = partial(settings.read, self._source.files, on_bad_row)
        drawn = settings.is_drawn() or self._draw is not None
        # Which row `unique` keeps depends on the order, so training must then follow the holdout's order.
        follows_draw = drawn or (settings.streams and settings.compares_rows())
        if picks and part == "train" and not (settings.limit or follows_draw):
            return select(stored(), settings, part, dropped, held_out=self._held_out)
        if drawn or (picks and self._is_costly_to_pass()):
            pieces = self._drawn(FIXED_DRAW)
            rows = (row for number in range(len(pieces)) for row in pieces.rows(number, on_bad_row))
            return select(rows, settings, part, dropped)
        return select(stored(), settings, part, dropped, by_lot=picks)

    def _is_costly_to_pass(self) -> bool:
        """Whether `limit` and `holdout` should draw from the shards, instead of going through every row."""
        settings, size = self._source.settings, self._source.stored_bytes() or 0
        if settings.streams or settings.compares_rows() or size <= _ONE_PASS_BYTES:
            return settings.streams
        largest = max(settings.shards(self._source.files), key=lambda shard: shard.size)
        return size > _FEWEST_UNITS * largest.least_read()

    def _drawn(self, draw: RngKey) -> RandomPieces:
        settings = self._source.settings
        return (stream_pieces if settings.streams else DrawnPieces)(settings.shards(self._source.files), draw)

    def _is_profiled(self, number: int) -> bool:
        """The first pieces of a draw are a fair sample. Ordered pieces are profiled at even intervals."""
        if self._draw is not None:
            return number < _PROFILED_PIECES
        return number % math.ceil(len(self) / _PROFILED_PIECES) == 0

    @cached_property
    def _filter(self) -> "Filter | RandomDrops":
        source, pinned = self._source, self._source.filter
        assert pinned
        if not pinned.at_random:
            return load_pinned_filter(pinned)

        def match() -> list[list[float]]:
            # The whole corpus sets the shares. Shares among neighbours would keep more of the easier books.
            cascade, settings = load_pinned_filter(pinned), source.settings
            drawn = settings.is_drawn() or (
                settings.streams and settings.sample is None and not settings.limit
            )
            unfiltered = SourceReader(replace(source, filter=None), draw=FIXED_DRAW if drawn else None)
            rows = unfiltered.rows(0, RowCounts())
            viewed = view_rows(rows, filtered_text, settings.skip_bad_rows, Counter(), whole=False)
            read = islice(viewed, _MATCHED_ROWS if drawn else None)
            if not (texts := random_texts((text for _, text in read), _MATCHED_ROWS)):
                return [[], [0]]
            drops = matched_drops(texts, [bool(reason) for reason in cascade.reasons(texts)])
            return [drops.edges.tolist(), drops.shares.tolist()]

        topic = ("random drops", source.id, pinned.folder, pinned.digest)
        return RandomDrops(*map(np.array, self._remembered(topic, match)))

    @cached_property
    def _held_out(self) -> frozenset[bytes]:
        """The digests of the held-out rows, which may lie all over the corpus."""
        settings = self._source.settings

        def digests() -> list[str]:
            rows = self._selected("eval", bad_row_handler(settings.skip_bad_rows, Counter()), Counter())
            return [content_digest(row).hex() for row in rows]

        found = self._remembered(("held out", self._source.id), digests) if settings.holdout else ()
        return frozenset(map(bytes.fromhex, found))

    def _remembered(self, topic: tuple[Any, ...], compute: Callable[[], list[Any]]) -> list[Any]:
        """The result of a pass over the corpus, which every part would otherwise repeat."""
        if self._store is None:
            return compute()
        if (known := self._store.recall(topic)) is None:
            known = compute()
            self._source.check_unchanged(self._store)
            self._store.remember(topic, known)
        return known


def open_rows(source: PinnedSource, part: Literal["train", "eval"], dropped: Counter[str]) -> Iterator[Row]:
    """The rows of a whole source, for training or for evals."""
    return SourceReader(source).rows(0, RowCounts(dropped=dropped), part)


@contextmanager
def reading(source: PinnedSource, store: Store, files_read: Collection[str] | None = None) -> Iterator[None]:
    """Names the source in any error. Afterwards it checks that `files_read`, or all files, are unchanged."""
    try:
        yield
    except InputError as error:
        raise InputError(f"data.{source.name}: {with_line_numbers(str(error), list(source.files))}") from None
    source.check_unchanged(store, files_read)


@contextmanager
def open_reader(
    source: PinnedSource, store: Store, in_pieces: bool, draw: RngKey | None
) -> Iterator[SourceReader]:
    """Only the files that were read are checked for changes, so that the cost does not follow the corpus."""
    with reading(source, store, files_read=()):
        yield (reader := SourceReader(source, store, in_pieces, draw))
    source.check_unchanged(store, reader.files_read)


def with_progress(rows: Iterator[T], space: Workspace) -> Iterator[T]:
    for number, row in enumerate(rows):
        if number % 1000 == 0:
            space.progress(number, None, f"{number:,} rows")
        yield row


def lost_rows(dropped: Counter[str]) -> dict[str, int]:
    """The counts of dropped rows, without the rows that the study leaves out on purpose."""
    return {
        why: count for why, count in dropped.items() if why not in ("where", "where_not", "holdout", "unique")
    }
