"""Tokenizing a source piece by piece.

A source's rows are its pieces in their order, up to the budget. Parts only work ahead: the node that joins
them tokenizes whatever they did not reach, so its result is the same with any number of parts or none.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypedDict

from forklab.data.layouts.fields import ordinary_columns
from forklab.data.schedule import RngKey
from forklab.data.sources.pinned import PinnedSource
from forklab.data.token_rows import RowWriter, TokenRow
from forklab.data.tokenize import Tally, tokenize
from forklab.nodes.data.journal import Journal, WrittenPiece, read_pieces, stamps
from forklab.nodes.data.pieces import Lane, PieceReader, reading_pieces
from forklab.nodes.data.rows import check_filter_keeps, source_renderer
from forklab.nodes.node import NodeSpec, Workspace
from forklab.stats.records import FilterCounts
from forklab.study.stages import View
from forklab.text.render import Renderer


@dataclass
class Totals:
    rows: int = 0
    tokens: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    filtered: FilterCounts = field(default_factory=dict)
    pieces: int = 0
    last_selected: int = 0  # The rows that were taken from the last piece.
    profile: Counter[str] = field(default_factory=Counter)

    def add(self, piece: WrittenPiece) -> None:
        self.rows, self.tokens = self.rows + piece.rows, self.tokens + piece.tokens
        self.truncated += piece.truncated
        self.dropped.update(piece.dropped)
        self.profile.update(piece.profile)
        for label, outcomes in piece.filtered.items():
            own = self.filtered.setdefault(label, {})
            own |= {outcome: own.get(outcome, 0) + count for outcome, count in outcomes.items()}
        self.pieces, self.last_selected = self.pieces + 1, piece.selected


@dataclass(frozen=True)
class Quota:
    """Reading stops when either is reached."""

    tokens: int | None = None
    rows: int | None = None

    def reached(self, done: Totals | WrittenPiece) -> bool:
        return any(wanted is not None and had >= wanted for wanted, had in self._against(done))

    def after(self, done: Totals) -> "Quota":
        return Quota(*(wanted and wanted - had for wanted, had in self._against(done)))

    def _against(self, done: Totals | WrittenPiece) -> list[tuple[int | None, int]]:
        return [(self.tokens, done.tokens), (self.rows, done.rows)]


@dataclass(frozen=True)
class Tokenizing:
    source: PinnedSource
    view: View
    trust_remote_code: bool
    draw: RngKey | None

    def quota(self) -> Quota:
        settings = self.source.settings
        return Quota(self.view.take_tokens, settings.limit and settings.limit - settings.holdout)


class PartResult(TypedDict):
    rows: int
    tokens: int


@dataclass(frozen=True)
class TokensPartSpec(NodeSpec):
    kind, prepares, on_demand, is_part = "tokens", True, True, True

    work: Tokenizing
    lane: Lane
    quota: Quota

    def sources_read(self) -> Sequence[PinnedSource]:
        return (self.work.source,)

    def compute(self, space: Workspace) -> PartResult:
        totals = write_pieces(self.work, space, self.quota, self.lane)
        return {"rows": totals.rows, "tokens": totals.tokens}


def write_pieces(work: Tokenizing, space: Workspace, quota: Quota, lane: Lane | None = None) -> Totals:
    """A part, which has a lane, writes whole pieces. Their join ends at the row that fills the quota."""
    folders = [space.store.path(key) for key in space.node.parts]
    ready = {piece.number: (folder, piece) for folder in folders for piece in read_pieces(folder)}
    totals, journal = Totals(), Journal(space.work / "pieces")
    with closing(journal.writer), reading_pieces(work.source, work.draw, space) as reader:
        for piece in journal.pieces:
            totals.add(piece)
            reader.files |= dict.fromkeys(piece.stamps)
        numbers = (lane or Lane()).among(len(reader))
        writer = _PieceWriter(work, space, reader, journal.writer, ready)
        try:
            for number in numbers[totals.pieces :]:
                if quota.reached(totals):
                    break
                journal.add(writer.write(number, Quota() if lane else quota.after(totals)))
                totals.add(journal.pieces[-1])
                check_filter_keeps(totals.filtered, finished=False)
                done = (totals.tokens, quota.tokens) if quota.tokens else (totals.pieces, len(numbers))
                space.progress(min(done), done[1], f"{totals.rows:,} rows")
        except BaseException:
            with suppress(OSError):
                journal.save()
            raise
        journal.save()
    journal.hand_over(space.out, with_pieces=lane is not None)
    return totals


@dataclass
class _PieceWriter:
    work: Tokenizing
    space: Workspace
    reader: PieceReader
    rows: RowWriter
    ready: Mapping[int, tuple[Path, WrittenPiece]]

    def write(self, number: int, left: Quota) -> WrittenPiece:
        if number not in self.ready or left.reached(self.ready[number][1]):
            return self._tokenize(number, left)
        (folder, piece), start = self.ready[number], self.rows.sizes()
        self.rows.copy(folder, piece.start, piece.stop)
        return replace(piece, start=start, stop=self.rows.sizes(), stamps={})

    def _tokenize(self, number: int, left: Quota) -> WrittenPiece:
        settings, view = self.work.source.settings, replace(self.work.view, take_tokens=left.tokens)
        files, start = stamps(self.reader.files_of(number)), self.rows.sizes()
        tally, unselected, filtered, tokens = Tally(), Counter[str](), FilterCounts(), 0

        def counted(rows: Iterable[TokenRow]) -> Iterator[TokenRow]:
            nonlocal tokens
            for row in rows:
                tokens += sum(len(segment) - 1 for segment in row.segments)
                yield row

        profile, ordinary = Counter[str](), ordinary_columns(settings)
        rows = self.reader.rows(number, unselected, filtered, profile)
        encoded = tokenize(rows, view, self._renderer, settings.skip_bad_rows, tally, ordinary, whole=False)
        self.rows.write(counted(islice(encoded, left.rows)))
        return WrittenPiece(
            number=number,
            start=start,
            stop=self.rows.sizes(),
            rows=tally.rows,
            tokens=tokens,
            selected=tally.rows + tally.dropped.total(),
            truncated=tally.truncated,
            dropped=dict(unselected + tally.dropped),
            filtered=filtered,
            stamps=files,
            profile=dict(profile),
        )

    @cached_property
    def _renderer(self) -> Renderer:
        return source_renderer(self.work.source, self.space, self.work.trust_remote_code)
