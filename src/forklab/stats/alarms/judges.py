"""Alarms about judges of pairs, and about rewards that a judge did not give."""

from collections.abc import Iterator
from statistics import fmean

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.replies import Preferences, preferences
from forklab.wording import percent, some

MUCH_BIAS = 0.25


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
