"""Labelled documents, and the files that `curate` reads and writes: rows, labels and ages of acquisition."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forklab.data.layouts.unread import UnreadColumns
from forklab.data.layouts.views import as_document, text_column
from forklab.data.readers.files import read_rows
from forklab.data.readers.folders import expand
from forklab.data.rows import (
    DroppedRow,
    Row,
    as_boolean,
    as_number,
    as_text,
    column_text,
    excerpt,
    keyword,
    listing,
)
from forklab.errors import InputError, require

MODEL_LABELLED = "model-labelled"
NAME_THE_COLUMN = "On the command line, --text-column names the text's column."
_AGE_COLUMNS = ("AoA_Kup_lem", "AoA_Kup", "Rating.Mean", "aoa", "age", "age_of_acquisition")
_NO_AGE = ("", "na", "n/a", "#n/a", "nan", "none")


@dataclass(frozen=True)
class Labelled:
    text: str
    in_scope: bool
    grade: str | None = None  # Any level or group. Only the audit reads it.
    model_labelled: bool = False


def fingerprint(text: str) -> int:
    """A hash that is equal for texts that differ only in case and spacing."""
    plain = " ".join(text.casefold().split()).encode(errors="replace")
    return int.from_bytes(hashlib.sha256(plain).digest()[:8], "big")


def fingerprints(documents: Sequence[Labelled]) -> np.ndarray:
    return np.array([fingerprint(document.text) for document in documents], np.uint64)


def distinct(documents: Sequence[Labelled]) -> tuple[list[Labelled], int]:
    """One copy of each text, in an order that ignores the input's, and how many texts have both labels.

    A text with both labels counts as beyond the scope.
    """
    copies: dict[int, list[Labelled]] = {}
    for document in documents:
        copies.setdefault(fingerprint(document.text), []).append(document)
    chosen = [min(copies[key], key=lambda copy: (copy.in_scope, copy.text)) for key in sorted(copies)]
    return chosen, sum(len({copy.in_scope for copy in group}) > 1 for group in copies.values())


def text_of(row: Row, column: str | None = None, unread: UnreadColumns | None = None) -> str:
    """A row's text. A blank text is not an error here, because the filter drops it and counts it."""
    if column is not None:
        return column_text(row, column)
    text = row.fields.get("text")
    # The general reader would spend a tenth of `apply`'s time on the plain case.
    if not isinstance(text, str):
        try:
            text = as_document(row)
        except DroppedRow:
            return ""
    if unread:
        unread.check(row, lambda _: text)
    return text


def unread_by_filter() -> UnreadColumns:
    """Names each column that a command's filter does not see."""
    return UnreadColumns(
        advice="The filter judges the row without it. Join it to the text, or pass --text-column."
    )


def read_labelled(
    source: Path | str, column: str | None = None, note: Callable[[str], None] = lambda _: None
) -> list[Labelled]:
    """The rows of a file, folder or glob. Each has a text and `in_scope`, and may have a `grade`."""
    rows, unread = [row for path in expand(source) for row in read_rows(path)], unread_by_filter()
    if not rows:
        raise InputError(f"{source} has no rows. Each needs `text` and `in_scope`.")
    try:
        texts = [text_of(row, column, unread) for row in rows]
    except InputError as error:
        raise InputError(f"{error} {NAME_THE_COLUMN}") from None
    if column is None and (chat := next((row for row in rows if not text_column(row)), None)):
        note(
            f"note: {chat.origin} has no text column, so it is read as a chat: {excerpt(text_of(chat))}. "
            f"{NAME_THE_COLUMN}"
        )
    return list(map(as_labelled, rows, texts))


def as_labelled(row: Row, text: str | None = None) -> Labelled:
    in_scope = as_boolean(row.need("in_scope"), row.where("in_scope"))
    given = row.get("grade")  # pandas writes a missing grade as NaN.
    grade = "" if given is None or given != given else column_text(row, "grade").strip()
    text = text_of(row) if text is None else text
    return Labelled(text, in_scope, grade or None, row.get("label_source") == MODEL_LABELLED)


def read_norms(path: Path | str) -> dict[str, float]:
    """Ages in years by word, from a table such as Kuperman's. A word without an age is left out."""
    norms: dict[str, float] = {}
    for row in read_rows(path):
        column = next(filter(row.column, _AGE_COLUMNS), None)
        if column is None:
            raise InputError(
                f"{row.origin}: no column holds ages. Name one {' or '.join(_AGE_COLUMNS)}. "
                f"Columns found: {listing(row.fields)}."
            )
        if keyword(str(row.get(column))) in _NO_AGE:
            continue
        age = as_number(row.get(column), row.where(column))
        if not 0 < age <= 40:
            raise InputError(f"{row.origin}: {age:g} is no age of acquisition. Give years above 0, up to 40.")
        norms.setdefault(keyword(as_text(row.need("word"), row.origin)).replace("’", "'"), age)
    if not norms:
        raise InputError(f"{path} has no ages. Give a table with the columns `word` and `aoa`.")
    return norms


def json_lines(rows: Sequence[dict[str, Any]]) -> bytes:
    orjson = require("orjson", "curate")
    try:
        lines = [orjson.dumps(row, default=str) for row in rows]
    except TypeError:  # orjson is ten times as fast, but refuses integers of over 64 bits.
        lines = [json.dumps(row, default=str).encode() for row in rows]
    data = b"\n".join([*lines, b""])
    for separator in "\x85\u2028\u2029":  # Some readers would end a line there.
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data
