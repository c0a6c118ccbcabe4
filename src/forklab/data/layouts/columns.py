"""Finding a row's columns by name, and the texts in its cells."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from forklab.data.rows import Row


def find_column(row: Row, names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in row.roles:
            return name
    for column in columns_among(tuple(row.fields), names):
        if row.fields[column] is not None:
            return column
    return None


@lru_cache(maxsize=1024)
def columns_among(columns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """The columns that have one of the names. A source's rows mostly share their columns."""
    row = Row(dict.fromkeys(columns), "")
    return [column for column in map(row.column, names) if column is not None]


def holds_text(whole: str, part: str) -> bool:
    return part in whole or " ".join(part.split()) in " ".join(whole.split())


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a value, however deeply it is nested."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)
