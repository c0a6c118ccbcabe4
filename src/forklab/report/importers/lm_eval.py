"""Reads the per-sample logs that `lm_eval --log_samples` writes, from FOLDER/ARM/SEED/STAGE/."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from pydantic import BaseModel, Field

from forklab.data.readers.files import read_rows
from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.report.importers.groups import groups_of, pool
from forklab.report.importers.imported import Imported
from forklab.report.importers.lm_eval_setups import Run, Setup, settings_of, unlike_prompts
from forklab.report.importers.table import KEY, parse_seed
from forklab.stats.records import ITEM_COLUMNS

LAYOUT = "ARM/SEED/STAGE/samples_TASK_DATE.jsonl (with any folders below STAGE)"
_FILE = re.compile(r"samples_(.+?)(?:_\d{4}-\d\d-\d\dT[\d.:-]+)?\.jsonl(?:\.(?:gz|zst|xz|bz2))?")
# Under this name a sample holds its log-likelihood; only lm-eval's aggregate is a perplexity.
_RENAMED = {"perplexity": "log_likelihood"}
# Older logs do not list their metrics, which are then all the other keys.
_NOT_METRICS = (
    *("doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter"),
    *("doc_hash", "prompt_hash", "target_hash"),
)
_FEW_TASKS = 8


class _Summary(BaseModel, extra="allow"):
    """The parts of lm-eval's results file that are looked into."""

    results: dict[str, dict[str, Any]] = {}
    configs: dict[str, dict[str, Any]] = {}
    config: dict[str, Any] = {}
    group_subtasks: dict[str, list[str]] = {}
    versions: dict[str, Any] = {}
    shots: dict[str, Any] = Field({}, alias="n-shot")


def read_lm_eval(folder: Path, named: Collection[str], stages: Sequence[str]) -> Imported:
    """A `named` task stays apart from its group. Prompts are compared at `stages`, or else at all stages."""
    summaries = {path: _read_summary(path) for path in sorted(folder.glob("*/*/*/**/results*.json"))}
    items, setups, left_out, guesses = _read_samples(folder, summaries)
    groups = groups_of(items, list(summaries.values()), named)
    items = pool(items, groups, list(summaries.values()), named)
    unlike = {
        name: unlike_prompts([setups[task] for task in groups.get(name, [name])], stages)
        for name in items["eval"].unique()
    }
    facts: dict[str, Any] = {
        "metrics with no number per sample, left out": left_out,
        "pooled": [f"{name}: {len(tasks)} subjects" for name, tasks in groups.items()],
    }
    if not summaries and len(unlike) > _FEW_TASKS:
        logging.getLogger(__name__).warning(
            "%s has no results_DATE.json, in which lm-eval lists its groups, so each of the %d tasks "
            "counts as a benchmark. Keep those files beside the samples.",
            *(folder, len(unlike)),
        )
    by_eval = {
        name: [p for task in groups.get(name, [name]) for p in guesses[task].values()] for name in unlike
    }
    chance = {name: fmean(found) for name, found in by_eval.items() if found}
    facts = {key: found for key, found in facts.items() if found}
    return Imported(items, facts, unlike_prompts=unlike, chance=chance)


def _read_summary(path: Path) -> dict[str, Any]:
    try:
        return _Summary.model_validate(json.loads(path.read_bytes())).model_dump(by_alias=True)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).splitlines()[:2])
        raise InputError(
            f"{path} is not a results file of lm-eval ({cause}). Restore or remove it."
        ) from None


def _summary_for(log: Path, task: str, summaries: Mapping[Path, dict[str, Any]]) -> dict[str, Any]:
    """The results file beside a log that has its date, or else the latest one that has its task."""
    beside = {path: summaries[path] for path in sorted(log.parent.glob("results*.json")) if path in summaries}
    dated = [found for path, found in beside.items() if path.stem.removeprefix("results") + "." in log.name]
    with_task = [found for found in beside.values() if task in found.get("results", {})]
    return ([found for found in with_task if found in dated] or with_task or dated or [{}])[-1]


