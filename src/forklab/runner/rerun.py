"""What an output folder keeps of its study, and running that study again from the folder."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from forklab.errors import InputError
from forklab.planning.inputs import file_faults, is_beside_study, relative_name, report_faults, used_inputs
from forklab.planning.plan import Plan
from forklab.redaction import HIDDEN, redact_value
from forklab.stats.records import Design, StudyRecord
from forklab.store.keys import digest_of
from forklab.store.outputs import STUDY_FILE, listed_study, written_files
from forklab.store.store import Store
from forklab.study.document import Document, Place, parse_document, read_document
from forklab.study.load import (
    PINS_ENDING,
    Origin,
    Study,
    StudyLike,
    bundled_studies,
    load_document,
    load_study,
)
from forklab.study.resolved import arm_settings, as_yaml, resolved_content, study_settings, written_content

_RECORDS = "records.zip"
_log = logging.getLogger(__name__)


def study_record(plan: Plan, out: Path) -> StudyRecord:
    study, sizes = plan.study, [*plan.smaller, plan]
    written = written_content(study)
    shown = redact_value(written)
    texts = dict(_texts(shown))
    hidden = (place for place, text in _texts(written) if texts.get(place) != text)
    return StudyRecord(
        resolved=as_yaml(redact_value(resolved_content(study))),
        written=shown,
        hidden=tuple(_dotted(place) for place in hidden if place != ("description",)),
        settings=redact_value(study_settings(study)),
        arm_settings={arm: redact_value(own) for arm, own in arm_settings(study).items()},
        commits={
            kind: {n: c for size in sizes for n, c in size.commits[kind].items()} for kind in plan.commits
        },
        inputs={name: digest for size in sizes for name, digest in used_inputs(size).items()},
        folder=str(study.folder),
        relative_folder=os.path.relpath(study.folder.resolve(), out.resolve()),
    )


def open_study(study: StudyLike, settings: Mapping[str, Any] | None, null: bool, store: Store) -> Study:
    """As `load_study`, but `study` may also be an output folder, or the study.yaml of one."""
    if isinstance(study, Mapping) or (isinstance(study, str) and study in bundled_studies()):
        return load_study(study, settings, null)
    path = Path(study)
    out = path if path.is_dir() else path.parent
    file = listed_study(out) or out / STUDY_FILE
    # A study.yaml that was edited and is named by itself is the user's own study file.
    if not (path.is_dir() or (path == listed_study(out) and path.name in written_files(out))):
        return load_study(study, settings, null)
    if (out / _RECORDS).is_file():
        from forklab.report.archive import read_records

        if (design := read_records(out).design).study:
            return _recorded_study(design, out, file, settings or {}, null, store)
    if not file.is_file():
        raise InputError(
            f"The folder {out} holds no {STUDY_FILE}. `forklab run` writes one, but `forklab analyze` and "
            "earlier releases did not. Give the study file."
        )
    return load_study(file, settings, null)


def _recorded_study(
    design: Design, out: Path, file: Path, settings: Mapping[str, Any], null: bool, store: Store
) -> Study:
    record = design.study
    assert record is not None
    folder = _folder_of_inputs(record, out)
    document, edited = _document(record, file, folder)
    content, inputs = _relocated(document.content, record, out, folder)
    exact = not (settings or null or edited)
    named = [text for _, text in _texts(content)]
    # Files with absolute names that the study does not spell, such as installed modules, vary by machine.
    sought = {n: found for n, found in inputs.items() if is_beside_study(n) or any(n in t for t in named)}
    advice = (
        f"They were in {record.folder}, and were now looked for in {folder}. Put them under the same names "
        f"in or beside {out}, or run from the folder that holds them.\n"
    )
    report_faults(file_faults(sought, folder, store), str(out), exact, advice)
    pins = Path(f"{design.name}-{digest_of(record.commits)}{PINS_ENDING}")
    study = load_document(replace(document, content=content), folder, pins, settings, null)
    _refuse_hidden(study, record)
    if any(map(is_beside_study, inputs)):
        _log.warning("The inputs of %s are read from %s.", out, folder)
    for package in ("forklab", "torch", "transformers"):
        then, now = design.provenance.get("versions", {}).get(package), metadata.version(package)
        if then != now:
            _log.warning(
                "%s was made with %s %s and this is %s, so results may differ.", out, package, then, now
            )
    origin = Origin(str(out), record.commits, inputs, exact)
    return replace(study, origin=origin, larger=tuple(replace(size, origin=origin) for size in study.larger))


def _document(record: StudyRecord, file: Path, folder: Path) -> tuple[Document, bool]:
    """The study in the folder, and whether the user has edited it."""
    resolved = parse_document(record.resolved, str(file))
    if file.is_file() and (found := read_document(file, str(file))).content != resolved.content:
        _log.warning("%s has been edited, and is run as it now stands.", file)
        return found, True
    # With only the settings that its author gave, the report and `--set` are those of the first run.
    written = replace(resolved, content=record.written)
    try:
        same_defaults = resolved_content(load_document(written, folder)) == resolved.content
    except InputError:
        same_defaults = False
    return (written if same_defaults else resolved), False


def _folder_of_inputs(record: StudyRecord, out: Path) -> Path:
    """The place that has the most of the study's files. Of equals, it is the one nearest to the folder."""
    out = out.resolve()
    as_before = (out / record.relative_folder).resolve()
    places = dict.fromkeys([out, as_before, out.parent, Path.cwd(), *out.parents])
    names = [name for name in record.inputs if is_beside_study(name)]
    if not names:
        return as_before if as_before.is_dir() else out
    return max(places, key=lambda place: sum(os.path.isfile(place / name) for name in names))  # noqa: PTH113


def _relocated(content: Any, record: StudyRecord, out: Path, folder: Path) -> tuple[Any, dict[str, str]]:
    """The study and its inputs, in which an absolute path that is gone leads to a copy near the folder."""
    paths = {name: Path(record.folder, name) for name in record.inputs}
    places, renamed = (out.resolve(), out.resolve().parent, folder), dict[str, str]()

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(part) for key, part in value.items()}
        if isinstance(value, list):
            return [*map(moved, value)]
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        # What follows is the name of a function, or the part of a pattern that varies.
        old = Path(re.split(r":|/[^/]*[*?{]", value, maxsplit=1)[0])
        within = [name for name, path in paths.items() if path.is_relative_to(old)]
        if not within or Path(record.folder).is_relative_to(old):
            return value
        copies = (place.joinpath(*old.parts[at:]) for at in range(1, len(old.parts)) for place in places)
        new = next(filter(Path.exists, [old, *copies]), old)
        for name in within:
            renamed[name] = relative_name(new / paths[name].relative_to(old), folder)
        return value if new == old else str(new) + value.removeprefix(str(old))

    content = moved(content)
    return content, {renamed.get(name, name): digest for name, digest in record.inputs.items()}


def _refuse_hidden(study: Study, record: StudyRecord) -> None:
    for place, text in _texts(study.document.content):
        if HIDDEN in text and (key := _dotted(place)) in record.hidden:
            raise study.document.error(
                place,
                f"this held a secret, which the output folder does not keep. Give the whole setting again, "
                f"as in --set '{key}=...'.",
            )


def _dotted(place: Place) -> str:
    """The key by which `--set` reaches a place. A list is set as a whole."""
    first_index = next((at for at, part in enumerate(place) if isinstance(part, int)), len(place))
    return ".".join(map(str, place[:first_index]))


def _texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(part, (*place, key))
    else:
        yield place, str(value)
