"""The files of an output folder: figures as SVG and PDF, and tables as CSV, Markdown and LaTeX."""

import hashlib
import inspect
import io
import json
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from forklab.data.readers.tables import write_csv
from forklab.report import plots
from forklab.report.blocks import Chart, Number, Table, cell_text
from forklab.report.latex import latex_table
from forklab.store.atomic import write_bytes

_NO_DATES = {
    "svg": {"Date": None, "Creator": None, "Format": None, "Type": None},
    "pdf": {"CreationDate": None},
}


def write_file(path: Path, content: str | bytes) -> None:
    # A completion can end in half of a surrogate pair, which UTF-8 cannot hold.
    write_bytes(path, content.encode(errors="replace") if isinstance(content, str) else content)


def file_stem(name: str) -> str:
    """A name that is safe in any file system. Altered names get a digest, so that they stay distinct."""
    stem = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:80]
    return stem if stem == name else f"{stem}-{digest(name)[:6]}".lstrip("-")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def plain(value: Any, finite: bool = False) -> Any:
    """Records as lists and dicts for JSON. With `finite`, NaN and infinity become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if finite and not math.isfinite(value) else value
    if isinstance(value, list | tuple):
        return [plain(entry, finite) for entry in value]
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    elif is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.metadata.get("json", True)}
    if isinstance(value, dict):
        return {str(key): plain(entry, finite) for key, entry in value.items()}
    return str(value)


def figure_path(chart: Chart, ending: str) -> str:
    return f"figures/{file_stem(chart.name)}.{ending}"


def chart_digest(chart: Chart) -> str:
    code = [_source_digest(inspect.getfile(part)) for part in (chart.draw, plots)]
    return digest(json.dumps([code, chart.draw.__name__, chart.size, plain(chart.data)]))


@contextmanager
def report_style() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(plots.STYLE)  # type: ignore[arg-type]
        # The SVG leaves such characters to the browser's fonts; only the PDF shows a box.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def write_chart(chart: Chart, out: Path) -> None:
    from matplotlib.figure import Figure

    with report_style():
        figure = Figure(chart.size, layout="constrained")
        chart.draw(figure, chart.data)
        for ending, metadata in _NO_DATES.items():
            content = io.BytesIO()
            figure.savefig(content, format=ending, metadata=metadata)
            write_file(out / figure_path(chart, ending), content.getvalue())
            figure.set_layout_engine(None)  # The layout is slow, and the next format can reuse it.


@cache
def _source_digest(file: str) -> str:
    return digest(Path(file).read_text(encoding="utf-8"))


def table_paths(table: Table) -> list[str]:
    return [f"tables/{file_stem(table.name)}.{ending}" for ending in ("csv", "md", "tex")]


def write_table(table: Table, out: Path) -> None:
    csv_path, markdown_path, latex_path = (out / path for path in table_paths(table))
    rows = ([cell.value if isinstance(cell, Number) else cell for cell in row] for row in table.rows)
    write_csv(csv_path, table.columns, rows)
    write_file(markdown_path, markdown_table(table))
    write_file(latex_path, latex_table(table))


def markdown_text(text: str) -> str:
    """One line that any Markdown reader shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[str | Number]) -> str:
        texts = (markdown_text(cell_text(cell)) for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    rule = f"| {' | '.join('---:' if numeric else '---' for numeric in table.numeric())} |\n"
    return "".join([line(table.columns), rule, *map(line, table.rows)])
