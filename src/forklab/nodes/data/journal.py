"""Token rows that grow piece by piece, with a record from which an interrupted node goes on."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from forklab.data.token_rows import RowWriter, Sizes
from forklab.stats.records import FilterCounts
from forklab.store.atomic import flush_to_disk

_PIECES = "pieces.jsonl"
_SECONDS_BETWEEN_SAVES = 1.0


@dataclass(frozen=True)
class WrittenPiece:
    number: int
    start: Sizes
    stop: Sizes
    rows: int
    tokens: int
    selected: int  # The rows that were handed to the tokenizer, kept or not.
    truncated: int
    dropped: dict[str, int]
    filtered: FilterCounts
    stamps: dict[str, list[int]]  # Of the files that it was read from.
    profile: dict[str, int] = field(default_factory=dict)  # For the comparison with its filter's labels.


def stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    found = {}
    for path in paths:
        with suppress(OSError):
            status = Path(path).stat()
            found[path] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return found


def read_pieces(folder: Path) -> Iterator[WrittenPiece]:
    """It stops at a line that an interruption has cut off."""
    with suppress(FileNotFoundError, ValueError), (folder / _PIECES).open(encoding="utf-8") as file:
        for line in file:
            yield WrittenPiece(**json.loads(line))


class Journal:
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
