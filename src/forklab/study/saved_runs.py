"""From a study's `checkpoints` to its arms, its seeds and its stage `train`."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forklab.errors import InputError, suggest
from forklab.study.base import as_base
from forklab.study.checkpoint_search import (
    PatternMatch,
    fill,
    find_folders,
    find_revisions,
    late_files,
    why_incomplete,
)
from forklab.study.checkpoints import TRAIN, CheckpointPattern, SavedRun, as_pattern
from forklab.study.document import Document, validate
from forklab.study.trainer_state import read_trainer_state
from forklab.wording import some

_USUAL_CONTROLS = ("control", "baseline")
_Runs = dict[str, dict[int, SavedRun]]  # By arm and seed.


@dataclass(frozen=True)
class FoundRuns:
    pattern: CheckpointPattern
    runs: _Runs  # Without `{arm}` the one arm is "", and without `{seed}` the one seed is 0.
    notes: tuple[str, ...]  # Sentences on what was passed over, and on runs that have not finished.

    def of_arm(self, arm: str, seeds: tuple[int, ...]) -> dict[int, SavedRun]:
        """Without `{seed}`, every seed of the later stages starts from the one run."""
        runs = self.runs[arm if self.pattern.has("arm") else ""]
        return runs if self.pattern.has("seed") else dict.fromkeys(seeds, runs[0])


def with_checkpoints(
    document: Document, folder: Path, pins: Path | None
) -> tuple[Document, FoundRuns | None]:
    """The study with the `base`, `stages`, `arms` and `seeds` that its checkpoints stand for."""
    content = document.content
    if content.get("checkpoints") is None:
        return document, None
    pattern = validate(
        CheckpointPattern,
        as_pattern(content["checkpoints"]),
        lambda place, problem: document.error(("checkpoints", *place), problem),
    )
    for key, kind, words in (
        ("stages", dict, "a mapping"),
        ("arms", dict, "a mapping"),
        ("seeds", list, "a list"),
    ):
        if not isinstance(content.get(key) or kind(), kind):
            raise document.error((key,), f"expected {words}.")
    stages, arms = content.get("stages") or {}, content.get("arms") or {}
    for arm in (arm for arm, changes in arms.items() if isinstance(changes, dict) and TRAIN in changes):
        raise document.error(
            ("arms", arm, TRAIN), "this stage is done, so no arm can change it. Remove this."
        )
    if TRAIN in stages:
        raise document.error(("stages", TRAIN), "the checkpoints are the stage of this name. Choose another.")
    if content.get("until"):
        raise document.error(("until",), "forklab cannot add seeds to runs that it did not train. Remove it.")
    try:
        found = _find_runs(
            pattern, list(map(str, arms)), list(map(str, content.get("seeds") or ())), folder, pins
        )
    except InputError as error:
        raise document.error(("checkpoints",), str(error)) from None
    train = {"kind": "checkpoints", "runs": str(pattern), "shared": not pattern.has("seed")}
    added: dict[str, Any] = {"stages": {TRAIN: train} | stages}
    base = as_base(content.get("base") or {})
    # Without a model of its own, `base` only holds settings such as `tokenizer`.
    added["base"] = {"model": str(pattern)} | base if isinstance(base, dict) else base
    if pattern.has("arm"):
        added["arms"] = {arm: _changes(arms.get(arm), runs, pattern) for arm, runs in found.runs.items()}
    if pattern.has("seed"):
        added["seeds"] = sorted({seed for runs in found.runs.values() for seed in runs})
    return replace(document, content=content | added), found


def _changes(given: Any, runs: dict[int, SavedRun], pattern: CheckpointPattern) -> Any:
    own = {TRAIN: {"runs": fill(str(pattern), arm=next(iter(runs.values())).arm)}}
    return (given or {}) | own if isinstance(given or {}, dict) else given


def _arm_name(label: str) -> str:
    """A dot, as in `lr0.01`, would split the key of a `--set`."""
    return re.sub(r"[^\w+-]|^[+-]", "_", label)


def seed_number(label: str) -> int:
    """A word's number depends on the word alone, so that a run which is added changes no other's keys."""
    return int(label or 0) if re.fullmatch("[0-9]*", label) else zlib.crc32(label.encode()) % 1_000_000


def _find_runs(
    pattern: CheckpointPattern, arms: list[str], seeds: list[str], folder: Path, pins: Path | None
) -> FoundRuns:
    arms = list(pattern.arms or arms) if pattern.has("arm") else []
    seeds = list(pattern.seeds or seeds) if pattern.has("seed") else []
    matches = find_folders(pattern, folder)
    if not matches and (pattern.revision or _may_be_hub_id(pattern, arms, seeds, folder)):
        matches = find_revisions(pattern, arms, seeds, pins)
        for name in (match.saved.model for match in matches if (folder / match.saved.model).is_dir()):
            raise InputError(f"'{name}' is also a folder here, which has no revisions. Rename the folder.")
    if not matches:
        where = "on the Hub" if pattern.revision else f"in {folder}"
        raise InputError(
            f"nothing {where} matches '{pattern}'. Write it like runs/{{arm}}-s{{seed}}/checkpoint-{{step}}."
        )
    matches = _chosen(matches, pattern, arms, seeds)
    # Beside `a-s0` and `a-s1`, a folder such as `a-s0-old` is a stray copy more often than a run.
    numbered = set() if seeds else {match.arm for match in matches if match.seed.isdecimal()}
    why = "its seed is no number, unlike the arm's others; list `checkpoints.seeds` to count it"
    passed = {match.saved: why for match in matches if match.arm in numbered and not match.seed.isdecimal()}
    runs: _Runs = {}
    by_run = _by_run([match for match in matches if match.saved not in passed])
    usual = _usual_files(by_run)
    for (arm, seed), members in by_run.items():
        whole: list[PatternMatch] = []
        for match in members:
            if match.folder and (fault := why_incomplete(match.folder, usual.get(arm, ()))):
                passed[match.saved] = fault
            else:
                whole.append(match)
        if whole:
            runs.setdefault(arm, {})[seed] = _run(whole, pattern)
    notes = [f"Passed over {saved}: {why}." for saved, why in passed.items()]
    order = [*map(_arm_name, arms)] or sorted(runs, key=lambda arm: (arm not in _USUAL_CONTROLS, arm))
    if not runs or not runs.keys() >= set(order):
        whose = f" of {some(arm for arm in order if arm not in runs)}" if arms else ""
        hint = (
            "" if pattern.has("step") else " For checkpoints within a run's folder, add /checkpoint-{step}."
        )
        raise InputError(f"there is no whole checkpoint{whose}. {' '.join(notes[:3])}{hint}")
    runs, unfinished = _with_ends({arm: dict(sorted(runs[arm].items())) for arm in order})
    return FoundRuns(pattern, runs, (*notes, *unfinished))


def _may_be_hub_id(pattern: CheckpointPattern, arms: list[str], seeds: list[str], folder: Path) -> bool:
    listed = [name for name, values in (("arm", arms), ("seed", seeds), ("step", pattern.steps)) if values]
    name = fill(pattern.model, **dict.fromkeys(listed, "x"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not (folder / name).parent.exists()


def _chosen(
    matches: list[PatternMatch], pattern: CheckpointPattern, arms: list[str], seeds: list[str]
) -> list[PatternMatch]:
    """Keeps the arms, seeds and steps that the study lists. A listed step may be still to come."""
    names, numbers = {_arm_name(match.arm) for match in matches}, {seed_number(m.seed) for m in matches}
    for arm in (arm for arm in arms if _arm_name(arm) not in names):
        raise InputError(f"there is no checkpoint of the arm '{arm}'. {suggest(arm, sorted(names))}")
    for seed in (seed for seed in seeds if seed_number(seed) not in numbers):
        raise InputError(f"no run has the seed {seed}. There are {some(m.seed for m in matches)}.")
    if pattern.steps and not any(match.step in pattern.steps for match in matches):
        raise InputError(
            f"no run has any of these `steps`. There are {some(sorted(m.step for m in matches))}."
        )
    names, numbers = set(map(_arm_name, arms)) or names, set(map(seed_number, seeds)) or numbers
    return [
        match
        for match in matches
        if _arm_name(match.arm) in names and seed_number(match.seed) in numbers
        if not pattern.steps or match.step in pattern.steps
    ]


def _by_run(matches: list[PatternMatch]) -> dict[tuple[str, int], list[PatternMatch]]:
    runs: dict[tuple[str, int], list[PatternMatch]] = {}
    for match in sorted(matches, key=lambda match: match.step):
        members = runs.setdefault((_arm_name(match.arm), seed_number(match.seed)), [])
        last = members[-1] if members else None
        if last and (last.step == match.step or (last.arm, last.seed) != (match.arm, match.seed)):
            raise InputError(
                f"'{last.saved}' and '{match.saved}' would both be the same arm and seed. Tell them apart "
                "with {arm}, {seed} or {step}, or rename one."
            )
        members.append(match)
    return runs


def _usual_files(by_run: dict[tuple[str, int], list[PatternMatch]]) -> dict[str, set[str]]:
    """For each arm, the files of all checkpoints that have a later one. The newest must have them too."""
    usual: dict[str, set[str]] = {}
    for (arm, _), members in by_run.items():
        for files in (late_files(match.folder) for match in members[:-1] if match.folder):
            usual[arm] = usual.get(arm, files) & files
    return usual


def _run(whole: list[PatternMatch], pattern: CheckpointPattern) -> SavedRun:
    steps, state = {}, None
    for match in whole:
        state = read_trainer_state(match.folder) if match.folder else None
        step = match.step if pattern.has("step") or not state else state.step
        nominal = step * pattern.tokens_per_step if pattern.tokens_per_step else None
        steps[step] = replace(match.saved, tokens=(state and state.tokens) or nominal)
    arm, finished = whole[0].arm, not pattern.has("step") or bool(state and state.finished)
    name = fill(str(pattern), arm=arm, seed=whole[0].seed)
    return SavedRun(arm, name, steps, finished, state.log if state else ())


def _with_ends(runs: _Runs) -> tuple[_Runs, list[str]]:
    """Decides which checkpoint of each run is `train`, so that no run is compared while it lags behind.

    It is the last one of each run that has finished. Until most runs of every arm are known to have, it is
    the latest step that most runs of every arm have.
    """
    notes, ends = [], {}
    if all(2 * sum(run.finished for run in own.values()) > len(own) for own in runs.values()):
        ends = {run.name: max(run.steps) for own in runs.values() for run in own.values() if run.finished}
    else:
        reached = {arm: _steps_of_most(own) for arm, own in runs.items()}
        if common := set.intersection(*reached.values()):
            step, everyone = max(common), [run for own in runs.values() for run in own.values()]
            ends = {run.name: step for run in everyone if step in run.steps}
            if any(max(run.steps) > step or (run.log and not run.finished) for run in everyone):
                notes.append(
                    f"Not all runs are known to have finished, so `{TRAIN}` stands for step {step}, the "
                    "latest that most runs of every arm have."
                )
        else:
            ends = {
                run.name: max(reached[arm])
                for arm, own in runs.items()
                for run in own.values()
                if reached[arm] and max(reached[arm]) in run.steps
            }
            notes.append(f"The arms have no step in common, so `{TRAIN}` stands for the latest of each arm.")
    behind = [run for own in runs.values() for run in own.values() if run.name not in ends]
    notes += [
        f"{run.name} has come to step {max(run.steps)} and lacks the checkpoint that stands for `{TRAIN}`, "
        "so it counts only at its own steps."
        for run in behind
    ]
    return {
        arm: {seed: replace(run, end=ends.get(run.name)) for seed, run in own.items()}
        for arm, own in runs.items()
    }, notes


def _steps_of_most(runs: dict[int, SavedRun]) -> set[int]:
    counts = Counter(step for run in runs.values() for step in run.steps)
    return {step for step, count in counts.items() if 2 * count > len(runs)}
