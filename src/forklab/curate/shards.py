"""One task of `apply`: filters its share of a corpus, and can be killed at any moment.

A task appends to two partial files. After each block it syncs them and then records their lengths
and its counts. A later attempt cuts the files back to those lengths and goes on from there.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from forklab.curate.filter import Filter
from forklab.curate.inputs import NAME_THE_COLUMN, text_of
from forklab.data.readers.files import read_rows
from forklab.errors import InputError, require
from forklab.store.atomic import write_json

WORK = "_work"
SIDES = ("kept", "dropped")
UNREADABLE = "unreadable"
_BLOCK_CHARACTERS, _BLOCK_ROWS = 1_000_000, 10_000

_Entry = tuple[dict[str, Any], str | InputError]


@dataclass(frozen=True)
class Share:
    """Every `stripes`-th row of some files, from row `stripe` on."""

    files: Sequence[str]
    stripe: int
    stripes: int
    text_column: str | None


@dataclass
class Progress:
    documents: dict[str, int] = field(default_factory=dict)  # by outcome: `kept`, or the reason for dropping
    characters: dict[str, int] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SIDES, 0))
    done: bool = False
    profile: dict[str, int] = field(default_factory=dict)  # for the comparison with the filter's labels


@dataclass(frozen=True)
class Shard:
    out: Path
    rank: int

    def work_file(self, ending: str) -> Path:
        return self.out / WORK / f"{self.rank:05d}.{ending}"

    def result(self, side: str) -> Path:
        return self.out / side / f"{self.rank:05d}.jsonl"

    def progress(self) -> Progress:
        """The progress that is safely on disk. A shard whose output has gone missing starts again."""
        try:
            progress = Progress(**json.loads(self.work_file("progress").read_bytes()))
            for side, length in progress.lengths.items():
                if progress.done:
                    intact = self.result(side).stat().st_size == length
                else:
                    intact = self.work_file(side).stat().st_size >= length
                if not intact:
                    return Progress()
        except (FileNotFoundError, ValueError, TypeError):
            return Progress()
        return progress

    def run(self, share: Share, cascade: Filter, skip_bad_rows: bool) -> None:
        progress = self.progress()
        if progress.done:
            return
        # This comes before the files are cut, so that an older record cannot describe them wrongly.
        self._record(progress)
        start = share.stripe + share.stripes * sum(progress.documents.values())
        with ExitStack() as stack:
            files = {side: stack.enter_context(self.work_file(side).open("ab")) for side in SIDES}
            for side, file in files.items():
                file.truncate(progress.lengths[side])
            for block in _blocks(islice(_entries(share), start, None, share.stripes), skip_bad_rows):
                for side, lines in _filter_block(block, cascade, progress).items():
                    progress.lengths[side] += files[side].write(json_lines(lines))
                    files[side].flush()
                    os.fsync(files[side].fileno())
                self._record(progress)
        for side in SIDES:
            self.result(side).parent.mkdir(exist_ok=True)
            self.work_file(side).replace(self.result(side))
        progress.done = True
        self._record(progress)

    def _record(self, progress: Progress) -> None:
        write_json(self.work_file("progress"), asdict(progress))


def json_lines(rows: Sequence[dict[str, Any]]) -> bytes:
    orjson = require("orjson", "curate")
    try:
        lines = [orjson.dumps(row, default=str) for row in rows]
    except TypeError:  # orjson is ten times as fast, but refuses integers of over 64 bits.
        lines = [json.dumps(row, default=str).encode() for row in rows]
    data = b"\n".join([*lines, b""])
    for separator in "\x85\u2028\u2029":  # Some readers would end a line there.
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def _entries(share: Share) -> Iterator[_Entry]:
    """Each row's fields and text. An unreadable row yields its error, so that resuming can count rows."""
    for file in share.files:
        errors: list[InputError] = []
        for row in read_rows(file, on_bad_row=errors.append):
            while errors:
                yield {}, errors.pop(0)
            try:
                yield row.fields, text_of(row, share.text_column)
            except InputError as error:
                yield row.fields, error
        yield from (({}, error) for error in errors)


def _blocks(entries: Iterator[_Entry], skip_bad_rows: bool) -> Iterator[list[_Entry]]:
    block: list[_Entry] = []
    size = 0
    for entry in entries:
        if isinstance(entry[1], str):
            size += len(entry[1])
        elif not skip_bad_rows:
            column = f" {NAME_THE_COLUMN}" if entry[0] else ""
            raise InputError(f"{entry[1]}{column} To count such rows and go on, add --skip-bad-rows.")
        block.append(entry)
        if size >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_ROWS:
            yield block
            block, size = [], 0
    yield block


def _filter_block(
    block: list[_Entry], cascade: Filter, progress: Progress
) -> dict[str, list[dict[str, Any]]]:
    found, profile = cascade.examine([text for _, text in block if isinstance(text, str)])
    reasons, progress.profile = iter(found), dict(profile + Counter(progress.profile))
    documents, characters = Counter(progress.documents), Counter(progress.characters)
    kept, dropped = [], []
    for fields, text in block:
        if isinstance(text, InputError):
            documents[UNREADABLE] += 1
            dropped.append(fields | {"filter_reason": UNREADABLE, "filter_error": str(text)})
            continue
        outcome = next(reasons) or "kept"
        documents[outcome] += 1
        characters[outcome] += len(text)
        if outcome == "kept":
            kept.append(fields)
        else:
            dropped.append(fields | {"filter_reason": outcome})
    progress.documents, progress.characters = dict(documents), dict(characters)
    return {"kept": kept, "dropped": dropped}
