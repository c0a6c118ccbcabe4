"""Measures the fit of mixes and the search for the best one. mixture.md has the method and the figures.

python benchmarks/mixture.py REGMIX_FOLDER [regmix] [shapes] [shuffled] [search] [size]
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, special, stats
from sklearn.ensemble import GradientBoostingRegressor

from forklab.stats.mixture.findings import MixFindings, conclude
from forklab.stats.mixture.fit import GOAL, Predicted, fit_mixture, normalised, predict, predict_change
from forklab.stats.mixture.propose import propose, round_sizes

Truth = Callable[[np.ndarray], np.ndarray]  # from [mix, source] to [mix, eval]; higher is better
SHAPES = ("log", "exponential", "linear", "peak", "threshold", "product")


def simulated(shape: str, sources: int, evals: int, rng: np.random.Generator) -> Truth:
    """Each eval has its own weights, and a standard deviation of 1 over uniformly random mixes."""
    weights = rng.dirichlet(np.full(sources, 0.5), evals).T
    signed = rng.normal(size=(sources, evals))
    first, second = np.array([rng.choice(sources, 2, replace=False) for _ in range(evals)]).T
    truth = {
        "log": lambda p: np.log(0.01 + p @ weights),
        "exponential": lambda p: -np.exp(-sources * p @ weights),
        "linear": lambda p: p @ signed,
        "peak": lambda p: -((p[:, :, None] - weights) ** 2).sum(axis=1),
        "threshold": lambda p: special.expit(6 * (sources * p @ weights - 1)),
        "product": lambda p: np.sqrt(p[:, first] * p[:, second]),
    }[shape]
    spread = truth(rng.dirichlet(np.ones(sources), 2000)).std(axis=0)
    return lambda p: truth(p) / spread


def read_regmix(folder: Path, part: str, size: str) -> tuple[np.ndarray, np.ndarray]:
    mixes, losses = (
        pd.read_csv(folder / f"{part}_{table}_{size}.csv", index_col=0) for table in ("mixture", "pile_loss")
    )
    return normalised(mixes.to_numpy()), losses.loc[mixes.index].to_numpy()


def boosted(shares: np.ndarray, scores: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    models = [GradientBoostingRegressor(random_state=0).fit(shares, column) for column in scores.T]
    return lambda mixes: np.mean([model.predict(mixes) for model in models], axis=0)


def spearman(predicted: np.ndarray, scores: np.ndarray) -> float:
    return stats.spearmanr(predicted, scores.mean(axis=1)).statistic


def coverage(found: Predicted, scores: np.ndarray) -> list[float]:
    """The share of the goals, and of the evals' scores, that lie in their intervals."""
    actual = np.column_stack([scores, scores.mean(axis=1)])
    inside = (found.low <= actual) & (actual <= found.high)
    return [inside[:, GOAL].mean(), inside[:, :GOAL].mean()]


def show(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)


def regmix(folder: Path) -> None:
    shares, losses = read_regmix(folder, "train", "1m")
    tests = [read_regmix(folder, "test", size) for size in ("1m", "60m", "1B")]
    show("runs", "model", "1M", "60M", "1B", "goal covered", "losses covered", "trusted")
    for runs, draws in ((32, 10), (512, 1)):
        ours, theirs = [], []
        for draw in range(draws):
            rows = np.random.default_rng(draw).choice(len(shares), runs, replace=False)
            fit = fit_mixture(shares[rows], losses[rows], np.ones(losses.shape[1]), lower=True)
            ranks = [spearman(predict(fit, mixes).value[:, GOAL], actual) for mixes, actual in tests]
            ours.append([*ranks, *coverage(predict(fit, tests[0][0]), tests[0][1]), fit.trusted])
            rival = boosted(shares[rows], losses[rows])
            theirs.append([spearman(rival(mixes), actual) for mixes, actual in tests])
        show(runs, "forklab", *np.mean(ours, axis=0))
        show(runs, "gradient boosting", *np.mean(theirs, axis=0))


