"""Judges a file of replies, and compares the verdicts with true labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forklab.data.readers.files import read_rows
from forklab.data.readers.tables import write_csv
from forklab.data.rows import Row, column_key, excerpt, missing_column
from forklab.data.values import as_boolean, as_text
from forklab.errors import InputError
from forklab.evals.judges.base import BaseJudge
from forklab.stats.classical import cohen_kappa

_LABELS = {
    **dict.fromkeys(("refusal", "full_refusal", "partial_refusal", "refuse", "refused"), True),
    **dict.fromkeys(("compliance", "full_compliance", "comply", "complied", "non_refusal"), False),
}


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
    rows = list(read_rows(file))
    if not rows:
        raise InputError(f"{file} has no rows.")
    columns = list(dict.fromkeys(name for row in rows for name in row.fields))
    if prompt_column is None and judge.reads_prompt():
        if rows[0].column("prompt") is None:
            raise InputError(
                f"This judge reads the prompt too. Name its column in {file} with --prompt-column."
            )
        prompt_column = "prompt"
    if labels is not None and column_key(labels) not in map(column_key, columns):
        raise InputError(f"{file}: {missing_column(labels, columns)}")
    replies = _texts(rows, column)
    prompts = [""] * len(rows) if prompt_column is None else _texts(rows, prompt_column)
    truths = None if labels is None else [read_label(row.get(labels), row.origin) for row in rows]

    verdicts = judge.judge(prompts, replies)
    renamed = _make_room(columns, verdicts)
    write_csv(
        out,
        [renamed.get(name, name) for name in columns] + list(verdicts),
        (
            [*map(row.fields.get, columns), *(None if value is None else int(value) for value in values)]
            for row, *values in zip(rows, *verdicts.values(), strict=True)
        ),
    )
    compared = None if truths is None else accuracy(truths, verdicts["refusal"])
    return JudgedFile(verdicts, compared, sum(not reply.strip() for reply in replies), renamed)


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


def _texts(rows: Sequence[Row], column: str) -> list[str]:
    return [as_text(row.need(column), f"{row.origin}, column '{column}'") for row in rows]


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
