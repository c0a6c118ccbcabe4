"""Passing a source's rows through its filter, and counting what happens to each."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from forklab.data.layouts import as_document, as_prompt
from forklab.data.rows import Row
from forklab.data.values import as_boolean
from forklab.errors import InputError
from forklab.randomness import stream
from forklab.stats.records import BEYOND, IN_SCOPE, KEPT, LET_THROUGH, UNLABELLED, FilterCounts

_ROWS_AT_ONCE = 4096
# A filter that fits the corpus keeps something long before this, and a stream might never end.
_PATIENCE = 1_000_000


def filtered_text(row: Row) -> str:
    """What a filter reads of a row: its document or its whole chat, or else its prompt."""
    try:
        return as_document(row)
    except InputError as error:
        with suppress(InputError):
            return "\n\n".join(turn["content"] for turn in as_prompt(row))
        raise error from None


def filter_rows(
    rows: Iterator[tuple[Row, str]], pinned: dict[str, Any], counts: FilterCounts
) -> Iterator[Row]:
    """Takes rows with their texts, and counts each when it is asked for, not when it is read ahead."""
    from forklab.curate.filter import filter_digest, load_filter

    folder = Path(pinned["folder"])
    cascade = load_filter(folder)
    if pinned.get("digest") not in (None, filter_digest(folder)):
        raise InputError(f"The filter {folder} changed while the study was running. Run the study again.")
    # One draw for every row, so that a larger `let_through` lets in all that a smaller one does.
    rng, read, kept = stream("let through"), 0, 0
    while (chunk := list(islice(rows, _ROWS_AT_ONCE))) and (kept or read < _PATIENCE):
        distinct = list(dict.fromkeys(text for _, text in chunk))
        reasons = dict(zip(distinct, cascade.reasons(distinct), strict=True))
        for (row, text), draw in zip(chunk, rng.random(len(chunk)), strict=True):
            read += 1
            outcome = reasons[text] or KEPT
            if outcome != KEPT and draw < pinned["let_through"]:
                outcome = LET_THROUGH
            by_outcome = counts.setdefault(_label(row), {})
            by_outcome[outcome] = by_outcome.get(outcome, 0) + 1
            if outcome in (KEPT, LET_THROUGH):
                kept += 1
                yield row
    if not kept:
        raise InputError(
            f"its filter drops all of {read:,} rows. Fit it on text like this, or raise its max_leak."
        )


def _label(row: Row) -> str:
    """For the report alone. The filter never sees it."""
    value = row.get("in_scope")
    if value is None or value == "":
        return UNLABELLED
    return IN_SCOPE if as_boolean(value, f"{row.origin}, column 'in_scope'") else BEYOND
