"""Everything in the `--out` folder."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from forklab.data.readers.tables import csv_cell, write_cells
from forklab.errors import InputError
from forklab.report.answer import answer
from forklab.report.archive import read_records, without_secrets, write_records
from forklab.report.blocks import Gallery, Section, Table
from forklab.report.files import (
    chart_digest,
    figure_path,
    plain,
    write_chart,
    write_file,
    write_table,
)
from forklab.report.first_screen import first_screen
from forklab.report.notebook import StudyResults, design_columns, over_sizes, study_results
from forklab.report.page import render_page
from forklab.report.sections import SECTIONS
from forklab.stats.records import ITEM_COLUMNS, Design, Records
from forklab.stats.results import Results
from forklab.store.outputs import (
    PINS_FILE,
    STUDY_FILE,
    check_folder,
    publish_folder,
    read_listing,
    written_files,
)

FORMAT = 1
_STUDY_HEADER = (
    "# The study as it ran, with its defaults written in. `forklab run` on this folder runs it again.\n"
)


def write_output(records: Records, out: Path) -> StudyResults:
    make_folder(out)
    check_folder(out)
    records = replace(records, design=without_secrets(records.design))
    results = study_results(records)
    sections = [section for make in SECTIONS if (section := make(records, results))]
    with tempfile.TemporaryDirectory(dir=out, prefix=".writing-") as scratch:
        new = Path(scratch)
        write_records(records, new)
        write_file(new / "results.json", json.dumps(_results_json(results), indent=1, allow_nan=False) + "\n")
        _write_items(records, new / "items.csv")
        if study := records.design.study:
            write_file(new / STUDY_FILE, _STUDY_HEADER + study.resolved)
            write_file(new / PINS_FILE, json.dumps(study.pins(), indent=2) + "\n")
        drawn_from = write_figures_and_tables(sections, new, out)
        write_file(new / "report.html", render_page(results, sections, new).lstrip())
        publish_folder(new, out, drawn_from, lambda: _extends(new, out))
    return results


def make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out}: {error.strerror}. Choose another --out.") from None


def rebuild_report(folder: Path | str) -> StudyResults:
    """Rewrites an output folder from its own records, with no store and no model."""
    return write_output(read_records(folder), Path(folder))


def _extends(new: Path, out: Path) -> bool:
    """Whether the new records ask every question of those in `out`, and hold all their stages and values."""
    try:
        then, now = read_records(out), read_records(new)
    except InputError:
        return False

    def facts(design: Design) -> set[str]:
        arms = ((arm.name, arm.control) for arm in design.arms)
        evals = ((info.name, info.metric, info.role, info.better) for info in design.evals)
        runs = ((run.arm, run.seed, run.stage, run.key) for run in design.runs)
        return {json.dumps(plain(fact)) for fact in chain(arms, evals, runs, design.contrasts.items())}

    def holds(old: Records, later: Records) -> bool:
        rows = (pd.util.hash_pandas_object(each.items, index=False) for each in (old, later))
        return (
            facts(old.design) <= facts(later.design)
            and set(old.completions) <= set(later.completions)
            and bool(np.isin(next(rows), next(rows)).all())
        )

    sizes = (*now.smaller, now)
    return then.design.interim or all(
        any(holds(old, each) for each in sizes) for old in (*then.smaller, then)
    )


def _results_json(results: Results) -> dict[str, Any]:
    content = {"format": FORMAT, **plain(results, finite=True)}
    content["alarms"] = [{"kind": alarm.kind, "message": alarm.message} for alarm in results.alarms]
    content["doubts"] = [{"kind": d.kind, "message": d.text} for d in first_screen(results).doubts()]
    content["answer"] = [statement.in_full() for statement in answer(results)]
    return content


def _write_items(records: Records, path: Path) -> None:
    """Formats each distinct value once, since a million rows would otherwise take many seconds."""
    table = over_sizes(records, lambda each: each.items[list(ITEM_COLUMNS)].assign(**design_columns(each)))
    columns: dict[str, Any] = {name: table[name] for name in ITEM_COLUMNS}
    if clusters := {info.name: info.clusters for info in records.design.evals if info.clusters}:
        # Without its clusters, `analyze` would read the table back with intervals that are too narrow.
        pairs = zip(columns["eval"].tolist(), columns["item"].tolist(), strict=True)
        columns["cluster"] = pd.Series([clusters.get(name, {}).get(str(item)) for name, item in pairs])
    columns |= {name: table[name] for name in table if name not in columns}
    cells = []
    for name, column in columns.items():
        codes, distinct = pd.factorize(column)
        texts = map(_csv_number if name == "value" else csv_cell, distinct.tolist())
        cells.append(np.array([*texts, ""], object)[codes])  # A missing value has the code -1.
    write_cells(path, chain([list(columns)], zip(*cells, strict=True)))


def _csv_number(value: float) -> str:
    return repr(float(value)).removesuffix(".0") if math.isfinite(value) else ""


def write_figures_and_tables(sections: Sequence[Section], new: Path, out: Path) -> dict[str, str]:
    """Returns a digest of what each figure was drawn from. One that `out` has already is copied."""
    before, written, drawn_from = read_listing(out).files, written_files(out), dict[str, str]()
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, Table):
            write_table(block, new)
        for chart in block.charts if isinstance(block, Gallery) else ():
            made = dict.fromkeys((figure_path(chart, "svg"), figure_path(chart, "pdf")), chart_digest(chart))
            if made.items() <= before.items() and made.keys() <= written.keys():
                for path in made:
                    write_file(new / path, (out / path).read_bytes())
            else:
                write_chart(chart, new)
            drawn_from |= made
    return drawn_from
