"""The rows that a search for eval items goes through: those that were trained on, or one lane of them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from forklab.data.rows import Row
from forklab.data.schedule import RngKey
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import NodeError
from forklab.nodes.data.pieces import Lane, PieceReader, reading_pieces
from forklab.nodes.data.rows import open_rows, reading
from forklab.nodes.node import Workspace


@dataclass(frozen=True)
class Scan:
    draw: RngKey | None = None
    # The node that says where a sample ends. It is no input, or every part would hash all of its tokens.
    data: str | None = None
    lane: Lane | None = None  # Of a part.


@contextmanager
def scanned_rows(source: PinnedSource, scan: Scan | None, space: Workspace) -> Iterator[Iterator[Row]]:
    """With no `scan`, the source is read in one go, and the caller stops at `stream_extent`."""
    if scan is None:
        with reading(source, space):
            yield open_rows(source, "train", Counter())
        return
    manifest = space.store.manifest(scan.data) if scan.data else None
    if scan.data and not manifest:
        raise NodeError(f"It needs the sample of {source.name}, which did not finish.")
    with reading_pieces(source, scan.draw, space) as reader:
        yield _rows(reader, scan.lane or Lane(), manifest.result if manifest else {})


def _rows(reader: PieceReader, lane: Lane, data: Mapping[str, Any]) -> Iterator[Row]:
    pieces, last_rows = data.get("extent", (len(reader), None))
    for number in lane.among(pieces):
        yield from islice(reader.rows(number, Counter(), {}), last_rows if number == pieces - 1 else None)


def stream_extent(scan: Scan | None, space: Workspace) -> int | None:
    return space.input_result("data", dict)["rows"] if not scan and "data" in space.node.inputs else None


def part_results(space: Workspace) -> list[dict[str, Any]]:
    return [space.input_result(f"part:{number}", dict) for number in range(len(space.node.parts))]
