"""Passing rows through a source's filter, or through its control, which drops as much text at random."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from forklab.data.layouts.views import as_document, as_prompt
from forklab.data.rows import Row, RowCounts, as_boolean
from forklab.data.sources.pinned import PinnedFilter, PinnedSource
from forklab.errors import InputError
from forklab.randomness import derive_seed
from forklab.stats.records import BEYOND, IN_SCOPE, KEPT, LET_THROUGH, UNLABELLED

if TYPE_CHECKING:
    from forklab.curate.filter import Filter

AT_RANDOM = "at random"
_MOST_BINS, _LEAST_IN_BIN = 40, 25
_ROWS_AT_ONCE = 4096
# A filter that drops so many rows and keeps none is refused at once, since a stream might never end.
_PATIENCE = 1_000_000


def passing_rows(
    rows: Iterator[tuple[Row, str]],
    cascade: "Filter | RandomDrops",
    let_through: float,
    rng: np.random.Generator,
    counts: RowCounts,
    profile: bool = False,
) -> Iterator[Row]:
    """The rows whose texts pass. Rows that are read ahead are not counted until the caller asks for them."""
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        copies = Counter(text for _, text in chunk)
        if not profile or isinstance(cascade, RandomDrops):
            found = cascade.reasons(list(copies))
        else:
            found, own = cascade.examine(list(copies), list(copies.values()))
            counts.profile.update(own)
        reasons = dict(zip(copies, found, strict=True))
        # One draw for every row, so that a larger `let_through` lets in all that a smaller one does.
        for (row, text), draw in zip(chunk, rng.random(len(chunk)), strict=True):
            outcome = reasons[text] or KEPT
            if outcome != KEPT and draw < let_through:
                outcome = LET_THROUGH
            by_outcome = counts.filtered.setdefault(_label(row), {})
            by_outcome[outcome] = by_outcome.get(outcome, 0) + 1
            if outcome in (KEPT, LET_THROUGH):
                yield row
        check_filter_keeps(counts, finished=False)


def check_filter_keeps(counts: RowCounts, finished: bool) -> None:
    outcomes = sum(map(Counter, counts.filtered.values()), Counter[str]())
    if not (outcomes[KEPT] or outcomes[LET_THROUGH]) and outcomes.total() >= (1 if finished else _PATIENCE):
        raise InputError(
            f"its filter drops all of {outcomes.total():,} rows. "
            "Fit it on text like this, or raise its max_leak."
        )


def _label(row: Row) -> str:
    """The row's `in_scope` label, by which the report splits the counts. The filter never sees it."""
    value = row.get("in_scope")
    if value is None or value == "":
        return UNLABELLED
    return IN_SCOPE if as_boolean(value, f"{row.origin}, column 'in_scope'") else BEYOND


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


def differences_from_labels(source: PinnedSource, profile: Counter[str]) -> list[str] | None:
    """How the corpus differs from its filter's labelled documents, or None if that cannot be told."""
    if not source.filter:
        return None
    if source.filter.at_random:  # Random drops promise no bound that a corpus could break.
        return []
    from forklab.curate.filter import load_reference

    reference = load_reference(Path(source.filter.folder))
    return reference.compare(profile).differences if reference else None


@dataclass(frozen=True)
class RandomDrops:
    """Drops as many documents of each length as a filter did, whatever the documents say."""

    edges: np.ndarray  # The lengths at which one bin ends and the next begins.
    shares: np.ndarray  # The share of documents to drop in each bin.

    def reasons(self, texts: Sequence[str]) -> list[str | None]:
        """The draw is a hash of the text, so copies fare alike, in any shard or batch."""
        shares = self.shares[np.searchsorted(self.edges, [len(text) for text in texts], side="right")]
        draws = (derive_seed("random drops", text) / 2**63 for text in texts)
        return [AT_RANDOM if draw < share else None for draw, share in zip(draws, shares, strict=True)]


def random_texts(texts: Iterable[str], count: int) -> list[str]:
    """A uniform sample, in bounded memory."""
    return [
        text for _, text in nsmallest(count, enumerate(texts), key=lambda at: derive_seed("sample", at[0]))
    ]


def matched_drops(texts: Sequence[str], dropped: Sequence[bool]) -> RandomDrops:
    """Matches what a filter did to a sample of the corpus, within bins of length."""
    lengths = np.array([len(text) for text in texts])
    count = int(np.clip(len(texts) // _LEAST_IN_BIN, 1, _MOST_BINS))
    # With equal counts alone, the last bin would hold much of the text. So equal shares of text cut too.
    ordered, cuts = np.sort(lengths), np.arange(1, count) / count
    by_text = ordered[np.searchsorted(np.cumsum(ordered), cuts * ordered.sum())]
    edges = np.unique([*ordered[(cuts * len(ordered)).astype(int)], *by_text])
    edges = edges[edges > ordered[0]]
    bins = np.searchsorted(edges, lengths, side="right")
    return RandomDrops(edges, np.bincount(bins, np.array(dropped, float)) / np.bincount(bins))
