"""Finds eval items in a corpus that streams past once: whole, as a long run of words, or lightly edited."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

Kind = Literal["exact", "ngram", "near"]

MIN_WORDS = 4
MIN_LETTERS = 12
MIN_NEAR_WORDS = 8
MIN_KEY_WORDS = 4
_BATCH_CHARS = 1 << 18
_STOP_WORDS = """
a about after all also am an and any are as at be because been before being best between both but by can
could did do does dont each for from get give had has have he her here him his how i if im in into is it its
just make many may me more most much must my no not of on one only or other our out over please she should
so some someone such tell than that the their them then there these they this those to up us use was way
ways we were what whats when where which while who why will with without would you your
"""

BARRIER = "\uffff"
"""A word that no item contains. It separates documents, so that no match spans two."""

_GAP, _IGNORED, _LETTER, _WHOLE_WORD = range(4)
_BASE = 0x9E3779B97F4A7C15
# Thai and Lao, kana, and ideographs are written without spaces, so each character counts as a word.
_UNSPACED = ((0x0E00, 0x0F00), (0x3040, 0x3100), (0x3400, 0xA000))


@dataclass(frozen=True)
class Overlap:
    item: str
    kind: Kind
    origin: str
    score: float  # 1 if exact, else the share of the item's words that are unchanged (near) or shared (ngram)


def unchecked_items(items: Mapping[str, str]) -> list[str]:
    """Items so short that any corpus may hold them by chance. They are neither clean nor overlapping."""
    return [name for name, text in items.items() if not _is_checkable(_words(text))]


def find_overlap(
    items: Mapping[str, str], documents: Iterable[tuple[str, str]], ngram: int = 13, near: float = 0.75
) -> list[Overlap]:
    """The best match of each item that has one, in the items' order. See also `unchecked_items`.

    `documents` are (origin, text). `ngram` is the length of a shared run that counts, in words, and
    `near` the share of an item's words that an edited copy keeps.
    """
    words = {name: _words(text) for name, text in items.items()}
    # Copies of one item are searched once, and do not make its wording look like a stock phrase.
    keys = {name: one.ngrams(1).tobytes() for name, one in words.items() if _is_checkable(one)}
    distinct = {key: words[name] for name, key in keys.items()}
    if not distinct:
        return []
    search = _Search(list(distinct.values()), ngram, near)
    for batch in _batches(documents, reach=4 * max(one.letters for one in distinct.values())):
        search.scan(batch)
    best = dict(zip(distinct, search.best, strict=True))
    return [Overlap(name, *match) for name, key in keys.items() if (match := best[key])]


def best_overlaps(items: Iterable[str], found: Iterable[Overlap]) -> list[Overlap]:
    """Joins the matches of a corpus's parts, in order, into the result of one search of the whole."""
    best: dict[str, Overlap] = {}
    for match in found:
        known = best.setdefault(match.item, match)
        if _rank(match.kind, match.score) > _rank(known.kind, known.score):
            best[match.item] = match
    return [best[name] for name in items if name in best]


def _rank(kind: Kind, score: float) -> tuple[bool, bool, float]:
    """Exact ranks above near, near above n-gram, and then the score decides."""
    return kind == "exact", kind == "near", score


def fold(text: str) -> str:
    """Text in lower case, with accents set apart from their letters."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKD", text).casefold()


@dataclass(frozen=True)
class Words:
    """Text as words without accents or punctuation, with a hash of any span in constant time.

    `starts` and `ends` count letters only, so "e-mail", "e mail" and "email" have one span hash.
    """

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
    return Words(starts, ends, offsets[starts], sums, int(np.count_nonzero(classes == _WHOLE_WORD)))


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


def _words(text: str) -> Words:
    return split_words(fold(text).replace(BARRIER, " "))


def _is_checkable(words: Words) -> bool:
    return len(words) >= MIN_WORDS and words.letters >= MIN_LETTERS


@dataclass(frozen=True)
class _Batch:
    words: Words
    origins: list[str]
    bounds: np.ndarray  # the first word of each document, and then the number of words

    def document(self, word: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds, word, "right") - 1


def _batches(documents: Iterable[tuple[str, str]], reach: int) -> Iterator[_Batch]:
    """Short documents are joined, and long ones cut into pieces that overlap by `reach` characters."""
    origins: list[str] = []
    texts: list[str] = []
    size = 0
    for origin, text in documents:
        for start in range(0, len(text), _BATCH_CHARS):
            origins.append(origin)
            texts.append(fold(text[start : start + _BATCH_CHARS + reach]) + BARRIER)
            size += len(texts[-1])
            if size >= _BATCH_CHARS:
                yield _joined(origins, texts)
                origins, texts, size = [], [], 0
    if texts:
        yield _joined(origins, texts)


def _joined(origins: list[str], texts: list[str]) -> _Batch:
    words = split_words("".join(texts))
    return _Batch(words, origins, np.searchsorted(words.offsets, np.cumsum([0, *map(len, texts)])))


class _Index:
    """From a hash to the items that hold it, each with a number: a place in the item, or its length."""

    def __init__(self, entries: Iterable[tuple[int, int, int]]) -> None:
        table = np.array(sorted(entries), np.uint64).reshape(-1, 3)
        self.hashes = table[:, 0].copy()
        self.items, self.places = table[:, 1:].astype(np.int64).T
        # Nearly every look-up misses, and a table of flags finds that out much faster than a binary search.
        self.flags = np.zeros(1 << 22, bool)
        self.flags[self.hashes >> 42] = True

    def find(
        self, hashes: np.ndarray, wanted: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each hit on a wanted item: the index into `hashes`, the item, and the number stored with it."""
        at = np.flatnonzero(self.flags[hashes >> 42])
        low, high = (np.searchsorted(self.hashes, hashes[at], side) for side in ("left", "right"))
        counts = high - low
        entry = np.arange(counts.sum()) + np.repeat(high - np.cumsum(counts), counts)
        keep = slice(None) if wanted is None else wanted[self.items[entry]]
        return np.repeat(at, counts)[keep], self.items[entry[keep]], self.places[entry[keep]]


