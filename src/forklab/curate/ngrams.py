"""Hashed n-gram counts for many texts at once."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from forklab.curate.words import Tokens

_BITS = 18
BUCKETS = 1 << _BITS
# A text's index and a bucket share one 32-bit key, which sorts twice as fast as a 64-bit one.
MAX_TEXTS = 1 << (32 - _BITS)
_MIX = np.uint32(0x9E3779B1)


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
