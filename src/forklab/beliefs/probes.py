"""Reading targets out of activations, always scored on rows that the probe was not fitted on.

Axes: N rows, D features, K targets.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FOLDS = 5
# Singular values below this share of the largest are dropped. A higher cutoff would change the measured
# retention, by counting directions that have only shrunk as erased.
CUTOFF = 1e-6
# The ridge penalties are per row, on standardised features. The smallest is almost no penalty.
_PENALTIES = np.logspace(-7, 2, 19)


@dataclass(frozen=True, eq=False)
class Probe:
    centre: np.ndarray
    weights_DK: np.ndarray
    offset: np.ndarray

    def __call__(self, features_ND: np.ndarray) -> np.ndarray:
        return (features_ND - self.centre) @ self.weights_DK + self.offset


def fit_probes(features_ND: np.ndarray, targets_NK: np.ndarray, folds_N: np.ndarray) -> list[Probe]:
    """For each fold, least squares on the other folds' whitened features.

    With no penalty, the predictions do not change under any invertible map of the features.
    """
    origin = features_ND.mean(0, dtype=np.float64)
    shifted = features_ND - origin
    grams = [(part := shifted[folds_N == fold]).T @ part for fold in range(FOLDS)]
    probes = []
    for fold in range(FOLDS):
        train = folds_N != fold
        centre, offset = train @ shifted / train.sum(), targets_NK[train].mean(0)
        white = _whitener(sum(grams[:fold] + grams[fold + 1 :]) - train.sum() * np.outer(centre, centre))
        moments = shifted.T @ ((targets_NK - offset) * train[:, None])
        probes.append(Probe(origin + centre, white @ (white.T @ moments), offset))
    return probes


def predict(probes: Sequence[Probe], features_ND: np.ndarray, folds_N: np.ndarray) -> np.ndarray:
    predictions = np.empty((len(features_ND), len(probes[0].offset)))
    for fold, probe in enumerate(probes):
        predictions[folds_N == fold] = probe(features_ND[folds_N == fold])
    return predictions


def r_squared(targets_NK: np.ndarray, predictions_NK: np.ndarray) -> float:
    return float(1 - np.square(targets_NK - predictions_NK).mean(0).sum() / targets_NK.var(0).sum())


def nonlinear_r_squared(features_ND: np.ndarray, targets_NK: np.ndarray, folds_N: np.ndarray) -> float:
    """Fits least squares and then a small MLP to the residuals, and scores both on the first fold."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor

    train = folds_N != 0
    centred = features_ND - features_ND[train].mean(0, dtype=np.float64)
    white = centred @ _whitener(centred[train].T @ centred[train] / train.sum())
    offset = targets_NK[train].mean(0)
    linear = white @ (white[train].T @ (targets_NK[train] - offset)) / train.sum() + offset
    residuals = (targets_NK - linear)[train]
    if (scale := residuals.std()) > 0 and white.size:
        inputs = (white / np.sqrt(white.shape[1])).astype(np.float32)
        mlp = MLPRegressor(
            hidden_layer_sizes=64, learning_rate_init=0.02, max_iter=60, early_stopping=True, random_state=0
        )
        with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
            mlp.fit(inputs[train], (residuals / scale).squeeze().astype(np.float32))
        linear += scale * mlp.predict(inputs).reshape(linear.shape)
    return r_squared(targets_NK[~train], linear[~train])


def label_scores(features_ND: np.ndarray, labels_N: np.ndarray, folds_N: np.ndarray) -> np.ndarray:
    """Held-out evidence for a 0/1 label, above 0 for 1, where features may well outnumber the rows.

    That needs a penalty. Each fold picks its own on its training rows, after standardising each feature.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import StandardScaler

    scores = np.empty(len(labels_N))
    for fold in np.unique(folds_N):
        train = folds_N != fold
        scaled = StandardScaler().fit(features_ND[train]).transform(features_ND.astype(np.float64))
        ridge = RidgeCV(_PENALTIES * train.sum()).fit(scaled[train], labels_N[train])
        # Subtracting the training mean keeps a fold's imbalance of labels from biasing its scores.
        scores[~train] = ridge.predict(scaled[~train]) - labels_N[train].mean()
    return np.where(abs(scores) < 1e-12, 0, scores)


def _whitener(gram: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    kept = values > CUTOFF**2 * max(values[-1], 0)
    return vectors[:, kept] / np.sqrt(values[kept])
