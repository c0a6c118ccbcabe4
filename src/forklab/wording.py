"""How numbers and lists of names are written, the same in alarms, the terminal and the report."""

import math
import re
from collections.abc import Iterable

UNKNOWN = "unknown"


def number(value: float | None, rate: bool = False, signed: bool = False) -> str:
    """A rate in points with one decimal; anything else with three or four significant digits."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    sign = "+" if signed and value else ""
    if rate:
        points = 100 * value + 0.0
        return f"{points:{sign}.1g}" if 0 < abs(points) < 0.05 else f"{points:{sign}.1f}"
    if abs(value) >= 1000:
        return f"{value:{sign},.0f}"
    return f"{value + 0.0:{sign}.{4 if abs(value) >= 1 else 3}g}"


def amount(value: float | None, rate: bool, signed: bool = False) -> str:
    """A difference, with its unit."""
    return number(value, rate, signed) + (" points" if rate and value is not None else "")


def level(value: float | None, rate: bool) -> str:
    """A score, with its unit."""
    return number(value, rate) + ("%" if rate and value is not None else "")


def span(low: float | None, high: float | None, rate: bool) -> str:
    if low is None or high is None:
        return "no interval"
    start, end = number(low, rate, True), number(high, rate, True)
    # A bound past 100 points says only that the data set none, unless the estimate itself is that large.
    if rate and abs(low + high) <= 2:
        start, end = "below -100" if low < -1 else start, "above +100" if high > 1 else end
    return f"{start} to {end}"


def with_interval(
    value: float | None, low: float | None, high: float | None, rate: bool, per: str = ""
) -> str:
    """A signed difference with its unit, and its 95% interval if it has one."""
    text = f"{amount(value, rate, signed=True)} {per}".rstrip()
    return text if low is None else f"{text} (95% interval {span(low, high, rate)})"


def percent(share: float | None) -> str:
    """Two significant digits and no exponent, since a relative dose may be 0.00002%."""
    if share is None:
        return UNKNOWN
    decimals = max(0, 1 - math.floor(math.log10(100 * share))) if share > 0 else 0
    text = f"{100 * share:.{decimals}f}"
    return (text.rstrip("0").rstrip(".") if decimals else text) + "%"


def p_value(p: float | None) -> str:
    if p is None:
        return "n/a"
    return "<0.0001" if p < 1e-4 else f"{p:.3f}" if p >= 0.01 else f"{p:.4f}"


def p_equals(p: float | None) -> str:
    text = p_value(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def code(name: str) -> str:
    """The name in backticks, as in Markdown, and in more of them if it has some of its own."""
    if "`" not in name:
        return f"`{name}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", name))))
    return f"{fence} {name} {fence}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[object], most: int = 4, separator: str = ", ") -> str:
    """`a, b and c`, or the first few and a count of the rest. Repeats are dropped."""
    words = list(dict.fromkeys(str(name) for name in names))
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    last = " and " if separator == ", " else f"{separator}and "
    return last.join([separator.join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)
