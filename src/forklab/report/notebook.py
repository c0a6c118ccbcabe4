"""The results that the Python API returns, with their data frames, their figures and a short summary."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pandas as pd

from forklab.errors import InputError, suggest
from forklab.report.archive import read_records, without_secrets
from forklab.report.blocks import Chart, Gallery
from forklab.report.files import report_style
from forklab.report.first_screen import MOST_DOUBTS, FirstScreen, first_screen
from forklab.report.names import without_backticks
from forklab.report.sections import SECTIONS
from forklab.stats.records import BASE_COLUMN, LOOKS, SIZE_COLUMN, Completion, Records, StageRun
from forklab.stats.replicates import base_column
from forklab.stats.results import Part, Results, summarise
from forklab.wording import counted, some

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The entry of a frame's `attrs` that names the evals whose clusters the frame does not show.
CLUSTERS_LEFT_OUT = "evals whose clusters are left out"
_LONGEST_LINE = 400
_HINT = "See .frame(part) and .figure(name)."


@dataclass(frozen=True, repr=False)
class StudyResults(Results):
    """`Results` with the replies that were sampled, and with what only the report's layer can make."""

    completions: tuple[Completion, ...] = field(default=(), compare=False, metadata={"json": False})

    def frame(self, part: str = "contrasts") -> pd.DataFrame:
        """One part as a data frame: `scores`, `metrics`, `contrasts`, `rankings`, `replies`, `logs`, ..."""
        if part in _FRAMES:
            return over_sizes(self._records, _FRAMES[part])
        if part not in get_args(Part):
            raise InputError(
                f"The results have no part '{part}'. {suggest(part, [*get_args(Part), *_FRAMES])}"
            )
        return super().frame(part)  # type: ignore[arg-type]

    def figure(self, name: str) -> "Figure":
        """One of the report's figures, drawn afresh. `figure_titles` lists their names."""
        from matplotlib.figure import Figure

        if name not in self._charts:
            raise InputError(f"The results have no figure '{name}'. {suggest(name, self._charts)}")
        chart = self._charts[name]
        with report_style():
            figure = Figure(chart.size, layout="constrained")
            chart.draw(figure, chart.data)
            figure.draw_without_rendering()  # Ticks are made on the first draw, in the style of that moment.
        # Without this, a notebook would show the figure only once pyplot had drawn one.
        vars(figure)["_repr_png_"] = partial(_png, figure)
        return figure

    def figures(self) -> dict[str, "Figure"]:
        return {name: self.figure(name) for name in self._charts}

    def figure_titles(self) -> dict[str, str]:
        return {name: without_backticks(chart.title) for name, chart in self._charts.items()}

    def __repr__(self) -> str:
        return _summary_text(self)

    def _repr_html_(self) -> str:
        return _summary_html(self)

    @property
    def _records(self) -> Records:
        return Records(self.design, self.items, self.completions, self.smaller)

    @cached_property
    def _charts(self) -> dict[str, Chart]:
        sections = filter(None, (make(self._records, self) for make in SECTIONS))
        galleries = (block for section in sections for block in section.blocks if isinstance(block, Gallery))
        return {chart.name: chart for gallery in galleries for chart in gallery.charts}


def study_results(records: Records) -> StudyResults:
    results = summarise(records)
    parts = {part.name: getattr(results, part.name) for part in fields(results)}
    return StudyResults(**parts, completions=records.completions)


def load_results(folder: Path | str) -> StudyResults:
    """The results in an output folder. It writes nothing, and needs no store and no model."""
    records = read_records(folder)
    return study_results(replace(records, design=without_secrets(records.design)))


def _png(figure: "Figure") -> tuple[bytes, dict[str, int]]:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=2 * figure.dpi)
    return content.getvalue(), {"width": round(figure.get_figwidth() * figure.dpi)}


def over_sizes(records: Records, frame_of: Callable[[Records], pd.DataFrame]) -> pd.DataFrame:
    """The frames of all the sizes, with a column that names the size of each row."""
    if not records.smaller:
        return frame_of(records)
    frames = []
    for each in (*records.smaller, records):
        assert each.design.size
        frames.append(frame_of(each).assign(**{SIZE_COLUMN: each.design.size.name}))
    return pd.concat(frames, ignore_index=True)


def design_columns(records: Records) -> dict[str, pd.Series]:
    """The planned looks and the shared pretrainings, without which `analyze` would be too sure."""
    design, items, columns = records.design, records.items, {}
    if bases := base_column(design):
        runs = zip(items["arm"].tolist(), items["seed"].tolist(), strict=True)
        columns[BASE_COLUMN] = pd.Series([bases.get(run) for run in runs], items.index)
    if design.looks:
        columns[LOOKS] = pd.Series(" ".join(map(str, design.looks)), items.index)
    return columns


def _items(records: Records) -> pd.DataFrame:
    frame = records.items.assign(**design_columns(records))
    if clustered := [info.name for info in records.design.evals if info.clusters]:
        frame.attrs[CLUSTERS_LEFT_OUT] = clustered
    return frame


