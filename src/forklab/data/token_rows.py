"""Rows of tokens on disk: written as a stream of pieces, and read through memory maps."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from forklab.data.rows import RowCounts
from forklab.store.atomic import flush_to_disk
from forklab.text.examples import Example, next_token_example
from forklab.text.render import Segment

_DTYPES = {"tokens": np.uint32, "scored": np.bool_, "segment_ends": np.int64, "row_ends": np.int64}
_FILES = {**{name: f"{name}.bin" for name in _DTYPES}, "fields": "fields.jsonl"}
_BYTES_AT_ONCE = 1 << 22
SAMPLE_MARK = "sample"  # An empty file beside rows that are a random sample of their source.

Sizes = dict[str, int]  # The size of each file, in bytes.

_PIECES = "pieces.jsonl"
_SECONDS_BETWEEN_SAVES = 1.0


@dataclass(frozen=True)
class TokenRow:
    """A document, a chat, a pair (chosen, then rejected) or a prompt."""

    segments: list[list[int]]
    scored: list[list[bool]] | None = None  # None scores all but each segment's first token
    fields: dict[str, Any] | None = None  # for a reward function, or a reply's `label`


class RowWriter:
    """Appends to a folder's rows, after cutting its files back to the sizes in `keep`."""

    def __init__(self, folder: Path, keep: Sizes | None = None) -> None:
        self._files = {name: (folder / file).open("ab") for name, file in _FILES.items()}
        for name, file in self._files.items():
            file.truncate(keep[name] if keep else 0)
            file.seek(0, os.SEEK_END)

    @staticmethod
    def sizes_in(folder: Path) -> Sizes:
        paths = {name: folder / file for name, file in _FILES.items()}
        return {name: path.stat().st_size if path.exists() else 0 for name, path in paths.items()}

    def sizes(self) -> Sizes:
        return {name: file.tell() for name, file in self._files.items()}

    def write(self, rows: Iterable[TokenRow]) -> None:
        tokens, segments = _counts(self.sizes())
        for row in rows:
            for segment in row.segments:
                tokens, segments = tokens + len(segment), segments + 1
                self._append("tokens", segment)
                self._append("segment_ends", tokens)
            for scored in row.scored or ():
                self._append("scored", scored)
            self._append("row_ends", segments)
            if row.fields is not None:
                self._files["fields"].write(json.dumps(row.fields, default=str).encode() + b"\n")

    def copy(self, folder: Path, start: Sizes, stop: Sizes) -> None:
        """Appends the rows that were written to another folder between two of its sizes."""
        moved = np.subtract(_counts(self.sizes()), _counts(start))
        shifts = {"segment_ends": moved[0], "row_ends": moved[1]}
        for name, file in _FILES.items():
            with (folder / file).open("rb") as source:
                source.seek(start[name])
                while chunk := source.read(min(_BYTES_AT_ONCE, stop[name] - source.tell())):
                    if name in shifts:
                        self._append(name, np.frombuffer(chunk, _DTYPES[name]) + shifts[name])
                    else:
                        self._files[name].write(chunk)

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        with ExitStack() as stack:
            for file in self._files.values():
                stack.callback(file.close)

    def _append(self, name: str, values: Any) -> None:
        self._files[name].write(np.asarray(values, dtype=_DTYPES[name]).tobytes())


def _counts(sizes: Sizes) -> tuple[int, int]:
    """The tokens and the segments in files of these sizes."""
    tokens, segments = (
        sizes[name] // np.dtype(_DTYPES[name]).itemsize for name in ("tokens", "segment_ends")
    )
    return tokens, segments


