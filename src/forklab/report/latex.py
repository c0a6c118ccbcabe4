"""A table as LaTeX that needs only booktabs, and fits the text of the `article` class."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from forklab.report.blocks import Table
from forklab.report.layout import ShownColumn, lay_out
from forklab.report.names import Names

TEXT_WIDTH = 345  # All widths are in points.
_GAP = 7  # Between columns.
_WIDEST_CELLS = (TEXT_WIDTH, 220, 150, 110, 80)  # Each limit is tried in turn.
_LINES_PER_PAGE = 44
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the `\\` that ends a row, a bracket or a star would be read as its argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "→": r"$\to$",
    "−": "$-$",
}
# Upper bounds for Computer Modern at 8 points. Any other character counts as the widest.
_WIDTHS = {
    **dict.fromkeys("ABCDEFGHIJKLNOPQRSTUVXYZw&+=<>±×−", 6.7),
    **dict.fromkeys("bdhknpquvxy", 4.8),
    **dict.fromkeys('0123456789acegoz/*_$?"', 4.3),
    **dict.fromkeys("fjrst()- ", 3.4),
    **dict.fromkeys("il.,:;![]'", 2.4),
    **dict.fromkeys("m%#@", 7.1),
}
_WIDEST_CHARACTER = 8.8


def latex_table(table: Table) -> str:
    """One `tabular`, or several in a row if the table is too wide or too long for a page."""
    layout = lay_out(table, Names())
    lines = [r"\begingroup\fontsize{8}{10}\selectfont\frenchspacing\raggedright"]
    lines.append(rf"\setlength{{\parindent}}{{0pt}}\setlength{{\tabcolsep}}{{{_GAP / 2}pt}}")
    if layout.shared:
        lines.append(_paragraph("; ".join(f"{each.heading}: {each.cells[0].text}" for each in layout.shared)))
    for part in _parts(layout.columns):
        lines += _tabulars(part)
    lines += [_paragraph(f"{at}. {note}") for at, note in enumerate(layout.notes, start=1)]
    return "\n".join([*lines, r"\endgroup", ""])


Sized = tuple[ShownColumn, float]


def _parts(columns: Sequence[ShownColumn]) -> list[list[Sized]]:
    """Long cells wrap. If that is not enough, the table is split, and each part repeats the first columns."""
    widths = [(column, _least_width(column)) for column in columns]
    for limit in _WIDEST_CELLS:
        sized = [(column, min(width, limit)) for column, width in widths]
        if _fits(sized):
            return [sized]
    keys = list(takewhile(lambda pair: pair[0].kind in ("name", "text"), sized))[:4]
    keys = [(column, min(width, 200 / len(keys))) for column, width in keys]
    parts = [list(keys)]
    for pair in sized[len(keys) :]:
        if not _fits([*parts[-1], pair]):
            parts.append(list(keys))
        parts[-1].append(pair)
    return parts


def _fits(columns: Sequence[Sized]) -> bool:
    return sum(width + _GAP for _, width in columns) - _GAP <= TEXT_WIDTH


def _texts(column: ShownColumn) -> list[str]:
    texts = (" ".join(cell.text.split()) for cell in column.cells)
    return [re.sub("^-", "−", text) if column.kind == "number" else text for text in texts]


def _least_width(column: ShownColumn) -> float:
    return max(map(_width, [*column.heading.split(), *_texts(column)]), default=0)


@lru_cache(maxsize=4096)
def _width(text: str) -> float:
    return sum(_WIDTHS.get(character, _WIDEST_CHARACTER) for character in text)


def _tabulars(columns: Sequence[Sized]) -> Iterator[str]:
    """A `tabular` cannot break across pages, so a long table is several."""
    if not columns:
        return
    sides = ["r" if column.kind == "number" else "l" for column, _ in columns]
    widths = [width for _, width in columns]

    def line(texts: Sequence[str], edge: str) -> str:
        return " & ".join(_cell(*cell, edge) for cell in zip(texts, widths, sides, strict=True)) + r" \\"

    head = [rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}", r"\toprule"]
    head += [line([column.heading for column, _ in columns], "b"), r"\midrule"]
    foot = [r"\bottomrule", r"\end{tabular}\par\medskip"]
    yield from head
    used = 0
    for row in zip(*(_texts(column) for column, _ in columns), strict=True):
        overflow = max(_width(text) / width for text, width in zip(row, widths, strict=True))
        height = 1 if overflow <= 1 else int(1.5 * overflow) + 1
        if used and used + height > _LINES_PER_PAGE:
            yield from [*foot, *head]
            used = 0
        used += height
        yield line(row, "t")
    yield from foot


def _cell(text: str, width: float, side: str, edge: str) -> str:
    if _width(text) <= width:
        return _escaped(text)
    ragged = r"\raggedleft" if side == "r" else r"\raggedright"
    return rf"\parbox[{edge}]{{{width:.1f}pt}}{{{ragged}\strut {_breakable(text, width)}\strut}}"


def _paragraph(text: str) -> str:
    return _breakable(text, TEXT_WIDTH / 2) + r"\par\smallskip"


def _breakable(text: str, width: float) -> str:
    """A word that is too long may break after its punctuation, or failing that anywhere."""

    def pieces(word: str) -> Iterator[str]:
        for piece in [word] if _width(word) <= width else re.findall(r"[^\W_]+[\W_]?|[\W_]", word):
            yield from [piece] if _width(piece) <= width else piece

    return " ".join(r"\allowbreak{}".join(map(_escaped, pieces(word))) for word in text.split())


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(character, character) for character in text if character.isprintable())
