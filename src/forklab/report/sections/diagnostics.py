"""Evals that give a value for each layer: how far it moved, or its projection on a direction."""

from statistics import fmean

from forklab.report.blocks import Gallery, Section, section
from forklab.report.figures.plots import Line, Lines, arm_styles
from forklab.stats.records import Design, Records
from forklab.stats.results import Results

MOST_CHARTS = 12

Curves = dict[str, list[list[float | None]]]  # arm -> for each seed, a value per layer


def by_layer(records: Records, results: Results) -> Section | None:
    design = records.design
    meanings = {info.name: label for info in design.evals if (label := info.kind_class.layer_label)}
    panels: dict[tuple[str, str], Curves] = {}
    for detail in design.details:
        if detail.eval in meanings and "@" not in detail.stage:
            curves = panels.setdefault((detail.eval, detail.stage), {})
            curves.setdefault(detail.arm, []).append(detail.data["by_layer"])
    charts = [
        _lines(design, curves, meanings[name]).chart(f"layers-{name}-{stage}", f"{name} after {stage}")
        for (name, stage), curves in panels.items()
    ]
    caption = "Each faint line is one seed, and the bold line is their mean."
    if len(charts) > MOST_CHARTS:
        caption += f" Only the first {MOST_CHARTS} of {len(charts)} are drawn."
    return section("Layer by layer", Gallery(charts[:MOST_CHARTS], caption))


def _lines(design: Design, curves: Curves, meaning: str) -> Lines:
    lines, styles = [], arm_styles(design)
    for arm, seeds in curves.items():
        layers = list(range(1, len(seeds[0]) + 1))
        known = [[value for value in layer if value is not None] for layer in zip(*seeds, strict=True)]
        lines += [Line(*styles[arm], layers, values, faint=True) for values in seeds]
        lines.append(Line(*styles[arm], layers, [fmean(values) if values else None for values in known]))
    return Lines(lines, "layer", meaning)
