"""A short cut past `read_table` for large files that need none of its tidying, as programs write them."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from forklab.data.rows import column_key

MANY_ROWS = 50_000
# Printable ASCII, with no padding and no quote that guards a formula.
_TIDY = r"^([!-&(-~]([ -~]*[!-~])?)?$"


def read_if_tidy(path: Path, required: Sequence[str], optional: Sequence[str]) -> pd.DataFrame | None:
    """These columns as `read_table` gives them, or None at the first doubt."""
    wanted = (*required, *optional)
    try:
        typed = _read(path, wanted)
    except (pa.ArrowException, OSError, ValueError):
        return None
    if typed is None or typed.num_rows < MANY_ROWS or not set(required) <= set(typed.column_names):
        return None
    columns = {}
    for name, column in zip(typed.column_names, typed.columns, strict=True):
        if column_key(name) not in wanted:
            continue
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        exact = pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string())
        score = name == "value" and kind in (pa.float64(), pa.float32(), pa.bool_())
        if name != column_key(name) or name in columns or not (exact or score):
            return None
        column = column.cast(pa.float64()) if kind == pa.float32() else column
        columns[name] = column.cast(pa.large_string()).fill_null("")
        distinct = columns[name].unique()
        # An empty row or a repeated header shows in the first column.
        odd = name == required[0] and pc.any(pc.is_in(distinct, pa.array(["", name], distinct.type))).as_py()
        if odd or not pc.all(pc.match_substring_regex(distinct, _TIDY)).as_py():
            return None
    first, before, after = (
        (2, f"{path.name}:", "") if path.suffix == ".csv" else (1, f"{path.name} (row ", ")")
    )
    table = pa.table(columns).to_pandas().set_axis(pd.RangeIndex(first, first + typed.num_rows))
    table.attrs.update(before=before, after=after)
    return table


def _read(path: Path, text_columns: Sequence[str]) -> pa.Table | None:
    if path.suffix == ".parquet":
        return pyarrow.parquet.ParquetFile(path).read()
    if path.suffix == ".jsonl":
        return pyarrow.json.read_json(path)
    if path.suffix != ".csv":
        return None
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(text_columns, pa.string()))
    typed = pyarrow.csv.read_csv(path, convert_options=as_text)
    with path.open("rb") as file:
        # Messages give line numbers, so each row must be one line.
        return typed if sum(1 for _ in file) == typed.num_rows + 1 else None
