"""Reads the rows of a data file one at a time, whatever its format. Every reader in forklab starts here."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from forklab.data.readers.csv_rows import csv_rows
from forklab.data.readers.folders import FORMATS, PACKED_ENDINGS, ending_of, expand
from forklab.data.readers.json_rows import json_rows
from forklab.data.readers.streams import open_bytes, open_text, text_rows
from forklab.data.rows import OnBadRow, Row, stop
from forklab.errors import InputError, suggest
from forklab.study.sources import Format

_SEPARATORS = {"csv": ",", "tsv": "\t"}

_ROWS_AT_ONCE = 256


def read_rows(
    path: Path | str,
    format: str | None = None,
    encoding: str | None = None,
    on_bad_row: OnBadRow | None = None,
    expected: Sequence[str] = (),
) -> Iterator[Row]:
    """A file's rows. A bad row raises InputError, or is skipped once `on_bad_row` has been given the error.

    The `expected` columns help to find the header of a CSV file below a title.
    """
    rows = _rows(Path(path), format_of(Path(path), format), encoding, on_bad_row or stop, expected)
    first = next(rows, None)
    if first is None:  # This is not an error, since one shard of many may be empty.
        logging.getLogger(__name__).warning("%s has no rows that can be read.", path)
    else:
        yield first
        yield from rows


def read_all(path: Path) -> Iterator[Row]:
    """The rows of a file, or of all the data files in a folder. Each row's origin is unique."""
    if not path.is_dir():
        yield from read_rows(path)
        return
    for file in expand(path):
        folders = "".join(f"{part}/" for part in file.parent.relative_to(path).parts)
        yield from (Row(row.fields, folders + row.origin) for row in read_rows(file))


def _rows(
    path: Path, kind: str, encoding: str | None, on_bad_row: OnBadRow, expected: Sequence[str]
) -> Iterator[Row]:
    if kind in ("parquet", "arrow"):
        yield from arrow_rows(path, kind)
        return
    with open_text(path, encoding, newline="" if kind in _SEPARATORS else None) as stream:
        if kind in _SEPARATORS:
            yield from csv_rows(stream, path.name, _SEPARATORS[kind], on_bad_row, expected)
        elif kind in ("json", "jsonl"):
            yield from json_rows(stream, path.name, kind == "jsonl", on_bad_row)
        else:
            yield from text_rows(stream, path.name, None if kind == "text" else kind, on_bad_row)


def format_of(path: Path, declared: str | None = None) -> str:
    """The declared format, or that of the ending. For `text`, the content decides on lines or paragraphs."""
    if declared is not None:
        if declared not in get_args(Format):
            raise InputError(f"{path}: '{declared}' is not a format. {suggest(declared, get_args(Format))}")
        return declared
    ending = ending_of(path)
    if ending not in FORMATS:
        # Opening the file gives a better message if it is missing, a workbook or an archive.
        with open_text(path, "utf-8"):
            raise InputError(
                f"{path}: cannot tell the format from the file's ending. Use one of {', '.join(FORMATS)} "
                f"(which {', '.join(PACKED_ENDINGS)} may follow), or set `format`."
            )
    return FORMATS[ending]


def arrow_rows(path: Path, kind: str) -> Iterator[Row]:
    """The rows of a `parquet` file, or of an `arrow` file as the datasets library saves it."""
    with _opened(path, kind) as raw:
        for number, fields in enumerate(_parquet(_table(raw)) if kind == "parquet" else _arrow(raw), 1):
            yield Row(fields, f"{path.name} (row {number})")


def parquet_groups(path: Path) -> int:
    with _opened(path, "parquet") as raw:
        return _table(raw).num_row_groups


def parquet_group(path: Path, group: int) -> Iterator[Row]:
    with _opened(path, "parquet") as raw:
        table = _table(raw)
        before = sum(table.metadata.row_group(earlier).num_rows for earlier in range(group))
        for number, fields in enumerate(_parquet(table, [group]), before + 1):
            yield Row(fields, f"{path.name} (row {number})")


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    import pyarrow

    with open_bytes(path) as raw:
        try:
            yield raw
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(f"{path} is not a whole {kind.title()} file ({error}). Copy it again.") from None


def _table(raw: Any) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)


def _parquet(table: Any, groups: list[int] | None = None) -> Iterator[dict[str, Any]]:
    for batch in table.iter_batches(batch_size=_ROWS_AT_ONCE, row_groups=groups, use_threads=False):
        yield from batch.to_pylist()


def _arrow(raw: Any) -> Iterator[dict[str, Any]]:
    import pyarrow.ipc

    has_footer = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = pyarrow.ipc.open_file(raw) if has_footer else pyarrow.ipc.open_stream(raw)
    row_type = pyarrow.struct(reader.schema)
    has_json = "arrow.json" in str(row_type)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader:
        batch.validate(full=True)  # The format has no checks of its own, and bad offsets would crash Python.
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            rows = batch.slice(start, _ROWS_AT_ONCE).to_pylist()
            yield from (_decoded(row, row_type) for row in rows) if has_json else rows


def _decoded(value: Any, kind: Any) -> Any:
    """The datasets library stores values of mixed shapes, such as turns with tool calls, as JSON text."""
    if isinstance(value, dict):
        return {name: _decoded(part, kind.field(name).type) for name, part in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(part, kind.value_type) for part in value]
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and value is not None else value
