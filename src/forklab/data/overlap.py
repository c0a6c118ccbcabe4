"""Finds eval items in a corpus that streams past once: whole, as a long run of words, or lightly edited."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import numpy as np

from forklab.data.layouts.questions import ItemText
from forklab.data.notation import signs
from forklab.data.words import BARRIER, Words, fold, split_words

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

_POINTS_ELSEWHERE = re.compile(
    r"\b(following|these|statements?|options?|below|above|passage|text|article|author|argument)\b"
)


Items = Mapping[str, str | ItemText]


@dataclass(frozen=True)
class Overlap:
    item: str
    kind: Kind
    origin: str
    score: float  # 1 if exact, else the share of the item's words that are unchanged (near) or shared (ngram)
    covered: float = field(default=1.0, compare=False)  # For `ngram`: the share in runs of all documents.


def unchecked_items(items: Items) -> list[str]:
    """Items so short that any corpus may hold them by chance. They are neither clean nor overlapping."""
    return [name for name, item in items.items() if not _is_checkable(_words(_in_parts(item).whole))]


def find_overlap(
    items: Items, documents: Iterable[tuple[str, str]], ngram: int = 13, near: float = 0.75
) -> list[Overlap]:
    """The best match of each item that has one, in the items' order. See also `unchecked_items`.

    `documents` are (origin, text). `ngram` is the length of a shared run that counts, in words, and
    `near` the share of an item's words that an edited copy keeps.
    """
    parted = {name: _in_parts(item) for name, item in items.items()}
    wholes = _Texts([(name, item.whole) for name, item in parted.items()], ngram, near)
    parts = _Texts(list(_telling_parts(parted, ngram)), ngram, near)
    if not wholes.search:
        return []
    for batch in _batches(documents, reach=4 * max(wholes.most_letters, parts.most_letters)):
        for search in filter(None, (wholes.search, parts.search)):
            search.scan(batch)
    # A run of words in an item of several parts may be no more than a stock question, so the parts decide.
    found = [
        match
        for match, _ in wholes.matches()
        if match.kind != "ngram" or parted[match.item].whole == parted[match.item].question
    ]
    for match, size in parts.matches():
        share = min(1.0, size / max(1, len(_words(parted[match.item].whole))))
        found.append(Overlap(match.item, "ngram", match.origin, match.score * share))
    return best_overlaps(items, found)


def _in_parts(item: str | ItemText) -> ItemText:
    return ItemText(item) if isinstance(item, str) else item


def _telling_parts(items: Mapping[str, ItemText], ngram: int) -> Iterator[tuple[str, str]]:
    """Each item's name with each of its parts that, by itself, shows that a corpus copied the item."""
    # A question that another eval asks by itself is no stock question for that.
    items = {name: item for name, item in items.items() if item != ItemText(item.question)}
    uses = Counter(part for item in set(items.values()) for part in set(vars(item).values()))
    for name, item in items.items():
        question = _words(item.question)
        sizes = {part: len(_words(part)) for part in (item.passage, item.context) if part}
        # Several questions may be asked about one passage, but a short text that they share is a template.
        telling = [
            part
            for part, size in sizes.items()
            if size >= ngram or (uses[part] == 1 and size >= len(question))
        ]
        telling += [
            part for part in (item.options, item.system) if uses[part] == 1 and len(_words(part)) >= ngram
        ]
        if uses[item.question] == 1 and _stands_alone(question, max(sizes.values(), default=0)):
            telling.append(item.question)
        yield from ((name, part) for part in telling)


def _stands_alone(question: Words, passage_words: int) -> bool:
    """Whether a question says something of its own, unlike "Which of the following weakens the argument?"."""
    distinctive = len(set(_content_words(question)) - {None})
    if _POINTS_ELSEWHERE.search(question.text):
        return len(question) > passage_words and distinctive > MIN_KEY_WORDS
    return len(question) > passage_words or distinctive > MIN_KEY_WORDS


