"""Computing the nodes that read the user's input, before any training."""

import importlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import TypeAdapter

from forklab.data.layouts import as_document, as_searchable, view_rows
from forklab.data.overlap import find_overlap, unchecked_items
from forklab.data.token_rows import TokenRows, write_rows
from forklab.data.tokenize import Tally, View, tokenize
from forklab.errors import InputError
from forklab.evals.items import Item, Sources, prompt_tokens
from forklab.nodes.node import Workspace
from forklab.nodes.sources import PinnedSource, check_unchanged, open_rows
from forklab.randomness import derive_seed
from forklab.stats.records import FilterCounts
from forklab.study.base import Base, NewTokenizer
from forklab.study.evals import AnyEval, Eval
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.symbols import symbol_tokenizer
from forklab.text.tokenizer import load_renderer, load_tokenizer, train_tokenizer

T = TypeVar("T")


def make_tokenizer(space: Workspace) -> dict[str, Any]:
    spec, base = space.node.spec, Base(**space.node.spec["base"])
    if "new" in spec:
        new, sources = NewTokenizer(**spec["new"]), [PinnedSource(**source) for source in spec["sources"]]
        # Read here: an error inside the trainer's own iteration would lose its message.
        texts = [text for source in sources for text in _tokenizer_texts(source, new.max_documents, space)]
        tokenizer = train_tokenizer(texts, new.vocab_size)
    elif "alphabet" in spec:
        tokenizer = symbol_tokenizer(spec["alphabet"])
    else:
        tokenizer = load_tokenizer(spec["location"], spec["revision"], base.trust_remote_code)
    prepare_tokenizer(tokenizer, base.chat_template)
    Renderer(tokenizer).tokenizer.save_pretrained(space.out)
    return {"vocab_size": len(tokenizer)}


def make_base(space: Workspace) -> dict[str, Any]:
    from forklab.model.load import init_model, load_model, save_model

    spec, base = space.node.spec, Base(**space.node.spec["base"])
    renderer = load_renderer(space.input("tokenizer"), trust_remote_code=base.trust_remote_code)
    if base.init:
        model = init_model(base.init, renderer.tokenizer, derive_seed("init", spec["seed"]))
    else:
        model = load_model(spec["location"], spec["revision"], base.trust_remote_code)
    if len(renderer.tokenizer) > (rows := model.get_input_embeddings().weight.shape[0]):
        raise InputError(
            f"base: the tokenizer has {len(renderer.tokenizer)} tokens and the model {rows}. "
            "Use the model's own tokenizer."
        )
    save_model(model, renderer, space.out)
    return {"parameters": model.num_parameters()}


def make_data(space: Workspace) -> dict[str, Any]:
    source, view, tally = PinnedSource(**space.node.spec["source"]), View(**space.node.spec["view"]), Tally()
    renderer, filtered = _renderer(space), FilterCounts()
    with _reading(source, space):
        rows = _counted(open_rows(source, "train", tally.dropped, filtered), space)
        write_rows(space.out, tokenize(rows, view, renderer, source.source.skip_bad_rows, tally))
        if not tally.rows:
            reasons = ", ".join(f"{count} for '{reason}'" for reason, count in tally.dropped.items())
            raise InputError(
                f"no row is left to train on (dropped: {reasons}). If they are too long, raise max_len."
            )
    tokens = int(TokenRows(space.out).lengths.sum())
    return {
        "rows": tally.rows,
        "tokens": tokens,
        "truncated": tally.truncated,
        "dropped": _lost(tally.dropped),
    } | ({"filtered": filtered} if filtered else {})


def make_items(space: Workspace) -> dict[str, Any]:
    spec, dropped = read_eval(space.node.spec["eval"]), Counter[str]()
    pinned = {source["name"]: PinnedSource(**source) for source in space.node.spec["sources"]}
    specs: dict[str, Any] = {name: source.source for name, source in pinned.items()}
    sources = Sources(specs, lambda name: open_rows(pinned[name], "eval", dropped), dropped, space.folder)
    try:
        items = eval_module(spec).prepare(spec, sources)
        if not items:
            raise InputError("it has no items. Check its data.")
    except InputError as error:
        raise InputError(f"evals.{space.node.spec['name']}: {error}") from None
    for source in pinned.values():
        check_unchanged(source, space.store)
    (space.out / "items.json").write_text(json.dumps([asdict(item) for item in items], default=str))
    return {"items": len(items), "dropped": _lost(dropped)}


def check_prompts(space: Workspace) -> dict[str, Any]:
    spec, renderer = space.node.spec, _renderer(space)
    for item in read_items(space.input("items")):
        try:
            length = max(map(len, prompt_tokens(item, renderer)))
            if spec["context"] and length + spec["max_new_tokens"] - 1 > spec["context"]:
                raise InputError(
                    f"its {length} tokens and max_new_tokens ({spec['max_new_tokens']}) do not fit the "
                    f"context of {spec['context']}. Lower max_new_tokens, or leave the item out."
                )
        except InputError as error:
            raise InputError(f"evals.{spec['name']}, item {item.id} ({item.text[:40]!r}): {error}") from None
    return {}


def scan_overlap(space: Workspace) -> dict[str, Any]:
    source, inputs = PinnedSource(**space.node.spec["source"]), space.node.inputs
    keys = [key for role, key in inputs.items() if role.startswith("items:")]
    texts = {f"{key}/{item.id}": item.text for key in keys for item in read_items(space.store.path(key))}
    extent = space.input_result("data")["rows"] if "data" in inputs else None
    with _reading(source, space):
        rows = view_rows(
            open_rows(source, "train", Counter()), as_searchable, source.source.skip_bad_rows, Counter()
        )
        found = find_overlap(
            texts, ((row.origin, text) for row, text in _counted(islice(rows, extent), space))
        )
    return {"found": [asdict(overlap) for overlap in found], "unchecked": unchecked_items(texts)}


def read_eval(dumped: dict[str, Any]) -> AnyEval:
    return TypeAdapter(Eval).validate_python(dumped)


def eval_module(spec: AnyEval) -> ModuleType:
    return importlib.import_module(f"forklab.evals.{spec.kind}")


def read_items(folder: Path) -> list[Item]:
    return [Item(**item) for item in json.loads((folder / "items.json").read_bytes())]


def _renderer(space: Workspace) -> Renderer:
    return load_renderer(space.input("tokenizer"), trust_remote_code=space.node.spec["trust_remote_code"])


def _tokenizer_texts(source: PinnedSource, limit: int, space: Workspace) -> list[str]:
    with _reading(source, space):
        rows = view_rows(
            open_rows(source, "train", Counter()), as_document, source.source.skip_bad_rows, Counter()
        )
        return [text for _, text in islice(rows, limit)]


@contextmanager
def _reading(source: PinnedSource, space: Workspace) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"data.{source.name}: {error}") from None
    check_unchanged(source, space.store)


def _counted(rows: Iterator[T], space: Workspace) -> Iterator[T]:
    for number, row in enumerate(rows):
        if number % 1000 == 0:
            space.progress(number, None, f"{number:,} rows")
        yield row


def _lost(dropped: Counter[str]) -> dict[str, int]:
    """Rows that a selection leaves out on purpose are no loss."""
    return {
        reason: count
        for reason, count in dropped.items()
        if reason not in ("where", "where_not", "holdout", "unique")
    }
