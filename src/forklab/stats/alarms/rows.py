"""Alarms about how the training rows were read."""

from collections.abc import Iterator

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.lineage import distinct_trainings
from forklab.study.sources import SMALL_HEAD
from forklab.wording import some


def heads_only(evidence: Evidence) -> Iterator[Alarm]:
    found = {
        f"{run.stage} read about the first {100 * source.head_share:.2g}% of {source.name}": None
        for run, training in distinct_trainings(evidence.design)
        for source in training.sources
        if source.head_share is not None and source.head_share <= SMALL_HEAD
    }
    if found:
        yield Alarm(
            "head_only",
            f"Only the head of a much larger source was read: {some(found, 3, '; ')}.",
            "A corpus is often sorted by date or origin, so its head may be unlike the rest, and all seeds "
            "share it. Unless it is stored shuffled, set `sample: per_seed` on the source.",
        )
