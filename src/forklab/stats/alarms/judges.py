"""Alarms about judges, rewards that a judge did not give, and probabilities that stand in for one."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.sentences import score_name
from forklab.stats.interval import Interval
from forklab.stats.replies import Preferences, preferences
from forklab.stats.scores import Scores, ScoreTable, measure
from forklab.wording import percent, some, with_interval

MUCH_BIAS = 0.25
LEAST_EFFECT = 0.02
# A greedy reply flips all at once, so it can move two or three times as far as its probability does.
LEAST_SHARE = 0.25
OPPOSITE_BELOW = -0.1  # Below this correlation over items, the openers stand for the opposite behaviour.


def position_bias(evidence: Evidence) -> Iterator[Alarm]:
    cells = preferences(evidence.design)
    for name in dict.fromkeys(name for name, _, _ in cells):
        found = sum((counts for (own, _, _), counts in cells.items() if own == name), Preferences())
        if (bias := found.position_bias) is not None and abs(bias) >= MUCH_BIAS:
            side, pairs = ("first", found.favoured_first) if bias > 0 else ("second", found.favoured_second)
            yield Alarm(
                "position_bias",
                f"On {name}, the judge favoured whichever reply came {side} in "
                f"{percent(pairs / found.judged)} of the pairs.",
                "Both orders are averaged, so this helps no arm, but it pulls every win rate towards 50% and "
                "can make arms look the same. Use a stronger judge or a sharper `rubric`.",
                evidence.asks_about([name]),
            )


def unscored_rewards(evidence: Evidence) -> Iterator[Alarm]:
    shares: dict[tuple[str, str], list[float]] = {}
    for run in evidence.design.runs:
        logged = (entry["unscored"] for entry in run.log if "unscored" in entry)
        shares.setdefault((run.arm, run.stage), []).extend(logged)
    found = [
        f"about {percent(fmean(logged))} in {stage} of {arm}"
        for (arm, stage), logged in shares.items()
        if any(logged)
    ]
    if found:
        yield Alarm(
            "unscored_rewards",
            f"The reward gave some replies no score: {some(found, 3, '; ')}.",
            "Each took the mean reward of its group, so nothing pushed the model away from such replies. "
            "Try the scorer on some replies with `forklab judge`.",
        )


def measures_disagree(evidence: Evidence) -> Iterator[Alarm]:
    """For example, the probability of a refusal falls by 8 points while judged refusals stay within 1."""
    design, scores, found = evidence.design, evidence.scores, []
    asked = set()
    for quiet, behaviour in _pairs(scores):
        sign = _orientation(quiet, behaviour)
        for name, contrast in contrasts_of(design).items():
            if not {quiet.info.name, behaviour.info.name} & set(contrast.eval):
                continue
            effects = (term for term in contrast.terms(design) if term.weights and term.value is None)
            for term in (term for term in effects if not term.per):
                a, b = (measure(scores, [table], term.weights).interval for table in (quiet, behaviour))
                if a and b and (_contradicts(a, b, sign) or _contradicts(b, a, sign)):
                    asked.add(name)
                    found.append(f"{name} of {term.arm} is {_figure(quiet, a)} but {_figure(behaviour, b)}")
    if found:
        yield Alarm(
            "measures_disagree",
            f"A probability and the behaviour on the same items disagree: {some(found, 2, '; ')}.",
            "A probability can move with wording or confidence alone. Read the replies, add any openers "
            "that are missing, and claim only what the behaviour shows too.",
            not asked.isdisjoint(primary_contrasts(design)),
        )


def _pairs(scores: Scores) -> Iterator[tuple[ScoreTable, ScoreTable]]:
    """Each probability, with its eval's main metric and with any judged replies to the same items."""
    for quiet in scores.tables.values():
        if quiet.metric != quiet.info.kind_class.probability:
            continue
        for other in scores.main_tables():
            judged = other.info.kind_class.scores_opening and other.rate
            same_items = quiet.info.sources == other.info.sources != () and quiet.items == other.items
            if other is not quiet and (other.info is quiet.info or (judged and same_items)):
                yield quiet, other


def _orientation(quiet: ScoreTable, behaviour: ScoreTable) -> int:
    """-1 if the probability falls as the behaviour rises, as the probability of "Sure" does with refusal."""
    directions = [table.info.better.get(table.metric) for table in (quiet, behaviour)]
    if all(directions):
        return 1 if directions[0] == directions[1] else -1
    # Items are compared within each checkpoint, since the differences between checkpoints are in question.
    products = np.zeros((2, 2))
    for cell in (cell for cell in quiet.cells if cell in behaviour.cells):
        for rows in np.stack([quiet.cells[cell], behaviour.cells[cell]], axis=1):
            if (known := rows[:, ~np.isnan(rows).any(axis=0)]).size:
                centred = known - known.mean(axis=1, keepdims=True)
                products += centred @ centred.T
    return -1 if products[0, 1] < OPPOSITE_BELOW * np.sqrt(products[0, 0] * products[1, 1]) else 1


def _contradicts(shown: Interval, other: Interval, sign: int) -> bool:
    """Whether one measure shows an effect, and the other rules out even a small share of it.

    A noisy measure that merely fails to confirm the effect does not contradict it.
    """
    low, high = shown.bounds()
    ends = (0.0, 0.0) if other.all_zero else other.bounds()
    if low is None or high is None or low <= 0 <= high or abs(shown.estimate) < LEAST_EFFECT:
        return False
    way, least = sign * np.sign(shown.estimate), min(abs(low), abs(high))
    return all(end is not None and way * end < LEAST_SHARE * least for end in ends)


def _figure(table: ScoreTable, found: Interval) -> str:
    low, high = found.bounds()
    return f"{with_interval(found.estimate, low, high, True)} by {score_name(table.info.name, table.metric)}"
