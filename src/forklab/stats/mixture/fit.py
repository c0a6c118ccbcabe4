"""The fit of every eval and of the goal, checked on runs that it did not see.

Arrays of results have a column for each eval, and then one for the goal. The goal is the weighted mean of
the evals, and its prediction is the weighted mean of their predictions.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # Its modules load on first use, so a report with no fit does not wait for them.
from threadpoolctl import threadpool_limits

from forklab.randomness import stream
from forklab.stats.mixture.response import EvalResponse, fit_response, usual_range
from forklab.wording import counted, number

GOAL = -1  # the goal's column
FEWEST_MIXES = 4  # with a score, for an eval to be fitted
FEWEST_TRUSTED = 8
LEAST_SPEARMAN = 0.5
ALPHA = 0.01
# The matrices are small, so threads only spin, and their number would change the last digits of a proposal.
one_thread = threadpool_limits.wrap(limits=1, user_api="blas")


@dataclass(frozen=True)
class FitCheck:
    """How well one eval, or the goal, is predicted for runs that were held out."""

    runs: int
    mixes: int  # distinct ones
    spearman: float | None  # None if the score never varies
    error: float  # the root mean square error
    spread: float  # the standard deviation of the scores
    noise: float | None  # the standard deviation between runs of one mix, if any was repeated
    doubts: tuple[str, ...]  # why the fit is not trusted

    @property
    def trusted(self) -> bool:
        return not self.doubts


@dataclass(frozen=True)
class Predicted:
    """Estimates with 95% intervals, as [mix, eval or goal]."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class MixFit:
    shares: np.ndarray  # [run, source], with rows that sum to 1
    goal: np.ndarray  # each eval's weight; the absolute values sum to 1
    sign: int  # 1 if a higher goal is better, and -1 if a lower one is
    responses: tuple[EvalResponse, ...]
    measured: np.ndarray  # [run, eval or goal], with NaN for a missing score
    held_out: np.ndarray  # the same, as predicted by fits that saw no run of that mix
    widths: np.ndarray  # half of a 95% interval, in the model's own standard deviations
    checks: tuple[FitCheck, ...]

    @property
    def trusted(self) -> bool:
        return self.checks[GOAL].trusted


@one_thread
def fit_mixture(shares: np.ndarray, scores: np.ndarray, goal: np.ndarray, lower: bool) -> MixFit:
    """Fits `scores` [run, eval] to `shares` [run, source], which may be in any unit.

    A missing score is NaN, and each eval needs scores for FEWEST_MIXES distinct mixes. `lower` says that a
    lower goal is better. An eval that is better the other way takes a negative weight in `goal`.
    """
    shares, goal = normalised(shares), np.asarray(goal) / np.abs(goal).sum()
    scored = ~np.isnan(scores)
    responses = []
    held_out, variances = np.full(scores.shape, np.nan), np.full(scores.shape, np.nan)
    for column, rows in enumerate(scored.T):
        if count_mixes(shares[rows]) < FEWEST_MIXES:
            raise ValueError(f"Eval {column} has scores for fewer than {FEWEST_MIXES} distinct mixes.")
        response, held_out[rows, column], variances[rows, column] = _fit_eval(
            shares[rows], scores[rows, column]
        )
        responses.append(response)

    # Where a run lacks an eval, the eval's mean stands in on both sides, so it cannot flatter the check.
    means, has_goal = np.nanmean(scores, axis=0), scored[:, goal != 0].any(axis=1)
    measured, held_out = (
        np.column_stack(
            [part, np.where(has_goal, (np.where(scored, part, means) * goal).sum(axis=1), np.nan)]
        )
        for part in (scores, held_out)
    )
    variances = np.column_stack([variances, np.nansum(variances * goal**2, axis=1)])
    widths, checks = [], []
    for actual, predicted, variance in zip(measured.T, held_out.T, variances.T, strict=True):
        rows = ~np.isnan(actual)
        widths.append(_width(actual[rows] - predicted[rows], variance[rows]))
        checks.append(_check(shares[rows], actual[rows], predicted[rows]))
    sign = -1 if lower else 1
    return MixFit(shares, goal, sign, tuple(responses), measured, held_out, np.array(widths), tuple(checks))


def predict(fit: MixFit, mixes: np.ndarray) -> Predicted:
    """The scores of one new run of each mix."""
    mixes, values, variances = normalised(mixes), [], []
    for response in fit.responses:
        value, variance = _one_run(response, mixes)
        values.append(value)
        variances.append(variance)
    return _with_goal(fit, np.column_stack(values), np.column_stack(variances))


def predict_change(fit: MixFit, mixes: np.ndarray, against: np.ndarray) -> Predicted:
    """The expected scores of each mix minus those of the mix `against`. The noise of a run is left out."""
    both, values, variances = normalised(np.vstack([against, mixes])), [], []
    for response in fit.responses:
        value, loadings = response.at(both)
        values.append(value[1:] - value[0])
        variances.append(((loadings[1:] - loadings[0]) ** 2).sum(axis=1))
    return _with_goal(fit, np.column_stack(values), np.column_stack(variances))


