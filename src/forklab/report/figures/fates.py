"""The two figures that only the fates section draws: the belief simplex and the fate map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from forklab.report.figures.plots import GREY, SeriesStyle, finish, wrapped
from forklab.stats.fates import REROUTED, RESCALED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANELS_PER_ROW = 3
Points = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Simplex:
    corners: Points
    true: Points
    decoded: Sequence[tuple[str, Points]]  # a title, and the same rows as a probe places them


def draw_simplex(figure: "Figure", data: Simplex) -> None:
    from matplotlib.colors import hsv_to_rgb

    true, panels = np.array(data.true), [("true belief", data.true), *data.decoded]
    # A point keeps the colour of its true place, so that a wrong place shows.
    hue = np.arctan2(*true.T) / (2 * np.pi) % 1
    colours = hsv_to_rgb(np.stack([hue, np.hypot(*true.T).clip(0, 1), np.full_like(hue, 0.8)], 1))
    outline = np.array([*data.corners, data.corners[0]])
    for at, (title, points) in enumerate(panels, start=1):
        axes = figure.add_subplot(math.ceil(len(panels) / PANELS_PER_ROW), PANELS_PER_ROW, at)
        axes.plot(*outline.T, color="#9aa1ad", linewidth=0.8)
        x, y = np.array(points).T
        axes.scatter(x, y, c=colours, s=4, linewidths=0)
        axes.set(xlim=(-1.2, 1.2), ylim=(outline[:, 1].min() - 0.3, 1.25), aspect="equal")
        axes.set_title(wrapped(title, 18), fontsize=9)
        axes.set_axis_off()


@dataclass(frozen=True)
class Place:
    label: str
    look: SeriesStyle
    used: float
    room: float
    kept: float


@dataclass(frozen=True)
class FateMap:
    places: Sequence[Place]
    fill: str  # the name of the R that fills the markers


def draw_fate_map(figure: "Figure", data: FateMap) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    axes, shades = figure.subplots(), ScalarMappable(Normalize(0, 1, clip=True), "Greys")
    legend: dict[str, Any] = {}
    for place in data.places:
        style: dict[str, Any] = {"marker": place.look.marker, "mec": place.look.colour, "ms": 9, "mew": 1.6}
        axes.plot(place.used, place.room, mfc=shades.to_rgba(np.array(place.kept)), **style)
        (legend[place.label],) = axes.plot([], [], linestyle="", mfc="white", **style)
    axes.axvline(REROUTED, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
    right = max(1.25, 1.1 * max(place.used for place in data.places))
    axes.hlines(RESCALED, REROUTED, right, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
    rooms, least = [place.room for place in data.places], min(place.used for place in data.places)
    low, high = min(0.1, min(rooms) / 2), max(2.5, 2 * max(rooms))
    axes.set(yscale="log", xlim=(min(0, least) - 0.08, right), ylim=(low, high))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.yaxis.set_minor_formatter(lambda *_: "")
    for text, x, y, side, edge in (
        ("rerouted", REROUTED - 0.02, high, "right", "top"),
        ("preserved", REROUTED + 0.02, high, "left", "top"),
        ("rescaled", REROUTED + 0.02, low * 1.05, "left", "bottom"),
    ):
        axes.text(x, y, text, color=GREY, size=8.5, ha=side, va=edge)
    figure.colorbar(shades, ax=axes, label=f"{data.fill} (white: erased)", aspect=30)
    finish(figure, axes, "U: use", "A: share of variance", legend)
