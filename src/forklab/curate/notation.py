"""Patterns for the notation that school introduces after grade 5."""

import re
from collections.abc import Sequence

import numpy as np

_ELEMENT = r"(?:[HCNOFPSKI]|Na|Cl|Ca|Mg|Al|Fe|Cu|Zn|Si|Br|Ag|Mn|Ba|Li|Pb)"
# A lone letter that stands for a number: not a, i or o (words), nor a unit such as g, l or m.
_VARIABLE = r"(?<![A-Za-z'’.</])[bknpqruvwxyz](?![A-Za-z'’])"
# Before a number or a blank, x means "times".
_TERM = rf"{_VARIABLE}(?! ?[\d(_?])"
_SUM = r"(?: ?[-+−*/×÷] ?\(?[\d.]{1,12}\)?){0,6}\)?"

# Each family has its marks, which are characters of which a match must contain one, and its pattern.
_FAMILIES = {
    # An area or a volume such as 12 cm² is taught in grades 3 to 5.
    "power": ("^²³⁴⁵⁶⁷⁸⁹ⁿ", r"(?<=[\w)⁻])(?<![A-Za-z]{2})(?<![\d ]m)(?:[²³⁴-⁹ⁿ]|\^[-−({]?\w)"),
    "root": ("√∛∜({", r"[√∛∜]|\bsqrt ?[({]"),
    "log_trig": ("(θ_", r"\b(?:(?:sin|cos|tan|ln|exp|log\d{0,2})(?:\((?!s\))| ?θ)|log_[\d{])"),
    "equation": ("=", rf"{_TERM}{_SUM} ?= ?[-−(]?(?:\d|{_VARIABLE})|= ?[-−]?[\d.]*{_TERM} ?[-+−*/] ?\d"),
    "calculus": (
        "∫∑∏∂∇\\/",
        r"[∫∑∏∂∇]|\\(?:frac|int|sum|prod|lim|partial|alpha|theta|begin)(?![a-z])|\bd[a-z]?/d[xt]\b",
    ),
    "inequality": ("<>≤≥", rf"[≤≥]|{_TERM}{_SUM} ?[<>]=? ?[-−]?\d"),
    "function": ("(", r"(?<![A-Za-z])[fgh]['′]?\([-−]?(?:[a-rt-z]|\d+)\)"),
    # A formula has two elements or more and a count: H2O, CO2 and C6H12O6, but not K2 or PS4.
    "chemistry": (
        "23456₂₃₄₅₆",
        rf"\b(?=[A-Z][A-Za-z]{{0,6}}[2-6₂-₆])(?=\w{{0,9}}(?:[HO]|Cl))(?:{_ELEMENT}[\d₀-₉]{{0,2}}){{2,8}}\b",
    ),
}
FAMILIES = tuple(_FAMILIES)
_PATTERNS = [(marks, re.compile(pattern)) for marks, pattern in _FAMILIES.values()]
# Searching only around the marks is many times faster than searching whole texts. Digits are too
# common to be marks by themselves, so they count only after a letter.
_MARKS = re.escape("".join(sorted({c for marks, _ in _PATTERNS for c in marks if not "0" <= c <= "9"})))
_MARK = re.compile(rf"[{_MARKS}2-6](?<![^A-Za-z][2-6])")
_REACH = 48


def find_notation(texts: Sequence[str]) -> np.ndarray:
    """For each text and each of `FAMILIES`, whether the text uses it."""
    found = np.zeros((len(texts), len(FAMILIES)), bool)
    for row, text in enumerate(texts):
        for start, end, marks in _marked_spans(text):
            for column, (wanted, pattern) in enumerate(_PATTERNS):
                if not marks.isdisjoint(wanted) and pattern.search(text, start, end):
                    found[row, column] = True
    return found


def _marked_spans(text: str) -> list[tuple[int, int, set[str]]]:
    spans: list[tuple[int, int, set[str]]] = []
    for mark in _MARK.finditer(text):
        start, marks = max(mark.start() - _REACH, 0), {mark[0]}
        if spans and start <= spans[-1][1]:
            start, _, earlier = spans.pop()
            marks |= earlier
        spans.append((start, mark.end() + _REACH, marks))
    return spans
