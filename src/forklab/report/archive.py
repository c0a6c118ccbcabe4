"""`records.zip`: all that is needed to rebuild a report. One file, so its parts always belong together."""

import io
import json
import shlex
import zipfile
import zlib
from dataclasses import fields, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from forklab.errors import InputError
from forklab.redaction import redact, redact_value, redact_words
from forklab.report.files import plain, write_file
from forklab.stats.records import ITEM_COLUMNS, ArmInfo, Completion, Design, Records
from forklab.store.outputs import MIX_RECORDS

FORMAT = 1
NAME = "records.zip"


def _members(records: Records) -> dict[str, bytes]:
    items = io.BytesIO()
    pq.write_table(pa.Table.from_pandas(records.items[list(ITEM_COLUMNS)], preserve_index=False), items)
    replies = {f.name: [getattr(reply, f.name) for reply in records.completions] for f in fields(Completion)}
    stored = {"format": FORMAT, "design": plain(records.design), "smaller": len(records.smaller)}
    members = {
        "design.json": json.dumps(stored).encode(),
        "items.parquet": items.getvalue(),
        "completions.json": json.dumps(replies, default=plain).encode(),
    }
    for at, smaller in enumerate(records.smaller):
        members |= {f"size-{at}/{name}": member for name, member in _members(smaller).items()}
    return members


def write_records(records: Records, out: Path) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in _members(records).items():
            # A bare ZipInfo has a fixed date, so equal records give equal bytes.
            archive.writestr(zipfile.ZipInfo(name), member, zipfile.ZIP_DEFLATED, compresslevel=1)
    write_file(out / NAME, content.getvalue())


def read_records(out: Path | str) -> Records:
    path = Path(out) / NAME
    if not path.is_file() and (Path(out) / MIX_RECORDS).is_file():
        raise InputError(
            f"{out} holds a fit of mixes, which has no arms or items. Read its results.json, or rebuild its "
            "page with `forklab report`."
        )
    if not path.is_file():
        raise InputError(
            f"There is no {NAME} in {out}. Give the folder that `forklab run` or `forklab analyze` wrote "
            "as --out. For a table of results, use `forklab analyze`."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged ({cause}). Delete it, and run the study again.") from None


def _read(archive: zipfile.ZipFile, folder: str = "") -> Records:
    stored = json.loads(archive.read(f"{folder}design.json"))
    if stored["format"] > FORMAT:
        raise InputError(
            f"{archive.filename} has format {stored['format']}, but this forklab reads {FORMAT}. "
            "Upgrade forklab."
        )
    design = TypeAdapter(Design).validate_python(stored["design"])
    items = pq.ParquetFile(io.BytesIO(archive.read(f"{folder}items.parquet"))).read().to_pandas()
    columns = json.loads(archive.read(f"{folder}completions.json"))
    rows = zip(*(columns[f.name] for f in fields(Completion)), strict=True)
    smaller = tuple(_read(archive, f"size-{at}/") for at in range(stored.get("smaller", 0)))
    return Records(design, items, tuple(Completion(*row) for row in rows), smaller)


def without_secrets(design: Design) -> Design:
    """The design as it may be shown or written."""
    provenance = dict(design.provenance)
    if "command" in provenance:
        provenance["command"] = _redacted_command(provenance["command"])
    return replace(
        design,
        arms=tuple(map(_redacted_arm, design.arms)),
        failures=tuple(replace(failure, message=redact(failure.message)) for failure in design.failures),
        provenance=provenance,
    )


def _redacted_arm(arm: ArmInfo) -> ArmInfo:
    return replace(
        arm,
        stages=tuple(replace(stage, settings=redact_value(stage.settings)) for stage in arm.stages),
        differences=tuple(
            replace(each, control=redact(each.control), value=redact(each.value)) for each in arm.differences
        ),
    )


def _redacted_command(line: str) -> str:
    try:
        words = shlex.split(line)
    except ValueError:  # The line was not joined with a shell's quoting.
        return redact(line)
    redacted = redact_words(words)
    return line if redacted == words else shlex.join(redacted)
