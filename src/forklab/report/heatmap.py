"""A heat map of differences, such as arms against evals, in the colours of better and worse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forklab.report.blocks import Chart
from forklab.report.plots import BETTER, GREY, INK, WORSE, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ROWS, MOST_COLUMNS = 48, 24
_LONGEST_NAME = 40
_INCHES_PER_CHARACTER, _INCHES_PER_ROW = 0.068, 0.22
_SLANT = 0.75  # How far a slanted name reaches, up and to the right, as a share of its length.


@dataclass(frozen=True)
class Tile:
    text: str
    difference: float  # It sets the depth of the colour.
    good_sign: int = 0  # The sign of a better difference. With 0 the tile is grey.
    unit: str = ""  # Tiles of one unit share a scale.
    bold: bool = False
    pale: bool = False  # For a difference that may be noise.


WITHHELD_TILE = Tile("×", 0, pale=True)


@dataclass(frozen=True)
class HeatMap:
    rows: Sequence[str]
    columns: Sequence[str]
    tiles: Sequence[Sequence[Tile | None]]
    against: str  # What the colours compare with, such as "the control".
    spare: float  # Room on the right, in tiles, for the slanted names of the last columns.


def is_many(rows: int, columns: int) -> bool:
    """Whether one heat map serves better than a chart for each column."""
    return rows >= 5 and columns >= 3


def heat_map(name: str, title: str, tiles: Mapping[tuple[str, str], Tile], against: str) -> Chart:
    """`tiles` is by row and column. Both are drawn in the order in which they first appear."""
    rows, columns = (list(dict.fromkeys(key[side] for key in tiles)) for side in (0, 1))
    for labels, most, noun in ((rows, MOST_ROWS, "rows"), (columns, MOST_COLUMNS, "columns")):
        if len(labels) > most:
            title += f" (the first {most} of {len(labels)} {noun})"
            del labels[most:]
    grid = [[tiles.get((row, column)) for column in columns] for row in rows]
    rows, columns = [*map(_one_line, rows)], [*map(_one_line, columns)]
    tile = 0.1 + _INCHES_PER_CHARACTER * max(len(each.text) for each in tiles.values())
    left = _INCHES_PER_CHARACTER * max(map(len, rows))
    slants = [_SLANT * _INCHES_PER_CHARACTER * len(column) for column in columns]
    spare = max(0, *(slant / tile - after for after, slant in enumerate(reversed(slants))))
    width = max(4.6, 0.3 + left + tile * (len(columns) + spare))
    height = 0.6 + max(slants) + _INCHES_PER_ROW * len(rows)
    return Chart(name, title, draw_heat_map, HeatMap(rows, columns, grid, against, spare), (width, height))


def _one_line(label: str) -> str:
    return shortened(label.replace("\n", ": "), _LONGEST_NAME)


def _colour(tile: Tile) -> str:
    if not tile.good_sign:
        return GREY
    return BETTER if tile.good_sign * tile.difference > 0 else WORSE


def draw_heat_map(figure: "Figure", data: HeatMap) -> None:
    import numpy as np
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Patch

    axes = figure.subplots()
    placed = [(y, x, tile) for y, row in enumerate(data.tiles) for x, tile in enumerate(row) if tile]
    largest: dict[str, float] = {}
    for *_, tile in placed:
        largest[tile.unit] = max(largest.get(tile.unit, 0), abs(tile.difference))
    colours_RC3 = np.ones((len(data.rows), len(data.columns), 3))
    for y, x, tile in placed:
        # The deepest tile is still light enough for dark text.
        depth = abs(tile.difference) / (largest[tile.unit] or 1) * (0.2 if tile.pale else 0.68)
        colours_RC3[y, x] -= depth * (1 - np.array(to_rgb(_colour(tile))))
        weight = "bold" if tile.bold else "normal"
        axes.text(x, y, tile.text, ha="center", va="center", size=7.5, weight=weight, in_layout=False)
    edges = (np.arange(len(labels) + 1) - 0.5 for labels in (data.columns, data.rows))
    axes.pcolormesh(*edges, colours_RC3, edgecolors="white", linewidth=1)
    axes.set(xlim=(-0.5, len(data.columns) - 0.5 + data.spare), ylim=(len(data.rows) - 0.5, -0.5))
    axes.xaxis.tick_top()
    axes.set_xticks(range(len(data.columns)), data.columns, rotation=45, ha="left", rotation_mode="anchor")
    axes.set_yticks(range(len(data.rows)), data.rows)
    axes.tick_params(length=0, labelsize=8.5, labelcolor=INK)
    axes.spines[:].set_visible(False)
    used = {_colour(tile) for *_, tile in placed}
    meanings = {BETTER: f"better than {data.against}", WORSE: "worse"} if used - {GREY} else {}
    if GREY in used:
        meanings[GREY] = "no known direction" if meanings else f"further from {data.against}"
    keys = [Patch(color=colour, alpha=0.68, label=meaning) for colour, meaning in meanings.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, fontsize=8, handlelength=1)
