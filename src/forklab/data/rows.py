"""A row of any source, the values in its cells, and what happens to a row that cannot be used.

Values are parsed as people and spreadsheets write them. A parser's `where` is the place that its error names.
"""

import datetime
import difflib
import json
import math
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

from forklab.errors import InputError

OnBadRow = Callable[[InputError], None]
"""A function that is called for each row that cannot be read. If it returns, the row is skipped."""

BAD_ROW = "bad row"

_TRUE = {"true", "t", "yes", "y", "1"}
_FALSE = {"false", "f", "no", "n", "0"}
_PLAIN = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9][0-9]{{0,2}}([{groups} '])[0-9]{{3}}(?:\1[0-9]{{3}})*(?:[{mark}][0-9]+)?")
    for mark, groups in ((".", ","), (",", "."))
}


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalises a column's name, so that case, padding and the word separator do not matter."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip())


@lru_cache(maxsize=256)
def _by_key(columns: tuple[str, ...]) -> dict[str, str]:
    return {column_key(name): name for name in reversed(columns)}


class Templated(str):
    """A cell that a source's `template` wrote."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Row:
    fields: dict[str, Any]
    origin: str  # where the row is, for messages: `chats.jsonl:12`
    roles: frozenset[str] = frozenset()  # fields set by `columns` or `template`, which take priority

    def column(self, name: str) -> str | None:
        """The row's own spelling of a column's name, or None if it has no such column."""
        return name if name in self.fields else _by_key(tuple(self.fields)).get(column_key(name))

    def where(self, column: str) -> str:
        """The place of one cell, for messages."""
        return f"{self.origin}, column '{column}'"

    def get(self, column: str, default: Any = None) -> Any:
        found = self.column(column)
        return default if found is None else self.fields[found]

    def need(self, column: str) -> Any:
        found = self.column(column)
        if found is None:
            raise InputError(f"{self.origin}: {missing_column(column, self.fields)}")
        if self.fields[found] is None:
            raise InputError(f"{self.origin}: '{found}' is null. Give it a value or remove the row.")
        return self.fields[found]


@dataclass
class RowCounts:
    """What became of the rows of a source, or of a piece of one."""

    rows: int = 0  # The rows that were tokenized and kept.
    tokens: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # By reason.
    filtered: dict[str, dict[str, int]] = field(
        default_factory=dict
    )  # By label, then by the filter's outcome.
    profile: Counter[str] = field(default_factory=Counter)  # To compare the rows with the filter's labels.

    def add(self, other: "RowCounts") -> None:
        self.rows += other.rows
        self.tokens += other.tokens
        self.truncated += other.truncated
        self.dropped.update(other.dropped)
        self.profile.update(other.profile)
        for label, outcomes in other.filtered.items():
            own = self.filtered.setdefault(label, {})
            own |= {outcome: own.get(outcome, 0) + count for outcome, count in outcomes.items()}


class DroppedRow(InputError):
    """A sound row with nothing to learn from, such as a tie. It is counted, and never stops a run."""

    def __init__(self, row: Row, reason: str) -> None:
        super().__init__(f"{row.origin}: {reason}.")
        self.reason = reason


def excerpt(value: Any, length: int = 60) -> str:
    """A value as a message quotes it: short, on one line, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= length else text[:length] + "…")


def listing(values: Iterable[Any], most: int = 20) -> str:
    shown = [excerpt(value) for value in values]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "") or "none"


def missing_column(column: str, found: Iterable[str]) -> str:
    names = list(found)
    nearest = difflib.get_close_matches(column, names, n=1)
    hint = f" Did you mean {excerpt(nearest[0])}?" if nearest else ""
    return f"there is no column '{column}'. Columns found: {listing(names)}.{hint}"


def stop(error: InputError) -> None:
    raise error from None


def bad_row_handler(skip_bad_rows: bool, skipped: Counter[str]) -> OnBadRow:
    """The `on_bad_row` for a source: stops at the first bad row or, if asked to, counts them."""

    def count(error: InputError) -> None:
        skipped[BAD_ROW] += 1

    return count if skip_bad_rows else stop


def keyword(text: str) -> str:
    """Text without the differences that do not matter in a label: case, padding and Unicode form."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def number_readings(text: str) -> dict[str, float]:
    """The finite number that text stands for under each decimal mark that can read it."""
    text = keyword(text).replace("−", "-").replace("’", "'")
    readings = {}
    for mark, other in ((".", ","), (",", ".")):
        grouped = _GROUPED[mark].fullmatch(text)
        digits = text.replace(grouped[1], "") if grouped else text
        if other not in digits and _PLAIN.fullmatch(digits := digits.replace(mark, ".")):
            readings[mark] = float(digits)
    return {mark: number for mark, number in readings.items() if math.isfinite(number)}


def as_number(value: Any, where: str = "", decimal: str | None = None) -> float:
    """A finite number. "1,234" is refused unless the `decimal` mark is known; "1.234" has a point."""
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
        value = str(value)
        decimal = "."
    readings = number_readings(value) if isinstance(value, str) else {}
    if not readings:
        raise _bad_value(where, value, "is not a finite number. Write one like 0.25")
    if decimal is not None and decimal not in readings:
        raise _bad_value(where, value, f"does not use '{decimal}' for decimals, as other rows do")
    mark = decimal or next(iter(readings))
    # A lone mark before three digits is read only as a decimal mark, never as one between thousands.
    if len(set(readings.values())) > 1 and mark not in keyword(value):
        small, large = sorted(readings.values(), key=abs)
        advice = "Write decimals one way, and no thousands"
        raise _bad_value(where, value, f"could be {small} or {large:.0f}. {advice}")
    return readings[mark]


def as_boolean(value: Any, where: str = "") -> bool:
    word = keyword(str(value))
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    with suppress(InputError):  # A spreadsheet may write 1 as 1.00 or 1E+00.
        if (number := as_number(word)) in (0, 1):
            return number == 1
    raise _bad_value(where, value, "is neither true nor false. Write true/false, yes/no or 1/0")


def as_text(value: Any, where: str = "") -> str:
    """Returns text as it is, and a number, truth value or date as it would be typed. Refuses the rest."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Real | Decimal | datetime.date) and value == value:
        return str(value)
    raise _bad_value(where, value, "is not text")


def column_text(row: Row, column: str) -> str:
    return as_text(row.need(column), row.where(column))


def _bad_value(where: str, value: Any, problem: str) -> InputError:
    shown = "an empty value" if value is None or value == "" else excerpt(value)
    return InputError(f"{where}{': ' if where else ''}{shown} {problem}.")
