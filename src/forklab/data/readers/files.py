"""Finds data files and reads their rows one at a time. Every reader in forklab starts here."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from forklab.data.readers.csv_rows import csv_rows
from forklab.data.readers.json_rows import json_rows
from forklab.data.readers.streams import open_bytes, open_text
from forklab.data.readers.text_rows import text_rows
from forklab.data.rows import OnBadRow, Row, stop
from forklab.errors import InputError, suggest
from forklab.study.sources import Format

__all__ = ["Row", "expand", "format_of", "read_rows"]

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_PACKED_ENDINGS = (".gz", ".zst", ".xz", ".bz2")
_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "paragraphs",
}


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


def _rows(
    path: Path, kind: str, encoding: str | None, on_bad_row: OnBadRow, expected: Sequence[str]
) -> Iterator[Row]:
    if kind == "parquet":
        yield from _parquet_rows(path)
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
    ending = _ending(path, _PACKED_ENDINGS)
    if ending not in _FORMATS:
        # Opening the file gives a better message if it is missing, a workbook or an archive.
        with open_text(path, "utf-8"):
            raise InputError(
                f"{path}: cannot tell the format from the file's ending. Use one of {', '.join(_FORMATS)} "
                f"(which {', '.join(_PACKED_ENDINGS)} may follow), or set `format`."
            )
    return _FORMATS[ending]


def _ending(path: Path, ignored: tuple[str, ...]) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in ignored else name.suffix


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as raw:
        try:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(batch_size=256, use_threads=False)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Row(fields, f"{path.name} (row {number})")
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def expand(patterns: Iterable[Path | str] | Path | str, base: Path = Path()) -> list[Path]:
    """The files that paths, globs and folders name: in the patterns' order, each one's files sorted."""
    files: dict[Path, Path] = {}
    for pattern in [patterns] if isinstance(patterns, str | Path) else patterns:
        for file in _matches(os.path.expanduser(pattern), base):  # noqa: PTH111
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _matches(pattern: str, base: Path) -> list[Path]:
    path = base / pattern
    try:
        if path.exists():  # A real name may hold brackets, which a glob would take for a pattern.
            found = [path]
        else:
            found = [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207
        files = {file for match in found for file in (_data_files(match) if match.is_dir() else [match])}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if files:
        return sorted(files, key=lambda file: file.parts)
    if found:
        raise InputError(f"{path} holds no data files ({', '.join(_FORMATS)}).")
    if any(wildcard in pattern for wildcard in "*?["):
        raise InputError(f"No file matches {path}.")
    raise InputError(f"{path} does not exist. Check its spelling and folder.")


def _data_files(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name.startswith((".", "_", "~$")) or entry.stem.upper() in ("README", "LICENSE"):
            continue
        if entry.is_dir():
            if not folder.resolve().is_relative_to(entry.resolve()):  # A link back up would never end.
                yield from _data_files(entry)
        elif _ending(entry, (".gz",)) in _FORMATS:  # More endings would change the keys of stored nodes.
            yield entry
