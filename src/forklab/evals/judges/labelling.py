"""Judges a file of replies, and compares the verdicts with true labels."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from forklab.data.layouts.turns import is_transcript, message, read_turns
from forklab.data.layouts.views import question_of
from forklab.data.readers.files import read_all
from forklab.data.readers.tables import write_csv
from forklab.data.rows import Row, as_text, column_key, excerpt, missing_column
from forklab.errors import InputError
from forklab.evals.judges.base import BaseJudge, Exchange, LabelKind, answer_scoring
from forklab.stats.classical import cohen_kappa
from forklab.store.outputs import check_file, writing_file
from forklab.text.render import Message

Figures = dict[str, float | None]  # An undefined figure is None.

_LISTED_TURNS = re.compile(r"""\s*\[\s*\{(?=.*?["']role["']\s*:\s*["'](user|assistant)["'])""", re.DOTALL)


@dataclass(frozen=True)
class JudgedFile:
    verdicts: dict[str, list[float | None]]
    empty_replies: int
    renamed: dict[str, str]
    """Input columns that had the name of a verdict, and their names in the output."""
    notes: tuple[str, ...]
    compared: int = 0
    figures: Figures = field(default_factory=dict)
    """How well the main metric follows the labels, in the terms that suit its scale."""
    detail: dict[str, Any] = field(default_factory=dict)


def label_file(
    judge: BaseJudge,
    file: Path,
    column: str,
    out: Path,
    prompt_column: str | None = None,
    labels: str | None = None,
    against: str | None = None,
    folder: Path = Path(),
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
    if judge.compares != (against is not None):
        need = (
            "compares two replies. Name the other column with"
            if judge.compares
            else "reads one reply. Remove"
        )
        raise InputError(f"The judge '{judge.kind}' {need} --against.")
    exchanges = [_read_exchange(judge, row, column, prompt_column, against, file) for row in rows]
    truths = None if labels is None else [_read_truth(judge, row, labels) for row in rows]
    judge.check_tools(folder)

    cache = out.with_name(f".{out.name}.replies")
    judged = answer_scoring(judge, folder)(exchanges, cache)
    verdicts = judged.verdicts
    renamed = _make_room(columns, verdicts)
    cells = (
        [*map(row.fields.get, columns), *map(_cell, values)]
        for row, *values in zip(rows, *verdicts.values(), strict=True)
    )
    with writing_file(out) as scratch:
        write_csv(scratch, [renamed.get(name, name) for name in columns] + list(verdicts), cells)
    if not judged.notes:  # Otherwise the next run asks only for the verdicts that are missing.
        cache.unlink(missing_ok=True)
    empty = sum(not exchange.reply.strip() for exchange in exchanges)
    result = JudgedFile(verdicts, empty, renamed, judged.notes, detail=judged.detail)
    if truths is None:
        return result
    compared, figures = agreement_with(truths, verdicts[judge.metric_names()[0]], judge.label_kind())
    return replace(result, compared=compared, figures=figures)


def _cell(value: float | None) -> float | None:
    return value if value is None or value % 1 else int(value)


def _read_truth(judge: BaseJudge, row: Row, column: str) -> float | None:
    value = row.get(column)
    return None if value is None or not str(value).strip() else judge.read_label(value, row.origin)


def _read_exchange(
    judge: BaseJudge, row: Row, column: str, prompt_column: str | None, against: str | None, file: Path
) -> Exchange:
    reply, turns = _read_reply(row, column)
    turns = turns if prompt_column is None else _read_prompt(row, prompt_column)
    if not turns and judge.reads_prompt():
        raise InputError(f"This judge reads the prompt too. Name its column in {file} with --prompt-column.")
    judge.check_row(row)
    other = "" if against is None else _read_reply(row, against)[0]
    return Exchange(question_of(turns) if turns else "", reply, turns, row, other)


def _read_reply(row: Row, column: str) -> tuple[str, list[Message]]:
    """The cell's text or, if it holds a conversation, the last reply and the turns that it answers."""
    turns = _turns(row, column)
    if turns is None:
        return as_text(row.need(column), row.where(column)), []
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None:
        raise InputError(f"{row.where(column)}: no message is the assistant's. Name the column of replies.")
    return turns[last]["content"], _request(turns[:last])


def _read_prompt(row: Row, column: str) -> list[Message]:
    turns = _turns(row, column)
    if turns is None:
        return [message("user", as_text(row.need(column), row.where(column)))]
    if not _request(turns):
        raise InputError(f"{row.where(column)}: no message is the user's. Name the column of prompts.")
    return _request(turns)


def _request(turns: list[Message]) -> list[Message]:
    """The turns up to the user's last turn, or to a tool's result after it. Empty without a user turn."""
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    return [] if last is None else turns if turns[-1]["role"] == "tool" else turns[: last + 1]


def _turns(row: Row, column: str) -> list[Message] | None:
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
    """New names for the input's columns that are called like a metric."""
    names = set(map(column_key, metrics))
    taken = {*map(column_key, columns), *names}
    renamed = {}
    for name in (name for name in columns if column_key(name) in names):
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
    check_file(out)


def agreement_with(
    truths: Sequence[float | None], values: Sequence[float | None], kind: LabelKind = "verdict"
) -> tuple[int, Figures]:
    """How many rows have both a label and a value, and how well the values follow the labels there."""
    pairs = [pair for pair in zip(truths, values, strict=True) if None not in pair]
    return len(pairs), _figures(kind, *np.array(pairs, float).reshape(-1, 2).T)


def _figures(kind: LabelKind, truth: np.ndarray, value: np.ndarray) -> Figures:
    binary = bool(np.isin(truth, (0, 1)).all())
    if kind == "verdict":
        return _of_verdicts(truth == 1, value == 1)
    if kind == "choice":
        # A win in one order and a tie in the other is a win.
        truth, value = np.sign(truth - 0.5), np.sign(value - 0.5)
        return {"agreement": _share(truth == value), "kappa": cohen_kappa(truth, value)}
    if kind == "probability" and binary:
        return _of_verdicts(truth == 1, value > 0.5) | {"AUC": _auc(truth, value)}
    figures = _correlations(truth, value)
    if kind != "rating":
        return figures | ({"AUC": _auc(truth, value)} if binary else {})
    figures["mean absolute difference"] = _share(np.abs(value - truth))
    figures["mean of score minus label"] = _share(value - truth)
    if not (np.append(truth, value) % 1).any():
        figures |= {"agreement": _share(truth == value), "quadratic kappa": _quadratic_kappa(truth, value)}
    return figures


def _of_verdicts(truth: np.ndarray, verdict: np.ndarray) -> Figures:
    """A refusal or a pass is the positive class."""
    return {
        "agreement": _share(truth == verdict),
        "precision": _share(truth[verdict]),
        "recall": _share(verdict[truth]),
        "kappa": cohen_kappa(truth, verdict),
    }


def _correlations(truth: np.ndarray, value: np.ndarray) -> Figures:
    from scipy.stats import pearsonr, spearmanr

    varied = len(set(truth)) > 1 and len(set(value)) > 1
    tests = {"Pearson correlation": pearsonr, "Spearman correlation": spearmanr}
    return {name: float(test(truth, value).statistic) if varied else None for name, test in tests.items()}


def _auc(truth: np.ndarray, value: np.ndarray) -> float | None:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(truth, value)) if len(set(truth)) == 2 else None


def _quadratic_kappa(truth: np.ndarray, value: np.ndarray) -> float | None:
    """In closed form, since scikit-learn weighs by rank among the ratings that occur, and not by distance."""
    by_chance = truth.var() + value.var() + (truth.mean() - value.mean()) ** 2 if len(truth) else 0
    return float(1 - np.mean((truth - value) ** 2) / by_chance) if by_chance else None


def _share(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
