"""Cross-fits a filter's classifiers, so that every labelled document both trains them and tests them.

A classifier is fitted once without each fold, and scores that fold. The filter keeps the mean of these fits.
A fit on all the documents would be surer of itself than the fits whose scores set the thresholds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

import numpy as np
from scipy import sparse

from forklab.curate.classifiers import (
    Blocklist,
    FastText,
    Svm,
    fasttext_lines,
    fit_blocklist,
    fit_svm,
    fold_fasttext,
    train_fasttext,
    word_lists,
)
from forklab.curate.features import Features
from forklab.curate.words import char_counts
from forklab.randomness import derive_seed, stream

# With more folds, a score depends less on the seed. fastText and the blocklist cost too much for as many.
_SVM_FOLDS, _SLOW_FOLDS = 10, 5

Linear = TypeVar("Linear", FastText, Svm)


@dataclass(frozen=True)
class CrossFitted:
    blocklist: Blocklist
    fasttext: FastText
    word_svm: Svm
    char_svm: Svm
    blocklist_scores: np.ndarray  # Each document's score comes from a fit that did not see it.
    classifier_scores: np.ndarray  # The same, with a column each for fastText and the two SVMs.


def cross_fit(batches: Sequence[Features], beyond: np.ndarray, seed: int) -> CrossFitted:
    counts = sparse.vstack([batch.word_counts for batch in batches], format="csr")
    chars = sparse.vstack([char_counts(batch.texts) for batch in batches], format="csr")
    words = [each for batch in batches for each in word_lists(batch.tokens)]
    lines = fasttext_lines(counts)

    def fit_fasttext(rows: np.ndarray, seed: int) -> FastText:
        return fold_fasttext(train_fasttext(list(compress(lines, rows)), beyond[rows], seed))

    def svm(features: sparse.csr_array, cost: float, name: str) -> tuple[Svm, np.ndarray]:
        return mean_of_folds(
            lambda rows, seed: fit_svm(features[rows], beyond[rows], cost, seed),
            features,
            deal_folds(beyond, _SVM_FOLDS, derive_seed(name, seed)),
            seed,
        )

    folds = deal_folds(beyond, _SLOW_FOLDS, seed)
    fasttext, fasttext_scores = mean_of_folds(fit_fasttext, counts, folds, seed)
    word_svm, word_scores = svm(counts, 0.3, "words")
    char_svm, char_scores = svm(chars, 1.0, "characters")
    listed = np.empty(len(beyond))
    for held_out in folds:
        ratios = fit_blocklist(list(compress(words, ~held_out)), beyond[~held_out]).ratios
        texts = compress(words, held_out)
        listed[held_out] = [max((ratios.get(word, 0) for word in text), default=0) for text in texts]
    scores = np.column_stack([fasttext_scores, word_scores, char_scores])
    return CrossFitted(fit_blocklist(words, beyond), fasttext, word_svm, char_svm, listed, scores)


def deal_folds(beyond: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
    """A mask of the documents for each fold. Every fold gets an equal share of both classes."""
    places = np.argsort(np.lexsort([stream("folds", seed).random(len(beyond)), beyond]))
    return [places % count == fold for fold in range(count)]


def mean_of_folds(
    fit: Callable[[np.ndarray, int], Linear], counts: sparse.csr_array, folds: Sequence[np.ndarray], seed: int
) -> tuple[Linear, np.ndarray]:
    """The mean of the fits' parameters, and each document's score from the fit without its fold."""
    scores, sums = np.empty(counts.shape[0]), dict[str, np.ndarray]()
    for number, held_out in enumerate(folds):
        model = fit(~held_out, derive_seed("fold", seed, number))
        scores[held_out] = model.score(counts[held_out])
        sums = {name: sums.get(name, 0) + values for name, values in vars(model).items()}
    return type(model)(**{name: values / len(folds) for name, values in sums.items()}), scores
