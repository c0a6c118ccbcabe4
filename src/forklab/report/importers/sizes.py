"""A table that has several sizes. Each arm at each size is read as an arm of its own, and parted later."""

import re
from collections.abc import Iterator
from contextlib import suppress

import pandas as pd

from forklab.data.readers.tables import check_columns
from forklab.data.rows import column_key, excerpt, number_readings
from forklab.errors import InputError
from forklab.stats.records import BASE_COLUMN, ITEM_COLUMNS, SIZE_COLUMN, Size

Parts = dict[str, tuple[str, Size]]  # By the name that an arm has at one size: the arm, and that size.
_SIZE = re.compile(r"(.+?)\s*([kmbt]?)", re.IGNORECASE)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "t": 12}


def with_sized_arms(table: pd.DataFrame, column: str | None, path: str) -> tuple[pd.DataFrame, Parts]:
    """The table without its column of sizes, in which each arm's name says its size."""
    if column is None:
        _refuse_mixed_sizes(table, path)
        return table, {}
    key = column_key(column)
    check_columns(table, [key], path)
    if key in (*ITEM_COLUMNS, BASE_COLUMN):
        raise InputError(
            f"--size {column}: that column has a meaning of its own. Name the one with the sizes."
        )
    values = {text: _parse_size(text, line, key) for line, text in table[key].drop_duplicates().items()}
    bare = [text for text, value in values.items() if value < 1000 and not text[-1].isalpha()]
    if bare and (large := [text for text, value in values.items() if value >= 1e6 and text[-1].isalpha()]):
        raise InputError(f"{path}: '{key}' has both {bare[0]} and {large[0]}. Give {bare[0]} its k, M or B.")
    # `1B` and `1000M` are one size, which goes by its first spelling.
    sizes = {value: Size(text, value=value, unit=key) for text, value in reversed(values.items())}
    size_of = table[key].map(lambda text: sizes[values[text]])
    names = table["arm"].where(
        table["arm"] == "", table["arm"] + " at " + size_of.map(lambda size: size.name)
    )
    parts = dict(zip(names, zip(table["arm"], size_of, strict=True), strict=True))
    return table.drop(columns=key).assign(arm=names), parts


def _parse_size(text: str, line: object, column: str) -> float:
    with suppress(InputError):
        if found := _SIZE.fullmatch(text):
            readings = set(number_readings(found[1]).values())
            if len(readings) == 1 and 0 < (value := readings.pop() * 10 ** _POWERS[found[2].lower()]) < 1e50:
                return float(f"{value:.12g}")
    problem = f"{excerpt(text)} is no size" if text else f"'{column}' is empty"
    raise InputError(f"{line}: {problem}. Write a number above zero, such as 150M, 1.4B or 2e8.")


def _refuse_mixed_sizes(table: pd.DataFrame, path: str) -> None:
    """Runs of several sizes would pass for seeds, or for repeats, of one arm."""
    if SIZE_COLUMN not in table:
        return
    sized = table[table[SIZE_COLUMN] != ""]
    # A size that differs between the items of an eval describes the items.
    by = [column for column in ("arm", "stage", "eval", "item") if column in table]
    if (sized.groupby(by)[SIZE_COLUMN].nunique() > 1).any():
        raise InputError(
            f"{path} has one arm at several sizes. Give --size {SIZE_COLUMN}, or rename that column if it "
            "is not the size of the runs."
        )


def by_size(table: pd.DataFrame, parts: Parts) -> Iterator[tuple[Size | None, pd.DataFrame]]:
    """The rows of each size, smallest first, with the arms' own names."""
    if not parts:
        yield None, table
    for size in sorted({size for _, size in parts.values()}, key=lambda size: size.value or 0):
        arms = {name: arm for name, (arm, own) in parts.items() if own == size}
        if not (rows := table[table["arm"].isin(arms)]).empty:
            yield size, rows.assign(arm=rows["arm"].astype(str).map(arms).astype("category"))
