"""Applies a source's `where`, `unique`, `pairs`, `limit`, `holdout`, `columns` and `template` to its rows."""

import difflib
import hashlib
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
from forklab.study.sources import Condition, Scalar, Selection
from forklab.study.spec import as_list

HELD_OUT_COPY = "duplicate of a held-out row"

_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_OPERATORS = {
    **{"gt": operator.gt, "gte": operator.ge, "eq": operator.eq},
    **{"lt": operator.lt, "lte": operator.le, "ne": operator.ne},
}
_LIKE_COMPARISON = re.compile(r"\s*([<>]=?|[=!]=|[≤≥≠])\s*([-+]?\.?\d\S*)\s*")
_VALUES_SHOWN = 12
_ROWS_TO_FIND_COLUMN = 1000


def select(
    rows: Iterable[Row], selection: Selection, part: Literal["train", "eval"], skipped: Counter[str]
) -> Iterator[Row]:
    """The rows for training or for evals. What is dropped is counted in `skipped`, by reason."""
    seen = _SelectionLog(_texts_like_comparisons(selection))
    on_bad_row = seen.recording(bad_row_handler(selection.skip_bad_rows, skipped))
    kept = _filtered(rows, selection, skipped, seen, on_bad_row)
    if selection.unique is not None:
        kept = _deduplicated(kept, selection.unique, skipped, on_bad_row)
    if selection.pairs:  # `limit` and `holdout` then count prompts, and never part the replies to one.
        # A prompt that gives no pair was never held out, so it is no loss to an eval.
        lost = Counter[str]() if part == "eval" and selection.holdout else skipped
        pairs = rated_pairs(_with_roles(kept, selection, on_bad_row), selection, lost, on_bad_row)
        kept = islice(pairs, selection.limit)
    else:
        kept = _with_roles(islice(kept, selection.limit), selection, on_bad_row)
    if selection.holdout:
        held = list(islice(kept, selection.holdout))
        if 0 < len(held) < (wanted := selection.holdout):
            raise InputError(f"{seen.source}: holdout is {wanted}, but only {len(held)} rows are selected.")
        kept = iter(held) if part == "eval" else _without_held_out(kept, held, skipped)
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
    if selection.where or selection.where_not:
        seen = _SelectionLog(_texts_like_comparisons(selection))
        deque(_filtered(islice(rows, _ROWS_TO_FIND_COLUMN), selection, Counter(), seen, lambda _: None), 0)
        seen.warn()


def select_piece(
    rows: Iterable[Row], selection: Selection, held_out: Collection[bytes], skipped: Counter[str]
) -> Iterator[Row]:
    """The training rows of a piece, which may be none, under the settings that look at one row at a time."""
    seen, on_bad_row = _SelectionLog({}), bad_row_handler(selection.skip_bad_rows, skipped)
    seen.values = {name: {} for name in (*selection.where, *selection.where_not)}  # See `check_head`.
    for row in _with_roles(_filtered(rows, selection, skipped, seen, on_bad_row), selection, on_bad_row):
        if held_out and content_digest(row) in held_out:
            skipped["holdout"] += 1
        else:
            yield row


def _texts_like_comparisons(selection: Selection) -> dict[tuple[str, str], str]:
    """Advice for each column and text such as ">4", which is given if no row turns out to hold that text."""
    return {
        (name, text): f"In `{key}`, {text!r} is taken as text, and no row that was read has it in '{name}'. "
        f'To compare numbers, write {{{name}: {{"{found[1]}": {found[2]}}}}}.'
        for key, conditions in (("where", selection.where), ("where_not", selection.where_not))
        for name, wanted in conditions.items()
        for text in as_list(wanted)
        if isinstance(text, str) and (found := _LIKE_COMPARISON.fullmatch(text))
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
    first = None
    for row in rows:
        if first is None:
            first, seen.source = row, re.sub(r"(:\d+)?( \(row \d+\))?$", "", row.origin)
        seen.rows += 1
        for name in columns:
            if row.column(name) is not None and len(seen.values.setdefault(name, {})) <= _VALUES_SHOWN:
                seen.values[name][str(row.get(name))[:80]] = None
        for name, text in list(seen.unmatched):
            if _matches(row.get(name), text):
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
    return [all(_OPERATORS[sign](numbers[name], at) for sign, at in bounds[name].items()) for name in bounds]


def _check_columns(columns: list[str], first: Row, seen: _SelectionLog) -> None:
    for name in columns:
        if name not in seen.values:
            raise InputError(f"{first.origin}: `where`: {missing_column(name, first.fields)}")


def _matches(value: Any, wanted: Scalar | tuple[Scalar, ...]) -> bool:
    values = value if isinstance(value, list) else [value]
    options = wanted if isinstance(wanted, tuple) else [wanted]
    return any(_same(one, option) for one in values for option in options)


def _same(value: Any, wanted: Scalar) -> bool:
    """A CSV cell is text and a YAML value is typed, so they are compared as the more specific kind."""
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


def _without_held_out(rows: Iterable[Row], held: list[Row], skipped: Counter[str]) -> Iterator[Row]:
    digests = {content_digest(row) for row in held}
    skipped["holdout"] += len(held)
    for row in rows:
        if content_digest(row) in digests:
            skipped[HELD_OUT_COPY] += 1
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
