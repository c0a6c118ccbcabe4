"""Everything in the `--out` folder."""

import json
import math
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
    read_manifest,
    table_paths,
    write_chart,
    write_file,
    write_manifest,
    write_table,
)
from forklab.report.notebook import StudyResults, study_results
from forklab.report.page import render_page
from forklab.report.sections import SECTIONS
from forklab.stats.records import ITEM_COLUMNS, Records
from forklab.stats.results import Results

FORMAT = 1


def write_output(records: Records, out: Path) -> StudyResults:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out}: {error.strerror}. Choose another --out.") from None
    records = replace(records, design=without_secrets(records.design))
    results = study_results(records)
    write_records(records, out)
    write_file(out / "results.json", json.dumps(_results_json(results), indent=1, allow_nan=False) + "\n")
    _write_items(records, out / "items.csv")
    sections = [section for make in SECTIONS if (section := make(records, results))]
    _write_figures_and_tables(sections, out)
    write_file(out / "report.html", render_page(results, sections, out).lstrip())
    return results


def rebuild_report(folder: Path | str) -> StudyResults:
    """Rewrites an output folder from its own records, with no store and no model."""
    return write_output(read_records(folder), Path(folder))


def _results_json(results: Results) -> dict[str, Any]:
    content = {"format": FORMAT, **plain(results, finite=True)}
    content["alarms"] = [{"kind": alarm.kind, "message": alarm.message} for alarm in results.alarms]
    content["answer"] = [" ".join([statement.text, *statement.details]) for statement in answer(results)]
    return content


def _write_items(records: Records, path: Path) -> None:
    """Formats each distinct value once, since a million rows would otherwise take many seconds."""
    columns: dict[str, Any] = {name: records.items[name] for name in ITEM_COLUMNS}
    if clusters := {info.name: info.clusters for info in records.design.evals if info.clusters}:
        # Without its clusters, `analyze` would read the table back with intervals that are too narrow.
        pairs = zip(columns["eval"].tolist(), columns["item"].tolist(), strict=True)
        columns["cluster"] = pd.Series([clusters.get(name, {}).get(str(item)) for name, item in pairs])
    cells = []
    for name, column in columns.items():
        codes, distinct = pd.factorize(column)
        texts = map(_csv_number if name == "value" else csv_cell, distinct.tolist())
        cells.append(np.array([*texts, ""], object)[codes])  # A missing value has the code -1.
    write_cells(path, chain([list(columns)], zip(*cells, strict=True)))


def _csv_number(value: float) -> str:
    return repr(float(value)).removesuffix(".0") if math.isfinite(value) else ""


def _write_figures_and_tables(sections: Sequence[Section], out: Path) -> None:
    blocks = [block for section in sections for block in section.blocks]
    charts = [chart for block in blocks if isinstance(block, Gallery) for chart in block.charts]
    tables = [block for block in blocks if isinstance(block, Table)]
    before = read_manifest(out)
    files = {path: "" for table in tables for path in table_paths(table)}
    stale = []
    for chart in charts:
        made = dict.fromkeys((figure_path(chart, "svg"), figure_path(chart, "pdf")), chart_digest(chart))
        if any(before.get(path) != made[path] or not (out / path).is_file() for path in made):
            stale.append(chart)
        files |= made
    if stale:
        # The digests of stale figures are cleared first, so that an interrupted run draws them again.
        write_manifest(out, {path: was if files.get(path) == was else "" for path, was in before.items()})
    for chart in stale:
        write_chart(chart, out)
    for table in tables:
        write_table(table, out)
    for path in before.keys() - files.keys():
        (out / path).unlink(missing_ok=True)
    write_manifest(out, files)
