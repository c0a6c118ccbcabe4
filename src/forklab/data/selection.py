"""Applies a source's `where`, `unique`, `pairs`, `limit`, `holdout`, `columns` and `template` to its rows."""

import difflib
import hashlib
import heapq
import json
import logging
import operator
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from forklab.data.layouts.ratings import rated_pairs
from forklab.data.layouts.roles import ROLES
from forklab.data.layouts.views import as_document, as_prompt
from forklab.data.rows import (
    BAD_ROW,
    OnBadRow,
    Row,
    Templated,
    as_boolean,
    as_number,
    bad_row_handler,
    column_key,
    column_text,
    keyword,
    listing,
    missing_column,
)
from forklab.errors import InputError
from forklab.study.sources import Condition, Scalar, Selection, spelt_bounds
from forklab.study.spec import as_list

HELD_OUT_COPY = "duplicate of a held-out row"

_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_OPERATORS = {
    **{"gt": operator.gt, "gte": operator.ge, "eq": operator.eq},
    **{"lt": operator.lt, "lte": operator.le, "ne": operator.ne},
}
_LIKE_COMPARISON = re.compile(r"\s*[<>=!≤≥≠]+\s*[-+]?\.?\d")
_NO_NUMBER = ("", "na", "n/a", "nan", "none", "null")
_VALUES_SHOWN = 12
_ROWS_TO_FIND_COLUMN = 1000


def select(
    rows: Iterable[Row],
    selection: Selection,
    part: Literal["train", "eval"],
    skipped: Counter[str],
    by_lot: bool = False,
    held_out: Collection[bytes] | None = None,
) -> Iterator[Row]:
    """The rows for training or for evals. What is dropped is counted in `skipped`, by reason.

    `limit` and `holdout` take the first rows or, `by_lot`, rows from anywhere. If the digests of the
    `held_out` rows are known, those rows are left out wherever they stand.
    """
    seen, lottery = _SelectionLog(_texts_like_comparisons(selection)), _Lottery(skipped)
    on_bad_row = seen.recording(bad_row_handler(selection.skip_bad_rows, skipped))
    kept = _filtered(lottery.dealing(rows) if by_lot else rows, selection, skipped, seen, on_bad_row)
    if selection.unique is not None:
        kept = _deduplicated(kept, selection.unique, skipped, on_bad_row)
    if selection.pairs:  # `limit` and `holdout` then count prompts, and never part the replies to one.
        # A prompt that gives no pair was never held out, so it is no loss to an eval.
        lost = Counter[str]() if part == "eval" and selection.holdout else skipped
        kept = rated_pairs(_with_roles(kept, selection, on_bad_row), selection, lost, on_bad_row)
    elif not selection.limit:
        kept = _with_roles(kept, selection, on_bad_row)
    if by_lot:
        kept = lottery.winners(kept, selection.limit or selection.holdout, by_content=bool(selection.pairs))
    kept = islice(kept, selection.limit)
    if selection.limit and not selection.pairs:
        kept = _with_roles(kept, selection, on_bad_row)
    if held_out is not None:
        kept, seen.held_out = _without_digests(kept, held_out, skipped, "holdout"), selection.holdout
    elif selection.holdout:
        held = list(islice(kept, selection.holdout))
        if 0 < len(held) < (wanted := selection.holdout):
            raise InputError(f"{seen.source}: holdout is {wanted}, but only {len(held)} rows are selected.")
        if part == "eval":
            kept = iter(held)
        else:
            skipped["holdout"] += len(held)
            kept = _without_digests(kept, set(map(content_digest, held)), skipped, HELD_OUT_COPY)
        seen.held_out = len(held)
    first = next(kept, None)
    if first is None:
        raise InputError(" ".join([seen.why_nothing_is_left(), *seen.unmatched.values()]))
    try:
        yield first
        yield from kept
    finally:  # A reader may stop before the last row.
        seen.warn()