class TokenRows:
    is_sample = False

    def __init__(self, folder: Path) -> None:
        self._folder, self.is_sample = folder, (folder / SAMPLE_MARK).exists()
        self._tokens, self._scored = self._map("tokens"), self._map("scored")
        self._segment_starts = np.append(0, self._map("segment_ends"))
        self._row_starts = np.append(0, self._map("row_ends"))

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens that each row predicts or reads: all but one in each segment."""
        return np.diff(self._segment_starts[self._row_starts]) - np.diff(self._row_starts)

    @cached_property
    def fields(self) -> list[dict[str, Any]]:
        with (self._folder / "fields.jsonl").open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def label(self, row: int) -> str | None:
        """Whether an unpaired reply is `desirable` or `undesirable`."""
        return self.fields[row].get("label") if self.fields else None

    def tokens(self, row: int) -> np.ndarray:
        """The tokens of the row's first segment."""
        return self._tokens[self._spans(row)[0]]

    def sequences(self, row: int) -> list[np.ndarray]:
        """The tokens of each of the row's segments."""
        return [self._tokens[span] for span in self._spans(row)]

    def segments(self, row: int) -> list[Segment]:
        """A document is scored after its first token. A prompt, which has fields, is not scored at all."""
        segments = []
        for span in self._spans(row):
            tokens = self._tokens[span].tolist()
            implied = [False] + [not self.fields] * (len(tokens) - 1)
            segments.append(Segment(tokens, self._scored[span].tolist() or implied))
        return segments

    def examples(self, row: int) -> list[Example]:
        return [next_token_example(self._tokens[span], self._scored[span]) for span in self._spans(row)]

    def _spans(self, row: int) -> list[slice]:
        starts = self._segment_starts[self._row_starts[row] : self._row_starts[row + 1] + 1]
        return [slice(start, end) for start, end in pairwise(starts)]

    def _map(self, name: str) -> np.ndarray:
        path = self._folder / f"{name}.bin"
        if not path.stat().st_size:  # An empty file cannot be mapped.
            return np.empty(0, _DTYPES[name])
        return np.asarray(np.memmap(path, _DTYPES[name], "r"))


@dataclass(kw_only=True)
class WrittenPiece(RowCounts):
    """A line of the journal: a piece's counts, and where its rows lie in the files."""

    number: int
    start: Sizes
    stop: Sizes
    selected: int  # The rows that were handed to the tokenizer, kept or not.
    stamps: dict[str, list[int]]  # The size and times of each file that the piece was read from.


def file_stamp(path: Path) -> list[int] | None:
    """A file's size and times, which change whenever its bytes do. None if the file is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    return {path: stamp for path in paths if (stamp := file_stamp(Path(path)))}


def read_pieces(folder: Path) -> Iterator[WrittenPiece]:
    """The pieces in a folder's journal, up to any line that an interruption has cut off."""
    with suppress(FileNotFoundError, ValueError), (folder / _PIECES).open(encoding="utf-8") as file:
        for line in file:
            yield WrittenPiece(**json.loads(line))


class Journal:
    """Token rows that grow piece by piece, with a record from which an interrupted node goes on."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self.pieces = folder, list[WrittenPiece]()
        found = RowWriter.sizes_in(folder)
        for piece in read_pieces(folder):
            # A file that was touched may have held other bytes when it was read.
            if stamps(piece.stamps) != piece.stamps or any(found[n] < size for n, size in piece.stop.items()):
                break
            self.pieces.append(piece)
        (kept := folder / "kept.jsonl").write_text(_lines(self.pieces), encoding="utf-8")
        flush_to_disk(kept)
        kept.replace(folder / _PIECES)
        self.writer = RowWriter(folder, self.pieces[-1].stop if self.pieces else None)
        self._saved, self._saved_at = len(self.pieces), time.monotonic()

    def add(self, piece: WrittenPiece) -> None:
        self.pieces.append(piece)
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """The rows reach the disk before the lines that vouch for them."""
        self.writer.sync()
        with (self._folder / _PIECES).open("a", encoding="utf-8") as file:
            file.write(_lines(self.pieces[self._saved :]))
            file.flush()
            os.fsync(file.fileno())
        self._saved, self._saved_at = len(self.pieces), time.monotonic()

    def hand_over(self, out: Path, with_pieces: bool) -> None:
        for file in self._folder.iterdir():
            if with_pieces or file.name != _PIECES:
                file.rename(out / file.name)
        shutil.rmtree(self._folder)


def _lines(pieces: Iterable[WrittenPiece]) -> str:
    return "".join(json.dumps(vars(piece)) + "\n" for piece in pieces)
