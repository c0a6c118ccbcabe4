import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from forklab.curate.calibration import (
    allowed_leaks,
    calibrated_threshold,
    calibration_size,
    documents_needed,
    exact_interval,
    leak_bound,
)


@pytest.mark.parametrize(("count", "total"), [(0, 640), (3, 153), (9, 10), (7, 7)])
def test_intervals_match_statsmodels(count, total):
    assert exact_interval(count, total) == pytest.approx(proportion_confint(count, total, 0.05, "beta"))
    assert leak_bound(count, total) == pytest.approx(proportion_confint(count, total, 0.1, "beta")[1])


@pytest.mark.parametrize(("max_leak", "needed"), [(0.05, 59), (0.01, 299), (0.5, 5), (0.99, 1)])
def test_the_fewest_documents_that_meet_a_limit(max_leak, needed):
    assert documents_needed(max_leak) == needed
    assert (allowed_leaks(needed - 1, max_leak), allowed_leaks(needed, max_leak)) == (-1, 0)


def test_no_calibration_document_is_wasted():
    assert [calibration_size(available, 0.05) for available in (69, 200, 210, 360)] == [59, 59, 93, 153]


def test_the_true_leak_is_over_the_limit_in_at_most_5_percent_of_fits():
    # With uniform scores, the threshold is itself the true leak.
    rng = np.random.default_rng(0)
    leaks = np.array([calibrated_threshold(rng.random(153), 0.05) for _ in range(3000)])
    assert 0.035 < (leaks > 0.05).mean() < 0.06


def test_tied_scores_are_dropped_together():
    scores = np.array([0.0] + [1.0] * 152)
    assert (scores <= calibrated_threshold(scores, 0.05)).sum() == 1
