"""The node that looks for held-out items in a training source.

A `holdout` sets rows aside in its own source only. The same prompt may come again in another row, and the
same row in another source.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypedDict

from forklab.data.layouts.views import as_document, as_prompt
from forklab.data.rows import Row
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import InputError
from forklab.nodes.data.scans import Scan, part_results, scanned_rows, stream_extent
from forklab.nodes.evals import read_items
from forklab.nodes.node import NodeSpec, Workspace


class HoldoutResult(TypedDict):
    found: list[str]  # Each item as ITEMS_KEY/ID.


@dataclass(frozen=True)
class HoldoutSpec(NodeSpec):
    """It finds only whole copies, of any length. `decontaminate` also finds parts and edited copies."""

    kind, prepares = "holdout", True

    source: PinnedSource
    scan: Scan | None = None

    def sources_read(self) -> Sequence[PinnedSource]:
        return (self.source,)

    def compute(self, space: Workspace) -> HoldoutResult:
        if space.node.parts:
            return {"found": sorted({item for part in part_results(space) for item in part["found"]})}
        wanted: dict[str, list[str]] = {}
        for key in (key for role, key in space.node.inputs.items() if role.startswith("items:")):
            for item in read_items(space.store.path(key)):
                wanted.setdefault(_normalised(item.text), []).append(f"{key}/{item.id}")
        with scanned_rows(self.source, self.scan, space) as everything:
            rows = islice(everything, stream_extent(self.scan, space))
            texts = (_normalised(text) for row in rows for text in _texts(row))
            found = {item for text in texts if text for item in wanted.get(text, ())}
        return {"found": sorted(found)}


@dataclass(frozen=True)
class HoldoutPartSpec(HoldoutSpec):
    kind, on_demand, is_part = "holdoutpart", True, True


def _texts(row: Row) -> Iterator[str]:
    """Every form in which an eval could have taken this row as an item."""
    yield from _strings(row.fields)
    with suppress(InputError):
        yield as_document(row)
    with suppress(InputError):
        yield as_prompt(row)[-1]["content"]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)


def _normalised(text: str) -> str:
    return " ".join(text.casefold().split())
