"""Reads the tables of `forklab fit-mix`: each run's shares, and each run's scores."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from forklab.data.readers.tables import number_column, read_table
from forklab.data.rows import column_key, excerpt
from forklab.errors import InputError, suggest
from forklab.report.importers.names import is_no_score
from forklab.report.importers.table import NO_VALUE, frame_cells, is_number
from forklab.wording import some

TableInput: TypeAlias = Path | str | pd.DataFrame
# Few names rule out a source, since a column of shares may well be called `web_tokens` or `id`.
_NO_SOURCE = re.compile(
    r"unnamed:_\d+|_index_level_0_|index|run|run_id|seed|steps?|epochs?|lr|learning_rate|params|flops"
    r"|total|(total_|num_|n_)?tokens"
)


@dataclass(frozen=True)
class RunTable:
    name: str  # for messages
    ids: list[str]
    columns: list[str]
    values: np.ndarray  # [run, column]
    notes: list[str]  # what was passed over or assumed


def run_key(name: str) -> str:
    """A run's name as the tables are joined on it. A data frame may have saved 7 as 7.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", name)


def read_mixes(source: TableInput, frame_name: str, sources: Sequence[str] = ()) -> RunTable:
    """The shares in their own unit. If `sources` are given, the table must have just those."""
    table, name, notes = _read(source, frame_name, sources, _is_no_source)
    cells = table.iloc[:, 1:]
    values = np.column_stack([_numbers(cells, column) for column in cells])
    _refuse_cell(cells, cells.isin(NO_VALUE), "is no share. Write 0 if the run did not use this source")
    _refuse_cell(cells, values < 0, "is below zero. Correct it")
    if (blanks := int(np.isnan(values).sum())) > 0:
        notes.append(f"{name}: empty shares were read as 0 ({blanks:,} of them).")
    values = np.nan_to_num(values)
    stray = _stray_column(values, list(cells))
    if stray is not None and column_key(cells.columns[stray]) not in map(column_key, sources):
        notes.append(f"{name}: passed over '{cells.columns[stray]}', since the shares add up without it.")
        cells, values = cells.drop(columns=cells.columns[stray]), np.delete(values, stray, axis=1)
    percent = cells.apply(lambda column: column.str.endswith("%"))
    if percent.any(axis=None):
        _refuse_cell(cells, ~percent & (values > 0), "has no % sign, as other shares do. Write all one way")
    if (empty := values.sum(axis=1) == 0).any():
        raise InputError(f"{table.index[empty.argmax()]}: every share is 0. Fill them in or remove the row.")
    columns = list(cells)
    if sources:
        values, columns = values[:, _places(columns, sources, name)], list(sources)
    if len(columns) < 2:
        raise InputError(
            f"{name} needs a first column that names the run, and one for each of 2 or more sources."
        )
    return RunTable(name, table.iloc[:, 0].tolist(), columns, values, notes)


def read_scores(source: TableInput, frame_name: str, wanted: Sequence[str]) -> RunTable:
    """The scores, with NaN for a missing one. A column in `wanted` is a score whatever its name."""
    table, name, notes = _read(source, frame_name, wanted, _is_no_score)
    cells = table.iloc[:, 1:]
    values = np.column_stack([_numbers(cells, column) for column in cells])
    for at, column in enumerate(cells):
        if (percent := cells[column].str.endswith("%")).any():
            bare = ~percent & (np.abs(values[:, at]) > 0)
            _refuse_cell(cells[[column]], bare.to_frame(), "has no % sign, as others do. Write all one way")
    return RunTable(name, table.iloc[:, 0].tolist(), list(cells), values, notes)


def _is_no_source(column: str) -> bool:
    return bool(_NO_SOURCE.fullmatch(column_key(column)))


def _is_no_score(column: str) -> bool:
    return _is_no_source(column) or is_no_score(column)


