"""How lm-eval prompted each run, and which arms were therefore measured alike."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from forklab.report.importers.imported import UnlikePrompts

Run = tuple[str, int, str]  # arm, seed, stage
_SHOTS = "the number of few-shot examples"


@dataclass(frozen=True)
class Setup:
    """One task of one run."""

    settings: dict[str, str]  # Only those that its logs record, by their name in a message.
    prompts: dict[str, int]  # A hash for each document.


def settings_of(task: str, summary: Mapping[str, Any], sample_arguments: Any) -> dict[str, str]:
    """From lm-eval's results file, and from the request that it logged with a sample."""
    found = {
        "the chat template": [
            summary[key] for key in ("chat_template_sha", "chat_template") if key in summary
        ],
        "the system instruction": [summary[key] for key in ("system_instruction",) if key in summary],
    }
    for label, key in ((_SHOTS, "n-shot"), ("the task's version", "versions")):
        found[label] = [str(summary[key][task] or 0)] if task in summary.get(key, {}) else []
    generation = list(_generation_settings(task, summary, sample_arguments))
    # Each run may sample with its own seed.
    found["the generation settings"] = [
        {key: value for key, value in each.items() if key != "seed"} if isinstance(each, dict) else each
        for each in generation
    ]
    return {label: json.dumps(values[0], sort_keys=True) for label, values in found.items() if values}


def _generation_settings(task: str, summary: Mapping[str, Any], arguments: Any) -> Iterator[Any]:
    """The most direct record first."""
    request = arguments.get("gen_args_0") if isinstance(arguments, dict) else None
    if isinstance(request, dict) and isinstance(request.get("arg_1"), dict):
        yield request["arg_1"]
    if task in summary.get("configs", {}):
        yield summary["configs"][task].get("generation_kwargs")
    if "gen_kwargs" in summary.get("config", {}):
        yield summary["config"]["gen_kwargs"] or None


def unlike_prompts(tasks: Sequence[Mapping[Run, Setup]], stages: Sequence[str]) -> UnlikePrompts:
    """For the tasks of one eval. Arms are compared stage by stage, so a base may lack the chat template."""
    by_arm: dict[str, dict[tuple[int, str], dict[int, Setup]]] = {}
    for number, setups in enumerate(tasks):
        for (arm, seed, stage), setup in setups.items():
            if stage in stages or not stages:
                by_arm.setdefault(arm, {}).setdefault((number, stage), {})[seed] = setup
    causes = {
        (first, second): [
            cause
            for place, runs in by_arm[first].items()
            if place in by_arm[second]
            for cause in _differences(runs, by_arm[second][place])
        ]
        for first, second in combinations(by_arm, 2)
    }
    groups: list[list[str]] = []
    for arm in by_arm:
        if group := next((g for g in groups if not any(causes[other, arm] for other in g)), None):
            group.append(arm)
        else:
            groups.append([arm])
    if len(groups) < 2:
        return UnlikePrompts()
    named = dict.fromkeys(cause for found in causes.values() for cause in found)
    return UnlikePrompts(tuple(map(tuple, groups)), tuple(named))


def _differences(first: Mapping[int, Setup], second: Mapping[int, Setup]) -> list[str]:
    """What differs between two arms' runs of one task at one stage."""
    causes = []
    for label in dict.fromkeys(label for setup in first.values() for label in setup.settings):
        own, other = (
            {s.settings[label] for s in arm.values() if label in s.settings} for arm in (first, second)
        )
        if other and own != other:
            causes.append(label)
    return causes or (["the text of their prompts"] if _prompts_differ(first, second) else [])


def _prompts_differ(first: Mapping[int, Setup], second: Mapping[int, Setup]) -> bool:
    def unlike(one: Setup, other: Setup) -> bool:
        return any(other.prompts.get(item, digest) != digest for item, digest in one.prompts.items())

    arms = [list(first.values()), list(second.values())]
    if not all(any(unlike(runs[0], run) for run in runs) for runs in arms):
        return any(unlike(arms[0][0], run) for run in arms[1]) or any(
            unlike(arms[1][0], run) for run in arms[0]
        )
    # Every run draws its own few-shot examples. That is noise if both arms are known to draw as many.
    if all(json.loads(run.settings.get(_SHOTS, '"0"')) != "0" for runs in arms for run in runs):
        return False
    return any(unlike(first[seed], second[seed]) for seed in first.keys() & second.keys())
