"""The alarm for an estimate that rests on one seed."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import special

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.interval import Interval
from forklab.wording import amount, some

# The most that normal noise may raise the alarm for one estimate, and for a whole study.
ROW_ALPHA, STUDY_ALPHA = 0.02, 0.05


def outlying_seeds(evidence: Evidence) -> Iterator[Alarm]:
    rows = [row for row in evidence.contrasts if row.headline and row.seeds > 2]
    found = []
    for row in rows:
        alpha = min(ROW_ALPHA, STUDY_ALPHA / len(rows))
        if row.interval and (at := carrying_seed(row.interval, alpha)) is not None:
            seed, value = list(row.per_seed.items())[at]
            rest = float(np.mean([mean for other, mean in row.per_seed.items() if other != seed]))
            whole, alone, others = (amount(x, row.rate, signed=True) for x in (row.estimate, value, rest))
            found.append(
                f"'{row.name}' of {row.arm} on {row.eval} is {whole}, but seed {seed} gives {alone} "
                f"and the other {row.seeds - 1} average {others}"
            )
    if found:
        yield Alarm(
            "outlying_seed",
            f"One seed carries an estimate: {some(found, 3, '; ')}.",
            "Look for a fault in that seed's runs. If there is none, keep it and add seeds: such runs are "
            "part of the effect, and the interval is unreliable until several have been seen.",
        )


def carrying_seed(interval: Interval, alpha: float) -> int | None:
    """The place of a seed that fails Grubbs's test, and without which the estimate moves by half or more."""
    means = np.array(interval.seed_means)
    at = int(np.abs(means - means.mean()).argmax())
    rest = np.delete(means, at)
    shift = abs(means.mean() - rest.mean())
    if shift == 0 or shift < abs(means.mean()) / 2:
        return None
    # Counts of flipped items tie by luck, so the other seeds are taken to vary by the residual at least.
    residual = sum(part.residual_ms / part.items for part in interval.strata) / len(interval.strata) ** 2
    spread = math.sqrt(max(rest.var(ddof=1), residual) * (1 + 1 / len(rest)))
    critical = special.stdtrit(len(rest) - 1, 1 - alpha / (2 * len(means)))
    return at if abs(means[at] - rest.mean()) > critical * spread else None
