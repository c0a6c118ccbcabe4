"""Result tables: read whole into a data frame of text, and written so that spreadsheets are safe."""

from __future__ import annotations

import csv
import json
import logging
import numbers
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from forklab.data.readers.csv_rows import guard_formula
from forklab.data.readers.files import format_of, read_rows
from forklab.data.rows import (
    Row,
    as_boolean,
    as_number,
    column_key,
    excerpt,
    keyword,
    missing_column,
    number_readings,
)
from forklab.errors import InputError
from forklab.store.atomic import replacing

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

_ROWS_AT_ONCE = 500
_FEW_NAMES = 100
# A spreadsheet that splits at other separators too could find a formula after one of them.
_NEEDS_QUOTES = ";\t|\r\n"


def read_table(path: Path | str, required: Sequence[str] = (), spelled: bool = False) -> pd.DataFrame:
    """Every cell as trimmed text ("" if it is empty), under the `column_key` of its column's name.

    The index holds the origin of each row, such as `items.csv:12`. A `.txt` file is read as a table.
    With `spelled`, columns keep their names as the file spells them.
    """
    import pyarrow as pa

    path, batches, all_spellings = Path(path), [], dict[str, str]()
    rows = read_rows(path, "tsv" if format_of(path) == "text" else None, expected=required)
    # Arrow holds text far more compactly than rows do, so only a few rows are kept at a time.
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        names = dict.fromkeys(chain.from_iterable(row.fields for row in batch))
        spellings = {column_key(name): name for name in names}
        all_spellings |= spellings
        cells = {key: _tidy_column(batch, name) for key, name in spellings.items()}
        batches.append(pa.table({"Origin": [row.origin for row in batch], **cells}))  # No key has a capital.
    if not batches:
        raise InputError(f"{path} has no rows.")
    table = pa.concat_tables(batches, promote_options="default").to_pandas().set_index("Origin").fillna("")
    check_columns(table, required, str(path))
    return table.rename(columns=all_spellings) if spelled else table


def check_columns(table: pd.DataFrame, required: Sequence[str], name: str) -> None:
    for column in required:
        if column not in table:
            raise InputError(f"{name}: {missing_column(column, table.columns)}")
        note_look_alikes(table, column)


def _tidy_column(rows: list[Row], name: str) -> list[str]:
    """Most cells are ASCII text under the same spelling, for which `Row.get` and `tidy_cell` are slow."""
    cells = [row.fields[name] if name in row.fields else row.get(name) for row in rows]
    return [cell.strip() if type(cell) is str and cell.isascii() else tidy_cell(cell) for cell in cells]


def is_delimited(path: Path) -> bool:
    return format_of(path) in ("csv", "tsv", "text")


def tidy_cell(value: Any) -> str:
    return unicodedata.normalize("NFC", _text(value).strip())


def note_look_alikes(table: pd.DataFrame, column: str) -> None:
    """Warns of names like "web" and "Web.", which are probably one arm and would be analysed as two."""
    names = table[column].unique()
    first: dict[str, str] = {}
    for name in names if len(names) <= _FEW_NAMES else ():
        other = first.setdefault(keyword(name).rstrip("."), name)
        if other != name and not number_readings(name):
            where = table[column].eq(name).idxmax()
            logging.getLogger(__name__).warning(
                f"{where}: {column} {excerpt(name)} is kept apart from {excerpt(other)}. "
                "If they are one, spell them alike."
            )


def number_column(table: pd.DataFrame, column: str, allow_empty: bool = False) -> np.ndarray:
    """A column as finite floats (NaN for an allowed empty cell). A column of TRUE/yes gives 1 and 0.

    The column as a whole settles whether "1,234" has a decimal comma.
    """
    import numpy as np
    import pandas as pd
    import pyarrow as pa

    try:
        plain = pa.array(table[column]).cast(pa.float64()).to_numpy(zero_copy_only=False).copy()
        if np.isfinite(plain).all():
            return plain
    except pa.ArrowInvalid:
        pass
    codes, distinct = pd.factorize(table[column])
    first_lines = table.index[np.unique(codes, return_index=True)[1]]
    texts = distinct.tolist()
    readings = [number_readings(text) for text in texts]
    decimal = next((next(iter(reading)) for reading in readings if len(reading) == 1), None)
    only_truths = all(set(reading.values()) <= {0, 1} for reading in readings)
    values = np.full(len(texts), np.nan)
    for index, (text, reading) in enumerate(zip(texts, readings, strict=True)):
        if decimal and list(reading) == [decimal]:
            values[index] = reading[decimal]
        elif text or not allow_empty:
            where = f"{first_lines[index]}, column '{column}'"
            values[index] = _number_or_truth(text, where, decimal, only_truths)
    return values[codes]


def _number_or_truth(text: str, where: str, decimal: str | None, only_truths: bool) -> float:
    try:
        return as_number(text, where, decimal)
    except InputError as not_a_number:
        if not only_truths:
            raise
        try:
            return float(as_boolean(text))
        except InputError:
            raise not_a_number from None


def write_csv(path: Path | str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes UTF-8 whole or not at all. Text that a spreadsheet would run gets a leading quote."""
    texts = (map(_text, row) for row in chain([header], rows))
    # Text that has a leading quote is safe already, and would gain another each time it was written.
    cells = [[text if text.startswith("'") else guard_formula(text) for text in row] for row in texts]
    if any(len(row) != len(header) for row in cells):
        raise ValueError(f"a row of {path} does not have {len(header)} cells")
    write_cells(path, cells)


def write_cells(path: Path | str, rows: Iterable[Sequence[str]]) -> None:
    """Writes rows, header included, whose cells have already been through `csv_cell`."""
    path = Path(path)
    if path.is_dir() or any(folder.is_file() for folder in path.parents):
        raise InputError(f"Cannot write {path}: it is a folder, or lies inside a file. Choose another name.")
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        # csv quotes a cell that holds any character of the line end, which is then replaced by a plain one.
        sink = SimpleNamespace(write=lambda line: file.write(line.removesuffix(_NEEDS_QUOTES) + "\n"))
        csv.writer(sink, lineterminator=_NEEDS_QUOTES).writerows(rows)


def csv_cell(value: Any) -> str:
    """A cell of a table that forklab reads back, from which `unguard_formula` recovers the exact text."""
    return guard_formula(_text(value))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) in (int, float):  # The general test below is several times slower.
        return str(value) if value == value else ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or (isinstance(value, numbers.Real) and value != value) else str(value)
