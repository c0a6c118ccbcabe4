"""report.html: one page with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from forklab.report.answer import answer
from forklab.report.blocks import Chart, Number, Section
from forklab.report.figure_files import figure_path
from forklab.report.files import file_stem
from forklab.stats.results import Results
from forklab.stats.wording import counted

MOST_ROWS = 400


def render_page(results: Results, sections: Sequence[Section], out: Path) -> str:
    """The charts must already be in `out`."""

    def image(chart: Chart) -> str:
        # As an image, an SVG can run no script and its ids cannot collide with another's.
        return (
            "data:image/svg+xml;base64,"
            + base64.b64encode((out / figure_path(chart, "svg")).read_bytes()).decode()
        )

    design, folder = results.design, resources.files("forklab.report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests["number_cell"] = lambda cell: isinstance(cell, Number)
    sizes = ((len(design.arms), "arm"), (len(results.scores.seeds), "seed"), (len(design.evals), "eval"))
    return environment.from_string((folder / "page.html").read_text(encoding="utf-8")).render(
        design=design,
        facts=[counted(*size) for size in sizes],
        statements=answer(results),
        alarms=results.alarms,
        sections=sections,
        style=(folder / "page.css").read_text(encoding="utf-8"),
        image=image,
        file_stem=file_stem,
        most_rows=MOST_ROWS,
    )
