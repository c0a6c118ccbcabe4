"""The parts that data sets keep in columns beside a question: a passage before it, and options after it."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from forklab.data.layouts.columns import columns_among, find_column, holds_text
from forklab.data.layouts.turns import decode_cell, is_given
from forklab.data.rows import Row, Templated, as_text, column_key, column_text, excerpt, keyword
from forklab.errors import InputError

REPLY = ("completion", "response", "output", "answer", "solution")
# In the order in which they are shown.
PASSAGES = ("passage", "article", "story", "paragraph", "table_title", "table", "body")
CHOICES = ("choices", "options", "endings", "context_options")
ANSWER_KEYS = ("answer", "answerKey", "correct_answer", "gold", "correct", "label")

# Beside a `prompt` or an `instruction`, a `story` or an `article` may well be the reply.
_QUESTIONS = ("question", "question_stem", "query", "statement", "problem")
_NUMBERED = ("option", "option_", "choice", "sol", "distractor")
_OPTION_COLUMNS = (
    *(tuple(f"{stem}{letter}" for letter in ascii_uppercase) for stem in ("", "answer", "option_")),
    *(tuple(f"{stem}{number}" for number in range(1, 27)) for stem in _NUMBERED),
)


@dataclass(frozen=True)
class Options:
    texts: list[str]
    labels: list[str]  # The row's own, if it has any.
    columns: tuple[str, ...]

    @property
    def letters(self) -> list[str]:
        return self.labels or [chr(ord("A") + place) for place in range(len(self.texts))]


@dataclass(frozen=True)
class ItemText:
    """An item in its parts. A corpus may hold one part, such as the passage, without the others."""

    question: str
    passage: str = ""  # What comes before the question, earlier user turns included.
    options: str = ""
    context: str = ""  # What comes after the question, such as Alpaca's `input`.
    system: str = ""  # It is no part of the whole, since most items share it.

    @property
    def whole(self) -> str:
        return "\n\n".join(filter(None, (self.passage, self.question, self.context, self.options)))


def whole_question(row: Row, column: str, text: str) -> str:
    """The `text` of a column with the row's passage and options. A `template` is left as it is."""
    if isinstance(row.fields[column], Templated) or not text.strip():
        return text
    is_question = column_key(column) in _QUESTIONS
    passage = passage_of(row, text, passage_columns(row) if is_question else PASSAGES[:1])
    return "\n\n".join(filter(None, (passage, text, _listed_options(row, text))))


def passage_columns(row: Row) -> tuple[str, ...]:
    """As in lm-eval, SciQ's `support` is a passage."""
    return (*PASSAGES, "support") if row.column("distractor1") else PASSAGES


def passage_of(row: Row, question: str, names: tuple[str, ...]) -> str:
    """The texts of these columns that the question does not include."""
    parts = list[str]()
    for column in columns_among(tuple(row.fields), names):
        value = row.fields[column]
        if not is_given(value) or (not isinstance(value, str) and column not in row.roles):
            continue
        text = column_text(row, column).strip()
        is_reply = any(value == row.fields[role] for role in row.roles & {*REPLY, "chosen", "rejected"})
        if not (is_reply or any(holds_text(known, text) for known in (question, *parts))):
            parts.append(text)
    return "\n".join(parts)


def read_options(row: Row) -> Options:
    """The options in a row's list or in a column for each. There may be none."""
    if column := find_column(row, CHOICES):
        return Options(*_options_in_cell(row, column), (column,))
    columns = _option_columns(tuple(row.fields))
    cells = [row.fields[column] for column in columns]
    # A table has as many columns as its longest question needs.
    while cells and cells[-1] in (None, ""):
        cells.pop()
    texts = [as_text(cell, row.origin) for cell in cells]
    if texts and row.column("distractor1") in columns:  # SciQ. In its own order the answer would come last.
        texts = sorted([*texts, column_text(row, "correct_answer")])
    return Options(texts, [], columns)


@lru_cache(maxsize=1024)
def _option_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    row = Row(dict.fromkeys(columns), "")
    runs = (tuple(row.column(name) or "" for name in takewhile(row.column, run)) for run in _OPTION_COLUMNS)
    return next(filter(None, runs), ())


