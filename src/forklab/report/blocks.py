"""What a section of the report is made of. Each output escapes their text.

In titles, captions, paragraphs and the tree, the page sets what `wording.code` marks in code style.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from forklab import wording

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Number:
    """A table cell: `value` goes to CSV in full, and `text` to readers."""

    value: float | None
    text: str


Cells = list[str | Number]


def cell_text(cell: str | Number) -> str:
    return cell.text if isinstance(cell, Number) else cell


def quantity(value: float | None, rate: bool = False, signed: bool = False) -> Number:
    """Rates are in points, in the CSV as on the page."""
    scaled = round(100 * value, 10) if rate and value is not None else value
    return Number(scaled, wording.number(value, rate, signed) if value is not None else "n/a")


def signed_cells(*values: float | None, rate: bool) -> Cells:
    return [quantity(value, rate, signed=True) for value in values]


def count(value: int | None) -> Number:
    return Number(value, wording.UNKNOWN if value is None else f"{value:,}")


def share(value: float | None) -> Number:
    return Number(None if value is None else round(100 * value, 10), wording.percent(value))


def probability(p: float | None) -> Number:
    return Number(p, wording.p_value(p))


@dataclass(frozen=True)
class Paragraph:
    template: ClassVar[str] = "paragraph"
    text: str
    is_doubt: bool = False  # The page sets it as it does an alarm.


@dataclass(frozen=True)
class Snippet:
    """Text to paste. One click selects it all."""

    template: ClassVar[str] = "code"
    text: str


@dataclass(frozen=True)
class Table:
    """Also written to tables/NAME.csv, .md and .tex. `layout.py` gives some headings a meaning."""

    template: ClassVar[str] = "table"
    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Number]]
    caption: str = ""
    folded: bool | None = None  # Unless given, a table of over 12 rows starts folded.
    details: Sequence[str] = ()  # Columns that are shown as notes under the table, as long text always is.

    def starts_folded(self) -> bool:
        return len(self.rows) > 12 if self.folded is None else self.folded

    def numeric(self) -> list[bool]:
        return [any(isinstance(row[at], Number) for row in self.rows) for at in range(len(self.columns))]


@dataclass(frozen=True)
class Chart:
    """Also written to figures/NAME.svg and .pdf.

    `draw` must depend on `data` alone, because a figure is redrawn only when `data` or the source
    of `draw` changes. Its module imports matplotlib inside functions, if at all.
    """

    name: str
    title: str
    draw: Callable[["Figure", Any], None]
    data: Any  # anything that `files.plain` can write
    size: tuple[float, float] = (4.6, 3.3)  # inches; this width is legible on a phone
    key: tuple[str, ...] = ()  # A sentence for each kind of mark that this chart shows.


@dataclass(frozen=True)
class Gallery:
    """Charts side by side, under one caption."""

    template: ClassVar[str] = "gallery"
    charts: Sequence[Chart]
    caption: str = ""


def keyed_gallery(charts: Sequence[Chart]) -> Gallery:
    """Its caption explains the marks that these charts show, and no others."""
    return Gallery(charts, " ".join(dict.fromkeys(text for chart in charts for text in chart.key)))


@dataclass(frozen=True)
class Branch:
    title: str
    lines: tuple[str, ...]
    changes: tuple[str, ...]  # how it differs from the control; such a node is marked
    children: tuple["Branch", ...]


@dataclass(frozen=True)
class Tree:
    template: ClassVar[str] = "tree"
    roots: Sequence[Branch]
    folded: bool = False

    def depth(self) -> int:
        return max((1 + Tree(root.children).depth() for root in self.roots), default=0)


@dataclass(frozen=True)
class Transcript:
    label: str
    prompt: str
    replies: tuple[tuple[str, str], ...]  # heading, text


@dataclass(frozen=True)
class Transcripts:
    """Prompts and completions, folded away, since they may be harmful."""

    template: ClassVar[str] = "examples"
    title: str
    examples: Sequence[Transcript]
    is_file: bool = False  # A file's text is set as code.


Block = Paragraph | Snippet | Table | Gallery | Tree | Transcripts


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def section(title: str, *blocks: Block | None) -> Section | None:
    """Leaves out what is empty, and the whole section if only its prose is left."""
    contents = {Table: "rows", Gallery: "charts", Tree: "roots", Transcripts: "examples", Paragraph: "text"}
    contents[Snippet] = "text"
    kept = [block for block in blocks if block and getattr(block, contents[type(block)])]
    return Section(title, kept) if any(not isinstance(block, Paragraph) for block in kept) else None
