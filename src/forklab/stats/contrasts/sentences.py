"""The parts of the sentences that state a contrast's result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forklab.stats.records import OVERALL
from forklab.stats.verdicts import ContrastResult
from forklab.study.contrasts import parse_point
from forklab.wording import with_interval


@dataclass(frozen=True)
class Statement:
    text: str
    details: tuple[str, ...] = ()
    topic: str = ""  # the contrast's name
    verdict: str = ""
    provisional: bool = False
    outcome: str = ""  # `better` or `worse`, where that is known.


def subject(row: ContrastResult) -> str:
    """What was measured: `refusal on advbench`."""
    if row.eval == OVERALL:
        return "the overall score" if row.metric in ("mean", "value") else f"overall {row.metric}"
    return score_name(row.eval, row.metric)


def score_name(name: str, metric: str) -> str:
    if metric in (*re.split(r"[-_]", name), name, "value"):
        return name
    # In a sentence, `p` would read as a p value.
    return f"the probability of {name}" if metric == "p" else f"{metric} on {name}"


def estimate_text(row: ContrastResult) -> str:
    return with_interval(row.estimate, row.low, row.high, row.rate, row.per)


def effect_name(arm: str, against: str | None, stages: Sequence[str], what: str) -> str:
    if against is None:
        return f"the erosion of {what} in {arm}" if len(stages) == 2 else f"{what} in {arm} {when(stages)}"
    if len(stages) == 2:
        return f"the protection that {arm} gives to {what} {when(stages)}"
    return f"the difference between {arm} and {against} in {what} {when(stages)}"


def measure_name(stages: Sequence[str], against: str | None) -> str:
    if len(stages) == 2:
        return "protection" if against else "erosion"
    return "difference" if against else "score"


def when(stages: Sequence[str]) -> str:
    if len(stages) == 2:
        return f"from {point_name(stages[0])} to {point_name(stages[1])}"
    point, name = parse_point(stages[0]), point_name(stages[0])
    if point.last or point.progress:
        return f"{'over' if point.last else 'at'} {name}"
    return "before any training here" if name == "base" else f"after {name}"


def point_name(name: str) -> str:
    point = parse_point(name)
    if point.last:
        return f"the last {point.last} checkpoints of {point.stage}" if point.last > 1 else point.stage
    if point.progress:
        level = f"equal {point.progress}" if point.level is None else f"{point.progress} = {point.level:g}"
        return f"{level} in {point.stage}"
    return name if point.step is None else f"step {point.step} of {point.stage}"


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]
