"""Tables as CSV, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from pathlib import Path

from forklab.data.readers.tables import write_csv
from forklab.report.blocks import Number, Table
from forklab.report.files import file_stem, write_file

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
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
}


def table_paths(table: Table) -> list[str]:
    return [f"tables/{file_stem(table.name)}.{ending}" for ending in ("csv", "md", "tex")]


def write_table(table: Table, out: Path) -> None:
    csv_path, markdown_path, latex_path = (out / path for path in table_paths(table))
    rows = ([cell.value if isinstance(cell, Number) else cell for cell in row] for row in table.rows)
    write_csv(csv_path, table.columns, rows)
    write_file(markdown_path, markdown_table(table))
    write_file(latex_path, latex_table(table))


def markdown_text(text: str) -> str:
    """One line that any Markdown reader shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[str | Number]) -> str:
        texts = (markdown_text(cell.text if isinstance(cell, Number) else cell) for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    rule = f"| {' | '.join('---:' if numeric else '---' for numeric in table.numeric())} |\n"
    return "".join([line(table.columns), rule, *map(line, table.rows)])


def latex_table(table: Table) -> str:
    """A `tabular` for the booktabs package."""

    def cell_text(cell: str | Number) -> str:
        text = " ".join((cell.text if isinstance(cell, Number) else cell).split())
        text = "".join(_LATEX.get(character, character) for character in text)
        return f"$-${text[1:]}" if isinstance(cell, Number) and text.startswith("-") else text

    def line(cells: Sequence[str | Number]) -> str:
        return " & ".join(map(cell_text, cells)) + r" \\"

    alignment = "".join("r" if numeric else "l" for numeric in table.numeric())
    head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(table.columns), r"\midrule"]
    return "\n".join([*head, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", ""])
