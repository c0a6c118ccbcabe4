"""Parses single values as people and spreadsheets write them. `where` is the place that an error names."""

import datetime
import json
import math
import numbers
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from forklab.data.rows import Row, excerpt
from forklab.errors import InputError

_TRUE = {"true", "t", "yes", "y", "1"}
_FALSE = {"false", "f", "no", "n", "0"}
_PLAIN = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9][0-9]{{0,2}}([{groups} '])[0-9]{{3}}(?:\1[0-9]{{3}})*(?:[{mark}][0-9]+)?")
    for mark, groups in ((".", ","), (",", "."))
}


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
