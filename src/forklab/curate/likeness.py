"""Whether a corpus is like the documents that its filter was fitted on.

Each document adds one count to a histogram of each measure, so memory is constant and shards add up.
A corpus may hold any share of in-scope documents. Its histogram is therefore compared with the nearest mix of
the two labelled classes, by the largest gap between their cumulative shares (Kolmogorov's distance).
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from forklab.curate.classifiers import word_lists
from forklab.curate.features import Features
from forklab.curate.words import Tokens, hash_form
from forklab.stats.alarms import filters as wording

# For each measure, the words that describe the documents on one side of a bin's edge.
_MEASURES = {
    "length": "have {} {:,.0f} characters",
    "sentence length": "have {} {:.1f} words a sentence",
    "word difficulty": "get an aoa score of {} {:z.1f} years",
    "numbers and symbols": "are {} {:z.1%} numbers and symbols",
    "vocabulary": "have {} {:z.1%} of words that are rare in the labels",
    "scores": "get a combined score of {} {:.1f}",
}

# A gap must exceed the tolerance by more than chance explains. Without it, any huge corpus would differ.
TOLERANCE = 0.1
_FALSE_ALARMS = 0.01
# Large corpora have copies and clusters, so their documents do not count as more independent draws than this.
_MOST_DRAWS = 1000
_IN_SCOPE_SHARES = np.linspace(0, 1, 101)[:, None]

# Documents by measure and bin, under keys such as "length 3".
Profile = Counter[str]

# A document that the filter was fitted on looks too familiar on these measures, which leave it out.
_LEARNED = ("vocabulary", "scores")
_FAMILIAR_DOCUMENTS, _WORD_BUCKETS = 3, 1 << 22
_SCORE_EDGES = np.linspace(-2.5, 2.5, 11)

_FEWEST_DOCUMENTS = 20


@dataclass(frozen=True)
class Histogram:
    """Of each labelled class, the share of the documents at or below each edge."""

    edges: list[float]
    inside: list[float]
    beyond: list[float]
    draws: tuple[float, float]  # The effective number of documents in scope and beyond it.


@dataclass(frozen=True)
class Gap:
    measure: str
    distance: float
    limit: float
    finding: str


def _histogram_of(
    values: np.ndarray, weights: np.ndarray, classes: Sequence[np.ndarray], edges: np.ndarray | None
) -> Histogram:
    if edges is None:
        deciles = [np.quantile(values[rows], np.linspace(0, 1, 11), method="lower") for rows in classes]
        # The lowest edge sets apart what lies below all the labels.
        edges = np.unique([np.nextafter(np.min(deciles), -np.inf), *np.concatenate(deciles)])
    inside, beyond = (
        np.average(values[rows, None] <= edges, axis=0, weights=weights[rows]).tolist() for rows in classes
    )
    first, second = (float(weights[rows].sum() ** 2 / (weights[rows] ** 2).sum()) for rows in classes)
    return Histogram(edges.tolist(), inside, beyond, (first, second))


def _gap_of(name: str, histogram: Histogram, counts: np.ndarray) -> Gap:
    corpus, share = np.cumsum(counts)[:-1] / counts.sum(), _IN_SCOPE_SHARES
    low = high = mixes = share * histogram.inside + (1 - share) * histogram.beyond
    if name == "scores":
        # The labels were scored by models fitted on fewer documents, so a score may be one bin off.
        padded = np.pad(mixes, [(0, 0), (1, 1)], constant_values=(0, 1))
        low, high = padded[:, :-2], padded[:, 2:]
    gaps = np.abs(corpus - np.clip(corpus, low, high))
    inside, beyond = histogram.draws
    variance = (
        1 / min(counts.sum(), _MOST_DRAWS) + share[:, 0] ** 2 / inside + (1 - share[:, 0]) ** 2 / beyond
    )
    # This is the two-sample Kolmogorov-Smirnov critical value, with the level shared among the measures.
    limits = TOLERANCE + np.sqrt(math.log(2 * len(_MEASURES) / _FALSE_ALARMS) / 2 * variance)
    mix = int((gaps.max(axis=1) - limits).argmin())
    edge = int(gaps[mix].argmax())
    ours, theirs, side = corpus[edge], mixes[mix, edge], "at most" if edge or name == "scores" else "under"
    if ours < theirs:
        ours, theirs, side = 1 - ours, 1 - theirs, "over" if side == "at most" else "at least"
    trait = _MEASURES[name].format(side, histogram.edges[edge])
    finding = f"{ours:.0%} of its documents {trait}, against {theirs:.0%} of the labelled ones"
    return Gap(name, float(gaps[mix, edge]), float(limits[mix]), finding)


@dataclass(frozen=True)
class Likeness:
    documents: int
    gaps: list[Gap]

    @property
    def differences(self) -> list[str]:
        """The measures that are over their limits, in words, starting with the furthest over."""
        furthest = sorted(self.gaps, key=lambda gap: gap.limit - gap.distance)
        return [f"{gap.measure} ({gap.finding})" for gap in furthest if gap.distance > gap.limit]

    @property
    def unlike(self) -> bool | None:
        """Whether the corpus differs from the labels, or None if it has too few documents to tell."""
        return bool(self.differences) or (False if self.documents >= _FEWEST_DOCUMENTS else None)


@dataclass(frozen=True)
class Reference:
    """What a filter remembers of its labelled documents."""

    familiar: list[str]
    histograms: dict[str, Histogram]

    def profile(self, batch: Features, combined: np.ndarray, seen: np.ndarray, copies: np.ndarray) -> Profile:
        """`seen` marks the documents that the filter was fitted on. Blank documents are not counted."""
        values = _plain_measures(batch) | {"vocabulary": self._rare_share(batch.tokens), "scores": combined}
        profile, filled = Profile(), _filled(batch)
        for name, histogram in self.histograms.items():
            rows = filled & ~seen if name in _LEARNED else filled
            counts = np.bincount(np.searchsorted(histogram.edges, values[name][rows]), copies[rows])
            profile.update({f"{name} {place}": int(count) for place, count in enumerate(counts) if count})
        return profile

    def compare(self, profile: Mapping[str, int]) -> Likeness:
        counts = {
            name: np.array([profile.get(f"{name} {place}", 0) for place in range(len(histogram.edges) + 1)])
            for name, histogram in self.histograms.items()
        }
        gaps = [_gap_of(name, self.histograms[name], each) for name, each in counts.items() if each.any()]
        return Likeness(int(counts["length"].sum()), gaps)

    def _rare_share(self, tokens: Tokens) -> np.ndarray:
        words = tokens.trait("word") > 0
        rare = words & ~self._familiar_buckets[tokens.hashes[tokens.types] % _WORD_BUCKETS]
        starts = tokens.bounds[:-1]
        return np.add.reduceat(rare, starts) / np.maximum(np.add.reduceat(words, starts), 1)

    @cached_property
    def _familiar_buckets(self) -> np.ndarray:
        buckets = np.zeros(_WORD_BUCKETS, bool)
        buckets[[hash_form(word) % _WORD_BUCKETS for word in self.familiar]] = True
        return buckets


def fit_reference(
    batches: Sequence[Features], beyond: np.ndarray, copies: np.ndarray, combined: np.ndarray | None
) -> Reference:
    """`combined` comes from models that did not see the document, and is infinite for one dropped earlier."""
    words = [each for batch in batches for each in word_lists(batch.tokens)]
    documents = Counter(chain.from_iterable(map(set, words)))
    parts = [_plain_measures(batch) for batch in batches]
    values = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    # A document does not make its own words familiar, or new text would always seem strange.
    rare = [sum(documents[word] - 1 < _FAMILIAR_DOCUMENTS for word in text) for text in words]
    values["vocabulary"] = np.array(rare) / np.maximum(list(map(len, words)), 1)
    if combined is not None:
        values["scores"] = combined
    filled = np.concatenate([_filled(batch) for batch in batches])
    # A class that is all blank is compared as it stands.
    classes = [side & filled if (side & filled).any() else side for side in (~beyond, beyond)]
    histograms = {}
    for name, column in values.items():
        weights = np.ones(len(column)) if name in _LEARNED else copies
        histograms[name] = _histogram_of(column, weights, classes, _SCORE_EDGES if name == "scores" else None)
    familiar = sorted(word for word, count in documents.items() if count >= _FAMILIAR_DOCUMENTS)
    return Reference(familiar, histograms)


def reference_from(stored: Mapping[str, Any]) -> Reference:
    histograms = stored["histograms"].items()
    return Reference(stored["familiar"], {name: Histogram(**each) for name, each in histograms})


def warnings_about(likeness: Likeness | None) -> list[str]:
    """None stands for a filter that has no reference."""
    if likeness is None:
        return [f"{wording.unchecked('The corpus')} {wording.UNCHECKED_ADVICE}"]
    if likeness.differences:
        return [f"{wording.unlike('The corpus', likeness.differences)} {wording.UNLIKE_ADVICE}"]
    if likeness.unlike is None:
        return [f"The corpus has under {_FEWEST_DOCUMENTS} documents, too few to compare with the labels."]
    return []


def _filled(batch: Features) -> np.ndarray:
    return np.array([bool(text) and not text.isspace() for text in batch.texts])


def _plain_measures(batch: Features) -> dict[str, np.ndarray]:
    tokens = batch.tokens
    words, stops, numbers, symbols = (
        np.add.reduceat(tokens.trait(name) > 0, tokens.bounds[:-1])
        for name in ("word", "stop", "number", "symbol")
    )
    return {
        "length": np.array([len(text) for text in batch.texts], float),
        "sentence length": words / np.maximum(stops, 1),
        "word difficulty": batch.ages,
        "numbers and symbols": (numbers + symbols) / np.maximum(words + numbers + symbols, 1),
    }
