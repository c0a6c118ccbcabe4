"""One task of `curate apply`: a node that filters its share of a corpus.

The node appends to two files in its work folder. After each block it syncs them and then records their
lengths and its counts, and a later attempt cuts the files back to those lengths. The finished files move to
the output folder, so the store keeps only the counts.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from forklab.curate.inputs import NAME_THE_COLUMN, json_lines, text_of, unread_by_filter
from forklab.data.readers.files import read_rows
from forklab.errors import InputError, NodeError
from forklab.nodes.node import NodeSpec, Workspace
from forklab.store.atomic import read_json, write_json
from forklab.store.disk import writing_output

if TYPE_CHECKING:
    from forklab.curate.filter import Filter

PLAN = "plan.json"
SIDES = ("kept", "dropped")
UNREADABLE = "unreadable"
_RECORD = "record.json"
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
    documents: dict[str, int] = field(default_factory=dict)  # By `kept`, or by the reason for dropping.
    characters: dict[str, int] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SIDES, 0))
    done: bool = False
    profile: dict[str, int] = field(default_factory=dict)  # For the comparison with the filter's labels.


@dataclass(frozen=True)
class ShardSpec(NodeSpec):
    kind: ClassVar[str] = "shard"
    prepares: ClassVar[bool] = True

    filter_folder: Path
    out: Path
    number: int
    share: Share
    skip_bad_rows: bool

    def compute(self, space: Workspace) -> dict[str, Any]:
        from forklab.curate.filter import load_once, runs_models

        plan = read_json(space.store.root / PLAN) or {}
        if plan.get("run") != space.node.identity["run"]:  # A queued Slurm job can outlast a restart.
            raise NodeError(f"{self.out} was restarted after this task was submitted.")
        progress = self.saved_progress(space.work)
        if not progress.done:
            if runs_models(self.filter_folder):
                from forklab.model.device import configure_process

                configure_process(space.threads)
            cascade = load_once(self.filter_folder, plan["filter"])
            with writing_output(self.out):
                self._filter(cascade, progress, space.work)
        return asdict(progress)

    def output(self, side: str) -> Path:
        return self.out / side / f"{self.number:05d}.jsonl"

    def output_is_whole(self, lengths: dict[str, int]) -> bool:
        return all(_size(self.output(side)) == length for side, length in lengths.items())

    def saved_progress(self, work: Path) -> Progress:
        """The progress that is safely on disk. A task whose files have gone missing starts again."""
        try:
            progress = Progress(**read_json(work / _RECORD))
        except TypeError:
            return Progress()
        if progress.done:
            intact = self.output_is_whole(progress.lengths)
        else:
            intact = all(_size(work / side) >= length for side, length in progress.lengths.items())
        return progress if intact else Progress()

    def _filter(self, cascade: "Filter", progress: Progress, work: Path) -> None:
        def save() -> None:
            write_json(work / _RECORD, asdict(progress))

        save()  # Before the files are cut, so that an older record cannot describe them wrongly.
        start = self.share.stripe + self.share.stripes * sum(progress.documents.values())
        entries = islice(_entries(self.share), start, None, self.share.stripes)
        with ExitStack() as stack:
            files = {side: stack.enter_context((work / side).open("ab")) for side in SIDES}
            for side, file in files.items():
                file.truncate(progress.lengths[side])
            for block in _blocks(entries, self.skip_bad_rows):
                for side, lines in _filter_block(block, cascade, progress).items():
                    progress.lengths[side] += files[side].write(json_lines(lines))
                    files[side].flush()
                    os.fsync(files[side].fileno())
                save()
        for side in SIDES:
            self.output(side).parent.mkdir(exist_ok=True)
            (work / side).replace(self.output(side))
        progress.done = True
        save()


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else -1


def _entries(share: Share) -> Iterator[_Entry]:
    """Each row's fields and text. An unreadable row yields its error, so that resuming can count rows."""
    unread = unread_by_filter()
    for file in share.files:
        errors: list[InputError] = []
        for row in read_rows(file, on_bad_row=errors.append):
            while errors:
                yield {}, errors.pop(0)
            try:
                yield row.fields, text_of(row, share.text_column, unread)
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
    block: list[_Entry], cascade: "Filter", progress: Progress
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
