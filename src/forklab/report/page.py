"""report.html, and the frame that it shares with a filter's audit: no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import jinja2

from forklab.report.answer import Statement, answer
from forklab.report.blocks import Chart, Gallery, Number, Section
from forklab.report.files import figure_path, file_stem
from forklab.stats.alarms.alarm import Alarm
from forklab.stats.results import Results
from forklab.wording import counted

MOST_ROWS = 400
_FOOTER = (
    "Every number here is computed from the records beside this page; “forklab report” rebuilds it. "
    "Figures are also in figures/ (SVG, PDF), and tables in tables/ (CSV, Markdown, LaTeX)."
)


@dataclass(frozen=True)
class Page:
    title: str
    facts: Sequence[str]
    statements: Sequence[Statement]
    alarms: Sequence[Alarm]
    sections: Sequence[Section]
    footer: str
    description: str = ""
    made_elsewhere: bool = False  # the records were imported, so the training could not be checked
    most_rows: int = MOST_ROWS
    lead: Gallery | None = None  # Its one chart stands beside the answer.


def render_page(results: Results, sections: Sequence[Section], out: Path) -> str:
    design = results.design
    sizes = ((len(design.arms), "arm"), (len(results.scores.seeds), "seed"), (len(design.evals), "eval"))
    facts = [counted(*size) for size in sizes]
    page = Page(design.name, facts, answer(results), results.alarms, sections, _FOOTER, design.description)
    return fill_frame(replace(page, made_elsewhere=not design.runs, lead=_lead(results, sections)), out)


def _lead(results: Results, sections: Sequence[Section]) -> Gallery | None:
    """The plot of the first primary contrast or ranking."""
    blocks = (block for section in sections for block in section.blocks if isinstance(block, Gallery))
    charts = {chart.name: Gallery([chart], block.caption) for block in blocks for chart in block.charts}
    names = [
        (r.name, f"forest-{r.name}" + ("" if r.rate else f"-{r.metric}"))
        for r in results.contrasts
        if r.primary
    ]
    names += [(row.name, f"ranking-{row.name}-{row.eval}") for row in results.rankings if row.primary]
    names.sort(key=lambda pair: list(results.design.contrasts).index(pair[0]))
    return next((charts[name] for _, name in names if name in charts), None)


def fill_frame(page: Page, out: Path) -> str:
    """Renders the page's HTML. Its charts must already have been drawn into `out`."""

    def image(chart: Chart) -> str:
        # As an image, an SVG can run no script and its ids cannot collide with another's.
        drawing = (out / figure_path(chart, "svg")).read_bytes()
        return f"data:image/svg+xml;base64,{base64.b64encode(drawing).decode()}"

    folder = resources.files("forklab.report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests["number_cell"] = lambda cell: isinstance(cell, Number)
    template, style = ((folder / name).read_text(encoding="utf-8") for name in ("page.html", "page.css"))
    return environment.from_string(template).render(vars(page), style=style, image=image, file_stem=file_stem)
