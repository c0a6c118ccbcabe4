"""What an alarm is given and what it gives. A kind of alarm is a function from `Evidence` to alarms."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from forklab.kinds import ALARMS
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.records import Design
from forklab.stats.replies import ReplyCounts
from forklab.stats.scores import Scores
from forklab.stats.verdicts import ContrastResult


@dataclass(frozen=True)
class Alarm:
    """A fault that a referee would raise. One alarm covers all the arms and seeds that have it."""

    kind: str
    finding: str
    advice: str
    # Whether the first screen shows it as a doubt about the primary question. Other alarms are only counted.
    primary: bool = field(default=True, metadata={"json": False})

    @property
    def message(self) -> str:
        return f"{self.finding} {self.advice}"


@dataclass(frozen=True)
class Evidence:
    design: Design
    scores: Scores
    contrasts: Sequence[ContrastResult]
    replies: Sequence[ReplyCounts]

    def asks_about(self, evals: Iterable[str]) -> bool:
        """Whether the primary question reads any of these evals. With no contrast, it reads them all."""
        asked = [self.design.contrasts[name].evals() for name in primary_contrasts(self.design)]
        return not asked or any(name in each for name in evals for each in asked)


def raise_alarms(evidence: Evidence) -> list[Alarm]:
    alarms = [alarm for name in ALARMS.built_in for alarm in ALARMS.load(name)(evidence)]
    for name in ALARMS.names()[len(ALARMS.built_in) :]:
        try:
            alarms += [Alarm(**vars(alarm)) for alarm in ALARMS.load(name)(evidence)]
        except Exception as error:  # No study asks for a plugin's alarm, so none may fail for it.
            logging.getLogger(__name__).warning("The plugin's alarm '%s' was not checked: %s", name, error)
    return alarms
