"""Delimited tables as spreadsheets and people save them: finds the separator and the header."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TextIO

from forklab.data.readers import streams
from forklab.data.rows import OnBadRow, Row, column_key, excerpt
from forklab.encoding import is_damaged
from forklab.errors import InputError

_SEPARATORS = ",;\t|"
_BLANK = _SEPARATORS + " \xa0\r\n"
_SAMPLE_CHARS = 1 << 18
_SAMPLE_RECORDS = 100
_HEADER_WITHIN = 20
_NAME = re.compile(r"[^\W\d][^\n?!:]{0,63}(?<!\.)")
_ONE_WORD = re.compile(r'"?[^\W\d][\w.-]*\s*"?')
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def guard_formula(text: str) -> str:
    """Puts a quote before text that a spreadsheet would run. `unguard_formula` is its exact inverse."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguard_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    """The cells up to the last one that is not empty. `width` counts all of them."""
    width: int
    first_line: int
    last_line: int


@dataclass(frozen=True)
class _Dialect:
    separator: str
    header: _Record
    fit: float
    """The share of sampled rows that are as wide as the header."""

    @property
    def padded(self) -> bool:
        return len(self.header.cells) > 1 and all(cell[:1] == " " for cell in self.header.cells[1:])


def csv_rows(
    stream: TextIO, name: str, separator: str, on_bad_row: OnBadRow, expected: Sequence[str]
) -> Iterator[Row]:
    """The rows below the header. The stream must keep line ends, which a cell may hold."""
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_ROW_CHARS))
    dialect = _sniff(stream.read(_SAMPLE_CHARS), separator, expected)
    if dialect is None:
        raise InputError(f"{name} has no header: it is empty, or a quote at its start is never closed.")
    stream.seek(0)
    lines = streams.lines(stream, name)
    top = list(islice(lines, dialect.header.last_line))
    above = top[: dialect.header.first_line - 1]
    if any(line.strip(_BLANK + '"') and not _declared_separator(line) for line in above):
        logging.getLogger(__name__).warning(
            "%s: the header is on line %d; the lines above it are ignored.", name, len(above) + 1
        )
    header = next(csv.reader(top[len(above) :], delimiter=dialect.separator, skipinitialspace=True))
    columns = _column_names(header[: len(dialect.header.cells)], f"{name}:{len(above) + 1}")
    if "\r" in top[-1][-2:]:  # Whatever changed the file's line ends changed those inside its cells too.
        lines = (line.rstrip("\r\n") + "\n" for line in lines)
    for line, cells in _records(lines, name, dialect, header, on_bad_row):
        yield Row(dict(zip(columns, cells, strict=True)), f"{name}:{line}")


def _column_names(header: list[str], origin: str) -> list[str]:
    if is_damaged("".join(header)):
        raise streams.damaged(origin)
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    key, times = Counter(map(column_key, names)).most_common(1)[0]
    if times > 1:
        raise InputError(f"{origin}: the header has the column {excerpt(key)} {times} times. Rename one.")
    return names


def _records(
    lines: Iterator[str], name: str, dialect: _Dialect, header: list[str], on_bad_row: OnBadRow
) -> Iterator[tuple[int, list[str]]]:
    # A table of one column needs no quotes around its commas, and people leave them out.
    separator = dialect.separator if dialect.header.width > 1 else "\x1f"
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=dialect.padded, strict=True)
    width, offset = len(dialect.header.cells), dialect.header.last_line
    while True:
        line = offset + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = InputError(
                f"{name}:{line}: a quote is not closed, or text follows it ({error}). "
                "Put the whole cell in quotes and double each quote inside it."
            )
            if offset + reader.line_num > line:  # Skipping would lose an unknown number of rows.
                raise problem from None
            on_bad_row(problem)
            continue
        if cells is None:
            return
        text = "".join(cells)
        if len(text) > streams.MAX_ROW_CHARS:
            raise streams.too_long(f"{name}:{line}")
        if not text.strip(_BLANK if width == 1 else None):
            continue
        if is_damaged(text):
            on_bad_row(streams.damaged(f"{name}:{line}"))
        elif cells == header and width > 1:
            on_bad_row(InputError(f"{name}:{line}: this row repeats the header. Remove it."))
        elif len(cells) == width:
            yield line, cells
        elif len(cells) > width and not "".join(cells[width:]).strip():
            yield line, cells[:width]
        else:
            advice = f"Put quotes around text that holds {dialect.separator!r}, and keep only one header."
            on_bad_row(
                InputError(
                    f"{name}:{line}: this row ({excerpt(dialect.separator.join(cells))}) has {len(cells)} "
                    f"cell{'s' * (len(cells) > 1)}, but the header on line {dialect.header.first_line} "
                    f"has {width}. " + (advice if len(cells) > width else "Complete or remove it.")
                )
            )


def _declared_separator(line: str) -> str | None:
    match = re.match(r'"?sep=([,;\t|])"?[,;\t]*\s*$', line, re.IGNORECASE)
    return match[1] if match else None


def _sniff(sample: str, usual: str, expected: Sequence[str]) -> _Dialect | None:
    first_line = io.StringIO(sample.lstrip(), newline="").readline()
    declared = _declared_separator(first_line)
    dialects = []
    for separator in declared or dict.fromkeys(usual + _SEPARATORS):
        records = _sample_records(sample, separator)[1 if declared else 0 :]
        if records:
            header = _find_header(records, expected, bool(_ONE_WORD.fullmatch(first_line.strip())))
            below = [record for record in records if record.first_line >= header.first_line]
            fit = sum(len(record.cells) <= len(header.cells) <= record.width for record in below) / len(below)
            dialects.append(_Dialect(separator, header, fit))
    tables = [dialect for dialect in dialects if len(dialect.header.cells) > 1]
    if not tables:
        # A table of one column may still end its lines with a separator, as in "prompt;".
        ended = [dialect for dialect in dialects if dialect.header.width > 1]
        return next(iter(ended or dialects), None)
    return max(tables, key=lambda table: (table.fit > 0.5, -table.header.first_line, len(table.header.cells)))


def _sample_records(sample: str, separator: str) -> list[_Record]:
    source = io.StringIO(sample, newline="").readlines()
    reader = csv.reader(source, delimiter=separator)
    records: list[_Record] = []
    while len(records) < _SAMPLE_RECORDS and reader.line_num < len(source):
        first_line = reader.line_num + 1
        cells = next(reader)
        used = max((index + 1 for index, cell in enumerate(cells) if cell.strip(' "\t\xa0')), default=0)
        if "".join(cells[:used]).strip():
            records.append(_Record(cells[:used], len(cells), first_line, reader.line_num))
    return records


def _find_header(records: list[_Record], expected: Sequence[str], starts_with_word: bool) -> _Record:
    """The first record, unless it looks like a title and a later one looks like column names."""
    top = records[:_HEADER_WITHIN]
    wanted = set(map(column_key, expected))
    for record in top:
        if wanted and wanted <= {column_key(cell.strip(' "')) for cell in record.cells}:
            return record
    first, rest = top[0], top[1:]
    if not rest:
        return first
    width = Counter(len(record.cells) for record in reversed(records[1:])).most_common(1)[0][0]
    after_gaps = [below for above, below in pairwise(top) if below.first_line > above.last_line + 1]
    set_apart = rest[0] in after_gaps
    if width == 1:
        names = (gap for gap in after_gaps if len(gap.cells) == 1 and _ONE_WORD.fullmatch(gap.cells[0]))
        return first if starts_with_word or all(map(_ONE_WORD.fullmatch, first.cells)) else next(names, first)
    # One word above rows with commas is the header of a list of unquoted sentences.
    if (starts_with_word and not set_apart) or _named(first) >= width:
        return first
    if len(first.cells) >= width and _named(first) == len(first.cells) - 1 and not first.cells[0]:
        return first  # A data frame that was saved with its index has no name for the first column.
    return next((record for record in rest[:-1] if _is_names(record, width)), first)


def _named(record: _Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def _is_names(record: _Record, width: int) -> bool:
    names = [cell.strip(' "') for cell in record.cells]
    return len(set(names)) == len(names) >= width and all(
        _NAME.fullmatch(name) and len(name.split()) <= 3 for name in names
    )
