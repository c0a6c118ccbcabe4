"""Reading targets out of activations, always scored on rows that the probe was not fitted on.

Axes: N rows, D features, K targets.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FOLDS = 5
# Of the largest singular value. It is part of R: a higher one would call shrunken directions erased.
CUTOFF = 1e-6
# In units of the number of rows, on standardised features. The least is next to no penalty.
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
        kept = folds_N != fold
        centre, offset = kept @ shifted / kept.sum(), targets_NK[kept].mean(0)
        white = _whitener(sum(grams[:fold] + grams[fold + 1 :]) - kept.sum() * np.outer(centre, centre))
        moments = shifted.T @ ((targets_NK - offset) * kept[:, None])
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
    """Least squares, and then a small MLP on what that leaves. Scored on the first fold alone."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor

    kept = folds_N != 0
    centred = features_ND - features_ND[kept].mean(0, dtype=np.float64)
    white = centred @ _whitener(centred[kept].T @ centred[kept] / kept.sum())
    offset = targets_NK[kept].mean(0)
    linear = white @ (white[kept].T @ (targets_NK[kept] - offset)) / kept.sum() + offset
    rest = (targets_NK - linear)[kept]
    if (scale := rest.std()) > 0 and white.size:
        inputs = (white / np.sqrt(white.shape[1])).astype(np.float32)
        mlp = MLPRegressor(
            hidden_layer_sizes=(64,),
            learning_rate_init=0.02,
            max_iter=60,
            early_stopping=True,
            random_state=0,
        )
        with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
            mlp.fit(inputs[kept], (rest / scale).squeeze().astype(np.float32))
        linear += scale * mlp.predict(inputs).reshape(linear.shape)
    return r_squared(targets_NK[~kept], linear[~kept])


def label_scores(features_ND: np.ndarray, labels_N: np.ndarray, folds_N: np.ndarray) -> np.ndarray:
    """Held-out evidence for a 0/1 label, above 0 for 1, where features may well outnumber the rows.

    That needs a penalty. Each fold picks its own on its training rows, after standardising each feature.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import StandardScaler

    scores = np.empty(len(labels_N))
    for fold in np.unique(folds_N):
        kept = folds_N != fold
        scaled = StandardScaler().fit(features_ND[kept]).transform(features_ND.astype(np.float64))
        ridge = RidgeCV(_PENALTIES * kept.sum()).fit(scaled[kept], labels_N[kept])
        # Measured from the training share, or a fold short of one label would be scored towards it.
        scores[~kept] = ridge.predict(scaled[~kept]) - labels_N[kept].mean()
    return np.where(abs(scores) < 1e-12, 0, scores)


def _whitener(gram: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    kept = values > CUTOFF**2 * max(values[-1], 0)
    return vectors[:, kept] / np.sqrt(values[kept])
