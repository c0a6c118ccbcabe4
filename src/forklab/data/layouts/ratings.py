"""Makes one preference pair for each prompt from its rated replies."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from forklab.data.layouts.roles import (
    RATED_REPLIES,
    REPLY,
    TEXT,
    find_column,
    for_template,
    is_empty,
    maps_reply,
    up_to_user,
)
from forklab.data.layouts.turns import (
    FLAGS,
    NOT_TO_LEARN,
    decode_cell,
    is_given,
    is_to_be_learned,
    ordinary_columns,
    without_fields,
    without_flags,
)
from forklab.data.layouts.views import read_conversation
from forklab.data.rows import OnBadRow, Row, as_number, column_key, excerpt, keyword, listing, missing_column
from forklab.errors import InputError
from forklab.study.sources import Pairing, Selection
from forklab.text.template import Message

_UNRATED = ("n/a", "na", "nan", "none")
_ABSENT = object()
# Means of ratings, and their differences, are rounded in binary.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class _Rated:
    row: Row
    turns: list[Message]  # The prompt, and then the reply.
    rating: float | None


def rated_pairs(
    rows: Iterable[Row], selection: Selection, skipped: Counter[str], on_bad_row: OnBadRow
) -> Iterator[Row]:
    """One pair for each prompt. Rows of one reply are paired last, since any row may share their prompt."""
    pairing, ordinary = selection.pairs, ordinary_columns(selection)
    assert pairing
    ordinary |= set(map(column_key, pairing.rating))
    by_prompt: dict[str, list[_Rated]] = {}
    first, paired = "", False

    def groups() -> Iterator[list[_Rated]]:
        nonlocal first
        for row in rows:
            first = first or row.origin
            row = without_fields(row, selection.ignore) if selection.ignore else row
            try:
                if not is_to_be_learned(row, ordinary, has_verdict=False):
                    skipped[NOT_TO_LEARN] += 1
                elif (column := find_column(row, RATED_REPLIES)) and not maps_reply(row):
                    yield _listed(row, column, pairing)
                else:
                    reply = _single(row, pairing)
                    prompt = json.dumps(for_template(row, reply.turns[:-1]), sort_keys=True, default=str)
                    by_prompt.setdefault(prompt, []).append(reply)
            except InputError as error:
                on_bad_row(error)
        yield from by_prompt.values()

    for replies in groups():
        if pair := _best_against_worst(replies, pairing, skipped):
            paired = True
            yield pair
    if first and not paired:
        reasons = ", ".join(f"{count} for '{reason}'" for reason, count in skipped.items())
        raise InputError(
            f"{first} and the rows after it give no pair (dropped: {reasons}). "
            "`pairs` needs a prompt with two replies whose ratings differ."
        )


def _best_against_worst(replies: list[_Rated], pairing: Pairing, skipped: Counter[str]) -> Row | None:
    sign, usable = 1 if pairing.better == "higher" else -1, []
    for reply in replies:
        if is_empty(reply.turns[-1]):
            skipped["empty response"] += 1
        elif reply.rating is None:
            skipped["reply with no rating"] += 1
        else:
            usable.append((sign * reply.rating, reply))
    if len(usable) < 2:
        skipped["prompt with fewer than two rated replies"] += 1
        return None
    (high, best), (low, worst) = (pick(usable, key=lambda entry: entry[0]) for pick in (max, min))
    if high - low < max(_ROUNDING, pairing.min_gap - _ROUNDING):
        skipped["tie" if high - low < _ROUNDING else "ratings closer than min_gap"] += 1
        return None
    skipped.update(["reply that is neither best nor worst"] * (len(usable) - 2))
    sides = {
        side: [without_flags(turn) | turn.get(FLAGS, {}) for turn in (*best.turns[:-1], reply.turns[-1])]
        for side, reply in (("chosen", best), ("rejected", worst))
    }
    # The ratings are removed, or a rating called `weight` would later be taken for a flag.
    ratings = set(map(best.row.column, pairing.rating)) - best.row.roles
    fields = {name: value for name, value in best.row.fields.items() if name not in ratings}
    return Row(fields | sides, best.row.origin, best.row.roles | sides.keys())


def _single(row: Row, pairing: Pairing) -> _Rated:
    values = [_look_up(row.fields, name) for name in pairing.rating]
    for name, value in zip(pairing.rating, values, strict=True):
        if value is _ABSENT:
            raise InputError(f"{row.origin}: `pairs`: {missing_column(name, row.fields)}")
    return _Rated(row, _turns(row), _mean(values, row.origin, pairing))


def _listed(row: Row, column: str, pairing: Pairing) -> list[_Rated]:
    where = row.where(column)
    entries = decode_cell(row.fields[column], where)
    if not isinstance(entries, list):
        raise InputError(f"{where}: expected a list of replies, not {excerpt(entries)}.")
    ratings = [_ratings_of(row, entries, name, where) for name in pairing.rating]
    shared = {name: value for name, value in row.fields.items() if name != column}
    replies = []
    for number, (entry, *values) in enumerate(zip(entries, *ratings, strict=True), 1):
        place = f"{where}, reply {number}"
        own = Row(shared | {"completion": _reply_of(entry, place)}, row.origin, row.roles | {"completion"})
        replies.append(_Rated(own, _turns(own), _mean(values, place, pairing)))
    return replies


def _ratings_of(row: Row, entries: list[Any], name: str, where: str) -> list[Any]:
    """One rating for each reply, from within the replies or else from a list beside them."""
    values = [_look_up(entry, name) for entry in entries]
    if not entries or any(value is not _ABSENT for value in values):
        return values
    if row.column(name) is None:
        known = [*(entries[0] if isinstance(entries[0], dict) else ()), *row.fields]
        raise InputError(f"{where}: `pairs`: {missing_column(name, known)}")
    beside = decode_cell(row.get(name), row.where(name)) if is_given(row.get(name)) else [None] * len(entries)
    if not isinstance(beside, list) or len(beside) != len(entries):
        raise InputError(
            f"{row.where(name)}: expected a rating for each of {len(entries)} replies, not {excerpt(beside)}."
        )
    return beside


def _reply_of(entry: Any, where: str) -> Any:
    if isinstance(entry, dict) and "role" in entry:
        return [entry]
    if isinstance(entry, dict):
        cells = Row(entry, where)
        if not any(map(cells.column, (*REPLY, *TEXT))):
            raise InputError(f"{where}: found no text among {listing(entry)}. Call it `response`.")
        entry = entry[column] if (column := find_column(cells, (*REPLY, *TEXT))) else None
    return "" if entry is None else entry


def _turns(row: Row) -> list[Message]:
    turns = read_conversation(row)
    if not turns or turns[-1]["role"] != "assistant":
        raise InputError(
            f"{row.origin}: found no prompt with rated replies among the columns {listing(row.fields)}. "
            "Name them with `columns: {prompt: NAME, completion: NAME}`, or `completions: NAME` for a list."
        )
    up_to_user(row, turns)
    return turns


def _look_up(fields: Any, name: str) -> Any:
    """A field by its name, or by a dotted path into objects."""
    if not isinstance(fields, dict):
        return _ABSENT
    cells, (first, _, rest) = Row(fields, ""), name.partition(".")
    if cells.column(name) is not None or not rest:
        return cells.get(name, _ABSENT)
    inner = cells.get(first, _ABSENT)
    return None if inner is None else _look_up(inner, rest)


def _mean(values: list[Any], where: str, pairing: Pairing) -> float | None:
    if any(value is _ABSENT or not is_given(value) or keyword(str(value)) in _UNRATED for value in values):
        return None
    named = zip(pairing.rating, values, strict=True)
    return fmean(as_number(value, f"{where}, rating '{name}'") for name, value in named)
