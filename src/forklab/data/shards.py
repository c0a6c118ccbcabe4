"""A corpus as shards that can be read in part, and cut into pieces that together hold each row once.

Each row of a shard has a position from 0 to 1. Plain lines are reached by their bytes, and Parquet by its row
groups. Pieces come in the stored order or at random, and depend on the corpus and the draw alone, never on a
budget or on the number of workers. A small sample is therefore the start of a larger one.
"""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from forklab.data.readers import streams
from forklab.data.readers.files import format_of, parquet_group, parquet_groups, read_rows
from forklab.data.readers.folders import PACKED_ENDINGS
from forklab.data.readers.json_rows import json_line_rows, one_value_a_line
from forklab.data.rows import OnBadRow, Row
from forklab.data.schedule import RngKey
from forklab.encoding import MARK_DAMAGE
from forklab.errors import InputError
from forklab.randomness import stream

Stretch = tuple[float, float]  # The positions from the first up to, but not including, the second.

# Multiples of the golden ratio spread evenly between 0 and 1, and follow no pattern in the rows.
_GOLDEN = (5**0.5 - 1) / 2

_LINE_FORMATS = ("jsonl", "json", "lines", "text")
_BYTES_AT_ONCE = 1 << 20
_LONGEST_LINE = 4 * streams.MAX_ROW_CHARS + 4  # Any line that is cut here has too many characters.

ORDERED_PIECE_BYTES = 1 << 21  # This size has no effect on the result.

# Changing a size below changes every sample, so it needs a higher DRAW_VERSION.
DRAW_VERSION = 1
_PIECE_BYTES, _BLOCKS_PER_PIECE = 1 << 24, 32
_BLOCK_BYTES, _LEAST_BLOCK_BYTES = 1 << 18, 256
_FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 10, 1 << 24
_FIRST_BYTES, _BLOCKS_PER_DOUBLING = 1024, 32


class CorpusShard(ABC):
    """One file of a corpus, made of groups of rows. A group can be read only from its start."""

    size: int  # The stored size, in bytes.
    path: str | None = None  # Set for a file on this machine.

    @abstractmethod
    def num_groups(self) -> int: ...

    @abstractmethod
    def group(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]: ...

    def may_divide(self) -> bool:
        """False if the file's name already shows that the shard is a single group."""
        return True

    def least_read(self) -> float:
        """About how many bytes must be read to reach one row."""
        return self.size / max(1, self.num_groups())

    def footer_bytes(self) -> int:
        """What must be fetched to find the groups of a remote shard."""
        return 0

    def in_order(self, stretch: Stretch, on_bad_row: OnBadRow) -> Iterator[Row]:
        """Stretches that follow one another give all the rows, in their stored order."""
        groups = self.num_groups()
        for number in range(groups):
            if stretch[0] <= number / groups < stretch[1]:
                yield from self.group(number, on_bad_row)

    def drawn(self, stretches: Sequence[Stretch], on_bad_row: OnBadRow) -> Iterator[Row]:
        """Stretches that do not overlap share no row, and a row's chance is their length."""
        groups = self.num_groups()
        for number in range(groups):
            if any(low < (number + 1) / groups and number / groups < high for low, high in stretches):
                yield from self._drawn_from_group(number, groups, stretches, on_bad_row)

    def _drawn_from_group(
        self, number: int, groups: int, stretches: Sequence[Stretch], on_bad_row: OnBadRow
    ) -> Iterator[Row]:
        positions = ((number + index * _GOLDEN % 1) / groups for index in count())

        def next_is_drawn() -> bool:
            position = next(positions)
            return any(low <= position < high for low, high in stretches)

        # A bad row has a position too, or it would be counted each time that the group is read.
        def on_drawn_bad_row(error: InputError) -> None:
            if next_is_drawn():
                on_bad_row(error)

        return (row for row in self.group(number, on_drawn_bad_row) if next_is_drawn())


