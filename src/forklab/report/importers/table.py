"""Reads a long table of results that were made with any trainer."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from forklab.data.readers.csv_rows import guard_formula, unguard_formula
from forklab.data.readers.tables import is_delimited, number_column, place, read_table
from forklab.data.rows import excerpt
from forklab.data.values import number_readings
from forklab.errors import InputError
from forklab.stats.records import ITEM_COLUMNS
from forklab.stats.wording import counted

KEY = [column for column in ITEM_COLUMNS if column != "value"]
LABELS = ("cluster", "group")  # These optional columns describe an item.
_REQUIRED = [column for column in ITEM_COLUMNS if column != "metric"]
_NO_VALUE = ("nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "None")
_SEED = re.compile(r"(?:seed[ _=-]?)?(-?[0-9]{1,18})(?:[.,]0+)?", re.IGNORECASE)


def read_items(path: Path, average_duplicates: bool = False) -> pd.DataFrame:
    """A table with the columns ITEM_COLUMNS and those of LABELS that the file has."""
    table = read_table(path, _REQUIRED, optional=("metric", *LABELS))
    if is_delimited(path):
        _unguard_export(table)
    if "metric" not in table or (table["metric"] == "").all():
        table["metric"] = "value"
    for column in KEY:
        if (empty := table[column] == "").any():
            raise InputError(
                f"{place(table, empty.idxmax())}: '{column}' is empty. Fill it in or remove the row."
            )
    table["value"] = table["value"].mask(table["value"].isin(_NO_VALUE), "")
    labels = [label for label in LABELS if label in table]
    items = table[[*KEY, *labels]].astype("category")
    codes, texts = pd.factorize(table["seed"])
    first_lines = table.index[np.unique(codes, return_index=True)[1]]
    seeds = [parse_seed(text, place(table, line)) for text, line in zip(texts, first_lines, strict=True)]
    items["seed"] = np.array(seeds)[codes]
    items["value"] = number_column(table, "value", allow_empty=True)
    if (huge := items["value"].abs() > 1e50).any():
        raise InputError(f"{place(table, huge.idxmax())}: the value is too large to be a score. Correct it.")
    for label in labels:
        _check_one_label(table, items, label)
    if not (repeated := items.duplicated(KEY)).any():
        return items.reset_index(drop=True)
    if not average_duplicates:
        raise InputError(_duplicates_message(table, items, repeated))
    by_key = items.groupby([*KEY, *labels], observed=True, sort=False)["value"]
    # An item with an unscored sample counts as missing, so that an alarm names it.
    return by_key.mean().where(by_key.count() == by_key.size()).reset_index()


def _unguard_export(table: pd.DataFrame) -> None:
    """Removes the quotes that forklab put before formulas, if the table can be an `items.csv` of its own.

    Such a table has forklab's columns in their order, and no name that a spreadsheet would run.
    """
    quoted = [column for column in ("seed", "value") if _has_quote(table[column])]  # No number has one.
    names = [column for column in (*KEY, *LABELS) if column in table]
    in_order = [column for column in table if column in ITEM_COLUMNS] == list(ITEM_COLUMNS)
    if in_order and (guarded := [column for column in names if _has_quote(table[column])]):
        texts = (text for column in names for text in table[column].unique())
        if all(text.startswith("'") or guard_formula(text) == text for text in texts):
            quoted += guarded
    for column in set(quoted):
        plain = {text: unguard_formula(text).strip() for text in table[column].unique()}
        table[column] = table[column].map(plain)


def _has_quote(column: pd.Series) -> bool:
    return bool(column.str.startswith("'").any())


def parse_seed(text: str, where: str) -> int:
    if match := _SEED.fullmatch(text):
        return int(match[1])
    # A spreadsheet rounds a long number when it writes an exponent, so only short ones are trusted.
    for number in number_readings(text).values() if "e" in text.lower() else ():
        if number.is_integer() and abs(number) < 1000:
            return int(number)
    raise InputError(f"{where}: the seed {excerpt(text)} is not a whole number. Write it like 0 or seed0.")


def _check_one_label(table: pd.DataFrame, items: pd.DataFrame, label: str) -> None:
    distinct = items[["eval", "item", label]].drop_duplicates()
    if (second := distinct.duplicated(["eval", "item"])).any():
        line = second.idxmax()
        raise InputError(
            f"{place(table, line)}: item {excerpt(items.at[line, 'item'])} has another {label} on an earlier "
            f"row. Give each item of an eval one {label}."
        )


def _duplicates_message(table: pd.DataFrame, items: pd.DataFrame, repeated: pd.Series) -> str:
    examples = []
    for line in items.index[repeated][:3]:
        row = items.loc[line]
        first = np.logical_and.reduce([(items[column] == row[column]).to_numpy() for column in KEY]).argmax()
        key = ", ".join(f"{column} {excerpt(row[column])}" for column in KEY)
        examples.append(f"  {place(table, line)} repeats {place(table, items.index[first])} ({key})")
    return "\n".join(
        [
            f"The table has {counted(int(repeated.sum()), 'duplicate row')}:",
            *examples,
            "Remove them or, if they are several samples of one item, give --average-duplicates.",
        ]
    )
