"""The nodes that read one training source: to tokenize it, to fit a filter on it, or to find evals in it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

from forklab.data.layouts.fields import ordinary_columns
from forklab.data.layouts.views import as_searchable, view_rows
from forklab.data.overlap import Overlap, best_overlaps, find_overlap, unchecked_items
from forklab.data.pretokenized.arrays import ArrayRows, index_arrays
from forklab.data.pretokenized.id_rows import holds_ids
from forklab.data.rows import Row
from forklab.data.schedule import RngKey
from forklab.data.selection import HELD_OUT_COPY
from forklab.data.sources.pinned import PinnedSource
from forklab.data.token_rows import SAMPLE_MARK, TokenRows, write_rows
from forklab.data.tokenize import Tally, tokenize
from forklab.errors import InputError
from forklab.nodes.data.head import HeadMeter
from forklab.nodes.data.rows import (
    differences_from_labels,
    lost_rows,
    open_rows,
    reading,
    source_renderer,
    training_rows,
)
from forklab.nodes.data.scans import Scan, part_results, scanned_rows, stream_extent
from forklab.nodes.data.tokens import Tokenizing, Totals, write_pieces
from forklab.nodes.evals import read_items
from forklab.nodes.node import NodeSpec, Workspace
from forklab.stats.records import FilterCounts
from forklab.study.sources import BaseSource
from forklab.study.stages import SourceSize, View
from forklab.text.tokenizer import load_tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class _SourceSpec(NodeSpec):
    prepares = True

    source: PinnedSource

    def sources_read(self) -> Sequence[PinnedSource]:
        return (self.source,)


class DataResult(TypedDict):
    rows: int
    tokens: int
    truncated: int
    dropped: dict[str, int]
    filtered: NotRequired[FilterCounts]
    extent: NotRequired[list[int]]  # Of a sample: its pieces, and the rows that it took from the last one.
    head_share: NotRequired[float]  # If reading stopped early: about how much of the source was read.
    unlike_labels: NotRequired[list[str]]  # How it differs from its filter's labels, if they were compared.


def source_size(source: BaseSource, stored: DataResult | None) -> SourceSize:
    """What is known of a source, from its settings and from its rows if they are stored."""

    def count(unit: Literal["rows", "tokens"]) -> int | None:
        declared = source.declared_size(unit)
        # Of a stream or a sample, the store holds only the part that was read.
        if stored and not (declared and source.streams) and not ("extent" in stored and not source.limit):
            return stored[unit]
        if unit == "rows" and (limits := [size for size in (declared, source.limit) if size]):
            return min(limits) - source.holdout
        return declared

    tokens_per_row = stored["tokens"] / stored["rows"] if stored else None
    return SourceSize(source, count("rows"), count("tokens"), tokens_per_row)


@dataclass(frozen=True)
class DataSpec(_SourceSpec):
    kind, on_demand = "data", True

    view: View
    trust_remote_code: bool
    draw: RngKey | None = None  # What its sample is drawn by.
    in_pieces: bool = False

    def tokenizing(self) -> Tokenizing:
        return Tokenizing(self.source, self.view, self.trust_remote_code, self.draw)

    def compute(self, space: Workspace) -> DataResult:
        if self.source.settings.tokenized:
            return self._index(space)
        head = HeadMeter(self.source, self.view)
        totals = self._in_pieces(space) if self.in_pieces else self._in_one_go(space, head)
        if not totals.rows:
            if self.in_pieces:  # Read in one go, the source says why it has nothing to give.
                self._in_one_go(space, head)
            reasons = ", ".join(f"{count} for '{reason}'" for reason, count in totals.dropped.items())
            raise InputError(
                f"data.{self.source.name}: no row is left to train on (dropped: {reasons}). "
                "If they are too long, raise max_len."
            )
        result = DataResult(
            rows=totals.rows,
            tokens=totals.tokens,
            truncated=totals.truncated,
            dropped=lost_rows(totals.dropped),
        )
        if self.draw is not None:
            result["extent"] = [totals.pieces, totals.last_selected]
        if (share := head.share(totals.tokens)) is not None:
            result["head_share"] = share
        if (differences := differences_from_labels(self.source, totals.profile)) is not None:
            result["unlike_labels"] = differences
        return result | {"filtered": totals.filtered} if totals.filtered else result

    def _index(self, space: Workspace) -> DataResult:
        source = self.source
        tokenizer = source_renderer(source, space, self.trust_remote_code).tokenizer
        with reading(source, space):
            index_arrays(source.files, source.settings, tokenizer, space.store, space.out)
            lengths = ArrayRows(space.out, space.store).lengths
        return DataResult(rows=len(lengths), tokens=int(lengths.sum()), truncated=0, dropped={})

    def _in_one_go(self, space: Workspace, head: HeadMeter) -> Totals:
        source, settings, tally, filtered = self.source, self.source.settings, Tally(), FilterCounts()
        renderer = source_renderer(source, space, self.trust_remote_code)
        ordinary, profile = ordinary_columns(settings), Counter[str]()
        with reading(source, space):
            rows = open_rows(source, "train", tally.dropped, filtered, head.watch, profile)
            rows = _with_progress(rows, space)
            write_rows(
                space.out, tokenize(rows, self.view, renderer, settings.skip_bad_rows, tally, ordinary)
            )
        tokens = int(TokenRows(space.out).lengths.sum())
        return Totals(tally.rows, tokens, tally.truncated, tally.dropped, filtered, profile=profile)

    def _in_pieces(self, space: Workspace) -> Totals:
        work = self.tokenizing()
        totals = write_pieces(work, space, work.quota())
        if self.draw is not None:
            (space.out / SAMPLE_MARK).touch()
        elif (copies := totals.dropped["holdout"] - self.source.settings.holdout) > 0:
            totals.dropped[HELD_OUT_COPY] = copies  # A piece cannot tell a held-out row from its copy.
        return totals


class OverlapResult(TypedDict):
    found: list[dict[str, Any]]  # Each names its `item` as ITEMS_KEY/ID.
    unchecked: list[str]
    unsearched: NotRequired[int]  # Rows of `input_ids`, which have no text to search.


@dataclass(frozen=True)
class OverlapSpec(_SourceSpec):
    kind = "overlap"

    scan: Scan | None = None
    trust_remote_code: bool = False  # For the tokenizer that decodes an array of ids.

    def compute(self, space: Workspace) -> OverlapResult:
        keys = [key for role, key in space.node.inputs.items() if role.startswith("items:")]
        texts = {f"{key}/{item.id}": item.text for key in keys for item in read_items(space.store.path(key))}
        counts = Counter[str]()
        if space.node.parts:
            parts = part_results(space)
            found = best_overlaps(texts, (Overlap(**match) for part in parts for match in part["found"]))
            counts["unsearched"] = sum(part.get("unsearched", 0) for part in parts)
        elif self.source.settings.tokenized:
            with reading(self.source, space):
                tokenizer = load_tokenizer(space.input("tokenizer"), None, self.trust_remote_code)
                decoded = ArrayRows(space.input("data"), space.store).texts(tokenizer)
                found = find_overlap(texts, _with_progress(decoded, space))
        else:
            with scanned_rows(self.source, self.scan, space) as rows:
                found = find_overlap(texts, _with_progress(self._documents(rows, space, counts), space))
        result = OverlapResult(found=[asdict(overlap) for overlap in found], unchecked=unchecked_items(texts))
        return result | {"unsearched": counts["unsearched"]} if counts["unsearched"] else result

    def _documents(
        self, rows: Iterator[Row], space: Workspace, counts: Counter[str]
    ) -> Iterator[tuple[str, str]]:
        skip_bad_rows = self.source.settings.skip_bad_rows
        viewed = view_rows(rows, as_searchable, skip_bad_rows, Counter(), whole=not self.is_part)
        for row, text in islice(viewed, stream_extent(self.scan, space)):
            counts["unsearched"] += holds_ids(row)
            yield row.origin, text


@dataclass(frozen=True)
class OverlapPartSpec(OverlapSpec):
    kind, on_demand, is_part = "overlappart", True, True


class FilterResult(TypedDict):
    fit: dict[str, Any]  # As in the saved filter.
    dropped: dict[str, int]


@dataclass(frozen=True)
class FilterSpec(_SourceSpec):
    kind = "filter"

    max_leak: float
    preset: str
    embeddings: str | None = None  # The filter keeps a copy of this model, so later jobs need no network.
    embeddings_revision: str | None = None

    def compute(self, space: Workspace) -> FilterResult:
        from forklab.curate.fit import fit_filter
        from forklab.curate.inputs import as_labelled

        dropped = Counter[str]()
        try:
            fitted = fit_filter(
                [document for _, document in training_rows(self.source, as_labelled, dropped)],
                space.out / "filter",
                self.max_leak,
                preset=self.preset,
                embeddings=self.embeddings,
                embeddings_revision=self.embeddings_revision,
                progress=lambda note: space.progress(0, None, note),
            )
        except InputError as error:
            problem = str(error).replace("--max-leak", "max_leak")
            raise InputError(f"data.{self.source.name}, which a filter is fitted on: {problem}") from None
        self.source.check_unchanged(space.store)
        return {"fit": dict(fitted.summary), "dropped": dict(dropped)}


def _with_progress(rows: Iterator[T], space: Workspace) -> Iterator[T]:
    for number, row in enumerate(rows):
        if number % 1000 == 0:
            space.progress(number, None, f"{number:,} rows")
        yield row
