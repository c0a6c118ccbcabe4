"""`forklab decontaminate`: which items of an eval file occur in training data."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from forklab.data.rows import Row, bad_row_handler, excerpt
from forklab.errors import InputError

_FIELDS = ("item", "kind", "score", "found_in", "text")
_ROWS_SHOWN = 20


def decontaminate(
    eval_file: Annotated[Path, Argument(help="The eval's items: a file or folder that a study can read.")],
    corpus: Annotated[list[str], Argument(help="Training data: files, folders or globs.")],
    column: Annotated[str | None, Option(help="The items' column. Default: their prompt.")] = None,
    corpus_column: Annotated[
        list[str] | None, Option(help="A corpus column to search; may be repeated. Default: all.")
    ] = None,
    corpus_format: Annotated[
        str | None, Option(help="jsonl, json, csv, tsv, parquet, lines, paragraphs or document.")
    ] = None,
    ngram: Annotated[int, Option(min=4, help="How many words in a row count as shared.")] = 13,
    near: Annotated[float, Option(min=0.5, max=1, help="The share of words an edited copy keeps.")] = 0.75,
    skip_bad_rows: Annotated[bool, Option(help="Count and skip corpus rows that cannot be read.")] = False,
    out: Annotated[Path | None, Option(help="Write one CSV row per item, clean ones included.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find eval items that occur in training data: whole, in part or lightly edited."""
    from forklab.data.layouts.views import as_searchable, view_rows
    from forklab.data.overlap import find_overlap, unchecked_items
    from forklab.data.pretokenized.id_rows import holds_ids
    from forklab.data.readers.files import expand, read_rows
    from forklab.data.readers.tables import write_csv

    items, files = _read_items(eval_file, column), expand(corpus)
    if out is not None and out.resolve() in [
        file.resolve() for file in (*expand(eval_file, warn=False), *files)
    ]:
        raise InputError(f"--out {out} is one of the input files. Choose another name.")
    skipped: Counter[str] = Counter()
    searched = 0

    def text_of(row: Row) -> str:
        if corpus_column:
            row = Row({name: row.need(name) for name in corpus_column}, row.origin)
        if holds_ids(row):
            raise InputError(
                f"{row.origin}: it holds token ids and no text to search. Name the corpus's text."
            )
        return as_searchable(row)

    def documents() -> Iterator[tuple[str, str]]:
        nonlocal searched
        for file in files:
            print(f"searching {file}", file=sys.stderr)
            file_rows = read_rows(file, corpus_format, on_bad_row=bad_row_handler(skip_bad_rows, skipped))
            for row, text in view_rows(file_rows, text_of, skip_bad_rows, skipped):
                searched += 1
                yield row.origin, text

    rows: dict[str, dict[str, Any]] = {
        name: dict(zip(_FIELDS, (name, "clean", None, None, text), strict=True))
        for name, text in items.items()
    }
    for name in unchecked_items(items):
        rows[name]["kind"] = "unchecked"
    for match in find_overlap(items, documents(), ngram, near):
        rows[match.item].update(kind=match.kind, score=round(match.score, 3), found_in=match.origin)
    if out is not None:
        write_csv(out, _FIELDS, (list(row.values()) for row in rows.values()))
    kinds = Counter(row["kind"] for row in rows.values())
    result = {
        "format": 1,
        "items": len(items),
        "documents": searched,
        "skipped": dict(skipped),
        "counts": {kind: kinds[kind] for kind in ("exact", "near", "ngram", "unchecked", "clean")},
        "overlaps": [row for row in rows.values() if row["found_in"]],
        "unchecked": [row["item"] for row in rows.values() if row["kind"] == "unchecked"],
    }
    print(json.dumps(result, indent=2) if as_json else _summary(result))


def _read_items(path: Path, column: str | None) -> dict[str, str]:
    from forklab.data.layouts.views import as_prompt
    from forklab.data.readers.files import read_all
    from forklab.data.values import column_text

    items = {}
    for row in read_all(path):
        if column is None:
            prompts = (turn["content"] for turn in as_prompt(row) if turn["role"] == "user")
            items[row.origin] = "\n\n".join(prompts)
        else:
            items[row.origin] = column_text(row, column)
    if not items:
        raise InputError(f"{path} has no rows.")
    return items


def _summary(result: dict[str, Any]) -> str:
    counts, overlaps = result["counts"], result["overlaps"]
    lines = [
        f"{len(overlaps)} of {result['items']} items overlap {result['documents']:,} documents: "
        f"{counts['exact']} exact, {counts['near']} near, {counts['ngram']} n-gram. "
        f"{counts['clean']} are clean and {counts['unchecked']} too short to check."
    ]
    lines += [f"Skipped ({reason}): {count}" for reason, count in result["skipped"].items()]
    lines += [
        f"{row['kind']:<5}  {row['score']:.2f}  {row['item']}  in {row['found_in']}  {excerpt(row['text'])}"
        for row in overlaps[:_ROWS_SHOWN]
    ]
    if len(overlaps) > _ROWS_SHOWN:
        lines.append(f"... and {len(overlaps) - _ROWS_SHOWN} more; --out or --json lists them all.")
    return "\n".join(lines)
