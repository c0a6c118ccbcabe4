"""The nodes that tokenize a training source, piece by piece.

A source's rows are its pieces in their order, up to the budget. Parts only work ahead: the node that joins
them tokenizes whatever they did not reach, so its result is the same with any number of parts or none.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from forklab.data.layouts.turns import ordinary_columns
from forklab.data.layouts.unread import UnreadColumns
from forklab.data.pretokenized.arrays import ArrayRows, index_arrays
from forklab.data.rows import RowCounts
from forklab.data.schedule import RngKey
from forklab.data.selection import HELD_OUT_COPY
from forklab.data.sources.base import BaseSource
from forklab.data.sources.pinned import BYTES_PER_TOKEN, PinnedSource
from forklab.data.token_rows import SAMPLE_MARK, Journal, RowWriter, WrittenPiece, read_pieces, stamps
from forklab.data.tokenize import tokenize, unread_columns
from forklab.errors import InputError
from forklab.nodes.data.filtering import check_filter_keeps, differences_from_labels
from forklab.nodes.data.reader import (
    Lane,
    SourceReader,
    SourceSpec,
    lost_rows,
    open_reader,
    reading,
    with_progress,
)
from forklab.nodes.node import NodeSpec, Workspace
from forklab.stats.records import FilterCounts
from forklab.study.stages import SourceSize, View
from forklab.text.render import Renderer
from forklab.text.tokenizer import load_renderer


class DataResult(TypedDict):
    """A data node's `RowCounts` as the store holds them."""

    rows: int
    tokens: int
    truncated: int
    dropped: dict[str, int]
    filtered: NotRequired[FilterCounts]
    extent: NotRequired[list[int]]  # For a sample: the number of pieces, and the rows taken from the last.
    unlike_labels: NotRequired[list[str]]  # How the rows differ from the filter's labelled documents.


def source_size(source: BaseSource, stored: DataResult | None) -> SourceSize:
    """What is known of a source, from its settings and from its rows if they are stored."""

    def count(unit: Literal["rows", "tokens"]) -> int | None:
        declared = source.declared_size(unit)
        # The store holds only the part of a stream or a sample that was read.
        if stored and not (declared and source.streams) and not ("extent" in stored and not source.limit):
            return stored[unit]
        if unit == "rows" and (limits := [size for size in (declared, source.limit) if size]):
            return min(limits) - source.holdout
        return declared

    tokens_per_row = stored["tokens"] / stored["rows"] if stored else None
    return SourceSize(source, count("rows"), count("tokens"), tokens_per_row)


@dataclass(frozen=True)
class Quota:
    """Reading stops at so many tokens or so many rows, whichever comes first."""

    tokens: int | None = None
    rows: int | None = None

    def reached(self, done: RowCounts) -> bool:
        return any(wanted is not None and had >= wanted for wanted, had in self._against(done))

    def after(self, done: RowCounts) -> "Quota":
        return Quota(*(wanted and wanted - had for wanted, had in self._against(done)))

    def _against(self, done: RowCounts) -> list[tuple[int | None, int]]:
        return [(self.tokens, done.tokens), (self.rows, done.rows)]


@dataclass(frozen=True)
class DataSpec(SourceSpec):
    kind, on_demand = "data", True

    view: View
    trust_remote_code: bool
    draw: RngKey | None = None  # The key of the random stream that draws the sample.
    in_pieces: bool = False  # Otherwise the whole source is one piece.

    def quota(self) -> Quota:
        """A whole source applies its own `limit`. Pieces cannot, so the quota does."""
        settings = self.source.settings
        rows = settings.limit - settings.holdout if settings.limit and self.in_pieces else None
        return Quota(self.view.take_tokens, rows)

    def expected_tokens(self) -> int | None:
        return min(filter(None, [self.view.take_tokens, self.source.tokens()]), default=None)

    def renderer(self, space: Workspace) -> Renderer:
        renderer = load_renderer(space.input("tokenizer"), trust_remote_code=self.trust_remote_code)
        return renderer.with_special_tokens(self.source.settings.special_tokens)

    def compute(self, space: Workspace) -> DataResult:
        source, settings = self.source, self.source.settings
        if settings.tokenized:
            return self._index(space)
        with open_reader(source, space.store, self.in_pieces, self.draw) as reader:
            counts, journal = _write_pieces(self, reader, space, self.quota())
        journal.hand_over(space.out, with_pieces=False)
        if not counts.rows:
            if self.in_pieces:  # A whole source raises an error that says why it has no rows.
                replace(self, in_pieces=False, draw=None).compute(space)
            reasons = ", ".join(f"{count} for '{reason}'" for reason, count in counts.dropped.items())
            raise InputError(
                f"data.{source.name}: no row is left to train on (dropped: {reasons}). "
                "If they are too long, raise max_len or use a model with a longer context."
            )
        if self.draw is None and (copies := counts.dropped["holdout"] - settings.holdout) > 0:
            counts.dropped[HELD_OUT_COPY] = copies  # A piece cannot tell a held-out row from its copy.
        result = DataResult(
            rows=counts.rows,
            tokens=counts.tokens,
            truncated=counts.truncated,
            dropped=lost_rows(counts.dropped),
        )
        if self.draw is not None:
            (space.out / SAMPLE_MARK).touch()
            result["extent"] = [len(journal.pieces), journal.pieces[-1].selected]
        if (differences := differences_from_labels(source, counts.profile)) is not None:
            result["unlike_labels"] = differences
        return result | {"filtered": counts.filtered} if counts.filtered else result

    def _index(self, space: Workspace) -> DataResult:
        source, tokenizer = self.source, self.renderer(space).tokenizer
        with reading(source, space.store):
            index_arrays(source.files, source.settings, tokenizer, space.store, space.out)
            lengths = ArrayRows(space.out, space.store).lengths
        return DataResult(rows=len(lengths), tokens=int(lengths.sum()), truncated=0, dropped={})


