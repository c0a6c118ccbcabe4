"""The nodes that search the training rows of a source for eval items.

`holdout` sets rows aside in its own source only. The same prompt may come again in another row, and the same
row in another source, so held-out items are always searched for. `decontaminate` searches for all items.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NotRequired, TypedDict

from forklab.data.layouts.columns import texts_in
from forklab.data.layouts.ids import holds_ids
from forklab.data.layouts.questions import ItemText
from forklab.data.layouts.views import as_document, as_item, as_prompt, as_searchable
from forklab.data.overlap import Overlap, best_overlaps, find_overlap, unchecked_items
from forklab.data.pretokenized.arrays import ArrayRows
from forklab.data.rows import Row, RowCounts
from forklab.data.schedule import RngKey
from forklab.errors import InputError, NodeError
from forklab.nodes.data.reader import Lane, SourceSpec, open_reader, reading, with_progress
from forklab.nodes.evals import read_items
from forklab.nodes.node import Workspace
from forklab.text.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Scan:
    """Which rows a search reads: all the rows that its data node took, or one lane of them."""

    in_pieces: bool = False
    draw: RngKey | None = None
    # The data node, if it may stop early. It is no input of a part, which would hash all of its tokens.
    data: str | None = None
    lane: Lane | None = None


@dataclass(frozen=True)
class _SearchSpec(SourceSpec):
    scan: Scan

    @contextmanager
    def _rows(self, space: Workspace) -> Iterator[Iterator[Row]]:
        scan, manifest = self.scan, space.store.manifest(self.scan.data) if self.scan.data else None
        if scan.data and not manifest:
            raise NodeError(f"It needs the sample of {self.source.name}, which did not finish.")
        taken = manifest.result if manifest else {}
        with open_reader(self.source, space.store, scan.in_pieces, scan.draw) as reader:
            # A sample ends inside its last piece, and a stream after the rows that were taken from it.
            pieces, last_rows = taken.get("extent", (len(reader), taken.get("rows")))
            yield (
                row
                for number in (scan.lane or Lane()).among(pieces)
                for row in islice(
                    reader.rows(number, RowCounts()), last_rows if number == pieces - 1 else None
                )
            )


class OverlapResult(TypedDict):
    found: list[dict[str, Any]]  # Each match names its `item` as ITEMS_KEY/ID.
    unchecked: list[str]
    unsearched: NotRequired[int]  # Rows of `input_ids`, which have no text to search.


@dataclass(frozen=True)
class OverlapSpec(_SearchSpec):
    """Finds items whole, in part or lightly edited."""

    kind, version = "overlap", 2

    trust_remote_code: bool = False  # For the tokenizer that decodes an array of ids.

    def compute(self, space: Workspace) -> OverlapResult:
        texts, unsearched = dict(_item_texts(space)), 0

        def searchable(row: Row) -> tuple[str, str]:
            nonlocal unsearched
            unsearched += holds_ids(row)
            return row.origin, as_searchable(row)

        if parts := _part_results(space):
            found = best_overlaps(texts, (Overlap(**match) for part in parts for match in part["found"]))
            unsearched = sum(part.get("unsearched", 0) for part in parts)
        elif self.source.settings.tokenized:
            with reading(self.source, space.store):
                tokenizer = load_tokenizer(space.input("tokenizer"), None, self.trust_remote_code)
                decoded = ArrayRows(space.input("data"), space.store).texts(tokenizer)
                found = find_overlap(texts, with_progress(decoded, space))
        else:
            with self._rows(space) as rows:
                found = find_overlap(texts, with_progress(map(searchable, rows), space))
        result = OverlapResult(found=[asdict(overlap) for overlap in found], unchecked=unchecked_items(texts))
        return result | {"unsearched": unsearched} if unsearched else result


@dataclass(frozen=True)
class OverlapPartSpec(OverlapSpec):
    kind, on_demand, is_part = "overlappart", True, True


class HoldoutResult(TypedDict):
    found: list[str]  # Each item as ITEMS_KEY/ID.


@dataclass(frozen=True)
class HoldoutSpec(_SearchSpec):
    """Finds only whole copies of items, however short."""

    kind, version = "holdout", 2

    def compute(self, space: Workspace) -> HoldoutResult:
        if parts := _part_results(space):
            return {"found": sorted({item for part in parts for item in part["found"]})}
        wanted: dict[str, list[str]] = {}
        for item, text in _item_texts(space):
            wanted.setdefault(_normalised(text.whole), []).append(item)
        with self._rows(space) as rows:
            texts = (_normalised(text) for row in rows for text in _texts(row))
            found = {item for text in texts if text for item in wanted.get(text, ())}
        return {"found": sorted(found)}


@dataclass(frozen=True)
class HoldoutPartSpec(HoldoutSpec):
    kind, on_demand, is_part = "holdoutpart", True, True


def _item_texts(space: Workspace) -> list[tuple[str, ItemText]]:
    """The items that the node searches for: the name ITEMS_KEY/ID, and the text."""
    keys = [key for role, key in space.node.inputs.items() if role.startswith("items:")]
    return [
        (f"{key}/{item.id}", item.searched()) for key in keys for item in read_items(space.store.path(key))
    ]


def _part_results(space: Workspace) -> list[dict[str, Any]]:
    return [space.input_result(f"part:{number}", dict) for number in range(len(space.node.parts))]


def _texts(row: Row) -> Iterator[str]:
    """Every form in which an eval could have taken this row as an item."""
    yield from texts_in(row.fields)
    with suppress(InputError):
        yield as_document(row)
    with suppress(InputError):
        yield as_prompt(row)[-1]["content"]
    with suppress(InputError):
        yield as_item(row).whole


def _normalised(text: str) -> str:
    return " ".join(text.casefold().split())
