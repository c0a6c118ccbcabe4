"""The alarm for settings that could not act."""

from collections.abc import Iterator

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.wording import some


def idle_settings(evidence: Evidence) -> Iterator[Alarm]:
    found: dict[tuple[str, str], list[str]] = {}
    for arm in evidence.design.arms:
        for stage in (stage for stage in arm.stages if not stage.skipped):
            for reason in stage.kind_class.idle_settings(stage.settings):
                found.setdefault((stage.name, reason), []).append(arm.name)
    for (name, reason), arms in found.items():
        advice = "Finding no difference says nothing about that setting."
        yield Alarm("idle_setting", f"In {name} of {some(arms)}, {reason}.", advice)
