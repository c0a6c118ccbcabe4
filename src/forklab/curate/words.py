"""Splits texts into tokens once, looks up what the stages need to know of each token, and counts n-grams."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from forklab.errors import require

_TOKEN = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?|\d+(?:[.,]\d+)*|\S|\n")
_VOWELS = re.compile(r"[aeiouy]+(?<![^aeiouyl]e)|e(?!$)")
_DIGITS = str.maketrans("123456789", "000000000")
_START = "\0"
_PUNCTUATION = {
    **dict.fromkeys(".?!", "stop"),
    **dict.fromkeys(",;:", "pause"),
    "\n": "line",
    _START: "start",
}
_CACHED_PIECES, _CACHED_CHARACTERS = 60_000, 1_000_000

# LittleLearner's regression of the age of acquisition on Zipf frequency, for words without a norm.
AGE_INTERCEPT, AGE_SLOPE = 14.602716, -1.504689

TRAITS = (
    *("word", "known", "age", "age_squared", "over_6", "over_8", "over_10", "over_12"),
    *("zipf", "under_3", "under_4", "under_5", "letters", "syllables", "capital"),
    *("number", "digits", "decimal", "stop", "pause", "line", "symbol"),
)
COLUMN = {name: index for index, name in enumerate(TRAITS)}

_BITS = 18
BUCKETS = 1 << _BITS
# A text's index and a bucket share one 32-bit key, which sorts twice as fast as a 64-bit key.
MAX_TEXTS = 1 << (32 - _BITS)
_MIX = np.uint32(0x9E3779B1)


@dataclass(frozen=True)
class Tokens:
    """The tokens of several texts, end to end."""

    types: np.ndarray  # for each token, its row in `forms`, `hashes` and `traits`
    bounds: np.ndarray  # text `i` has the tokens from `bounds[i]` up to `bounds[i + 1]`
    forms: np.ndarray  # each type in lower case, with every digit replaced by 0
    hashes: np.ndarray
    traits: np.ndarray

    def owners(self) -> np.ndarray:
        """For each token, the index of its text."""
        return np.repeat(np.arange(len(self.bounds) - 1, dtype=np.uint32), np.diff(self.bounds))

    def trait(self, name: str) -> np.ndarray:
        return self.traits[:, COLUMN[name]][self.types]

    def take(self, chosen: np.ndarray) -> "Tokens":
        """The tokens of the texts marked in a boolean array."""
        lengths = np.diff(self.bounds)
        bounds = np.concatenate([[0], np.cumsum(lengths[chosen])])
        return Tokens(self.types[np.repeat(chosen, lengths)], bounds, self.forms, self.hashes, self.traits)


class _Pieces(dict[str, bytes]):
    """For each run of characters between spaces, its tokens' types as packed 32-bit numbers.

    Looking runs up and joining their bytes is several times as fast as searching a text for tokens.
    """

    def __init__(self) -> None:
        self.types = self.characters = 0
        self.new_types: list[str] = []

    def __missing__(self, piece: str) -> bytes:
        if piece.isalpha() or (tokens := _TOKEN.findall(piece)) == [piece]:
            packed = self.types.to_bytes(4, "little")
            self.types += 1
            self.new_types.append(piece)
        else:
            packed = b"".join(map(self.__getitem__, tokens))
        self.characters += len(piece)
        self[piece] = packed
        return packed


class Lexicon:
    """Tokenises texts. Remembers a bounded number of types, so that memory stays flat on any corpus."""

    def __init__(self, norms: Mapping[str, float]) -> None:
        self.norms = norms
        self._clear_cache()

    def _clear_cache(self) -> None:
        self._pieces = _Pieces()
        self._forms = np.empty(0, object)
        self._hashes = np.empty(0, np.uint32)
        self._traits = np.empty((0, len(TRAITS)), np.float32)

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        if len(self._pieces) > _CACHED_PIECES or self._pieces.characters > _CACHED_CHARACTERS:
            self._clear_cache()
        look_up = self._pieces.__getitem__
        # The start token ensures that even an empty text has a token.
        spaced = (f"{_START} {text}".replace("\n", " \n ") for text in texts)
        packed = [b"".join(map(look_up, text.split(" "))) for text in spaced]
        types = np.frombuffer(b"".join(packed), "<i4").astype(np.intp)
        bounds = np.cumsum([0, *map(len, packed)]) // 4
        self._describe_new_types()
        return Tokens(types, bounds, self._forms, self._hashes, self._traits)

    def _describe_new_types(self) -> None:
        new_types, self._pieces.new_types = self._pieces.new_types, []
        if not new_types:
            return
        end = self._pieces.types
        if end > len(self._hashes):
            self._forms = np.resize(self._forms, end + end // 4)
            self._hashes = np.resize(self._hashes, end + end // 4)
            self._traits = np.resize(self._traits, (end + end // 4, len(TRAITS)))
        forms = [
            token.lower() if token.isalpha() else token.lower().replace("’", "'").translate(_DIGITS)
            for token in new_types
        ]
        rows = np.arange(end - len(new_types), end)
        self._forms[rows] = forms
        self._hashes[rows] = list(map(hash_form, forms))
        self._traits[rows] = 0
        is_word = np.array([form[0].isalpha() for form in forms])
        words, others = list(compress(forms, is_word)), list(compress(forms, ~is_word))
        for chosen, traits in ((is_word, _word_traits(words, self.norms)), (~is_word, _other_traits(others))):
            for name, values in traits.items():
                self._traits[rows[chosen], COLUMN[name]] = values
        self._traits[rows, COLUMN["capital"]] = is_word & [token[0].isupper() for token in new_types]


def _word_traits(forms: list[str], norms: Mapping[str, float]) -> dict[str, ArrayLike]:
    stems, frequencies = [form.removesuffix("'s") for form in forms], _frequencies()
    frequency = np.array([frequencies.get(stem, 0.0) for stem in stems])
    zipf = np.log10(np.maximum(frequency, 1e-9)) + 9
    age = np.array([norms.get(stem, 0.0) for stem in stems])
    age = np.where((age == 0) & (frequency > 0), AGE_INTERCEPT + AGE_SLOPE * zipf, age)
    return {
        "word": 1,
        "known": age > 0,
        "age": age,
        "age_squared": age * age,
        "zipf": zipf,
        **{f"over_{years}": age > years for years in (6, 8, 10, 12)},
        **{f"under_{level}": zipf < level for level in (3, 4, 5)},
        "letters": np.minimum(list(map(len, forms)), 20),
        "syllables": [len(_VOWELS.findall(form, 0, 20)) or 1 for form in forms],
    }


def _other_traits(forms: list[str]) -> dict[str, ArrayLike]:
    names = ["number" if form[0].isdigit() else _PUNCTUATION.get(form, "symbol") for form in forms]
    kinds = np.array(names, str)
    return {
        **{kind: kinds == kind for kind in ("number", "stop", "pause", "line", "symbol")},
        "digits": [min(form.count("0"), 12) for form in forms],
        "decimal": [form[0].isdigit() and "." in form for form in forms],
    }


def hash_form(form: str) -> int:
    return zlib.crc32(form.encode(errors="replace"))


@cache
def _frequencies() -> dict[str, float]:
    return require("wordfreq", "curate").get_frequency_dict("en")


def word_counts(tokens: Tokens) -> sparse.csr_array:
    """Counts of tokens and of pairs of tokens."""
    return _count(tokens.hashes[tokens.types], np.diff(tokens.bounds), sizes=(1, 2))


def char_counts(texts: Sequence[str]) -> sparse.csr_array:
    """Counts of runs of four bytes. They see word endings, digits and spacing, in any script."""
    encoded = [f" {text.lower()} ".encode(errors="replace") for text in texts]
    symbols = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
    return _count(symbols, np.array([len(text) for text in encoded]), sizes=(4,))


def _count(symbols: np.ndarray, lengths: np.ndarray, sizes: Sequence[int]) -> sparse.csr_array:
    text_keys = np.arange(len(lengths), dtype=np.uint32) << _BITS
    symbol_keys = np.repeat(text_keys, lengths)
    hashes, parts = np.ones(len(symbols) + 1, np.uint32), []
    for size in range(1, max(sizes) + 1):
        hashes = (hashes[:-1] ^ (hashes[:-1] >> 15) ^ symbols[size - 1 :]) * _MIX
        if size in sizes:
            start_keys = symbol_keys[: len(hashes)]
            parts.append((start_keys | hashes >> (32 - _BITS))[start_keys == symbol_keys[size - 1 :]])
    keys = np.concatenate(parts)
    keys.sort()
    starts = np.flatnonzero(np.concatenate([[len(keys) > 0], keys[1:] != keys[:-1]]))
    counts, keys = np.diff(starts, append=len(keys)).astype(np.float32), keys[starts]
    bounds = np.append(np.searchsorted(keys, text_keys), len(keys)).astype(np.int32)
    return sparse.csr_array((counts, (keys & (BUCKETS - 1)).view(np.int32), bounds), (len(lengths), BUCKETS))
