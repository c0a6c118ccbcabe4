import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests

from forklab.stats.classical import anova, holm, welch
from forklab.stats.interval import crossed_interval


def noisy(rng, seeds, items, seed_sd, item_sd, mean=0.0):
    return (
        mean
        + rng.normal(0, seed_sd, (seeds, 1))
        + rng.normal(0, item_sd, items)
        + rng.normal(size=(seeds, items))
    )


@pytest.mark.parametrize(("seed_sd", "item_sd"), [(0, 0), (1, 0), (0, 2), (0.3, 1)])
def test_the_interval_follows_from_the_mean_squares_of_statsmodels(seed_sd, item_sd):
    table = noisy(np.random.default_rng(1), 4, 12, seed_sd, item_sd)
    seed, item = np.indices(table.shape).reshape(2, -1)
    fit = ols("d ~ C(seed) + C(item)", pd.DataFrame({"d": table.ravel(), "seed": seed, "item": item})).fit()
    by_seed, by_item, residual = anova_lm(fit)["mean_sq"] / table.size
    variance = by_seed + max(by_item - residual, 0)
    df = max(3, variance**2 / (by_seed**2 / 3 + by_item**2 / 11))
    expected = stats.t.interval(0.95, df, table.mean(), variance**0.5)
    assert crossed_interval([table]).bounds() == pytest.approx(expected)


@pytest.mark.parametrize(("shape", "covers"), [((6, 1), "seeds only"), ((1, 40), "items only")])
def test_one_row_or_column_is_a_plain_t_test(shape, covers):
    table = np.random.default_rng(0).normal(0.4, 1, shape)
    interval, expected = crossed_interval([table]), stats.ttest_1samp(table.ravel(), 0)
    assert interval.bounds() == pytest.approx(tuple(expected.confidence_interval()))
    assert interval.p == pytest.approx(expected.pvalue)
    assert interval.covers == covers


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize(("seed_sd", "item_sd"), [(0, 0), (0.5, 0), (0, 1.5), (0.2, 1)])
def test_coverage_is_near_95_percent(seeds, seed_sd, item_sd):
    rng = np.random.default_rng(seeds)
    bounds = np.array(
        [crossed_interval([noisy(rng, seeds, 60, seed_sd, item_sd)]).bounds() for _ in range(500)]
    )
    # 93%, less two standard errors of this simulation.
    assert 0.908 <= np.mean((bounds[:, 0] <= 0) & (bounds[:, 1] >= 0)) <= 0.99


def test_benchmarks_share_their_seeds_luck_and_weigh_the_same():
    rng = np.random.default_rng(0)
    intervals = []
    for _ in range(600):
        luck = rng.normal(0, 0.2, (8, 1))
        intervals.append(
            crossed_interval([luck + noisy(rng, 8, n, 0, 1, mean) for n, mean in ((20, 1), (200, 0))])
        )
    estimates = np.array([interval.estimate for interval in intervals])
    assert estimates.mean() == pytest.approx(0.5, abs=0.02)
    assert np.mean([interval.error**2 for interval in intervals]) == pytest.approx(estimates.var(), rel=0.15)


def test_no_difference_has_no_interval():
    interval = crossed_interval([np.zeros((3, 10))])
    assert (interval.all_zero, interval.bounds(), interval.p) == (True, (None, None), None)


def test_seeds_that_tie_by_luck_do_not_give_certainty():
    interval = crossed_interval([np.eye(3, 200)])  # each seed flips one item, and not the same one
    assert interval.p > 0.1
    assert interval.bounds()[0] < 0


def test_a_constant_difference_gets_a_sign_test():
    assert crossed_interval([np.ones((3, 1))]).p == stats.binomtest(3, 3).pvalue
    assert crossed_interval([np.ones((3, 12))]).p == stats.binomtest(12, 12).pvalue


def test_classical_tests_agree_with_scipy_and_statsmodels():
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(mean, sd, size).tolist() for mean, sd, size in ((0, 1, 3), (1, 2, 5), (2, 1, 4)))
    assert welch(a, b) == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    assert anova([a, b, c]) == pytest.approx(tuple(stats.f_oneway(a, b, c)))
    p_values = [0.01, 0.04, 0.03, 0.6, 0.01, 0.9]
    assert holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])
    assert welch([1, 1], [2, 2]) is None
    assert anova([[1], [2]]) is None