def check_head(rows: Iterable[Row], selection: Selection) -> None:
    """Looks for misspelt columns in the first rows. A piece is too short to tell them from rare columns."""
    seen = _SelectionLog(_texts_like_comparisons(selection))
    deque(_filtered(islice(rows, _ROWS_TO_FIND_COLUMN), selection, Counter(), seen, lambda _: None), 0)
    seen.warn()


def select_piece(
    rows: Iterable[Row], selection: Selection, held_out: Collection[bytes], skipped: Counter[str]
) -> Iterator[Row]:
    """The training rows of a piece, which may be none, under the settings that look at one row at a time."""
    seen, on_bad_row = _SelectionLog({}), bad_row_handler(selection.skip_bad_rows, skipped)
    seen.values = {name: {} for name in (*selection.where, *selection.where_not)}  # See `check_head`.
    kept = _with_roles(_filtered(rows, selection, skipped, seen, on_bad_row), selection, on_bad_row)
    return _without_digests(kept, held_out, skipped, "holdout")


class _Lottery:
    """A sample in one pass. A row's lot depends on its place in the source alone.

    A smaller `limit` therefore takes a subset, and arms that differ in `limit` or `where` hold out the same
    rows as far as they have them.
    """

    def __init__(self, skipped: Counter[str]) -> None:
        self._skipped, self._lot = skipped, 0.0

    def dealing(self, rows: Iterable[Row]) -> Iterator[Row]:
        from forklab.randomness import stream  # It imports numpy, which the readers must not wait for.

        rng = stream("lots")
        for row in rows:
            self._lot = rng.random()
            yield row

    def winners(self, rows: Iterable[Row], count: int, by_content: bool) -> Iterator[Row]:
        """The rows with the lowest lots, lowest first. A pair is made of many rows, so it goes `by_content`.

        Only the drops just before a winner stay counted, which keeps them in proportion to the sample.
        """
        earlier = self._take_drops()
        entries = (
            (content_digest(row) if by_content else self._lot, row, self._take_drops()) for row in rows
        )
        won = heapq.nsmallest(count, entries, key=operator.itemgetter(0))
        for drops in (earlier, *(drops for *_, drops in won)):
            self._skipped.update(drops)
        return (row for _, row, _ in won)

    def _take_drops(self) -> dict[str, int]:
        drops = dict(self._skipped)
        self._skipped.clear()
        return drops


def compares_text(selection: Selection) -> bool:
    """Whether `where` or `where_not` holds a text such as ">0.5", which compares a cell that is a number."""
    return any(spelt_bounds(text) for _, text in _texts_like_comparisons(selection))


def _texts_like_comparisons(selection: Selection) -> dict[tuple[str, str], str]:
    """Advice for each column and text such as ">4", which is given if it turns out to apply to no row."""
    return {
        (name, text): f"In `{key}`, {text!r} is no text that a row has in '{name}', and compares no number "
        f"there. A comparison looks like {{{name}: {{gte: 0.5, lt: 4}}}}, and needs a column of numbers."
        for key, conditions in (("where", selection.where), ("where_not", selection.where_not))
        for name, wanted in conditions.items()
        for text in as_list(wanted)
        if isinstance(text, str) and _LIKE_COMPARISON.match(text)
    }


class _SelectionLog:
    """A record of the rows that were read, kept to explain a selection that leaves nothing."""

    def __init__(self, unmatched: dict[tuple[str, str], str]) -> None:
        self.unmatched = unmatched
        self.source = "The data"
        self.rows = self.held_out = 0
        self.values: dict[str, dict[str, None]] = {}
        self.first_error: InputError | None = None

    def recording(self, on_bad_row: OnBadRow) -> OnBadRow:
        def note(error: InputError) -> None:
            self.first_error = self.first_error or error
            on_bad_row(error)

        return note

    def warn(self) -> None:
        for advice in self.unmatched.values():
            logging.getLogger(__name__).warning("%s: %s", self.source, advice)

    def why_nothing_is_left(self) -> str:
        if not self.rows:
            return "The data has no rows that can be read. Is the file empty?"
        if self.held_out:
            return f"{self.source}: holdout takes {self.held_out} rows and leaves none to train on. Lower it."
        if self.first_error:
            return f"Every selected row is a {BAD_ROW}. The first: {self.first_error}"
        values = (f"'{name}' has {listing(found, _VALUES_SHOWN)}" for name, found in self.values.items())
        return f"{self.source}: none of {self.rows} rows passes `where`/`where_not`; {'; '.join(values)}."


