"""Result tables: read whole into a data frame of text, and written so that spreadsheets are safe."""

from __future__ import annotations

import json
import logging
import numbers
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forklab.data.readers.csv_rows import csv_records, guard_formula, unguard_formula
from forklab.data.readers.files import SEPARATORS, format_of, read_rows
from forklab.data.readers.streams import open_text
from forklab.data.rows import column_key, excerpt, missing_column, stop
from forklab.data.values import as_boolean, as_number, keyword, number_readings
from forklab.errors import InputError
from forklab.store.atomic import replacing

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

_FEW_NAMES = 100
_NEEDS_QUOTES = re.compile(r'[",;\t|\r\n]|^\s|\s$')


def read_table(path: Path | str, required: Sequence[str] = (), encoding: str | None = None) -> pd.DataFrame:
    """Every cell as trimmed text ("" if empty), under lower-case names or the spelling in `required`.

    The index holds line numbers (row numbers for JSON and Parquet); `place` words one for a message.
    """
    path = Path(path)
    kind = format_of(path)
    if kind in SEPARATORS or kind == "text":
        with open_text(path, encoding, newline="") as stream:
            table = _frame(*csv_records(stream, path.name, SEPARATORS.get(kind, "\t"), stop, required))
        table.attrs.update(before=f"{path.name}:", after="")
    else:
        table = _frame(*_named_records(path, encoding))
        table.attrs.update(before=f"{path.name} (row ", after=")")
    if table.empty:
        raise InputError(f"{path} has no rows.")
    spelling = {column_key(name): name for name in required}
    found = list(table.columns)
    table.columns = [spelling.get(column_key(name), column_key(name)) for name in found]
    for name in required:
        if name not in table.columns:
            raise InputError(f"{path}: {missing_column(name, found)}")
        _note_look_alikes(table, name)
    return table


def _note_look_alikes(table: pd.DataFrame, column: str) -> None:
    """Among a few names, "web" and "Web." are likely one arm, which would be analysed as two."""
    names = table[column].unique()
    first: dict[str, str] = {}
    for name in names if len(names) <= _FEW_NAMES else ():
        other = first.setdefault(keyword(name).rstrip("."), name)
        if other != name and not number_readings(name):
            where = place(table, table[column].eq(name).idxmax())
            logging.getLogger(__name__).warning(
                f"{where}: {column} {excerpt(name)} is kept apart from {excerpt(other)}. "
                "If they are one, spell them alike."
            )


def place(table: pd.DataFrame, line: int) -> str:
    """Where the row with this index label is: `items.csv:12`."""
    return f"{table.attrs.get('before', 'row ')}{line}{table.attrs.get('after', '')}"


def _named_records(path: Path, encoding: str | None) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Reads twice, since a JSON row may bring a column that the rows before it lack."""
    layouts = dict.fromkeys(tuple(row.fields) for row in read_rows(path, encoding=encoding))
    columns = list({column_key(name): name for name in chain.from_iterable(layouts)}.values())
    rows = enumerate(read_rows(path, encoding=encoding), 1)
    return columns, ((line, [guard_formula(_cell(row.get(name))) for name in columns]) for line, row in rows)


def _frame(columns: list[str], records: Iterator[tuple[int, list[str]]]) -> pd.DataFrame:
    import numpy as np
    import pandas as pd
    import pyarrow as pa

    lines: list[np.ndarray] = []
    chunks: dict[str, list[pa.Array]] = {name: [] for name in columns}
    while not lines or len(lines[-1]):
        # One flat list for a batch: a list per row would keep the garbage collector busy.
        batch_lines, batch_cells = [], []
        for line, cells in islice(records, 20_000):
            batch_lines.append(line)
            batch_cells += cells
        lines.append(np.array(batch_lines, np.int64))
        for index, chunk in enumerate(chunks.values()):
            chunk.append(_tidy(pa.array(batch_cells[index :: len(columns)], pa.large_string())))
    table = pa.table({name: pa.chunked_array(chunk) for name, chunk in chunks.items()}).to_pandas()
    return table.set_axis(pd.Index(np.concatenate(lines), name="line")) if columns else table


def _tidy(column: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    column = pc.utf8_trim_whitespace(column)
    odd = pc.or_(pc.starts_with(column, "'"), pc.invert(pc.string_is_ascii(column)))
    cells = [unicodedata.normalize("NFC", unguard_formula(cell)) for cell in column.filter(odd).to_pylist()]
    return pc.replace_with_mask(column, odd, pa.array(cells, pa.large_string())) if cells else column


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
            where = f"{place(table, first_lines[index])}, column '{column}'"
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
    path = Path(path)
    if path.is_dir() or any(folder.is_file() for folder in path.parents):
        raise InputError(f"Cannot write {path}: it is a folder, or lies inside a file. Choose another name.")
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        for row in chain([header], rows):
            if len(row) != len(header):
                raise ValueError(f"a row of {path.name} has {len(row)} cells, not {len(header)}")
            file.write(",".join([_quoted(guard_formula(_cell(value))) for value in row]) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or (isinstance(value, numbers.Real) and value != value) else str(value)


def _quoted(cell: str) -> str:
    # Other separators are quoted too, or a spreadsheet that splits at ";" could find a formula after one.
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell
