"""What the stages read from a batch of texts, computed once.

Readability measures the ages at which a text's words are learned, their rarity, and the text's shape.
The patterns find the notation that school introduces after grade 5.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import sparse

from forklab.curate.words import COLUMN, MAX_TEXTS, Lexicon, Tokens, word_counts

# Batches are kept small so that their arrays stay in the processor's cache.
_BATCH_CHARACTERS = 100_000

_CENTIYEARS = 1 << 12
_PER_WORD = (
    *("known", "age", "age_squared", "over_6", "over_8", "over_10", "over_12"),
    *("zipf", "under_3", "under_4", "under_5", "letters", "syllables", "capital"),
)

_ELEMENT = r"(?:[HCNOFPSKI]|Na|Cl|Ca|Mg|Al|Fe|Cu|Zn|Si|Br|Ag|Mn|Ba|Li|Pb)"
# A lone letter that stands for a number: not a, i or o (words), nor a unit such as g, l or m.
_VARIABLE = r"(?<![A-Za-z'’.</])[bknpqruvwxyz](?![A-Za-z'’])"
# Before a number or a blank, x means "times".
_TERM = rf"{_VARIABLE}(?! ?[\d(_?])"
_SUM = r"(?: ?[-+−*/×÷] ?\(?[\d.]{1,12}\)?){0,6}\)?"

# Each family has marks and a pattern. Every match of the pattern contains one of the marks.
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


@dataclass(frozen=True)
class Features:
    texts: Sequence[str]
    tokens: Tokens
    word_counts: sparse.csr_array
    notation: np.ndarray

    def take(self, chosen: np.ndarray) -> "Features":
        if chosen.all():
            return self
        texts = list(compress(self.texts, chosen))
        return Features(texts, self.tokens.take(chosen), self.word_counts[chosen], self.notation[chosen])

    @cached_property
    def ages(self) -> np.ndarray:
        return age_percentile(self.tokens)

    def measures(self) -> np.ndarray:
        return np.column_stack([readability(self.tokens), self.notation])


def feature_batches(texts: Sequence[str], lexicon: Lexicon) -> Iterator[Features]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_CHARACTERS or end - start == MAX_TEXTS or end == len(texts):
            batch = texts[start:end]
            tokens = lexicon.tokenize(batch)
            yield Features(batch, tokens, word_counts(tokens), find_notation(batch))
            start, size = end, 0


def age_percentile(tokens: Tokens, percent: float = 95) -> np.ndarray:
    """A percentile of the age of acquisition over each text's known words, or 0 where it has none."""
    ages = np.minimum(np.rint(tokens.trait("age") * 100), _CENTIYEARS - 1).astype(np.uint32)
    # One sort orders the ages within every text. Tokens without an age come first, as zeros.
    ordered = np.sort(tokens.owners() * _CENTIYEARS + ages) & (_CENTIYEARS - 1)
    known = np.maximum(np.add.reduceat(ages > 0, tokens.bounds[:-1]), 1)
    first, rank = tokens.bounds[1:] - known, (known - 1) * percent / 100
    below, above = ordered[first + np.floor(rank).astype(int)], ordered[first + np.ceil(rank).astype(int)]
    return below / 100 + (above / 100 - below / 100) * (rank % 1)


def unknown_share(tokens: Tokens) -> np.ndarray:
    """The share of each text's words that have neither a norm nor a frequency."""
    words, known = (np.add.reduceat(tokens.trait(name) > 0, tokens.bounds[:-1]) for name in ("word", "known"))
    return (words - known) / np.maximum(words, 1)


def readability(tokens: Tokens) -> np.ndarray:
    """The readability features that the stack reads, as one row for each text."""
    shape = (len(tokens.bounds) - 1, len(tokens.traits))
    counts = sparse.csr_array((np.ones(len(tokens.types), np.float32), tokens.types, tokens.bounds), shape)
    sums = (counts @ tokens.traits).astype(np.float64)
    total = {name: sums[:, column] for name, column in COLUMN.items()}
    length, words, sentences = np.diff(tokens.bounds), total["word"] + 1, total["stop"] + 1
    return np.column_stack(
        [
            *(total[name] / words for name in _PER_WORD),
            *(total[name] / length for name in ("number", "line", "symbol")),
            *(np.log1p(total[name]) for name in ("word", "number", "decimal", "over_8", "over_10", "stop")),
            np.log(words / sentences),
            np.log1p(total["pause"] / sentences),
            total["digits"] / np.maximum(total["number"], 1),
            *(np.maximum.reduceat(tokens.trait(name), tokens.bounds[:-1]) for name in ("age", "digits")),
            age_percentile(tokens),
        ]
    )


def find_notation(texts: Sequence[str]) -> np.ndarray:
    """For each text and each of `FAMILIES`, whether the text uses that notation."""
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
