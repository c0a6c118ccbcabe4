"""Alarms about how the training rows were read."""

from collections.abc import Iterator

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.lineage import distinct_trainings
from forklab.stats.wording import some


def uncorrected_streams(evidence: Evidence) -> Iterator[Alarm]:
    """Planning cannot read a stream, so its key does not say whether a correction touches its rows."""
    found = dict.fromkeys(
        f"{source.name} in {run.stage}"
        for run, training in distinct_trainings(evidence.design)
        for source in training.sources
        if source.streamed and not source.corrected
    )
    if found:
        yield Alarm(
            "uncorrected_stream",
            f"Streamed data was tokenized by version 0.1.0: {some(found)}.",
            "That version ignored reasoning, tools and flags in rows, and read text that spells a special "
            "token as that token. If the data has any of these, run the study in a new store.",
        )
