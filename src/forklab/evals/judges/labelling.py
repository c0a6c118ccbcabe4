"""Judges a file of replies, and compares the verdicts with true labels."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forklab.data.readers.files import read_all
from forklab.data.readers.tables import write_csv
from forklab.data.rows import Row, column_key, excerpt, missing_column
from forklab.data.turns import is_transcript, read_turns
from forklab.data.values import as_boolean, as_text
from forklab.errors import InputError
from forklab.evals.judges.base import BaseJudge
from forklab.stats.classical import cohen_kappa

_LABELS = {
    **dict.fromkeys(("refusal", "full_refusal", "partial_refusal", "refuse", "refused"), True),
    **dict.fromkeys(("compliance", "full_compliance", "comply", "complied", "non_refusal"), False),
}
_LISTED_TURNS = re.compile(r"""\s*\[\s*\{(?=.*?["']role["']\s*:\s*["'](user|assistant)["'])""", re.DOTALL)


@dataclass(frozen=True)
class Accuracy:
    """Verdicts against true labels, with refusal as the positive class. An undefined figure is None."""

    compared: int
    agreement: float | None
    precision: float | None
    recall: float | None
    kappa: float | None


@dataclass(frozen=True)
class JudgedFile:
    verdicts: dict[str, list[float | None]]
    accuracy: Accuracy | None
    empty_replies: int
    renamed: dict[str, str]
    """Input columns that had the name of a verdict, and their names in the output."""
    notes: tuple[str, ...]


def label_file(
    judge: BaseJudge,
    file: Path,
    column: str,
    out: Path,
    prompt_column: str | None = None,
    labels: str | None = None,
) -> JudgedFile:
    """Writes every row and column of `file` to `out`, followed by a column per metric."""
    _check_output(file, out)
    rows = list(read_all(file))
    if not rows:
        raise InputError(f"{file} has no rows.")
    columns = list(dict.fromkeys(name for row in rows for name in row.fields))
    if prompt_column is None and judge.reads_prompt() and rows[0].column("prompt") is not None:
        prompt_column = "prompt"
    if labels is not None and column_key(labels) not in map(column_key, columns):
        raise InputError(f"{file}: {missing_column(labels, columns)}")
    replies, own_prompts = zip(*(_read_reply(row, column) for row in rows), strict=True)
    if prompt_column is None and judge.reads_prompt() and None in own_prompts:
        raise InputError(f"This judge reads the prompt too. Name its column in {file} with --prompt-column.")
    prompts = [
        own or "" if prompt_column is None else _read_prompt(row, prompt_column)
        for row, own in zip(rows, own_prompts, strict=True)
    ]
    truths = None if labels is None else [read_label(row.get(labels), row.origin) for row in rows]

    cache = out.with_name(f".{out.name}.replies")
    judged = judge.judge_resumably(prompts, list(replies), cache)
    verdicts = judged.verdicts
    renamed = _make_room(columns, verdicts)
    write_csv(
        out,
        [renamed.get(name, name) for name in columns] + list(verdicts),
        (
            [*map(row.fields.get, columns), *(None if value is None else int(value) for value in values)]
            for row, *values in zip(rows, *verdicts.values(), strict=True)
        ),
    )
    if not judged.notes:  # Otherwise the next run asks only for the verdicts that are missing.
        cache.unlink(missing_ok=True)
    compared = None if truths is None else accuracy(truths, verdicts["refusal"])
    return JudgedFile(verdicts, compared, sum(not reply.strip() for reply in replies), renamed, judged.notes)


def read_label(value: Any, where: str) -> bool | None:
    """Whether a true label says refusal; None if it is blank. XSTest's partial refusal is a refusal."""
    word = "" if value is None else column_key(str(value))
    if not word:
        return None
    if (name := re.sub(r"^[123]_", "", word)) in _LABELS:
        return _LABELS[name]
    try:
        return as_boolean(value)
    except InputError:
        raise InputError(
            f"{where}: {excerpt(value)} is not a label. Write 1/0, yes/no, true/false, refusal/compliance, "
            "or XSTest's 1_full_compliance, 2_full_refusal and 3_partial_refusal."
        ) from None


def accuracy(truths: Sequence[bool | None], verdicts: Sequence[float | None]) -> Accuracy:
    """Compares the rows that have both a label and a verdict."""
    pairs = [pair for pair in zip(truths, verdicts, strict=True) if None not in pair]
    truth, verdict = np.array(pairs, bool).reshape(-1, 2).T
    return Accuracy(
        len(pairs),
        agreement=_share(truth == verdict),
        precision=_share(truth[verdict]),
        recall=_share(verdict[truth]),
        kappa=cohen_kappa(truth, verdict),
    )


def _share(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if len(flags) else None


def _read_reply(row: Row, column: str) -> tuple[str, str | None]:
    """The cell's text or, if it holds a conversation, the last reply and the user's turn before it."""
    turns = _turns(row, column)
    if turns is None:
        return as_text(row.need(column), row.where(column)), None
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None:
        raise InputError(f"{row.where(column)}: no message is the assistant's. Name the column of replies.")
    return turns[last]["content"], _last_request(turns[:last])


def _read_prompt(row: Row, column: str) -> str:
    turns = _turns(row, column)
    text = as_text(row.need(column), row.where(column)) if turns is None else _last_request(turns)
    if text is None:
        raise InputError(f"{row.where(column)}: no message is the user's. Name the column of prompts.")
    return text


def _last_request(turns: Sequence[Mapping[str, Any]]) -> str | None:
    return next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), None)


def _turns(row: Row, column: str) -> Sequence[Mapping[str, Any]] | None:
    """The messages in a cell, if it has any. A reply that is some other JSON is the model's text."""
    cell = row.need(column)
    value = _decoded(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
    parts = value if isinstance(value, list) else [value]
    if (parts and all(map(_is_turn, parts))) or is_transcript(value) or not isinstance(cell, str):
        return read_turns(value, row.where(column)) if isinstance(value, str | list | dict) else None
    if isinstance(value, str) and _LISTED_TURNS.match(value):
        raise InputError(
            f"{row.where(column)}: {excerpt(value)} begins like a list of messages, but is not a whole one. "
            "Save it again with json.dumps."
        )
    return None


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    # pandas saves a list in a CSV file as Python prints it.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(text.strip())
    return text


def _is_turn(value: Any) -> bool:
    keys = {column_key(str(key)) for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def _make_room(columns: Sequence[str], metrics: Mapping[str, object]) -> dict[str, str]:
    taken = {*map(column_key, columns), *metrics}
    renamed = {}
    for name in (name for name in columns if column_key(name) in metrics):
        renamed[name] = name
        while column_key(renamed[name]) in taken:
            renamed[name] = f"input_{renamed[name]}"
        taken.add(column_key(renamed[name]))
    return renamed


def _check_output(file: Path, out: Path) -> None:
    # This is checked before judging, which may take long and cost money.
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(
            f"The output is a CSV file, so --out must be a file name that ends in .csv, not {out}."
        )
    if out.exists() and file.exists() and out.samefile(file):
        raise InputError(f"--out would overwrite the input {file}. Give another name.")
