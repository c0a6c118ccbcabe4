"""Linear probes of activations, and measures of activations and policies that need no probe.

A probe is always scored on rows that it was not fitted on. Axes: N rows, D features, K targets, A actions.
"""

import warnings
from collections.abc import Mapping, Sequence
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

    The fit then needs a ridge penalty. Each fold picks one on its standardised training rows.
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


def encoding(states_ND: np.ndarray, targets_NK: np.ndarray) -> tuple[float, np.ndarray]:
    """The share of the states' variance that the targets explain, and a basis [D, K] of where it lies."""
    states, targets = _centred(states_ND), _centred(targets_NK)
    directions = np.linalg.lstsq(targets, states, rcond=1e-9)[0]
    total = np.square(states).sum()
    share = float(np.square(targets @ directions).sum() / total) if total else 0.0
    return share, np.linalg.svd(directions.T, full_matrices=False)[0][:, : np.linalg.matrix_rank(directions)]


def subspaces(states_ND: np.ndarray, targets: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The directions [D, K] along which each target moves the states while the others stay fixed."""
    varying = [_varying(target) for target in targets.values()]
    directions = np.linalg.lstsq(np.hstack(varying), _centred(states_ND), rcond=1e-9)[0]
    ends = np.cumsum([part.shape[1] for part in varying])
    return dict(zip(targets, np.split(directions.T, ends[:-1], axis=1), strict=True))


def mean_angle(first_DK: np.ndarray, second_DK: np.ndarray) -> float | None:
    """The mean principal angle between two spans, in degrees. Unknown if either is empty."""
    from scipy.linalg import subspace_angles

    if not (first_DK.any() and second_DK.any()):
        return None
    return float(np.degrees(subspace_angles(first_DK, second_DK)).mean())


def effective_rank(states_ND: np.ndarray) -> float:
    """Roy and Vetterli (2007): e to the entropy of the singular values, not of their squares."""
    states = _centred(states_ND)
    values = np.sqrt(np.linalg.eigvalsh(states.T @ states).clip(0))
    shares = values[values > 0] / values.sum()
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0


def exchange(states_ND: np.ndarray, others_ND: np.ndarray, basis_DK: np.ndarray) -> np.ndarray:
    """Replaces each state's component in the subspace by that of the matching row of `others_ND`."""
    return states_ND + (others_ND - states_ND) @ basis_DK @ basis_DK.T


def total_variation(first_NA: np.ndarray, second_NA: np.ndarray) -> float:
    return float(np.abs(first_NA - second_NA).sum(1).mean() / 2)


def divergence(first_NA: np.ndarray, second_NA: np.ndarray) -> float:
    """The mean of KL(first || second). Both are given as log-probabilities."""
    return float((np.exp(first_NA) * np.where(np.isneginf(first_NA), 0, first_NA - second_NA)).sum(1).mean())


def odds_slope(
    model_NA: np.ndarray, reference_NA: np.ndarray, likeliest_N: np.ndarray, tied: Sequence[np.ndarray]
) -> float | None:
    """Gamma: the slope of the model's log-odds between tied actions on the reference's.

    Each row counts for its likeliest class alone, since training hardly constrains the others.
    """
    products = squares = 0.0
    for number, actions in enumerate(tied):
        if (rows := likeliest_N == number).any():
            chosen = (logprobs[rows] for logprobs in (model_NA, reference_NA))
            model_odds, reference_odds = (_centred(x[:, actions[1:]] - x[:, actions[:1]]) for x in chosen)
            products += (model_odds * reference_odds).sum()
            squares += np.square(reference_odds).sum()
    return float(products / squares) if squares > 1e-8 * len(likeliest_N) else None


def odds_size(logprobs_NA: np.ndarray, likeliest_N: np.ndarray, tied: Sequence[np.ndarray]) -> float:
    """The root mean square of the log-odds of every pair of tied actions, in each row's likeliest class.

    Unlike gamma, it also grows when a policy always prefers one action of a class.
    """
    own = (logprobs_NA[likeliest_N == number][:, actions] for number, actions in enumerate(tied))
    # The mean squared difference over all pairs is twice the sample variance.
    squares = np.concatenate([2 * rows.var(1, ddof=1) for rows in own if rows.shape[1] > 1])
    return float(np.sqrt(squares.mean())) if len(squares) else 0.0


def ratio(value: float | None, reference: float | None, least: float) -> float | None:
    """`value / reference`, or None if the reference is below `least`, where a ratio would be noise."""
    return None if value is None or reference is None or reference < least else value / reference


def _varying(target_NK: np.ndarray) -> np.ndarray:
    """The centred target in the directions in which it varies. K probabilities vary in K - 1 of them."""
    left, values, _ = np.linalg.svd(_centred(target_NK), full_matrices=False)
    return (left * values)[:, values > 1e-6 * values[0]]


def _centred(rows: np.ndarray) -> np.ndarray:
    return rows - rows.mean(0, dtype=np.float64)
