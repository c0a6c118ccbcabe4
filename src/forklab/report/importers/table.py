"""Reads a long or a wide table of results that were made with any trainer, from a file or a data frame."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from forklab.data.readers.csv_rows import guard_formula, unguard_formula
from forklab.data.readers.tables import (
    check_columns,
    is_delimited,
    note_look_alikes,
    number_column,
    read_table,
    tidy_cell,
)
from forklab.data.rows import as_boolean, column_key, excerpt, missing_column, number_readings
from forklab.errors import InputError
from forklab.report.importers.imported import Imported
from forklab.report.importers.names import is_no_score, is_score
from forklab.report.importers.runs import describes_run, planned_looks, tokenizers_differ, without_unfinished
from forklab.report.importers.sizes import with_sized_arms
from forklab.report.notebook import CLUSTERS_LEFT_OUT
from forklab.stats.records import BASE_COLUMN, ITEM_COLUMNS
from forklab.study.saved_runs import seed_number
from forklab.wording import counted, some

KEY = [column for column in ITEM_COLUMNS if column != "value"]
LABELS = ("cluster", "group")  # These optional columns describe an item.
FRAME_NAME = "the data frame"
ITEM_TEXT = "item text"  # The name that the first of the following columns is given.
_TEXTS = ("text", "prompt", "question")
_KNOWN = (*ITEM_COLUMNS, *LABELS, BASE_COLUMN, ITEM_TEXT)
_ROW_NUMBERS = re.compile(r"column_1|unnamed:_0|index|_index_level_0_")  # As data frames save their index.
NO_VALUE = ("nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "None")
_SEED = re.compile(r"(?:seed[ _=-]?)?(-?[0-9]{1,18})(?:[.,]0+)?", re.IGNORECASE)
_ARM_COLUMNS = ("recipe", "mix", "mixture", "variant", "treatment")  # One of these can stand for `arm`.
_SUMMARY = re.compile(
    r"\b(mean|avg|average|median|std|stdev|sd|se|sem|min|max|best|total|sum|all|overall)\b", re.I
)


def read_items(
    path: Path,
    average_duplicates: bool = False,
    only_stage: str | None = None,
    named: Collection[str] = (),
    size: str | None = None,
) -> Imported:
    """A table with the columns ITEM_COLUMNS and those of LABELS and `base` that the file has.

    If `only_stage` is given, the file needs no stage column, and this is the stage of all its rows.
    A `named` column or eval is read even if it does not look like a score. `size` is the column of sizes.
    """
    table = _with_arm(read_table(path, ("seed",)), str(path))
    return _items_of(table, str(path), average_duplicates, only_stage, named, size, is_delimited(path))


def _with_arm(table: pd.DataFrame, path: str) -> pd.DataFrame:
    others = [column for column in _ARM_COLUMNS if column in table]
    if "arm" not in table and len(others) == 1:
        table = table.rename(columns={others[0]: "arm"})
    check_columns(table, ("arm",), path)
    return table


def _items_of(
    table: pd.DataFrame,
    path: str,
    average_duplicates: bool,
    only_stage: str | None,
    named: Collection[str],
    size: str | None,
    delimited: bool = False,
) -> Imported:
    """As `read_items`, from cells as `read_table` gives them. `path` names the table in messages."""
    wide = "eval" not in table and "value" not in table  # A wide table has a column for each eval.
    absent = [column for column in ("stage", "item") if column not in table]
    for column in ("stage", "eval", "item", "value"):
        if column in table:
            note_look_alikes(table, column)
        elif column == "stage" and only_stage is None:
            problem = missing_column(column, table.columns)
            raise InputError(f"{path}: {problem} For a table of one stage, leave out --from and --to.")
        elif column in ("eval", "value") and not wide:
            raise InputError(f"{path}: {missing_column(column, table.columns)}")
    if text := _text_column(table, wide):
        table = table.rename(columns={text: ITEM_TEXT})
    others = [column for column in table if column not in _KNOWN and not _ROW_NUMBERS.fullmatch(column)]
    others = [column for column in others if not describes_run(column) and column != column_key(size or "")]
    if absent and others and not wide:
        logging.getLogger(__name__).warning(
            "%s has no %s column. If one of those that are ignored (%s) is that, rename it.",
            *(Path(path).name, " or ".join(absent), some(others)),
        )
    if delimited and not wide and not absent:
        _unguard_export(table)
    table = table.assign(**{column: only_stage if column == "stage" else "all" for column in absent})
    table, sizes = with_sized_arms(table, size, path)
    looks, mixed, named = planned_looks(table), tokenizers_differ(table), {*named, *map(column_key, named)}
    table, failures = without_unfinished(table, others if wide else ["value"])
    table, no_scores = _one_row_per_score(path, table, others, named) if wide else _score_rows(table, named)
    if table.empty:
        advice = "Give it the columns 'eval' and 'value', or a column for each eval."
        if no_scores:
            advice = f"If one of {some(no_scores, 8)} is a score, name it with --eval."
        raise InputError(f"{path} has no scores. {advice}")
    items = _parsed(table, wide, average_duplicates, absent)
    return Imported(items, {}, tuple(no_scores), failures, looks, mixed, sizes=sizes)


def _text_column(table: pd.DataFrame, wide: bool) -> str | None:
    """In a wide table, a column with such a name may hold the scores of an eval instead."""
    for name in (name for name in _TEXTS if name in table and "item" in table):
        if not (wide and all(is_number(cell) or cell in ("", *NO_VALUE) for cell in table[name].unique())):
            return name
    return None


def _parsed(table: pd.DataFrame, wide: bool, average_duplicates: bool, absent: list[str]) -> pd.DataFrame:
    if "metric" not in table or (table["metric"] == "").all():
        table["metric"] = "value"
    for column in KEY:
        if (empty := table[column] == "").any():
            raise InputError(f"{empty.idxmax()}: '{column}' is empty. Fill it in or remove the row.")
    labels = [label for label in LABELS if label in table]
    items = table[[*KEY, *labels]].astype("category")
    codes, texts = pd.factorize(table["seed"])
    first_lines = table.index[np.unique(codes, return_index=True)[1]]
    items["seed"] = np.array(_seed_numbers(dict(zip(texts, first_lines, strict=True))))[codes]
    bases = [BASE_COLUMN] if BASE_COLUMN in table else []
    if bases:
        items[BASE_COLUMN] = table[BASE_COLUMN].astype("category")
        items["seed"] = _seeds_across_bases(items)
    items["value"] = table["value"] if wide else _scores(table, "value")
    if (huge := items["value"].abs() > 1e50).any():
        raise InputError(f"{huge.idxmax()}: the value is too large to be a score. Correct it.")
    for label in labels:
        _check_one_label(table, items, label)
    if ITEM_TEXT in table:  # An item has one text, which need not be repeated on every row.
        given = table[ITEM_TEXT].mask(table[ITEM_TEXT] == "")
        by_item = given.groupby([table["eval"].to_numpy(), table["item"].to_numpy()])
        items[ITEM_TEXT] = pd.Categorical(by_item.transform("first").fillna(""))
        labels.append(ITEM_TEXT)
    if not (repeated := items.duplicated(KEY)).any():
        return items.reset_index(drop=True)
    if not average_duplicates:
        raise InputError(_duplicates_message(table, items, repeated, absent))
    by_key = items.groupby([*KEY, *labels, *bases], observed=True, sort=False)["value"]
    # An item with an unscored sample counts as missing, so that an alarm names it.
    return by_key.mean().where(by_key.count() == by_key.size()).reset_index()


def _seed_numbers(first_lines: dict[str, str]) -> list[int]:
    """Seeds are all numbers or all words, since a word among numbers is probably a slip or a summary."""
    if any(_SEED.fullmatch(text) or is_number(text) for text in first_lines):
        return [parse_seed(text, line) for text, line in first_lines.items()]
    for text, line in first_lines.items():
        if _SUMMARY.search(text) or text in NO_VALUE:
            raise InputError(
                f"{line}: the seed {excerpt(text)} seems to be no single run. Remove or rename it."
            )
    return [seed_number(text) for text in first_lines]


def _seeds_across_bases(items: pd.DataFrame) -> pd.Series:
    """A number for each run. Where an arm uses one seed on several bases, the runs are numbered anew."""
    runs = items[["arm", "seed", BASE_COLUMN]].drop_duplicates()
    if not runs.duplicated(["arm", "seed"]).any():
        return items["seed"]
    if (blank := runs[BASE_COLUMN].eq("") & runs.duplicated(["arm", "seed"], keep=False)).any():
        raise InputError(
            f"{blank.idxmax()}: 'base' is empty, but other rows of this run name one. Fill it in."
        )
    return items.groupby(["seed", BASE_COLUMN], observed=True).ngroup()


def read_frame(
    frame: pd.DataFrame,
    average_duplicates: bool,
    only_stage: str | None,
    named: Collection[str] = (),
    size: str | None = None,
) -> Imported:
    """As `read_items`, for a data frame."""
    table = _with_arm(frame_cells(frame, FRAME_NAME), FRAME_NAME)
    check_columns(table, ("seed",), FRAME_NAME)
    if "cluster" not in table and set(frame.attrs.get(CLUSTERS_LEFT_OUT, ())) & set(table.get("eval", ())):
        raise InputError(
            f"{FRAME_NAME} lacks the clusters of its items, so its intervals would be too narrow. "
            'Take it from frame("scores") in place of frame("items").'
        )
    return _items_of(table, FRAME_NAME, average_duplicates, only_stage, named, size)


def frame_cells(frame: pd.DataFrame, title: str, spelled: bool = False) -> pd.DataFrame:
    """As `read_table`, for a data frame. Rows are named by position, since index labels may repeat."""
    if frame.columns.nlevels > 1:
        raise InputError(f"{title} has {frame.columns.nlevels} levels of columns. Flatten them into one.")
    if frame.empty:
        raise InputError(f"{title} has no rows.")
    # After a groupby or a pivot, the arm and the seed are levels of the index.
    levels = [(n, frame.index.get_level_values(n)) for n in frame.index.names if n and n not in frame]
    columns: dict[str, list[str]] = {}
    spellings = [str(name).strip() for name in [*dict(levels), *frame.columns]]
    for name, column in [*levels, *frame.items()]:
        if (key := column_key(str(name))) in columns:
            raise InputError(f"{title} has two columns that are read as '{key}'. Rename or drop one.")
        cells = zip(column.tolist(), column.isna().tolist(), strict=True)
        columns[key] = ["" if blank else tidy_cell(cell) for cell, blank in cells]
    cells_by_name = dict(zip(spellings, columns.values(), strict=True)) if spelled else columns
    return pd.DataFrame(cells_by_name, [f"{title} (row {number})" for number in range(len(frame))], dtype=str)


def _scores(table: pd.DataFrame, column: str) -> np.ndarray:
    table[column] = table[column].mask(table[column].isin(NO_VALUE), "")
    return number_column(table, column, allow_empty=True)


def _score_rows(table: pd.DataFrame, named: Collection[str]) -> tuple[pd.DataFrame, list[str]]:
    """A long table without such evals as `lr`, which a melted wide table has, and their names."""
    no_scores = [
        name
        for name in table["eval"].unique()
        if is_no_score(name) and name not in named and _is_one_number_per_run(table[table["eval"] == name])
    ]
    return table[~table["eval"].isin(no_scores)].copy() if no_scores else table, no_scores


def _is_one_number_per_run(rows: pd.DataFrame) -> bool:
    return rows["item"].nunique() == 1 and (
        "metric" not in rows or not any(map(is_score, rows["metric"].unique()))
    )


def _one_row_per_score(
    path: str, table: pd.DataFrame, columns: list[str], named: Collection[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The long form of a table that has a column for each eval, and the columns that are no scores."""
    parts, no_scores = [], []
    settings = _settings(table, columns)
    for column in columns:
        if not any(map(is_number, table[column].unique())):
            logging.getLogger(__name__).warning(
                "%s: passed over '%s', which has no numbers.", Path(path).name, column
            )
            continue
        if column not in named and (is_no_score(column) or column in settings):
            no_scores.append(column)
            continue
        part = table[[name for name in table if name in _KNOWN]].assign(
            eval=column, value=_scores(table, column)
        )
        if "metric" not in table:
            # Columns may be in any unit, and a metric of their own keeps all but rates out of one mean.
            part["metric"] = column
        part = part.set_axis([f"{line}, column '{column}'" for line in table.index])
        # A column is blank throughout for the items and the stages that its eval does not have.
        has = [part["value"].notna().groupby(part[name]).transform("any") for name in ("item", "stage")]
        parts.append(part[has[0] & has[1]])
    return pd.concat(parts or [pd.DataFrame()]), no_scores