def _options_in_cell(row: Row, column: str) -> tuple[list[str], list[str]]:
    """Reads options and labels from a list, ARC's `{text: [...], label: [...]}`, or a mapping by label."""
    where = row.where(column)
    value: Any = decode_cell(row.need(column), where)
    if isinstance(value, list) and all(
        isinstance(one, dict) and {"text", "label"} <= {*one} for one in value
    ):
        texts, labels = [one["text"] for one in value], [one["label"] for one in value]
    elif not isinstance(value, dict):
        texts, labels = value, []
    elif "text" in value:
        texts, labels = value["text"], value.get("label", [])
    else:
        texts, labels = list(value.values()), list(value)
    if not (isinstance(texts, list) and isinstance(labels, list)) or len(labels) not in (0, len(texts)):
        raise InputError(f'{where}: {excerpt(value)} is no list of options. Write one like ["yes", "no"].')
    return [as_text(text, where) for text in texts], [as_text(label, where) for label in labels]


def options_of(row: Row) -> Options | None:
    """The options of a row that need not be multiple choice. A cell that holds none is left unread."""
    if not (find_column(row, CHOICES) or _option_columns(tuple(row.fields))):
        return None
    try:
        options = read_options(row)
    except InputError:
        return None
    if len(options.texts) < 2 or any(len(label) > 3 for label in options.labels):
        return None
    # Columns `a` and `b` may be a sum's operands, unless the answer is one of the letters.
    if len(options.columns[0]) == 1 and keyword(_answer(row) or "a") not in map(keyword, options.letters):
        return None
    return options


def answer_column(row: Row) -> str | None:
    """The column of a row's reply or, beside options, of its answer key."""
    return find_column(row, REPLY) or (find_column(row, ANSWER_KEYS) if options_of(row) else None)


def _answer(row: Row) -> str:
    column = find_column(row, (*REPLY, *ANSWER_KEYS))
    return "" if column is None else str(row.fields[column]).strip()


def answer_letter(row: Row, column: str) -> str | None:
    """The letter of the right option, if the column names that option by its place."""
    value = row.fields[column]
    answer = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,2}", answer) or not (options := options_of(row)):
        return None
    place = int(answer) - (column_key(options.columns[0]) in ("option1", "option_1"))
    if answer in options.labels:
        return None
    if answer in options.texts:
        cell = row.fields[options.columns[0]]
        fits_both = 0 <= place < len(options.texts) and options.texts[place] != answer
        if fits_both and isinstance(value, str) and isinstance(cell, str):  # A table's cells have no types.
            raise InputError(
                f"{row.where(column)}: {answer} may be an option's text or its place. Write its letter."
            )
        holds_numbers = isinstance(cell, list) and not isinstance(cell[0], str)
        if isinstance(value, str) or holds_numbers or not 0 <= place < len(options.texts):
            return None
    if not 0 <= place < len(options.texts):
        raise InputError(
            f"{row.where(column)}: {answer} names none of the {len(options.texts)} options. "
            "Write the option's letter or its text."
        )
    return options.letters[place]


def _listed_options(row: Row, question: str) -> str:
    """One option a line, with its letter unless the answer is an option's text."""
    if not (options := options_of(row)):
        return ""
    column, answer = answer_column(row), _answer(row)
    by_text = answer in options.texts and not (column and answer_letter(row, column))
    own = [re.match(rf"\(?{re.escape(letter)} ?[.):]", text) for letter, text in _pairs(options)]
    if all(holds_text(question, text) for text in options.texts):
        second = re.escape(options.letters[1])
        if by_text or not answer or re.search(rf"\b{second} ?[.):]", question, re.IGNORECASE):
            return ""
    if all(own):  # AQuA writes "A)21".
        return "\n".join(options.texts)
    if by_text:
        return "\n".join(f"- {text}" for text in options.texts)
    return "\n".join(f"{letter}. {text}" for letter, text in _pairs(options))


def _pairs(options: Options) -> list[tuple[str, str]]:
    return list(zip(options.letters, options.texts, strict=True))


def span_answers(row: Row) -> list[str]:
    """The distinct texts in SQuAD's `answers: {text: [...]}`."""
    cell = row.get("answers")
    if isinstance(cell, str) and cell.startswith('{"'):
        cell = decode_cell(cell, row.where("answers"))
    texts = cell.get("text") if isinstance(cell, dict) else None
    return (
        [*dict.fromkeys(as_text(text, row.where("answers")) for text in texts)]
        if isinstance(texts, list)
        else []
    )
