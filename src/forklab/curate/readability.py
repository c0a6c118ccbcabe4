"""How hard a text is to read: the ages at which its words are learned, their rarity, and its shape."""

import numpy as np
from scipy import sparse

from forklab.curate.words import COLUMN, Tokens

_CENTIYEARS = 1 << 12
_PER_WORD = (
    *("known", "age", "age_squared", "over_6", "over_8", "over_10", "over_12"),
    *("zipf", "under_3", "under_4", "under_5", "letters", "syllables", "capital"),
)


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