def _filtered(
    rows: Iterable[Row],
    selection: Selection,
    skipped: Counter[str],
    seen: _SelectionLog,
    on_bad_row: OnBadRow,
) -> Iterator[Row]:
    columns = [*selection.where, *selection.where_not]
    (values, bounds), (values_not, bounds_not) = map(_by_kind, (selection.where, selection.where_not))
    spelt_not = [name for name, wanted in values_not.items() if any(map(spelt_bounds, as_list(wanted)))]
    first = None
    for row in rows:
        if first is None:
            first, seen.source = row, re.sub(r"(:\d+)?( \(row \d+\))?$", "", row.origin)
        seen.rows += 1
        for name in columns:
            if row.column(name) is not None and len(seen.values.setdefault(name, {})) <= _VALUES_SHOWN:
                seen.values[name][str(row.get(name))[:80]] = None
        for name, text in list(seen.unmatched):
            if _matches(row.get(name), text) or (spelt_bounds(text) and _is_number(row.get(name))):
                del seen.unmatched[name, text]
        # JSON rows may leave a key out, so a column is missing only if many rows in a row lack it.
        if seen.rows == _ROWS_TO_FIND_COLUMN:
            _check_columns(columns, first, seen)
        if not all(_matches(row.get(name), wanted) for name, wanted in values.items()):
            skipped["where"] += 1
            continue
        # A misspelt `where_not` would let every row through, and a reader may stop before the last.
        for name in selection.where_not:
            if name not in seen.values:
                raise InputError(f"{row.origin}: `where_not`: {missing_column(name, row.fields)}")
        # Comparisons come last, so that a plain value can set aside the rows that have no number.
        try:
            if any(_matches(row.get(name), unwanted) for name, unwanted in values_not.items()):
                reason = "where_not"
            elif not all(_compare(row, bounds)):
                reason = "where"
            else:
                _check_numbers(row, spelt_not)
                reason = "where_not" if any(_compare(row, bounds_not)) else ""
        except InputError as error:
            on_bad_row(error)
            continue
        if reason:
            skipped[reason] += 1
        else:
            yield row
    if first is not None:
        _check_columns(columns, first, seen)


