"""A table as the page and LaTeX show it: what all rows share is said once, and prose becomes notes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from forklab.report.blocks import Number, Table, cell_text
from forklab.report.names import Names

# The cells of columns with these headings are names.
NAME_COLUMNS = {"arm", "against", "eval", "contrast", "stage", "since", "source", "metric", "key", "node"}
_CONTEXT_COLUMNS = {"contrast", "eval", "metric", "stage", "against", "unit", "seeds", "items", "better"}
_BADGE_COLUMNS = {"verdict", "outcome"}
_LABEL_COLUMNS = {"size", "point"}  # These say what a row is, so they never become notes.
_LONGEST_CELL, _LONGEST_WORD = 60, 22  # In characters.
# These follow page.css, in DejaVu, which is the widest of the common system fonts.
_REM_PER_LETTER, _REM_OF_PADDING = 0.48, 0.85
_REM_PER_CHARACTER = {"name": 0.45, "number": 0.52, "badge": 0.6}


@dataclass(frozen=True)
class ShownCell:
    text: str
    tone: str = ""  # `better` or `worse`.
    label: str = ""  # Of an arm or an eval.
    control: bool = False

    @property
    def has_long_word(self) -> bool:
        return len(self.text) > _LONGEST_WORD // 2 and _longest_word([self.text]) > _LONGEST_WORD


@dataclass(frozen=True)
class ShownColumn:
    heading: str
    kind: str  # `number`, `name`, `badge`, `note` or `text`.
    cells: Sequence[ShownCell]

    def least_rem(self) -> float:
        """Its width once the cells have wrapped at spaces, though not into more than about two lines."""
        texts = {cell.text for cell in self.cells}
        lengths = [_longest_word(texts), *(cell_len(text) // 2 + 1 for text in texts)]
        own = min(max(lengths), _LONGEST_WORD) * _REM_PER_CHARACTER.get(self.kind, _REM_PER_LETTER)
        others = {self.heading, *("(control)" if cell.control else "" for cell in self.cells)}
        others |= {cell.label for cell in self.cells}
        return max(own, _REM_PER_LETTER * _longest_word(others)) + _REM_OF_PADDING


def _longest_word(texts: Iterable[str]) -> int:
    return max((cell_len(word) for text in texts for word in text.split()), default=0)


@dataclass(frozen=True)
class TableLayout:
    shared: Sequence[ShownColumn]  # These have one value, which is said above the table.
    columns: Sequence[ShownColumn]
    notes: Sequence[str]  # The last column holds their numbers, which start at 1.

    def rows(self) -> list[tuple[ShownCell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def least_rem(self) -> float:
        """In less room than this, the page shows each row as a card."""
        return round(sum(column.least_rem() for column in self.columns), 1)


def lay_out(table: Table, names: Names, most_rows: int | None = None) -> TableLayout:
    numeric, shared, shown, aside = table.numeric(), [], [], []
    merged = set(table.columns) >= _BADGE_COLUMNS
    for at, heading in enumerate(table.columns):
        texts = [cell_text(row[at]) for row in table.rows]
        if (table.rows and not any(texts)) or (merged and heading == "outcome"):
            continue
        cells = [_cell(table, row, at, names) for row in table.rows[:most_rows]]
        column = ShownColumn(heading, _kind(heading, numeric[at]), cells)
        is_prose = column.kind == "text" and max(map(len, texts), default=0) > _LONGEST_CELL
        if heading in _CONTEXT_COLUMNS and len(set(texts)) == 1 and len(table.columns) > 4:
            shared.append(column)
        elif heading in table.details or (
            is_prose and len(table.columns) > 2 and heading not in _LABEL_COLUMNS
        ):
            aside.append(column)
        else:
            shown.append(column)
    notes = [_note(aside, row) for row in range(len(table.rows[:most_rows]))]
    numbers = {note: str(at) for at, note in enumerate(dict.fromkeys(filter(None, notes)), start=1)}
    if numbers:
        shown.append(ShownColumn("note", "note", [ShownCell(numbers.get(note, "")) for note in notes]))
    return TableLayout(shared, shown, list(numbers))


def _kind(heading: str, numeric: bool) -> str:
    if numeric:
        return "number"
    if heading in _BADGE_COLUMNS:
        return "badge"
    return "name" if heading in NAME_COLUMNS else "text"


def _cell(table: Table, row: Sequence[str | Number], at: int, names: Names) -> ShownCell:
    heading, text = table.columns[at], cell_text(row[at])
    if heading in _BADGE_COLUMNS and "outcome" in table.columns:
        outcome = cell_text(row[table.columns.index("outcome")])
        if outcome in ("better", "worse"):
            return ShownCell(outcome, tone=outcome)
    if heading == "arm":
        return ShownCell(text, label=names.arm_labels.get(text, ""), control=text in names.controls)
    return ShownCell(text, label=names.eval_labels.get(text, "") if heading == "eval" else "")


def _note(columns: Sequence[ShownColumn], row: int) -> str:
    if len(columns) == 1:
        return columns[0].cells[row].text
    parts = [(column.heading, column.cells[row].text) for column in columns]
    return "; ".join(f"{heading}: {text}" for heading, text in parts if text)