class _Texts:
    """One search for named texts. Copies are searched once, and do not look like a stock phrase."""

    def __init__(self, named: list[tuple[str, str]], ngram: int, near: float) -> None:
        words = {text: _words(text) for _, text in named}
        keys = {text: (one.ngrams(1).tobytes(), *one.notation()) for text, one in words.items()}
        self._keys = [(name, keys[text]) for name, text in named if _is_checkable(words[text])]
        self._distinct = {keys[text]: one for text, one in words.items() if _is_checkable(one)}
        self.most_letters = max((one.letters for one in self._distinct.values()), default=0)
        self.search = _Search(list(self._distinct.values()), ngram, near) if self._distinct else None

    def matches(self) -> list[tuple[Overlap, int]]:
        """The best match of each text that has one, and the text's length in words."""
        best = dict(zip(self._distinct, self.search.matches() if self.search else (), strict=True))
        return [
            (Overlap(name, *match), len(self._distinct[key]))
            for name, key in self._keys
            if (match := best[key])
        ]


def best_overlaps(items: Iterable[str], found: Iterable[Overlap]) -> list[Overlap]:
    """Joins the matches of a corpus's parts, in order, into the result of one search of the whole."""
    best: dict[str, Overlap] = {}
    covered = defaultdict[str, float](float)  # Parts may share a run, so the sum is an upper bound.
    for match in found:
        known = best.setdefault(match.item, match)
        covered[match.item] += match.covered
        if _rank(match.kind, match.score) > _rank(known.kind, known.score):
            best[match.item] = match
    return [replace(best[name], covered=min(1.0, covered[name])) for name in items if name in best]


def _rank(kind: Kind, score: float) -> tuple[bool, bool, float]:
    """Exact ranks above near, near above n-gram, and then the score decides."""
    return kind == "exact", kind == "near", score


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
        self.items, self.ngram, self.near = items, ngram, near
        self.notations = [item.notation() for item in items]
        self.best: list[tuple[Kind, str, float] | None] = [None] * len(items)
        self.covered = [set[int]() for _ in items]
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

    def matches(self) -> Iterator[tuple[Kind, str, float, float] | None]:
        """For each item, the fields of its `Overlap` after the name."""
        for best, covered, words in zip(self.best, self.covered, self.words, strict=True):
            yield best and (*best, len(covered) / len(words) if best[0] == "ngram" else 1.0)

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
        last = np.searchsorted(words.ends, ends[hits])
        whole = words.ends[last] == ends[hits]
        columns = items[whole], at[hits[whole]], last[whole] + 1, batch.document(at[hits[whole]])
        for item, start, stop, document in zip(*(column.tolist() for column in columns), strict=True):
            if self.unresolved[item] and words.notation(start, stop) == self.notations[item]:
                self._record(item, "exact", batch.origins[document], 1.0)

    def _find_runs(self, batch: _Batch) -> None:
        at, items, places = self.runs.find(batch.words.ngrams(self.ngram), self.unresolved)
        covered: dict[tuple[int, int], set[int]] = {}
        columns, size = (batch.document(at), at, items, places), self.ngram
        for document, word, item, place in zip(*(column.tolist() for column in columns), strict=True):
            own = self.notations[item] and self.items[item].notation(place, place + size)
            if not own or own == batch.words.notation(word, word + size):
                covered.setdefault((document, item), set()).update(range(place, place + size))
        for (document, item), shared in covered.items():
            self.covered[item] |= shared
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
            start = max(low, word - span)
            window = hashes[start : min(high, word + 2 * span)].tolist()
            if (score := self._similarity(item, window, batch.words, start)) >= self.near:
                self._record(item, "near", batch.origins[document], score)

    def _similarity(self, item: int, window: list[int], text: Words, start: int) -> float:
        """One minus the edit rate of words and signs, or 0 if the match lacks the item's distinctive words.

        `window` has the hashes of the words of `text` from `start` on.
        """
        weights, words = self.weights[item], self.words[item]

        def has_key_words(hashes: list[int]) -> bool:
            kept = weights.keys() & hashes
            share = sum(map(weights.__getitem__, kept)) / sum(weights.values())
            return len(kept) >= MIN_KEY_WORDS and share >= self.near - 0.15

        if not has_key_words(window):
            return 0.0
        edits, end = fewest_edits(words, window)
        match = window[max(0, end - len(words) - edits) : end]
        if not has_key_words(match):
            return 0.0
        if own := signs(self.notations[item]):
            edits += fewest_edits(own, signs(text.notation(start + end - len(match), start + end)))[0]
        return 1 - edits / (len(words) + len(own))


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
