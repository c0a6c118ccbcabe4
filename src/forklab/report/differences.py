"""`forklab diff`: what differs between two output folders in settings, inputs and results."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from forklab.report.notebook import StudyResults, load_results
from forklab.stats.records import ITEM_COLUMNS, ArmInfo, Design, StudyRecord
from forklab.study.keying import Mark
from forklab.study.resolved import Settings, flat_settings
from forklab.wording import amount, counted, printable, some

_MOST_LINES, _LONGEST_VALUE = 40, 200
_KEY = [column for column in ITEM_COLUMNS if column != "value"]


@dataclass(frozen=True)
class FolderDiff:
    """One line for each difference, from the first folder to the second. It is false if there is none."""

    settings: tuple[str, ...]
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    notes: tuple[str, ...]  # What could not be compared, or may explain a difference. Notes do not count.

    def __bool__(self) -> bool:
        return bool(self.settings or self.inputs or self.results)

    def __str__(self) -> str:
        lines = [] if self else ["Nothing differs in settings, inputs or results."]
        parts = {"Settings": self.settings, "Inputs": self.inputs, "Results": self.results}
        for title, found in parts.items() if self else ():
            lines += [
                f"{title}:" if found else f"{title}: the same",
                *(f"  {e}" for e in found[:_MOST_LINES]),
            ]
            if len(found) > _MOST_LINES:
                lines.append(f"  and {len(found) - _MOST_LINES:,} more")
        return "\n".join(map(printable, [*lines, *self.notes]))


def diff(first: Path | str, second: Path | str) -> FolderDiff:
    """Compares two output folders. Placement, times, paths and the keys of nodes are left aside."""
    a, b = load_results(first), load_results(second)
    notes = []
    if a.design.study and b.design.study:
        settings, inputs = _recorded_settings(a.design.study, b.design.study), _files(a.design, b.design)
    else:
        settings = _settings(_design_settings(a.design), _design_settings(b.design))
        inputs = _hashes(a.design, b.design)
        if older := [str(path) for path, r in ((first, a), (second, b)) if r.nodes and not r.design.study]:
            notes.append(
                f"There is no study.yaml in {some(older)}, so only the settings in the records were "
                "compared. A source counts as differing if its files or its selection of rows do."
            )
    results = (*_values(a, b), *_replies(a, b), *_verdicts(a, b))
    if results:
        then, now = (each.design.provenance.get("versions", {}) for each in (a, b))
        if moved := [
            f"{name} {then[name]} → {now[name]}" for name in then if now.get(name, then[name]) != then[name]
        ]:
            notes.append(f"Versions differ too: {', '.join(moved)}.")
        if len({_placements(each.design) for each in (a, b)}) > 1:
            notes.append(
                "The device, threads or ranks differ too, which can change the rounding in training."
            )
    return FolderDiff(tuple(settings), tuple(inputs), results, tuple(notes))


def _placements(design: Design) -> frozenset[tuple[str, ...]]:
    found = (run.training.placement for run in design.runs if run.training)
    return frozenset(tuple(str(each.get(key)) for key in ("device", "threads", "ranks")) for each in found)


def _recorded_settings(a: StudyRecord, b: StudyRecord) -> Iterator[str]:
    def by_arm(record: StudyRecord) -> dict[str, Settings]:
        first = next(iter(record.arm_settings.values()))
        return {"": record.settings} | {arm: first | own for arm, own in record.arm_settings.items()}

    return _settings(by_arm(a), by_arm(b), (a, b))


def _settings(
    a: dict[str, Settings], b: dict[str, Settings], records: tuple[StudyRecord, StudyRecord] | None = None
) -> Iterator[str]:
    """`a` and `b` hold each arm's settings, and the study's own under the empty name."""
    yield from _only_in_one("arms", a, b)
    shared, changes = [arm for arm in a if arm in b], dict[tuple[str, str, str], list[str]]()
    for arm in shared:
        parts = [{_part_of(key) for key, value in own[arm].items() if value is not None} for own in (a, b)]
        for key in a[arm] | b[arm]:
            old, new = a[arm].get(key), b[arm].get(key)
            if old == new or (_is_empty(old) and _is_empty(new)):
                continue
            if records and _as_contents(old, records[0]) == _as_contents(new, records[1]):
                continue
            part, change = _part_of(key), (key, _shown(old), _shown(new))
            if part != key and (part in parts[0]) != (part in parts[1]):
                change = (part, "given", "not set") if part in parts[0] else (part, "not set", "given")
            changes.setdefault(change, []).append(arm)
    for (key, old, new), arms in changes.items():
        everywhere = arms[0] == "" or len(set(arms)) == len(shared) - 1
        yield f"{key}: {old} → {new}" + ("" if everywhere else f" (in {some(arms)})")


def _part_of(key: str) -> str:
    """The stage, source, eval or contrast that a setting belongs to. A new one is a single difference."""
    return ".".join(key.split(".")[:2])


def _is_empty(value: Any) -> bool:
    return value is None or value == []


def _shown(value: Any) -> str:
    text = "not set" if _is_empty(value) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _as_contents(value: Any, record: StudyRecord) -> Any:
    """A setting in which each path is replaced by the digests of the inputs that it names."""
    if isinstance(value, list):
        return [_as_contents(part, record) for part in value]
    if not isinstance(value, str) or not value:
        return value
    text, _, function = value.partition(":")
    named = os.path.normpath(Path(record.folder, text))
    pattern = re.sub(r"\{\w+\}", "*", named)
    paths = {os.path.normpath(Path(record.folder, name)): found for name, found in record.inputs.items()}
    digests = [
        digest
        for path, digest in paths.items()
        if Path(path).is_relative_to(named) or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
    ]
    return (digests, function) if digests else value


def _only_in_one(what: str, a: Any, b: Any) -> Iterator[str]:
    for own, other, which in ((a, b, "first"), (b, a, "second")):
        if names := [name for name in own if name not in other]:
            yield f"{what} only in the {which}: {some(names, 8)}"


def _files(a: Design, b: Design) -> Iterator[str]:
    assert a.study and b.study
    then, now = a.study.inputs, b.study.inputs
    yield from (f"{name} differs" for name in then if now.get(name, then[name]) != then[name])
    for own, other, which in ((then, now, "first"), (now, then, "second")):
        known = set(other.values())
        lone = (name for name, digest in own.items() if name not in other and digest not in known)
        yield from (f"{name} is read only by the {which}" for name in lone)
    for section, commits in a.study.commits.items():
        for name, old in commits.items():
            if (new := b.study.commits[section].get(name, old)) != old:
                yield f"{name}: commit {old[:10]} → {new[:10]}"


def _hashes(a: Design, b: Design) -> Iterator[str]:
    def hashes(design: Design) -> dict[str, str]:
        table = design.provenance.get("input sha256")
        return design.provenance.get("hashes", {}) | ({"the analysed table": table} if table else {})

    then, now = hashes(a), hashes(b)
    yield from (f"{name} differs" for name in then if now.get(name, then[name]) != then[name])
    if then and now:
        for own, other, which in ((then, now, "first"), (now, then, "second")):
            lone = (
                name for name, digest in own.items() if name not in other and digest not in other.values()
            )
            yield from (f"{name} is read only by the {which}" for name in lone)


def _design_settings(design: Design) -> dict[str, Settings]:
    """The settings that the records of every release hold."""
    evals = {e.name: {"kind": e.kind, "metric": e.metric, "role": e.role} for e in design.evals}
    own = {"seeds": design.seeds, "looks": design.looks, "evals": evals, "contrasts": dict(design.contrasts)}
    return {"": flat_settings(own)} | {arm.name: _arm_settings(arm, design) for arm in design.arms}


def _arm_settings(arm: ArmInfo, design: Design) -> Settings:
    hashes, stages = design.provenance.get("hashes", {}), {}
    for stage in arm.stages:
        fields = stage.kind_class.model_fields
        left_out = {name for name, field in fields.items() if Mark.UNKEYED in field.metadata}
        # Releases differ in their defaults, so only the settings that the study gave are known.
        given = {key: value for key, value in stage.settings.items() if key not in left_out}
        stages[stage.name] = given | {"kind": stage.kind, "from": stage.parent, "data": stage.data}
    # A model's hash is compared among the inputs, and its name may be only a path.
    base = "a pretrained model" if f"model {arm.base}" in hashes else arm.base or None
    return flat_settings({"base": base, "control": arm.control, "stages": stages})


def _values(a: StudyResults, b: StudyResults) -> Iterator[str]:
    names = dict.fromkeys(_KEY, str)
    both = a.items.astype(names).merge(b.items.astype(names), "outer", _KEY, indicator="side")
    for (name, metric), rows in both.groupby(["eval", "metric"], sort=False):
        old, new = (rows[f"value_{side}"].to_numpy(float) for side in "xy")
        paired = (rows["side"] == "both").to_numpy()
        changed = paired & (old != new) & ~(np.isnan(old) & np.isnan(new))
        if changed.any():
            gaps = np.abs(old - new)[changed & np.isfinite(old) & np.isfinite(new)]
            size = f", by up to {gaps.max():.3g}" if len(gaps) else ""
            where = f"in {some(rows['arm'][changed])} after {some(rows['stage'][changed])}"
            yield f"{name} ({metric}): {changed.sum():,} of {paired.sum():,} values differ{size}, {where}"
        for side, which in (("left_only", "first"), ("right_only", "second")):
            if lone := int((rows["side"] == side).sum()):
                yield f"{name} ({metric}): {counted(lone, 'value')} only in the {which}"
    yield from _only_in_one("failed nodes", *([f.label for f in each.failures] for each in (a, b)))


def _replies(a: StudyResults, b: StudyResults) -> Iterator[str]:
    then, now = ({(r.eval, r.arm, r.seed, r.stage, r.item): r.text for r in e.completions} for e in (a, b))
    changed = [key[0] for key, text in then.items() if now.get(key, text) != text]
    for name in dict.fromkeys(changed):
        yield f"{name}: {changed.count(name):,} of the replies differ"


def _verdicts(a: StudyResults, b: StudyResults) -> Iterator[str]:
    def findings(results: StudyResults) -> dict[str, str]:
        found = {}
        for tested in results.contrasts:
            estimate = amount(tested.estimate, tested.rate, signed=True)
            found[f"{tested.name} of {tested.arm} on {tested.eval}"] = f"{estimate} ({tested.outcome})"
        for row in results.rankings:
            standing = "could be best" if row.could_be_best else "not the best"
            found[f"{row.name} of {row.arm} on {row.eval}"] = f"rank {row.rank} ({standing})"
        return found

    then, now = findings(a), findings(b)
    yield from (f"{key}: {old} → {now[key]}" for key, old in then.items() if now.get(key, old) != old)
