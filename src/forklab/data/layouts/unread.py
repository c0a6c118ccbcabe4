"""Finds the columns whose text a view of a row leaves out, so that none is lost in silence."""

import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

from forklab.data.layouts.columns import find_column, texts_in
from forklab.data.layouts.questions import CHOICES, PASSAGES, options_of
from forklab.data.layouts.roles import CONTEXT, MESSAGES, PROMPT, ROLES, TEXT
from forklab.data.layouts.turns import (
    ARGUMENT_FIELDS,
    chat_in,
    decode_cell,
    is_given,
    is_transcript,
    is_turn_list,
)
from forklab.data.rows import Row, Templated, column_key, excerpt
from forklab.errors import InputError

# A column is known by the last word of its name, as in `source_url` or `best_answer`.
_METADATA = """
id uid uuid idx index key hash url uri link domain path file filename source src origin dataset subset split
date time timestamp created updated version license licence author annotator model generator app language
lang label tag category subcategory class type kind area harm ability level grade difficulty standard group
cluster template phrasing unit score rating meta metadata kwarg stat
"""
# What a reply is compared with, and what other models replied. A question is whole without them.
_ANSWERS = """
answer solution explanation rationale reasoning thinking cot equation formula derivation target truth gold
reference response reply completion output generation chosen rejected critique feedback test assertion
"""
# Whole names of either sort, from public data sets.
_OTHERS = """
extra_info cot_content reasoning_content fact1 test_list challenge_test_list test_setup_code
test_imports question_concat table_for_pd seed_data behavior response_a response_b
"""
# These are honoured or refused when a row's turns are read.
_CHAT_FIELDS = (*MESSAGES, *ARGUMENT_FIELDS, "history", "segments")
_LAST_WORDS = frozenset((_METADATA + _ANSWERS).split())
_WHOLE_NAMES = frozenset([*_OTHERS.split(), *_CHAT_FIELDS])
# These are a part of an item however short they are.
_PARTS = frozenset([*PASSAGES, *CHOICES, *CONTEXT, "hint", "premise", "hypothesis"])
# These last words mark a label of several words in some data sets, and sentences in others.
_REMARKS = ("note", "focus", "name", "topic", "subject", "concept", "skill", "policy", "format", "style")
_FEWEST_WORDS, _FEWEST_IN_REMARK = 4, 10
_SENTENCE = re.compile(r"\S\s+\S*\w[.?!]['\")]?$|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{8}")

_FOR_ITEMS = (
    "If the model should read it, add `columns: {{passage: {column}}}` or a `template` to the source. "
    "If not, add `ignore: {column}`."
)
_FOR_TRAINING = "To include it, give the source a `template`. To end this notice, add `ignore: {column}`."


class UnreadColumns:
    """Refuses the first unread column if it is `strict`, and otherwise names each one once.

    `named` are the columns for which the study has another use. `advice` has the slot `{column}`.
    """

    def __init__(self, named: Collection[str] = (), strict: bool = False, advice: str = "") -> None:
        self._passed = {column_key(name) for name in named}
        self._strict, self._advice = strict, advice or (_FOR_ITEMS if strict else _FOR_TRAINING)

    def check(self, row: Row, view: Callable[[Row], Any]) -> None:
        """`view` gives all that is read of the row. It is called only if another column has text."""
        if len(row.fields) == 1:
            return
        columns = [column for column in _candidates(tuple(row.fields)) if self._may_matter(row, column)]
        if not columns:
            return
        read = list(texts_in(view(row)))
        cells = (row.fields[role] for role in row.roles & {*TEXT, *PROMPT})
        if any(isinstance(cell, Templated) and _letters(cell) in _letters("".join(read)) for cell in cells):
            return  # The study has laid out the text itself.
        for column in columns:
            if (text := _left_out(row, column, read)) is None:
                continue
            problem = f"{row.origin}: the column '{column}' is not read, but holds text: {excerpt(text)}."
            message = f"{problem} {self._advice.format(column=column)}"
            if self._strict:
                raise InputError(message)
            logging.getLogger(__name__).warning("%s", message)
            self._passed.add(column_key(column))

    def _may_matter(self, row: Row, column: str) -> bool:
        name, value = column_key(column), row.fields[column]
        if name in self._passed or (column in row.roles and name not in _PARTS):
            return False
        if name == "title":  # A passage's title only says where the passage is from.
            if find_column(row, (*PASSAGES, *CONTEXT)):
                return False
            if not self._strict:
                return is_given(value)
        if name in _PARTS:
            return is_given(value)
        fewest = _FEWEST_IN_REMARK if _last_word(column) in _REMARKS else _FEWEST_WORDS
        return any(_is_prose(text, fewest) for text in texts_in(value))


@lru_cache(maxsize=1024)
def _candidates(columns: tuple[str, ...]) -> list[str]:
    """The columns whose names do not show them to be metadata or answers."""
    return [
        name
        for name in columns
        if column_key(name) not in _WHOLE_NAMES and _last_word(name) not in _LAST_WORDS
    ]


@lru_cache(maxsize=1024)
def _last_word(column: str) -> str:
    """In the singular, so `SemanticCategories` gives `category`."""
    words = re.findall(r"[a-z]+", column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column)))
    return re.sub("(?<![su])s$", "", re.sub("ies$", "y", "".join(words[-1:])))


def _is_prose(text: str, fewest_words: int) -> bool:
    words = text[:500].split(maxsplit=fewest_words)
    return len(words) >= fewest_words or bool(_SENTENCE.search(" ".join(words)))


def _left_out(row: Row, column: str, read: list[str]) -> str | None:
    """A text of the column that is not among those that were read."""
    name, value = column_key(column), row.fields[column]
    if isinstance(value, str) and value in read:
        return None
    if name in ROLES and _is_chat(value):
        return None
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(InputError):
            value = decode_cell(value, row.origin)
    if name in CHOICES and (options := options_of(row)):
        value = options.texts  # Without their labels.
    whole = _letters("".join(read))
    counts_whole = name in _PARTS or isinstance(value, str)
    texts = [text for text in texts_in(value) if counts_whole or _is_prose(text, _FEWEST_WORDS)]
    missing = [text for text in texts if _letters(text) not in whole]
    if name in TEXT and missing and (question := find_column(row, PROMPT)):
        # Alpaca and others keep a `text` that only lays out the row's other columns.
        return None if _letters(str(row.fields[question])) in _letters(missing[0]) else missing[0]
    return next(iter(missing), None)


def _is_chat(value: Any) -> bool:
    return is_turn_list(value) or is_transcript(value) or chat_in(value) is not None


def _letters(text: str) -> str:
    return "".join(text.casefold().split()).removeprefix("question:")