@dataclass(frozen=True)
class TokensPartSpec(NodeSpec):
    kind, prepares, on_demand, is_part = "tokens", True, True, True

    work: DataSpec
    lane: Lane
    quota: Quota

    def sources_read(self) -> Sequence[PinnedSource]:
        return (self.work.source,)

    def compute(self, space: Workspace) -> dict[str, int]:
        with open_reader(self.work.source, space.store, True, self.work.draw) as reader:
            counts, journal = _write_pieces(self.work, reader, space, self.quota, self.lane)
        journal.hand_over(space.out, with_pieces=True)
        return {"rows": counts.rows, "tokens": counts.tokens}


def _write_pieces(
    spec: DataSpec, reader: SourceReader, space: Workspace, quota: Quota, lane: Lane | None = None
) -> tuple[RowCounts, Journal]:
    """A part, which has a lane, writes whole pieces. The data node ends at the row that fills the quota."""
    folders = [space.store.path(key) for key in space.node.parts if spec.in_pieces]
    ready = {piece.number: (folder, piece) for folder in folders for piece in read_pieces(folder)}
    # A whole source has no place to resume from, so it is written where a failure leaves nothing behind.
    counts, journal = RowCounts(), Journal((space.work if spec.in_pieces else space.out) / "pieces")
    with closing(journal.writer):
        for piece in journal.pieces:
            counts.add(piece)
            reader.files_read |= dict.fromkeys(piece.stamps)
        numbers = (lane or Lane()).among(len(reader))
        if lane and quota.tokens and reader.piece_bytes() > BYTES_PER_TOKEN * quota.tokens:
            numbers = range(0)  # Most of such a piece would be wasted, and the data node can stop inside one.
        writer = _PieceWriter(spec, space, reader, journal.writer, ready)
        try:
            for number in numbers[len(journal.pieces) :]:
                if quota.reached(counts):
                    break
                journal.add(writer.write(number, Quota() if lane else quota.after(counts)))
                counts.add(journal.pieces[-1])
                check_filter_keeps(counts, finished=False)
                done = (counts.tokens, quota.tokens) if quota.tokens else (len(journal.pieces), len(numbers))
                space.progress(min(done), done[1], f"{counts.rows:,} rows")
        except BaseException:
            with suppress(OSError):
                journal.save()
            raise
        journal.save()
    return counts, journal


@dataclass
class _PieceWriter:
    spec: DataSpec
    space: Workspace
    reader: SourceReader
    rows: RowWriter
    ready: Mapping[int, tuple[Path, WrittenPiece]]  # The pieces that parts wrote, by number.

    def write(self, number: int, left: Quota) -> WrittenPiece:
        if number not in self.ready or left.reached(self.ready[number][1]):
            return self._tokenize(number, left)
        (folder, piece), start = self.ready[number], self.rows.sizes()
        self.rows.copy(folder, piece.start, piece.stop)
        return replace(piece, start=start, stop=self.rows.sizes(), stamps={})

    def _tokenize(self, number: int, left: Quota) -> WrittenPiece:
        settings, view = self.spec.source.settings, replace(self.spec.view, take_tokens=left.tokens)
        files, start, whole = stamps(self.reader.files_of(number)), self.rows.sizes(), not self.spec.in_pieces
        counts, tokenized, ordinary = RowCounts(), RowCounts(), ordinary_columns(settings)
        rows = self.reader.rows(number, counts, profile=True)
        rows = with_progress(rows, self.space) if whole else rows
        encoded = tokenize(
            rows, view, self._renderer, settings.skip_bad_rows, tokenized, ordinary, whole, self._unread
        )
        self.rows.write(islice(encoded, left.rows))
        counts.add(tokenized)
        selected = tokenized.rows + tokenized.dropped.total()
        return WrittenPiece(
            number=number,
            start=start,
            stop=self.rows.sizes(),
            selected=selected,
            stamps=files,
            **vars(counts),
        )

    @cached_property
    def _unread(self) -> UnreadColumns:
        return unread_columns(self.spec.view, ordinary_columns(self.spec.source.settings))

    @cached_property
    def _renderer(self) -> Renderer:
        return self.spec.renderer(self.space)
