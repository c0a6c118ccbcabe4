"""The linear classifiers over n-grams. Each is stored as arrays by hash bucket and scored with numpy."""

import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from forklab.curate.ngrams import BUCKETS
from forklab.errors import require
from forklab.randomness import stream

# fastText makes as many passes as fit in this many n-grams, from 5 to 25.
_FASTTEXT_BUDGET = 3_000_000


@dataclass(frozen=True)
class Svm:
    """A linear SVM over unit-length TF-IDF vectors. Higher scores are further beyond the scope."""

    weights: np.ndarray  # the SVM's weights times the inverse document frequencies
    idf_squared: np.ndarray
    bias: np.ndarray

    def score(self, counts: sparse.csr_array) -> np.ndarray:
        tf = _with_values(counts, 1 + np.log(counts.data))
        length = np.sqrt(_with_values(counts, tf.data**2) @ self.idf_squared)
        return tf @ self.weights / np.maximum(length, 1e-9) + self.bias


def fit_svm(counts: sparse.csr_array, beyond: np.ndarray, cost: float, seed: int) -> Svm:
    from sklearn.preprocessing import normalize
    from sklearn.svm import LinearSVC

    frequency = np.bincount(counts.indices, minlength=BUCKETS)
    idf = np.where(frequency >= 2, 1 + np.log((1 + len(beyond)) / (1 + frequency)), 0).astype(np.float32)
    vectors = normalize(_with_values(counts, (1 + np.log(counts.data)) * idf[counts.indices]))
    svm = LinearSVC(C=cost, tol=0.05, dual=True, random_state=seed % 2**31).fit(vectors, beyond)
    return Svm((svm.coef_[0] * idf).astype(np.float32), idf**2, svm.intercept_.astype(np.float32))


@dataclass(frozen=True)
class FastText:
    """A two-class fastText model. Its log odds are the mean of one number per known n-gram."""

    weights: np.ndarray
    known: np.ndarray
    end_of_line: np.ndarray

    def score(self, counts: sparse.csr_array) -> np.ndarray:
        return (counts @ self.weights + self.end_of_line) / (counts @ self.known + 1)


def fasttext_lines(counts: sparse.csr_array) -> list[str]:
    """Each text as the buckets of its n-grams, which fastText takes for words."""
    rows = (slice(start, end) for start, end in pairwise(counts.indptr))
    buckets = (counts.indices[row].repeat(counts.data[row].astype(int)) for row in rows)
    return [" ".join(map(str, each.tolist())) for each in buckets]


def train_fasttext(lines: list[str], beyond: np.ndarray, seed: int) -> Any:
    fasttext = require("fasttext", "curate")
    size = sum(line.count(" ") + 1 for line in lines)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.txt"
        order = stream("fasttext", seed).permutation(len(lines))
        path.write_text("".join(f"__label__{int(beyond[row])} {lines[row]}\n" for row in order))
        epochs = min(max(_FASTTEXT_BUDGET // size, 5), 25)
        # It gets one thread, because fastText's threads race and would give another model each time.
        return fasttext.train_supervised(
            str(path), dim=8, lr=0.5, epoch=epochs, minCount=2, thread=1, seed=seed % 2**31, verbose=0
        )


def fold_fasttext(model: Any) -> FastText:
    """Multiplies the model's two matrices, which loses nothing: it has no nonlinearity between them."""
    outputs = dict(zip(model.labels, model.get_output_matrix(), strict=True))
    log_odds = (model.get_input_matrix() * (outputs["__label__1"] - outputs["__label__0"])).sum(axis=1)
    by_word = dict(zip(model.words, log_odds, strict=True))
    end_of_line = np.array([by_word.pop("</s>")], np.float32)
    weights, known = np.zeros((2, BUCKETS), np.float32)
    buckets = np.array([int(word) for word in by_word], int)
    weights[buckets], known[buckets] = list(by_word.values()), 1
    return FastText(weights, known, end_of_line)


def _with_values(counts: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
