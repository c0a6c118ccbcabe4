"""The commands that look at a study's inputs and train nothing: `preview`, `decontaminate` and `world`."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from forklab.cli import options
from forklab.data.rows import Row, bad_row_handler, excerpt
from forklab.errors import InputError
from forklab.store.outputs import check_file, head_of, writing_file

if TYPE_CHECKING:
    from forklab.data.layouts.questions import ItemText
    from forklab.runner.preview import Preview

# A terminal obeys control characters, and the marks that set the direction of text reorder what it shows.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_OVERLAP_COLUMNS = ("item", "kind", "score", "found_in", "text")
_OVERLAPS_SHOWN = 20


def preview(
    study: options.Study,
    stage: Annotated[str, Option(help="The stage whose rows are shown.")],
    arm: Annotated[str | None, Option(help="The arm.", show_default="the first")] = None,
    rows: Annotated[int, Option(min=1, help="How many rows to show.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print the text and its scored pieces.")] = False,
    store: options.StoreFolder = None,
    settings: options.Settings = None,
) -> None:
    """Show the first rows that a stage trains on, with the scored text marked. Trains nothing."""
    from forklab.runner.preview import preview_stage
    from forklab.store.store import Store
    from forklab.study.load import load_study

    try:
        loaded = load_study(study, options.parse_settings(settings))
        shown = preview_stage(loaded, Store(store), stage, arm, rows)
    except InputError as error:  # A message may quote a row or a template.
        raise InputError(_visible(str(error))) from None
    if as_json:
        entries = [
            {"text": each.text, "scored": each.scored} | ({"label": each.label} if each.label else {})
            for each in shown.sequences
        ]
        print(json.dumps(entries, indent=1))
    else:
        _print_sequences(shown)
    for note in _preview_notes(shown):
        print(_visible(note), file=sys.stderr)


def _print_sequences(shown: "Preview") -> None:
    from rich.console import Console
    from rich.style import Style
    from rich.text import Text

    console = Console(soft_wrap=True)
    console.print(Text("Scored text is between ⟦ and ⟧. Special tokens are bold.", "dim"))
    for sequence in shown.sequences:
        facts = [sequence.source, f"step {sequence.step}" if sequence.step else "not reached"]
        if sequence.parts > 1:
            facts.append(f"sequence {sequence.part} of {sequence.parts}")
        facts += filter(None, [sequence.label])
        text = Text.assemble("\n", (_visible(f"── {', '.join(facts)}"), "cyan"), "\n")
        for scored, runs in groupby(sequence.runs, key=lambda run: run.scored):
            text.append("⟦" if scored else "", "green")
            for run in runs:
                style = Style(color="green" if scored else None, bold=run.special or None)
                text.append(_visible(run.text), style)
            text.append("⟧" if scored else "", "green")
        console.print(text)


def _preview_notes(shown: "Preview") -> list[str]:
    notes = []
    for name, result in shown.sources.items():
        facts = [f"{result['rows']:,} usable"]
        if result["truncated"]:
            facts.append(f"{result['truncated']:,} cut")
        facts += [f"{count:,} dropped ({reason})" for reason, count in result["dropped"].items() if count]
        notes.append(f"Rows of {name}: {', '.join(facts)}.")
    if unreached := sum(sequence.step is None and sequence.part == 1 for sequence in shown.sequences):
        notes.append(
            f"With the first seed the stage ends before {unreached} of the rows shown. "
            "A longer stage would take them next."
        )
    return notes


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda character: character[0].encode("unicode_escape").decode(), text)


def decontaminate(
    eval_file: Annotated[Path, Argument(help="The eval's items: a file or folder that a study can read.")],
    corpus: Annotated[list[str], Argument(help="Training data: files, folders or globs.")],
    column: Annotated[
        list[str] | None,
        Option(
            help="A column of the items; may be repeated, with the question last. Default: all their text."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(help="A column that is no part of an item; may be repeated.")
    ] = None,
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
    from forklab.data.layouts.ids import holds_ids
    from forklab.data.layouts.views import as_searchable, view_rows
    from forklab.data.overlap import find_overlap, unchecked_items
    from forklab.data.readers.files import read_rows
    from forklab.data.readers.folders import expand
    from forklab.data.readers.tables import write_csv

    items, files = _read_items(eval_file, column or [], ignore or []), expand(corpus)
    if out is not None and out.resolve() in [
        file.resolve() for file in (*expand(eval_file, warn=False), *files)
    ]:
        raise InputError(f"--out {out} is one of the input files. Choose another name.")
    if out is not None:
        check_file(out, lambda path: head_of(path).startswith(",".join(_OVERLAP_COLUMNS) + "\n"))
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
        name: dict(zip(_OVERLAP_COLUMNS, (name, "clean", None, None, item.whole), strict=True))
        for name, item in items.items()
    }
    for name in unchecked_items(items):
        rows[name]["kind"] = "unchecked"
    for match in find_overlap(items, documents(), ngram, near):
        rows[match.item].update(kind=match.kind, score=round(match.score, 3), found_in=match.origin)
    if out is not None:
        with writing_file(out) as scratch:
            write_csv(scratch, _OVERLAP_COLUMNS, (list(row.values()) for row in rows.values()))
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
    print(json.dumps(result, indent=2) if as_json else _overlap_summary(result))


def _read_items(path: Path, columns: list[str], ignored: list[str]) -> dict[str, "ItemText"]:
    from forklab.data.layouts.questions import ItemText
    from forklab.data.layouts.turns import without_fields
    from forklab.data.layouts.unread import UnreadColumns
    from forklab.data.layouts.views import as_item
    from forklab.data.readers.files import read_all
    from forklab.data.rows import column_text

    advice = "If it is part of the item, name all its parts with --column. If not, add --ignore {column}."
    items, unread = {}, UnreadColumns(strict=True, advice=advice)
    for row in read_all(path):
        if columns:
            *passages, question = (column_text(row, column) for column in columns)
            items[row.origin] = ItemText(question, "\n\n".join(passages))
        else:
            row = without_fields(row, ignored)
            items[row.origin] = as_item(row)
            unread.check(row, lambda row: vars(as_item(row)))
    if not items:
        raise InputError(f"{path} has no rows.")
    return items


def _overlap_summary(result: dict[str, Any]) -> str:
    counts, overlaps = result["counts"], result["overlaps"]
    lines = [
        f"{len(overlaps)} of {result['items']} items overlap {result['documents']:,} documents: "
        f"{counts['exact']} exact, {counts['near']} near, {counts['ngram']} n-gram. "
        f"{counts['clean']} are clean and {counts['unchecked']} too short to check."
    ]
    lines += [f"Skipped ({reason}): {count}" for reason, count in result["skipped"].items()]
    lines += [
        f"{row['kind']:<5}  {row['score']:.2f}  {row['item']}  in {row['found_in']}  {excerpt(row['text'])}"
        for row in overlaps[:_OVERLAPS_SHOWN]
    ]
    if len(overlaps) > _OVERLAPS_SHOWN:
        lines.append(f"... and {len(overlaps) - _OVERLAPS_SHOWN} more; --out or --json lists them all.")
    return "\n".join(lines)


def world(
    file: Annotated[str, Argument(help="A world's file, or a bundled one such as separable or drift.")],
    history: Annotated[str, Option(help="Tokens seen so far, such as 1,0,2.")] = "",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the world's definition.")] = False,
    spacing: Annotated[int, Option(min=1, max=1000, help="Tokens between a multi-step world's actions.")] = 4,
    horizon: Annotated[int, Option(min=1, max=1000, help="The most actions to give its kernel for.")] = 4,
) -> None:
    """Describe a hidden Markov world: its kernel, its Bayes loss, and the belief after a history."""
    from forklab.worlds.catalog import parse_world, world_definition
    from forklab.worlds.kernel import kernel, nuisance_factor

    if not re.fullmatch(r"\s*(\d{1,9}(\s*,\s*\d{1,9})*)?\s*", history):
        raise InputError(f"--history {history!r}: write token numbers with commas between, such as 1,0,2.")
    definition, tokens = world_definition(file, Path()), [int(word) for word in re.findall(r"\d+", history)]
    if "moves" in definition:
        if tokens:
            raise InputError(
                f"{file}, --history: in a multi-step world, tokens alone give no belief. Remove it."
            )
        steered = _steered_facts(definition, spacing, horizon)
        print(
            json.dumps({"format": 1, **steered, "definition": definition})
            if as_json
            else _by_horizon(steered)
        )
        return
    process = parse_world(definition)
    try:
        belief = process.belief(tokens)
    except InputError as error:
        raise InputError(f"{file}, --history: {error}") from None
    facts = {
        "states": len(process.classes),
        "tokens": process.tokens,
        "classes": process.membership.shape[1],
        "token_classes": process.token_classes.tolist(),
        "separable": nuisance_factor(process) is not None,
        "kernel": kernel(process).dimensions(),
        "entropy_rate": process.entropy_rate(),
        "history": tokens,
        "belief": belief.tolist(),
        "class_marginal": (belief @ process.membership).tolist(),
        "next_token": (belief @ process.emissions).tolist(),
    }
    print(json.dumps({"format": 1, **facts, "definition": definition}) if as_json else _describe_world(facts))


def _steered_facts(definition: dict[str, Any], spacing: int, horizon: int) -> dict[str, Any]:
    from forklab.worlds.catalog import parse_steered

    world = parse_steered(definition)
    horizons = [
        {"horizon": left, "kernel": world.kernel_dimensions(spacing, left)}
        | {"factors": world.factor_times(spacing, left) if world.factors else []}
        for left in range(1, horizon + 1)
    ]
    sizes = {"states": len(world.rewards), "tokens": world.process.tokens, "actions": len(world.moves)}
    return sizes | {"spacing": spacing, "horizons": horizons}


def _by_horizon(facts: dict[str, Any]) -> str:
    lines = [
        "{states} states, {tokens} tokens and {actions} actions, with a spacing of {spacing}.".format(
            **facts
        ),
        "Dimension of the reward-null kernel, by the number of actions left:",
    ]
    for row in facts["horizons"]:
        times = f" The factors matter: {', '.join(row['factors'])}." if row["factors"] else ""
        sizes = "{plans} for fixed plans, {policies} for all policies.".format(**row["kernel"])
        lines.append(f"  {row['horizon']}: {sizes}{times}")
    return "\n".join(lines)


def _describe_world(facts: dict[str, Any]) -> str:
    after = f"After {', '.join(map(str, facts['history']))}" if facts["history"] else "Before any token"
    twins = "not separable, so twins are approximate"
    if facts["separable"]:
        twins = "separable, so twins are exact"
    lines = [
        "{states} states in {classes} classes, and {tokens} tokens; ".format(**facts) + f"{twins}.",
        f"Class that each token answers for: {' '.join(map(str, facts['token_classes']))}",
        "Reward-null kernel: dimension {dim}, of which {dim_visible} visible in the next token and "
        "{dim_invisible} invisible.".format(**facts["kernel"]),
        "Bayes loss in the long run: {:.4f} to {:.4f} nats per token.".format(*facts["entropy_rate"]),
        f"{after}:",
    ]
    for name in ("belief", "class_marginal", "next_token"):
        lines.append(f"  {name.replace('_', ' '):15}" + " ".join(f"{value:.4f}" for value in facts[name]))
    return "\n".join(lines)