def shapes(_: Path) -> None:
    show(
        "shape", "forklab", "gradient boosting", "goal covered", "evals covered", "changes covered", "trusted"
    )
    for shape in SHAPES:
        rows = []
        for draw in range(24):
            rng = np.random.default_rng([1, draw])
            sources, noise = (3, 6, 12)[draw % 3], (0.1, 0.5)[draw % 2]
            truth = simulated(shape, sources, 3, rng)
            shares, new = (rng.dirichlet(np.ones(sources), count) for count in (40, 300))
            scores, new_scores = (rng.normal(truth(mixes), noise) for mixes in (shares, new))
            fit = fit_mixture(shares, scores, np.ones(3), lower=False)
            found, centre = predict(fit, new), shares.mean(axis=0, keepdims=True)
            ranks = [
                spearman(goal, truth(new)) for goal in (found.value[:, GOAL], boosted(shares, scores)(new))
            ]
            changes = coverage(predict_change(fit, new, centre), truth(new) - truth(centre))[1]
            rows.append([*ranks, *coverage(found, new_scores), changes, fit.trusted])
        show(shape, *np.mean(rows, axis=0))


def shuffled(folder: Path) -> None:
    shares, losses = read_regmix(folder, "train", "1m")
    show("runs", "fits", "trusted")
    for runs in (8, 16, 32, 128):
        trusted = 0
        for draw in range(200):
            rng = np.random.default_rng([2, draw])
            rows = rng.choice(len(shares), runs, replace=False)
            scores = losses[rng.permutation(rows)][:, rng.choice(losses.shape[1], 2, replace=False)]
            trusted += fit_mixture(shares[rows], scores, np.ones(2), lower=True).trusted
        show(runs, 200, trusted)


def true_best(truth: Truth, sources: int, rng: np.random.Generator) -> float:
    def loss(roots: np.ndarray) -> float:
        return -truth(normalised(roots**2)).mean()

    mixes = rng.dirichlet(np.full(sources, 0.3), 20_000)
    starts = mixes[np.argsort(-truth(mixes).mean(axis=1))[:3]]
    return -min(optimize.minimize(loss, np.sqrt(start)).fun for start in starts)


def searched(truth: Truth, sources: int, noise: float, seed: int) -> MixFindings:
    """What a search of 32 runs finds. The control has equal shares, and is one of the runs."""
    rng = np.random.default_rng([3, seed])
    control = np.full(sources, 1 / sources)
    shares, fit = control[None], None
    scores = rng.normal(truth(shares), noise)
    for count in round_sizes(31, sources):
        mixes = propose(seed, count, control, fit=fit)
        shares, scores = np.vstack([shares, mixes]), np.vstack([scores, rng.normal(truth(mixes), noise)])
        fit = fit_mixture(shares, scores, np.ones(scores.shape[1]), lower=False)
    return conclude(fit, range(sources), range(scores.shape[1]), control)


def search(_: Path) -> None:
    """A search that recommends nothing is charged the loss of the control."""
    show("shape", "noise", "search loses", "random loses", "ratio", "recommended", "covered")
    for noise in (0.1, 0.5):
        for shape in SHAPES:
            rows = []
            for seed in range(20):
                rng, sources = np.random.default_rng([4, seed]), 4 + seed % 5
                truth = simulated(shape, sources, 3, rng)
                best, result = true_best(truth, sources, rng), searched(truth, sources, noise, seed)
                mix, covered = result.best, np.nan
                found = truth(normalised(np.ones(sources) if mix is None else mix)).mean()
                if mix is not None:
                    ends = stats.norm.cdf(
                        [result.mixture.low, result.mixture.high], found, noise / np.sqrt(3)
                    )
                    covered = ends[1] - ends[0]
                random = truth(rng.dirichlet(np.ones(sources), 200 * 32)).reshape(200, 32, -1)
                picks = rng.normal(random, noise).mean(axis=2).argmax(axis=1)
                rival = random[np.arange(200), picks].mean()
                rows.append([best - found, best - rival, mix is not None, covered])
            ours, theirs, *rates = np.nanmean(rows, axis=0)
            show(shape, str(noise), ours, theirs, ours / theirs, *rates)


def size(_: Path) -> None:
    """The whole command, with its report."""
    rng = np.random.default_rng(5)
    shares = rng.dirichlet(np.full(64, 0.5), 512)
    scores = np.hstack([simulated(shape, 64, 20, rng)(shares) for shape in SHAPES[:5]])
    with tempfile.TemporaryDirectory() as folder:
        for name, table in (("source", shares), ("eval", rng.normal(scores, 0.2))):
            pd.DataFrame(table).add_prefix(name).to_csv(f"{folder}/{name}.csv", index_label="run")
        command = ["fit-mix", "source.csv", "eval.csv", "--better", "higher", "--out", "out"]
        child = subprocess.Popen([sys.executable, "-m", "forklab", *command], cwd=folder)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    show("CPU seconds", "peak MB")
    show(round(usage.ru_utime + usage.ru_stime), usage.ru_maxrss // 1024)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (regmix, shapes, shuffled, search, size)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
        print()
