"""One eval's score as a function of the shares `p`, with its uncertainty.

    score = a + b · boxcox(1 + Σ w_i p_i^γ, λ) + smooth(p) + noise

The law says that sources stand in for each other, at rates `w` and with diminishing returns. The smooth
part is a ridge regression on `p`, on `√p` and on Gaussian bumps, for whatever the law misses. `log w` has
Student's t prior, since a few sources often carry an eval. In a robust fit, so has the noise.

Gauss-Newton steps find the posterior's mode. Between steps, MacKay's updates set the noise and the ridge
penalties by marginal likelihood. The uncertainty is Laplace's approximation at the mode.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special
from scipy.spatial.distance import cdist, pdist

from forklab.randomness import stream

# The priors are for standardised scores. The law's parameters are b, λ, log γ and then each log w.
_SHAPE_MEAN, _SHAPE_SD = np.array([0.0, 0.0, -0.3]), np.array([1.0, 0.3, 0.4])
_LOG_WEIGHT_SD = 2.0
_SMOOTH_VARIANCE = 0.02
_TAIL_DF = 4
_TRACE = 0.05
_MOST_BUMPS = 48
_TRIAL_STEPS, _MOST_STEPS = 6, 30


@dataclass(frozen=True)
class SmoothBasis:
    """The features of the smooth part. Each group is centred, and has a total variance of 1 over the runs."""

    centres: np.ndarray  # of the bumps, in √p
    width: float
    whitening: np.ndarray
    groups: np.ndarray  # each feature's group
    mean: np.ndarray
    scale: np.ndarray

    def features(self, shares: np.ndarray) -> np.ndarray:
        return (_raw_features(shares, self.centres, self.width, self.whitening) - self.mean) / self.scale


@dataclass(frozen=True)
class EvalResponse:
    gains: np.ndarray  # what each share is multiplied by
    basis: SmoothBasis
    centre: float
    scale: float
    parameters: np.ndarray  # the law's, the intercept, and the smooth part's
    root: np.ndarray  # `root @ root.T` is the covariance of the parameters.
    noise: float  # the standard deviation between runs of one mix

    def at(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The expected score of each mix, and its loadings on independent standard normal errors."""
        shares = shares * self.gains
        value, jacobian = _model(shares, self.basis.features(shares), self.parameters)
        return self.centre + self.scale * value, self.scale * jacobian @ self.root


@dataclass(frozen=True)
class _State:
    parameters: np.ndarray
    weight_variances: np.ndarray
    group_variances: np.ndarray
    noise_variance: float
    run_weights: np.ndarray  # An outlier has a small one.
    root: np.ndarray
    cost: float = np.inf  # -2 log of the marginal likelihood


def fit_response(shares: np.ndarray, scores: np.ndarray, robust: bool) -> EvalResponse:
    """`shares` has a row for each run that sums to 1, and at least two rows differ. No score is missing."""
    # A source that is only ever a trace is magnified, or the priors would rule out any effect of it.
    largest = shares.max(axis=0)
    gains = _TRACE / np.where(largest > 0, np.minimum(largest, _TRACE), _TRACE)
    shares = shares * gains
    basis = _smooth_basis(shares)
    features = basis.features(shares)
    scores = np.clip(scores, *usual_range(scores)) if robust else scores
    centre, scale = float(scores.mean()), float(scores.std()) if np.ptp(scores) else 0.0
    standard = (scores - centre) / (scale or 1)

    def improved(state: _State, steps: int) -> _State:
        for _ in range(steps):
            before, state = state, _step(state, shares, features, basis.groups, standard, robust)
            if abs(before.cost - state.cost) < 0.002 * len(scores):
                break
        return state

    # The law is concave for one sign of b and convex for the other, and steps seldom cross between them.
    trials = [improved(_start(shares, features, standard, sign), _TRIAL_STEPS) for sign in (1, -1)]
    state = improved(min(trials, key=lambda trial: trial.cost), _MOST_STEPS)
    noise = scale * float(np.sqrt(state.noise_variance))
    return EvalResponse(gains, basis, centre, scale, state.parameters, state.root, noise)


def usual_range(scores: np.ndarray) -> tuple[float, float]:
    """A score outside this range, such as a diverged run's, is too extreme to set the scale."""
    low, high = np.quantile(scores, 0.1, method="higher"), np.quantile(scores, 0.9, method="lower")
    return (low - 3 * (high - low), high + 3 * (high - low)) if high > low else (-np.inf, np.inf)


def _raw_features(shares: np.ndarray, centres: np.ndarray, width: float, whitening: np.ndarray) -> np.ndarray:
    roots = np.sqrt(shares)
    return np.hstack([shares, roots, np.exp(-cdist(roots, centres, "sqeuclidean") / width) @ whitening])


def _smooth_basis(shares: np.ndarray) -> SmoothBasis:
    """The bumps are Nyström's features of a Gaussian kernel, so the cost is linear in the number of runs."""
    centres = np.sqrt(stream("mixture", "bumps").permutation(np.unique(shares, axis=0))[:_MOST_BUMPS])
    width = 2 * float(pdist(centres, "sqeuclidean").mean())
    values, vectors = np.linalg.eigh(np.exp(-cdist(centres, centres, "sqeuclidean") / width))
    whitening = vectors[:, values > 1e-8] / np.sqrt(values[values > 1e-8])
    raw = _raw_features(shares, centres, width, whitening)
    groups = np.repeat([0, 1, 2], [shares.shape[1], shares.shape[1], whitening.shape[1]])
    scale = np.sqrt(np.bincount(groups, raw.var(axis=0)))[groups]
    return SmoothBasis(centres, width, whitening, groups, raw.mean(axis=0), scale)


