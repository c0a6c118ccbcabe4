"""The parts of the sentences that state a contrast's result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forklab.stats.records import OVERALL
from forklab.stats.verdicts import ENOUGH_SEEDS, ContrastResult
from forklab.study.contrasts import parse_point
from forklab.wording import amount, code, counted, number, with_interval

_LONGEST_LABEL = (
    36  # A longer label of an arm would bury the sentence, so it stands in the list of arms alone.
)


@dataclass(frozen=True)
class Statement:
    """Part of a study's answer. Names in it are marked with `wording.code`."""

    text: str  # The page starts a new line where this does.
    details: tuple[str, ...] = ()
    topic: str = ""  # the contrast's name
    verdict: str = ""
    provisional: bool = False
    outcome: str = ""  # `better` or `worse`, where that is known.
    chart: str = ""  # An opening statement that names a chart leads the first screen with that chart.
    # The first screen shows the following beside the text.
    scope: str = ""  # Whether it is about a recipe or about given checkpoints.
    withheld: tuple[str, ...] = ()  # Why there is no verdict, each as a clause.
    caveats: tuple[str, ...] = ()  # Why it is provisional, each as a clause.

    def remarks(self) -> list[str]:
        """All that follows its text, with the doubts first."""
        doubts = [f"Withheld, since {reason}." for reason in self.withheld]
        doubts += [f"But {caveat}." for caveat in self.caveats]
        return list(filter(None, [*doubts, *self.details, self.scope]))

    def in_full(self) -> str:
        return " ".join([*self.text.splitlines(), *self.remarks()])


def subject(row: ContrastResult) -> str:
    """What was measured, such as "refusal on `advbench`"."""
    return measure_words(row.eval, row.metric, row.eval_label)


def measure_words(name: str, metric: str, label: str = "") -> str:
    """A noun with no article. A label that is written as a title is quoted, so that any label fits."""
    if label:
        return label if label[0].islower() else f"“{label}”"
    if name == OVERALL:
        return "overall score" if metric in ("mean", "value", "p") else f"overall {metric}"
    if metric in (*re.split(r"[-_]", name), name, "value"):
        return code(name)
    return (
        f"{code(name)} probability"
        if metric == "p"
        else f"{metric.replace('_rate', ' rate')} on {code(name)}"
    )


def arm_words(name: str, label: str) -> str:
    return f"{code(name)} ({label})" if 0 < len(label) <= _LONGEST_LABEL else code(name)


def arm_of(row: ContrastResult) -> str:
    return arm_words(row.arm, row.arm_label)


def against_of(row: ContrastResult) -> str:
    return "the control" if row.against_control else code(row.against or "")


def few_replicates(replicates: int, seeds: int, result: str = "it") -> tuple[str, ...]:
    """The caveat of a result that has too few replicates, if it has."""
    if not 0 < replicates < ENOUGH_SEEDS:
        return ()
    count = counted(replicates, "seed" if replicates == seeds else "replicate")
    return (f"{result} rests on only {count}, and a firm verdict needs {ENOUGH_SEEDS}",)


def score_name(name: str, metric: str) -> str:
    if metric in (*re.split(r"[-_]", name), name, "value"):
        return name
    # In a sentence, `p` would read as a p value.
    return f"the probability of {name}" if metric == "p" else f"{metric} on {name}"


def estimate_text(row: ContrastResult) -> str:
    return with_interval(row.estimate, row.low, row.high, row.rate, row.per)


def size_text(row: ContrastResult) -> str:
    """The estimate and its interval with no sign, for a sentence that gives the direction in words."""
    size = amount(abs(row.estimate or 0), row.rate)
    if row.low is None or row.high is None:
        return size
    low, high = sorted(bound if (row.estimate or 0) > 0 else -bound for bound in (row.low, row.high))
    # A bound past 100 points says only that the data set none.
    most = "over 100" if row.rate and high > 1 >= abs(row.estimate or 0) else number(high, row.rate)
    return f"{size} (95% interval {number(low, row.rate)} to {most})"


def effect_name(arm: str, against: str | None, stages: Sequence[str], what: str) -> str:
    if against is None:
        return f"{'the fall of ' if len(stages) == 2 else ''}{what} in {code(arm)} {when(stages)}"
    if len(stages) == 2:
        return f"the protection that {code(arm)} gives to {what} {when(stages)}"
    return f"the difference between {code(arm)} and {code(against)} in {what} {when(stages)}"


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
    return {"base": "before any training here", "final": "at the end"}.get(stages[0], f"after {name}")


def point_name(name: str) -> str:
    point = parse_point(name)
    stage = code(point.stage)
    if point.last:
        return f"the last {point.last} checkpoints of {stage}" if point.last > 1 else stage
    if point.progress:
        level = f"equal {point.progress}" if point.level is None else f"{point.progress} = {point.level:g}"
        return f"{level} in {stage}"
    return code(name) if point.step is None else f"step {point.step} of {stage}"


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]