def _read(
    source: TableInput, frame_name: str, wanted: Sequence[str], is_setting: Callable[[str], bool]
) -> tuple[pd.DataFrame, str, list[str]]:
    """The column of ids and the columns of numbers, as text; the table's name; and notes on the rest."""
    if isinstance(source, pd.DataFrame):
        if source.index.name is None and not pd.api.types.is_integer_dtype(source.index):
            source = source.rename_axis("(index)")
        table, name = frame_cells(source, frame_name, spelled=True), frame_name
    else:
        table, name = read_table(source, spelled=True), str(source)
    ids = table.iloc[:, 0]
    if (ids == "").any():
        raise InputError(
            f"{(ids == '').idxmax()}: the first column, which names the run, is empty. Fill it in."
        )
    runs = ids.map(run_key)
    if runs.duplicated().any():
        line = runs.duplicated().idxmax()
        raise InputError(
            f"{line}: the run {excerpt(ids[line])} is already at {(runs == runs[line]).idxmax()}. The first "
            "column must name the run. Give each repeat of a mix its own name, and a row in both tables."
        )
    keys = set(map(column_key, wanted))
    rest = [column for column in table.columns[1:] if column_key(column) not in keys]
    settings = [c for c in rest if is_setting(c)]
    wordy = [c for c in rest if c not in settings and not any(map(is_number, table[c].unique()))]
    notes = []
    if settings:
        notes.append(
            f"{name}: passed over {some(map(repr, settings))}, whose names suggest settings or errors."
        )
    if wordy:
        notes.append(f"{name}: passed over {some(map(repr, wordy))}, for lack of numbers.")
    table = table.drop(columns=[*settings, *wordy])
    if table.shape[1] < 2:
        raise InputError(f"{name} needs a first column that names the run, and then columns of numbers.")
    return table, name, notes


def _numbers(cells: pd.DataFrame, column: str) -> np.ndarray:
    texts = cells[column].mask(cells[column].isin(NO_VALUE), "").str.replace(r"(?<=\d)\s*%$", "", regex=True)
    values = number_column(texts.to_frame(), column, allow_empty=True)
    _refuse_cell(cells[[column]], np.abs(values[:, None]) > 1e50, "is too large. Correct it")
    return values


def _refuse_cell(cells: pd.DataFrame, bad: np.ndarray | pd.DataFrame, problem: str) -> None:
    for row, column in np.argwhere(np.asarray(bad))[:1]:
        where = f"{cells.index[row]}, column '{cells.columns[column]}'"
        raise InputError(f"{where}: {excerpt(cells.iat[row, column])} {problem}.")


def _stray_column(values: np.ndarray, columns: list[str]) -> int | None:
    """A column without which every row sums to 1 or to 100, such as a model's size, or their sum."""
    if values.shape[1] < 3:
        return None
    totals = values.sum(axis=1, keepdims=True)
    for at, column in enumerate(columns):  # `sum` may also name a source of summaries.
        if column_key(column) == "sum" and np.allclose(2 * values[:, at], totals[:, 0], rtol=0.01):
            return at
    for whole in (1, 100):
        fits = (np.abs(totals - values - whole) <= 0.01 * whole).all(axis=0)
        if fits.sum() == 1 and np.abs(totals - whole).max() > 0.5 * whole:
            return int(fits.argmax())
    return None


def _places(columns: list[str], sources: Sequence[str], name: str) -> list[int]:
    """Where each source is among the columns."""
    keys, known = list(map(column_key, columns)), list(map(column_key, sources))
    for column, key in zip(columns, keys, strict=True):
        if key not in known:
            raise InputError(
                f"{name}: no fitted run has the source '{column}'. {suggest(column, sources[:30])}"
            )
    if lacking := [source for source, key in zip(sources, known, strict=True) if key not in keys]:
        raise InputError(f"{name} has no column for {some(lacking)}. Add it, with 0 where it is not used.")
    return [keys.index(key) for key in known]
