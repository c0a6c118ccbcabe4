import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from forklab.evals.probing import (
    effective_rank,
    encoding,
    exchange,
    fit_probes,
    label_scores,
    nonlinear_r_squared,
    odds_slope,
    predict,
    r_squared,
)

ROWS = 1000
FOLDS = np.arange(ROWS) % 5


@pytest.fixture
def planted():
    rng = np.random.default_rng(0)
    targets = rng.normal(size=(ROWS, 2))
    return (3 + targets @ rng.normal(size=(2, 12)) + rng.normal(size=(ROWS, 12))).astype(np.float32), targets


def score(states, targets):
    return r_squared(targets, predict(fit_probes(states, targets, FOLDS), states, FOLDS))


def test_probes_are_cross_validated_least_squares_even_with_repeated_features(planted):
    states, targets = planted
    expected = cross_val_predict(LinearRegression(), states.astype(float), targets, cv=PredefinedSplit(FOLDS))
    padded = np.hstack([states, states[:, :3], np.ones((ROWS, 1))])
    np.testing.assert_allclose(
        predict(fit_probes(padded, targets, FOLDS), padded, FOLDS), expected, atol=1e-9
    )


def test_rescaling_a_subspace_moves_the_share_and_the_frozen_probe_but_not_r(planted):
    states, targets = planted
    share, basis = encoding(states, targets)
    shrunk = exchange(states, states / 100, basis)
    assert score(shrunk, targets) == pytest.approx(score(states, targets), abs=1e-6)
    assert encoding(shrunk, targets)[0] < share / 1000
    assert r_squared(targets, predict(fit_probes(states, targets, FOLDS), shrunk, FOLDS)) < 0.1
    mixed = states @ np.random.default_rng(1).normal(size=(12, 12))
    assert score(mixed, targets) == pytest.approx(score(states, targets), abs=1e-6)
    assert score(exchange(states, 0 * states, basis), targets) < 0.02 < 0.8 < score(states, targets)


def test_the_nonlinear_probe_finds_a_code_that_least_squares_cannot():
    states = np.random.default_rng(0).normal(size=(ROWS, 4))
    targets = (states[:, 0] * states[:, 1])[:, None]
    assert score(states, targets) < 0.05
    assert nonlinear_r_squared(states, targets, FOLDS) > 0.9
    assert nonlinear_r_squared(states, targets[::-1], FOLDS) < 0.05


def test_a_label_probe_with_more_features_than_rows_is_at_chance_on_noise():
    rng = np.random.default_rng(0)
    states, labels = rng.normal(size=(200, 300)), rng.random(200) < 0.4
    assert 0.38 < roc_auc_score(labels, label_scores(states, labels, FOLDS[:200])) < 0.62
    states[:, :30] += labels[:, None]
    assert roc_auc_score(labels, label_scores(states, labels, FOLDS[:200])) > 0.95


def test_effective_rank_weighs_singular_values_and_not_their_squares():
    states = np.array([[3, 0, 0], [-3, 0, 0], [0, 1, 0], [0, -1, 0]]) + 5.0
    assert effective_rank(states) == pytest.approx(0.75**-0.75 * 0.25**-0.25)


def test_gamma_ignores_class_offsets_and_unlikely_classes():
    rng = np.random.default_rng(0)
    reference, likeliest = rng.normal(size=(50, 4)), rng.integers(2, size=50)
    own_class = np.repeat(np.eye(2)[likeliest], 2, axis=1)
    model = np.where(own_class, 0.3 * reference + [0, 5, 0, -2], rng.normal(size=(50, 4)))
    tied = [np.array([0, 1]), np.array([2, 3])]
    assert odds_slope(model, reference, likeliest, tied) == pytest.approx(0.3)
    assert odds_slope(model, 0 * reference, likeliest, tied) is None