def _read_samples(
    folder: Path, summaries: Mapping[Path, dict[str, Any]]
) -> tuple[pd.DataFrame, dict[str, dict[Run, Setup]], list[str], dict[str, dict[str, float]]]:
    """The items, each task's setups, the metrics with no number per sample, and the odds of a guess."""
    guesses: dict[str, dict[str, float]] = defaultdict(dict)
    setups: dict[str, dict[Run, Setup]] = {}
    rows: list[tuple[str, int, str, str, str, str, float]] = []
    files: dict[tuple[str, int, str, str], Path] = {}
    documents: dict[tuple[str, str], tuple[str, str]] = {}
    left_out: dict[str, None] = {}
    for path in _logs(folder):
        parts, name = path.relative_to(folder).parts, _FILE.fullmatch(path.name)
        if len(parts) < 4 or name is None:
            raise InputError(f"Cannot tell the arm, seed and stage of {path}. Lay the logs out as {LAYOUT}.")
        cell = (parts[0], parse_seed(parts[1], str(path)), parts[2], name[1])
        if files.setdefault(cell, path) != path:
            raise InputError(f"{files[cell]} and {path} are duplicate logs of one run. Remove one.")
        seen, prompts, arguments = Counter[str](), dict[str, int](), None
        for row in read_rows(path):
            item, where = str(row.need("doc_id")), f"{path.parent}/{row.origin}"
            document, seen_at = documents.setdefault((name[1], item), (row.get("doc_hash"), where))
            if document != row.get("doc_hash"):
                raise InputError(
                    f"Document {item} of {name[1]} differs between {seen_at} and {where}, so they cannot be "
                    "paired. Run every arm on the same version of the task."
                )
            arguments = row.get("arguments")
            # A multiple-choice task makes one request for each option.
            if isinstance(arguments, dict | list) and len(arguments) > 1:
                guesses[name[1]][item] = 1 / len(arguments)
            if prompt := row.get("prompt_hash") or arguments:
                prompts[item] = hash(str(prompt))
            # Older logs repeat every document once for each filter, in the task's order and with no name.
            seen[item] += row.column("filter") is None and row.column("metrics") is None
            for metric, value in _metrics(row, f"filter {seen[item]}" if seen[item] > 1 else "none"):
                if value is None or isinstance(value, int | float):
                    rows.append((*cell, metric, item, float("nan" if value is None else value)))
                else:
                    left_out[f"{name[1]}: {metric}"] = None
        if len(set(seen.values())) > 1:
            raise InputError(
                f"{path} has duplicate rows for document {seen.most_common(1)[0][0]}. Remove one."
            )
        settings = settings_of(name[1], _summary_for(path, name[1], summaries), arguments)
        setups.setdefault(name[1], {})[cell[:3]] = Setup(settings, prompts)
    if not rows:
        raise InputError(
            f"{folder} holds no lm-eval samples with a number each. Lay the logs out as {LAYOUT}."
        )
    items = pd.DataFrame(rows, columns=ITEM_COLUMNS)
    if (repeated := items.duplicated(KEY)).any():
        arm, seed, stage, task, _, item, _ = rows[int(repeated.to_numpy().argmax())]
        raise InputError(
            f"{files[arm, seed, stage, task]} has duplicate rows for document {item}. Remove one."
        )
    return items, setups, list(left_out), guesses


def _logs(folder: Path) -> Iterator[Path]:
    """Any other file that is named like a log is pointed out. lm-eval's summaries need no warning."""
    for path in sorted(folder.glob("*/**/samples_*")):
        is_copy = path.suffix != ".jsonl" and path.with_suffix("").is_file()
        if _FILE.fullmatch(path.name) and not is_copy:
            yield path
        else:
            why = "a copy of a log that is read" if is_copy else "not a .jsonl file"
            logging.getLogger(__name__).warning("Passed over %s (%s).", path, why)


def _metrics(row: Row, unnamed_filter: str) -> Iterator[tuple[str, object]]:
    names = row.get("metrics", [key for key in row.fields if key not in _NOT_METRICS])
    if not isinstance(names, list):
        raise InputError(f"{row.origin}: 'metrics' should be a list of names, as lm-eval writes it.")
    filter_name = row.get("filter", unnamed_filter)
    suffix = "" if filter_name == "none" else f",{filter_name}"
    for name in map(str, names):
        yield _RENAMED.get(name, name) + suffix, row.get(name)