def _model(shares: np.ndarray, features: np.ndarray, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standardised score of each mix, and its derivatives by the parameters."""
    (slope, power, log_exponent), log_weights, linear = np.split(parameters, [3, 3 + shares.shape[1]])
    exponent = np.exp(log_exponent)
    doses = shares**exponent * np.exp(log_weights)
    total = 1 + doses.sum(axis=1)
    curve = special.boxcox(total, power)
    by_power = (special.boxcox(total, power + 1e-5) - curve) / 1e-5
    by_total = slope * total ** (power - 1)
    by_exponent = by_total * exponent * special.xlogy(doses, shares).sum(axis=1)
    columns = [
        curve,
        slope * by_power,
        by_exponent,
        by_total[:, None] * doses,
        np.ones(len(shares)),
        features,
    ]
    return slope * curve + linear[0] + features @ linear[1:], np.column_stack(columns)


def _start(shares: np.ndarray, features: np.ndarray, scores: np.ndarray, sign: int) -> _State:
    """Starts with large weights for the sources that go with the score."""
    runs, sources = shares.shape
    roots = np.sqrt(shares)
    correlations = scores @ (roots - roots.mean(axis=0)) / runs / (roots.std(axis=0) + 1e-9)
    log_weights = np.maximum(4 * sign * correlations, -1)
    parameters = np.concatenate([_SHAPE_MEAN, log_weights, np.zeros(1 + features.shape[1])])
    curve = _model(shares, features, parameters)[1][:, 0]
    parameters[0] = sign / max(curve.std(), 0.5)
    parameters[3 + sources] = -parameters[0] * curve.mean()
    weight_variances, group_variances = np.full(sources, _LOG_WEIGHT_SD**2), np.full(3, _SMOOTH_VARIANCE)
    return _State(parameters, weight_variances, group_variances, 0.1, np.ones(runs), np.empty(0))


def _step(
    state: _State,
    shares: np.ndarray,
    features: np.ndarray,
    groups: np.ndarray,
    scores: np.ndarray,
    robust: bool,
) -> _State:
    runs, sources = shares.shape
    weights, smooth = slice(3, 3 + sources), slice(4 + sources, None)
    prior_mean = np.pad(_SHAPE_MEAN, (0, len(state.parameters) - 3))
    prior = np.concatenate([_SHAPE_SD**2, state.weight_variances, [100], state.group_variances[groups]])
    precisions = state.run_weights / state.noise_variance

    def misfit(parameters: np.ndarray, value: np.ndarray) -> float:
        return precisions @ (scores - value) ** 2 + ((parameters - prior_mean) ** 2 / prior).sum()

    parameters = state.parameters
    value, jacobian = _model(shares, features, parameters)
    weighted = jacobian * np.sqrt(precisions)[:, None]
    factor = linalg.cholesky(weighted.T @ weighted + np.diag(1 / prior), check_finite=False)
    root, _ = linalg.lapack.dtrtri(factor)
    gradient = jacobian.T @ (precisions * (scores - value)) - (parameters - prior_mean) / prior
    move = root @ (gradient @ root)
    # The law is far from linear in its parameters, so a long move is cut, and then halved until it helps.
    move /= max(1, np.abs(move[weights]).max() / 2, np.abs(move[1:3]).max() / 0.5)
    for length in 0.5 ** np.arange(8):
        moved = parameters + length * move
        moved_value = _model(shares, features, moved)[0]
        if misfit(moved, moved_value) < misfit(parameters, value):
            parameters, value = moved, moved_value
            break

    tails = _TAIL_DF * (state.run_weights - np.log(state.run_weights)).sum()
    volumes = 2 * np.log(np.diag(factor)).sum() + np.log(prior).sum() - np.log(precisions).sum()
    variances = (root**2).sum(axis=1)
    determined = 1 - variances / prior  # how far the runs, and not the prior, set each parameter
    squares = (scores - value) ** 2
    noise_variance = (state.run_weights @ squares + 1e-3) / (max(runs - determined.sum(), 0) + 0.1)
    surprises = (squares + ((jacobian @ root) ** 2).sum(axis=1)) / noise_variance
    weight_squares = parameters[weights] ** 2 + variances[weights]
    group_squares = np.bincount(groups, parameters[smooth] ** 2)
    return _State(
        parameters,
        weight_variances=(_TAIL_DF * _LOG_WEIGHT_SD**2 + weight_squares) / (_TAIL_DF + 1),
        group_variances=(group_squares + _SMOOTH_VARIANCE) / (np.bincount(groups, determined[smooth]) + 1),
        noise_variance=noise_variance,
        run_weights=(_TAIL_DF + 1) / (_TAIL_DF + surprises) if robust else state.run_weights,
        root=root,
        cost=misfit(parameters, value) + volumes + tails,
    )