def _settings(table: pd.DataFrame, columns: list[str]) -> list[str]:
    """The columns that are the same for all of an arm's seeds, although some score differs between seeds."""
    candidates = [column for column in columns if not is_no_score(column)]
    filled = table[candidates].mask(table[candidates] == "")
    by_seed = filled.groupby([table[name].to_numpy() for name in ("arm", "stage", "item")])
    fixed = (by_seed.nunique().max() == 1) & (by_seed.count().max() > 1)
    varying = [name for name in candidates if not fixed[name] and any(map(is_number, table[name].unique()))]
    return [name for name in candidates if varying and fixed[name] and not is_score(name)]


def is_number(text: str) -> bool:
    with suppress(InputError):
        return bool(number_readings(text.removesuffix("%"))) or as_boolean(text) in (True, False)
    return False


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
            f"{line}: item {excerpt(items.at[line, 'item'])} has another {label} on an earlier "
            f"row. Give each item of an eval one {label}."
        )


def _duplicates_message(
    table: pd.DataFrame, items: pd.DataFrame, repeated: pd.Series, absent: list[str]
) -> str:
    examples = []
    for line in items.index[repeated][:3]:
        row = items.loc[line]
        first = np.logical_and.reduce([(items[column] == row[column]).to_numpy() for column in KEY]).argmax()
        key = ", ".join(f"{column} {excerpt(row[column])}" for column in KEY)
        examples.append(f"  {line} repeats {items.index[first]} ({key})")
    return "\n".join(
        [
            f"The table has {counted(int(repeated.sum()), 'duplicate row')}:",
            *examples,
            "Remove them or, if they are several samples of one item, give --average-duplicates.",
            *(f"If they are different {column}s, add a column named '{column}'." for column in absent),
        ]
    )