@cache
def _stop_words() -> frozenset[int]:
    return frozenset(_words(_STOP_WORDS).ngrams(1).tolist())


def _content_words(item: Words) -> list[int | None]:
    """Each word's hash, or None for a short or common word, since "1 2 3 4" is no evidence of copying."""
    shortest = 1 if item.unspaced > len(item) / 2 else 3
    sized = zip(item.ngrams(1).tolist(), (item.ends - item.starts).tolist(), strict=True)
    return [word if size >= shortest and word not in _stop_words() else None for word, size in sized]


def _item_counts(hashes_by_item: Iterable[Iterable[int]]) -> Counter[int]:
    return Counter(value for hashes in hashes_by_item for value in set(hashes))


class _Search:
    def __init__(self, items: list[Words], ngram: int, near: float) -> None:
        self.ngram, self.near = ngram, near
        self.best: list[tuple[Kind, str, float] | None] = [None] * len(items)
        self.unresolved = np.ones(len(items), bool)
        self.words: list[list[int]] = [item.ngrams(1).tolist() for item in items]
        self.lengths = np.array([len(item) for item in items])
        self.full_texts = _Index((int(item.sums[-1]), index, 0) for index, item in enumerate(items))
        # Items from one template open alike, so each opening is listed once for each length that follows.
        self.prefixes = _Index({(int(item.sums[MIN_LETTERS]), 0, item.letters) for item in items})
        self.weights = list(self._key_words(items))
        self.runs = _Index(self._key_runs(items))
        self.pairs = _Index(self._key_pairs(items))
        self.pairs_needed = np.maximum(2, np.bincount(self.pairs.items, minlength=len(items)) // 4)

    def _key_runs(self, items: list[Words]) -> Iterator[tuple[int, int, int]]:
        runs = [item.ngrams(self.ngram).tolist() for item in items]
        counts = _item_counts(runs)
        for index, (words, weights, hashes) in enumerate(zip(self.words, self.weights, runs, strict=True)):
            for place, run in enumerate(hashes):
                distinctive = len(weights.keys() & words[place : place + self.ngram])
                if counts[run] <= max(2, len(items) // 200) and distinctive >= self.ngram // 4:
                    yield run, index, place

    def _key_words(self, items: list[Words]) -> Iterator[dict[int, float]]:
        """The words that set each item apart, weighted by their rarity among the items."""
        pairs = [item.ngrams(2).tolist() for item in items]
        pair_counts, counts = _item_counts(pairs), _item_counts(self.words)
        for words, hashes in zip(map(_content_words, items), pairs, strict=True):
            # Wording that many items share is the benchmark's template, and says nothing about one item.
            template = {at for at, pair in enumerate(hashes) if pair_counts[pair] > max(3, len(items) // 20)}
            own = {word for at, word in enumerate(words) if at not in template and at - 1 not in template}
            yield {word: math.log(1 + len(items) / counts[word]) for word in own if word is not None}

    def _key_pairs(self, items: list[Words]) -> Iterator[tuple[int, int, int]]:
        for index, (item, words, weights) in enumerate(zip(items, self.words, self.weights, strict=True)):
            if len(item) >= MIN_NEAR_WORDS and len(weights) >= MIN_KEY_WORDS:
                pairs = enumerate(item.ngrams(2).tolist())
                distinctive = {pair for at, pair in pairs if words[at] in weights or words[at + 1] in weights}
                yield from ((pair, index, 0) for pair in distinctive)

    def scan(self, batch: _Batch) -> None:
        self._find_exact(batch)
        self._find_near(batch)
        self._find_runs(batch)

    def _record(self, item: int, kind: Kind, origin: str, score: float) -> None:
        best = self.best[item]
        if best is None or _rank(kind, score) > _rank(best[0], best[2]):
            self.best[item] = (kind, origin, score)
            self.unresolved[item] = kind != "exact"

    def _find_exact(self, batch: _Batch) -> None:
        words = batch.words
        starts = words.starts[words.starts <= words.letters - MIN_LETTERS]
        at, _, letters = self.prefixes.find(words.spans(starts, starts + MIN_LETTERS))
        ends = np.minimum(starts[at] + letters, words.letters)
        hits, items, _ = self.full_texts.find(words.spans(starts[at], ends), self.unresolved)
        whole = words.ends[np.searchsorted(words.ends, ends[hits])] == ends[hits]
        found, first = np.unique(items[whole], return_index=True)
        for item, document in zip(found, batch.document(at[hits[whole][first]]), strict=True):
            self._record(item, "exact", batch.origins[document], 1.0)

    def _find_runs(self, batch: _Batch) -> None:
        at, items, places = self.runs.find(batch.words.ngrams(self.ngram), self.unresolved)
        covered: dict[tuple[int, int], set[int]] = {}
        documents = batch.document(at).tolist()
        for document, item, place in zip(documents, items.tolist(), places.tolist(), strict=True):
            covered.setdefault((document, item), set()).update(range(place, place + self.ngram))
        for (document, item), shared in covered.items():
            self._record(item, "ngram", batch.origins[document], len(shared) / len(self.words[item]))

    def _find_near(self, batch: _Batch) -> None:
        """Where enough of an item's word pairs lie close together, its edit distance is worked out."""
        at, items, _ = self.pairs.find(batch.words.ngrams(2), self.unresolved)
        order = np.argsort(items, kind="stable")
        at, items = at[order], items[order]
        spans = np.ceil(self.lengths[items] * (2 - self.near)).astype(int)
        last = np.arange(len(at)) + self.pairs_needed[items] - 1
        exists, last = last < len(at), np.minimum(last, len(at) - 1)
        dense = exists & (items[last] == items) & (at[last] - at <= spans)
        hashes, checked = batch.words.ngrams(1), (-1, -1, -1)
        columns = items[dense], batch.document(at[dense]), at[dense], spans[dense]
        for item, document, word, span in zip(*(column.tolist() for column in columns), strict=True):
            if (item, document, word) <= checked:
                continue
            checked = (item, document, word + span)
            low, high = batch.bounds[document : document + 2].tolist()
            window = hashes[max(low, word - span) : min(high, word + 2 * span)].tolist()
            if (score := self._similarity(item, window)) >= self.near:
                self._record(item, "near", batch.origins[document], score)

    def _similarity(self, item: int, window: list[int]) -> float:
        """One minus the edit rate, or 0 if the item's distinctive words are missing from the match."""
        weights, words = self.weights[item], self.words[item]

        def has_key_words(text: list[int]) -> bool:
            kept = weights.keys() & text
            share = sum(map(weights.__getitem__, kept)) / sum(weights.values())
            return len(kept) >= MIN_KEY_WORDS and share >= self.near - 0.15

        if not has_key_words(window):
            return 0.0
        edits, end = fewest_edits(words, window)
        match = window[max(0, end - len(words) - edits) : end]
        return 1 - edits / len(words) if has_key_words(match) else 0.0


def fewest_edits(pattern: Sequence[int], text: Sequence[int]) -> tuple[int, int]:
    """The least edit distance from `pattern` to a slice of `text`, and where that slice ends.

    Myers' bit-parallel algorithm (1999): bit i of `up` or `down` says that the distance rises or
    falls between rows i and i + 1 of the usual table.
    """
    places: dict[int, int] = {}
    for index, word in enumerate(pattern):
        places[word] = places.get(word, 0) | 1 << index
    full, top = (1 << len(pattern)) - 1, 1 << (len(pattern) - 1)
    up, down, edits = full, 0, len(pattern)
    best = (edits, 0)
    for end, word in enumerate(text, 1):
        equal = places.get(word, 0)
        diagonal = (((equal & up) + up) ^ up) | equal | down
        rises, falls = down | ~(diagonal | up), up & diagonal
        edits += bool(rises & top) - bool(falls & top)
        up, down = ((falls << 1) | ~(diagonal | (rises << 1))) & full, (rises << 1) & diagonal & full
        best = min(best, (edits, end))
    return best
