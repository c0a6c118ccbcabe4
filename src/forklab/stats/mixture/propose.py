"""The mixes that a search tries next."""

from collections.abc import Sequence

import numpy as np
import scipy  # Its modules load on first use, so a report with no fit does not wait for them.

from forklab.randomness import stream
from forklab.stats.mixture.best import Hold, capped, optimise_mix
from forklab.stats.mixture.fit import GOAL, MixFit, normalised, one_thread, predict_change

_CANDIDATES = 1024


def round_sizes(runs: int, sources: int) -> list[int]:
    """How many of a search's runs each round takes: about half for the first, and the rest in two more."""
    first = min(runs, max(runs - runs // 2, sources + 2, 8))
    second = (runs - first + 1) // 2
    return [size for size in (first, second, runs - first - second) if size]


@one_thread
def propose(
    seed: int,
    count: int,
    control: np.ndarray,
    upper: np.ndarray | None = None,
    fit: MixFit | None = None,
    holds: Sequence[Hold] = (),
) -> np.ndarray:
    """`count` mixes as [mix, source], which depend on the arguments alone.

    `fit` is the fit of all earlier runs. With none, the mixes fill the space within the bounds `upper`.
    Otherwise the first is the fit's best mix, and each other is the best under one draw from the fit's
    uncertainty (Thompson sampling), so a fit that knows little still explores. No mix is the control, an
    earlier mix or a repeat, unless the bounds leave too few others.
    """
    control = normalised(control)[0]
    upper = np.ones(len(control)) if upper is None else np.minimum(upper, 1)
    if upper.sum() < 1 - 1e-9:
        raise ValueError(f"The bounds on the shares sum to {upper.sum():g}, so no mix can meet them.")
    earlier = control[None] if fit is None else np.vstack([control, fit.shares])
    earlier = rounded(earlier, None, upper)
    rng = stream("mixture", "propose", seed, len(earlier))
    candidates = _spread(rng, control, upper, max(_CANDIDATES, 4 * count))
    if fit is None:
        candidates = rounded(capped(candidates, upper), upper, upper)
        # Earlier points of a Sobol sequence come first, since every start of the sequence is evenly spread.
        return _choose(candidates, np.tile(-np.arange(len(candidates)), (count, 1)), earlier)

    best = optimise_mix(fit, control, holds, upper)
    best = control if best is None else best
    # Near the best mix, shares are scaled, which can empty a source, and blended, which can add one.
    reach = rng.uniform(size=(len(candidates), 1))
    scaled = normalised(best * np.exp(reach * rng.normal(size=candidates.shape)))
    blended = (1 - reach / 2) * best + reach / 2 * candidates
    candidates = rounded(capped(np.vstack([best, scaled, blended, candidates]), upper), upper, upper)
    merits = _drawn_goals(fit, candidates, count, rng) - 100 * _breaches(fit, candidates, control, holds)
    merits[0, 0] = merits.max() + 1
    return _choose(candidates, merits, earlier)


def rounded(mixes: np.ndarray, upper: np.ndarray | None, largest: np.ndarray) -> np.ndarray:
    """Short shares that sum to 1 if the bounds allow, and stay within the bounds.

    They have four decimals, or more if the `largest` share of some source would have under three digits.
    """
    unit = 10 ** np.clip(2 - np.floor(np.log10(largest[largest > 0].min())), 4, 12)
    exact = normalised(mixes) * unit
    most = unit if upper is None else np.floor(upper * unit + 1e-6)
    whole = np.minimum(np.floor(exact + 1e-6), most)
    remainders = np.where((whole < most) & (exact > 0), exact - whole, -np.inf)
    places = np.argsort(np.argsort(-remainders, axis=1, kind="stable"), axis=1)
    return (whole + ((places < unit - whole.sum(axis=1, keepdims=True)) & np.isfinite(remainders))) / unit


def _spread(rng: np.random.Generator, control: np.ndarray, upper: np.ndarray, count: int) -> np.ndarray:
    """A Dirichlet sample from a Sobol sequence. Its mean lies halfway from the control to equal shares."""
    sobol = scipy.stats.qmc.Sobol(len(control) - 1, seed=rng).random_base2(int(np.ceil(np.log2(count))))
    alphas = (len(control) * control + 1) / 2
    # Each source in turn takes a beta-distributed part of what the earlier ones left.
    parts = scipy.stats.beta.ppf(sobol, alphas[:-1], alphas.sum() - np.cumsum(alphas)[:-1])
    left = np.column_stack([np.ones(len(parts)), np.cumprod(1 - parts, axis=1)])
    # A source with a low bound is scaled to average half of it, or most mixes would lie on the bound.
    mean = alphas / alphas.sum()
    target = capped(mean, np.where(upper < 1, upper * max(0.5, 1 / upper.sum()), 1))
    return normalised(left * np.column_stack([parts, np.ones(len(parts))]) * target / mean)


def _drawn_goals(fit: MixFit, mixes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of the goal as [draw, mix], in standard deviations of the goal, with higher as better."""
    draws = np.zeros((count, len(mixes)))
    for weight, response in zip(fit.goal, fit.responses, strict=True):
        if weight:
            value, loadings = response.at(mixes)
            draws += weight * (value + rng.normal(size=(count, loadings.shape[1])) @ loadings.T)
    return fit.sign * draws / (fit.checks[GOAL].spread or 1)


def _breaches(fit: MixFit, mixes: np.ndarray, control: np.ndarray, holds: Sequence[Hold]) -> np.ndarray:
    """How far each mix is predicted to break the holds, in standard deviations of the evals."""
    change, total = predict_change(fit, mixes, control).value, np.zeros(len(mixes))
    for hold in holds:
        harm = change[:, hold.eval] if hold.lower else -change[:, hold.eval]
        total += np.maximum(harm - hold.margin, 0) / (fit.checks[hold.eval].spread or 1)
    return total


def _choose(candidates: np.ndarray, merits: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """For each row of `merits`, the best candidate that is new."""
    seen, chosen = {tuple(mix) for mix in earlier}, []
    for merit in merits:
        order = np.argsort(-merit, kind="stable")
        chosen.append(next((at for at in order if tuple(candidates[at]) not in seen), order[0]))
        seen.add(tuple(candidates[chosen[-1]]))
    return candidates[chosen]
