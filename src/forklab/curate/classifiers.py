"""The models that score texts: a blocklist, linear classifiers over n-grams, and a stack on top.

Each is scored with numpy alone, so applying a filter needs neither fastText nor scikit-learn.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from forklab.curate.words import BUCKETS, Tokens, hash_form
from forklab.errors import require
from forklab.randomness import stream

# A word needs this ratio, and this many documents beyond the scope, to be on the blocklist.
_MIN_LOG2_RATIO = 4
_MIN_DOCUMENTS = 5

# fastText makes as many passes as fit in this many n-grams, from 5 to 25.
_FASTTEXT_BUDGET = 3_000_000

_TREES, _DEPTH = 64, 12  # The stack's forest.
# A tree does not see 1/e of the rows. Among this many, each row is new to as many trees as the stack keeps.
_GROWN_TREES = round(_TREES * math.e)
# The stack's first columns hold the classifiers' scores, scaled up so that the penalty spares them.
_CLASSIFIERS = 3


class Blocklist:
    """Words that are far more common beyond the scope than inside it."""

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
        # One thread is used, because fastText's threads race and would give another model each time.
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


@dataclass(frozen=True)
class Stack:
    """Combines classifier scores and readability by averaging a logistic model and extra trees."""

    weights: np.ndarray
    bias: np.ndarray
    roots: np.ndarray  # the nodes of all trees lie end to end, and a leaf is its own child
    column: np.ndarray
    cut: np.ndarray
    children: np.ndarray
    share: np.ndarray  # of each node's training texts, the share that is beyond the scope

    def score(self, rows: np.ndarray) -> np.ndarray:
        """The log odds of being beyond the scope."""
        return _blend(self.linear(rows), self.vote(rows))

    def linear(self, rows: np.ndarray) -> np.ndarray:
        return (rows * self.weights).sum(axis=1) + self.bias

    def vote(self, rows: np.ndarray) -> np.ndarray:
        values = rows.astype(np.float32).ravel()
        starts = np.arange(len(rows)) * rows.shape[1]
        # The array has a row for each tree, so that neighbouring look-ups fall in the same few nodes.
        nodes = np.repeat(self.roots[:, None], len(rows), axis=1)
        for _ in range(_DEPTH):
            right = values.take(starts + self.column.take(nodes)) > self.cut.take(nodes)
            nodes = self.children.take(2 * nodes + right)
        return self.share.take(nodes.T).mean(axis=1)


def _blend(odds: np.ndarray, votes: np.ndarray) -> np.ndarray:
    probability = np.clip(((1 + np.tanh(odds / 2)) / 2 + votes) / 2, 1e-12, 1 - 1e-12)
    return np.log(probability / (1 - probability))


def fit_stack(rows: np.ndarray, beyond: np.ndarray, seed: int) -> tuple[Stack, np.ndarray]:
    """The stack, and its score for each row from a logistic model and trees that did not see that row."""
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    mean, std = rows.mean(axis=0), rows.std(axis=0)
    scale = np.where(std > 1e-6, 1 / np.maximum(std, 1e-6), 0)
    scale[:_CLASSIFIERS] *= 3
    linear = LogisticRegression(C=0.1, max_iter=1000).fit((rows - mean) * scale, beyond)
    weights = linear.coef_[0] * scale
    forest = ExtraTreesClassifier(
        _GROWN_TREES,
        max_depth=_DEPTH,
        min_samples_leaf=2,
        max_features=0.3,
        bootstrap=True,
        oob_score=True,
        random_state=seed % 2**31,
    ).fit(rows, beyond)
    stack = Stack(weights, linear.intercept_ - weights @ mean, *flatten_trees(forest.estimators_[:_TREES]))
    odds = cross_val_predict(linear, (rows - mean) * scale, beyond, cv=10, method="decision_function")
    return stack, _blend(odds, forest.oob_decision_function_[:, 1])


def flatten_trees(estimators: list) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    trees = [estimator.tree_ for estimator in estimators]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    return (
        roots,
        np.concatenate([np.maximum(tree.feature, 0) for tree in trees]),
        np.concatenate([tree.threshold for tree in trees]),
        np.concatenate(children).ravel(),
        np.concatenate([tree.value[:, 0, 1] for tree in trees]),
    )
