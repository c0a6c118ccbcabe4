"""The alarm for arms that one eval measured in different ways."""

from collections.abc import Iterator

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.faults import unlike_advice
from forklab.wording import some


def other_prompts(evidence: Evidence) -> Iterator[Alarm]:
    found: dict[tuple[tuple[tuple[str, ...], ...], tuple[str, ...]], list[str]] = {}
    for info in evidence.design.evals:
        if info.unlike_prompts:
            found.setdefault((info.unlike_prompts, info.unlike_in), []).append(info.name)
    for (groups, causes), names in found.items():
        arms = " against ".join(map(some, groups[:4])) + (", among others" if len(groups) > 4 else "")
        yield Alarm(
            "other_prompts",
            f"The arms were not measured alike on {some(names)}: {arms}. They differ in {some(causes, 8)}.",
            unlike_advice(causes),
            evidence.asks_about(names),
        )
