"""How each question's interval narrowed from look to look."""

from dataclasses import replace

from forklab.report.blocks import Chart, Gallery, Section, section
from forklab.report.figures.plots import GREY, Line, Lines, SeriesStyle, arm_styles
from forklab.stats.comparisons import declared_contrasts
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.sentences import subject
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.stats.sequential.subsets import first_seeds
from forklab.stats.verdicts import ContrastResult

MOST_CHARTS = 8
History = dict[int, ContrastResult]  # By the look's number of seeds.


def looks(records: Records, results: Results) -> Section | None:
    design = results.design
    reached = [count for count in design.looks if count <= len(design.seeds)]
    if len(reached) < 2:
        return None
    asked = {row.name for row in results.contrasts if row.primary}
    questions = replace(design, contrasts={name: c for name, c in design.contrasts.items() if name in asked})
    panels: dict[tuple[str, str], dict[str, History]] = {}
    for count in reached:
        for row in declared_contrasts(*first_seeds(questions, results.scores, count), ()):
            # An arm that got no more seeds has nothing new at later looks.
            grew = all(design.seed_counts.get(arm, count) >= count for arm in row.arms)
            if row.primary and row.estimate is not None and grew:
                panels.setdefault((row.name, row.eval), {}).setdefault(row.arm, {})[count] = row
    charts = [_chart(design, reached, arms) for arms in list(panels.values())[:MOST_CHARTS]]
    caption = "Bars are 95% intervals that hold at all looks together, and a band is the margin."
    return section("From look to look", Gallery(charts, caption))


def _chart(design: Design, reached: list[int], arms: dict[str, History]) -> Chart:
    first = next(row for history in arms.values() for row in history.values())
    styles, scale, lines = arm_styles(design), 100 if first.rate else 1, []
    for index, (arm, history) in enumerate(arms.items()):
        shift = (index - (len(arms) - 1) / 2) * min(0.1, 0.6 / len(arms))
        rows = {reached.index(count) + shift: row for count, row in history.items()}
        bounds = [(x, row.low, row.high) for x, row in rows.items()]
        bars = [
            (x, scale * low, scale * high) for x, low, high in bounds if low is not None and high is not None
        ]
        estimates = [scale * (row.estimate or 0) for row in rows.values()]
        lines.append(Line(*styles.get(arm, (arm, SeriesStyle(GREY, "o"))), list(rows), estimates, bars=bars))
    unit = f"{'points' if first.rate else first.metric} {first.per}".strip()
    y_label = f"{contrasts_of(design)[first.name].quantity(first)} ({unit})"
    ticks = [(at, str(count)) for at, count in enumerate(reached)]
    data = Lines(lines, "seeds", y_label, ticks, [(0, "")], margin=first.margin and scale * first.margin)
    return data.chart(f"looks-{first.name}-{first.eval}", f"{first.name}: {subject(first)}")