def _scores(records: Records) -> pd.DataFrame:
    """The items, each with its cluster and group where its eval has any."""
    frame, evals = records.items.assign(**design_columns(records)), records.design.evals
    labels = {"cluster": {e.name: e.clusters for e in evals}, "group": {e.name: e.groups for e in evals}}
    for column, by_eval in labels.items():
        if any(by_eval.values()):
            pairs = zip(frame["eval"].tolist(), frame["item"].tolist(), strict=True)
            frame[column] = [by_eval.get(name, {}).get(str(item)) for name, item in pairs]
    return frame


def _replies(records: Records) -> pd.DataFrame:
    columns = [column.name for column in fields(Completion)]
    return pd.DataFrame(
        [[getattr(r, name) for name in columns] for r in records.completions], columns=columns
    )


def _logs(records: Records) -> pd.DataFrame:
    """The logs as the records hold them. Each row is the mean over the `steps` steps that end at `step`."""

    def entries(run: StageRun) -> Iterable[dict[str, Any]]:
        before = (0, *(entry["step"] for entry in run.log))
        return ({"steps": int(e["step"] - start), **e} for e, start in zip(run.log, before, strict=False))

    return _log_frame(records, entries, ["step", "steps"])


def _steps(records: Records) -> pd.DataFrame:
    """Every step of every log, which only the store has."""

    @cache
    def read(folder: str) -> list[dict[str, Any]]:
        try:
            return list(map(json.loads, Path(folder, "log.jsonl").read_bytes().splitlines()))
        except (OSError, ValueError):
            raise InputError(
                f"The step log in {folder} is missing or damaged. The part 'logs' needs no store."
            ) from None

    return _log_frame(records, lambda run: read(run.path) if run.log else (), ["step"])


def _log_frame(
    records: Records, entries: Callable[[StageRun], Iterable[dict[str, Any]]], first: list[str]
) -> pd.DataFrame:
    rows = [
        {**entry, "arm": run.arm, "seed": run.seed, "stage": run.stage}
        for run in records.design.runs
        for entry in entries(run)
    ]
    logged = (name for row in rows for name in row if name != "rows")
    columns = dict.fromkeys(["arm", "seed", "stage", *first, "loss"]) | dict.fromkeys(logged)
    return pd.DataFrame(rows, columns=list(columns)).astype({"step": int})


_FRAMES: dict[str, Callable[[Records], pd.DataFrame]] = {
    "items": _items,
    "scores": _scores,
    "replies": _replies,
    "logs": _logs,
    "steps": _steps,
}


def _summary_text(results: Results) -> str:
    """The answer, and whatever casts doubt on it."""
    first = first_screen(results)
    lines = [*_answer(first), *_doubts(first), *_warnings(results), first.next_step, _HINT]
    return "\n  ".join(map(_one_line, [f"Results of {_title(first)}", *filter(None, lines)]))


def _summary_html(results: Results) -> str:
    first = first_screen(results)
    parts = [f"<p><b>{_safe(_title(first))}</b></p>", *(f"<p>{_safe(text)}</p>" for text in _answer(first))]
    parts += [_list(_doubts(first)), *(f"<p><b>{_safe(warning)}</b></p>" for warning in _warnings(results))]
    parts.append(f"<p><small>{_safe(first.next_step)} {_HINT}</small></p>")
    # These classes keep a notebook from typesetting what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _title(first: FirstScreen) -> str:
    return f"{first.title}: {', '.join(first.facts)}"


def _answer(first: FirstScreen) -> list[str]:
    measures = [f"{heading}: {text}" for heading, text in first.terms if heading == "Measure"]
    texts = [statement.text for statement in first.leading]
    return list(filter(None, [*texts, first.scope(), first.cost, *measures]))


def _doubts(first: FirstScreen) -> list[str]:
    return [f"Doubt ({doubt.kind}): {doubt.text}" for doubt in first.doubts()[:MOST_DOUBTS]]


def _warnings(results: Results) -> list[str]:
    warnings = []
    if results.failures:
        warnings.append(f"{counted(len(results.failures), 'node')} failed or could not run; see .failures.")
    if kinds := Counter(alarm.kind for alarm in results.alarms):
        warnings.append(f"{counted(kinds.total(), 'alarm')} ({some(kinds, 8)}); see .alarms.")
    return warnings


def _list(texts: Iterable[str]) -> str:
    entries = "".join(f"<li>{_safe(text)}</li>" for text in texts)
    return entries and f"<ul>{entries}</ul>"


def _safe(text: str) -> str:
    return escape(_one_line(text))


def _one_line(text: str) -> str:
    """Cuts the middle, since a statement's caveats stand at its end."""
    text, half = "".join(each if each.isprintable() else " " for each in text), _LONGEST_LINE // 2
    return text if len(text) <= _LONGEST_LINE else f"{text[:half]} … {text[-half:]}"
