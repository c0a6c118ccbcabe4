"""Words that are far more common beyond the scope than inside it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, compress, pairwise

import numpy as np

from forklab.curate.ngrams import BUCKETS
from forklab.curate.words import Tokens, hash_form

_MIN_LOG2_RATIO = 4
_MIN_DOCUMENTS = 5


class Blocklist:
    def __init__(self, ratios: Mapping[str, float]) -> None:
        self.ratios = ratios  # for each word, log2 of its rate beyond the scope over its rate inside
        self._listed_buckets = np.zeros(BUCKETS, bool)
        self._listed_buckets[[hash_form(word) % BUCKETS for word in ratios]] = True

    def score(self, tokens: Tokens) -> np.ndarray:
        """The highest ratio among each text's listed words, or 0."""
        candidates = np.flatnonzero(self._listed_buckets[tokens.hashes[tokens.types] % BUCKETS])
        ratios = np.zeros(len(tokens.types))
        ratios[candidates] = [self.ratios.get(form, 0.0) for form in tokens.forms[tokens.types[candidates]]]
        return np.maximum.reduceat(ratios, tokens.bounds[:-1])


def word_lists(tokens: Tokens) -> list[list[str]]:
    words = tokens.trait("word") > 0
    rows = (slice(start, end) for start, end in pairwise(tokens.bounds))
    return [tokens.forms[tokens.types[row][words[row]]].tolist() for row in rows]


def fit_blocklist(words: Sequence[list[str]], beyond: np.ndarray) -> Blocklist:
    inside, outside = (Counter(chain.from_iterable(compress(words, side))) for side in (~beyond, beyond))
    documents = Counter(chain.from_iterable(map(set, compress(words, beyond))))
    size_ratio = (inside.total() + 1) / (outside.total() + 1)
    ratios = {
        word: math.log2((outside[word] + 0.5) / (inside[word] + 0.5) * size_ratio)
        for word in sorted(documents)
        if documents[word] >= _MIN_DOCUMENTS
    }
    return Blocklist({word: round(ratio, 3) for word, ratio in ratios.items() if ratio >= _MIN_LOG2_RATIO})
