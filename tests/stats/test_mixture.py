"""The fit of mixes, against responses whose truth is known."""

from functools import cache

import numpy as np
import pytest
from scipy import optimize, stats

from forklab.stats.mixture import response
from forklab.stats.mixture.best import Hold, best_mix, capped
from forklab.stats.mixture.findings import conclude, source_curves
from forklab.stats.mixture.fit import GOAL, fit_mixture, predict, predict_change
from forklab.stats.mixture.propose import propose, round_sizes

EQUAL = np.full(3, 1 / 3)


def mixes(count, sources=3, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(sources), count)


def noisy(scores, sd, seed=1):
    return np.random.default_rng(seed).normal(scores, sd)


def fit_one(shares, scores):
    return fit_mixture(shares, scores[:, None], np.ones(1), lower=False)


@cache
def losses():
    """The goal, -Σ w log(p + 0.05), is least where p + 0.05 is in proportion to w."""
    shares = mixes(40)
    return fit_mixture(shares, noisy(-np.log(shares + 0.05), 0.02), np.array([3, 2, 1]), lower=True)


def test_the_derivatives_are_those_of_the_model():
    shares = np.vstack([mixes(5), [0, 0.5, 0.5]])
    parameters = np.random.default_rng(0).normal(0, 0.5, 9)
    numeric = optimize.approx_fprime(parameters, lambda x: response._model(shares, shares[:, :2], x)[0])
    assert response._model(shares, shares[:, :2], parameters)[1] == pytest.approx(numeric, abs=1e-4)


@pytest.mark.parametrize(
    "truth",
    [
        lambda p: -np.log(0.01 + p @ [1, 0.2, 0, 0]),
        lambda p: p @ [1, -2, 0.5, 0],
        lambda p: -((p - [0.4, 0.3, 0.2, 0.1]) ** 2).sum(axis=1),
        lambda p: 0.25 + 0.5 / (1 + np.exp(3 - 12 * p[:, 0])),
        lambda p: np.sqrt(p[:, 0] * p[:, 1]),
    ],
    ids=["loss", "linear", "peak", "accuracy", "product"],
)
def test_new_runs_are_predicted_and_covered(truth):
    """Coverage holds on average over tables, since one table's noise may be low by chance."""
    new, covered = mixes(1000, 4, seed=99), []
    sd = 0.2 * truth(new).std()
    for seed in range(6):
        shares = mixes(50, 4, seed)
        fit = fit_one(shares, noisy(truth(shares), sd, seed + 10))
        found, actual = predict(fit, new), noisy(truth(new), sd, seed + 20)
        assert fit.trusted
        assert np.corrcoef(found.value[:, 0], truth(new))[0, 1] > 0.95
        covered.append((found.low[:, 0] < actual) & (actual < found.high[:, 0]))
    assert 0.9 < np.mean(covered) < 0.99


def test_the_goals_interval_allows_for_noise_that_the_evals_share():
    shares = mixes(100)
    scores = shares + noisy(np.zeros((100, 1)), 0.1)
    found = predict(fit_mixture(shares, scores, np.ones(3), lower=False), EQUAL)
    assert (found.high - found.value)[0, GOAL] == pytest.approx(1.96 * 0.1, rel=0.2)


def test_a_diverged_run_is_discounted_and_a_true_extreme_is_not():
    shares = mixes(40)
    scores = noisy(shares[:, 0], 0.02)
    scores[0] = 1e4
    assert predict(fit_one(shares, scores), shares).value[:, 0] == pytest.approx(shares[:, 0], abs=0.05)
    shares[:3, 1] = 0
    scores = noisy(shares[:, 0] / shares.sum(axis=1) + 20 * (shares[:, 1] == 0), 0.02)
    assert predict(fit_one(shares, scores), [0.5, 0, 0.5]).value[0, 0] == pytest.approx(20.5, abs=2)


def test_noise_is_not_trusted_even_if_each_run_is_listed_twice():
    shares = np.tile(mixes(12), (2, 1))
    fits = [fit_one(shares, np.tile(noisy(np.zeros(12), 1, seed), 2)) for seed in range(12)]
    assert [best_mix(fit) for fit in fits] == [None] * 12


def test_missing_scores_do_not_make_noise_look_predictable():
    scores = noisy(np.tile([0.0, 100, 200], (40, 1)), 1)
    scores[np.arange(40), np.arange(40) % 3] = np.nan
    fit = fit_mixture(mixes(40), scores, np.ones(3), lower=True)
    assert not fit.trusted
    assert predict(fit, EQUAL).value[0, GOAL] == pytest.approx(100, abs=1)


