"""Documents that are known to be in scope or beyond it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Labelled:
    text: str
    in_scope: bool
    grade: str | None = None  # any level or group, which only the audit reads
    model_labelled: bool = False


def fingerprint(text: str) -> int:
    """A hash that is equal for texts that differ only in case and spacing."""
    plain = " ".join(text.casefold().split()).encode(errors="replace")
    return int.from_bytes(hashlib.sha256(plain).digest()[:8], "big")


def fingerprints(documents: Sequence[Labelled]) -> np.ndarray:
    return np.array([fingerprint(document.text) for document in documents], np.uint64)


def distinct(documents: Sequence[Labelled]) -> tuple[list[Labelled], int]:
    """One copy of each text, in an order that ignores the input's, and how many texts have both labels.

    A text with both labels counts as beyond the scope.
    """
    copies: dict[int, list[Labelled]] = {}
    for document in documents:
        copies.setdefault(fingerprint(document.text), []).append(document)
    chosen = [min(copies[key], key=lambda copy: (copy.in_scope, copy.text)) for key in sorted(copies)]
    return chosen, sum(len({copy.in_scope for copy in group}) > 1 for group in copies.values())
