"""How often the true leak of a fitted filter is over its limit, on generated texts.

python benchmarks/filter_coverage.py [--fits 40] [--beyond 59 153 361] [--embeddings]

Every fit gets fresh labels, and its true leak is measured on 10,000 fresh texts. The default sizes are the
hardest for a 5% limit: at each, an exact bound would fail in very nearly 5% of fits.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from forklab.curate.calibration import exact_interval
from forklab.curate.embeddings import Embedder
from forklab.curate.fit import fit_filter
from forklab.curate.inputs import Labelled

WORDS, TOPICS, UNSEEN = 3000, 30, 10_000
WORLD = np.random.default_rng(0)
VOCABULARY = ["".join(WORLD.choice(list("aeioubdgklmnprst"), WORLD.integers(3, 9))) for _ in range(WORDS)]
# Words have Zipf's frequencies. Each leans towards some topics and towards one side of the scope.
BY_TOPIC, LEAN = (
    WORLD.normal(size=(TOPICS, WORDS)) - np.log(np.arange(10, WORDS + 10)),
    WORLD.normal(size=WORDS),
)
LEVELS = np.linspace(-0.6, 0.6, 13)
CUMULATIVE = softmax(BY_TOPIC[:, None] + LEVELS[:, None] * LEAN, axis=-1).cumsum(axis=-1)
VECTORS = dict(zip(VOCABULARY, WORLD.normal(size=(WORDS, 64)) + 0.2 * LEAN[:, None], strict=True))


class WordMeans(Embedder):
    """Knows a little about every word, as a real model does."""

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        return np.array([np.mean([VECTORS[word] for word in text.split()], axis=0) for text in texts])

    embed_exactly = embed

    def save(self, folder: Path) -> None:
        """These filters are never loaded again."""


def draw(count: int, in_scope: bool, rng: np.random.Generator) -> list[str]:
    """The two classes share the five middle levels, so no rule separates them."""
    levels = rng.integers(0, 9, count) + (0 if in_scope else 4)
    rows = (CUMULATIVE[rng.integers(TOPICS), level, :-1] for level in levels)
    return [
        " ".join(VOCABULARY[word] for word in row.searchsorted(rng.random(rng.integers(8, 25))))
        for row in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=40)
    parser.add_argument("--beyond", type=int, nargs="+", default=[59, 153, 361], help="labels of each class")
    parser.add_argument("--embeddings", action="store_true")
    parser.add_argument("--max-leak", type=float, default=0.05)
    args = parser.parse_args()
    embedder = WordMeans(None, None, "word means", None) if args.embeddings else None
    unseen = draw(UNSEEN, False, np.random.default_rng(1))
    for size in args.beyond:
        leaks = np.empty(args.fits)
        for seed in range(args.fits):
            rng = np.random.default_rng([size, seed, args.embeddings])
            labels = [Labelled(text, side) for side in (True, False) for text in draw(size, side, rng)]
            with tempfile.TemporaryDirectory() as folder:
                cascade = fit_filter(labels, Path(folder), args.max_leak, seed, embeddings=embedder)
            leaks[seed] = cascade.reasons(unseen).count(None) / UNSEEN
        over = int((leaks > args.max_leak).sum())
        low, high = exact_interval(over, args.fits)
        print(
            f"{size} of each class: over the limit in {over} of {args.fits} fits ({low:.1%} to {high:.1%}); "
            f"mean leak {leaks.mean():.1%}, highest {leaks.max():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