def normalised(shares: np.ndarray) -> np.ndarray:
    shares = np.atleast_2d(np.asarray(shares, float))
    return shares / shares.sum(axis=1, keepdims=True)


def count_mixes(shares: np.ndarray) -> int:
    return len(set(_mix_numbers(normalised(shares))))


def _mix_numbers(shares: np.ndarray) -> np.ndarray:
    """Numbers the runs so that repeats of one mix have one number, whatever the order of the rows."""
    return np.unique(shares.round(7), axis=0, return_inverse=True)[1].ravel()


def _one_run(response: EvalResponse, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    value, loadings = response.at(mixes)
    return value, (loadings**2).sum(axis=1) + response.noise**2


def _with_goal(fit: MixFit, values: np.ndarray, variances: np.ndarray) -> Predicted:
    """The goal's width is measured on the goal itself, so it allows for errors that the evals share."""
    value = np.column_stack([values, values @ fit.goal])
    half = fit.widths * np.sqrt(np.column_stack([variances, variances @ fit.goal**2]))
    return Predicted(value, value - half, value + half)


def _fit_eval(shares: np.ndarray, scores: np.ndarray) -> tuple[EvalResponse, np.ndarray, np.ndarray]:
    """The fit, and the held-out predictions with their variances.

    An extreme score may be a diverged run, or the true effect of a rare mix. So extremes are discounted only
    if that clearly predicts the other runs better.
    """
    plain, robust = (_cross_validate(shares, scores, robust) for robust in (False, True))
    gains = np.abs(scores - plain[0]) - np.abs(scores - robust[0])
    discount = bool(gains[gains > 0].sum() > -2 * gains[gains < 0].sum())
    return fit_response(shares, scores, discount), *(robust if discount else plain)


def _cross_validate(shares: np.ndarray, scores: np.ndarray, robust: bool) -> tuple[np.ndarray, np.ndarray]:
    """Predicts each run, with a variance, from a whole new fit that saw no run of the same mix."""
    mixes = _mix_numbers(shares)
    count = mixes.max() + 1
    # Many runs can spare a larger share of themselves, and each of their fits costs more.
    folds = stream("mixture", "folds").permutation(count)[mixes] % np.clip(640 // count, 3, 8)
    values, variances = np.empty(len(scores)), np.empty(len(scores))
    for fold in np.unique(folds):
        out = folds == fold
        values[out], variances[out] = _one_run(fit_response(shares[~out], scores[~out], robust), shares[out])
    return values, variances


def _width(errors: np.ndarray, variances: np.ndarray) -> float:
    """Scales the model's intervals to the errors that it made on held-out runs."""
    sizes = np.abs(errors[variances > 0]) / np.sqrt(variances[variances > 0])
    if not len(sizes):
        return 0.0
    sizes = np.minimum(sizes, 3 * np.quantile(sizes, 0.9, method="lower"))  # One diverged run is no guide.
    return float(scipy.stats.t.ppf(0.975, len(sizes)) * np.sqrt(np.mean(sizes**2)))


def _check(shares: np.ndarray, measured: np.ndarray, held_out: np.ndarray) -> FitCheck:
    mixes = _mix_numbers(shares)
    repeats = np.bincount(mixes)
    runs, count = len(measured), len(repeats)
    measured, held_out = np.clip([measured, held_out], *usual_range(measured))
    means, predicted = (np.bincount(mixes, values) / repeats for values in (measured, held_out))
    error, spread = float(np.sqrt(np.mean((measured - held_out) ** 2))), float(measured.std(ddof=1))
    noise = float(np.sqrt(((measured - means[mixes]) ** 2).sum() / (runs - count))) if runs > count else None
    if np.ptp(means) <= 1e-12 * np.abs(means).max():
        return FitCheck(runs, count, None, error, spread, noise, ("Every mix has the same score.",))

    # Repeats of a mix are not independent evidence, so mixes are ranked by their means.
    spearman, p = (
        scipy.stats.spearmanr(predicted, means, alternative="greater") if np.ptp(predicted) else (0.0, 1.0)
    )
    between = np.sqrt(repeats @ (means - measured.mean()) ** 2 / (count - 1))
    ranked = f"On held-out runs, Spearman's correlation of predicted with measured is {spearman:.2f}"
    doubts = []
    if count < FEWEST_TRUSTED:
        doubts.append(f"There are only {count} distinct mixes, and the check needs {FEWEST_TRUSTED}.")
    elif spearman < LEAST_SPEARMAN:
        doubts.append(f"{ranked}, and it must reach {LEAST_SPEARMAN}.")
    elif p > ALPHA:
        doubts.append(f"{ranked}, which could be chance with {counted(count, 'point')}.")
    elif error >= spread:
        doubts.append("On held-out runs, the fit errs by more than a guess of the mean score does.")
    if noise is not None and between <= noise:
        doubts.append(
            f"Mixes differ by no more than repeated runs of one mix do: a standard deviation of "
            f"{number(between)} against {number(noise)}."
        )
    return FitCheck(runs, count, float(spearman), error, spread, noise, tuple(doubts))