def test_mixes_must_differ_by_more_than_repeats_do():
    shares = mixes(20)
    scores = np.concatenate([shares[:, 0] + 0.5, shares[:, 0] - 0.5])
    check = fit_one(np.tile(shares, (2, 1)), scores).checks[GOAL]
    assert check.noise == pytest.approx(np.sqrt(0.5))
    assert "no more than repeated runs" in check.doubts[-1]


def test_the_best_mix_is_the_closed_forms():
    assert best_mix(losses()) == pytest.approx(1.15 * np.array([3, 2, 1]) / 6 - 0.05, abs=0.04)


def test_bounds_and_holds_bind():
    bounded = best_mix(losses(), upper=np.array([0.2, 1, 1]))
    assert bounded[0] <= 0.2
    assert bounded == pytest.approx([0.2, 0.55, 0.25], abs=0.04)
    held = best_mix(losses(), EQUAL, [Hold(2, 0.1, lower=True)])
    assert 0.05 < np.log((1 / 3 + 0.05) / (held[2] + 0.05)) < 0.11
    assert best_mix(losses(), EQUAL, [Hold(at, 0, True) for at in range(3)]) == pytest.approx(EQUAL)
    assert best_mix(losses(), EQUAL, [Hold(2, 0.1, True)], np.array([1, 1, 0.1])) is None


def test_the_best_mix_stays_where_the_runs_were():
    """The first two sources always have equal shares, and the last is fixed."""
    share = np.linspace(0.05, 0.2, 20)
    shares = np.column_stack([share, share, 0.9 - 2 * share, np.full(20, 0.1)])
    assert best_mix(fit_one(shares, noisy(share, 0.002))) == pytest.approx(shares[-1], abs=0.01)


def test_a_tiny_share_is_not_rounded_away():
    shares = mixes(24) * [1e-5, 1, 1]
    found = conclude(fit_one(shares, noisy(np.log(shares[:, 0] / shares.sum(axis=1)), 0.1)), "abc", "x")
    assert found.mixture.weights["a"] > np.median(shares[:, 0])


def test_a_sources_curve_is_the_true_change():
    found = conclude(losses(), "abc", "xyz", EQUAL)
    curve = source_curves(found)[0]
    own, other = (-np.log((p + 0.05) / (1 / 3 + 0.05)) for p in (curve.shares, (1 - curve.shares) / 2))
    assert curve.change.value[:, :2] == pytest.approx(np.column_stack([own, other]), abs=0.1)
    assert predict_change(losses(), EQUAL, EQUAL).high == pytest.approx(0, abs=1e-9)


def test_capping_keeps_the_ratios_of_the_other_sources():
    found = capped(np.array([[0.7, 0.2, 0.1], [1, 0, 0]]), np.array([0.4, 1, 1]))
    assert found == pytest.approx(np.array([[0.4, 0.4, 0.2], [0.4, 0.3, 0.3]]))


@pytest.mark.parametrize("later", [False, True])
def test_proposals_are_new_within_bounds_and_set_by_the_seed(later):
    upper, fit = np.array([0.3, 1, 0.5]), losses() if later else None
    first, again, other = (propose(seed, 8, EQUAL, upper, fit) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert (first >= 0).all() and (first <= upper).all()
    assert first.sum(axis=1) == pytest.approx(1)
    assert len(np.unique(first, axis=0)) == 8


def test_the_first_round_is_more_even_than_chance():
    """With two sources and an even control, the share of the first is uniform."""
    assert stats.kstest(propose(0, 16, np.ones(2))[:, 0], "uniform").statistic <= 1 / 16 + 1e-4


def test_a_source_with_a_low_bound_still_varies():
    shares = propose(0, 32, EQUAL, np.array([0.02, 1, 1]))[:, 0]
    assert np.mean(shares == 0.02) < 0.3 and shares.min() < 0.002


def test_a_search_loses_under_half_as_much_as_random_mixes():
    peak = np.array([0.5, 0.3, 0.1, 0.1, 0, 0])

    def truth(shares):
        return -((shares - peak) ** 2).sum(axis=-1)

    shares, fit = np.empty((0, 6)), None
    for count in round_sizes(32, 6):
        shares = np.vstack([shares, propose(0, count, np.ones(6), fit=fit)])
        fit = fit_one(shares, noisy(truth(shares), 0.01))
    assert len(shares) == 32
    assert truth(best_mix(fit)) > 0.5 * truth(mixes(3200, 6)).reshape(100, 32).max(axis=1).mean()