class FileShard(CorpusShard):
    def __init__(self, path: str, format: str | None, encoding: str | None) -> None:
        self.path, self._file, self._declared, self._encoding = path, Path(path), format, encoding
        self._format = format_of(self._file, format)
        try:
            self.size = self._file.stat().st_size
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def may_divide(self) -> bool:
        return self._format in ("parquet", *_LINE_FORMATS) and self._file.suffix.lower() not in PACKED_ENDINGS

    def num_groups(self) -> int:
        return self._row_groups if self._format == "parquet" else 1

    def group(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        if self._format == "parquet":
            return parquet_group(self._file, number)
        return read_rows(self._file, self._declared, self._encoding, on_bad_row)

    def least_read(self) -> float:
        return 0 if self._has_plain_lines else super().least_read()

    def in_order(self, stretch: Stretch, on_bad_row: OnBadRow) -> Iterator[Row]:
        if stretch != (0, 1) and self._has_plain_lines:
            return self._lines(stretch, on_bad_row)
        return super().in_order(stretch, on_bad_row)

    def drawn(self, stretches: Sequence[Stretch], on_bad_row: OnBadRow) -> Iterator[Row]:
        if self._has_plain_lines:
            return (row for stretch in sorted(stretches) for row in self._lines(stretch, on_bad_row))
        return super().drawn(stretches, on_bad_row)

    @cached_property
    def _row_groups(self) -> int:
        return parquet_groups(self._file)

    @cached_property
    def _has_plain_lines(self) -> bool:
        if self._format not in _LINE_FORMATS:
            return False
        with streams.open_bytes(self._file) as raw:
            if type(raw) is not io.BufferedReader or b"\n" not in raw.read(_BYTES_AT_ONCE):
                return False  # The file is compressed, or has no newline near its start.
        with streams.open_text(self._file, self._encoding) as text:
            if text.encoding not in ("utf-8", "utf-8-sig"):
                return False
            if self._format in ("json", "jsonl"):
                return one_value_a_line(text, self._format == "jsonl")
            return self._format == "lines" or streams.text_unit(text) == "lines"

    def _lines(self, stretch: Stretch, on_bad_row: OnBadRow) -> Iterator[Row]:
        """A row's position is that of its first byte, so that a long row is no likelier than a short one."""
        low, high = (int(edge * self.size) for edge in stretch)
        with streams.open_bytes(self._file) as raw:
            if low:
                raw.seek(low - 1)
                raw.readline(high - low + 1)
            if (start := raw.tell()) >= high:
                return
            content = raw.read(high - start)
            content += b"" if content.endswith(b"\n") else raw.readline(_LONGEST_LINE)
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8" if start else "utf-8-sig", MARK_DAMAGE)
        name = f"{self._file} (from byte {start})"
        if self._format in ("json", "jsonl"):
            yield from json_line_rows(text, name, on_bad_row)
        else:
            yield from streams.text_rows(text, name, "lines", on_bad_row)


def with_line_numbers(message: str, paths: Sequence[str]) -> str:
    """Names rows by their line in the whole file, which is too slow to work out for every row."""
    for path in (path for path in paths if f"{path} (from byte " in message):

        def origin(found: re.Match[str], path: str = path) -> str:
            return f"{path}:{_lines_before(Path(path), int(found[1])) + int(found[2])}"

        message = re.sub(re.escape(path) + r" \(from byte (\d+)\):(\d+)", origin, message)
    return message


def _lines_before(file: Path, byte: int) -> int:
    with streams.open_bytes(file) as raw:
        sizes = (min(_BYTES_AT_ONCE, byte - done) for done in range(0, byte, _BYTES_AT_ONCE))
        return sum(raw.read(size).count(b"\n") for size in sizes)


class Blocks:
    """Every shard cut into equal stretches of at most so many bytes, numbered across the shards."""

    def __init__(self, sizes: Sequence[int], most_bytes: float) -> None:
        self._counts = np.maximum(1, np.ceil(np.array(sizes) / most_bytes)).astype(np.int64)
        self._ends = np.cumsum(self._counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def find(self, block: int, within: Stretch = (0, 1)) -> tuple[int, Stretch]:
        """The block's shard, and the stretch of that shard which `within` the block covers."""
        shard = int(np.searchsorted(self._ends, block, side="right"))
        blocks = int(self._counts[shard])
        place = block - int(self._ends[shard]) + blocks
        return shard, ((place + within[0]) / blocks, (place + within[1]) / blocks)


class OrderedPieces:
    def __init__(self, shards: Sequence[CorpusShard]) -> None:
        self._shards = shards
        self._blocks = Blocks([shard.size * shard.may_divide() for shard in shards], ORDERED_PIECE_BYTES)

    def __len__(self) -> int:
        return len(self._blocks)

    def shards(self, number: int) -> list[CorpusShard]:
        return [self._shards[self._blocks.find(number)[0]]]

    def size(self, number: int) -> float:
        shard, (low, high) = self._blocks.find(number)
        return self._shards[shard].size * (high - low)

    def rows(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        shard, stretch = self._blocks.find(number)
        return self._shards[shard].in_order(stretch, on_bad_row)


@dataclass(frozen=True)
class _Run:
    """The places in the order of blocks that make one piece."""

    places: range
    rest: bool = False  # Whether the piece takes what the first pieces left of their blocks.


class DrawnPieces:
    """The corpus's blocks in random order, so that every row has the same chance to come early.

    Of the first blocks only a slice is taken, which grows with the sample. A sample of any size then comes
    from dozens of places, and a large one is read in whole blocks. The rest of those blocks comes last.
    """

    def __init__(self, shards: Sequence[CorpusShard], rng_key: RngKey) -> None:
        self._shards, self._rng_key = shards, rng_key
        sizes = [shard.size for shard in shards]
        # A block smaller than what must be read to reach it would only waste reading.
        size = min(max(_BLOCK_BYTES, shards[int(np.argmax(sizes))].least_read()), sum(sizes) / _FEWEST_BLOCKS)
        size = min(max(size, _LEAST_BLOCK_BYTES, sum(sizes) / _MOST_BLOCKS), _PIECE_BYTES)
        self._blocks = Blocks(sizes, size)
        self._order = np.arange(len(self._blocks), dtype=np.uint32)
        stream("blocks", *rng_key).shuffle(self._order)
        shares = (_FIRST_BYTES * 2 ** (place / _BLOCKS_PER_DOUBLING) / size for place in count())
        self._shares = list(takewhile(lambda share: share < 1, shares))[: len(self._order)]
        self._turns = stream("slices", *rng_key).random(len(self._shares)).tolist()
        self._runs = [*self._cut(len(self._order), size, False), *self._cut(len(self._shares), size, True)]

    def __len__(self) -> int:
        return len(self._runs)

    def shards(self, number: int) -> list[CorpusShard]:
        return [self._shards[shard] for shard in self._stretches(number)]

    def rows(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        """The rows are shuffled, so that a sample which ends inside the piece takes a fair part of it."""
        stretches = self._stretches(number)
        rows = [row for shard in stretches for row in self._shards[shard].drawn(stretches[shard], on_bad_row)]
        return (rows[index] for index in stream("piece", *self._rng_key, number).permutation(len(rows)))

    def _cut(self, places: int, block_bytes: float, rest: bool) -> Iterator[_Run]:
        start = 0
        while start < places:
            share = self._shares[start] if start < len(self._shares) and not rest else 1
            blocks = max(1, min(_BLOCKS_PER_PIECE, int(_PIECE_BYTES / (share * block_bytes))))
            yield _Run(range(start, min(start + blocks, places)), rest)
            start += blocks

    def _stretches(self, number: int) -> dict[int, list[Stretch]]:
        found: dict[int, list[Stretch]] = {}
        run = self._runs[number]
        for place in run.places:
            for within in self._slice(place, run.rest):
                shard, stretch = self._blocks.find(int(self._order[place]), within)
                found.setdefault(shard, []).append(stretch)
        return dict(sorted(found.items()))

    def _slice(self, place: int, rest: bool) -> list[Stretch]:
        """A slice starts anywhere in its block and wraps around, so a block's first rows are no likelier."""
        if place >= len(self._shares):
            return [(0, 1)]
        start, stop = self._turns[place], (self._turns[place] + self._shares[place]) % 1
        start, stop = (stop, start) if rest else (start, stop)
        return [(start, stop)] if start < stop else [(start, 1), (0, stop)]
