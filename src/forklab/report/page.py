"""report.html, and the frame that it shares with a filter's audit: no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2

from forklab.report.blocks import Gallery, Section
from forklab.report.files import figure_path, file_stem, table_paths
from forklab.report.first_screen import MOST_DOUBTS, FirstScreen, first_screen, spaced
from forklab.report.layout import lay_out
from forklab.report.names import CODE_SPAN, Names, names_of, without_backticks
from forklab.report.sections import contrasts, rankings
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.results import Results

MOST_ROWS = 400
_FOOTER = (
    "Every number here is computed from the records beside this page; “forklab report” rebuilds it. "
    "Figures are also in figures/ (SVG, PDF), and tables in tables/ (CSV, Markdown, LaTeX)."
)
_MEDIA_TYPES = {
    ".svg": "image/svg+xml",
    ".pdf": "application/pdf",
    ".csv": "text/csv",
    ".md": "text/markdown",
    ".tex": "application/x-tex",
}


@dataclass(frozen=True)
class Page:
    first: FirstScreen
    sections: Sequence[Section]
    footer: str
    made_elsewhere: bool = False  # the records were imported, so the training could not be checked
    most_rows: int = MOST_ROWS
    lead: Gallery | None = None  # Its one chart stands beside the answer.
    names: Names = field(default_factory=Names)


def render_page(results: Results, sections: Sequence[Section], out: Path) -> str:
    design, first = results.design, first_screen(results)
    lead = lead_figure(results, sections, first.leading[0].chart)
    return fill_frame(Page(first, sections, _FOOTER, not design.runs, lead=lead, names=names_of(design)), out)


def lead_figure(results: Results, sections: Sequence[Section], named: str = "") -> Gallery | None:
    """One chart with its caption: the named one, the primary contrast's, or else the report's first."""
    blocks = (block for section in sections for block in section.blocks if isinstance(block, Gallery))
    charts = {
        chart.name: Gallery([chart], " ".join(chart.key) or block.caption)
        for block in blocks
        for chart in block.charts
    }
    wanted = [
        chart_name
        for name in primary_contrasts(results.design)
        for chart_name in (*rankings.chart_names(results, name), *contrasts.chart_names(results, name))
    ]
    return next((charts[name] for name in (named, *wanted, *charts) if name in charts), None)


def opening_words(text: str, most: int) -> str:
    """The start of a text, cut between words and never within a name."""
    if len(text) <= most:
        return text
    starts = (span.start() for span in CODE_SPAN.finditer(text) if span.start() < most <= span.end())
    return text[: next(starts, most)].rpartition(" ")[0].rstrip(",;:.") + " …"


def fill_frame(page: Page, out: Path) -> str:
    """Renders the page's HTML. Its charts and tables must already have been written into `out`."""

    def embedded(path: str) -> str:
        content = base64.b64encode((out / path).read_bytes()).decode()
        return f"data:{_MEDIA_TYPES[Path(path).suffix]};base64,{content}"

    folder = resources.files("forklab.report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        spans=CODE_SPAN.split,
        plain=without_backticks,
        embedded=embedded,
        stem=file_stem,
        spaced=spaced,
        opening=opening_words,
    )
    environment.globals.update(figure_path=figure_path, table_paths=table_paths, lay_out=lay_out)
    template, style = ((folder / name).read_text(encoding="utf-8") for name in ("page.html", "page.css"))
    return environment.from_string(template).render(vars(page), style=style, most_doubts=MOST_DOUBTS)