def _by_kind(conditions: dict[str, Condition]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The conditions that list values, and those that compare numbers."""
    bounds = {name: wanted for name, wanted in conditions.items() if isinstance(wanted, dict)}
    return {name: wanted for name, wanted in conditions.items() if name not in bounds}, bounds


def _compare(row: Row, bounds: dict[str, dict[str, float]]) -> list[bool]:
    """For each column, whether its number is within all its bounds."""
    numbers = {name: as_number(row.need(name), row.where(name)) for name in bounds}
    return [_is_within(numbers[name], bounds[name]) for name in bounds]


def _is_within(number: float, bounds: dict[str, float]) -> bool:
    return all(_OPERATORS[sign](number, at) for sign, at in bounds.items())


def _is_number(value: Any) -> bool:
    try:
        as_number(value)
    except InputError:
        return False
    return True


def _check_numbers(row: Row, columns: list[str]) -> None:
    """A row whose number is missing must not slip past a `where_not`. Other text may be a category."""
    for name in columns:
        if str(value := row.get(name)).strip().lower() in _NO_NUMBER:
            as_number(value, row.where(name))


def _check_columns(columns: list[str], first: Row, seen: _SelectionLog) -> None:
    for name in columns:
        if name not in seen.values:
            raise InputError(f"{first.origin}: `where`: {missing_column(name, first.fields)}")
    for (name, _), advice in seen.unmatched.items():
        if all(_is_number(value) for value in seen.values[name] if value.strip()):
            raise InputError(f"{seen.source}: {advice}")


def _matches(value: Any, wanted: Scalar | tuple[Scalar, ...]) -> bool:
    values = value if isinstance(value, list) else [value]
    options = wanted if isinstance(wanted, tuple) else [wanted]
    return any(_same(one, option) for one in values for option in options)


def _same(value: Any, wanted: Scalar) -> bool:
    """A CSV cell is text and a YAML value is typed, so they are compared as the more specific kind."""
    if (bounds := spelt_bounds(wanted)) and _is_number(value):
        return _is_within(as_number(value), bounds)
    if isinstance(value, str) and isinstance(wanted, str):
        return keyword(value) == keyword(wanted)
    if value is None:
        return wanted == ""
    if type(value) is type(wanted):
        return value == wanted
    read = as_boolean if isinstance(value, bool) or isinstance(wanted, bool) else as_number
    try:
        return read(value) == read(wanted)
    except InputError:
        return str(value) == str(wanted)


def _digest(value: Any) -> bytes:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(text.strip().encode(errors="surrogatepass"), digest_size=16).digest()


def _deduplicated(
    rows: Iterable[Row], column: str, skipped: Counter[str], on_bad_row: OnBadRow
) -> Iterator[Row]:
    digests = set()
    for row in rows:
        try:
            digest = _digest(row.need(column))
        except InputError as error:
            on_bad_row(error)
            continue
        if digest in digests:
            skipped["unique"] += 1
        else:
            digests.add(digest)
            yield row


def _without_digests(
    rows: Iterable[Row], digests: Collection[bytes], skipped: Counter[str], reason: str
) -> Iterator[Row]:
    for row in rows:
        if digests and content_digest(row) in digests:
            skipped[reason] += 1
        else:
            yield row


def content_digest(row: Row) -> bytes:
    return _digest(_content(row))


def _content(row: Row) -> Any:
    """The part of a row that a model would see, so that a copy under another id counts as a copy."""
    for view in (as_document, as_prompt):
        with suppress(InputError):
            return view(row)
    return row.fields


def _with_roles(rows: Iterator[Row], selection: Selection, on_bad_row: OnBadRow) -> Iterator[Row]:
    given = {"text": selection.template} if isinstance(selection.template, str) else selection.template or {}
    templates = {column_key(role): template for role, template in given.items()}
    columns = {column_key(role): column for role, column in selection.columns.items()}
    roles = frozenset([*columns, *templates])
    # Evals have roles of their own, so an unknown role is refused only if it looks like a misspelling.
    for role in sorted(roles - ROLES - ({"completions"} if selection.pairs else set())):
        meant = difflib.get_close_matches(role, sorted(ROLES), n=1, cutoff=0.82)
        if meant and "_" not in role and not any(f"{{{role}}}" in text for text in templates.values()):
            raise InputError(f"'{role}' in `columns` or `template` is not a role. Did you mean '{meant[0]}'?")
    if not roles:
        yield from rows
        return
    for row in rows:
        try:
            for column in columns.values():
                if row.column(column) is None:
                    raise InputError(f"{row.origin}: {missing_column(column, row.fields)}")
            mapped = Row(row.fields | {role: row.get(column) for role, column in columns.items()}, row.origin)
            filled = {role: Templated(_fill(template, mapped)) for role, template in templates.items()}
        except InputError as error:
            on_bad_row(error)
        else:
            yield Row(mapped.fields | filled, row.origin, roles)


def _fill(template: str, row: Row) -> str:
    """Fills `{column}` slots and unescapes `{{` and `}}`. Unlike `str.format`, it cannot reach attributes."""
    return _SLOT.sub(lambda slot: slot[0][0] if slot[1] is None else column_text(row, slot[1]), template)
