"""Text as hashed words, for the search for eval items."""

import unicodedata
from dataclasses import dataclass
from functools import cache

import numpy as np

from forklab.data.notation import notation

BARRIER = "\uffff"
"""A word that no item contains. It separates documents, so that no match spans two."""

_GAP, _IGNORED, _LETTER, _WHOLE_WORD = range(4)
_BASE = 0x9E3779B97F4A7C15
# Thai and Lao, kana, and ideographs are written without spaces, so each character counts as a word.
_UNSPACED = ((0x0E00, 0x0F00), (0x3040, 0x3100), (0x3400, 0xA000))


def fold(text: str) -> str:
    """Text in lower case, with accents set apart from their letters."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKD", text).casefold()


@dataclass(frozen=True)
class Words:
    """Text as words without accents or punctuation, with a hash of any span in constant time.

    `starts` and `ends` count letters only, so "e-mail", "e mail" and "email" have one span hash.
    """

    text: str
    starts: np.ndarray
    ends: np.ndarray
    offsets: np.ndarray  # where each word starts in the text
    sums: np.ndarray  # running sums of letter × base ** position, modulo 2 ** 64
    unspaced: int  # how many of the words are single characters of a script without spaces

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def letters(self) -> int:
        return len(self.sums) - 1

    def spans(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return (self.sums[ends] - self.sums[starts]) * _powers(self.letters.bit_length())[1][starts]

    def notation(self, start: int = 0, stop: int | None = None) -> list[str]:
        """The numbers and signs in a range of words, which the hashes leave out."""
        offsets = self.offsets[start:stop]
        return notation(self.text, int(offsets[0]), int(offsets[-1])) if len(offsets) else []

    def ngrams(self, n: int) -> np.ndarray:
        """The hash of the n words from each word on."""
        return self.spans(self.starts[: max(len(self) - n + 1, 0)], self.ends[n - 1 :])


def split_words(folded: str) -> Words:
    points = np.frombuffer(folded.encode("utf-32-le", "surrogatepass"), np.uint32)
    classes = _classes()[np.where(points > 0xFFFF, 0x20, points)]
    offsets = np.flatnonzero(classes != _IGNORED)
    classes = classes[offsets]
    begins = np.ones(len(classes), bool)
    begins[1:] = (classes[:-1] != _LETTER) | (classes[1:] != _LETTER)
    is_letter = classes != _GAP
    offsets, starts = offsets[is_letter], np.flatnonzero(begins[is_letter])
    sums = np.zeros(len(offsets) + 1, np.uint64)
    np.cumsum(points[offsets] * _powers(len(offsets).bit_length())[0][: len(offsets)], out=sums[1:])
    ends = np.append(starts[1:], len(offsets))[: len(starts)]
    return Words(folded, starts, ends, offsets[starts], sums, int(np.count_nonzero(classes == _WHOLE_WORD)))


@cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """base ** (i + 1) and base ** -i for i below 2 ** bits."""
    forward = np.cumprod(np.full(1 << bits, _BASE, np.uint64))
    backward = np.full(1 << bits, pow(_BASE, -1, 1 << 64), np.uint64)
    backward[0] = 1
    return forward, np.cumprod(backward)


@cache
def _classes() -> np.ndarray:
    categories = [unicodedata.category(chr(point)) for point in range(0x10000)]
    classes = np.array([_LETTER if category[0] in "LNM" else _GAP for category in categories], np.uint8)
    for low, high in _UNSPACED:
        classes[low:high][classes[low:high] == _LETTER] = _WHOLE_WORD
    classes[np.array(categories) == "Cf"] = _IGNORED  # Soft hyphens and zero-width marks.
    classes[0x0300:0x0370] = classes[0xFE00:0xFE10] = _IGNORED  # Accents and variation selectors.
    classes[[ord(apostrophe) for apostrophe in "'’ʼ"]] = _IGNORED
    classes[ord(BARRIER)] = _WHOLE_WORD
    return classes
