"""What the `policy`, `geometry` and `horizon` evals found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from forklab.report.blocks import Cells, Chart, Gallery, Paragraph, Section, Table, count, section
from forklab.report.plots import Line, Lines, arm_styles
from forklab.report.sections.curves import eval_chart
from forklab.report.sections.fates import spread_cell
from forklab.stats.fates import Fate, fates_of
from forklab.stats.lineage import split_step
from forklab.stats.records import Design, Records
from forklab.stats.results import Results
from forklab.wording import code

_TIMES = ("now", "later", "never")
_MOST_ARMS_DRAWN = 8


@dataclass(frozen=True)
class _Profile:
    """A figure that sets some metrics of one unit side by side."""

    name: str
    title: str
    unit: str
    metrics: Mapping[str, str]  # with the label of each


@dataclass(frozen=True)
class _Layout:
    heading: str
    introduction: str
    tables: Mapping[str, Sequence[str]]  # the metrics under each title
    profiles: Sequence[_Profile] = ()
    curves: Sequence[str] = ()  # The metrics that are drawn during a stage.


_POLICY = _Layout(
    "Reward and log-odds",
    "reward_best is what the exact belief can earn. Between tied actions, gamma is the slope of the log-odds "
    "on the reference's, and amplification the ratio of their sizes.",
    {"Policy": ("reward", "reward_best", "gamma", "amplification")},
    curves=("reward", "gamma", "amplification"),
)
_GEOMETRY = _Layout(
    "Subspaces and heads",
    "A rotation is the mean angle, in degrees, between the subspaces that hold a part of the belief in the "
    "model and in its reference. It counts only if it is well above rotation_noise, the angle between two "
    "fits to one model. U_old_head reads the model's body through the reference's head, U_new_head the "
    "reference's body through the model's head, and U_next the model's prediction between decisions.",
    {
        "Rotation": ("rotation", "rotation_noise", "rotation_vis", "rotation_inv", "rotation_class"),
        "Heads": ("U", "U_old_head", "U_new_head", "U_next", "kl_next"),
    },
    [
        _Profile(
            "rotation",
            "Rotation",
            "degrees",
            {f"rotation_{name}": name for name in ("class", "vis", "inv", "noise")},
        ),
        _Profile(
            "heads",
            "Use by head",
            "U: use",
            {"U": "policy", "U_old_head": "old head", "U_new_head": "old body", "U_next": "next token"},
        ),
    ],
)
_HORIZON = _Layout(
    "Now, later and never",
    "The last action needs the part of the belief that matters now, and only earlier ones the part that "
    "matters later. R is what a freshly fitted probe recovers of a part, and A its share of the last block's "
    "variance, each as a ratio to the reference. Foresight runs from 0 for a random action to 1 for the best "
    "plan's. The planner, the myopic player and the blind planner know the exact belief, the last without "
    "the part that matters later.",
    {
        "Play": ("reward", "reward_planner", "reward_myopic", "foresight", "foresight_blind"),
        "Beliefs": [f"{measure}_{time}" for measure in "RA" for time in _TIMES],
        "Probes": [f"r2_{time}{ending}" for time in _TIMES for ending in ("", "_untrained")],
    },
    [
        _Profile("recoverable", "Recoverable", "R", {f"R_{time}": time for time in _TIMES}),
        _Profile("room", "Share of variance", "A", {f"A_{time}": time for time in _TIMES}),
    ],
    curves=("R_later", "R_never"),
)


def policies(records: Records, results: Results) -> Section | None:
    return _section("policy", _POLICY, records.design, results)


def geometry(records: Records, results: Results) -> Section | None:
    return _section("geometry", _GEOMETRY, records.design, results)


def horizons(records: Records, results: Results) -> Section | None:
    return _section("horizon", _HORIZON, records.design, results)


def _section(kind: str, layout: _Layout, design: Design, results: Results) -> Section | None:
    if not (found := fates_of(design, results.scores, [kind])):
        return None
    tables = [_table(kind, title, metrics, found) for title, metrics in layout.tables.items()]
    charts = [chart for profile in layout.profiles for chart in _profiles(design, profile, found)]
    for table in results.scores.tables.values():
        if table.info.kind == kind and table.metric in layout.curves:
            for stage in dict.fromkeys(name for name, step in map(split_step, table.stages()) if step):
                chart, title = eval_chart(design, table, stage), f"{table.metric} during {code(stage)}"
                charts.append(replace(chart, name=f"{chart.name}-{table.metric.lower()}", title=title))
    gallery = Gallery(charts, "Bold marks are means, and faint ones single seeds.")
    return section(layout.heading, Paragraph(layout.introduction), *tables, gallery)


def _table(kind: str, title: str, wanted: Sequence[str], found: Sequence[Fate]) -> Table:
    metrics = [metric for metric in wanted if any(fate.has(metric) for fate in found)]
    places = [place for place in ("eval", "stage") if len({getattr(fate, place) for fate in found}) > 1]
    rows: list[Cells] = [
        [
            *(getattr(fate, place) for place in (*places, "arm")),
            *(spread_cell(fate, metric) for metric in metrics),
            count(len(fate.replicates)),
        ]
        for fate in found
        if metrics
    ]
    when = "" if "stage" in places else f" after {code(found[0].stage)}"
    columns, caption = [*places, "arm", *metrics, "seeds"], "Means, with the range over seeds."
    return Table(f"{kind}-{title.lower()}", title + when, columns, rows, caption)


def _profiles(design: Design, profile: _Profile, found: Sequence[Fate]) -> Iterator[Chart]:
    styles = arm_styles(design)
    for name, stage in dict.fromkeys((fate.eval, fate.stage) for fate in found):
        group, lines = [fate for fate in found if (fate.eval, fate.stage) == (name, stage)], list[Line]()
        shown = group[:_MOST_ARMS_DRAWN]
        for number, fate in enumerate(shown):
            shift = 0.5 * ((number + 0.5) / len(shown) - 0.5)  # This keeps equal marks of two arms apart.
            columns = enumerate(map(fate.values, profile.metrics))
            if points := {at + shift: values for at, values in columns if values}:
                xs, ys = zip(*((x, y) for x, values in points.items() for y in values), strict=True)
                lines.append(Line(*styles[fate.arm], xs, ys, faint=True, joined=False))
                lines.append(Line(*styles[fate.arm], [*points], [*map(fmean, points.values())], joined=False))
        if lines:
            left_out = f" ({len(shown)} of {len(group)} arms)" * (len(shown) < len(group))
            data = Lines(lines, "", profile.unit, list(enumerate(profile.metrics.values())))
            yield data.chart(
                f"{profile.name}-{name}-{stage}", f"{profile.title} after {code(stage)}{left_out}"
            )
