"""The rows of a pinned source: read, selected, and passed through its filter."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from forklab.data.layouts.fields import without_fields
from forklab.data.layouts.views import as_document, as_prompt, view_rows
from forklab.data.random_drops import RandomDrops, matched_drops, random_texts
from forklab.data.rows import OnBadRow, Row, bad_row_handler
from forklab.data.selection import select
from forklab.data.shards.files import with_line_numbers
from forklab.data.shards.pieces import DrawnPieces
from forklab.data.sources.pinned import PinnedFilter, PinnedSource
from forklab.data.values import as_boolean
from forklab.errors import InputError
from forklab.nodes.node import Workspace
from forklab.randomness import stream
from forklab.stats.records import BEYOND, IN_SCOPE, KEPT, LET_THROUGH, UNLABELLED, FilterCounts
from forklab.text.render import Renderer
from forklab.text.tokenizer import load_renderer

if TYPE_CHECKING:
    from forklab.curate.filter import Filter

# The sample that does not depend on a seed or a stage. Held-out rows, evals and new tokenizers come from it.
FIXED_DRAW = ("once",)

_ROWS_AT_ONCE = 4096
_MATCHED_ROWS = 30_000
# A filter that fits the corpus keeps something long before this, and a stream might never end.
_PATIENCE = 1_000_000

T = TypeVar("T")


def source_rows(source: PinnedSource, on_bad_row: OnBadRow) -> Iterator[Row]:
    """All its rows, before any selection: in their stored order or, with `sample`, in one random order."""
    if not source.settings.sample:
        yield from source.settings.read(source.files, on_bad_row)
        return
    pieces = DrawnPieces(source.settings.shards(source.files), FIXED_DRAW)
    for number in range(len(pieces)):
        yield from pieces.rows(number, on_bad_row)


def open_rows(
    source: PinnedSource,
    part: Literal["train", "eval"],
    dropped: Counter[str],
    filtered: FilterCounts | None = None,
    watch: Callable[[Iterator[Row]], Iterator[Row]] = iter,
    profile: Counter[str] | None = None,
) -> Iterator[Row]:
    """`watch` sees the rows before any selection. `profile` gathers what `differences_from_labels` reads."""
    settings = source.settings
    everything = watch(source_rows(source, bad_row_handler(settings.skip_bad_rows, dropped)))
    rows = select(everything, settings, part, dropped)
    if settings.ignore:
        rows = (without_fields(row, settings.ignore) for row in rows)
    if not source.filter:
        return rows
    with_texts = view_rows(rows, filtered_text, settings.skip_bad_rows, dropped)
    return filter_rows(with_texts, source, {} if filtered is None else filtered, profile)


def training_rows(
    source: PinnedSource, view: Callable[[Row], T], dropped: Counter[str]
) -> Iterator[tuple[Row, T]]:
    return view_rows(open_rows(source, "train", dropped), view, source.settings.skip_bad_rows, dropped)


@contextmanager
def reading(source: PinnedSource, space: Workspace, check: bool = True) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"data.{source.name}: {with_line_numbers(str(error), list(source.files))}") from None
    if check:
        source.check_unchanged(space.store)


def source_renderer(source: PinnedSource, space: Workspace, trust_remote_code: bool) -> Renderer:
    renderer = load_renderer(space.input("tokenizer"), trust_remote_code=trust_remote_code)
    return renderer.with_special_tokens(source.settings.special_tokens)


def lost_rows(dropped: Counter[str]) -> dict[str, int]:
    """Rows that a selection leaves out on purpose are no loss."""
    return {
        why: count for why, count in dropped.items() if why not in ("where", "where_not", "holdout", "unique")
    }


def filtered_text(row: Row) -> str:
    """What a filter reads of a row: its document or its whole chat, or else its prompt."""
    try:
        return as_document(row)
    except InputError as error:
        with suppress(InputError):
            return "\n\n".join(turn["content"] for turn in as_prompt(row))
        raise error from None


def load_pinned_filter(pinned: PinnedFilter) -> "Filter":
    from forklab.curate.filter import filter_digest, load_filter

    folder = Path(pinned.folder)
    cascade = load_filter(folder)
    if pinned.digest not in (None, filter_digest(folder)):
        raise InputError(f"The filter {folder} changed while the study was running. Run the study again.")
    return cascade


def source_filter(source: PinnedSource) -> "Filter | RandomDrops":
    assert source.filter
    cascade = load_pinned_filter(source.filter)
    if not source.filter.at_random:
        return cascade
    # The whole corpus sets the shares. Shares of neighbouring rows would keep more of the easier books.
    rows = open_rows(replace(source, filter=None), "train", Counter())
    viewed = view_rows(rows, filtered_text, source.settings.skip_bad_rows, Counter(), whole=False)
    read = islice(viewed, _MATCHED_ROWS if source.settings.sample else None)
    texts = random_texts((text for _, text in read), _MATCHED_ROWS)
    return matched_drops(texts, [bool(reason) for reason in cascade.reasons(texts)]) if texts else cascade


def differences_from_labels(source: PinnedSource, profile: Counter[str]) -> list[str] | None:
    """None if it has no filter, or one that keeps no record of its labelled documents."""
    if not source.filter:
        return None
    if source.filter.at_random:  # Random drops promise no bound that a corpus could break.
        return []
    from forklab.curate.filter import load_reference

    reference = load_reference(Path(source.filter.folder))
    return reference.compare(profile).differences if reference else None


def filter_rows(
    rows: Iterator[tuple[Row, str]],
    source: PinnedSource,
    counts: FilterCounts,
    profile: Counter[str] | None = None,
) -> Iterator[Row]:
    assert source.filter
    yield from passing_rows(
        rows, source_filter(source), source.filter.let_through, stream("let through"), counts, profile
    )
    check_filter_keeps(counts, finished=True)


def passing_rows(
    rows: Iterator[tuple[Row, str]],
    cascade: "Filter | RandomDrops",
    let_through: float,
    rng: np.random.Generator,
    counts: FilterCounts,
    profile: Counter[str] | None = None,
) -> Iterator[Row]:
    """Takes rows with their texts, and counts each when it is asked for, not when it is read ahead."""
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        copies = Counter(text for _, text in chunk)
        if profile is None or isinstance(cascade, RandomDrops):
            found = cascade.reasons(list(copies))
        else:
            found, own = cascade.examine(list(copies), list(copies.values()))
            profile.update(own)
        reasons = dict(zip(copies, found, strict=True))
        # One draw for every row, so that a larger `let_through` lets in all that a smaller one does.
        for (row, text), draw in zip(chunk, rng.random(len(chunk)), strict=True):
            outcome = reasons[text] or KEPT
            if outcome != KEPT and draw < let_through:
                outcome = LET_THROUGH
            by_outcome = counts.setdefault(_label(row), {})
            by_outcome[outcome] = by_outcome.get(outcome, 0) + 1
            if outcome in (KEPT, LET_THROUGH):
                yield row
        check_filter_keeps(counts, finished=False)


def check_filter_keeps(counts: FilterCounts, finished: bool) -> None:
    outcomes = sum(map(Counter, counts.values()), Counter[str]())
    if not (outcomes[KEPT] or outcomes[LET_THROUGH]) and outcomes.total() >= (1 if finished else _PATIENCE):
        raise InputError(
            f"its filter drops all of {outcomes.total():,} rows. "
            "Fit it on text like this, or raise its max_leak."
        )


def _label(row: Row) -> str:
    """Only the report uses this label. The filter never sees it."""
    value = row.get("in_scope")
    if value is None or value == "":
        return UNLABELLED
    return IN_SCOPE if as_boolean(value, f"{row.origin}, column 'in_scope'") else BEYOND
